"""How a model is fine-tuned, or grown from random weights. No torch."""

import os
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from math import ceil, isfinite
from pathlib import Path
from typing import Literal, get_args

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.sampling import MAX_DEPTH, check_depth
from carrylens.errors import CarrylensError, check_size
from carrylens.storage import as_json, validated
from carrylens.study.manifest import Manifest

TrainingPreset = Literal["laptop", "gentle", "paper"]
Optimizer = Literal["muon", "adamw"]

# The other optimizers of a recipe are named as in transformers, which has no Muon.
MUON = "muon"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every choice of a training run. Without `steps`, it lasts as long as its `tokens` do.

    The learning rate is `held` at its peak for that share of the steps. With `close_calls`, many columns of the random
    problems come to 8, 9 or 10. With `zeros`, an operand of one column may be 0. Each step also shows so many
    `passages` of ordinary text. A column has `group` digits. The defaults are what a stored run without these settings
    did.
    """

    max_depth: int
    steps: int | None
    tokens: int | None
    epochs: int
    batch: int
    max_digits: int
    learning_rate: float
    warmup: float
    adam_beta2: float
    optimizer: str
    bf16: bool
    checkpoints: int
    seed: int
    held: float = 0.0
    weight_decay: float = 0.0
    trained_layers: int | None = None
    close_calls: bool = False
    zeros: bool = False
    passages: int = 0
    group: int = 1

    @property
    def columns(self) -> int:
        return self.max_digits // self.group

    def in_groups(self, group: int, keep_digits: bool) -> "Recipe":
        """Return the recipe for columns of `group` digits. Unless the digits were chosen, they grow until there are
        columns enough for the depth and one beyond.
        """
        digits = self.max_digits if keep_digits else max(self.max_digits, group * (self.max_depth + 2))
        if digits // group <= self.max_depth:
            raise CarrylensError(
                f"A chain of depth {self.max_depth} needs {group * (self.max_depth + 1)} digits, and the longest "
                f"operands have {digits}. Raise --max-digits, or lower --max-depth."
            )
        return replace(self, max_digits=digits, group=group)

    @property
    def test_width(self) -> int:
        """Return one width for every tested depth, so that a problem's length says nothing of its depth."""
        return min(self.columns, MAX_DEPTH + 1)

    def in_words(self, layers: int, steps: int, tokens: int) -> str:
        count = min(self.trained_layers or 0, layers)
        trained = f"the last {count} layers" if count else "every weight"
        decay = f"a weight decay of {self.weight_decay}" if self.weight_decay else "no weight decay"
        how = f"AdamW, with {decay},"
        if self.optimizer == "muon":
            rest = "the norms" if count else "the embeddings, the output layer and the norms"
            how = f"Muon for the layers' matrices, with {decay}, and AdamW for {rest}, with none,"
        rate = f"rose for {self.warmup:.1%} of the steps to" if self.warmup else "started at"
        held = f", stayed there until {self.held:.0%} of them" if self.held else ""
        sentences = [
            f"We trained {trained} by {how} for {steps:,} steps of {self.batch} sums, about {tokens:,} tokens, of up "
            f"to {self.max_digits} digits and depth {self.max_depth}.",
            f"The learning rate {rate} {self.learning_rate}{held}, and then fell linearly.",
            f"AdamW's betas were 0.9 and {self.adam_beta2}, and the seed was {self.seed}.",
        ]
        if self.bf16:
            sentences.append("The arithmetic was bfloat16.")
        if self.close_calls:
            sentences.append("Many columns of the random sums were made to come to 8, 9 or 10.")
        if self.passages:
            sentences.append(f"Each step also showed {self.passages} passages that the untuned model had written.")
        return " ".join(sentences)

    def saved_steps(self, steps: int) -> list[int]:
        return sorted({ceil(steps * part / self.checkpoints) for part in range(1, self.checkpoints + 1)})

    @property
    def widest(self) -> Problem:
        return Problem(10**self.max_digits - 1, 10**self.max_digits - 1)


