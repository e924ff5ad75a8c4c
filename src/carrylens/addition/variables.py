"""The pairs of sums on which a digit's variables are searched for. No torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import ceil
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from carrylens.addition.arithmetic.sampling import Split, both_kinds, check_depth, mostly_close
from carrylens.addition.arithmetic.signs import Op
from carrylens.addition.arithmetic.tasks import VARIABLES, VariableName, in_words
from carrylens.study.experiment import Experiment, Sizes, Unit
from carrylens.study.variable_settings import SetName, VariableSettings
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.methods.model import Model


_SOURCES = {"find": 8, "tune": 3}

_TUNING_SUMS = 64

_FINDING_SUMS = 192


def from_sums(
    name: VariableName, depths: Sequence[int], width: int, widths: Sequence[int], count: int, seed: int, group: int
) -> Callable[[Model, SetName], Task]:
    """Each test sum is the base of one pair, so that the pairs can count as independent."""
    for each in (width, *widths):
        check_depth(max(depths), each)

    def draw(model: Model, chosen: SetName) -> Task:
        own: Split = chosen if chosen in ("find", "tune") else "test"
        each = ceil({"find": _FINDING_SUMS, "tune": _TUNING_SUMS}.get(own, count) / 2 / len(depths))
        columns = chosen if isinstance(chosen, int) else width
        op: Op = "-" if name == "borrow" else "+"
        sample = mostly_close if own == "find" else both_kinds
        problems = [one for depth in depths for one in sample(depth, each, own, seed, columns, op, group)]
        return model.sums.interchanges(name, problems, _SOURCES.get(own, 1), seed, chosen == "idle")

    return draw


def searches(
    search: Experiment, depths: Sequence[int], width: int, count: int, seed: int, group: int, **how: Any
) -> Iterator[Unit]:
    """Yield the units of the `search` for each variable of a sum's digit. Their rows gain the column `variable`."""
    for name in VARIABLES:
        settings = VariableSettings(
            what=in_words(name),
            draw=from_sums(name, depths, width, (), count, seed, group),
            seed=seed,
            **how,
        )
        for unit in search.listed(Sizes(**search.sizes(settings)), settings):
            yield unit.again(methodcaller("of", variable=name), name, variable=name)
