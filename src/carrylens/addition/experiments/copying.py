"""Which heads make the model write an operand out again, in place of a long sum's answer?

Zeroing them for the first digit is an edit that is told nothing about the sum. It is tested on first digits and on
whole answers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.evidence.carry import can_carry
from carrylens.addition.repair.plan import plan_text
from carrylens.addition.repair.settings import COPIED, SPARED
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import plan_row, stored_plans
from carrylens.report.drawing import GREY, Figure, about, curves, dots, sample_sizes, side_by_side
from carrylens.sites import Head, other_heads
from carrylens.study.claims import Check, Claim, DoesNotApply, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import Estimate, paired, proportion, summarise
from carrylens.study.record import Record

_ZEROED = "the heads zeroed"
_UNTOUCHED = "untouched"
_RANDOM = "random heads zeroed"


def sizes(study: StudySettings) -> dict[str, Any]:
    lengths = sorted(study.scope.lengths or (SPARED, 8, COPIED, 16))
    return {"copying_lengths": lengths, "copied": study.length_near(COPIED), "copying_sums": study.long_sums}


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    count = sizes.copying_sums
    long, short = (ceil(digits / study.group) for digits in (sizes.copied, sizes.copying_lengths[0]))
    testing = uniform_problems(long, 2 * count, "test", study.seed, group=study.group)
    one_pass = count * tokens_in(testing[0])

    def search(work: Work) -> pd.DataFrame:
        return work.model.sums.copying_heads(long, short, count, study.seed)

    def plan(work: Work) -> pd.DataFrame:
        return plan_row("uncopy", work.model.sums._calibrator(study.calibration).zeroing(_heads(work.record)))

    def confirm(work: Work) -> pd.DataFrame:
        heads = _heads(work.record)
        variants = [[], heads, *other_heads(heads, work.model.heads, study.seed)]
        rows = work.model.sums.starts(testing, variants)
        return rows.assign(method=rows["variant"].map({0: _UNTOUCHED, 1: _ZEROED}).fillna(_RANDOM))

    def answer(problems: list[Problem], work: Work) -> pd.DataFrame:
        plans = {"none": None} | stored_plans(work.record, "copying_plan")
        return work.model.sums.answers(problems, plans, stop_early=True, advance=work.advance, with_mistakes=False)

    def unit(table: str, run: Callable[[Work], pd.DataFrame], cost: float, key: str = "all") -> Unit:
        label = "Testing the copying heads"
        return Unit(table, run, key=key, label=label, cost=cost, only_if=_heads)

    label = "Finding the copying heads"
    yield Unit("copying_heads", search, label=label, cost=4 * one_pass, longest=testing[0])
    yield unit("copying_plan", plan, 1)
    yield unit("copying_tests", confirm, 3 * one_pass)
    for width in dict.fromkeys(ceil(digits / study.group) for digits in sizes.copying_lengths):
        # A small loss on short sums takes many to see, and they are cheap.
        problems = uniform_problems(width, count * (4 if width == short else 1), "test", study.seed, group=study.group)
        yield unit("copying_answers", partial(answer, problems), 2 * len(problems) * tokens_in(problems[0]), str(width))


def _heads(record: Record) -> list[Head]:
    rows = record.rows("copying_heads", chosen=True)
    return [] if rows.empty else list(map(Head.parse, rows["head"]))


def _first_digits(record: Record, method: str, column: str = "right") -> pd.Series:
    """Return each sum's outcome, with the random draws of each sum averaged, so that N counts sums."""
    return record.rows("copying_tests", method=method).groupby(["x", "y"], sort=False)[column].mean()


def _change(rows: pd.DataFrame, column: str) -> Estimate:
    return paired(*(rows[rows["repair"] == name][column] for name in ("uncopy", "none")))


def _shortest(record: Record) -> pd.DataFrame:
    rows = record.rows("copying_answers")
    return rows[rows["length"] == rows["length"].min()]


