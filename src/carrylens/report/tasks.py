"""Maps of shares on any task, and several runs of tasks in the same charts."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import altair as alt
import pandas as pd

from carrylens.report.drawing import Figure, dots, heatmap, map_axis, sample_sizes
from carrylens.study.heads import confirmed, effects, shares_by, skills
from carrylens.study.record import Record

SHARE = "share of the whole change"


def share_map(
    table: pd.DataFrame,
    x: str,
    y: str,
    about: Sequence[str] = (),
    title: str = SHARE,
    y_order: Sequence[str] = (),
    boxed: str = "patched exactly",
) -> Any:
    """Names stand in the order of the table, and numbers in their own."""

    def is_named(column: str) -> bool:
        return not pd.api.types.is_numeric_dtype(table[column])

    def along(column: str, order: Sequence[str] = (), angle: int = 0) -> dict[str, Any]:
        if is_named(column):
            axis = map_axis(every_label=True, angle=angle)
            return {"sort": list(order or table[column].unique()), "axis": axis, "title": None}
        return {"axis": map_axis()}

    cells = table[list(dict.fromkeys([x, y, *about, "value", "low", "high", "n"]))].assign(
        exact=table.get("exact", True)
    )
    axes = alt.X(f"{x}:O", **along(x, angle=-45)), alt.Y(f"{y}:O", **along(y, y_order))
    chart = heatmap(cells, *axes, title, ".0%", [*about, y, x], boxed)
    return chart.properties(width=min(560, max(160, 32 * table[x].nunique())), height=min(520, 22 * table[y].nunique()))


def tasks_together(records: Sequence[Record], labels: Sequence[str]) -> Iterator[Figure]:
    runs = dict(zip(labels, records, strict=True))
    table = pd.DataFrame(
        {"run": label, "test": what, **share._asdict()}
        for label, record in runs.items()
        for what, (share, _) in skills(record.rows("task_behaviour")).items()
    )
    chart = dots(table, "run", "test", "share of the pairs", rule=0.5)
    yield Figure("together", "Which runs do their task", f"{sample_sizes(table, 'finding pairs')}.", table, chart)
    leading = {label: _leading(record) for label, record in runs.items()}
    shapes = {label: (record.manifest.model.layers, record.manifest.model.heads) for label, record in runs.items()}
    if parts := list(dict.fromkeys(part for own in leading.values() for part in own)):
        yield from _side_by_side(runs, leading, parts)
        yield _overlap(leading, shapes)


def _leading(record: Record) -> list[str]:
    sites = ("head", "mlp", "neuron")
    return [part for site in sites for opposing in (False, True) for part in confirmed(record, site, opposing=opposing)]


def _side_by_side(runs: dict[str, Record], leading: dict[str, list[str]], parts: list[str]) -> Iterator[Figure]:
    tables = []
    for label, record in runs.items():
        rows = effects(record, "task_effects")
        if not rows.empty:
            rows = rows[rows["component"].isin(parts)]
            own = shares_by(rows.assign(pair=rows.groupby(["base", "source"]).ngroup()), ["component"])
            tables.append(own.assign(run=label, exact=own["component"].isin(leading[label])))
    table = pd.concat(tables, ignore_index=True)
    missing = [label for label in runs if label not in set(table["run"])]
    caption = (
        "Every part that some run confirmed, with its share in each run's search. A box marks a run that confirmed it. "
        "Only in checkpoints or tunings of one model does a name mean the same part. "
        f"{sample_sizes(table, 'finding pairs')}."
    )
    if missing:
        caption += f" These runs have no shares, since the model does not do the task: {'; '.join(missing)}."
    chart = share_map(table, "run", "component", y_order=parts, boxed="confirmed")
    yield Figure(
        "together-parts", "The leading parts of each run", caption, table.rename(columns={"exact": "confirmed"}), chart
    )
    where = {part: [label for label, own in leading.items() if part in own] for part in parts}
    table = pd.DataFrame(
        {"part": part, "first confirmed in": found[0], "runs": f"{len(found)} of {len(runs)}"}
        for part, found in where.items()
    )
    yield Figure("together-first", "When each part appears", "The runs count in the order that they were given.", table)


def _overlap(leading: dict[str, list[str]], shapes: dict[str, tuple[int, int]]) -> Figure:
    rows = []
    for one, other in combinations(leading, 2):
        common = ", ".join(part for part in leading[one] if part in leading[other]) or "none"
        shared = common if shapes[one] == shapes[other] else "the models differ in shape"
        rows.append({"run": one, "other run": other, "confirmed in both": shared})
    caption = "A part that one run lacks may only have been too weak there to be confirmed."
    return Figure("together-shared", "Which parts the runs share", caption, pd.DataFrame(rows))
