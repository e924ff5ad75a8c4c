"""Does the lead head bring the carry, or only the digits?

Neurons are searched at the last token, and the leaders are tried on fresh pairs. If holding them takes most of the
head's effect away, the head works through them. The leader's activation over all pairs of deciding digits then shows
whether it decides the carry, or only holds their sum.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Component,
    Edit,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    NoEvidence,
    Profile,
    Record,
    addition,
    dots,
    heatmap,
    sample_sizes,
    summarise,
)
from carrylens.addition import CarryHeads, Sums

experiment = Experiment(
    "carry-circuit",
    "Neurons",
    "Which neurons does the carry pass through?",
    needs_skill=True,
    parts={"circuit": "the circuit of edges, and the neurons that the carry passes through"},
)
# The operation and the answer's digit, from 0, of each kind of pair.
_KINDS: dict[str, tuple[Any, int]] = {"carry": ("+", 0), "borrow": ("-", 0), "second digit": ("+", 1)}
_CANDIDATES = 6
_LEADERS = 3
_RANDOM_DRAWS = 5
_DOES = {
    "decision": "turns them into the carry: it steps where their sum reaches 10",
    "quantity": "follows their sum: it is a ramp, and not a step at 10",
}
_IS = {
    "decision": "it holds a decision",
    "quantity": "it holds a quantity, and not a decision",
    "unclear": "it is neither clearly a quantity nor clearly a decision",
}


def _each_kind() -> Iterator[tuple[str, str]]:
    return ((kind.replace(" ", "-"), kind) for kind in _KINDS)


def _patched(study: Sums, kind: str, split: str, count: int, neurons: Sequence[str] = ()) -> DataFrame:
    op, digit = _KINDS[kind]
    task = replace(study, op=op).draw(split, count, digit=digit)
    return study.patch(task, neurons, site="neuron", at="last", candidates=_CANDIDATES).assign(pairs=kind)


def _rows(run: Record, table: str, kind: str = "carry") -> DataFrame:
    return Heads.named(run.of(op=_KINDS[kind][0]).some(table, pairs=kind))


def _leaders(run: Record, kind: str = "carry") -> list[str]:
    return Heads.ranking(_rows(run, "neurons", kind))[:_LEADERS]


@experiment.table(
    each=_each_kind, method="Neurons were screened at the last token, and the leaders patched on fresh pairs."
)
def neurons(kind: str, study: Sums, pairs: int) -> DataFrame:
    return _patched(study, kind, "find", max(2, pairs // 2))


@experiment.table(each=_each_kind)
def neuron_tests(kind: str, study: Sums, run: Record, pairs: int) -> DataFrame:
    """Patch the carry's leaders, and the best that this kind's own search found."""
    tried = list(dict.fromkeys(_leaders(run) + _leaders(run, kind)[:1]))
    return _patched(study, kind, "test", pairs, tried).eval("whole = whole_logit_difference")


@experiment.table(cost=2)
def neuron_mediation(study: Sums, run: Record, pairs: int) -> DataFrame:
    heads = sorted(run.heads.shortlist(), key=Component.parse)
    return pd.concat(study.patch(study.draw("test", pairs), heads, frozen=frozen) for frozen in ([], _leaders(run)))


@experiment.table()
def neuron_grid(study: Sums, run: Record) -> DataFrame:
    """Read the leaders on sums of two columns, with every two digits in the second."""
    task = study.grid()
    recorded = study.model.record(task, _leaders(run))
    return pd.concat(task.columns.assign(neuron=name, activation=own[:, 0].double()) for name, own in recorded.items())


@experiment.table(cost=2)
def neuron_ablation(study: Sums, run: Record, pairs: int) -> DataFrame:
    others = {f"draw {number}": draw for number, draw in enumerate(study.others(_leaders(run))[:_RANDOM_DRAWS])}
    zeroed = {"untouched": [], "the leaders zeroed": _leaders(run)} | others
    conditions = {name: [Edit.zero(part, at="last") for part in parts] for name, parts in zeroed.items()}
    rows = addition.first_digits(study.model, study.problems(1, pairs), conditions)
    methods = rows.pop("condition").replace(list(others), "random neurons zeroed")
    return rows.assign(method=methods)


def _tested(run: Record, neuron: str, kind: str = "carry") -> DataFrame:
    return _rows(run, "neuron_tests", kind).query("part == @neuron")


def _reliable(run: Record) -> list[str]:
    run.heads.require_able()
    if not (found := [each for each in _leaders(run) if run.heads.holds_up(_tested(run, each))]):
        raise NoEvidence("No neuron held up on fresh pairs.")
    return found


def _shape(run: Record, neuron: str) -> tuple[str, float, float]:
    """Return what a neuron holds, and the shares of its variance that a line and a step at 10 explain."""
    rows = run.some("neuron_grid", neuron=neuron)
    profile = Profile(rows.assign(activity=rows["activation"]), ["x_digit", "y_digit"])
    kind = {"step at 10": "decision", "ramp": "quantity"}.get(str(profile.shape), "unclear")
    return kind, profile.explained["ramp"], profile.explained["step at 10"]


@experiment.finding
def how_it_carries(run: Record, heads: CarryHeads, lead: str, neuron_mediation: DataFrame) -> Finding:
    rows = Heads.named(neuron_mediation).query("part == @lead")
    total, left = (rows[(rows["frozen"] != "") == held]["logit_difference"].to_numpy() for held in (False, True))
    # A value patch does not show which token the head hands them to: a Detection head never writes to the last.
    sentence = f"Head {lead} reads the digits that decide the carry."
    holding = ""
    with suppress(NoEvidence):
        held = Estimate.ratio(total - left, total)
        holding = f" Holding the {_LEADERS} leading neurons takes {held.percent()} of that effect away."
        later = [each for each in _reliable(run) if Component.parse(each).layer >= Component.parse(lead).layer]
        if later and held.low > 0.5 and (does := _DOES.get(_shape(run, later[0])[0])):
            sentence = f"Head {lead} reads the next column's digits, and neuron {later[0]} {does}."
    effect = heads.effect(lead)
    return Finding(
        f"{sentence} That head alone moves the carry by {effect.points()}, in {effect.n} test pairs.{holding}",
        effect,
        weight=2,
    )


@experiment.finding
def the_leading_neuron(run: Record, neuron_ablation: DataFrame) -> Iterator[Finding]:
    neuron = _reliable(run)[0]
    share = Estimate.of_whole(_tested(run, neuron), "logit_difference")
    right = neuron_ablation.groupby("method")["first_digit"].mean()
    kind, line, step = _shape(run, neuron)
    yield Finding(
        f"Neuron {neuron} alone moves {share.percent()} of the carry's change in logits, on fresh pairs. Over the 100 "
        f"pairs of deciding digits, a line in their sum explains {line:.0%} of its activation, and a step at 10 "
        f"explains {step:.0%}, so {_IS[kind]}. Zeroing the {_LEADERS} leaders takes first digits from "
        f"{right['untouched']:.0%} to {right['the leaders zeroed']:.0%}; with random neurons they are at "
        f"{right['random neurons zeroed']:.0%}.",
        share,
        "neuron-grid",
    )
    reused = [
        _reuse(run, neuron, "borrow", "A borrow"),
        _reuse(run, neuron, "second digit", "The second digit's carry"),
    ]
    yield Finding(" ".join(reused), figure="neurons")


def _reuse(run: Record, neuron: str, kind: str, what: str) -> str:
    try:
        share = Estimate.of_whole(_tested(run, neuron, kind), "logit_difference").percent()
    except NoEvidence:
        return f"{what} hardly moves this model's answer."
    if (own := _leaders(run, kind)[0]) == neuron:
        return f"{what} goes through the same neuron, which moves {share} of it."
    return f"{what} is led by another neuron, {own}; the carry's moves {share} of it."


@experiment.figure
def neuron_figures(run: Record, neuron_grid: DataFrame, neuron_ablation: DataFrame) -> Iterator[Figure]:
    _reliable(run)
    caption = (
        "Each leading neuron's activation at the last token, for every two digits in the deciding column, as a share "
        "of its largest and on a square-root scale. A neuron that decides the carry has one colour on each side of the "
        "diagonal where they come to 10. One that holds their sum shades from one corner to the other."
    )
    scaled = neuron_grid.groupby("neuron")["activation"].transform(lambda own: own / (own.abs().max() or 1))
    chart = heatmap(
        neuron_grid.assign(value=scaled, n=1),
        "x_digit",
        "y_digit",
        "activation",
        y_order=range(9, -1, -1),
        panel="neuron",
    )
    yield Figure("neuron-grid", "What the neurons respond to", caption, neuron_grid, chart)
    table = summarise(Heads.named(run.tables["neuron_tests"]), ["pairs", "part"], "logit_difference", Estimate.mean)
    chart = dots(table, "part", "pairs", "change in logit difference", shares=False, rule=0, unit=".2~f")
    caption = (
        "Each neuron patched alone at the last token: the carry's leaders, and the best of the searches on borrows and "
        f"on the answer's second digit. {sample_sizes(table, 'fresh test pairs')}."
    )
    yield Figure("neurons", "The neurons on fresh pairs", caption, table, chart)
    rows = neuron_ablation.groupby(["method", "kind", "x", "y"], sort=False)["first_digit"].mean().reset_index()
    caption = (
        f"The {_LEADERS} leading neurons are set to zero at the last token, or as many others of their layers, in "
        f"{_RANDOM_DRAWS} draws."
    )
    yield addition.by_kind("neuron-ablation", "Ablating the neurons", caption, rows, "method")
