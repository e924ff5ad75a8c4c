"""Is a digit made from the two variables, and do the same subspaces serve wherever the model adds?

If the algorithm is right, a column's sum from one source and a carry from another give a digit that none of the three
sums has. Nothing is fitted here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from carrylens.arithmetic.interchange import VARIABLES, Digit, in_words
from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompting import OTHER_TEMPLATES
from carrylens.arithmetic.prompts import tokens_in
from carrylens.arithmetic.sampling import both_kinds
from carrylens.arithmetic.signs import Op
from carrylens.errors import Unsupported
from carrylens.evidence.claims import Check, Claim, DoesNotApply, some
from carrylens.evidence.intervals import Estimate, proportion, summarise
from carrylens.evidence.record import Record
from carrylens.evidence.variables import (
    HOLDS_IT,
    SEARCHED,
    accuracy,
    found_variables,
    has_both,
    leading_writers,
    rows_once_found,
)
from carrylens.experiments.settings import FEWEST_SWAPS, StudySettings
from carrylens.experiments.units import ALGORITHM, REACH, once_found
from carrylens.experiments.variable_settings import FITTED_WIDTH
from carrylens.report.algorithm import Step, algorithm_picture
from carrylens.report.drawing import GREY, Figure, about, dots, sample_sizes
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

_WIDTHS = range(3, 9)
_LATER_WIDTH = 4
_FITTED = "as fitted"
_KINDS = {
    "digits": "later digits",
    "widths": "other widths",
    "prompts": "other prompts",
    "subtraction": "subtraction",
}
_SWAPPED = {"nothing": "no swap: its own digit", "both": "both"} | {name: in_words(name) for name in VARIABLES}


def sizes(study: StudySettings) -> dict[str, Any]:
    return {"swaps": study.swaps, "behaviour": max(study.problems, FEWEST_SWAPS // 2)}


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    def sums(width: int, count: int = sizes.behaviour, op: Op = "+") -> list[Problem]:
        return both_kinds(1, count, "test", study.seed, width, op, study.group)

    def unit(kind: str, setting: str, digits: Sequence[Digit], template: str | None = None) -> Unit:
        def run(work: Work) -> pd.DataFrame:
            if digits[0].problem.op == "-" and "{op}" not in work.model.prompting.template:
                raise Unsupported("The template has no {op}, so the variables are not tried on subtraction.")
            model = work.model if template is None else work.model.with_prompting(template=template)
            return model.sums.swaps(digits, found_variables(work.record), study.seed).assign(of=kind, setting=setting)

        cost = len(digits) * (tokens_in(digits[0].problem) + 2)
        key = setting.replace(" ", "-")
        return once_found(Unit("transfers", run, key=key, label=f"Swapping the variables: {setting}", cost=cost))

    yield unit(_FITTED, _FITTED, list(map(Digit, sums(FITTED_WIDTH, sizes.swaps // 2))))
    if REACH not in study.parts:
        return
    for width in _WIDTHS:
        yield unit("widths", f"width {width}", list(map(Digit, sums(width))))
    if study.group == 1:
        # One digit of each sum, so that N counts sums. CC and OC alternate, and each column gets both.
        later = [Digit(each, 1 + at // 2 % 2) for at, each in enumerate(sums(_LATER_WIDTH, 2 * sizes.behaviour))]
        yield unit("digits", "later digits", [each for each in later if not each.problem.passes[each.column + 1]])
    for name, template in OTHER_TEMPLATES.items():
        yield unit("prompts", name, list(map(Digit, sums(FITTED_WIDTH))), template)
    yield unit("subtraction", "subtraction", list(map(Digit, sums(FITTED_WIDTH, 2 * sizes.behaviour, "-"))))


def _rows(record: Record, **wanted: object) -> pd.DataFrame:
    """Of sums and differences alike."""
    return pd.concat(record.of(op=op).rows("transfers", **wanted) for op in "+-")


def _both(record: Record) -> Estimate:
    return proportion(_rows(record, of=_FITTED, swapped="both")["right"])


def _where_it_adds(rows: pd.DataFrame) -> pd.DataFrame:
    """A swap cannot be judged in a setting where most of the model's own digits are wrong."""
    if rows.empty:
        return rows
    own = rows[rows["swapped"] == "nothing"].groupby("setting")["right"].mean()
    return rows[rows["setting"].isin(own.index[own > 0.5])]


