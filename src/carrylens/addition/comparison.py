"""Several runs on sums in the same charts, and what they show together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import altair as alt
import numpy as np
import pandas as pd

from carrylens.addition.carry_heads import TrainedHeads
from carrylens.addition.training.settings import stored_recipe
from carrylens.report.drawing import (
    PALETTE,
    POINTS,
    Figure,
    colours,
    curves,
    sample_sizes,
    tooltip,
    with_readings,
)
from carrylens.report.write_up import RunReport, WriteUp
from carrylens.study.claims import Finding
from carrylens.study.intervals import Estimate, summarise
from carrylens.study.record import Record

_ROLES = ("target_heads", "detection_heads")


def studies_together(records: Sequence[Record], labels: Sequence[str]) -> Iterator[Figure]:
    def joined(table: str, **wanted: object) -> pd.DataFrame:
        return pd.concat(
            record.rows(table, **wanted).assign(run=label) for record, label in zip(records, labels, strict=True)
        )

    shades = dict(zip(labels, cycle(PALETTE)))
    tested = [
        rows.assign(run=label, layers=run.manifest.model.layers, head=rows["part"].map(run.heads.marked))
        for run, label in zip(records, labels, strict=True)
        if len(rows := run.heads.tested())
    ]
    if tested:
        yield _leading_heads(pd.concat(tested), shades)
    table = summarise(joined("behaviour"), ["run", "depth"], "first_digit")
    caption = f"Over CC and OC together, so a guess gets 50%. {sample_sizes(table, 'test problems')} at each point."
    chart = curves(table, "depth", "run", "first digit right", rule=0.5, fixed=shades)
    yield Figure("together", "The first digit, by the depth of its carry", caption, table, chart)
    if not (rows := joined("answers", repair="none")).empty:
        table = summarise(rows.rename(columns={"length": "digits"}), ["run", "digits"], "correct")
        chart = curves(table, "digits", "run", "whole answers right", log_x=True, fixed=shades)
        caption = f"Without any repair. {sample_sizes(table, 'test sums')} at each point."
        yield Figure("together-lengths", "Whole answers, by length", caption, table, chart)


def _leading_heads(rows: pd.DataFrame, shades: dict[str, str]) -> Figure:
    is_share = rows["layers"].nunique() > 1
    rows = rows.assign(place=(rows["layer"] + 0.5) / rows["layers"] if is_share else rows["layer"])
    table = summarise(rows, ["run", "head", "place"], "effect", Estimate.change)
    axis = alt.Axis(format=".0%" if is_share else "d", tickMinStep=0.1 if is_share else 1)
    scale = alt.Scale(domain=[0, 1 if is_share else int(rows["layers"].max()) - 1], padding=16, nice=False)
    x = alt.X(
        "place:Q", title="layer, as a share of the model's depth" if is_share else "layer", axis=axis, scale=scale
    )
    # Heads of one place are moved apart, so that no bar hides another.
    crowd = table.groupby("place")["run"]
    shown = with_readings(table, POINTS).assign(aside=7 * (crowd.cumcount() - (crowd.transform("size") - 1) / 2))
    base = alt.Chart(shown).encode(x=x, color=colours(table, "run", shades))
    moved = alt.ExprRef("datum.aside")
    points = alt.Axis(labelExpr="format(datum.value * 100, '~g')")
    bars = base.mark_rule(strokeWidth=2, opacity=0.55, xOffset=moved)
    bars = bars.encode(y=alt.Y("low:Q", title="effect, in points", axis=points), y2="high:Q")
    dots = base.mark_circle(size=60, opacity=1, xOffset=moved).encode(
        y="value:Q",
        opacity=alt.when("indexof(datum.head, 'not') < 0").then(alt.value(1)).otherwise(alt.value(0.3)),
        tooltip=tooltip(["run", "head"], "effect"),
    )
    caption = "Each run's leading heads, patched at depth 1. A faint dot is a head that is not reliable. "
    caption += f"{sample_sizes(table, 'fresh test pairs')}."
    names = base.transform_filter("datum.low > 0.05").mark_text(align="left", dx=16, fontSize=11)
    chart = bars + dots + names.encode(y="value:Q", text="head:N")
    return Figure(
        "together-heads", "Where the carry heads sit", caption, table, chart.properties(width=680, height=250)
    )


def tunings_together(records: Sequence[Record], labels: Sequence[str]) -> Iterator[Figure]:
    """Draw several tunings in one chart. Seeds of one training depth share a colour."""
    parts = []
    shades = {}
    depths = sorted({stored_recipe(record.manifest).max_depth for record in records})
    for record, label in zip(records, labels, strict=True):
        if not (rows := record.heads.run.rows("behaviour")).empty:
            parts.append(rows.assign(run=label))
            shades[label] = PALETTE[depths.index(stored_recipe(record.manifest).max_depth) % len(PALETTE)]
    if len(parts) < 2:
        return
    table = summarise(pd.concat(parts), ["kind", "run", "depth"], "first_digit")
    panels = [
        curves(part, "depth", "run", f"first digit right on {kind}", rule=0.5, width=340, fixed=shades)
        for kind, part in table.groupby("kind")
    ]
    caption = f"{sample_sizes(table, 'test problems')} at each point. The paper's Figure 8."
    yield Figure(
        "together",
        "Accuracy by depth, for every run",
        caption,
        table,
        alt.hconcat(*panels).resolve_scale(color="independent"),
    )


@dataclass(frozen=True)
class _Overview(RunReport):
    """The report of several runs together, which has none of their own figures."""

    runs: Sequence[RunReport] = ()
    variant = "all"
    commands = ()

    @property
    def heading(self) -> str:
        return f"What {len(self.runs)} runs show together"

    @property
    def details(self) -> dict[str, str]:
        return {"Runs": "; ".join(run.variant for run in self.runs)}


def overview(runs: Sequence[RunReport], joint: Sequence[Figure]) -> RunReport:
    """Return what grown adders show together. Seeds of one training depth form a group."""
    groups = [f"training to depth {stored_recipe(run.manifest).max_depth}" for run in runs]
    members = {group: [run for run, own in zip(runs, groups, strict=True) if own == group] for group in groups}
    tally = pd.DataFrame({group: _tally(listed) for group, listed in members.items()}).fillna("")
    caption = (
        "Each run is judged alone, on the same test problems. In the rest the claim was weaker, open, or did not apply."
    )
    heads = pd.DataFrame(
        {"run": run.variant, "design": run.summary.get("design", "")}
        | {name.replace("_", " "): ", ".join(run.summary.get(name, ())) or "none" for name in _ROLES}
        for run in runs
    )
    figures = [
        Figure("tally", "How often each claim holds", caption, tally.reset_index(names="claim")),
        *joint,
        Figure("heads", "The confirmed heads of each run", "Each run has its own report, in its own folder.", heads),
    ]
    findings = [
        f"With {group}, Target heads were confirmed in {_having(listed, _ROLES[0])} of {len(listed)} seeds, and "
        f"Detection heads in {_having(listed, _ROLES[1])}."
        for group, listed in members.items()
    ]
    for group, listed in members.items():
        designs = np.array([run.summary.get("design") for run in listed])
        shares = "; ".join(
            f"{design}, {Estimate.proportion(designs == design).percent()}" for design in TrainedHeads.DESIGNS
        )
        findings.append(f"The designs of the {len(listed)} seeds with {group} are: {shares}.")
    doubt = Finding("The runs differ only in their seed and depth, so another recipe may grow other heads.", doubt=1)
    said = [*(Finding(sentence, figure="heads", weight=1) for sentence in findings), doubt]
    together = WriteUp("Across the runs", said, [], {}, lambda: figures)
    return _Overview(runs[0].manifest, {"together": together}, runs=runs)


def _having(runs: Sequence[RunReport], role: str) -> int:
    return sum(bool(run.summary.get(role)) for run in runs)


def _tally(runs: Sequence[RunReport]) -> dict[str, str]:
    counts = Counter((each.claim, each.verdict) for run in runs for each in run.verdicts)
    return {
        claim: f"supported in {counts[claim, 'supported']} of {len(runs)}"
        + (f", contradicted in {against}" if (against := counts[claim, "contradicted"]) else "")
        for claim, _ in counts
    }
