"""Why is a digit wrong? Three faults are taken away one after another, and a digit's cause is the least that mends it.

The right digits so far are fed in, so that one wrong digit does not spoil the next. Each remedy is told something that
the model must otherwise work out, so a rung shows where a sum fails, and is no way to add.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    NotMeasured,
    Plan,
    Problem,
    Record,
    addition,
    dots,
    heatmap,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

experiment = Experiment(
    "ladder",
    "Ladder",
    "Why do long sums go wrong?",
    needs_skill=True,
    parts={"wrong-digits": "the ladder of remedies for long sums, and the cause of each wrong digit"},
)
_ALL_THREE = "pointer + carry + uncopy"
# Each condition that is shown, with its name on the page. The last two are controls.
_RUNGS = {
    "nothing": "untouched",
    "carry": "given the carry",
    "pointer": "heads pointed",
    "pointer + carry": "pointed, given the carry",
    _ALL_THREE: "with uncopying too",
    "pointer + carry + top": "the top rung",
    "wrong pointer + carry + uncopy": "control: one column off",
    "decoys + carry + uncopy": "control: other heads",
}
_SHORT = 5
_TUNED_ON = 12
_TOP_TUNED_ON = 20
_SUMS_IN_A_UNIT = 16
_SUMS_WATCHED = 8


def _ladder(plans: DataFrame) -> Any:
    return Plan.in_rows(plans)["ladder"].ladder


@experiment.table(
    cost=6,
    method="Each role's heads were pointed at the digits that they looked at most, and the carry's were given their "
    "mean outputs for low or for high next columns. On long tuning sums, a mask chose heads to zero for the first "
    "digit.",
)
def lower_rungs(study: Sums, heads: Heads, role_parts: DataFrame, role_sums: int, ladder_sums: int) -> DataFrame:
    roles = study.roles(role_sums).with_rows(role_parts)
    return study.calibrator(heads).lower_rungs(roles, study.length_near(_TUNED_ON), ladder_sums).as_row("ladder")


@experiment.table(
    each=lambda top_rung_sums: [("all",)] if top_rung_sums else [],
    cost=20,
    method="For the top rung, masks on {top_rung_sums} uniform sums chose heads to zero for the first token, for the "
    "digit after an overflow, for other digits and for the end.",
)
def top_rung(study: Sums, heads: Heads, lower_rungs: DataFrame, top_rung_sums: int) -> DataFrame:
    digits = study.length_near(_TOP_TUNED_ON)
    plan = study.calibrator(heads).top_rung(_ladder(lower_rungs), digits, top_rung_sums, study.advance)
    return plan.as_row("ladder")


def _highest(run: Record) -> Any:
    return _ladder(run.rows("top_rung") if len(run.rows("top_rung")) else run.some("lower_rungs"))


@experiment.table(cost=0.01)
def ladder_heads(run: Record) -> DataFrame:
    """List the heads that each `remedy` edits, with the `place` of a pointer, or the step at which one is zeroed."""
    ladder = _highest(run)
    rows = [("pointer", *each) for each in ladder.pointers.items()] + [("carry", head, "") for head in ladder.carries]
    rows += [("uncopy", head, "first token") for head in ladder.copying]
    rows += [("top", head, step) for step, heads in ladder.zeroed.items() for head in heads]
    rows += [("decoys", *each) for each in ladder.decoys.items()]
    return DataFrame(rows, columns=["remedy", "head", "place"])


def _widths(study: Sums, ladder_lengths: list[int]) -> list[int]:
    return list(dict.fromkeys(ceil(digits / study.group) for digits in ladder_lengths))


def _each_width(study: Sums, ladder_lengths: list[int], ladder_sums: int) -> Iterator[tuple[Any, ...]]:
    for width in _widths(study, ladder_lengths):
        # A short sum has few digits, and fewer wrong ones.
        times = 2 if width <= _SHORT else 1
        sums = study.uniform(width * study.group, times * ladder_sums, overflow=False)
        yield from study.in_units(str(width), sums, times * _SUMS_IN_A_UNIT)


@experiment.table(
    each=_each_width,
    cost=4,
    method="Each set of those remedies was tested on every digit of uniform sums without an overflow, with the right "
    "digits so far fed in. A wrong digit's cause is the smallest set that made it right.",
)
def ladder(sums: list[Problem], study: Sums, run: Record) -> DataFrame:
    return study.steps(sums).climb(_highest(run))


def _first_of_each_width(study: Sums, ladder_lengths: list[int], ladder_sums: int) -> Iterator[tuple[Any, ...]]:
    return (case for case in _each_width(study, ladder_lengths, ladder_sums) if case[0].endswith("-0"))


@experiment.table(each=_first_of_each_width)
def ladder_looks(sums: list[Problem], study: Sums, lower_rungs: DataFrame) -> DataFrame:
    """Return the pointed heads' mean attention to each digit, by `role`, in a few untouched sums."""
    pointers = _ladder(lower_rungs).pointers
    if not pointers:
        raise DoesNotApply("No head of either role looks mostly at one column.")
    steps = study.steps(sums).select(range(min(len(sums), _SUMS_WATCHED) * sums[0].width))
    looks, _ = steps.read(list(pointers))
    roles = np.array(["carry" if place.startswith("next") else "column" for place in pointers.values()])
    cells = pd.MultiIndex.from_product([steps.frame.index, ["x", "y"], range(sums[0].width)])
    rows = cells.to_frame(False, ["at", "side", "looks_at"]).join(steps.frame[["x", "y", "width", "digit"]], on="at")
    tables = (rows.assign(role=role, weight=looks[:, roles == role].mean(1).ravel()) for role in dict.fromkeys(roles))
    return pd.concat(tables).drop(columns="at")


