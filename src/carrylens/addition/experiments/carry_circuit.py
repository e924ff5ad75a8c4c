"""Does the lead head bring the carry, or only the digits? And which edges are enough for it?

Neurons are searched at the last token, and the leaders are tried on fresh pairs. If holding them takes most of the
head's effect away, the head works through them. The leader's activation over all pairs of deciding digits then shows
whether it decides the carry, or only holds their sum.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.problem import Pair, Problem
from carrylens.addition.arithmetic.sampling import both_kinds, carry_pairs, digit_grid
from carrylens.addition.arithmetic.signs import Op
from carrylens.addition.evidence.carry import (
    CONFIRMED,
    SHORTLIST,
    can_carry,
    found_heads,
    how_surely,
    lead_head,
    moves_the_carry,
    ranked,
)
from carrylens.addition.evidence.digits import CARRIES_FROM, Shape
from carrylens.addition.figures.first_digits import BOTH, by_kind
from carrylens.addition.figures.pictures import digit_grids
from carrylens.addition.settings import StudySettings
from carrylens.methods.editing.edits import Edit
from carrylens.report import circuits
from carrylens.report.drawing import Figure, about, dots, sample_sizes
from carrylens.sites import Component, Head, other_heads
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import Estimate, mean, ratio, summarise
from carrylens.study.record import Record

# The operation and the answer's digit, from 0, of each kind of pair.
_KINDS: dict[str, tuple[Op, int]] = {"carry": ("+", 0), "borrow": ("-", 0), "second digit": ("+", 1)}
_CANDIDATES = 6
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
_SHARES = (0.0001, 0.001, 0.01)


def sizes(study: StudySettings) -> dict[str, Any]:
    return {"pairs": study.pairs, "mask_steps": study.by_preset(16, 80, 200)}


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    def pairs(split: Any, count: int, kind: str = "carry", control: bool = False) -> list[Pair]:
        op, digit = _KINDS[kind]
        return carry_pairs(1, count, split, study.seed, None, op, control, digit, study.group)

    fewer = max(2, sizes.pairs // 2)
    cost = 20 * sizes.pairs
    for kind in _KINDS:
        run = partial(_search, kind, pairs("find", fewer, kind))
        key = kind.replace(" ", "-")
        yield Unit("neurons", run, key=key, label=f"Searching the neurons: {kind}", cost=cost)
    for kind in _KINDS:
        run = partial(_confirm, kind, pairs("test", sizes.pairs, kind))
        key = kind.replace(" ", "-")
        yield Unit("neuron_tests", run, key=key, label="Confirming the neurons", cost=cost)
    testing = pairs("test", sizes.pairs)
    problems = both_kinds(1, sizes.pairs, "test", study.seed, group=study.group)
    yield Unit("neuron_mediation", partial(_hold, testing), label="Holding the neurons", cost=cost)
    yield Unit("neuron_grid", partial(_grid, study.group), label="Reading the neurons", cost=500)
    run = partial(_ablate, problems, study.seed)
    yield Unit("neuron_ablation", run, label="Ablating the neurons", cost=cost)
    run = partial(_edges, pairs("find", sizes.pairs), testing, sizes.mask_steps)
    yield Unit("edges", run, label="Finding the carry's circuit", cost=750 * sizes.pairs)


def _rows(record: Record, table: str, kind: str = "carry") -> pd.DataFrame:
    return record.of(op=_KINDS[kind][0]).rows(table, pairs=kind)


def _leaders(record: Record, kind: str = "carry") -> list[Head]:
    return ranked(_rows(record, "neurons", kind))[:SHORTLIST]


def _neurons(work: Work) -> list[Component]:
    # It raises for a model whose neurons cannot be read, where the search has been left out for the same reason.
    work.model.sums.width("neuron", 0)
    return [Component("neuron", *each) for each in _leaders(work.record)]


def _search(kind: str, pairs: Sequence[Pair], work: Work) -> pd.DataFrame:
    rows = work.model.sums.patch(pairs, site="neuron", at="last", candidates=_CANDIDATES, advance=work.advance)
    return rows.assign(pairs=kind)


def _confirm(kind: str, pairs: Sequence[Pair], work: Work) -> pd.DataFrame:
    """Patch the carry's leaders, and the best that this kind's own search found."""
    own = [Component("neuron", *each) for each in _leaders(work.record, kind)[:1]]
    rows = work.model.sums.patch(pairs, dict.fromkeys(_neurons(work) + own), site="neuron", at="last")
    return rows.assign(pairs=kind, whole=rows["whole_logit_difference"])


def _hold(pairs: Sequence[Pair], work: Work) -> pd.DataFrame:
    heads = sorted(found_heads(work.record, 1)[:SHORTLIST])
    return pd.concat(work.model.sums.patch(pairs, heads, frozen=frozen) for frozen in ([], _neurons(work)))


def _grid(group: int, work: Work) -> pd.DataFrame:
    neurons = _neurons(work)
    problems = digit_grid(group)
    return pd.DataFrame(
        {"neuron": str(neuron), "x_digit": problem.x % 10, "y_digit": problem.y % 10, "activation": value}
        for problem, values in zip(problems, work.model.sums.activations(problems, neurons)[:, :, 0].T, strict=True)
        for neuron, value in zip(neurons, values, strict=True)
    )


def _ablate(problems: Sequence[Problem], seed: int, work: Work) -> pd.DataFrame:
    neurons = _neurons(work)
    width = min(work.model.sums.width("neuron", each.layer) for each in neurons)
    draws = other_heads(_leaders(work.record), width, seed)[:_RANDOM_DRAWS]
    others = {f"draw {number}": [Component("neuron", *each) for each in draw] for number, draw in enumerate(draws)}
    zeroed = {"untouched": [], "the leaders zeroed": neurons} | others
    conditions = {name: [Edit.zero(str(part), at="last") for part in parts] for name, parts in zeroed.items()}
    rows = work.model.sums.first_digits(problems, conditions)
    methods = rows.pop("condition").replace(list(others), "random neurons zeroed")
    return rows.assign(method=methods)


def _edges(finding: Sequence[Pair], testing: Sequence[Pair], steps: int, work: Work) -> pd.DataFrame:
    sums = work.model.sums
    parts, runs = sums.circuit(finding, testing, work.advance, steps=steps, largest_share=0.001, shares=_SHARES)
    return circuits.as_one_table(parts, runs).assign(prompt=json.dumps(sums.last_tokens(finding[0].base)))


def _circuit(record: Record) -> tuple[pd.DataFrame, pd.DataFrame]:
    parts, runs = circuits.as_two_tables(record.rows("edges"))
    return circuits.parts_summary(parts, runs), runs


def _name(neuron: Head) -> str:
    return str(Component("neuron", *neuron))


def _tested(record: Record, kind: str, neuron: Head) -> pd.DataFrame:
    rows = _rows(record, "neuron_tests", kind)
    return rows[(rows["layer"] == neuron.layer) & (rows["head"] == neuron.head)]


def _reliable(record: Record) -> list[Head]:
    leaders = _leaders(record) if can_carry(record) else []
    return [each for each in leaders if moves_the_carry(_tested(record, "carry", each))]


def _share(record: Record, kind: str, neuron: Head) -> Estimate | None:
    rows = _tested(record, kind, neuron)
    return ratio(rows["logit_difference"], rows["whole"])


def _shape(record: Record, neuron: Head) -> Shape:
    rows = record.rows("neuron_grid", neuron=_name(neuron))
    return Shape.of(rows["activation"].to_numpy(), (rows["x_digit"] + rows["y_digit"]).to_numpy(), CARRIES_FROM)


def _held_share(record: Record, head: Head) -> Estimate | None:
    rows = record.rows("neuron_mediation", layer=head.layer, head=head.head)
    total, left = (rows[(rows["frozen"] != "") == held]["logit_difference"].to_numpy() for held in (False, True))
    return ratio(total - left, total)


def how_it_carries(record: Record) -> str | None:
    """Return one plain sentence, if the run has a reliable head and has searched the neurons."""
    if (head := lead_head(record)) is None or record.rows("neuron_mediation").empty:
        return None
    held = _held_share(record, head)
    later = [neuron for neuron in _reliable(record) if neuron.layer >= head.layer]
    if later and held is not None and held.low > 0.5:
        kind = _shape(record, later[0]).kind
        if kind != "unclear":
            return f"Head {head} reads the next column's digits, and neuron {_name(later[0])} {_DOES[kind]}."
    # A value patch does not show which token the head hands them to: a Detection head never writes to the last.
    return f"Head {head} reads the digits that decide the carry."


def findings(record: Record) -> Iterator[str]:
    if (sentence := how_it_carries(record)) and (head := lead_head(record)):
        held = _held_share(record, head)
        share = (
            ""
            if held is None
            else f" Holding the {SHORTLIST} leading neurons takes {held.percent()} of the head's effect away."
        )
        yield sentence + share
    if (neurons := _reliable(record)) and (share_of_it := _share(record, "carry", neurons[0])):
        rows = record.rows("neuron_ablation").groupby("method")["first_digit"].mean()
        shape = _shape(record, neurons[0])
        yield about(
            "neuron-grid",
            f"Neuron {_name(neurons[0])} alone moves {share_of_it.percent()} of the carry's change in logits, on fresh "
            f"pairs. Over the 100 pairs of deciding digits, a line in their sum explains {shape.line:.0%} of its "
            f"activation, and a step at 10 explains {shape.step:.0%}, so {_IS[shape.kind]}. "
            f"Zeroing the {SHORTLIST} leaders takes first digits from {rows['untouched']:.0%} to "
            f"{rows['the leaders zeroed']:.0%}; with random neurons they are at {rows['random neurons zeroed']:.0%}.",
        )
        yield about("neurons", " ".join(_reuse(record, kind, neurons[0]) for kind in ("borrow", "second digit")))
    if not record.rows("edges").empty:
        yield circuits.circuit_sentence(circuits.circuit_summary(_circuit(record)[1]), "edges")


def _reuse(record: Record, kind: str, neuron: Head) -> str:
    own = ranked(_rows(record, "neurons", kind))[0]
    share = _share(record, kind, neuron)
    what = "A borrow" if kind == "borrow" else "The second digit's carry"
    if share is None:
        return f"{what} hardly moves this model's answer."
    if own == neuron:
        return f"{what} goes through the same neuron, which moves {share.percent()} of it."
    return f"{what} is led by another neuron, {_name(own)}; the carry's moves {share.percent()} of it."


def figures(record: Record) -> Iterator[Figure]:
    if can_carry(record) and not record.rows("edges").empty:
        (table, runs) = _circuit(record)
        tokens = json.loads(record.rows("edges")["prompt"].iloc[0])
        yield circuits.circuit_figure(table, record.manifest.model.layers, tokens)
        yield circuits.faithfulness_figure(runs, "edges")
    if _reliable(record):
        yield from _neuron_figures(record)


def _neuron_figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("neuron_grid")
    caption = (
        "Each leading neuron's activation at the last token, for every two digits in the deciding column. A neuron "
        "that decides the carry has one colour on each side of the diagonal where they come to 10. One that holds "
        "their sum shades evenly from one corner to the other."
    )
    yield Figure("neuron-grid", "What the neurons respond to", caption, rows, digit_grids(rows))
    rows = record.tables["neuron_tests"]
    rows = rows.assign(neuron=[_name(Head(*at)) for at in zip(rows["layer"], rows["head"], strict=True)])
    table = summarise(rows, ["pairs", "neuron"], "logit_difference", mean)
    chart = dots(table, "neuron", "pairs", "change in logit difference", shares=False, rule=0, unit=".2~f")
    caption = (
        "Each neuron patched alone at the last token: the carry's leaders, and the best of the searches on borrows and "
        f"on the answer's second digit. {sample_sizes(table, 'fresh test pairs')}."
    )
    yield Figure("neurons", "The neurons on fresh pairs", caption, table, chart)
    rows = record.rows("neuron_ablation").groupby(["method", "kind", "x", "y"], sort=False)["first_digit"].mean()
    table, chart = by_kind(rows.reset_index(), "method")
    caption = (
        f"The {SHORTLIST} leading neurons are set to zero at the last token, or as many others of their layers, in "
        f"{_RANDOM_DRAWS} draws. {sample_sizes(table[table['kind'] != BOTH], 'test problems')} of each kind."
    )
    yield Figure("neuron-ablation", "Ablating the neurons", caption, table, chart)


def _summary(record: Record) -> dict[str, str]:
    if (sentence := how_it_carries(record)) and (head := lead_head(record)):
        return {"answer": f"{sentence} {how_surely(record, head)}"}
    return {}


EXPERIMENT = Experiment(
    name="carry-circuit",
    title="Circuit",
    question="Which neurons and edges does the carry pass through?",
    tables=("neurons", "neuron_tests", "neuron_mediation", "neuron_grid", "neuron_ablation", "edges"),
    needs=CONFIRMED,
    only_if=can_carry,
    parts={"circuit": "the neurons that the carry passes through, and its circuit of edges"},
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    summary=_summary,
)