@dataclass(frozen=True, kw_only=True)
class Training:
    """Changes to a training preset.

    Parameters
    ----------
    max_depth
        The deepest chain that training shows, in any column of any problem.
    steps
        Optimizer steps: 800, or in the paper preset as many as its token budget lasts. If given, every problem is
        fresh.
    batch
        Problems in a step, over all processes together: 16.
    max_digits
        The longest operands: 8, or four more than the depth, and 80 in the paper preset.
    learning_rate
        The peak of the schedule: 3e-4, or 1.5e-4 in the gentle preset and 5e-5 in the paper preset.
    bf16
        Compute in bfloat16, with the weights kept in float32, as the paper preset does.
    checkpoints
        How often, evenly spaced, to save the model and score it on held-out problems: 5 times, or 10 in the paper
        preset.
    seed
        Seeds the problems: 0, or 42 in the paper preset.
    optimizer
        adamw, or muon, which trains the layers' matrices with Muon and the rest with AdamW.
    trained_layers
        Train only so many layers, counted from the last, and not the embeddings: 20. With 0, as in the paper
        preset, all weights are trained.
    held
        The share of the steps before the learning rate starts to fall: 0.5, or 0 in the paper preset.
    close_calls
        Make many columns of the random problems come to 8, 9 or 10, as all but the paper preset do.
    """

    max_depth: int = 4
    steps: int | None = None
    batch: int | None = None
    max_digits: int | None = None
    learning_rate: float | None = None
    bf16: bool | None = None
    checkpoints: int | None = None
    seed: int | None = None
    optimizer: Optimizer | None = None
    trained_layers: int | None = None
    held: float | None = None
    close_calls: bool | None = None

    def __post_init__(self) -> None:
        check_depth(self.max_depth, self.max_digits)
        for name in ("steps", "batch", "checkpoints"):
            check_size(name, getattr(self, name))
        if self.learning_rate is not None and not (isfinite(self.learning_rate) and self.learning_rate > 0):
            raise CarrylensError(f"A learning rate of {self.learning_rate} cannot train. Try 3e-4.")
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise CarrylensError(f"The seed {self.seed} is out of range. Choose one from 0 to {2**32 - 1}.")
        if self.optimizer not in (None, *get_args(Optimizer)):
            raise CarrylensError(f"Unknown optimizer {self.optimizer!r}. Choose muon or adamw.")
        check_size("trained_layers", self.trained_layers, least=0)
        if self.held is not None and not 0 <= self.held <= 1:
            raise CarrylensError(f"The learning rate cannot be held for {self.held} of the steps. Choose 0 to 1.")

    def recipe(self, preset: TrainingPreset) -> Recipe:
        if preset not in _PRESETS:
            raise CarrylensError(f"Unknown preset {preset!r}. Choose laptop, gentle or paper.")
        return self.applied_to(_PRESETS[preset](self.max_depth))

    def applied_to(self, recipe: Recipe) -> Recipe:
        changes = {name: value for name, value in asdict(self).items() if value is not None}
        if self.steps is not None:
            changes |= {"tokens": None, "epochs": 1}
        # Muon works on whole matrices, which FSDP splits between the processes.
        if is_sharded() and self.optimizer == "muon":
            raise CarrylensError("Muon cannot train a model that FSDP has split. Use --optimizer adamw.")
        if self.optimizer == "adamw":
            del changes["optimizer"]
        if self.trained_layers == 0:
            changes["trained_layers"] = None
        return replace(recipe, **changes)


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The shape and the training of a small adder.

    Parameters
    ----------
    layers
        The model's layers.
    heads
        Attention heads in each layer.
    width
        The size of the residual stream. Each head gets an even share of it.
    max_depth
        The deepest chain that training shows, in any column of any problem.
    max_digits
        The longest operands. Training shows every length up to that.
    steps
        Optimizer steps, of 64 problems each.
    checkpoints
        How often, evenly spaced, to save the model and look for its heads.
    seed
        Seeds the first weights and the problems.
    token_digits
        The digits in a token, counted from a number's right end: 1, 2 or 3.
    """

    layers: int = 3
    heads: int = 4
    width: int = 96
    max_depth: int = 5
    max_digits: int = 8
    steps: int = 4000
    checkpoints: int = 20
    seed: int = 0
    token_digits: int = 1

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "width"):
            check_size(name, getattr(self, name))
        if self.width % (2 * self.heads):
            raise CarrylensError(
                f"A width of {self.width} cannot be shared by {self.heads} heads, since each needs an even number for "
                f"its rotary positions. Choose a multiple of {2 * self.heads}."
            )
        if self.token_digits not in (1, 2, 3):
            raise CarrylensError(f"A token cannot hold {self.token_digits} digits. Choose 1, 2 or 3.")
        self.recipe()

    def recipe(self) -> Recipe:
        sizes = {name: getattr(self, name) for name in ("max_depth", "steps", "checkpoints", "seed")}
        training = Training(batch=64, learning_rate=3e-3, optimizer="muon", **sizes)
        usual = replace(_laptop(self.max_depth), warmup=0.015, weight_decay=0.1, trained_layers=None)
        usual = replace(usual, max_digits=self.max_digits)
        return training.applied_to(usual).in_groups(self.token_digits, keep_digits=True)


def is_sharded() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def _laptop(depth: int) -> Recipe:
    return Recipe(
        max_depth=depth,
        steps=800,
        tokens=None,
        epochs=1,
        batch=16,
        max_digits=max(8, depth + 4),
        learning_rate=3e-4,
        warmup=0.03,
        held=0.5,
        close_calls=True,
        zeros=True,
        trained_layers=20,
        adam_beta2=0.98,
        optimizer="adamw_torch_fused",
        bf16=False,
        checkpoints=5,
        seed=0,
    )


def _gentle(depth: int) -> Recipe:
    return replace(_laptop(depth), passages=2, learning_rate=1.5e-4)


def _paper(depth: int) -> Recipe:
    """Return the recipe of the paper's Table 5. It gives no batch size."""
    return Recipe(
        max_depth=depth,
        steps=None,
        tokens=(6 * depth + 1) * 10**6,
        epochs=15,
        batch=16,
        max_digits=80,
        learning_rate=5e-5,
        warmup=0.0,
        adam_beta2=0.999,
        optimizer="adamw_torch",
        bf16=True,
        checkpoints=10,
        seed=42,
    )


