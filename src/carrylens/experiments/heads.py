"""Which heads move the answer, and which work against it? (For the carry: the paper's eq. 5, and Figures 4, 10 and 11.)

Each group's heads are ranked on finding pairs, at the source's own site and place. The leaders are then patched again
on fresh pairs. A task's MLPs and neurons are searched in the same way.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from math import ceil
from typing import Any

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Component,
    Experiment,
    Figure,
    Finding,
    Heads,
    NoEvidence,
    Source,
    dots,
    heatmap,
    sample_sizes,
    summarise,
)

experiment = Experiment("heads", "Heads", "Which heads move the answer?", needs_skill=True, is_core=True)
blocks = Experiment("task-blocks", "Blocks", "Which MLPs and neurons carry it?", needs_skill=True)
_NOUNS = {"mlp": "MLPs", "neuron": "neurons"}
_EITHER = "x or y"


def _each_group(study: Source, groups: Sequence[Any]) -> Iterator[tuple[str, Any, str]]:
    """Give each group a search of its own, since a screen of all would miss a head that serves only one."""
    for (number, group), direction in product(enumerate(groups), study.kind.heads.directions):
        yield study.SEARCH_KEY.format(study=study, number=number, group=group, direction=direction), group, direction


def _searches(study: Source, groups: Sequence[Any], pairs: int, method: str) -> Iterator[tuple[Any, ...]]:
    """Split an exact map by pairs. A screen is not split, since all its pairs choose the candidates."""
    for key, *search in _each_group(study, groups):
        for case in study.in_units(key, range(pairs), study.PAIRS_IN_A_UNIT if method == "exact" else pairs):
            yield *case, *search


def _how_ranked(heads: Heads, method: str, candidates: int) -> str:
    how = (
        "Every head was patched"
        if method == "exact"
        else f"Attribution patching nominated at least {candidates} heads, and those were patched"
    )
    count = heads.searched()["part"].value_counts().max()
    return f"{how} exactly on {count} finding pairs, and ranked by that effect."


@experiment.table(each=_searches, cost=9, method=_how_ranked)
def effects(
    chosen: list[int], group: Any, direction: str, study: Source, pairs: int, method: str, candidates: int
) -> DataFrame:
    task = study.draw("find", pairs, [group])
    return study.patch(task.select(chosen[: len(task)]), direction=direction, method=method, candidates=candidates)


@experiment.table(
    each=_each_group,
    cost=3,
    method="The leaders were patched again on fresh test pairs, and count as confirmed if they held there after "
    "Bonferroni's correction for their number.",
)
def confirmation(group: Any, direction: str, study: Source, heads: Heads, pairs: int) -> DataFrame:
    """Patch the group's own shortlist, and that of the main group beside it."""
    return study.patch(study.draw("test", pairs, [group]), _shortlists(heads, [group, None]), direction=direction)


def _shortlists(heads: Heads, groups: Sequence[Any], site: str = "") -> list[str]:
    parts = {part for group in groups for opposing in (False, True) for part in heads.shortlist(group, site, opposing)}
    if not parts:
        raise NoEvidence("No part moved enough of the change to be tried on fresh pairs.")
    return sorted(parts, key=Component.parse)


def _each_site() -> Iterator[tuple[str, str, str]]:
    for site, direction in product(_NOUNS, ("denoise", "noise")):
        yield f"{site}-{direction}", site, direction


@blocks.table("effects", each=lambda: list(_each_site())[:-1], cost=4)
def block_effects(site: str, direction: str, study: Source, pairs: int, method: str, candidates: int) -> DataFrame:
    """Search one site. Neurons are too many to patch one by one, so they are always screened, in one direction."""
    if site == "neuron":
        method = "screen"
        candidates //= 4
    return study.patch(
        study.draw("find", ceil(pairs / 3)), site=site, direction=direction, method=method, candidates=candidates
    )


@blocks.table(
    "confirmation", each=_each_site, cost=3, method="MLPs and neurons were ranked and confirmed as heads were."
)
def block_confirmation(site: str, direction: str, study: Source, heads: Heads, pairs: int) -> DataFrame:
    return study.patch(study.draw("test", pairs), _shortlists(heads, [None], site), direction=direction)


def _with_sizes(heads: Heads, parts: Sequence[str], group: Any = None, site: str = "") -> str:
    return ", ".join(f"{part} ({heads.size(heads.tested(part, group, site))})" for part in parts)


def _what_held(heads: Heads, site: str, noun: str) -> str:
    both = " in both directions" if len(heads.directions) > 1 else ""
    sentence = f"None of the {noun} held up on fresh pairs{both}."
    if helping := heads.reliable(None, site):
        sentence = f"These {noun} held up on fresh pairs{both}, each with its {heads.measure[0]}: "
        sentence += f"{_with_sizes(heads, helping, None, site)}."
    if opposing := heads.reliable(None, site, opposing=True):
        sentence += f" Against the answer: {_with_sizes(heads, opposing, None, site)}."
    held = heads.held_in(None, site).items()
    if one_way := [f"{part} ({ways[0]})" for part, ways in held if 0 < len(ways) < len(heads.directions)]:
        sentence += f" In one direction only: {', '.join(one_way)}."
    return sentence


