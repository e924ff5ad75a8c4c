"""Is the carry a decision or a quantity? What does it hold behind a column of 9, and how far does it look?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from carrylens.arithmetic.interchange import CARRY
from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.sampling import both_kinds, digit_grid
from carrylens.evidence.carry import FIXED_WIDTH
from carrylens.evidence.claims import Check, Claim
from carrylens.evidence.intervals import Estimate, difference, mean, proportion, summarise
from carrylens.evidence.record import Record
from carrylens.evidence.shapes import CARRIES_FROM, CLEAR_LEAD, Shape, lead_of_the_step
from carrylens.evidence.variables import SEARCHED, found_variables, rows_once_found
from carrylens.experiments.settings import StudySettings
from carrylens.experiments.units import ALGORITHM, REACH, once_found
from carrylens.report.drawing import Figure, about, curves, sample_sizes
from carrylens.report.first_digits import KIND_COLOURS
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

# A source's true carry must decide so much more of the swaps for the model to count as seeing that far.
_SEES = 0.2
_IS = {
    "decision": "a decision",
    "quantity": "a quantity, and not a decision",
    "unclear": "not clearly a decision or a quantity",
}
_SCALE = "0 is the mean of the sums without a carry at depth 1, and 1 that of those with one."


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    def levels(problems: Sequence[Problem], work: Work) -> pd.DataFrame:
        return work.model.sums.carry_levels(problems, found_variables(work.record)[CARRY])

    grid = digit_grid(study.group)
    chains = [
        problem
        for depth in range(1, FIXED_WIDTH)
        for problem in both_kinds(depth, sizes.behaviour, "test", study.seed, FIXED_WIDTH, group=study.group)
    ]
    yield once_found(Unit("carry_grid", partial(levels, grid), label="Reading the carry", cost=500), CARRY)
    label = "Reading the carry behind nines"
    if REACH in study.parts:
        yield once_found(Unit("lookahead", partial(levels, chains), label=label, cost=15 * len(chains)), CARRY)


def _sums(rows: pd.DataFrame) -> pd.Series:
    """Of the next column. Where a token holds several digits, the grid's are all alike, and one stands for them."""
    return rows["x"].str[-1].astype(int) + rows["y"].str[-1].astype(int)


def _seen(rows: pd.DataFrame, depth: int) -> Estimate:
    own = rows[rows["depth"] == depth]
    return difference(*(proportion(own[own["kind"] == kind]["carries"]) for kind in ("CC", "OC")))


def figures(record: Record) -> Iterator[Figure]:
    if (rows := record.rows("carry_grid")).empty:
        return
    rows = rows.assign(next_column=_sums(rows), variable="the carry").sort_values("next_column")
    table = summarise(rows, ["variable", "next_column"], "level", mean)
    caption = f"The carry's coordinate, over the 100 pairs of digits in the next column. {_SCALE} A decision is a step."
    chart = curves(table, "next_column", "variable", "level of the carry", shares=False, unit=".2~f", edge=9.5)
    yield Figure("carry-levels", "The carry against the next column's sum", caption, table, chart)
    if (rows := record.rows("lookahead")).empty:
        return
    table = summarise(rows, ["kind", "depth"], "carries")
    caption = (
        f"The carry of a sum of {FIXED_WIDTH} columns is put into another sum. From depth 2 on, its next column comes "
        f"to 9. The two lines part for as far as the model looks. {sample_sizes(table, 'test problems')} at each point."
    )
    chart = curves(table, "depth", "kind", "swaps after which a carry is written", fixed=KIND_COLOURS)
    yield Figure("lookahead", "How far ahead the carry looks", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    if (rows := record.rows("carry_grid")).empty:
        return
    shape = Shape.of(rows["level"].to_numpy(), _sums(rows).to_numpy(), CARRIES_FROM)
    yield (
        f"The carry is {_IS[shape.kind]}: a line in the next column's sum explains "
        f"{shape.line:.0%} of it, and a step at 10 explains {shape.step:.0%}."
    )
    if (rows := record.rows("lookahead")).empty:
        return
    nines = rows[rows["depth"] > 1]
    level = mean(nines["level"])
    depths = sorted(rows["depth"].unique())
    blind = next((depth for depth in depths if _seen(rows, depth).low <= 0), None)
    reach = (
        f"at every depth up to {depths[-1]}"
        if blind is None
        else f"up to depth {blind - 1}, and not clearly at {blind}"
    )
    yield about(
        "lookahead",
        f"When the next column comes to 9, the carry stands at {level.value:.2f} [{level.low:.2f}, {level.high:.2f}], "
        f"where {_SCALE[:-1]}. At depth 2, a true carry makes it act as one {_seen(rows, 2).points()} more often. "
        f"This subspace tells a carry from none {reach}.",
    )


def _decides(record: Record) -> list[Check]:
    rows = rows_once_found(record, "carry_grid", CARRY)
    lead = lead_of_the_step(rows["level"].to_numpy(), _sums(rows).to_numpy(), CARRIES_FROM)
    return [Check("Share of its variance that a step at 10 explains, minus a line's", lead, CLEAR_LEAD)]


def _looks_to(depth: int, record: Record) -> list[Check]:
    seen = _seen(rows_once_found(record, "lookahead", CARRY), depth)
    return [Check(f"Swaps that act as a carry: from CC{depth} sums minus from OC{depth} sums", seen, _SEES)]


EXPERIMENT = Experiment(
    name="lookahead",
    title="The carry",
    question="What does the carry hold?",
    tables=("carry_grid", "lookahead"),
    needs=SEARCHED,
    parts=ALGORITHM,
    sizes=lambda study: {"behaviour": study.problems},
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "carry-decides",
            "The carry is a decision, and not a quantity",
            _decides,
            rule="A step at 10 explains over 10 points more of its variance than a line does.",
        ),
        Claim(
            "carry-past-a-nine",
            "The carry's subspace looks past a column of 9",
            partial(_looks_to, 2),
            figure="lookahead",
            rule="At depth 2, a true carry makes it act as one over 20 points more often.",
        ),
        Claim(
            "carry-far",
            "The carry's subspace looks four columns ahead",
            partial(_looks_to, 4),
            figure="lookahead",
            rule="At depth 4, it does the same.",
        ),
    ),
)
