"""The summaries and charts of patches and conditions on any task, and of several tasks' runs together."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from math import inf

import numpy as np
import pandas as pd
from pandas import DataFrame

from carrylens.errors import NoEvidence
from carrylens.report.drawing import Figure, dots, heatmap, sample_sizes
from carrylens.sites import MANY
from carrylens.study.heads import Heads
from carrylens.study.intervals import Estimate, summarise
from carrylens.study.record import Record
from carrylens.study.task_source import TaskHeads

_TOKENS_NAMED = 2
MEASURES = {
    "logit-difference": "logit difference",
    "probability": "probability of the target",
    "log-probability": "log-probability of the target",
    "kl": "KL divergence from the source",
    "own": "metric",
}


def signed_share(part: pd.Series, whole: pd.Series) -> Estimate:
    """Return a share of a change that may run either way. Unless that change is clear, the share has no interval."""
    sign = np.sign(whole.mean())
    with suppress(NoEvidence):
        return Estimate.ratio(sign * part, sign * whole)
    return Estimate(part.mean() / whole.mean() if sign else np.nan, np.nan, np.nan, len(part))


def patch_summary(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return, for each component, and position if there are any, the mean effect, and its share of the whole change."""
    keys = [name for name in ("component", "position") if name in rows]
    groups = rows.groupby(keys, sort=False)
    about = groups[[name for name in ("site", "layer", "head", *MANY, "place", "exact") if name in rows]].first()
    if "token" in rows:
        about.insert(len(about.columns) - 1, "token", groups["token"].agg(_tokens_there))
    shares = [signed_share(part["effect"], part["whole"]) for _, part in groups]
    table = summarise(rows, keys, "effect", Estimate.change if metric == "probability" else Estimate.mean).join(
        about, on=keys
    )
    table[["share", "share_low", "share_high"]] = [
        each[:3] if each.n == 1 or each.low < inf else (np.nan,) * 3 for each in shares
    ]
    table["noise"] = groups["noise"].mean().to_numpy()
    table["left_out"] = groups["left_out"].first().to_numpy()
    order = table.assign(size=table["value"].abs()).sort_values(["exact", "size"], ascending=False, kind="stable")
    return table.loc[order.index].reset_index(drop=True)


def patch_figure(rows: pd.DataFrame, metric: str, direction: str, is_map: bool) -> Figure:
    table = patch_summary(rows, metric)
    measure = MEASURES[metric]
    whole = Estimate.mean(rows.groupby("pair")["whole"].first())
    unit = ".1~%" if metric == "probability" else ".3~g"
    title = f"change in the {measure}"
    own, other = ("source", "base") if direction == "noise" else ("base", "source")
    caption = (
        f"The change in the {measure} when the {own}'s pass is given the {other}'s activation. The {other} itself "
        f"changes it by {whole.value:+.3g}. {sample_sizes(table, 'pairs')}. {left_out(table)}"
    ).rstrip()
    shown = table[[name for name in table if name in ("low", "high") or table[name].notna().any()]]
    if "position" in table:
        # Tokens repeat, so each label starts with its position.
        if "place" not in shown:
            shown["place"] = shown["position"].astype(str) + " " + shown["token"].str.replace(r"\s", "␣", regex=True)
        shown = shown.sort_values("position", kind="stable")
        layers = sorted(set(shown["layer"]), reverse=True) if is_map else ()
        y = "layer" if is_map else "component"
        chart = heatmap(shown, "place", y, title, unit=unit, about=["component"], y_order=layers)
    elif is_map and "head" in shown:
        chart = heatmap(shown, "layer", "head", title, unit=unit, about=["component"])
    else:
        ordered = table.sort_values("layer", kind="stable") if is_map else table
        kinds = ordered.assign(patch=np.where(ordered["exact"], "exact", "estimated"))
        chart = dots(kinds, "component", "patch", title, shares=False, rule=0, unit=unit)
    if "head" in shown and is_map and not table["exact"].all():
        caption += " Boxed cells are exact patches; the rest are gradient estimates."
    return Figure("patches", "What each patch changes", caption, table, chart)


