"""The figures of the paper's section 3: behaviour, head maps, attention and ablation."""

from collections.abc import Iterator
from typing import Any

import altair as alt
import pandas as pd

from carrylens.engine.settings import SITES_WITHOUT_HEADS
from carrylens.heads import Head
from carrylens.repair.settings import TOP
from carrylens.report.drawing import BLUE, GREY, RED, SKY, Figure, colours, curves, data, dots, sample_sizes, tooltip
from carrylens.study.evidence import SHORTLIST, can_carry, found_heads, held_out, is_reliable, per_problem, top_heads
from carrylens.study.folder import Record
from carrylens.study.intervals import mean, proportion, ratio, summarise

KIND_COLOURS = {"CC": RED, "OC": BLUE}
BOTH = "mean of both"
_MEASURES = {"first_digit": "first digit", "whole_answer": "whole answer", "flipped": "carry flipped"}
_READING_A_STAIRCASE = (
    "A staircase is two diagonals in the bottom rows, one through each operand. The paper's Figure 5."
)
_METHODS = {
    "baseline": "untouched",
    "zero": "zero ablation",
    "mean": "mean ablation",
    "resample": "resample ablation",
    "random": "random heads zeroed",
    "reweight": "re-weighting",
}


def behaviour_figures(record: Record, op: str) -> Iterator[Figure]:
    if not (rows := record.rows("behaviour", op)).empty:
        yield behaviour_figure(rows)


def head_figures(record: Record, op: str) -> Iterator[Figure]:
    if can_carry(record, op):
        yield map_figure(record.rows("effects", op))
        yield _confirmation(record, op)
        if not (rows := record.rows("together", op)).empty and (figure := _together(rows)):
            yield figure


def attention_figures(record: Record, op: str) -> Iterator[Figure]:
    if groups := {depth: found_heads(record, depth, op)[:TOP] for depth, real in top_heads(record, op).items() if real}:
        yield pattern_figure(record.rows("pattern", op), {f"depth {depth}": heads for depth, heads in groups.items()})
        names = list(dict.fromkeys(str(head) for heads in groups.values() for head in heads))
        rows = record.rows("staircase", op)
        yield staircase_figure(pd.concat([rows[rows["head"] == name] for name in names]))


def ablation_figures(record: Record, op: str) -> Iterator[Figure]:
    if any(top_heads(record, op).values()):
        yield ablation_figure(record.rows("ablation", op))
        yield _ablation_table(record.rows("ablation", op))


def behaviour_figure(rows: pd.DataFrame) -> Figure:
    names = {
        ("CC", "p_right"): "CC: right digit",
        ("CC", "p_flipped"): "CC: carry left out",
        ("OC", "p_right"): "OC: right digit",
        ("OC", "p_flipped"): "OC: carry put in",
    }
    long = pd.concat(
        rows[rows["kind"] == kind].assign(curve=name, p=rows[column]) for (kind, column), name in names.items()
    )
    probability = summarise(long, ["curve", "depth"], "p", mean)
    accuracy = summarise(rows.assign(curve=rows["kind"]), ["curve", "depth"], "first_digit")
    shades = dict(zip(names.values(), (RED, "#f2a673", BLUE, SKY), strict=True))
    left = curves(probability, "depth", "curve", "mean probability", width=340, fixed=shades)
    left = left.encode(color=colours(probability, "curve", shades).legend(columns=2, title=None))
    right = curves(accuracy, "depth", "curve", "first-digit accuracy", rule=0.5, width=340, fixed=KIND_COLOURS)
    caption = (
        "Depth is the distance from the first column to the one that decides its carry. CC problems have that carry, "
        f"and OC problems do not. {sample_sizes(accuracy, 'problems')} of each kind at each depth. The paper's Figure "
        "2."
    )
    table = pd.concat([probability, accuracy.assign(curve=accuracy["curve"] + ": accuracy")])
    chart = alt.hconcat(left, right, spacing=30).resolve_scale(color="independent")
    return Figure("behaviour", "The first digit, by the depth of its carry", caption, table, chart)


