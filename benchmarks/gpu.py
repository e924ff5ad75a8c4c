"""Try a GPU on a model of Mistral-7B's shape with random weights, so that nothing is downloaded.

Each step prints its time, and its peak memory beside carrylens's estimate. One forecasts the paper's preset. All are
run in bfloat16 and then in float32, each with as many of the model's layers as the device holds.
"""

import argparse
import warnings
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import plain
import torch
from batch import Batch
from harness import carry_source, measure
from transformers import AutoConfig, AutoModelForCausalLM

import carrylens
from carrylens.addition.arithmetic.sampling import carry_pairs, uniform_problems
from carrylens.addition.repair.apply import answers
from carrylens.addition.source import Sums
from carrylens.addition.sums.digits import as_task, carry_patches
from carrylens.addition.sums.engine import open_sums
from carrylens.addition.training.adder import adder_tokenizer
from carrylens.addition.training.job import Needs, Processes
from carrylens.addition.training.mixture import answer_logits, pack_problems, step_problems
from carrylens.addition.training.trainer import choose_trained
from carrylens.engine.devices import GIB, choose_device, free_bytes, release_memory
from carrylens.sites import Head
from carrylens.study.running import memory_needed
from carrylens.study.units import Work

FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
# The family, its number of layers, and those fields.
SHAPES = {
    "Mistral-7B": ("mistral", 32, 4096, 14336, 32, 8, 128, 32000),
    "Llama-2-7B": ("llama", 32, 4096, 11008, 32, 32, 128, 32000),
    "Gemma-7B": ("gemma", 28, 3072, 24576, 16, 16, 256, 256000),
    "Gemma2-2B": ("gemma2", 26, 2304, 9216, 8, 4, 256, 256000),
    "small": ("mistral", 2, 32, 64, 4, 2, 8, 128),
}
# Of the largest effect. A random model's probabilities are so small that any absolute bound would pass.
TOLERANCE = 1e-3
# Of the free memory. The rest is for batches, and for the moments of the layers that are trained.
WEIGHTS_SHARE = 0.62
PAIRS = 4
STEPS = 3
PRECISIONS = ("bfloat16", "float32")


def config_of(name, layers=0):
    family, depth, *sizes = SHAPES[name]
    return AutoConfig.for_model(family, num_hidden_layers=layers or depth, **dict(zip(FIELDS, sizes, strict=True)))


def random_model(name, device, dtype=torch.float32, most_layers=0):
    place = choose_device(device)
    for layers in range(most_layers or SHAPES[name][1], 0, -1):
        config = config_of(name, layers)
        with torch.device("meta"):
            count = AutoModelForCausalLM.from_config(config).num_parameters()
        if count * dtype.itemsize < WEIGHTS_SHARE * free_bytes(place):
            break
    torch.manual_seed(0)
    with place:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


