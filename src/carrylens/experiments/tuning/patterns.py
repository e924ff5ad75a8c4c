"""Where do the Detection and Target heads look on one deep sum? (The paper's Figure 9.)"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import altair as alt
import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.evidence.record import Record
from carrylens.experiments.attention import pattern_figure
from carrylens.experiments.tuning.circuit import Role, candidates, detection_heads, doubt, target_heads, was_searched
from carrylens.experiments.tuning.stages import TuningSettings, after
from carrylens.report.drawing import BLUE, GREY, RED, Figure, data
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

_FAINTEST_LINE = 0.05


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    if tuning.deep:
        example = tuning.chains(tuning.deep[-1], 1, "test")[0]
        yield Unit("circuit_pattern", partial(_record_attention, example), label="Recording attention", cost=100)


def _record_attention(problem: Problem, work: Work) -> pd.DataFrame:
    from carrylens.sums.attention import pattern
    from carrylens.sums.cuts import cut_edges

    engine, detection, target = work.engine, candidates(work.record, "detection"), candidates(work.record, "target")
    cut = cut_edges(engine.prompter.prompt(problem).layout, [detection], engine.heads)
    whole = pattern(engine, problem, detection + target).assign(cut=False)
    return pd.concat([whole, pattern(engine, problem, target, cut).assign(cut=True)], ignore_index=True)


def figures(record: Record) -> Iterator[Figure]:
    if was_searched(stage := after(record)):
        yield _on_the_digits(stage)
        yield _patterns(stage)


def _on_the_digits(stage: Record) -> Figure:
    rows = stage.rows("circuit_pattern", cut=False)
    problem, last = Problem(int(rows["x"].iloc[0]), int(rows["y"].iloc[0])), rows["query"][rows["writes"] != ""].min()
    rows = rows[rows["query"] <= last]
    tokens = rows.drop_duplicates("key")[["key", "key_token"]]
    digits = tokens[tokens["key_token"].str.contains("[0-9]")]["key"].tolist()
    problem = problem.in_groups(2 * problem.digits // len(digits))
    deciding = digits[problem.deciding(0) :: problem.width]
    tokens = tokens.assign(decides=tokens["key"].isin(deciding))
    looking: dict[Role, list[int]] = {"detection": digits[problem.width :], "target": [last]}
    confirmed = {"detection": detection_heads(stage), "target": target_heads(stage)}
    table = pd.concat(
        rows[(rows["head"] == str(head)) & rows["query"].isin(queries)].assign(
            panel=f"{role.title()} head {head}"
            if head in confirmed[role]
            else f"{head}, not confirmed as {role.title()}"
        )
        for role, queries in looking.items()
        for head in candidates(stage, role)
    )[["panel", "query", "key", "query_token", "key_token", "weight"]]
    panels = [_lines(part, tokens).properties(title=name) for name, part in table.groupby("panel", sort=False)]
    caption = (
        f"The sum {problem.x} + {problem.y}, whose first digit is decided by the column in orange. A line runs from a "
        "token in the lower row to one that it looks at in the upper row, and is stronger for more attention. A "
        f"Detection head is drawn from the second number's digits, and a Target head from the last token.{doubt(stage)}"
    )
    title = "The circuit on one sum" if confirmed["target"] else "The best candidates on one sum"
    return Figure("circuit-digits", title, caption, table, alt.concat(*panels, columns=2, spacing=36))


def _lines(weights: pd.DataFrame, tokens: pd.DataFrame) -> alt.LayerChart:
    scale = alt.Scale(domain=[-0.5, len(tokens) - 0.5], nice=False)
    lines = (
        alt.Chart(data(weights[weights["weight"] > _FAINTEST_LINE]))
        .mark_rule(color=BLUE, strokeWidth=3)
        .encode(
            x=alt.X("query:Q", scale=scale, axis=None),
            x2="key:Q",
            y=alt.value(88),
            y2=alt.value(22),
            opacity=alt.Opacity("weight:Q", scale=alt.Scale(domain=[0, 1], range=[0, 1]), legend=None),
            tooltip=[alt.Tooltip("weight:Q", format=".0%", title="attention")],
        )
    )
    text = alt.Chart(tokens).mark_text(fontSize=16, fontWeight="bold")
    colour = alt.condition("datum.decides", alt.value(RED), alt.value(GREY))
    text = text.encode(x=alt.X("key:Q", scale=scale, axis=None), text="key_token:N", color=colour)
    layers = [lines, text.encode(y=alt.value(10)), text.encode(y=alt.value(100))]
    return alt.LayerChart(layer=layers, width=min(330, 18 * len(tokens)), height=110)


def _patterns(stage: Record) -> Figure:
    rows, targets = stage.rows("circuit_pattern"), candidates(stage, "target")
    rows = rows.assign(group=rows["cut"].map({True: "Target, with Detection cut", False: None}))
    groups = {"Detection": candidates(stage, "detection"), "Target": targets, "Target, with Detection cut": targets}
    if not groups["Detection"]:
        groups = {"Target": targets}
    reading = "Detection heads draw a diagonal from y's digits to x's; Target heads light the deciding column."
    figure = pattern_figure(rows, groups, f"{reading} The paper's Figure 9.{doubt(stage)}")
    return replace(figure, name="circuit-pattern", title="Where they look")


EXPERIMENT = Experiment(
    name="patterns",
    title="Attention",
    question="Where do they look?",
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
)
