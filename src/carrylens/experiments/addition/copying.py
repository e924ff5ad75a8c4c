"""Which heads make the model write an operand out again, in place of a long sum's answer?

Zeroing them for the first digit is an edit that is told nothing about the sum. It is tested on first digits and on
whole answers. To see what else fails, the later digits are followed with the heads zeroed throughout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from typing import Any

import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import tokens_in
from carrylens.arithmetic.sampling import uniform_problems, without_overflow
from carrylens.evidence.claims import Check, Claim, DoesNotApply, some
from carrylens.evidence.digits import digits_to_trace, first_wrong, taken_from
from carrylens.evidence.intervals import Estimate, mean, mean_change, mean_share, paired, proportion, summarise
from carrylens.evidence.record import Record
from carrylens.evidence.variables import SEARCHED, for_later_digits, found_variables
from carrylens.experiments.analysis import Analysis
from carrylens.experiments.repair_units import plan_row, stored_plans
from carrylens.experiments.settings import StudySettings
from carrylens.experiments.units import needs_carrying
from carrylens.heads import Head, other_heads
from carrylens.repair.plan import plan_text
from carrylens.repair.settings import COPIED, SPARED
from carrylens.report.digits import dependence_figure, mends_figure, mostly_mended_by, mostly_taken_from
from carrylens.report.drawing import GREY, Figure, about, curves, dots, sample_sizes, side_by_side
from carrylens.report.sums import sum_picture
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

_ZEROED = "the heads zeroed"
_UNTOUCHED = "untouched"
_RANDOM = "random heads zeroed"
_WATCHED = 12


def sizes(study: StudySettings) -> dict[str, Any]:
    lengths = sorted(study.scope.lengths or (SPARED, 8, COPIED, 16))
    return {"copying_lengths": lengths, "copied": study.length_near(COPIED), "copying_sums": study.long_sums}


@needs_carrying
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

    def watch(work: Work) -> pd.DataFrame:
        heads = _heads(work.record)
        shown = enumerate(testing[:_WATCHED])
        return pd.concat(work.model.sums.on_the_digits(problem, heads).assign(number=at) for at, problem in shown)

    def repeat(work: Work) -> pd.DataFrame:
        return work.model.sums.repeats(Analysis().passages(), _heads(work.record))

    def unit(table: str, run: Callable[[Work], pd.DataFrame], cost: float, key: str = "all") -> Unit:
        reads = ("copying_heads", "copying_plan")
        label = "Testing the copying heads"
        return Unit(table, run, key=key, label=label, cost=cost, reads=reads, only_if=lambda run: bool(_heads(run)))

    label = "Finding the copying heads"
    yield Unit("copying_heads", search, label=label, cost=4 * one_pass, longest=testing[0], reads=())
    yield unit("copying_plan", plan, 1)
    yield unit("copying_tests", confirm, 3 * one_pass)
    yield unit("copying_attention", watch, _WATCHED * tokens_in(testing[0]))
    yield unit("copying_prose", repeat, 900)
    for width in dict.fromkeys(ceil(digits / study.group) for digits in sizes.copying_lengths):
        # A small loss on short sums takes many to see, and they are cheap.
        problems = uniform_problems(width, count * (4 if width == short else 1), "test", study.seed, group=study.group)
        yield unit("copying_answers", partial(answer, problems), 2 * len(problems) * tokens_in(problems[0]), str(width))
    if study.group == 1:
        yield from _later_digits(without_overflow(long, count, "test", study.seed), one_pass)


def _later_digits(problems: list[Problem], one_pass: int) -> Iterator[Unit]:
    """Only in a study that has read the variables' true values."""

    def mend(work: Work) -> pd.DataFrame:
        record = work.record
        subspaces = found_variables(record), for_later_digits(record)
        return work.model.sums.mends(problems, *subspaces, record.rows("true_values"), _heads(record))

    def depend(work: Work) -> pd.DataFrame:
        return work.model.sums.dependence(digits_to_trace(work.record.rows("copying_mends")), _heads(work.record))

    def can_follow(record: Record) -> bool:
        return bool(_heads(record)) and not record.rows("true_values").empty

    reads = ("copying_heads", "copying_mends", "later_subspace", "true_values", *SEARCHED)
    for table, run in (("copying_mends", mend), ("copying_dependence", depend)):
        yield Unit(table, run, label="Following the later digits", cost=8 * one_pass, reads=reads, only_if=can_follow)


