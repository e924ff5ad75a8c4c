"""A hypothesis's texts, dealt into three sets, and the swaps among them that can show each variable. No torch.

A swap tells a variable from a rival if the two predict different answers. Its rivals are doing nothing, copying the
source's answer, and each other variable. Of the inputs that give a variable one value, a fifth are kept for the test.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median_low
from typing import NamedTuple

import pandas as pd

from carrylens.batching import grouped
from carrylens.errors import CarrylensError
from carrylens.tasks.hypothesis import Case, Hypothesis, Values
from carrylens.tasks.task import Answers, Span, Task, TextPair

# The name of the span at which a variable sits.
SPAN = "the variable"
# If a rival gives the target this often, the swaps cannot tell it from the variable.
MOST_FOR_A_RIVAL = 0.8
_COPYING = "copying the source's answer"
_SOURCES_FOR_A_BASE = {"find": 4, "tune": 2, "test": 1}
_CANDIDATES = 48
_SAMPLES_FOR_A_TEXT = 12
_LEAST_IN_A_SET = 8
_HELD_OUT = 0.2
# A variable with more values than this, each from one set of inputs, has some of its values held out.
_FEW_VALUES = 16
# From a base and a source, to the answer that is predicted, and what each rival predicts.
Prediction = Callable[[Case, Case], tuple[Answers, Mapping[str, Answers]]]


class Swap(NamedTuple):
    """Two texts and the predicted answer, with the rivals that predict the same."""

    base: Case
    source: Case
    target: Answers
    untold: Sequence[str] = ()


@dataclass(frozen=True)
class Counterfactuals:
    """A hypothesis's `sets` of texts. `held_out` has, for each variable, the inputs that only test texts have."""

    hypothesis: Hypothesis
    sets: Mapping[str, Sequence[Case]]
    held_out: Mapping[str, set[str]]
    seed: int
    # As in a task.
    complete: bool = False
    bos: bool = False

    @classmethod
    def of(
        cls,
        hypothesis: Hypothesis,
        counts: Mapping[str, int],
        seed: int,
        belongs: Callable[[Values, str], bool] = lambda values, split: True,
    ) -> "Counterfactuals":
        """Sample at most so many texts for the sets find, tune and test. A text goes only where it `belongs`."""
        rng = random.Random(seed)
        pool = _distinct(hypothesis, rng, _SAMPLES_FOR_A_TEXT * sum(counts.values()))
        held_out = {name: _to_hold_out(hypothesis, name, pool, rng) for name in hypothesis.variables}
        inputs = {name: hypothesis.inputs_of(name) for name in held_out}
        kept = {case.text for case in pool if any(case.key(inputs[name]) in own for name, own in held_out.items())}
        kept = kept or {case.text for case in pool[::4]}
        test = [case for case in pool if case.text in kept and belongs(case.values, "test")]
        others = [case for case in pool if case.text not in kept]
        tune = [case for case in others if belongs(case.values, "tune")][: min(counts["tune"], len(others) // 4)]
        find = [case for case in others if case not in tune and belongs(case.values, "find")]
        sets = {"find": find[: counts["find"]], "tune": tune, "test": test[: counts["test"]]}
        if min(map(len, sets.values())) < _LEAST_IN_A_SET:
            raise CarrylensError(
                f"The hypothesis gives {len(pool)} different texts, which is too few to search on some and test on "
                "others. Give its inputs more values: 300 texts are a good start."
            )
        return cls(hypothesis, sets, held_out, seed)

    @property
    def make_up(self) -> list[str]:
        """Say in sentences what the sets hold, and what only the test set has."""
        sizes = [len(own) for own in self.sets.values()]
        sentences = ["The sets have {} finding, {} tuning and {} test texts. They share no text.".format(*sizes)]
        for name, held_out in self.held_out.items():
            inputs = " and ".join(self.hypothesis.inputs_of(name))
            if held_out:
                sentences.append(f"Each test swap of {name} takes it from values of {inputs} that no search saw.")
            else:
                sentences.append(f"There are too few values of {inputs} to hold any out for {name}.")
        return sentences

    def require_telling(self, variable: str) -> None:
        """Refuse a variable that no swap can tell from one of its rivals."""
        for split in self.sets:
            swaps = self._telling(variable, split)
            untold = Counter(rival for swap in swaps for rival in swap.untold)
            untold["always giving one answer"] = max(Counter(swap.target for swap in swaps).values(), default=0)
            rival, count = untold.most_common(1)[0] if swaps else ("doing nothing", 1)
            if count > MOST_FOR_A_RIVAL * len(swaps):
                raise CarrylensError(
                    f"Swaps cannot tell the variable {variable} from {rival}, since the two nearly always predict the "
                    "same answer. The answer must read this variable and something else, and each must be able to "
                    "change it in its own way."
                )

    def telling(self, variable: str, split: str) -> Task:
        """Return swaps whose target has the source's value of the variable, and the base's of all else."""
        return self._task(variable, self._telling(variable, split))

    def real(self, variable: str, split: str) -> Task:
        """Return the same pairs, each with its base's own answer as the target."""
        swaps = {swap.base.text: swap._replace(target=swap.base.answer) for swap in self._telling(variable, split)}
        return self._task(variable, list(swaps.values()))

    def idle(self, variable: str) -> Task:
        """Return test swaps between texts with one value of the variable, and as little else in common as can be."""
        cases = self.sets["test"]
        rng = random.Random(self.seed)
        shared = [variable, *self.hypothesis.same]
        inputs = self.hypothesis.inputs_of(variable)
        alike = grouped(cases, lambda case: case.key(shared))
        swaps = []
        for base in cases:
            others = [cases[at] for at in alike[base.key(shared)] if cases[at] is not base]
            if others := rng.sample(others, min(len(others), _CANDIDATES)):
                likeness = [(case.answer == base.answer, case.key(inputs) == base.key(inputs)) for case in others]
                swaps.append(Swap(base, others[likeness.index(min(likeness))], base.answer))
        return self._task(variable, swaps)

    def apart(self, variable: str, read: str, split: str) -> Task:
        """Return swaps in which the variable is made from the source's value of one thing that it reads.

        The task is empty if too few texts have such a swap that differs from swapping the whole variable.
        """
        hypothesis = self.hypothesis

        def predict(base: Case, source: Case) -> tuple[Answers, dict[str, Answers]]:
            mixed = hypothesis.value(variable, {**base.values, read: source.values[read]})
            return hypothesis.answer_with(base, {variable: mixed}), {variable: self._with(base, {variable: source})}

        swaps = [swap for swap in self._swaps(variable, split, predict) if not swap.untold]
        return self._task(variable, swaps if len(swaps) >= _LEAST_IN_A_SET else [], read)

    def together(self, variables: Sequence[str]) -> list[Task]:
        """Return a task for each variable, with sources of its own, and with the same test bases and targets as all."""
        rng = random.Random(self.seed)
        lanes: dict[str, list[Swap]] = {name: [] for name in variables}
        for base in self.sets["test"]:
            options = []
            for drawn in zip(*(self._candidates(name, "test", base, rng) for name in variables), strict=False):
                sources = dict(zip(variables, drawn, strict=True))
                if (target := self._with(base, sources)) and target != base.answer:
                    # One swap alone must not give the target, nor should copying any source.
                    alone = [self._with(base, {name: source}) for name, source in sources.items()]
                    options.append((alone.count(target), [each.answer for each in drawn].count(target), sources))
            if options and (best := min(options, key=lambda option: option[:2]))[0] == 0:
                for name, source in best[2].items():
                    lanes[name].append(Swap(base, source, self._with(base, best[2])))
        return [self._task(name, swaps) for name, swaps in lanes.items()]

    def _with(self, base: Case, sources: Mapping[str, Case]) -> Answers:
        return self.hypothesis.answer_with(base, {name: source.values[name] for name, source in sources.items()})

    def _telling(self, variable: str, split: str) -> list[Swap]:
        others = [name for name in self.hypothesis.variables if name != variable]

        def predict(base: Case, source: Case) -> tuple[Answers, dict[str, Answers]]:
            rivals = {f"the variable {name}": self._with(base, {name: source}) for name in others}
            return self._with(base, {variable: source}), {_COPYING: source.answer, **rivals}

        swaps = self._swaps(variable, split, predict)
        # With only two answers, no swap differs from every rival, and each is told apart by some of the swaps.
        usual = median_low([len(swap.untold) for swap in swaps] or [0])
        return [swap for swap in swaps if len(swap.untold) <= usual]

    def _swaps(self, variable: str, split: str, predict: Prediction) -> list[Swap]:
        """Return each base's best swaps that change its answer, with the bases taking turns."""
        rng = random.Random(f"{variable} {split} {self.seed}")
        wanted = _SOURCES_FOR_A_BASE[split]
        by_base = []
        for base in self.sets[split]:
            found: list[Swap] = []
            for source in self._candidates(variable, split, base, rng):
                target, rivals = predict(base, source)
                if target and target != base.answer:
                    found.append(Swap(base, source, target, [name for name in rivals if rivals[name] == target]))
                if sum(not swap.untold for swap in found) == wanted:
                    break
            by_base.append(sorted(found, key=lambda swap: len(swap.untold)))
        return [found[turn] for turn in range(wanted) for found in by_base if turn < len(found)]

    def _candidates(self, variable: str, split: str, base: Case, rng: random.Random) -> Iterator[Case]:
        held_out = self.held_out[variable] if split == "test" else set()
        inputs = self.hypothesis.inputs_of(variable)
        same = self.hypothesis.same
        cases = rng.sample(self.sets[split], len(self.sets[split]))
        fitting = (case for case in cases if case is not base and case.key(same) == base.key(same))
        return islice((case for case in fitting if not held_out or case.key(inputs) in held_out), _CANDIDATES)

    def _task(self, variable: str, swaps: Sequence[Swap], labelled: str = "") -> Task:
        """The column `value` has what the source gives, and `confused` says if another variable predicts the same."""
        pairs = []
        rows = []
        for base, source, target, untold in swaps:
            spans = (Span(SPAN, base.places[variable], source.places[variable]),) if variable in base.places else ()
            pairs.append(TextPair(base.text, source.text, target, Answers(), spans))
            rows.append(
                {"value": source.key([labelled or variable]), "own": base.answer.texts[0]}
                | {"confused": any(rival != _COPYING for rival in untold)}
                | {name: base.values[name] for name in self.hypothesis.same}
            )
        return Task(pairs, pd.DataFrame(rows), "probability", self.complete, self.bos)


def _distinct(hypothesis: Hypothesis, rng: random.Random, samples: int) -> list[Case]:
    """Return the different texts among so many samples, but for those without an answer."""
    found: dict[str, Case] = {}
    names = list(hypothesis.variables)
    for _ in range(samples):
        case = hypothesis.case(rng)
        first = found.setdefault(case.text, case)
        if (first.key(names), first.answer) != (case.key(names), case.answer):
            raise CarrylensError(
                f"The text {case.text!r:.80} has other variables or another answer in two samples, so no model could "
                "know them. Let the text show every input that matters, and draw at random only in sample."
            )
    return [case for case in found.values() if case.answer]


def _to_hold_out(hypothesis: Hypothesis, variable: str, pool: Sequence[Case], rng: random.Random) -> set[str]:
    inputs = hypothesis.inputs_of(variable)
    by_value = grouped(pool, lambda case: case.key([variable])).values()
    lots = [sorted({pool[at].key(inputs) for at in own}) for own in by_value]
    if len(lots) > _FEW_VALUES and all(len(lot) == 1 for lot in lots):
        lots = [sorted(key for (key,) in lots)]
    return {key for lot in lots for key in rng.sample(lot, round(_HELD_OUT * len(lot)))}