def map_table(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """For each head: the mean effect with its interval, each side's mean, and whether it is exact."""
    keys = [*by, "layer", "head"]
    table = summarise(rows, keys, "effect", mean).set_index(keys)
    sides = rows.pivot_table("effect", keys, "side").reindex(columns=["x", "y"]).add_suffix("_side")
    rest = rows.groupby(keys).agg(
        logit_difference=("logit_difference", "mean"), exact=("exact", "all"), noise=("noise", "mean")
    )
    return table.join(sides).join(rest).reset_index()


def map_figure(rows: pd.DataFrame) -> Figure:
    table, site = map_table(rows, ["depth"]), rows["site"].iloc[0]
    shown = data(table.drop(columns=["logit_difference", "noise"]))
    reach = max(float(table[["value", "x_side", "y_side"]].abs().max().max()), 1e-6)
    side = alt.param(
        "side",
        value="value",
        bind=alt.binding_radio(
            options=["value", "x_side", "y_side"], labels=["x and y", "x", "y"], name="Changed digit in "
        ),
    )
    scale = alt.Scale(type="sqrt", domain=[-reach, 0, reach], range=[BLUE, "#f7f7f7", "#b2182b"], interpolate="lab")
    screened = not table["exact"].all()
    cells = (
        alt.Chart(shown)
        .transform_calculate(effect="datum[side]", panel="'depth ' + datum.depth")
        .mark_rect(strokeWidth=0.8)
        .encode(
            x=alt.X("layer:O", axis=alt.Axis(labelAngle=0, labelOverlap="parity", labelSeparation=8, ticks=False)),
            y=alt.Y(
                "head:O", axis=None if site in SITES_WITHOUT_HEADS else alt.Axis(labelOverlap="parity", ticks=False)
            ),
            color=alt.Color("effect:Q", scale=scale, legend=alt.Legend(format=".0%", gradientLength=360, tickCount=5)),
            stroke=alt.condition("datum.exact" if screened else "false", alt.value("#333333"), alt.value(None)),
            order="exact:O",
            tooltip=tooltip(shown),
        )
        .properties(width=350, height=min(320, max(30, 11 * table["head"].nunique())))
    )
    chart = cells.facet(alt.Facet("panel:N", sort=alt.EncodingSortField("depth"), title=None), columns=2)
    chart = chart.resolve_axis(x="independent").add_params(side)
    caption = (
        f"The rise in the probability of the source's first digit when one {site} activation is taken from the source. "
        + "Outlined cells are exact patches; the rest are gradient estimates, and are never ranked. " * screened
        + f"The colour scale is a square root. {sample_sizes(table, 'pairs')}; point at a cell for its interval."
        + f" Rounding alone moves the probability by {table['noise'].mean():.2%}." * bool(table["noise"].max() > 0)
    )
    return Figure("maps", "Where a patch moves the carry", caption, table, chart)


def with_head_names(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(head=[str(Head(*at)) for at in zip(rows["layer"], rows["head"], strict=True)])


def _confirmation(record: Record, op: str) -> Figure:
    parts = []
    for depth in top_heads(record, op):
        for head in found_heads(record, depth, op)[:SHORTLIST]:
            rows = held_out(record, depth, head, op)
            name = str(head) + ("" if is_reliable(record, depth, head, op) else " (not reliable)")
            rows = rows.assign(head=name, depth=f"depth {depth}")
            parts += [rows.assign(side="x and y"), rows.sort_values("side")]
    table = summarise(pd.concat(parts), ["depth", "head", "side"], "effect", mean)
    chart = dots(table, "head", "side", "effect", shares=False, rule=0, panel="depth", fixed={"x and y": "#222222"})
    caption = (
        "The best of hundreds of heads always looks good, so the leaders are patched again on pairs that played no "
        "part in finding them. Reliability is judged on the logits, so a reliable head's bar may touch zero. Each "
        "panel has its own scale. "
        f"{sample_sizes(table[table['side'] == 'x and y'], 'pairs')}."
    )
    return Figure("confirmation", "The leading heads on fresh pairs", caption, table, chart)


def _together(rows: pd.DataFrame) -> Figure | None:
    shares = {count: ratio(part["effect"], part["whole"]) for count, part in rows.groupby("count")}
    table = pd.DataFrame({"heads_patched": count, **found._asdict()} for count, found in shares.items() if found)
    if table.empty:
        return None
    chart = curves(table.assign(depth="1"), "heads_patched", "depth", "share of the whole change", shares=False, rule=1)
    caption = (
        "The top depth-1 heads patched together, as a share of the effect of changing the digit in the prompt itself. "
        f"{sample_sizes(table, 'fresh pairs')}."
    )
    return Figure("together", "How many heads it takes", caption, table, chart)


def pattern_figure(rows: pd.DataFrame, groups: dict[str, list[Head]], reading: str = _READING_A_STAIRCASE) -> Figure:
    """A panel for each group. Rows that name a `group` belong to that panel alone."""
    owner = rows["group"].fillna("") if "group" in rows else pd.Series("", rows.index)
    keys = ["query", "key", "query_token", "key_token", "writes"]
    table = pd.concat(
        rows[rows["head"].isin(map(str, heads)) & (owner == (name if (owner == name).any() else ""))]
        .groupby(keys)["weight"]
        .sum()
        .reset_index()
        .assign(panel=f"{name}: {' + '.join(map(str, heads))}")
        for name, heads in groups.items()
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
                title="attention",
            ),
            tooltip=["query_token", "key_token", alt.Tooltip("weight", format=".3f")],
        )
        .properties(width=side, height=side)
        .facet(alt.Facet("panel:N", sort=list(table["panel"].unique()), title=None), columns=2)
        .resolve_axis(x="independent")
    )
    first = rows.iloc[0]
    caption = (
        f"The heads' attention, summed, on the one problem {first['x']} {first['op']} {first['y']} with its right "
        f"answer fed in. {reading}"
    )
    return Figure("pattern", "Where the heads look", caption, table, chart)


