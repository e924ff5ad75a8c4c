"""Which heads spoil the first digit of a long sum, and do they copy an operand's?

Zeroing them for the first digit is an edit that is told nothing about the sum. That it helps does not show copying: a
head that only pushes against 1, the commonest first digit, would help as well. So each head is also given its output
from a sum with another first digit in x, to see whether the written digit follows.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    DoesNotApply,
    Edit,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    Plan,
    Problem,
    Record,
    addition,
    curves,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

experiment = Experiment(
    "copying",
    "Copying",
    "Why do long sums go wrong from the first digit?",
    needs_skill=True,
    parts={"copying": "the heads that make it copy an operand, and the plan that zeroes them"},
    sizes=lambda study: {
        "copying_lengths": sorted(study.scope.lengths or (4, 8, 12, 16)),
        "copied": study.length_near(12),
    },
)
_ZEROED = "the heads zeroed"
_UNTOUCHED = "untouched"
_ALL = "all of them"
# A head copies if it raises the probability of the twin's digit by more than this.
_COPIES = 0.01
_RANDOM = "random heads zeroed"


def _long_sums(study: Sums, copied: int, copying_sums: int) -> Iterator[tuple[Any, ...]]:
    yield "all", study.uniform(copied, 2 * copying_sums)


def _chosen(copying_heads: DataFrame) -> list[str]:
    if not (heads := list(copying_heads.query("chosen")["head"])):
        raise DoesNotApply("No head helped long sums and spared short ones on the tuning set.")
    return heads


@experiment.table(
    each=_long_sums,
    cost=3,
    method="A mask chose heads whose zeroing mends the first digit of long sums and spares that of short ones.",
)
def copying_heads(
    sums: list[Problem], study: Sums, heads: Heads, copying_lengths: list[int], copying_sums: int
) -> DataFrame:
    found = study.calibrator(heads).copying_heads(sums[0].digits, copying_lengths[0], copying_sums)
    return DataFrame({"head": found or [""], "chosen": bool(found)})


@experiment.table(
    each=_long_sums, method="Each of those heads was given its output from a sum whose x had another first digit."
)
def copying_follows(sums: list[Problem], study: Sums, run: Record, copying_heads: DataFrame) -> DataFrame:
    """Return the `probability` of the twin's first digit of x, when a `condition`'s head has the twin's output."""
    heads = list(dict.fromkeys([*_chosen(copying_heads), *run.rows("ladder_heads", remedy="uncopy").get("head", ())]))
    twins = {problem: _with_another_start(problem) for problem in sums[: len(sums) // 2]}
    given = study.steps(list(twins.values()), digits=1)
    edits = {head: [Edit.replace(head, given.record(head)[:, None], at="last")] for head in heads}
    conditions = {_UNTOUCHED: [], **edits, _ALL: [edit for (edit,) in edits.values()]}
    return study.steps(list(twins), digits=1).measure(conditions, [twin.columns[0][0] for twin in twins.values()])


def _with_another_start(problem: Problem) -> Problem:
    """Return the sum with a first digit of x that neither a right answer, nor an overflow, nor a lost carry gives."""
    (x, y), unit = problem.columns[0], problem.base // 10
    taken = {x // unit, y // unit, 1, *((x + y + carry) // unit % 10 for carry in (0, 1))}
    options = [digit for digit in range(2, 10) if digit not in taken]
    return replace(problem, x=int(str(options[problem.y % len(options)]) + str(problem.x)[1:]))


@experiment.table(cost=0.01)
def copying_plan(study: Sums, heads: Heads, copying_heads: DataFrame) -> DataFrame:
    return study.calibrator(heads).zeroing(_chosen(copying_heads)).as_row("uncopy")


@experiment.table(each=_long_sums, cost=1.5)
def copying_tests(sums: list[Problem], study: Sums, copying_heads: DataFrame) -> DataFrame:
    """Say, for each sum and `variant` of zeroed heads, whether the first digit is `right`, or `copies` an operand's."""
    heads = _chosen(copying_heads)
    variants = enumerate([heads, *study.others(heads)], 1)
    conditions = {str(number): [Edit.zero(head, at="last") for head in own] for number, own in variants}
    rows = study.model.measure(addition.as_task(study.model, sums), conditions).frame
    return DataFrame(
        sums[row.pair].described
        | {"overflows": len(sums[row.pair].answer) > sums[row.pair].digits, "right": row.top}
        | {"variant": int(row.condition.replace(_UNTOUCHED, "0"))}
        | {"copies": not row.top and row.next_token.strip() in map(str, sums[row.pair].columns[0])}
        | {"method": {_UNTOUCHED: _UNTOUCHED, "1": _ZEROED}.get(row.condition, _RANDOM)}
        for row in rows.itertuples()
    )


def _each_length(study: Sums, copying_lengths: list[int], copying_sums: int) -> Iterator[tuple[Any, ...]]:
    for number, width in enumerate(dict.fromkeys(ceil(digits / study.group) for digits in copying_lengths)):
        # A small loss on short sums takes many to see, and they are cheap.
        yield width, study.uniform(width * study.group, copying_sums * (1 if number else 4))


@experiment.table(each=_each_length, cost=2)
def copying_answers(sums: list[Problem], study: Sums, copying_plan: DataFrame) -> DataFrame:
    return study.answers(sums, {"none": None, **Plan.in_rows(copying_plan)})


def _first_digits(run: Record, method: str, column: str = "right") -> pd.Series:
    """Return each sum's outcome, with the random draws of each sum averaged, so that N counts sums."""
    return run.some("copying_tests", method=method).groupby(["x", "y"], sort=False)[column].mean()


def _gain(rows: DataFrame) -> Estimate:
    return Estimate.paired(*(rows[rows["repair"] == name]["correct"] for name in ("uncopy", "none")))


def _starting_with_1(run: Record) -> float:
    rows = run.some("copying_tests", method=_UNTOUCHED)
    return (rows["x"].map(int).astype(object) + rows["y"].map(int)).map(lambda total: str(total)[0] == "1").mean()


def _following(run: Record, condition: str) -> Estimate:
    after, before = (run.some("copying_follows", condition=name)["probability"] for name in (condition, _UNTOUCHED))
    return Estimate.change(after.to_numpy() - before.to_numpy())


@experiment.finding
def what_zeroing_does(run: Record, copying_heads: DataFrame, copied: int) -> Iterator[str | Finding]:
    if not copying_heads["chosen"].any():
        yield f"No head was found whose zeroing helps the first digit of {copied}-digit sums and spares short ones."
    before, after, drawn = (Estimate.proportion(_first_digits(run, each)) for each in (_UNTOUCHED, _ZEROED, _RANDOM))
    yield Finding(
        f"In {_first_digits(run, _UNTOUCHED, 'copies').mean():.0%} of {copied}-digit sums, the model wrongly starts "
        f"with an operand's first digit. Zeroing {', '.join(_chosen(copying_heads))} takes the first digit from "
        f"{before.value:.0%} to {after.percent()} right, of {after.n} sums, and zeroing random heads to "
        f"{drawn.value:.0%}. Always writing 1 would get {_starting_with_1(run):.0%}.",
        after,
    )
    listed = (
        f"{_gain(own).points()} at {length} digits" for length, own in run.some("copying_answers").groupby("length")
    )
    yield Finding(f"Whole answers change by {', '.join(listed)}.", figure="copying-lengths")


@experiment.finding
def what_each_head_does(run: Record, copying_follows: DataFrame) -> Finding:
    heads = [name for name in copying_follows["condition"].unique() if name not in (_UNTOUCHED, _ALL)]
    carrying = {*run.rows("role_parts", role="carry").get("part", ()), *run.heads.reliable()}
    names: dict[str, list[str]] = {}
    for head in heads:
        copies = _following(run, head).low > _COPIES
        does = "copying x's first digit" if copies else "moving the carry" if head in carrying else "neither"
        names.setdefault(does, []).append(head)
    listed = "; ".join(f"{does} for {', '.join(own)}" for does, own in names.items())
    together = _following(run, _ALL)
    return Finding(
        f"Given their outputs from a sum with another first digit in x, those heads raise that digit's probability by "
        f"{together.points()}. Tested alone for copying and for moving the carry, the result is {listed}.",
        together,
        "copying-follows",
    )


@experiment.figure
def following(run: Record, copying_follows: DataFrame) -> Figure:
    names = [name for name in copying_follows["condition"].unique() if name != _UNTOUCHED]
    table = DataFrame({"head": name, **_following(run, name)._asdict()} for name in names)
    caption = (
        "A head gets its output from a sum whose x starts with another digit. One that copies makes the model write "
        f"that digit, which no sum of the column gives. {sample_sizes(table, 'test sums')}."
    )
    chart = dots(table, "head", None, "rise in that digit's probability", shares=False, unit="points", rule=0)
    return Figure("copying-follows", "Does the first digit follow x through them?", caption, table, chart)


@experiment.figure
def first_digits(run: Record, copying_heads: DataFrame, copied: int) -> Figure:
    table = DataFrame(
        {"method": method, "digit": words, **Estimate.proportion(_first_digits(run, method, column))._asdict()}
        for method in (_UNTOUCHED, _ZEROED, _RANDOM)
        for column, words in (("right", "right"), ("copies", "an operand's first digit, and wrong"))
    )
    caption = (
        f"{', '.join(_chosen(copying_heads))} are zeroed at the prompt's last token, in uniform sums of {copied} "
        f"digits. Random heads are 20 draws from the same layers. {sample_sizes(table, 'fresh test sums')}."
    )
    return Figure(
        "copying",
        "Long sums without the copying heads",
        caption,
        table,
        dots(table, "method", "digit", "share of first digits"),
    )


@experiment.figure
def by_length(copying_answers: DataFrame) -> Figure:
    rows = copying_answers.eval("digits = length").replace({"repair": {"none": _UNTOUCHED, "uncopy": _ZEROED}})
    tables = {
        title: summarise(rows, ["repair", "digits"], column).assign(measure=title)
        for column, title in (("first_digit", "first digits right"), ("correct", "whole answers right"))
    }
    panels = [
        curves(own, "digits", "repair", title, width=340, fixed={_UNTOUCHED: "grey"}) for title, own in tables.items()
    ]
    table = pd.concat(tables.values())
    caption = f"Free greedy decoding of uniform sums. {sample_sizes(table, 'test sums')} at each length."
    return Figure(
        "copying-lengths",
        "First digits and whole answers",
        caption,
        table,
        alt.hconcat(*panels).resolve_scale(color="independent"),
    )


@experiment.claim("copying", "A few heads make long sums start with an operand's digit")
def copy(run: Record, copying_heads: DataFrame, more: float = 0.2, fewer: float = 0.1) -> Iterator[Check]:
    """Against random heads, zeroing them gives over {more:points} more right first digits, and over {fewer:points}
    fewer copied ones. With another sum's outputs, they raise the probability of its x's first digit by as much.
    """
    _chosen(copying_heads)
    gain = Estimate.paired(_first_digits(run, _ZEROED), _first_digits(run, _RANDOM))
    yield Check("Right first digits of long sums: these heads zeroed, minus random ones", gain, more)
    fall = Estimate.paired(_first_digits(run, _RANDOM, "copies"), _first_digits(run, _ZEROED, "copies"))
    yield Check("Copied first digits: random heads zeroed, minus these", fall, fewer)
    yield Check("Rise of another sum's first digit of x, given its outputs", _following(run, _ALL), fewer)


@experiment.claim("copying-spares", "Short sums do without those heads", figure="copying-lengths")
def spare(run: Record, copying_heads: DataFrame, bar: float = -0.1) -> Check:
    """Whole answers at the shortest length lose under {bar:points}."""
    _chosen(copying_heads)
    rows = run.some("copying_answers").query("length == length.min()")
    return Check(f"Change in whole answers at {rows['length'].iloc[0]} digits", _gain(rows), bar)


@experiment.json
def heads_found(run: Record) -> dict[str, Any]:
    return {"copying_heads": list(run.rows("copying_heads", chosen=True).get("head", ()))}


@experiment.file
def plan_file(copying_plan: DataFrame) -> dict[str, str]:
    return {"plans/uncopy.json": Plan.in_rows(copying_plan)["uncopy"].to_text()}
