"""The figures of the paper's appendices A and B, and of its confounds."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from carrylens.engine.settings import SITES_WITHOUT_HEADS, place_name
from carrylens.report.carry_figures import with_head_names
from carrylens.report.drawing import BLUE, GREY, PALETTE, RED, Figure, curves, data, dots, sample_sizes
from carrylens.study.evidence import SHORTLIST, found_heads, held_out, lead_head, ranked, stability
from carrylens.study.folder import Record
from carrylens.study.intervals import mean, summarise

_AT = {"digit": "at the changed digit", "last": "at the last token"}


def site_figures(record: Record, op: str) -> Iterator[Figure]:
    if (head := lead_head(record, 1, op)) is None or (rows := record.rows("sites_confirmation", op)).empty:
        return
    rows = pd.concat([held_out(record, 1, head), rows])
    names = [f"{row.site} ({place_name(row.site, row.layer, row.head)})" for row in rows.itertuples()]
    table = summarise(rows.assign(site=names, at=rows["at"].map(_AT)), ["at", "site"], "effect", mean)
    caption = (
        "For each kind of activation, the head or layer that led on the finding pairs, patched on fresh ones at depth "
        f"1. {sample_sizes(table, 'pairs')}. The paper's Figures 14 and 15."
    )
    chart = dots(table.assign(depth="1"), "site", "depth", "effect", shares=False, rule=0, panel="at")
    yield Figure("sites", "Other activations than the value", caption, table, chart)

    rows = record.rows("sites")
    rows = rows[rows["site"].isin(SITES_WITHOUT_HEADS)].groupby(["site", "at"]).filter(lambda part: part["exact"].all())
    if not rows.empty:
        table = summarise(
            rows.assign(patch=rows["site"] + " " + rows["at"].map(_AT)), ["patch", "layer"], "effect", mean
        )
        caption = (
            "Exact patches of a whole block's output, or of a layer's input (residual). The carry leaves the digit "
            f"where the residual's two curves cross. {sample_sizes(table, 'pairs')}."
        )
        chart = curves(table, "layer", "patch", "effect", shares=False)
        yield Figure("layers", "Whole blocks, layer by layer", caption, table, chart)

    if not (rows := record.rows("mediation")).empty:
        held = rows["frozen"].map(lambda heads: f"with {heads} frozen" if heads else "total effect")
        table = summarise(
            rows.assign(mlp="MLP " + rows["layer"].astype(str), path=held), ["mlp", "path"], "effect", mean
        )
        caption = (
            "The leading MLPs patched at the changed digit, then again with the top two heads' outputs held at the "
            f"base's. The gap is the indirect effect through those heads. {sample_sizes(table, 'fresh pairs')}. The "
            "paper's Figure 13."
        )
        chart = dots(table, "mlp", "path", "effect", shares=False, rule=0)
        yield Figure("mediation", "Do the MLPs act through the heads?", caption, table, chart)


def state_figures(record: Record, op: str) -> Iterator[Figure]:
    if (rows := record.rows("states", op)).empty:
        return
    shades = {"carry": RED, "column sum": BLUE, "carry shuffled": "#f2a673", "column sum shuffled": GREY}
    long = pd.concat(rows.assign(probe=name, right=rows[name.replace(" ", "_")]) for name in shades)
    table = summarise(long, ["probe", "layer"], "right")
    caption = (
        "Linear probes on the last token after each layer, for whether the first column gets a carry and for that "
        "column's own sum. Each first digit is as often CC as OC. The controls learn from shuffled labels. A carry is "
        "a threshold on two digits' sum, so a probe can work it out in any layer that holds both digits; only the "
        "patches show where the model uses it. "
        f"{sample_sizes(table, 'held-out problems')}."
    )
    chart = curves(table, "layer", "probe", "probe accuracy", fixed=shades)
    yield Figure("probes", "When the last token knows the carry", caption, table, chart)

    points = rows[["layer", "x", "y", "kind", "answer_digit", "u", "v"]].dropna().round(3)
    head, last = lead_head(record), int(points["layer"].max())
    layer = alt.param(
        "shown", value=head.layer if head else last, bind=alt.binding_range(min=0, max=last, step=1, name="Layer ")
    )
    choice = alt.binding_radio(options=["kind", "answer_digit"], labels=["carry", "first digit"], name="Colour by ")
    scale = alt.Scale(domain=[-1.05, 1.05], nice=False)
    chart = (
        alt.Chart(data(points))
        .transform_filter("datum.layer == shown")
        .transform_calculate(label="datum[colouring]")
        .mark_circle(size=50, opacity=0.8)
        .encode(
            x=alt.X("u:Q", scale=scale, axis=None),
            y=alt.Y("v:Q", scale=scale, axis=None),
            color=alt.Color("label:N", title=None, scale=alt.Scale(range=[RED, BLUE, *PALETTE[2:]])),
            tooltip=["x", "y", "kind", "answer_digit"],
        )
        .add_params(layer, alt.param("colouring", value="kind", bind=choice))
        .properties(width=440, height=340, view=alt.ViewBackground(stroke="#dde1e6"))
    )
    caption = (
        f"t-SNE of the last token's state, for N = {len(points) // (last + 1)} problems. Distances between clusters "
        "mean little; the probes are the measurement. The paper's Figures 16 and 17."
    )
    yield Figure("tsne", "The same states as a map", caption, points, chart)


def confound_figures(record: Record, op: str) -> Iterator[Figure]:
    if (rows := record.rows("grid", op)).empty:
        return
    table = summarise(rows.assign(width=rows["width"].astype(str) + " digits"), ["width", "depth"], "first_digit")
    caption = (
        "The paper's problems grow longer as they grow deeper. Here each line keeps its width. "
        f"{sample_sizes(table, 'problems')} at each point, half of them CC."
    )
    chart = curves(table, "depth", "width", "first-digit accuracy", rule=0.5)
    yield Figure("grid", "Depth against width", caption, table, chart)
    if lead_head(record) is None:
        return

    heads = found_heads(record, 1)[:SHORTLIST]
    real = pd.concat(held_out(record, 1, head) for head in heads).assign(patch="the carry changes")
    rows = with_head_names(pd.concat([real, record.rows("control_patch").assign(patch="only the digit changes")]))
    table = summarise(rows, ["head", "patch"], "effect", mean)
    caption = f"The rise in the probability of the digit with a carry. {sample_sizes(table, 'fresh pairs')}."
    chart = dots(table, "head", "patch", "effect", shares=False, rule=0)
    yield Figure("control-patch", "A patch that changes the digit but not the carry", caption, table, chart)

    rows = record.rows("looks").eval("difference = with_carry - without_carry")
    long = rows.melt("head", ["without_carry", "with_carry", "difference"], "problem", "weight")
    table = summarise(long.assign(problem=long["problem"].str.replace("_", " ")), ["head", "problem"], "weight", mean)
    caption = (
        "The last token's attention to the deciding column; the difference is paired. "
        f"{sample_sizes(table, 'fresh pairs')}."
    )
    chart = dots(table, "head", "problem", "attention", shares=False, rule=0)
    yield Figure("looks", "Does the pattern depend on there being a carry?", caption, table, chart)
    yield _stability(record)


def _stability(record: Record) -> Figure:
    leaders = [str(ranked(rows)[0]) for _, rows in record.rows("prompts").groupby("prefix")]
    table = pd.DataFrame(
        {"depth": depth, "head": row.head, "N": row.n, "first in resamples": f"{row.first:.0%}"}
        | {"in the top two": f"{row.top_two:.0%}"}
        | {"first under the prompts": f"{leaders.count(row.head)} of {len(leaders)}" if depth == 1 else ""}
        for depth, rows in record.rows("effects").groupby("depth")
        for row in stability(rows).head(SHORTLIST).itertuples()
    )
    pairs = len(record.rows("prompts")[["base", "source"]].drop_duplicates())
    caption = (
        "How often a head keeps its rank when the finding pairs are resampled, and how often it leads when depth 1 is "
        f"searched again, with {pairs} pairs, under each of the paper's prompts (in the default "
        "template, if the study's has no place for one)."
    )
    return Figure("stability", "How stable the ranking is", caption, table)
