"""The figures of the paper's section 5: training, generalisation, and what tuning cost."""

from collections.abc import Iterator, Sequence

import altair as alt
import pandas as pd

from carrylens.report.carry_figures import KIND_COLOURS
from carrylens.report.drawing import GREEN, GREY, PALETTE, Figure, curves, dots, sample_sizes
from carrylens.study.evidence import found_heads, held_out, traced_depths
from carrylens.study.folder import Record
from carrylens.study.intervals import mean, summarise
from carrylens.study.tuning.evidence import after, before, trained_depth

_LOSS_POINTS = 40
_EFFECT, _UNTUNED = "largest head effect", "untuned, CC and OC"
_SHADES = KIND_COLOURS | {_EFFECT: GREEN, _UNTUNED: GREY}
STAGE_COLOURS = {"untuned": GREY, "tuned": PALETTE[0]}


def training_figures(record: Record) -> Iterator[Figure]:
    loss, scores = record.rows("loss"), record.rows("held_out")
    if loss.empty or scores.empty:
        return
    size = -(-len(loss) // _LOSS_POINTS)
    loss = loss.assign(step=loss.groupby((loss["step"] - 1) // size)["step"].transform("max"), curve="loss")
    loss = summarise(loss, ["curve", "step"], "loss", mean)
    scores = scores.melt("step", ["first_digit", "whole_answer"], "curve").replace({"curve": {"_": " "}}, regex=True)
    scores = summarise(scores, ["curve", "step"], "value")
    left = curves(loss.assign(low=loss["low"].clip(0)), "step", "curve", "loss", shares=False, unit=".2~f", width=340)
    right = curves(scores, "step", "curve", "held-out accuracy", width=340)
    chart = alt.hconcat(left, right, spacing=30).resolve_scale(color="independent")
    caption = (
        f"The loss on answer tokens, in nats, averaged over {size} steps, and each checkpoint's accuracy on problems "
        f"of the training mixture that training never shows. {sample_sizes(scores, 'problems')}."
    )
    yield Figure("training", "Loss and held-out accuracy", caption, pd.concat([loss, scores]), chart)


def generalisation_figures(record: Record) -> Iterator[Figure]:
    stage = after(record)
    if (rows := stage.rows("behaviour")).empty:
        return
    rows = pd.concat([rows, before(record).rows("behaviour").assign(kind=_UNTUNED)])
    best = pd.concat(held_out(stage, depth, found_heads(stage, depth)[0]) for depth in traced_depths(stage))
    effect = summarise(best.assign(kind=_EFFECT), ["kind", "depth"], "effect", mean)
    first = pd.concat([summarise(rows, ["kind", "depth"], "first_digit"), effect])
    whole = summarise(rows, ["kind", "depth"], "whole_answer")
    edge = trained_depth(record) + 0.5
    panels = [
        curves(table, "depth", "kind", title, width=340, fixed=_SHADES, edge=edge)
        for table, title in ((first, "first digit right, and effect"), (whole, "whole answer right"))
    ]
    caption = (
        f"Every problem has {rows['width'].iloc[0]} digits, so its length says nothing of its depth. Depths to the "
        "right of the dashed line were never trained. The effect is that of each depth's best head, on "
        f"{effect['n'].max()} fresh pairs. {sample_sizes(whole[whole['kind'] != _UNTUNED], 'problems')} of each kind "
        "at each depth. The later columns are random, so a whole answer may need a deeper chain than the first digit "
        "does. The paper's Figure 8."
    )
    table = pd.concat([first.assign(measure="first digit"), whole.assign(measure="whole answer")])
    yield Figure("generalisation", "Accuracy by depth", caption, table, alt.hconcat(*panels, spacing=30))
    sums = both_stages(record, "answers")
    table = summarise(sums.assign(sums=sums["width"].astype(str) + " digits"), ["sums", "model"], "whole_answer")
    caption = f"Free greedy decoding on uniform sums, whose chains may be of any depth. {sample_sizes(table, 'sums')}."
    chart = dots(table, "sums", "model", "whole answers right", fixed=STAGE_COLOURS)
    yield Figure("sums", "Whole answers, before and after", caption, table, chart)


def cost_figures(record: Record) -> Iterator[Figure]:
    if "prose" in record.tables:
        table = summarise(both_stages(record, "prose").assign(text="ordinary text"), ["text", "model"], "loss", mean)
        chart = dots(table, "text", "model", "loss in nats a token", shares=False, unit=".2~f", fixed=STAGE_COLOURS)
        caption = f"Tuning shows the model nothing but sums. {sample_sizes(table, 'passages')}."
        yield Figure("prose", "Loss on ordinary text", caption, table, chart)


def together_figure(records: Sequence[Record], labels: Sequence[str]) -> Figure | None:
    """Several tunings in one chart. Seeds of one training depth share a colour."""
    parts, shades, depths = [], {}, sorted({trained_depth(record) for record in records})
    for record, label in zip(records, labels, strict=True):
        if not (rows := after(record).rows("behaviour")).empty:
            parts.append(rows.assign(run=label))
            shades[label] = PALETTE[depths.index(trained_depth(record)) % len(PALETTE)]
    if len(parts) < 2:
        return None
    table = summarise(pd.concat(parts), ["kind", "run", "depth"], "first_digit")
    panels = [
        curves(part, "depth", "run", f"first digit right on {kind}", rule=0.5, width=340, fixed=shades)
        for kind, part in table.groupby("kind")
    ]
    caption = f"{sample_sizes(table, 'problems')} at each point. The paper's Figure 8."
    return Figure("together", "Accuracy by depth, for every run", caption, table, alt.hconcat(*panels, spacing=30))


def both_stages(record: Record, table: str) -> pd.DataFrame:
    stages = {"untuned": before(record), "tuned": after(record)}
    return pd.concat(stage.rows(table).assign(model=name) for name, stage in stages.items())