def figures(record: Record) -> Iterator[Figure]:
    if (rows := _rows(record)).empty:
        return
    if has_both(record):
        yield _picture(record)
    table = summarise(rows.assign(swapped=rows["swapped"].map(_SWAPPED)), ["setting", "swapped"], "right")
    caption = (
        f"The subspaces were fitted on the first digits of sums of {FITTED_WIDTH} columns, and are not fitted again. "
        f"In subtraction, the carry's subspace swaps the borrow. {sample_sizes(table, 'test digits')}."
    )
    chart = dots(table, "setting", "swapped", "digits that come out as predicted", fixed={_SWAPPED["nothing"]: GREY})
    yield Figure("transfers", "The same subspaces elsewhere", caption, table, chart)


def _picture(record: Record) -> Figure:
    rows = _rows(record, of=_FITTED, swapped="nothing")
    example = rows.sort_values(["right", "kind"], ascending=[False, True], kind="stable").iloc[0]
    problem = Problem(int(example["x"]), int(example["y"]), group=len(example["x"]) // FITTED_WIDTH)
    steps = []
    for name, found in found_variables(record).items():
        heads, share = leading_writers(record, name, "head") or ([], None)
        steps.append(Step(name, heads, share, found, accuracy(record.of(variable=name))))
    both = _both(record)
    table, chart = algorithm_picture(problem, steps, both)
    caption = (
        "One test sum. A variable is a few directions in the last token's state, which were fitted with the model "
        "frozen. To swap it is to give it the value that it has in another sum, and the swap works if the model then "
        "writes the digit that the arithmetic predicts. Brackets are 95% intervals, of "
        f"{sample_sizes(table, 'test sums')}."
    )
    return Figure("algorithm", "How the first digit is made", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    if has_both(record) and not _rows(record).empty:
        yield about(
            "transfers",
            "With the column's sum from one other sum and the carry from another, the model writes the predicted digit "
            f"in {_both(record).percent()} of {_both(record).n} sums. That digit is the answer to none of the three.",
        )
    for kind, words in _KINDS.items():
        if not (rows := _where_it_adds(_rows(record, of=kind))).empty:
            scores = rows[rows["swapped"].isin(VARIABLES)].groupby("swapped")["right"]
            listed = " and ".join(f"{in_words(str(name))} in {proportion(own).percent()}" for name, own in scores)
            settings = f" ({', '.join(rows['setting'].unique())})" if kind in ("widths", "prompts") else ""
            yield about("transfers", f"For {words}{settings}, the same subspaces swap {listed}.")


def summary(record: Record) -> dict[str, Any]:
    if record.rows("variable_tests").empty:
        return {}
    if missing := [in_words(name) for name in VARIABLES if name not in found_variables(record)]:
        return {"proviso": f"No subspace was found for {' or for '.join(missing)}, so the algorithm is not shown."}
    if _rows(record).empty:
        return {}
    both = _both(record)
    if both.low <= HOLDS_IT:
        return {"proviso": f"Its two variables were found, but swapped together they work in only {both.percent()}."}
    return {
        "answer": "This model makes a first digit from two separate variables, its column's sum and a carry. Given "
        f"them from two other sums, it writes the predicted digit in {both.percent()} of {both.n} test sums."
    }


def _compose(record: Record) -> list[Check]:
    rows_once_found(record, "transfers", *VARIABLES)
    return [
        Check("Swaps of both, from two sources, that give the predicted digit", _both(record), HOLDS_IT, is_share=True)
    ]


def _serve(kind: str, record: Record) -> Iterator[Check]:
    rows_once_found(record, "transfers", *VARIABLES)
    if (rows := _where_it_adds(some(_rows(record, of=kind), f"test of {_KINDS[kind]}"))).empty:
        raise DoesNotApply(f"In {_KINDS[kind]}, most of the model's own digits are wrong.")
    for name in VARIABLES:
        share = proportion(rows[rows["swapped"] == name]["right"])
        yield Check(f"Swaps of {in_words(name)} that give the predicted digit", share, HOLDS_IT, is_share=True)


EXPERIMENT = Experiment(
    name="algorithm",
    title="Algorithm",
    question="Do the two variables make the digit, wherever it adds?",
    tables=("transfers",),
    needs=SEARCHED,
    parts=ALGORITHM | {REACH: "where the variables appear, how far the carry looks, and which other sums they serve"},
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "both-variables",
            "A digit is its column's sum plus the carry, each held apart",
            _compose,
            rule="Over 60% of the swaps of both give the predicted digit.",
        ),
        *(
            Claim(
                f"serve-{kind}",
                f"The same subspaces serve {words}",
                partial(_serve, kind),
                figure="transfers",
                rule="Over 60% of each variable's swaps work there, with no new fit.",
            )
            for kind, words in _KINDS.items()
        ),
    ),
    summary=summary,
)