def _freely(study: Sums, ladder_lengths: list[int], top_rung_sums: int, ladder_sums: int) -> Iterator[tuple[Any, ...]]:
    for width in _widths(study, ladder_lengths) if top_rung_sums else ():
        yield from study.in_units(str(width), study.uniform(width * study.group, ladder_sums))


@experiment.table(each=_freely, cost=3, method="Under the top rung, uniform sums were decoded greedily to their end.")
def ladder_answers(sums: list[Problem], study: Sums, top_rung: DataFrame) -> DataFrame:
    return study.answers(sums, {"none": None, **Plan.in_rows(top_rung)})


def _scores(ladder: DataFrame) -> DataFrame:
    """Return the share of digits and of whole answers that are right. A sum's digits count as one measurement."""
    shown = pd.concat(ladder[ladder["condition"] == name] for name in _RUNGS)
    sums = shown.groupby(["width", "condition", "x", "y"], sort=False)["right"].agg(digits="mean", whole="all")
    by = ["width", "condition"]
    digits = summarise(sums.reset_index(), by, "digits", Estimate.share).assign(measure="digits")
    return pd.concat([digits, summarise(sums.reset_index(), by, "whole").assign(measure="whole answers")])


def _main_width(ladder: DataFrame) -> int:
    return min(ladder["width"], key=lambda own: abs(own - _TUNED_ON))


def _heads(count: int) -> str:
    return "one head" if count == 1 else f"{count} heads"


def _wrong(run: Record, width: int) -> DataFrame:
    """Return the wrong digits at one width, with a column for each condition that says whether it mends them."""
    rows = run.some("ladder", width=width)
    digits = rows.pivot(index=["x", "y", "digit", "carry", "cause"], columns="condition", values="right")
    if (wrong := digits[~digits["nothing"]]).empty:
        raise DoesNotApply(f"The model wrote no wrong digit in sums of {width} columns.")
    return wrong.rename(columns={"carry": "the carry"}).reset_index()


def _share_of(wrong: DataFrame, chosen: pd.Series) -> Estimate:
    """Return a share of the wrong digits, whose interval is over sums, and no narrower than it would be over digits."""
    digits = Estimate.proportion(chosen)
    sums = chosen.groupby([wrong["x"], wrong["y"]]).agg(["sum", "size"])
    if not Estimate.mean(sums["size"]).low > 0:
        return digits
    spread = Estimate.ratio(sums["sum"], sums["size"])
    return digits._replace(low=min(digits.low, spread.low), high=max(digits.high, spread.high)).within(0, 1)


def _needs_the_pointer(wrong: DataFrame) -> pd.Series:
    without = wrong[["the carry", "uncopy", "carry + uncopy"]].any(axis="columns")
    return (wrong["cause"] != "unexplained") & ~without


