"""The sources of a search for variables: a file of pairs, and a hypothesis. No torch."""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np

from carrylens.batching import grouped
from carrylens.errors import CarrylensError, check_choice, check_size
from carrylens.identity import code_digest
from carrylens.methods.opening import Opening
from carrylens.methods.variables.subspace import Directions, Subspace
from carrylens.sites import Component
from carrylens.study.manifest import VARIABLE
from carrylens.study.record import Record
from carrylens.study.source import Scope, Source
from carrylens.study.task_source import TaskSource, as_written, distinct_pairs
from carrylens.tasks.counterfactuals import MOST_FOR_A_RIVAL, SPAN, Counterfactuals
from carrylens.tasks.hypothesis import Hypothesis
from carrylens.tasks.task import Task, leading

if TYPE_CHECKING:
    from carrylens.methods.model import Model
    from carrylens.methods.variables.interchanges import Interchanges

Within = Literal["subspace", "heads", "neurons", "features"]
# The name of the one variable of a file of pairs.
_UNNAMED = "variable"
_RECORDED = {"subspace": [], "heads": ["L*H*"], "neurons": ["L*N*"], "features": ["L*F*"]}
_PAIRS = {"find": 512, "tune": 128}
_LEAST_PAIRS = 48
# A model must get more than this share of a hypothesis's real texts right.
_ABLE = 0.5


def variable_sizes(
    count: int,
    at: Any = "last",
    component: str | None = None,
    rank: int | None = None,
    steps: int = 200,
    within: Within = "subspace",
) -> dict[str, Any]:
    """Return the sizes of the search for a variable, once they are checked."""
    check_size("count", count, least=16)
    check_size("rank", rank)
    check_size("steps", steps)
    check_choice(within, get_args(Within))
    if within != "subspace" and (component or rank):
        raise CarrylensError(f"A component and a rank are for a subspace. With --in {within}, leave them out.")
    if component and Component.parse(component).site not in ("residual", "attention", "mlp", "head"):
        raise CarrylensError(f"{component} cannot hold a subspace here. Name one like L8RES, L8ATT, L8MLP or L8H3.")
    return {
        "count": count,
        "at": at if isinstance(at, str) else list(at),
        "within": within,
        "component": component,
        "ranks": [rank] if rank else [1, 2, 4, 8, 16, 32],
        "steps": steps,
        "recorded": [component] if component else _RECORDED[within],
    }


@dataclass(frozen=True, kw_only=True)
class VariableSource(Source):
    """The `study` of a search for variables. Its groups are its `variables`, and it draws the swaps that show each."""

    kind_name: str = VARIABLE

    @abstractmethod
    def real(self, variable: str, split: str = "test") -> Task:
        """Return pairs whose target is the base's own answer."""

    @abstractmethod
    def idle(self, variable: str) -> Task:
        """Return test pairs whose swap should change nothing, since both texts have one value of the variable."""

    @abstractmethod
    def require_searchable(self, variable: str) -> None:
        """Refuse, before any fit, a search that could show nothing."""

    def apart(self, variable: str, split: str) -> dict[str, Task]:
        """Return, for each thing that a variable is made from, swaps of that thing alone."""
        return {}

    def together(self) -> list[Task]:
        """Return a task for each variable, with the same bases as the others, and with the target of all swaps."""
        return []

    def swaps(self, variable: str, split: str) -> Task:
        """Return a set's pairs whose target has the source's value of the variable."""
        return self.draw(split, _PAIRS.get(split, self.sizes["count"]), [variable])

    def recorded(self, variable: str, pairs: str | Task, model: Model | None = None) -> Interchanges:
        """Return a task, or the swaps of the set of that name, recorded at the variable's place.

        A text is run only once for all of a study's tasks, until its `memo` is cleared.
        """
        from carrylens.methods.variables.interchanges import Interchanges

        kept = self.memo.setdefault(("interchanges", id(model)), {})
        if isinstance(pairs, str):
            if (variable, pairs) not in kept:
                kept[variable, pairs] = self.recorded(variable, self.swaps(variable, pairs), model)
            return kept[variable, pairs]
        at = [SPAN] if pairs.pairs and SPAN in pairs.spans else self.sizes["at"]
        place: Any = at if isinstance(at, str) else tuple(at)
        kept["last"] = Interchanges(model or self.model, pairs, place, self.sizes["recorded"], kept.get("last"))
        return kept["last"]

    @staticmethod
    def names(run: Record) -> list[str]:
        """Return the variables that a run has tested. One of format 3 had a single one, and no column for it."""
        rows = run.some("variable_tests")
        return list(dict.fromkeys(rows.get("variable", [run.manifest.sizes.get("what", "")])))

    @staticmethod
    def located(run: Record, variable: str) -> list[Any]:
        """Return where a run's search has put a variable: the names of heads or neurons, or else one subspace."""
        run = run.of(variable=variable)
        if len(parts := run.rows("variable_parts")):
            return list(parts["part"])
        basis = run.some("subspace").filter(regex="^[0-9]+$").dropna(axis=1).to_numpy(np.float32)
        component = run.some("variable_ranks")["component"].iloc[0]
        if (manifest := run._manifest) is None or manifest.identity is None:
            return [Directions(component, basis)]
        return [Subspace(component, basis, manifest.model.name, manifest.identity)]