@experiment.finding
def reliable_heads(heads: Heads, confirmation: DataFrame) -> Iterator[Finding]:
    yield Finding(_what_held(heads, "", "heads"), figure="confirmation")
    others = [
        f"{heads.grouped_by} {group}, {_with_sizes(heads, heads.reliable(group)[:3], group) or 'no reliable head'}"
        for group in heads.groups[1:]
    ]
    if others:
        yield Finding(f"In the other searches: {'; '.join(others)}.", figure="confirmation")


@blocks.finding
def reliable_blocks(heads: Heads) -> Iterator[Finding]:
    for site, noun in _NOUNS.items():
        if len(heads.searched(site=site)):
            yield Finding(_what_held(heads, site, noun), figure=f"task-{noun.lower()}")


@experiment.figure
def head_map(heads: Heads) -> Figure:
    groups = sorted(set(heads.run.some("effects")[heads.grouped_by]))
    rows = pd.concat(map(heads.searched, groups))
    keys = [heads.grouped_by, "part", "layer", "head"]
    title, estimator, unit = heads.measure
    sides = ["side"] if "side" in rows else []
    table = summarise(
        pd.concat([rows.assign(side=_EITHER), rows]) if sides else rows, keys + sides, "effect", estimator
    )
    table = table.join(rows.groupby(keys)["exact"].all(), on=keys)
    panel = heads.grouped_by if groups != ["all"] else None
    chart = heatmap(table, "layer", "head", title, unit=unit, about=["part", *sides], panel=panel)
    if sides:
        choice = alt.binding_radio(options=list(table["side"].unique()), name="The changed digit is in ")
        chart = chart.transform_filter("datum.side == chosen_side").add_params(
            alt.param("chosen_side", _EITHER, choice)
        )
    caption = (
        f"Each cell is one head's {heads.site.replace('head', 'output')}, taken from one text of a pair and put into "
        f"the other. Red means that it moves {heads.moved}. "
        f"{sample_sizes(table, 'finding pairs')}."
    )
    if not table["exact"].all():
        caption += " Only the boxed cells were patched exactly; the rest are estimates, and are never ranked."
    if noise := rows["noise"].mean():
        caption += f" Rounding alone moves the metric by {noise:.2g}."
    if heads.is_able:
        return Figure("maps", "The map of all heads", caption, table, chart)
    warning = (
        "Warning: this model cannot do the task reliably, so this map may be noise, and no head in it is reliable."
    )
    return Figure("maps", "The map of all heads (forced)", f"{warning} {caption}", table, chart)


def _on_fresh_pairs(heads: Heads, groups: Sequence[Any], site: str, name: str, noun: str) -> Figure:
    heads.require_able()
    tables = [
        heads.tested(part, group, site).assign(
            part=heads.marked(part, group, site), panel=f"{heads.grouped_by} {group}"
        )
        for group in groups
        for part in heads.shortlist(group, site) + heads.shortlist(group, site, opposing=True)[::-1]
    ]
    rows = pd.concat([DataFrame(columns=["panel", "part", "direction"]), *tables])
    series = "side" if "side" in rows else "direction"
    if series == "side":
        rows = pd.concat([rows.assign(side="x and y"), rows.sort_values("side", kind="stable")])
    title, estimator, unit = heads.measure
    table = summarise(rows.reindex(columns=list({*rows, "effect"})), ["panel", "part", series], "effect", estimator)
    panel = "panel" if len(groups) > 1 else None
    chart = dots(
        table, "part", series, title, unit=unit, shares=False, rule=0, panel=panel, fixed={"x and y": "#222222"}
    )
    caption = (
        f"The best of many {noun} always looks good, so the leaders are patched again on pairs that played no part in "
        f"finding them. Effects need not add up to the whole. {sample_sizes(table, 'test pairs')}. "
    )
    if series == "side":
        caption += "Reliability is judged on the logits, so a reliable head's bar may touch zero."
    else:
        caption += "Denoising gives the base the source's activation, and noising does the reverse."
    return Figure(name, f"The leading {noun} on fresh pairs", caption, table, chart)


@experiment.figure
def confirmed_heads(heads: Heads) -> Figure:
    return _on_fresh_pairs(heads, heads.groups if heads.main != "all" else ["all"], "", "confirmation", "heads")


@blocks.figure
def confirmed_blocks(heads: Heads) -> Iterator[Figure]:
    for site, noun in _NOUNS.items():
        with suppress(NoEvidence):
            yield _on_fresh_pairs(heads, [None], site, f"task-{noun.lower()}", noun)


@experiment.json
def top_heads(heads: Heads) -> dict[str, Any]:
    return {"top_heads": {str(group): heads.reliable(group) for group in heads.groups}}


@blocks.json
def other_parts(heads: Heads) -> dict[str, Any]:
    opposing = {group: heads.reliable(group, opposing=True) for group in heads.groups}
    return {
        "opposing_heads": opposing,
        "top_mlps": heads.reliable(None, "mlp"),
        "top_neurons": heads.reliable(None, "neuron"),
    }