@experiment.claim(
    "misalignment",
    "Most wrong digits of long sums come from a misalignment",
    "Appendix C and Figure 18: “the vast majority”, and no figure",
    "causes",
)
def mostly_misaligned(run: Record, ladder: DataFrame, bar: float = 2 / 3, long: float = 10) -> Check:
    """At the greatest width, if it has {long:g} digits, over {bar:.0%} of wrong digits are mended with the heads
    pointed at their columns, and by nothing without that.
    """
    width = ladder["width"].max()
    if ladder["x"].str.len().max() < long:
        raise NotMeasured(
            f"This run has no sums of {long:g} digits. To measure that, give --lengths 12 and a new --out."
        )
    wrong = _wrong(run, width)
    share = _share_of(wrong, _needs_the_pointer(wrong))
    return Check(
        f"Wrong digits at {width} columns that need the heads pointed", share, bar, is_share=True, no_effect=1 / 3
    )


@experiment.claim(
    "mistakes",
    "Missing carries are the commonest mistake in short sums",
    "Appendix C and Figure 18: a chart, and no figure",
    "causes",
)
def commonest_mistake(run: Record, ladder: DataFrame) -> Check:
    """Up to 5 columns, giving a carry mends more wrong digits than taking one away does, than uncopying does, and than
    need the heads pointed.
    """
    if (width := ladder["width"].min()) > _SHORT:
        raise NotMeasured(f"This run has no short sums. To measure that, give --lengths {_SHORT} and a new --out.")
    wrong = _wrong(run, width)
    rivals = {
        "extra carries": wrong["the carry"] & ~wrong["carry"],
        "misalignments": _needs_the_pointer(wrong),
        "copies": wrong["uncopy"] & ~wrong["the carry"],
    }
    rival = max(rivals, key=lambda name: rivals[name].sum())
    lead = Estimate.paired(wrong["the carry"] & wrong["carry"], rivals[rival])
    return Check(f"Share of missing carries minus that of {rival}, among wrong digits at {width} columns", lead, 0)


@experiment.finding
def as_faults_are_taken_away(run: Record, ladder: DataFrame) -> Iterator[Finding]:
    width = _main_width(ladder)
    scores = (
        _scores(ladder).query(f"width == {width}").set_index(["measure", "condition"])[["value", "low", "high", "n"]]
    )
    digits, whole = (
        {name: Estimate(*row) for name, row in own.T.items()} for own in map(scores.xs, ("digits", "whole answers"))
    )
    edited = run.some("ladder_heads").query("remedy in ('pointer', 'carry', 'uncopy')")
    counts = edited["remedy"].value_counts()
    zeroed = f", and {_heads(counts['uncopy'])} zeroed for the first digit," if "uncopy" in counts else ","
    yield Finding(
        f"In sums of {width} columns the model gets {digits['nothing'].value:.0%} of digits right. Pointing "
        f"{_heads(counts.get('pointer', 0))} at the right columns makes that {digits['pointer'].value:.0%}. With the "
        f"true carry as well{zeroed} it is {digits[_ALL_THREE].percent()}, and {whole[_ALL_THREE].percent()} of whole "
        "answers.",
        digits[_ALL_THREE],
        weight=6 if digits[_ALL_THREE].low > digits["nothing"].high else 0,
    )
    off, decoys = (digits[name].value for name in list(_RUNGS)[-2:])
    yield Finding(
        f"The three remedies edit {edited['head'].nunique()} heads. They are told each digit's column and its true "
        "carry, "
        f"in sums without an overflow. Pointed one column off, the heads give {off:.0%} of digits, and pointing the "
        f"other heads that look most at those columns gives {decoys:.0%}.",
        figure="ladder",
    )
    wrong = _wrong(run, width)
    needing, unexplained = (
        _share_of(wrong, own) for own in (_needs_the_pointer(wrong), wrong["cause"] == "unexplained")
    )
    yield Finding(
        f"Of the {len(wrong)} wrong digits in sums of {width} columns, {needing.percent()} cannot be mended without "
        f"pointing the heads, and {unexplained.percent()} are unexplained.",
        needing,
        "causes",
    )


@experiment.finding
def decoded_freely(ladder_answers: DataFrame, top_rung: DataFrame) -> Finding:
    rows = ladder_answers.query("length == length.max()")
    before, after = (Estimate.proportion(rows.query(f"repair == '{name}'")["correct"]) for name in ("none", "ladder"))
    return Finding(
        f"The top rung edits {top_rung['heads'].iloc[0]} heads, and is told {top_rung['told'].iloc[0]}. Decoded "
        f"freely, {after.percent()} of {after.n} uniform {rows['length'].iloc[0]}-digit sums are right under it, and "
        f"{before.value:.0%} without it.",
        after,
        "ladder-answers",
    )


