"""Does the model get the first digit's carry right, at each depth? (The paper's Figure 2.)

Its table decides whether a study goes on.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.sampling import MAX_DEPTH, both_kinds
from carrylens.addition.evidence.carry import (
    DEEP_CHAIN,
    DEEP_FLAGS,
    FIXED_WIDTH,
    able_rows,
    can_carry,
    is_aligned,
    skill,
)
from carrylens.addition.figures.first_digits import behaviour_figure
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import behaviour_unit
from carrylens.prompting import other_question, template_advice
from carrylens.report.drawing import GREY, Figure, dots, sample_sizes
from carrylens.study.claims import Check, Claim, DoesNotApply
from carrylens.study.experiment import Experiment, Sizes, Unit
from carrylens.study.intervals import difference, proportion, summarise
from carrylens.study.record import Record

CANNOT_ADD = "This model cannot add reliably with this prompt, so there is no carry to trace."
# Depth 1 decides whether the study goes on, and is cheap.
_LEAST_AT_DEPTH_1 = 64


def sizes(study: StudySettings) -> dict[str, Any]:
    """Return the sizes, which count the problems of each kind at each depth."""
    every = range(1, MAX_DEPTH + 1)
    depths = study.depths((1, 2), (1, 2, 3, 4, 6, 8, 10, 15), every)
    is_deep = depths[-1] >= DEEP_CHAIN or not study.scope.depths
    return {
        "behaviour_depths": depths,
        "behaviour": study.problems,
        "fixed_width": (study.scope.problems or study.by_preset(32, 200, 200)) if is_deep else 0,
    }


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    for depth in sizes.behaviour_depths:
        count = max(sizes.behaviour, _LEAST_AT_DEPTH_1) if depth == 1 else sizes.behaviour
        yield behaviour_unit(
            "behaviour",
            study.unit_key(depth),
            both_kinds(depth, count, "test", study.seed, op=study.op, group=study.group),
        )
    if not sizes.fixed_width or study.op != "+":
        return
    for depth in (1, DEEP_CHAIN):
        problems = both_kinds(depth, sizes.fixed_width, "test", study.seed, FIXED_WIDTH, group=study.group)
        yield behaviour_unit("fixed_width", str(depth), problems)


def figures(record: Record) -> Iterator[Figure]:
    yield behaviour_figure(record.rows("behaviour"))
    if not (rows := record.rows("fixed_width")).empty:
        yield _fixed_width_figure(rows)


def _fixed_width_figure(rows: pd.DataFrame) -> Figure:
    digits = {"right": rows["first_digit"], "a carry mistake": rows["flipped"], "another mistake": ~is_aligned(rows)}
    long = pd.concat(rows.assign(digit=name, it=found) for name, found in digits.items())
    table = summarise(long.assign(depth="depth " + long["depth"].astype(str)), ["depth", "digit"], "it")
    caption = (
        f"Longer sums go wrong for other reasons than the carry, so these all have {FIXED_WIDTH} columns. A carry "
        f"mistake is the digit with its carry the other way. {sample_sizes(table, 'test problems')}, half of them CC."
    )
    chart = dots(table, "depth", "digit", "share of first digits", fixed={"another mistake": GREY})
    return Figure("fixed-width", "Depth alone, at one width", caption, table, chart)


def findings(record: Record) -> list[str]:
    advice = template_advice(record.rows("behaviour", depth=1)["p_digits"].mean(), "the prompt")
    warning = [each for each in (other_question(record.manifest.prompting.template), advice) if each]
    return [*warning, *_accuracy(record)] if can_carry(record) else [*_cannot_add(record), *warning]


def _cannot_add(record: Record) -> Iterator[str]:
    found = skill(record)
    assert found is not None
    yield (
        "This model cannot add reliably with this prompt. On the easiest problems, where the carry comes from the "
        f"next column, its first digit is right in {found.percent()} of {found.n}; ignoring the carry would give 50%."
    )
    yield (
        "No carry heads are reported, since the best of hundreds of heads would be noise. Try --shots 3, or another "
        "model."
    )


def _accuracy(record: Record) -> Iterator[str]:
    rows = record.rows("behaviour")
    accuracy = {int(depth): proportion(part) for depth, part in rows.groupby("depth")["first_digit"]}
    sentence = f"The first digit is right in {accuracy[1].percent()} of sums whose carry is decided in the next column"
    if len(accuracy) > 1:
        depth = next((depth for depth, found in accuracy.items() if found.low <= 0.5), None)
        if depth is None:
            sentence += f", and in {accuracy[max(accuracy)].percent()} at depth {max(accuracy)}, the deepest tried"
        else:
            sentence += f". At depth {depth} that is {accuracy[depth].percent()}, not clearly above the 50% of a guess"
            if depth > 1:
                columns = rows.loc[rows["depth"] == depth, "width"].max()
                sentence += f". Those sums have {columns} columns, so their width may be at fault as well"
    yield sentence + "."


def _fails_with_depth(record: Record) -> list[Check]:
    rows = able_rows(record, "fixed_width", f"problems of depth {DEEP_CHAIN}", DEEP_FLAGS)
    mistakes = {}
    for depth, part in rows.groupby("depth"):
        if is_aligned(part).mean() <= 0.5:
            raise DoesNotApply(f"At {FIXED_WIDTH} columns, most first digits are wrong by more than a carry.")
        mistakes[depth] = proportion(part[is_aligned(part)]["flipped"])
    what = f"Carry mistakes at depth {DEEP_CHAIN} minus those at depth 1, at {FIXED_WIDTH} columns, "
    what += "among digits that are right but for the carry"
    return [Check(what, difference(mistakes[DEEP_CHAIN], mistakes[1]), 0.1)]


EXPERIMENT = Experiment(
    name="behaviour",
    title="Behaviour",
    question="How well does it carry?",
    tables=("behaviour", "fixed_width"),
    is_core=True,
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "depth",
            "Carrying fails with depth",
            _fails_with_depth,
            "Section 3.1 and Table 1. Mistral-7B: 99.21% on CC1, 29.99% on CC4",
            "fixed-width",
            rule="At five columns, carry mistakes are over 10 points commoner at depth 4 than at depth 1, among first "
            "digits that are right but for the carry. It applies if most are.",
        ),
    ),
    summary=lambda record: {"can_add": can_carry(record)} | ({} if can_carry(record) else {"answer": CANNOT_ADD}),
)
