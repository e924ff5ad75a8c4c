"""Addition's own hypothesis as the source of a search for a variable. No torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast, get_args

from carrylens.addition.arithmetic import sampling
from carrylens.addition.arithmetic.problem import Pair
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.arithmetic.sampling import check_depth
from carrylens.addition.arithmetic.tasks import VariableName, digit_hypothesis, problem_of
from carrylens.addition.opening import SumOpening
from carrylens.addition.source import Sums
from carrylens.errors import CarrylensError, check_choice, check_size
from carrylens.methods.opening import Opening
from carrylens.study.source import Scope
from carrylens.study.variable_source import HypothesisSource, text_counts
from carrylens.tasks.counterfactuals import Counterfactuals
from carrylens.tasks.hypothesis import Hypothesis, Values


@dataclass(frozen=True, kw_only=True)
class SumVariable(HypothesisSource, Sums):  # type: ignore[misc]
    """The swaps of addition's own hypothesis. Its sizes have the answer's `digits`, and depths as `groups`."""

    width: int

    @classmethod
    def of(
        cls,
        name: Any,
        digit: int,
        depths: list[int],
        width: int | None,
        widths: Sequence[int],
        sizes: dict[str, Any],
        seed: int,
    ) -> SumVariable:
        """Return the source of a search on sums of one `width`, whose parts are also tested at further `widths`."""
        check_choice(name, get_args(VariableName))
        check_size("digit", digit)
        check_depth(min(depths, default=0))
        width = width or check_depth(depths[-1]) + digit - 1
        for each in (width, *widths):
            check_depth(depths[-1], each)
            if each < digit + depths[-1]:
                raise CarrylensError(
                    f"Digit {digit} of {each} has no carry of depth {depths[-1]}. Give an earlier digit, or wider sums."
                )
        digest = f"{name} {width} {depths} {sizes['count']}" + (f" {digit}" if digit > 1 else "")
        fixed = sizes | {
            "variables": [name],
            "digits": [digit],
            "groups": depths,
            "widths": list(dict.fromkeys(widths)),
        }
        # A model that cannot add is not refused, since that too is a finding about its variables.
        scope = Scope(seed=seed, force=True)
        about = {"name": f"{name} at digit {digit}", "digest": digest}
        return cls(op="-" if name == "borrow" else "+", width=width, scope=scope, fixed=fixed, about=about)

    def opened(self, opening: Opening, quiet: bool) -> tuple[Self, Opening]:
        study, sums = Sums.opened(self, opening, quiet)
        reads = study._hypothesis(cast(SumOpening, sums).prompter).reads
        return replace(study, fixed={**study.fixed, "reads": reads}), sums

    def first_pairs(self) -> list[Pair]:
        return []

    def _hypothesis(self, prompter: Prompter) -> Hypothesis:
        return digit_hypothesis(prompter, self.op, self.width, self.sizes["digits"], self.sizes["groups"])

    @property
    def _counterfactuals(self) -> Counterfactuals:
        def belongs(values: Values, split: str) -> bool:
            return sampling.split_of(problem_of(values, self.op, self.group)) == split

        if (key := ("counterfactuals", self.width)) not in self.memo:
            prompter = self.model._prompter
            drawn = Counterfactuals.of(self._hypothesis(prompter), text_counts(self.sizes["count"]), self.seed, belongs)
            self.memo[key] = replace(drawn, complete=prompter.prompting.chat)
        return self.memo[key]