def left_out(table: pd.DataFrame) -> str:
    if not (most := table["left_out"].max()):
        return ""
    count = f"Up to {most}" if table["left_out"].nunique() > 1 else str(most)
    return f"{count} of the pairs lack the place in one of their texts, and are left out there."


def _tokens_there(tokens: pd.Series) -> str:
    """Return the token that all bases have at a position, or else the commonest few."""
    counts = tokens.value_counts()
    names = sorted(counts.index, key=lambda token: (-counts[token], token))
    if len(names) > _TOKENS_NAMED:
        names = [*names[:_TOKENS_NAMED], "…"]
    return "|".join(names)


def conditions_figure(rows: pd.DataFrame, metric: str) -> Figure:
    """Draw each condition's mean metric. Its `change` is from the first condition, on the same texts.

    A pair that repeats another, with the same outcomes, counts once.
    """
    outcomes = rows.assign(metric=rows["metric"].round(4)).groupby("pair")[["base", "source", "metric"]].agg(tuple)
    distinct = outcomes.drop_duplicates()
    rows = rows[rows["pair"].isin(distinct.index)]
    table = summarise(rows, ["condition"], "metric", Estimate.share if metric == "probability" else Estimate.mean)
    changes = rows.assign(change=rows["metric"] - rows.groupby("pair")["metric"].transform("first"))
    estimates = summarise(
        changes, ["condition"], "change", Estimate.change if metric == "probability" else Estimate.mean
    )
    table[["change", "change_low", "change_high"]] = estimates[["value", "low", "high"]]
    if rows["top"].notna().all():
        table[["top", "top_low", "top_high"]] = summarise(rows, ["condition"], "top")[["value", "low", "high"]]
    measure = MEASURES[metric]
    untouched = float(table["value"].iloc[0])
    chart = dots(
        table.assign(measure=measure), "condition", "measure", measure, shares=False, rule=untouched, unit=".3~g"
    )
    caption = f"The mean {measure} after the source texts, with 95% intervals. {sample_sizes(table, 'texts')}."
    return Figure("conditions", "The task under each condition", caption, table, chart)


def tasks_together(records: Sequence[Record], labels: Sequence[str]) -> Iterator[Figure]:
    runs = dict(zip(labels, records, strict=True))
    table = DataFrame(
        {"run": label, "test": what, **share._asdict()}
        for label, run in runs.items()
        for what, share in TaskHeads.skills(run.rows("behaviour")).items()
    )
    chart = dots(table, "run", "test", "share of the pairs", rule=0.5)
    yield Figure("together", "Which runs do their task", f"{sample_sizes(table, 'finding pairs')}.", table, chart)
    leading = {label: _leading(run.heads) for label, run in runs.items()}
    shapes = {label: (run.manifest.model.layers, run.manifest.model.heads) for label, run in runs.items()}
    if parts := list(dict.fromkeys(part for own in leading.values() for part in own)):
        yield from _side_by_side(runs, leading, parts)
        yield _overlap(leading, shapes)


def _leading(heads: Heads) -> list[str]:
    return [
        part for site in heads.shortlists for opposing in (False, True) for part in heads.reliable(None, site, opposing)
    ]


def _side_by_side(runs: dict[str, Record], leading: dict[str, list[str]], parts: list[str]) -> Iterator[Figure]:
    tables = []
    for label, run in runs.items():
        for site in run.heads.shortlists:
            rows = run.heads.searched(site=site)
            with suppress(NoEvidence):
                own = summarise(rows[rows["part"].isin(parts)], ["part"], "effect", Estimate.of_whole)
                tables.append(own.assign(run=label, exact=own["part"].isin(leading[label])))
    table = pd.concat(tables, ignore_index=True)
    missing = [label for label in runs if label not in set(table["run"])]
    caption = (
        "Every part that some run confirmed, with its share in each run's search. A box marks a run that confirmed it. "
        "Only in checkpoints or tunings of one model does a name mean the same part. "
        f"{sample_sizes(table, 'finding pairs')}."
    )
    if missing:
        caption += f" These runs have no shares, since the model does not do the task: {'; '.join(missing)}."
    chart = heatmap(table, "run", "part", TaskHeads.measure[0], y_order=parts, boxed="confirmed")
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
