"""Training on transformers' Trainer, with Muon and AdamW as one optimizer, and ordinary text beside the sums.

An item of the data set is one pass's packed share of one step, and is made when it is asked for. The loss is the
mean over all scored tokens of the step, so any number of processes and passes trains the same model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import ceil, isfinite
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
from accelerate.utils import gather_object
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.training.checkpoints import Checkpoints
from carrylens.addition.training.mixture import (
    Packed,
    Text,
    answer_logits,
    check_packing,
    judge,
    mixed_problem,
    pack,
    solved,
    step_problems,
)
from carrylens.addition.training.settings import MUON, Recipe, is_sharded
from carrylens.engine.anatomy import Anatomy, attention_set_to
from carrylens.engine.devices import is_out_of_memory
from carrylens.engine.linear import quick_linears, quickens_training
from carrylens.errors import CarrylensError
from carrylens.methods.model import TUNED_PROMPT
from carrylens.progress import Meter

if TYPE_CHECKING:
    from carrylens.addition.training.job import Needs


_MOMENTUM = 0.95
_ADAM_SIZE = 0.2


def choose_trained(model: Any, recipe: Recipe) -> None:
    """Never a vision tower: sums give it no gradient, and DDP would wait for one."""
    whole = [model.get_decoder(), model.get_output_embeddings()]
    model.requires_grad_(False)
    for module in Anatomy.of(model).layers[-recipe.trained_layers :] if recipe.trained_layers else whole:
        module.requires_grad_(True)


def muon_matrices(model: Any) -> list[nn.Parameter]:
    inside = (weight for layer in Anatomy.of(model).layers for weight in layer.parameters())
    return [weight for weight in inside if weight.requires_grad and weight.dim() == 2]


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon's steps are scaled to the size of AdamW's, so that one learning rate serves both.

    torch's own Muon always works in bfloat16, which makes a whole step four times as slow on most laptops' processors.
    This one does only if the rest of the training does.
    """

    def __init__(self, model: Any, recipe: Recipe) -> None:
        matrices = dict.fromkeys(muon_matrices(model))
        rate = recipe.learning_rate
        rest = [weight for weight in model.parameters() if weight.requires_grad and weight not in matrices]
        self._adam = torch.optim.AdamW([{"params": rest}], rate, (0.9, recipe.adam_beta2), weight_decay=0.0)
        self._dtype = torch.bfloat16 if recipe.bf16 else torch.float32
        own = {"params": list(matrices), "lr": rate, "weight_decay": recipe.weight_decay}
        super().__init__([own, self._adam.param_groups[0]], {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        # Loading a checkpoint replaces this optimizer's groups and state.
        own, *self._adam.param_groups = self.param_groups
        self._adam.state = self.state
        self._adam.step()
        for weight in (weight for weight in own["params"] if weight.grad is not None):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            weight.mul_(1 - own["lr"] * own["weight_decay"])
            weight.sub_(_evened_out(ahead.to(self._dtype)), alpha=own["lr"] * _ADAM_SIZE * max(weight.shape) ** 0.5)


def _evened_out(matrix: Annotated[Tensor, "rows columns"]) -> Tensor:
    """Return the matrix with every singular value brought near 1, by five steps of Muon's Newton-Schulz polynomial."""
    if len(matrix) > matrix.shape[1]:
        return _evened_out(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(5):
        square = matrix @ matrix.T
        factor = square.addmm(square, square, beta=-4.775, alpha=2.0315)
        matrix = matrix.addmm(factor, matrix, beta=3.4445)
    return matrix


PASSAGE_TOKENS = 48
_MOST = 512
_AT_ONCE = 64
# In place of whatever the model's own generation config says.
_SAMPLING = {"do_sample": True, "num_beams": 1, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_SAMPLING |= {"min_new_tokens": PASSAGE_TOKENS, "max_new_tokens": PASSAGE_TOKENS}


@torch.no_grad()
def own_passages(model: Any, tokenizer: Any, wanted: int, seed: int, say: Callable[[str], None]) -> list[Text]:
    """Return passages that are drawn from the model's own probabilities, but for the end token, so that they hardly
    pull its weights.
    """
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if wanted and start is None:
        raise CarrylensError("This tokenizer has no token that starts a text. Use --preset laptop.")
    torch.manual_seed(seed)
    passages = list[Text]()
    while len(passages) < min(wanted, _MOST):
        say(f"The untuned model is writing text to rehearse: {len(passages)} of {min(wanted, _MOST)} passages.")
        starts = torch.full((min(wanted, _AT_ONCE), 1), start, device=model.device)
        written = model.eval().generate(starts, attention_mask=torch.ones_like(starts), pad_token_id=start, **_SAMPLING)
        passages += [(row[:-1], row[1:]) for row in written.tolist()]
    return passages


_HELD_OUT = 100


def train(
    model: Any,
    prompter: Prompter,
    recipe: Recipe,
    needs: "Needs",
    device: torch.device,
    checkpoints: Checkpoints,
    progress: Meter,
    read_weights: Callable[[Path], Any],
) -> None:
    """Train the untuned float32 model, given on the CPU, from the last checkpoint on. The final one is the result."""
    resume = checkpoints.to_resume()
    steps = needs.steps
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        # The fused attention leaves the cap out, and would train another model than the one that is then studied.
        model.set_attn_implementation("eager")
    check_packing(model, prompter)
    choose_trained(model, recipe)
    setattr(model.config, TUNED_PROMPT, prompter.prompting.stored())
    _stop_at_the_end_token(model, prompter)
    arguments = _arguments(recipe, needs, device, checkpoints)
    # The processes may have seen different amounts of free memory, and must make the same passes.
    arguments.gradient_accumulation_steps = max(gather_object([needs.passes]))
    try:
        model.to("cpu" if is_sharded() else arguments.device)
        with quick_linears(model):
            passages = own_passages(model, prompter.tokenizer, steps * recipe.passages, recipe.seed, progress.say)
        if resume:
            # Some families' weights have other names on disk, which the Trainer's own loading would pass over.
            model.load_state_dict(read_weights(resume).state_dict())
        data = _Steps(prompter, recipe, steps, arguments.world_size * arguments.gradient_accumulation_steps, passages)
        optimizer = MuonWithAdamW(model, recipe) if recipe.optimizer == MUON else None
        trainer = _PackedTrainer(model, arguments, itemgetter(0), data, optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Watch(trainer, prompter, recipe, checkpoints, progress))
        with _quickened(model, recipe) if device.type == "cpu" else nullcontext():
            trainer.train(resume_from_checkpoint=str(resume) if resume else None)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise CarrylensError("Training ran out of memory. Use a smaller --batch, and another --out.") from error


def _quickened(model: Any, recipe: Recipe) -> AbstractContextManager[None]:
    """Speed up training on a CPU.

    There, PyTorch's fused attention takes four times as long in bfloat16 as the plain one.
    """
    if recipe.bf16:
        return attention_set_to(model, "eager")
    return quick_linears(model) if quickens_training() else nullcontext()


class _Steps(torch.utils.data.Dataset[Packed]):
    def __init__(self, prompter: Prompter, recipe: Recipe, steps: int, shares: int, passages: Sequence[Text]) -> None:
        self.passages = passages
        self.prompter = prompter
        self.recipe = recipe
        self.steps = steps
        self.shares = shares

    def __len__(self) -> int:
        return self.steps * self.shares

    def __getitem__(self, index: int) -> Packed:
        step, own = divmod(index, self.shares)
        texts = [solved(self.prompter, problem) for problem in step_problems(self.recipe, self.steps, step)]
        count = self.recipe.passages
        texts += [self.passages[at % len(self.passages)] for at in range(step * count, (step + 1) * count)]
        # The gradients of processes and passes are averaged, so each divides by its even share of the scored tokens.
        share = sum(len(targets) for _, targets in texts) / self.shares
        return pack(texts[own :: self.shares]) | {"share": torch.tensor(share)}


class _PackedTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *_args: Any, **_kwargs: Any) -> Annotated[Tensor, ""]:
        logits = answer_logits(model, inputs)
        return torch.nn.functional.cross_entropy(logits, inputs["targets"], reduction="sum") / inputs["share"]

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._save_checkpoint(*args, **kwargs)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise CarrylensError(
                f"Cannot write a checkpoint to {self.args.output_dir}: {str(error)[:200]}. Free some space, then run "
                "the same command again; the checkpoints before it are kept."
            ) from error


class _OneDeviceEach(TrainingArguments):
    """Started without a launcher on several GPUs, the Trainer would split the packed rows between them."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)


def _arguments(recipe: Recipe, needs: "Needs", device: torch.device, checkpoints: Checkpoints) -> TrainingArguments:
    steps = needs.steps
    recomputing: dict[str, Any] = {"gradient_checkpointing": True} if needs.recomputes else {}
    warmup = ceil(recipe.warmup * (steps - 1))
    fall = {"num_decay_steps": max(1, min(steps - warmup, round(steps * (1 - recipe.held)))), "decay_type": "linear"}
    return _OneDeviceEach(
        output_dir=str(checkpoints.folder),
        max_steps=steps,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs=fall,
        warmup_steps=warmup,
        optim="adamw_torch" if recipe.optimizer == MUON else recipe.optimizer,
        adam_beta1=0.9,
        adam_beta2=recipe.adam_beta2,
        adam_epsilon=1e-8,
        weight_decay=recipe.weight_decay,
        bf16=recipe.bf16,
        seed=recipe.seed,
        use_cpu=device.type == "cpu",
        per_device_train_batch_size=1,
        **recomputing,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        # Otherwise FSDP keeps each pass's whole gradient on every GPU, until the step's last pass.
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": is_sharded()}},
        ddp_find_unused_parameters=False,
        save_strategy="no",
        logging_steps=1,
        # By default a loss that is not finite is logged as the mean of those before it.
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
        # This goes into the saved config; the training passes themselves ask for no cache.
        use_cache=True,
    )


def _stop_at_the_end_token(model: Any, prompter: Prompter) -> None:
    """Store the end token, so that plain `generate` stops where training ended each answer."""
    known = model.generation_config.eos_token_id
    end = prompter.tokenizer.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if end is not None and end not in known:
        model.generation_config.eos_token_id = [*known, end]


class _Watch(TrainerCallback):
    """Shows progress, stops at a loss that is not finite, and scores and completes each checkpoint."""

    def __init__(
        self, trainer: Trainer, prompter: Prompter, recipe: Recipe, checkpoints: Checkpoints, progress: Meter
    ) -> None:
        self.trainer = trainer
        self.prompter = prompter
        self.recipe = recipe
        self.checkpoints = checkpoints
        self.progress = progress
        self.steps = trainer.args.max_steps
        self.to_do = self.steps - max(checkpoints.steps, default=0)
        self.saves = recipe.saved_steps(self.steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = state.global_step in self.saves

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """The Trainer logs a step before it saves it, so weights that have gone wrong are never saved."""
        if "loss" not in logs:
            return
        if not (isfinite(logs["loss"]) and isfinite(logs.get("grad_norm", 0.0))):
            good = self.checkpoints.steps
            kept = f"The last good checkpoint is {self.checkpoints.path(good[-1])}." if good else "None was saved yet."
            raise CarrylensError(
                f"The loss or its gradient is not finite at step {state.global_step}, so no checkpoint is made of it. "
                f"{kept} Train again into another --out, with a lower --learning-rate or with --no-bf16."
            )
        self.progress.label = f"Training: step {state.global_step} of {self.steps}, loss {logs['loss']:.3f}"
        self.progress.advance(1 / self.to_do)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Every process scores, since a sharded model needs them all.
        scores = [{"step": state.global_step, **row} for row in self._held_out()]
        self.trainer.accelerator.wait_for_everyone()
        if state.is_world_process_zero:
            self.prompter.tokenizer.save_pretrained(self.checkpoints.path(state.global_step))
            self.checkpoints.complete(state.global_step, scores)
        first, whole = (sum(row[name] for row in scores) / len(scores) for name in ("first_digit", "whole_answer"))
        self.progress.say(
            f"Step {state.global_step}: {first:.0%} of first digits and {whole:.0%} of whole answers are right, on "
            f"{len(scores)} held-out problems."
        )

    def _held_out(self) -> Iterator[dict[str, Any]]:
        """Yield problems from the finding set, so that watching a run never touches the test problems."""
        problems = [mixed_problem(self.recipe, number, "find") for number in range(_HELD_OUT)]
        model = self.trainer.model_wrapped.eval()
        arguments = self.trainer.args
        size = ceil(self.recipe.batch / arguments.world_size / arguments.gradient_accumulation_steps)
        for start in range(0, len(problems), size):
            part = problems[start : start + size]
            for problem, judged in zip(part, judge(model, self.prompter, part, arguments.device), strict=True):
                yield {"x": str(problem.x), "y": str(problem.y), **judged}
