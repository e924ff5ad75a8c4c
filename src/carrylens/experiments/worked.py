"""What does each leading head look at, on one sum with a carry and on its twin without?"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import altair as alt
import pandas as pd

from carrylens.arithmetic.problem import Pair, Problem
from carrylens.arithmetic.sampling import carry_pairs
from carrylens.evidence.intervals import mean_change
from carrylens.evidence.record import Record
from carrylens.experiments import heads
from carrylens.experiments.behaviour import can_carry, needs_carrying
from carrylens.experiments.heads import MAPS, found_heads, held_out, is_reliable, lead_head
from carrylens.experiments.settings import StudySettings
from carrylens.heads import Head
from carrylens.report.drawing import Figure
from carrylens.report.sums import sum_picture, sum_rows
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

if TYPE_CHECKING:
    from carrylens.sums.engine import SumEngine

_LEADERS = 12
_READING = "A digit with more blue gets more of the head's attention while the model writes the red digit."


@needs_carrying
def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    for depth in sizes.depths:
        (pair,) = carry_pairs(depth, 1, "test", study.seed, group=study.group)
        yield Unit("worked", partial(_measure, pair), key=str(depth), label="Recording attention", cost=30, reads=MAPS)


def _measure(pair: Pair, work: Work) -> pd.DataFrame:
    leaders, kinds = found_heads(work.record, pair.column)[:_LEADERS], {"a carry": pair.source, "no carry": pair.base}
    parts = (
        on_the_digits(work.engine, problem, leaders).assign(panel=f"with {kind}") for kind, problem in kinds.items()
    )
    return pd.concat(parts).assign(depth=pair.column)


def on_the_digits(engine: SumEngine, problem: Problem, watched: Sequence[Head]) -> pd.DataFrame:
    """Each head's attention from the prompt's last token, as the rows of a picture with a panel for each."""
    from carrylens.sums.attention import patterns_of

    prompt = engine.prompter.prompt(problem)
    weights = engine.run([prompt], keep=patterns_of(watched)).last_rows(watched)[0]
    places = {"x": list(prompt.layout.x), "y": list(prompt.layout.y)}
    return pd.concat(
        sum_rows(prompt.problem, {side: own[at].tolist() for side, at in places.items()}, str(head)).assign(
            head=str(head)
        )
        for head, own in zip(watched, weights, strict=True)
    ).reset_index(drop=True)


def figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("worked")
    if (head := lead_head(record)) is not None:
        own = _from_the_pattern(record, head) if rows.empty else record.rows("worked", depth=1, head=str(head))
        if not own.empty:
            caption = f"{_READING} These are single test sums; the sections below measure many."
            yield Figure("worked-sum", f"Where {head} looks", caption, own, sum_picture(own.reset_index(drop=True)))
    if can_carry(record) and not rows.empty:
        yield _explorer(record, rows)


def _from_the_pattern(record: Record, head: Head) -> pd.DataFrame:
    """A folder of format 1 has attention on one example alone."""
    if (rows := record.rows("pattern", head=str(head))).empty:
        return rows
    problem, last = Problem(int(rows["x"].iloc[0]), int(rows["y"].iloc[0])), rows["query"][rows["writes"] != ""].min()
    weights = rows[(rows["query"] == last) & rows["key_token"].str.fullmatch("[0-9]")]["weight"].tolist()
    if len(weights) != 2 * problem.width:
        return pd.DataFrame()
    return sum_rows(problem, {"x": weights[: problem.width], "y": weights[problem.width :]}, "an example")


def _explorer(record: Record, rows: pd.DataFrame) -> Figure:
    def effect(depth: int, name: str) -> str:
        head = Head.parse(name)
        tested = held_out(record, depth, head)
        own = record.rows("effects", depth=depth, layer=head.layer, head=head.head) if tested.empty else tested
        note = "finding" if tested.empty else "test" if is_reliable(record, depth, head) else "test, not reliable"
        return f"{mean_change(own['effect']).points()}, N = {len(own)} ({note})"

    effects = {key: effect(*key) for key, _ in rows.groupby(["depth", "head"], sort=False)}
    rows = rows.assign(choice=rows["head"] + " at depth " + rows["depth"].astype(str)).reset_index(drop=True)
    choices = list(rows["choice"].unique())
    chosen = alt.param("chosen", value=choices[0], bind=alt.binding_select(options=choices, name="Head "))
    said = json.dumps({choice: f"Effect: {text}" for choice, text in zip(choices, effects.values(), strict=True)})
    title = alt.TitleParams(alt.ExprRef(f"{said}[chosen]"), anchor="start", fontSize=12, fontWeight="normal")
    chart = sum_picture(rows).transform_filter("datum.choice == chosen").properties(title=title, params=[chosen.param])
    caption = f"Click a boxed cell of the map, or choose a head here. {_READING} One test pair for each depth."
    return Figure("maps-detail", "One head at a time", caption, rows, chart)


EXPERIMENT = Experiment(
    name="worked",
    title="Examples",
    sizes=lambda study: {"depths": heads.sizes(study)["depths"]},
    units=units,
    figures=figures,
)
