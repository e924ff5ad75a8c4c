"""How a model is fine-tuned. No torch."""

from dataclasses import asdict, dataclass, replace
from math import ceil, isfinite
from typing import Literal

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.sampling import MAX_DEPTH, check_depth
from carrylens.errors import CarrylensError
from carrylens.limits import check_size

TrainingPreset = Literal["laptop", "paper"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every choice of a training run. Without `steps`, it lasts as long as its `tokens` do."""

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

    @property
    def test_width(self) -> int:
        """One width for every tested depth, so that a problem's length says nothing of its depth."""
        return min(self.max_digits, MAX_DEPTH + 1)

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
        Optimizer steps: 800 on a laptop, and in the paper preset as many as its token budget lasts. If given, every
        problem is fresh.
    batch
        Problems in a step, over all processes together: 16.
    max_digits
        The longest operands: 8 on a laptop, or four more than the depth, and 80 in the paper.
    learning_rate
        The peak of a linear schedule: 2e-4 on a laptop, and 5e-5 in the paper.
    bf16
        Compute in bfloat16, with the weights kept in float32, as the paper preset does.
    checkpoints
        How often, evenly spaced, to save the model and score it on held-out problems: 5 times, or 10 in the paper
        preset.
    seed
        Seeds the problems: 0, or 42 in the paper preset.
    """

    max_depth: int = 4
    steps: int | None = None
    batch: int | None = None
    max_digits: int | None = None
    learning_rate: float | None = None
    bf16: bool | None = None
    checkpoints: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_depth(self.max_depth, self.max_digits)
        for name in ("steps", "batch", "checkpoints"):
            check_size(name, getattr(self, name))
        if self.learning_rate is not None and not (isfinite(self.learning_rate) and self.learning_rate > 0):
            raise CarrylensError(f"A learning rate of {self.learning_rate} cannot train. Try 2e-4.")
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise CarrylensError(f"The seed {self.seed} is out of range. Choose one from 0 to {2**32 - 1}.")

    def recipe(self, preset: TrainingPreset) -> Recipe:
        if preset not in _PRESETS:
            raise CarrylensError(f"Unknown preset {preset!r}. Choose laptop or paper.")
        changes = {name: value for name, value in asdict(self).items() if value is not None}
        if self.steps is not None:
            changes |= {"tokens": None, "epochs": 1}
        return replace(_PRESETS[preset](self.max_depth), **changes)


def _laptop(depth: int) -> Recipe:
    return Recipe(
        max_depth=depth,
        steps=800,
        tokens=None,
        epochs=1,
        batch=16,
        max_digits=max(8, depth + 4),
        learning_rate=2e-4,
        warmup=0.03,
        adam_beta2=0.98,
        optimizer="adamw_torch_fused",
        bf16=False,
        checkpoints=5,
        seed=0,
    )


def _paper(depth: int) -> Recipe:
    """The paper's Table 5. It gives no batch size."""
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


_PRESETS = {"laptop": _laptop, "paper": _paper}