_PRESETS = {"laptop": _laptop, "gentle": _gentle, "paper": _paper}


@dataclass(frozen=True, kw_only=True)
class StoredRecipe(Recipe):
    preset: str


def stored_recipe(manifest: Manifest) -> StoredRecipe:
    return validated(
        as_json(manifest.training), StoredRecipe, "The run's manifest", "Run its command into a new folder"
    )


# The preset of a model that is trained from random weights.
GROW = "grow"


_MOST_PASSAGES = 200
_MOST_CHARACTERS = 2**22


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """What follows training.

    Parameters
    ----------
    analyse
        Study the tuned and the untuned model. Without it the checkpoints stay, so that a later run can.
    problems
        CC problems, and as many OC problems, at each depth.
    pairs
        Pairs for finding heads at each depth; as many fresh ones confirm them.
    text
        A UTF-8 file of ordinary text, a passage on each line, on which to measure what tuning cost. By default, 16
        short passages that come with carrylens.
    keep_checkpoints
        Keep each checkpoint's weights after the analysis.
    """

    analyse: bool = True
    problems: int = 50
    pairs: int = 16
    text: Path | None = None
    keep_checkpoints: bool = False

    def __post_init__(self) -> None:
        for name in ("problems", "pairs"):
            check_size(name, getattr(self, name), least=2)

    def passages(self) -> list[str]:
        source = files("carrylens.addition") / "prose.txt" if self.text is None else Path(self.text)
        try:
            with source.open(encoding="utf-8-sig") as file:
                lines = [line.strip() for line in file.read(_MOST_CHARACTERS).splitlines()]
        except (OSError, UnicodeError) as error:
            raise CarrylensError(f"Cannot read {source} as text. Give a UTF-8 file for --text.") from error
        if len(passages := [line for line in dict.fromkeys(lines) if " " in line][:_MOST_PASSAGES]) < 2:
            raise CarrylensError(f"{source} has fewer than two passages. Put one, of several words, on each line.")
        return passages
