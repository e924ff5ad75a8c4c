"""Where do the carry heads look while the answer is written? (The paper's Figure 5.)"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import altair as alt
import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.rows import describe
from carrylens.arithmetic.sampling import (
    uniform_problems,
)
from carrylens.evidence.claims import Check, Claim
from carrylens.evidence.intervals import mean_share, summarise
from carrylens.evidence.record import Record
from carrylens.experiments.behaviour import (
    able_rows,
    needs_carrying,
)
from carrylens.experiments.heads import (
    MAPS,
    SHORTLIST,
    best_of_each_depth,
    found_heads,
    lead_head,
    required_lead,
    top_heads,
)
from carrylens.experiments.settings import StudySettings
from carrylens.heads import Head
from carrylens.repair.settings import TOP
from carrylens.report.drawing import (
    Figure,
    curves,
    data,
    sample_sizes,
)
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

if TYPE_CHECKING:
    from carrylens.sums.engine import SumEngine


WIDTH = 6
# The example of the paper's Figure 5, and a difference of the same size.
_EXAMPLES = {"+": Problem(34316, 24352), "-": Problem(58668, 24352, "-")}
_READING_A_STAIRCASE = (
    "A staircase is two diagonals in the bottom rows, one through each operand. The paper's Figure 5."
)


def sizes(study: StudySettings) -> dict[str, Any]:
    return {"staircase": study.by_preset(24, 64, 200)}


@needs_carrying
def units(sizes: Sizes, study: Any) -> Iterator[Unit]:
    return units_at(WIDTH, sizes, study)


def units_at(width: int, sizes: Sizes, study: Any) -> Iterator[Unit]:
    problems, key = (
        uniform_problems(width, sizes.staircase, "test", study.seed, study.op, study.group),
        study.unit_key(),
    )

    def score(work: Work) -> pd.DataFrame:
        heads = {*best_of_each_depth(work.record), *found_heads(work.record, 1)[:SHORTLIST]}
        return staircase(work.engine, problems, sorted(heads))

    yield Unit("staircase", score, key=key, label="Scoring staircases", cost=len(problems) * 4 * width, reads=MAPS)
    example = _EXAMPLES[study.op] if study.group == 1 else problems[0]
    yield Unit("pattern", partial(_record, example), key=key, label="Recording attention", cost=50, reads=MAPS)


def _record(problem: Problem, work: Work) -> pd.DataFrame:
    from carrylens.sums.attention import pattern

    return pattern(work.engine, problem, best_of_each_depth(work.record))


def staircase(engine: SumEngine, problems: Sequence[Problem], heads: Sequence[Head]) -> pd.DataFrame:
    """A row for each problem, head and offset, averaged over the answer's digits.

    `weight` is the attention to the column `offset` places to the right of the one being written, and `share` is its
    part of all the head's attention to the operands.
    """
    from carrylens.sums.attention import attention_by_column

    rows, problems = [], sorted(problems, key=lambda problem: len(problem.answer))
    for problem, by_digit in zip(problems, attention_by_column(engine, problems, heads), strict=True):
        # The overflow digit is left out, and a difference may have no digit in its first columns.
        weights = by_digit[:, -problem.width :]
        skipped = problem.width - weights.shape[1]
        shares = weights / weights.sum(-1, keepdim=True).clamp_min(1e-30)
        for offset in range(weights.shape[1]):
            share, weight = (part.diagonal(skipped + offset, 1, 2).mean(-1).tolist() for part in (shares, weights))
            about = describe(problem) | {"width": problem.width, "offset": offset}
            rows += [about | {"head": str(h), "share": share[i], "weight": weight[i]} for i, h in enumerate(heads)]
    return pd.DataFrame(rows)


def figures(record: Record) -> Iterator[Figure]:
    recorded = best_of_each_depth(record)
    shown = {depth: [head for head in real[:TOP] if head in recorded] for depth, real in top_heads(record).items()}
    if groups := {depth: heads for depth, heads in shown.items() if heads}:
        yield pattern_figure(record.rows("pattern"), {f"depth {depth}": heads for depth, heads in groups.items()})
        names = list(dict.fromkeys(str(head) for heads in groups.values() for head in heads))
        rows = record.rows("staircase")
        yield staircase_figure(pd.concat([rows[rows["head"] == name] for name in names]))


def pattern_figure(rows: pd.DataFrame, groups: dict[str, list[Head]], reading: str = _READING_A_STAIRCASE) -> Figure:
    """A panel for each head of each group. Rows that name a `group` belong to that one alone."""
    owner = rows["group"].fillna("") if "group" in rows else pd.Series("", rows.index)
    keys = ["query", "key", "query_token", "key_token", "writes"]
    table = pd.concat(
        rows[(rows["head"] == str(head)) & (owner == (name if (owner == name).any() else ""))][
            [*keys, "weight"]
        ].assign(panel=f"{head} ({name})")
        for name, heads in groups.items()
        for head in heads
    )
    # Tokens repeat, so each label carries its position, which the axis then hides.
    shown = data(table).assign(
        row=[
            f"{r.query:04}{r.query_token.strip() or '␣'}{' → ' + r.writes if r.writes else ''}"
            for r in table.itertuples()
        ],
        column=[f"{r.key:04}{r.key_token.strip() or '␣'}" for r in table.itertuples()],
    )
    axis = alt.Axis(labelExpr="substring(datum.value, 4)", labelAngle=0, ticks=False, domain=False, labelPadding=4)
    side = min(330, 16 * table["key"].nunique())
    chart = (
        alt.Chart(shown)
        .mark_rect()
        .encode(
            x=alt.X("column:O", axis=axis, title="token looked at"),
            y=alt.Y("row:O", axis=axis, title="looking token → digit written"),
            color=alt.Color(
                "weight:Q",
                scale=alt.Scale(type="sqrt", range=["#f4f7fa", "#08306b"], zero=True, interpolate="lab"),
                legend=alt.Legend(title="attention", format=".0%"),
            ),
            tooltip=[
                alt.Tooltip("query_token", title="looking token"),
                alt.Tooltip("key_token", title="token looked at"),
                alt.Tooltip("weight", format=".1%", title="attention"),
            ],
        )
        .properties(width=side, height=side)
        .facet(alt.Facet("panel:N", sort=list(table["panel"].unique()), title=None), columns=2)
        .resolve_axis(x="independent")
    )
    first = rows.iloc[0]
    caption = (
        f"Each head's attention on the one problem {first['x']} {first['op']} {first['y']} with its right "
        f"answer fed in. {reading}"
    )
    return Figure("pattern", "Where the heads look", caption, table, chart)


def staircase_figure(rows: pd.DataFrame) -> Figure:
    table = summarise(
        rows.rename(columns={"offset": "columns_to_the_right"}), ["head", "columns_to_the_right"], "share", mean_share
    )
    chart = curves(table, "columns_to_the_right", "head", "share of attention to digits", rule=1 / rows["width"].mean())
    caption = (
        "How a head's attention to the operands is spread, counted from the column being written. A peak at 1 is the "
        f"paper's staircase; the dashed line is an even spread. {sample_sizes(table, 'test problems')}."
    )
    return Figure("staircase", "The staircase, scored over many problems", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    if head := lead_head(record):
        rows = record.rows("staircase", head=str(head), offset=1)
        yield (
            f"While the answer is written, {mean_share(rows['share']).percent()} of {head}'s attention to digits is "
            f"on the next column; an even spread would put {1 / rows['width'].mean():.0%} there."
        )


def shows_a_staircase(record: Record) -> list[Check]:
    head = required_lead(record)
    rows = able_rows(record, "staircase", "staircase scores", head=str(head), offset=1)
    what = f"Share of {head}'s attention to digits that is on the next column (the bar is twice chance)"
    return [Check(what, mean_share(rows["share"], record.looks), 2 / float(rows["width"].mean()), is_share=True)]


EXPERIMENT = Experiment(
    name="attention",
    title="Attention",
    question="Where do those heads look?",
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "staircase",
            "The carry heads show a staircase",
            shows_a_staircase,
            "One example, without a score",
            "staircase",
            rests_on=("staircase/*",),
        ),
    ),
)
