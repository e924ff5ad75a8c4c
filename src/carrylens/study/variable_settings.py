"""What is asked of the search for a variable, and the sets of pairs that it uses. No torch."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from carrylens.batching import grouped
from carrylens.errors import CarrylensError, check_size
from carrylens.methods.patching.pairs import Where
from carrylens.sites import Component
from carrylens.tasks.splitting import leading, make_up, split
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.methods.model import Model


# The `idle` pairs are of test texts whose swap should change nothing. A number is a further width to test at.
SetName = Literal["find", "tune", "test", "idle"] | int
STEPS = 80
_RANKS = (1, 2, 4, 8, 16)
_SHARES = (0.5, 0.25, 0.25)
_LEAST_PAIRS = 48
_PAIRS = {"find": 512, "tune": 128}


@dataclass(frozen=True, kw_only=True)
class VariableSettings:
    """What the search for a variable was asked for.

    `draw` gives a set's pairs, which may be none. `what` names the variable in a sentence.
    """

    what: str
    draw: Callable[[Model, SetName], Task]
    at: Where = "last"
    component: str | None = None
    rank: int | None = None
    steps: int = STEPS
    seed: int
    widths: tuple[int, ...] = ()
    with_random_weights: bool = True
    parts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_size("rank", self.rank)
        check_size("steps", self.steps)
        if self.component and Component.parse(self.component).site not in ("residual", "attention", "mlp", "head"):
            raise CarrylensError(
                f"{self.component} cannot hold a subspace here. Name one like L8RES, L8ATT, L8MLP or L8H3."
            )

    @property
    def ranks(self) -> Sequence[int]:
        return _RANKS if self.rank is None else (self.rank,)


def from_pairs(task: Task, count: int, seed: int) -> tuple[Callable[[Model, SetName], Task], list[int], list[str]]:
    """Return the function that draws each set, the sizes of the three sets, and sentences on what they hold."""
    distinct = len({(pair.base, pair.source) for pair in task.pairs})
    if distinct < _LEAST_PAIRS:
        raise CarrylensError(
            f"{distinct} pairs are too few to fit a subspace on some and test it on others. Give at least "
            f"{_LEAST_PAIRS}; 400 are a good start."
        )
    dealt = split(task, _SHARES, seed)
    sentences = [*task.left_out, *make_up(task, dict(zip(("finding", "tuning", "test"), dealt, strict=True)))]
    # A search reads only the texts and the answers, so no other column of a file can change its result.
    bare = replace(task, columns=task.columns[[]], hold_out=None)
    most = _PAIRS | {"test": count}
    sets = {name: bare.select(leading(task, own, most[name])) for name, own in zip(most, dealt, strict=True)}
    return partial(_chosen, sets | {"idle": _idle(sets["test"])}), [len(own) for own in sets.values()], sentences


def shuffled(task: Task, seed: int) -> Task:
    """Return the same texts, each pair with another's answers and value."""
    lenders = task.select(random.Random(seed).sample(range(len(task)), len(task)))
    couples = zip(task.pairs, lenders.pairs, strict=True)
    return replace(lenders, pairs=[replace(own, targets=other.targets, foils=other.foils) for own, other in couples])


def with_texts_exchanged(task: Task) -> Task:
    """Return the pairs with each source in its base's place, to see whether the source itself gives the target."""
    pairs = [
        replace(pair, base=pair.source, source=pair.base, spans=tuple(span.turned for span in pair.spans))
        for pair in task.pairs
    ]
    return replace(task, pairs=pairs)


def with_own_answers(task: Task) -> Task:
    """Return the pairs that have foils, with those as their targets: a foil is what the base itself should answer."""
    chosen = task.select([at for at, pair in enumerate(task.pairs) if pair.foils])
    return replace(chosen, pairs=[replace(pair, targets=pair.foils, foils=pair.targets) for pair in chosen.pairs])


def _chosen(sets: dict[str, Task], _: Model, name: SetName) -> Task:
    return sets[str(name)]


def _idle(task: Task) -> Task:
    """Two bases with the same target and the same foil have one value, so each can be the other's source."""
    chosen = []
    pairs = []
    for indices in grouped(task.pairs, lambda pair: (pair.targets, pair.foils)).values():
        for index, other in zip(indices, [*indices[1:], indices[0]], strict=True):
            pair = task.pairs[index]
            lender = task.pairs[other]
            if pair.foils and pair.base != lender.base:
                spans = tuple(own._replace(source=its.base) for own, its in zip(pair.spans, lender.spans, strict=True))
                pairs.append(replace(pair, source=lender.base, targets=pair.foils, foils=pair.targets, spans=spans))
                chosen.append(index)
    return replace(task.select(chosen), pairs=pairs)
