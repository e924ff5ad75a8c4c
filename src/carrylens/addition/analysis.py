"""How a tuned model is studied. No torch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from math import ceil
from pathlib import Path
from typing import Any

from carrylens.addition.arithmetic.problem import Pair, Problem
from carrylens.addition.arithmetic.sampling import Split, both_kinds, carry_pairs
from carrylens.addition.arithmetic.signs import Op
from carrylens.addition.evidence.training import TARGET_DEPTH
from carrylens.errors import CarrylensError, check_size
from carrylens.study.record import Record
from carrylens.study.scope import Size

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


def text_digest(passages: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(passages)).encode()).hexdigest()[:16]


# The preset of a model that is trained from random weights.
GROW = "grow"


@dataclass(frozen=True)
class TuningSettings:
    """The problems that every model of a tuning is given. All CC and OC problems are `width` columns wide.

    While an earlier model is measured, `tuned` holds the tables of the tuned one.
    """

    preset: str
    trained_depth: int
    width: int
    problems: int
    pairs: int
    passages: Sequence[str]
    tuned: Record | None = None
    # Not the training's seed, so that runs of several seeds meet the same problems.
    seed: int = 0
    op: Op = "+"
    parts: tuple[str, ...] = ()
    group: int = 1
    force: bool = False

    def by_preset(self, quick: Size, standard: Size, paper: Size) -> Size:
        """All but the paper preset take a study's quick sizes."""
        return paper if self.preset == "paper" else quick

    def unit_key(self, *details: object) -> str:
        return "-".join(("add", *map(str, details)))

    def sizes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("trained_depth", "width", "problems", "pairs", "seed")}

    @property
    def depths(self) -> range:
        return range(1, self.width)

    @property
    def deep(self) -> range:
        """Return where the circuit is looked for: the trained depths beyond 2, or depth 3 if there are none."""
        return range(TARGET_DEPTH, min(max(TARGET_DEPTH, self.trained_depth) + 1, self.width))

    def chains(self, depth: int, count: int, split: Split) -> list[Problem]:
        return both_kinds(depth, count, split, self.seed, self.width, group=self.group)

    def deep_pairs(self) -> list[Pair]:
        each = 2 * ceil(self.pairs / len(self.deep))
        return [
            pair
            for depth in self.deep
            for pair in carry_pairs(depth, each, "test", self.seed, self.width, group=self.group)
        ]

    def twinned(self, split: Split) -> tuple[list[Problem], list[Problem]]:
        """Return deep problems, and for each one of the same kind and another depth."""
        each = ceil(self.pairs / len(self.deep)) * (2 if split == "test" else 1)
        by_depth = {depth: self.chains(depth, each, split) for depth in range(1, self.deep[-1] + 1)}
        couples = []
        for depth in self.deep:
            others = [other for other in by_depth if other != depth]
            couples += [(own, by_depth[others[i // 2 % len(others)]][i]) for i, own in enumerate(by_depth[depth])]
        return [own for own, _ in couples], [twin for _, twin in couples]