def staircase_figure(rows: pd.DataFrame) -> Figure:
    table = summarise(
        rows.rename(columns={"offset": "columns_to_the_right"}), ["head", "columns_to_the_right"], "share", mean
    )
    chart = curves(table, "columns_to_the_right", "head", "share of attention to digits", rule=1 / rows["width"].mean())
    caption = (
        "How a head's attention to the operands is spread, counted from the column being written. A peak at 1 is the "
        f"paper's staircase; the dashed line is an even spread. {sample_sizes(table, 'problems')}."
    )
    return Figure("staircase", "The staircase, scored over many problems", caption, table, chart)


def _named(rows: pd.DataFrame) -> pd.DataFrame:
    problems, heads = per_problem(rows), rows[rows["method"] == "zero"].groupby("depth")["heads"].first()
    ordered = pd.concat(problems[problems["method"] == method].assign(method=name) for method, name in _METHODS.items())
    ordered = ordered.sort_values("depth", kind="stable")
    return ordered.assign(heads=[f"depth {depth}: {heads[depth]}" for depth in ordered["depth"]])


def by_kind(
    rows: pd.DataFrame, label: str, panel: str | None = None, rule: float | None = None
) -> tuple[pd.DataFrame, Any]:
    """The table and the chart of first-digit accuracy on CC, on OC and on both, for each `label`."""
    keys = [*([panel] if panel else []), label, "kind"]
    table = summarise(pd.concat([rows, rows.assign(kind=BOTH)]), keys, "first_digit")
    shades = KIND_COLOURS | {BOTH: GREY}
    return table, dots(table, label, "kind", "first-digit accuracy", panel=panel, rule=rule, fixed=shades)


def percentages_by_kind(rows: pd.DataFrame, *columns: str) -> dict[str, str]:
    """The cells of one line of an ablation table."""
    return {
        f"{kind} {_MEASURES[column]}": proportion(of_kind[column]).percent()
        for kind, of_kind in rows.groupby("kind")
        for column in columns
    }


def ablation_figure(rows: pd.DataFrame) -> Figure:
    table, chart = by_kind(_named(rows), "method", panel="heads")
    caption = (
        "The two best-ranked heads of each depth, edited at the deciding column in the prompt's last row. A push "
        "towards carrying raises CC and lowers OC, so only their mean shows skill. "
        f"{sample_sizes(table[table['kind'] != BOTH], 'problems')} of each kind; random heads are "
        f"{rows['draw'].max() + 1} draws from the same layers."
    )
    return Figure("ablation", "Ablating and re-weighting the heads", caption, table, chart)


def _ablation_table(rows: pd.DataFrame) -> Figure:
    table = pd.DataFrame(
        {"depth": depth, "method": method, "N": len(part) // part["kind"].nunique()}
        | percentages_by_kind(part, *_MEASURES)
        for (depth, method), part in _named(rows).groupby(["depth", "method"], sort=False)
    )
    caption = (
        "The paper's Table 1. “Carry flipped” is how often the first digit is exactly the one with the carry the other "
        "way, which for CC is plain modular arithmetic (the paper's Figure 6)."
    )
    return Figure("ablation-table", "The same in figures", caption, table)
