"""Why is a digit wrong? Each variable is set to its true value, and each of the operands' digits is changed in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from carrylens.arithmetic.interchange import CARRY, VARIABLES, Digit, covering
from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.sampling import without_overflow
from carrylens.evidence.claims import Check, Claim, DoesNotApply, some
from carrylens.evidence.digits import digits_to_trace, taken_from
from carrylens.evidence.intervals import proportion
from carrylens.evidence.record import Record
from carrylens.evidence.variables import SEARCHED, for_later_digits, found_variables
from carrylens.experiments.settings import StudySettings
from carrylens.experiments.units import once_found
from carrylens.experiments.variable_settings import STEPS
from carrylens.report.digits import dependence_figure, mends_figure, mostly_mended_by, mostly_taken_from
from carrylens.report.drawing import Figure
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

_FITTED_ON = 128
_SOURCES = 4
_RANK = 16
_DONORS_DRAWN = 2000
_DONOR_WIDTH = 4
_LONG = 10
_BLIND = 1 / 3


def sizes(study: StudySettings) -> dict[str, Any]:
    lengths = sorted(study.scope.lengths or (3, 5, 8, 12))
    return {"diagnosed_lengths": lengths if study.group == 1 else [], "diagnosed": study.long_sums}


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    def refit(work: Work) -> pd.DataFrame:
        """A model may hold a later digit's variables elsewhere than the first's, and a column's sum has more values."""
        digits = [
            Digit(problem, column)
            for problem in without_overflow(_DONOR_WIDTH, _FITTED_ON, "find", study.seed)
            for column in range(1, _DONOR_WIDTH)
            if problem.deciding(column) in (column + 1, None)
        ]
        found = found_variables(work.record)
        sites = [own.component for own in found.values()]
        finding = None
        tables = []
        for name, own in found.items():
            pairs = work.model.sums.interchanges(name, digits, _SOURCES, study.seed)
            finding = work.model.interchanges(pairs, components=sites, like=finding)
            if name == CARRY:
                basis = finding.fit(own.component, own.rank, STEPS // 2, study.seed, start=own.basis)
            else:
                basis = finding.fit(own.component, min(_RANK, finding.width(own.component)), 2 * STEPS, study.seed)
            tables.append(pd.DataFrame(basis).rename(columns=str).assign(variable=name))
        return pd.concat(tables)

    def values(work: Work) -> pd.DataFrame:
        donors = covering(without_overflow(_DONOR_WIDTH, _DONORS_DRAWN, "tune", study.seed))
        return work.model.sums.true_values(donors, found_variables(work.record), for_later_digits(work.record))

    def mend(problems: Sequence[Problem], work: Work) -> pd.DataFrame:
        record = work.record
        return work.model.sums.mends(
            problems, found_variables(record), for_later_digits(record), record.rows("true_values")
        )

    def depend(width: int, work: Work) -> pd.DataFrame:
        return work.model.sums.dependence(digits_to_trace(work.record.rows("mends", width=width)))

    if sizes.diagnosed_lengths:
        yield once_found(Unit("later_subspace", refit, label="Fitting on later digits", cost=11000), *VARIABLES)
        unit = Unit("true_values", values, label="Reading the true values", reads=("later_subspace",))
        yield once_found(unit, *VARIABLES)
    for width in sizes.diagnosed_lengths:
        problems = without_overflow(width, sizes.diagnosed, "test", study.seed)
        how: dict[str, Any] = {"key": str(width), "label": f"Why digits of {width}-digit sums are wrong"}
        how |= {"longest": problems[0], "reads": ("later_subspace", "true_values", "mends")}
        cost = 10 * width * len(problems)
        yield once_found(Unit("mends", partial(mend, problems), cost=cost, **how), *VARIABLES)
        yield once_found(Unit("dependence", partial(depend, width), cost=cost * width / 4, **how), *VARIABLES)


def figures(record: Record) -> Iterator[Figure]:
    if not (rows := record.rows("mends")).empty and not rows["right"].all():
        yield mends_figure(rows, "mends", "What mends a sum's first wrong digit")
        yield dependence_figure(record.rows("dependence"), "dependence", "Which digits a written one depends on")


def findings(record: Record) -> Iterator[str]:
    if (rows := record.rows("mends")).empty:
        return
    for width, own in rows.groupby("width"):
        if own["right"].all():
            yield f"At {width} digits, none of {len(own)} digits was wrong."
        else:
            traced = taken_from(record.rows("dependence", width=width))
            yield f"At {width} digits, {mostly_mended_by(own)} {mostly_taken_from(traced)}"


def _misaligned(record: Record) -> list[Check]:
    rows = some(record.rows("dependence"), "traced digits")
    traced = taken_from(some(rows[rows["width"] >= _LONG], f"traced digits of sums of {_LONG} digits or more"))
    if (wrong := traced[~traced["right"]]).empty:
        raise DoesNotApply("No digit of a long sum was wrong.")
    every = taken_from(rows)
    if (every[every["right"]]["source"] == "another column").mean() > _BLIND:
        raise DoesNotApply("Even right digits seem to be taken from another column, so this test cannot see a slip.")
    share = proportion(wrong["source"] == "another column")
    return [Check("First wrong digits of long sums that depend on another column", share, 0.5, is_share=True)]


EXPERIMENT = Experiment(
    name="wrong-digits",
    title="Wrong digits",
    question="Why is a digit wrong?",
    tables=("later_subspace", "true_values", "mends", "dependence"),
    needs=SEARCHED,
    parts={"wrong-digits": "which variable mends a wrong digit, and which column that digit was taken from"},
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "misalignment",
            "Most mistakes in long sums are misalignments",
            _misaligned,
            "Appendix C and Figure 18: a chart, and no figure",
            "dependence",
            rule="From 10 digits on, over half of the first wrong digits depend on another column. It does not apply "
            "if a third of right digits seem to.",
        ),
    ),
)
