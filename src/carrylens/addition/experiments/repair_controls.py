"""What does each part of a repair do, and what could be had without it?

Each control changes one thing, and meets the same sums. A plain loop over the columns is the fair baseline for a repair
in which code lines up the columns: nothing is edited and nothing is fitted. Fits with several numbers of heads show
whether a few heads are at fault in long sums; isolation edits every head, so only those without it bear on that.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
from pandas import DataFrame

import carrylens
from carrylens import Estimate, Experiment, Figure, Heads, Plan, Problem, curves, dots, sample_sizes, summarise
from carrylens.addition import Sums

loop = Experiment(
    "column-loop",
    "Column loop",
    needs_skill=True,
    parts={"chains": "the repairs on deep chains, and a plain loop over the columns"},
)
experiment = Experiment(
    "repair-controls",
    "Controls",
    "What does each part of a repair do?",
    needs_skill=True,
    parts={"controls": "the repairs' controls"},
)
counts = Experiment(
    "head-counts",
    "Head counts",
    "Are a few heads at fault in long sums?",
    needs_skill=True,
    parts={"head-counts": "accuracy by the number of heads that a repair points"},
    sizes=lambda study: {
        # About evenly spaced on a logarithmic axis.
        "fitted_heads": [*(count for count in (2, 6, 16, 40, 96) if count < study.fitting.heads), study.fitting.heads],
        "head_count_length": study.length_near(20),
    },
)
_SHUFFLED = "shuffled carries"
_RIGHT = "right columns"
_LABELS = {
    "none": "untouched",
    _SHUFFLED: "paper with shuffled carries",
    _RIGHT: "a guided fit",
    "wrong columns": "at wrong columns",
    "own positions": "with the digits' own positions",
    "no isolation": "without isolation",
    "no pointers": "without isolation or pointers",
}
_FITS = {False: "without isolation", True: "with isolation"}


@loop.table()
def column_loop(study: Sums) -> DataFrame:
    """Add long sums column by column. Greedy answers never change, so each question is asked only once."""
    asked = [Problem(x, y) for x, y in product(range(10), repeat=2)]
    outputs = carrylens.solve(study.model, asked, quiet=True).frame["output"]
    said = {(each.x, each.y): int(text) for each, text in zip(asked, outputs, strict=True) if text.isdecimal()}
    return DataFrame(
        each.described | {"length": length, "correct": add_by_columns(each, said) == each.answer}
        for length in (20, 60)
        for each in carrylens.sample_problems(200, width=length, seed=study.seed)
    )


def add_by_columns(problem: Problem, said: Mapping[tuple[int, int], int]) -> str | None:
    """Add from the right with what the model `said` that two digits come to. A question without an answer gives None.

    A column's two digits are one question, and adding a carry to the answer's last digit is another. Every question is
    of two single digits, since a model may never have seen numbers of unequal width.
    """
    digits = ""
    carry = 0
    for column in reversed(problem.columns):
        if (total := said.get(column)) is None:
            return None
        tens, ones = divmod(total, 10)
        if (carried := said.get((ones, 1)) if carry else ones) is None:
            return None
        carry = int(tens > 0 or carried > 9)
        digits = f"{carried % 10}{digits}"
    return f"{carry or ''}{digits}"


@loop.finding
def baseline(column_loop: DataFrame) -> str:
    scores = (
        f"{Estimate.proportion(right).percent()} at {n} digits" for n, right in column_loop.groupby("length")["correct"]
    )
    return (
        "For comparison, a plain loop that asks the untouched model one column at a time, and keeps the carry "
        f"itself, gets {' and '.join(scores)}."
    )


def _controls(study: Sums) -> dict[str, dict[str, Any]]:
    """Return, for each control, what it changes in the fit."""
    usual = study.fitting
    changes: dict[str, dict[str, Any]] = {_SHUFFLED: {}, _RIGHT: {}, "wrong columns": {"control": "wrong columns"}}
    if usual.stacked:
        changes["own positions"] = {"spread": 8.0}
    if usual.isolate:
        changes["no isolation"] = {"isolate": False}
    # An isolated model without pointers could see no digit. A head without pointers has half as many numbers.
    return changes | {"no pointers": {"control": "no pointers", "isolate": False, "heads": 2 * usual.heads}}


@experiment.table(
    "plans", each=lambda study: [(f"add-{name.replace(' ', '-')}", name) for name in _controls(study)], cost=35
)
def control_plans(name: str, study: Sums, heads: Heads, plans: DataFrame) -> DataFrame:
    stored = Plan.in_rows(plans)
    if name == _SHUFFLED:
        return (stored.get("paper") or study.calibrator(heads).plan("paper")).as_row(name)
    if name == _RIGHT and "guided" in stored:
        return stored["guided"].as_row(name)
    return study.calibrator(heads).guided(study.advance, **_controls(study)[name]).as_row(name)


def _each_length(study: Sums, control_lengths: list[int], side_problems: int) -> Iterator[tuple[Any, ...]]:
    # The shortest is where the paper's repair has a gain that its control could lose.
    shortest, *others = control_lengths
    yield from study.in_units("add", study.uniform(shortest * study.group, 2 * side_problems))
    for length in others:
        yield from study.in_units(f"add-at-{length}", study.uniform(length * study.group, side_problems))


@experiment.table(each=_each_length, cost=10)
def controls(sums: list[Problem], study: Sums, plans: DataFrame) -> DataFrame:
    chosen = {name: plan for name, plan in Plan.in_rows(plans).items() if name in ("paper", *_controls(study))}
    return study.answers(sums, {"none": None, **chosen})


@experiment.figure
def beside_the_controls(controls: DataFrame, plans: DataFrame) -> Figure:
    roles = np.where(controls["repair"].isin(["none", "paper", _RIGHT]), "repair, or none", "control")
    rows = controls.assign(role=roles, sums=controls["length"].map("{} digits".format)).replace({"repair": _LABELS})
    table = summarise(rows, ["sums", "repair", "role"], "correct")
    caption = f"{sample_sizes(table, 'test problems')}. Wrong pointers go to random other columns."
    if "no pointers" in (fitted := plans.set_index("repair")["fitted"]) and _RIGHT in fitted:
        caption += (
            f" The fit without pointers may rescale the heads' own attention, and has {fitted['no pointers']:,} "
            f"numbers, where the guided fit has {fitted[_RIGHT]:,}."
        )
    chart = dots(
        table,
        "repair",
        "role",
        "whole answers right",
        panel="sums",
        fixed={"control": "red", "repair, or none": "blue"},
    )
    return Figure("controls", "Controls", caption, table, chart)


def _each_count(
    study: Sums, fitted_heads: list[int], head_count_length: int, head_count_sums: int
) -> Iterator[tuple[Any, ...]]:
    sums = study.uniform(head_count_length * study.group, head_count_sums)
    for isolate, count in product(_FITS, fitted_heads):
        yield f"add-{count}-{'isolated' if isolate else 'alone'}", sums, count, isolate


@counts.table(each=_each_count, cost=10)
def head_counts(sums: list[Problem], count: int, isolate: bool, study: Sums, heads: Heads) -> DataFrame:
    plan = study.calibrator(heads).guided(study.advance, heads=count, isolate=isolate)
    rows = study.answers(sums, {"guided": plan}, with_mistakes=True)
    return rows.assign(
        heads=len(plan.heads), isolate=isolate, fitted=plan.fitted, pointed=" ".join(map(str, plan.heads))
    )


def _by_count(head_counts: DataFrame) -> DataFrame:
    """Return each fit's accuracy. A small model has fewer heads than several of the counts, which all give one fit."""
    rows = head_counts.drop_duplicates(["isolate", "heads", "x", "y"])
    return summarise(rows.assign(fit=rows["isolate"].map(_FITS)), ["fit", "heads"], "correct")


@counts.finding
def without_isolation(head_counts: DataFrame) -> str:
    scores = (
        f"{Estimate(*row[-4:]).percent()} with {row.heads}"
        for row in _by_count(head_counts).itertuples()
        if row.fit == _FITS[False]
    )
    return (
        f"With fitted pointers on some heads, and all others left as they are, {head_counts['length'].iloc[0]}-digit "
        f"sums are right in {', '.join(scores)} heads."
    )


@counts.figure
def by_count(head_counts: DataFrame) -> Figure:
    table = _by_count(head_counts)
    caption = (
        f"Sums of {head_counts['length'].iloc[0]} digits; {sample_sizes(table, 'test problems')}. Each point is "
        "a guided "
        "fit of its own, which is told the deciding columns and the answer's length, but no carry."
    )
    chart = curves(table, "heads", "fit", "whole answers right", log_x=True, fixed={_FITS[True]: "grey"})
    return Figure("head-counts", "Accuracy by the number of pointed heads", caption, table, chart)