def _heads(record: Record) -> list[Head]:
    rows = record.rows("copying_heads", chosen=True)
    return [] if rows.empty else list(map(Head.parse, rows["head"]))


def _first_digits(record: Record, method: str, column: str = "right") -> pd.Series:
    """With the random draws of each sum averaged, so that N counts sums."""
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
    rows = record.rows("copying_attention", number=0).reset_index(drop=True)
    caption = "One test sum. A digit with more blue gets more of the head's attention as the first digit is written."
    yield Figure("copying-attention", "Where the copying heads look", caption, rows, sum_picture(rows))
    if not (rows := record.rows("copying_mends")).empty and not rows["right"].all():
        yield mends_figure(rows, "copying-mends", "What mends the first digit that is still wrong")
        rows = record.rows("copying_dependence")
        yield dependence_figure(rows, "copying-dependence", "Which digits a written one then depends on")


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
    if record.rows("copying_heads").empty:
        return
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
    looks = "; ".join(_looks(record, head) for head in heads)
    yield about("copying-attention", f"As the first digit is written, {looks}.")
    if not (rows := record.rows("copying_prose")).empty:
        listed = ", ".join(f"{head} {own.mean():.0%}" for head, own in rows.groupby("head", sort=False)["weight"])
        harm = mean(rows.drop_duplicates("passage")["harm"])
        yield (
            f"When ordinary text is repeated, the token to copy gets this much of their attention: {listed}, and the "
            f"other heads of their layers {rows['others'].mean():.0%}. Zeroing them adds {harm.value:z.2f} nats "
            f"[{harm.low:z.2f}, {harm.high:z.2f}] to the loss of each repeated token."
        )
    if not (rows := record.rows("copying_mends")).empty and not (wrong := first_wrong(rows)).empty:
        later = rows[rows["column"] > 1]
        yield about(
            "copying-mends",
            f"With the heads zeroed throughout and the right digits fed in, {later['right'].mean():.0%} of later "
            f"digits are right, and {later['copies'].mean():.0%} are wrongly an operand's own digit in that column. A "
            f"sum typically goes wrong at digit {wrong['column'].median():.0f}, and {mostly_mended_by(rows)} "
            f"{mostly_taken_from(taken_from(record.rows('copying_dependence')))}",
        )


def _looks(record: Record, head: Head) -> str:
    rows = record.rows("copying_attention", head=str(head)).dropna(subset="attention")
    (side, column), own = max(rows.groupby(["line", "column"])["attention"], key=lambda group: group[1].mean())
    return f"{head} looks most at {side}'s digit {column} ({mean_share(own).percent()})"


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


def _in_prose(record: Record) -> list[Check]:
    _with_heads(record)
    rows = some(record.rows("copying_prose"), "repeated text").groupby("passage")[["weight", "others"]].mean()
    lead = mean_change(rows["weight"] - rows["others"])
    return [Check("Their attention to the token to copy, minus that of their layers' other heads", lead, 0.1)]


EXPERIMENT = Experiment(
    name="copying",
    title="Copying",
    question="Why do long sums go wrong from the first digit?",
    tables=tuple(
        f"copying_{name}" for name in ("heads", "plan", "tests", "attention", "prose", "answers", "mends", "dependence")
    ),
    needs=("behaviour",),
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
        Claim(
            "copying-prose",
            "Those heads copy in ordinary text too",
            _in_prose,
            rule="They give the token to copy over 10 points more attention than their layers' other heads do.",
        ),
    ),
    summary=lambda record: {"copying_heads": list(map(str, _heads(record)))},
    files=lambda record: {
        f"plans/{name}.json": plan_text(own) for name, own in stored_plans(record, "copying_plan").items()
    },
)