@dataclass(frozen=True, kw_only=True)
class PairsSource(VariableSource, TaskSource):
    """A user's pairs, whose targets show one variable."""

    @classmethod
    def for_pairs(cls, task: Task, name: str, sizes: dict[str, Any], scope: Scope) -> TaskSource:
        if (distinct := distinct_pairs(task, range(len(task)))) < _LEAST_PAIRS:
            raise CarrylensError(
                f"{distinct} pairs are too few to search on some and test on others. Give at least {_LEAST_PAIRS}; 400 "
                "are a good start."
            )
        shares = {"find": 0.5, "tune": 0.25, "test": 0.25}
        study = cls.of(task, name, shares, str(sizes["count"]), scope=scope, fixed=sizes | {"variables": [_UNNAMED]})
        # A search reads only the texts and the answers, so no other column of a file can change its result.
        return replace(study, task=replace(task, columns=task.columns[[]], hold_out=None))

    def draw(self, split: str, count: int, groups: Sequence[Any] = ()) -> Task:
        return self.task.select(leading(self.task, self.sets[split], count))

    def real(self, variable: str, split: str = "test") -> Task:
        return self.swaps(variable, split).with_foils_as_targets()

    def idle(self, variable: str) -> Task:
        return self.swaps(variable, "test").idle()

    def require_searchable(self, variable: str) -> None:
        pairs = self.swaps(variable, "find").pairs
        shares = {
            "the base gives its target without any swap": self.recorded(variable, "find").test()["right"].mean(),
            "the target is one and the same": max(map(len, grouped(pairs, attrgetter("targets")).values()))
            / len(pairs),
        }
        for rival, share in shares.items():
            if share > MOST_FOR_A_RIVAL:
                raise CarrylensError(
                    f"These pairs cannot show a variable: in {share:.0%} of them {rival}. The target is what the base "
                    "should answer once it has the source's value. Let the two texts differ in other things too, and "
                    "swap the value in both directions."
                )


def text_counts(count: int) -> dict[str, int]:
    """Return the most texts that each set of a hypothesis has."""
    return {"find": 192, "tune": 64, "test": count}


@dataclass(frozen=True, kw_only=True)
class HypothesisSource(VariableSource):
    """The swaps that follow from a hypothesis."""

    drawn: Counterfactuals | None = None

    @classmethod
    def for_a_hypothesis(
        cls, hypothesis: Hypothesis, name: str, sizes: dict[str, Any], scope: Scope, bos: bool
    ) -> Self:
        drawn = replace(Counterfactuals.of(hypothesis, text_counts(sizes["count"]), scope.seed), bos=bos)
        for variable in hypothesis.variables:
            drawn.require_telling(variable)
        texts = [(case.text, case.answer) for cases in drawn.sets.values() for case in cases]
        digest = hashlib.sha256(repr((texts, bos, code_digest(hypothesis))).encode()).hexdigest()[:16]
        about = {
            "name": name,
            "digest": digest,
            "counts": list(map(len, drawn.sets.values())),
            "make_up": drawn.make_up,
        }
        fixed = sizes | {"variables": list(hypothesis.variables), "reads": hypothesis.reads}
        return cls(drawn=drawn, scope=scope, about=about, fixed=fixed)

    def opened(self, opening: Opening, quiet: bool) -> tuple[Self, Opening]:
        tasks = [self.swaps(variable, split) for variable in self.sizes["variables"] for split in ("test", *_PAIRS)]
        opening, _ = as_written(reduce(Task.joined, tasks), opening, self.about["make_up"], quiet)
        return self, opening

    def draw(self, split: str, count: int, groups: Sequence[Any] = ()) -> Task:
        return self._counterfactuals.telling((groups or self.sizes["variables"])[0], split)

    def real(self, variable: str, split: str = "test") -> Task:
        return self._counterfactuals.real(variable, split)

    def idle(self, variable: str) -> Task:
        return self._counterfactuals.idle(variable)

    def apart(self, variable: str, split: str) -> dict[str, Task]:
        reads = self._counterfactuals.hypothesis.reads[variable]
        return {read: task for read in reads if (task := self._counterfactuals.apart(variable, read, split))}

    def together(self) -> list[Task]:
        return self._counterfactuals.together(self.sizes["variables"])

    def require_searchable(self, variable: str) -> None:
        if self.force:
            return
        rows = self.recorded(variable, self.real(variable, "find")).test()
        if (share := rows["top"].mean()) <= _ABLE:
            wrong = rows[~rows["top"]].iloc[0]
            raise CarrylensError(
                f"The model cannot do this task: the hypothesis's answer is its top one in {share:.0%} of "
                f"{len(rows)} texts. After {wrong['base'][-80:]!r} it starts with {wrong['wrote']!r}, where the "
                f"answer is {wrong['target']!r}. Reword the text, or put solved examples before it. With --force it is "
                "searched all the same."
            )

    @property
    def _counterfactuals(self) -> Counterfactuals:
        assert self.drawn
        return self.drawn
