"""The figures of the circuit that tuning builds: its heads, their attention, cutting them, and when they form."""

from collections.abc import Iterator
from dataclasses import replace

import altair as alt
import pandas as pd

from carrylens.repair.settings import TOP
from carrylens.report.carry_figures import (
    BOTH,
    by_kind,
    head_figures,
    pattern_figure,
    percentages_by_kind,
    staircase_figure,
    with_head_names,
)
from carrylens.report.drawing import Figure, colours, curves, sample_sizes
from carrylens.study.evidence import can_carry, found_heads, lead_head, traced_depths
from carrylens.study.folder import Record
from carrylens.study.intervals import mean, summarise
from carrylens.study.tuning import evidence
from carrylens.study.tuning.evidence import DEEP, DISRUPTS, FOLLOWS, after, before, candidates
from carrylens.study.tuning.findings import names

_METHODS = {
    "baseline": "untouched",
    "detection": "Detection cut",
    "target": "Target cut",
    "combined": "both cut",
    "random": "random heads cut",
}


def map_figures(record: Record) -> Iterator[Figure]:
    yield from head_figures(after(record), "+")
    for figure in list(head_figures(before(record), "+"))[:1]:
        yield replace(figure, name="untuned-maps", title="The same maps before tuning")


def circuit_figures(record: Record) -> Iterator[Figure]:
    stage = after(record)
    if not (can_carry(stage) and candidates(stage, "target")):
        return
    yield _search(record)
    yield _patterns(stage)
    yield from _ablation(stage)


def staircase_figures(record: Record) -> Iterator[Figure]:
    stage = after(record)
    if lead_head(stage) is None:
        return
    groups = {f"depth {depth}": found_heads(stage, depth)[:TOP] for depth in traced_depths(stage)[:2]}
    yield pattern_figure(stage.rows("pattern"), groups, "The paper's Figure 20.")
    parts = [
        each.rows("staircase", head=str(head)).assign(head=f"{name}: {head}")
        for name, each in (("tuned", stage), ("untuned", before(record)))
        for head in found_heads(each, 1)[:TOP]
    ]
    figure = staircase_figure(pd.concat(parts))
    doubt = " The untuned model has no reliable head, so its best two may be noise." * (not lead_head(before(record)))
    yield replace(figure, title="The depth-1 staircase, before and after", caption=figure.caption + doubt)


def history_figures(record: Record) -> Iterator[Figure]:
    if not can_carry(after(record)):
        return
    rows = with_head_names(record.rows("history"))
    role = rows["role"].replace({"target": "deep chains"})
    table = summarise(rows.assign(curve=rows["head"] + ", " + role), ["curve", "step"], "effect", mean)
    chart = curves(table, "step", "curve", "effect", shares=False, rule=0, width=340)
    chart = chart.encode(color=colours(table, "curve").legend(columns=2, title=None))
    caption = (
        "The tuned model's best head at depth 1 and its Target candidates, patched in each checkpoint. "
        f"{sample_sizes(table, 'fresh pairs')}."
    )
    if not (rows := record.rows("following_history")).empty:
        rows = rows.assign(curve=rows["head"] + " follows", score=evidence.following_scores(rows))
        scores = summarise(rows, ["curve", "step"], "score", mean)
        right = curves(scores, "step", "curve", "following score", shares=False, rule=FOLLOWS, width=340)
        right = right.encode(color=colours(scores, "curve").legend(columns=2, title=None))
        chart = alt.hconcat(chart, right, spacing=30).resolve_scale(color="independent")
        table = pd.concat([table, scores])
        caption += f" On the right, how well they follow the deciding column; {sample_sizes(scores, 'problems')}."
    yield Figure("history", "When the heads form", caption, table, chart)


def _search(record: Record) -> Figure:
    rows: list[tuple[str, str, str, str, str, str, bool]] = []
    for model, stage in (("tuned", after(record)), ("untuned", before(record))):
        for head in candidates(stage, "target"):
            follows, effect = evidence.following(stage, head).points(), evidence.deep_effect(stage, head).points()
            rows.append((model, "Target", str(head), follows, effect, "", head in evidence.target_heads(stage)))
        if (share := evidence.disruption(stage)) is not None:
            heads, found = names(candidates(stage, "detection")), bool(evidence.detection_heads(stage))
            rows.append((model, "Detection", heads, "", "", share.percent(), found))
    columns = ["model", "role", "best candidates", "follows", "effect", "a cut takes", "confirmed"]
    table = pd.DataFrame(rows, columns=columns)
    sample = evidence.following(after(record), candidates(after(record), "target")[0]).n
    caption = (
        f"The same search in both models, at depth {DEEP} and beyond. A head follows by how much more of its attention "
        f"to digits a column gets when that column decides (N = {sample} problems); a Target head needs "
        f"{FOLLOWS * 100:g} points, and an effect. Detection heads are confirmed if cutting them takes {DISRUPTS:.0%} "
        "of the Target heads' attention off the deciding column, beyond a random cut."
    )
    table["confirmed"] = table["confirmed"].map({True: "yes", False: "no"})
    return Figure("circuit", "Target and Detection heads", caption, table)


def _patterns(stage: Record) -> Figure:
    rows, targets = stage.rows("circuit_pattern"), candidates(stage, "target")
    rows = rows.assign(group=rows["cut"].map({True: "Target, with Detection cut", False: None}))
    groups = {"Detection": candidates(stage, "detection"), "Target": targets, "Target, with Detection cut": targets}
    if not groups["Detection"]:
        groups = {"Target": targets}
    reading = "Detection heads draw a diagonal from y's digits to x's; Target heads light the deciding column."
    figure = pattern_figure(rows, groups, f"{reading} The paper's Figure 9.{_doubt(stage)}")
    return replace(figure, name="circuit-pattern", title="Where they look")


def _ablation(stage: Record) -> Iterator[Figure]:
    rows = stage.rows("circuit_ablation")
    if not candidates(stage, "detection"):
        rows = rows[~rows["method"].isin(["detection", "combined"])]
    rows = rows.replace({"method": _METHODS})
    table, chart = by_kind(rows.assign(depth="depth " + rows["depth"].astype(str)), "method", panel="depth")
    caption = (
        "A Detection head loses the edge within each column; a Target head's last row loses the deciding column. "
        f"Random heads of the same layers get both cuts, in {rows['draw'].max() + 1} draws that the problems take by "
        f"turns. {sample_sizes(table[table['kind'] != BOTH], 'problems')} of each kind.{_doubt(stage)}"
    )
    yield Figure("circuit-ablation", "Cutting the circuit", caption, table, chart)
    table = pd.DataFrame(
        {"depth": depth, "method": method}
        | percentages_by_kind(part, "first_digit", "whole_answer")
        | {"Target's weight on the deciding column": f"{part['target_attention'].mean():.2f}"}
        for (depth, method), part in rows.groupby(["depth", "method"], sort=False)
    )
    yield Figure("circuit-table", "The same in figures", "The paper's Table 3.", table)


def _doubt(stage: Record) -> str:
    if evidence.detection_heads(stage):
        return ""
    role = "Detection" if evidence.target_heads(stage) else "Target and Detection"
    return f" The {role} heads here are the best candidates, and were not confirmed."
