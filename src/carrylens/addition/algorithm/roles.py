"""The two roles in writing a digit: fetching its column, and fetching its carry. They are addition's own hypothesis.

Every digit of a sum but the last is a text, if the next column decides its carry. A fifth of the pairs of digits are
never the column of a finding or a tuning text.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import Any, cast

import numpy as np
import pandas as pd

from carrylens.addition.algorithm.steps import Steps
from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.sampling import SPLITS, Split, stable_hash, uniform_problems
from carrylens.addition.arithmetic.tasks import COLUMN_SUM, digit_hypothesis, digit_inputs
from carrylens.addition.sums.engine import SumEngine
from carrylens.errors import DoesNotApply
from carrylens.methods.model import Model
from carrylens.methods.variables.interchanges import Interchanges, Swapped
from carrylens.methods.variables.subspace import Directions
from carrylens.progress import Advance, ignore
from carrylens.tasks.counterfactuals import Counterfactuals
from carrylens.tasks.hypothesis import Case
from carrylens.tasks.task import Task

_VARIABLES = {"column": COLUMN_SUM, "carry": "carry"}
_HELD_OUT = 5
# The model must get more than this share of the tuning digits right, and a role's parts of the tuning swaps.
_ENOUGH = 0.6
_RANKS = {"column": 16, "carry": 4}
_SITES_TRIED = 2
_MASK_STEPS = 20
# The sums that roles are looked for in have so many digits, if the model can add those, and at least three columns.
DIGITS = 5


@dataclass(frozen=True)
class Roles:
    """Sums of one `width` without an overflow: `count` to search on, half as many to tune on, and `count` to test.

    `parts` has the heads, or the subspace, that a search has found for `column` and for `carry`.
    """

    model: Model
    width: int
    count: int
    seed: int
    parts: Mapping[str, Swapped] = field(default_factory=dict)
    _steps: dict[str, Steps] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, count: int, seed: int, digits: int = DIGITS) -> "Roles":
        group = cast(SumEngine, model._engine).prompter.group
        return cls(model, digits if group == 1 else max(3, ceil(digits / group)), count, seed)

    def widest(self) -> "Roles":
        """Return the roles at the greatest width, up to this one, at which the model gets most digits right."""
        for width in range(self.width, 1, -1):
            roles = Roles(self.model, width, self.count, self.seed)
            if roles.steps("tune").measure({"": []})["right"].mean() > _ENOUGH:
                return roles
        raise DoesNotApply(
            f"The model gets under {_ENOUGH:.0%} of digits right in sums of up to {self.width} columns. If it knows "
            "only one length, give that to a study as --lengths."
        )

    @property
    def engine(self) -> SumEngine:
        return cast(SumEngine, self.model._engine)

    def heads(self, role: str) -> list[str]:
        """Return a role's heads. It has none if it was found as a subspace."""
        return [part for part in self.parts[role] if isinstance(part, str)]

    def sums(self, split: Split, width: int, count: int, overflow: bool = False) -> list[Problem]:
        """Sample uniform sums of so many columns."""
        return uniform_problems(width, count, split, self.seed, group=self.engine.prompter.group, overflow=overflow)

    def steps(self, split: Split) -> Steps:
        """Return a set's steps on which roles are swapped."""
        if split not in self._steps:
            sums = self.sums(split, self.width, max(1, self.count // 2) if split == "tune" else self.count)
            plain = Steps.of(self.engine, sums).select("is_plain")
            self._steps[split] = plain if split == "test" else plain.select(~self._are_held_out(plain.frame))
        return self._steps[split]

    def find(self, role: str, advance: Advance = ignore) -> Swapped:
        """Return the heads of a role. Where no set of whole heads has it alone, return a subspace if that does."""
        layers = [f"L{layer}H*" for layer in self.steps("find").upper_layers]
        finding, tuning = (self.swaps(role, split, layers) for split in SPLITS[:2])
        heads = finding.choose("head", tuning, _MASK_STEPS, self.seed, advance)
        if tuning.test(heads)["right"].mean() > _ENOUGH:
            return heads
        finding, tuning = (self.swaps(role, split, ["L*ATT", "L*RES"]) for split in SPLITS[:2])
        sites = finding.nominate(_RANKS[role]).index[:_SITES_TRIED]
        fits = [
            finding.fit(site, min(_RANKS[role], finding.width(site) // 2), tuning, seed=self.seed) for site in sites
        ]
        options: list[Swapped] = [heads, *([fit] for fit in fits)]
        return max(options, key=lambda parts: self.swaps(role, "tune", parts).test(parts)["right"].mean())

    def swaps(self, role: str, split: Split, parts: Swapped = ("L*H*",), side: str = "") -> Interchanges:
        """Return a set's swaps of a role, or of one `side` of the column, ready for these parts to be swapped."""
        variable = _VARIABLES[role]
        task = self._drawn.apart(variable, side, split) if side else self._drawn.telling(variable, split)
        return self._recorded(task, split, parts)

    def together(self) -> pd.DataFrame:
        """Swap both roles of test sums at once, each from a source of its own."""
        parts = self.parts
        tasks = self._drawn.together([_VARIABLES[role] for role in parts])
        every = [part for own in parts.values() for part in own]
        (first, own), *others = zip(
            (self._recorded(task, "test", every) for task in tasks), parts.values(), strict=True
        )
        return first.test(own, others)

    def looks(self, heads: Sequence[str]) -> pd.DataFrame:
        """Return each head's mean attention, on tuning sums, to each place that it could be pointed at."""
        steps = self.steps("tune")
        weights, _ = steps.read(heads)
        table = pd.DataFrame(index=heads)
        for offset, ahead in enumerate(("", "next ")):
            on_digits = weights[np.arange(len(steps)), :, :, steps.frame["column"] + offset].mean(0)
            table[[f"{ahead}x", f"{ahead}y"]] = on_digits
            table[f"{ahead}column"] = on_digits.sum(1)
        return table

    def with_digits(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return test swaps with the answer's `digit`, and whether the source's column was `held_out`."""
        frame = self.steps("test").frame.set_index(pd.Index([case.text for case in self._drawn.sets["test"]]))
        sources = frame.loc[rows["source"]]
        return rows.assign(digit=sources["digit"].to_numpy(), held_out=self._are_held_out(sources))

    def as_rows(self, role: str, parts: Swapped) -> pd.DataFrame:
        """Return a role's parts as the rows of a table. A subspace has its `basis` there, row after row."""
        return pd.DataFrame(
            {"role": role, "width": self.width, "part": getattr(part, "component", part)}
            | {"rank": getattr(part, "rank", 0), "basis": np.ravel(getattr(part, "basis", [])).astype(float)}
            for part in parts
        )

    def with_rows(self, rows: pd.DataFrame) -> "Roles":
        """Return the roles with the width and the parts of such rows."""
        parts: dict[str, list[Any]] = {}
        for role, part, rank, basis in rows[["role", "part", "rank", "basis"]].to_numpy():
            parts.setdefault(role, []).append(Directions(part, np.reshape(basis, (-1, rank))) if rank else part)
        return Roles(self.model, int(rows["width"].iloc[0]), self.count, self.seed, parts)

    def _recorded(self, task: Task, split: Split, parts: Swapped) -> Interchanges:
        if not task:
            raise DoesNotApply(f"Sums of {self.width} columns give too few swaps. Give more --sums.")
        names = [part if isinstance(part, str) else part.component for part in parts]
        return Interchanges(self.model, task, "last", names, self.steps(split))

    def _are_held_out(self, frame: pd.DataFrame) -> np.ndarray:
        columns = zip(frame["x_digit"], frame["y_digit"], strict=True)
        return np.array([stable_hash(f"{x} {y} {self.seed}") % _HELD_OUT == 0 for x, y in columns], bool)

    @cached_property
    def _drawn(self) -> Counterfactuals:
        prompter = self.engine.prompter
        hypothesis = digit_hypothesis(prompter, "+", self.width, range(1, self.width), [1])

        def cases(split: Split) -> list[Case]:
            steps = self.steps(split).frame[["x", "y", "digit"]].to_numpy()
            inputs = (digit_inputs(Problem(int(x), int(y), group=prompter.group), at) for x, y, at in steps)
            return list(map(hypothesis.case_of, inputs))

        sets: dict[str, Sequence[Case]] = {split: cases(split) for split in SPLITS}
        none_apart = {variable: set[str]() for variable in hypothesis.variables}
        return Counterfactuals(hypothesis, sets, none_apart, self.seed, complete=prompter.prompting.chat)