class Trial:
    """Each step returns what it has to say."""

    def __init__(self, stock, preset):
        self.stock = stock
        self.preset = preset
        self.model = carrylens.open_model(stock, tokenizer=adder_tokenizer(1))
        with open_sums(self.model) as engine:
            self.prompter = engine.prompter
            self.estimate = memory_needed(engine)

    def parity(self):
        model, pairs = self.model, carry_pairs(1, PAIRS, "find")
        heads = sorted({(model.layers * part // 6, part % model.heads) for part in range(6)})
        found = torch.tensor(
            carry_patches(model, as_task(model, pairs), [str(Head(*head)) for head in heads])["effect"].tolist()
        ).view(PAIRS, -1)
        reference = torch.stack(list(plain.effects(self.stock, Batch.of(self.prompter, pairs), heads).values()), 1)
        share = float((found - reference).abs().max() / reference.abs().max())
        if self.stock.dtype == torch.float32 and not share <= TOLERANCE:
            raise RuntimeError(f"The engine and the plain loop disagree by {share:.0e} of the largest effect.")
        return f"within {share:.0e} of the plain loop's largest effect"

    def map(self):
        rows = carry_patches(self.model, as_task(self.model, carry_pairs(1, PAIRS, "find")), method="exact")
        return f"{len(rows) // PAIRS:,} heads patched exactly, on {PAIRS} pairs"

    def circuit(self):
        study = Sums(work=Work(self.model))
        runs = study.circuit(
            *(study.draw(split, 2 * PAIRS) for split in ("find", "test")), steps=STEPS, shares=(0.001, 0.1)
        )
        return f"{runs['total'].max():,.0f} edges searched, on {2 * PAIRS} pairs"

    def variable(self):
        site = f"L{self.model.layers * 3 // 4}RES"
        source = carry_source(self.model, site)
        finding, testing = (source.recorded("carry", split) for split in ("tune", "test"))
        rows = testing.test([finding.fit(site, 1, finding, STEPS)])
        return f"{STEPS} steps of a fit in {site}, and {len(rows)} swaps"

    def repair(self):
        calibration = carrylens.Calibration(pairs=PAIRS, problems=8, steps=STEPS, heads=4)
        plan = carrylens.calibrate(self.model, "guided", calibration=calibration, quiet=True)
        rows = answers(self.model, uniform_problems(20, PAIRS, "test"), {"guided": plan}, stop_early=True)
        return f"{STEPS} steps of the guided fit, and {len(rows)} sums of 20 digits"

    def record(self):
        texts = [self.model.prompt(problem) for problem in uniform_problems(12, 16 * PAIRS, "test")]
        edits = [carrylens.Edit.scale(f"L{number % self.model.layers}N{number // 2}", 0.5) for number in range(100)]
        found = self.model.record(texts, "L*RES", at="all", edits=edits)
        return f"{len(found)} residuals of {len(texts)} texts, with {len(edits)} neurons edited"

    def study(self):
        """A random model cannot add, so the study is forced, and its search for a variable has every control."""
        scope = carrylens.Scope(depths=(1,), pairs=PAIRS, problems=PAIRS, lengths=(3,), sums=PAIRS, force=True)
        with TemporaryDirectory() as folder:
            whole = carrylens.run_study(self.model, out=Path(folder) / "study", scope=scope, quiet=True)
            carrylens.variable(self.model, out=Path(folder) / "variable", count=16, steps=STEPS, rank=1, quiet=True)
        return f"a study with {len(whole.tables)} tables, and a search for a variable"

    def forecast(self):
        with TemporaryDirectory() as folder:
            found = carrylens.forecast_study(self.model, out=Path(folder) / "run", preset=self.preset)
        return f"the {self.preset} preset would take {found.seconds / 3600:.1f} hours"

    def training(self):
        """The paper's recipe on the last eighth of the layers, since no one GPU holds Adam's moments for them all."""
        if self.stock.dtype != torch.float32:
            return "left out, since training keeps its weights in float32"
        stock, device = self.stock.train(), self.stock.device
        recipe = carrylens.Training(trained_layers=max(1, self.model.layers // 8), steps=STEPS).recipe("paper")
        room = free_bytes(device) + stock.get_memory_footprint() if torch.cuda.is_available() else float("inf")
        needs = Needs.of(stock.config, self.prompter, recipe, Processes.launched(), room)
        self.estimate = needs.memory / GIB
        choose_trained(stock, recipe)
        trained = [weight for weight in stock.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, recipe.learning_rate, foreach=torch.cuda.is_available())
        for step in range(STEPS):
            problems = step_problems(recipe, STEPS, step)
            for own in range(needs.passes):
                packed = pack_problems(self.prompter, problems[own :: needs.passes])
                packed = {name: part.to(device) for name, part in packed.items()}
                with torch.autocast("cuda", torch.bfloat16) if torch.cuda.is_available() else nullcontext():
                    loss = torch.nn.functional.cross_entropy(answer_logits(stock, packed), packed["targets"])
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return f"{STEPS} steps of {recipe.trained_layers} layers, in {needs.passes} passes each; loss {loss.item():.2f}"


# Training changes the weights, so it comes last.
WORK = ("parity", "map", "circuit", "variable", "repair", "record", "study", "forecast", "training")


def run(stock, work=WORK, preset="paper"):
    trial = Trial(stock, preset)
    on_a_gpu = torch.cuda.is_available() and stock.device.type == "cuda"
    for name in (name for name in WORK if name in work):
        release_memory()
        if on_a_gpu:
            torch.cuda.reset_peak_memory_stats()
        said, timing = measure(getattr(trial, name), 1)
        peak = torch.cuda.max_memory_allocated() / GIB if on_a_gpu else timing.gib
        print(f"{name}: {timing.median:.1f} s, {peak:.1f} GiB of an estimated {trial.estimate:.1f}; {said}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Mistral-7B")
    parser.add_argument("--layers", type=int, default=0, help="by default, as many as fit")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtypes", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--only", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--preset", default="paper", help="the study to forecast")
    asked = parser.parse_args(arguments)
    # Random weights cannot add, as carrylens would say at every step.
    warnings.simplefilter("ignore", carrylens.CarrylensWarning)
    for dtype in asked.dtypes:
        release_memory()
        try:
            stock = random_model(asked.shape, asked.device, getattr(torch, dtype), asked.layers)
        except carrylens.CarrylensError as error:
            parser.exit(2, f"{error}\n")
        print(f"{asked.shape}, {stock.config.num_hidden_layers} layers, {dtype} on {stock.device}", flush=True)
        run(stock, asked.only, asked.preset)
        del stock


if __name__ == "__main__":
    main()