def figures(record: Record) -> Iterator[Figure]:
    if not (heads := _heads(record)):
        return
    names = ", ".join(map(str, heads))
    measures = {"right": "right", "copies": "an operand's first digit, and wrong"}
    table = pd.DataFrame(
        {"method": method, "digit": words, **proportion(_first_digits(record, method, column))._asdict()}
        for method in (_UNTOUCHED, _ZEROED, _RANDOM)
        for column, words in measures.items()
    )
    caption = (
        f"{names} are zeroed at the prompt's last token, in uniform sums of {record.manifest.sizes['copied']} "
        f"digits. Random heads are 20 draws from the same layers. {sample_sizes(table, 'fresh test sums')}."
    )
    chart = dots(table, "method", "digit", "share of first digits")
    yield Figure("copying", "Long sums without the copying heads", caption, table, chart)
    yield _by_length(record.rows("copying_answers"))


def _by_length(rows: pd.DataFrame) -> Figure:
    rows = rows.assign(digits=rows["length"], edit=rows["repair"].map({"none": _UNTOUCHED, "uncopy": _ZEROED}))
    tables = {
        title: summarise(rows, ["edit", "digits"], column).assign(measure=title)
        for column, title in (("first_digit", "first digits right"), ("correct", "whole answers right"))
    }
    panels = [
        curves(own, "digits", "edit", title, width=340, fixed={_UNTOUCHED: GREY}) for title, own in tables.items()
    ]
    table = pd.concat(tables.values())
    caption = f"Free greedy decoding of uniform sums. {sample_sizes(table, 'test sums')} at each length."
    return Figure("copying-lengths", "First digits and whole answers", caption, table, side_by_side(*panels))


def findings(record: Record) -> Iterator[str]:
    digits = record.manifest.sizes["copied"]
    if not (heads := _heads(record)):
        yield f"No head was found whose zeroing helps the first digit of {digits}-digit sums and spares short ones."
        return
    before, after, drawn = (proportion(_first_digits(record, each)) for each in (_UNTOUCHED, _ZEROED, _RANDOM))
    yield (
        f"In {_first_digits(record, _UNTOUCHED, 'copies').mean():.0%} of {digits}-digit sums, the model wrongly starts "
        f"with an operand's first digit. Zeroing {', '.join(map(str, heads))} takes the first digit from "
        f"{before.value:.0%} to {after.percent()} right, of {after.n} sums, and zeroing random heads to "
        f"{drawn.value:.0%}."
    )
    lengths = record.rows("copying_answers").groupby("length")
    listed = ", ".join(f"{_change(own, 'correct').points()} at {length} digits" for length, own in lengths)
    yield about("copying-lengths", f"Whole answers change by {listed}.")


def _with_heads(record: Record) -> None:
    some(record.rows("copying_heads"), "search for copying heads")
    if not _heads(record):
        raise DoesNotApply("No head helped long sums and spared short ones on the tuning set.")


def _copy(record: Record) -> list[Check]:
    _with_heads(record)
    gain = paired(_first_digits(record, _ZEROED), _first_digits(record, _RANDOM))
    fewer = paired(_first_digits(record, _RANDOM, "copies"), _first_digits(record, _ZEROED, "copies"))
    return [
        Check("Right first digits of long sums: these heads zeroed, minus random ones", gain, 0.2),
        Check("Copied first digits: random heads zeroed, minus these", fewer, 0.1),
    ]


def _spare(record: Record) -> list[Check]:
    _with_heads(record)
    rows = _shortest(record)
    return [Check(f"Change in whole answers at {rows['length'].iloc[0]} digits", _change(rows, "correct"), -0.1)]


EXPERIMENT = Experiment(
    name="copying",
    title="Copying",
    question="Why do long sums go wrong from the first digit?",
    tables=("copying_heads", "copying_plan", "copying_tests", "copying_answers"),
    needs=("behaviour",),
    only_if=can_carry,
    parts={"copying": "the heads that make it copy an operand, and the plan that zeroes them"},
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "copying",
            "A few heads make long sums start with an operand's digit",
            _copy,
            rule="Against random heads, zeroing them gives over 20 points more right first digits, and over 10 points "
            "fewer copied ones.",
        ),
        Claim(
            "copying-spares",
            "Short sums do without those heads",
            _spare,
            figure="copying-lengths",
            rule="Whole answers at the shortest length lose under 10 points.",
        ),
    ),
    summary=lambda record: {"copying_heads": list(map(str, _heads(record)))},
    files=lambda record: {
        f"plans/{name}.json": plan_text(own) for name, own in stored_plans(record, "copying_plan").items()
    },
)