@experiment.figure
def rungs(ladder: DataFrame) -> Iterator[Figure]:
    table = _scores(ladder).sort_values("width", kind="stable", ascending=False)
    table = table.assign(condition=table["condition"].map(_RUNGS), sums=table["width"].map("{} columns".format))
    main = table[table["width"] == _main_width(ladder)]
    caption = (
        "Each remedy tells the model something that it must otherwise work out. Uncopying zeroes a few heads that "
        "spoil the first digit. Both controls keep the other two remedies, and point wrongly. "
        f"{sample_sizes(main, 'test sums')} without an overflow."
    )
    chart = dots(main, "condition", "measure", "share that is right", width=300)
    title = f"Taking the faults away, in sums of {main['sums'].iloc[0]}"
    yield Figure("ladder", title, caption, main.drop(columns="sums"), chart)
    caption = f"The same remedies, at each width. {sample_sizes(table, 'test sums')}."
    chart = dots(table, "condition", "sums", "share that is right", panel="measure")
    yield Figure("ladder-widths", "The ladder at each width", caption, table.drop(columns="sums"), chart)


@experiment.figure
def causes(run: Record, ladder: DataFrame) -> Figure:
    rows = ladder.query("condition == 'nothing' and not right")
    if rows.empty:
        raise DoesNotApply("No digit is wrong.")
    kinds = rows["cause"].replace(regex={".* and .*": "several at once", "^[a-z]+( or [a-z]+)+$": "any one of several"})
    every = pd.concat(rows.assign(cause=kind, it=kinds == kind) for kind in kinds.value_counts().index)
    table = summarise(every.sort_values("width", kind="stable"), ["cause", "width"], "it")
    for width in table["width"].unique():
        wrong = _wrong(run, width)
        table.loc[len(table)] = ["in all: the pointer is needed", width, *_share_of(wrong, _needs_the_pointer(wrong))]
    caption = (
        "A cause is the least that mends a wrong digit: pointing the heads, the true carry, or uncopying. Some digits "
        f"need several of those, and for some any one of several will do. {sample_sizes(table, 'wrong digits')}."
    )
    shown = table.assign(sums=table["width"].map("{} columns".format))
    chart = dots(shown, "cause", "sums", "share of wrong digits")
    return Figure("causes", "The cause of each wrong digit", caption, table, chart)


@experiment.figure
def where_the_heads_look(run: Record) -> Figure:
    rows = run.some("ladder_looks", role="column").eval("column = looks_at + 1")
    on_columns = rows.groupby(["width", "x", "y", "digit", "column"])["weight"].sum().reset_index()
    table = summarise(on_columns, ["width", "digit", "column"], "weight", Estimate.share)
    caption = (
        "The pointed heads of the column, in the untouched model. Where the pointer holds, they look along the "
        f"diagonal. {sample_sizes(table, 'test sums')}."
    )
    chart = heatmap(table, "column", "digit", "attention", panel="width").resolve_scale(
        x="independent", y="independent"
    )
    return Figure("slips", "Where the column's heads look, by digit and width", caption, table, chart)


@experiment.figure
def whole_answers(ladder_answers: DataFrame) -> Figure:
    figure = addition.lengths_figure(ladder_answers)
    return replace(figure, name="ladder-answers", title="The top rung, decoded freely")


@experiment.json
def by_width(ladder: DataFrame) -> dict[str, Any]:
    scores = _scores(ladder).pivot_table("value", ["width", "condition"], "measure", sort=False).reset_index()
    scores = scores.rename(columns={"condition": "given", "whole answers": "whole"})
    wrong = ladder.query("condition == 'nothing' and not right").groupby("width")["cause"]
    return {
        "ladder": {str(width): own.drop(columns="width").to_dict("records") for width, own in scores.groupby("width")},
        "causes": {str(width): own.value_counts(normalize=True).to_dict() for width, own in wrong},
    }


@experiment.file
def plan_file(top_rung: DataFrame) -> dict[str, str]:
    return {"plans/ladder.json": Plan.in_rows(top_rung)["ladder"].to_text()}
