"""Which heads, MLPs and neurons carry the difference, and which work against the answer?

Each site is searched on finding pairs. Its leaders are then patched exactly on fresh pairs, in both directions.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import ceil
from typing import Any

import pandas as pd

from carrylens.report.drawing import Figure, about, dots, sample_sizes
from carrylens.report.tasks import SHARE, share_map
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.heads import (
    ALL,
    DIRECTIONS,
    confirmed,
    effects,
    found,
    groups,
    holds_in,
    in_words,
    shares_by,
    studied_groups,
)
from carrylens.study.intervals import Estimate
from carrylens.study.record import Record
from carrylens.study.task_settings import TaskSettings

_NOUNS = {"head": "heads", "mlp": "MLPs", "neuron": "neurons"}


def sizes(study: TaskSettings) -> dict[str, Any]:
    method = study.scope.method or study.by_preset("screen", "screen", "exact")
    return {"pairs": study.pairs, "method": method, "candidates": study.by_preset(24, 32, 32)}


def units(sizes: Sizes, study: TaskSettings) -> Iterator[Unit]:
    def search(site: str, direction: str, among: list[str] | None, work: Work) -> pd.DataFrame:
        how = {"site": site, "direction": direction, "method": sizes.method, "candidates": sizes.candidates}
        if site == "neuron":
            how |= {"method": "screen", "candidates": sizes.candidates // 4}
        task = study.sample(work, "find", sizes.pairs if site == "head" else ceil(sizes.pairs / 3), among)
        return work.model.tasks.patch(task, advance=work.advance, **how).assign(direction=direction)

    def test(site: str, direction: str, work: Work) -> pd.DataFrame:
        task = study.sample(work, "test", sizes.pairs)
        rows = work.model.tasks.patch(task, _shortlist(work.record, site), work.advance, direction=direction)
        return rows.assign(direction=direction)

    def is_studied(group: str, record: Record) -> bool:
        return group in study.studied(record)

    # Each group has a search of its own, since a screen of all would miss a head that serves only one.
    for (number, group), direction in product(enumerate(study.groups), DIRECTIONS):
        yield Unit(
            "task_effects",
            partial(search, "head", direction, [group]),
            key=f"head-{direction}-{number}",
            label="Searching the heads",
            cost=(160 if sizes.method == "screen" else 1500) * sizes.pairs / len(study.groups),
            only_if=partial(is_studied, group),
            every_head=sizes.method == "exact",
        )
    for site, direction in (("mlp", "denoise"), ("mlp", "noise"), ("neuron", "denoise")):
        run = partial(search, site, direction, None)
        label = f"Searching the {_NOUNS[site]}"
        yield Unit("task_effects", run, key=f"{site}-{direction}", label=label, cost=100 * sizes.pairs)
    for site, direction in product(_NOUNS, DIRECTIONS):
        yield Unit(
            "task_tests",
            partial(test, site, direction),
            key=f"{site}-{direction}",
            label=f"Confirming the {_NOUNS[site]}",
            cost=50 * sizes.pairs,
            only_if=partial(_shortlist, site=site),
        )


def _shortlist(record: Record, site: str) -> list[str]:
    among = [ALL, *groups(record)] if site == "head" else [ALL]
    lists = [found(record, site, group, opposing) for opposing in (False, True) for group in among]
    return list(dict.fromkeys(part for own in lists for part in own))


def _with_shares(record: Record, site: str, parts: list[str]) -> str:
    table = shares_by(effects(record, "task_tests", site=site), ["component"]).set_index("component")
    return in_words(
        [f"{part} ({Estimate(*table.loc[part]).percent()})" if part in table.index else part for part in parts]
    )


def findings(record: Record) -> Iterator[str]:
    for site, noun in _NOUNS.items():
        if record.rows("task_effects", site=site).empty:
            continue
        sentences = [f"None of the {noun} held up on fresh pairs in both directions."]
        if helping := confirmed(record, site):
            sentences = [
                f"These {noun} held up on fresh pairs in both directions, each with its share of the whole change: "
                f"{_with_shares(record, site, helping)}."
            ]
        if opposing := confirmed(record, site, opposing=True):
            sentences.append(f"Against the answer: {_with_shares(record, site, opposing)}.")
        if one_way := [f"{part} ({ways[0]})" for part, ways in holds_in(record, site).items() if len(ways) == 1]:
            sentences.append(f"In one direction only: {in_words(one_way)}.")
        yield about(f"task-{noun.lower()}", " ".join(sentences))


def figures(record: Record) -> Iterator[Figure]:
    for site, noun in _NOUNS.items():
        listed = found(record, site) + found(record, site, opposing=True)[::-1]
        table = shares_by(effects(record, "task_tests", site=site), ["component", "direction"])
        if not (table := table[table["component"].isin(listed)]).empty:
            table = table.sort_values(
                "component", key=lambda names, listed=listed: names.map(listed.index), kind="stable"
            )
            chart = dots(table, "component", "direction", SHARE, shares=False, rule=0)
            caption = (
                f"The best of many {noun} always looks good, so the leaders are patched again on pairs that played no "
                "part in finding them. Denoising gives the base the source's activation, and noising does the reverse. "
                f"Effects need not add up to the whole. {sample_sizes(table, 'test pairs')}."
            )
            yield Figure(f"task-{noun.lower()}", f"The leading {noun} on fresh pairs", caption, table, chart)
        if site == "head":
            yield from _map(record)


def _map(record: Record) -> Iterator[Figure]:
    rows = effects(record, "task_effects", site="head")
    if rows.empty:
        return
    # Each group's search numbers its pairs from zero.
    rows = rows.assign(pair=rows.groupby(["group", "pair"]).ngroup())
    if (table := shares_by(rows, ["component", "layer", "head"])).empty:
        return
    table = table.join(rows.groupby("component")["exact"].all(), on="component")
    caption = f"Every head, as the mean of both directions. {sample_sizes(table, 'finding pairs')}."
    if not table["exact"].all():
        caption += " Boxed cells were patched exactly in every search; the rest hold gradient estimates."
    yield Figure("task-map", "The map of all heads", caption, table, share_map(table, "layer", "head", ["component"]))


def summary(record: Record) -> dict[str, Any]:
    among = list(dict.fromkeys([ALL, *groups(record)]))
    return {
        "top_heads": {group: confirmed(record, "head", group) for group in among},
        "opposing_heads": {group: confirmed(record, "head", group, opposing=True) for group in among},
        "top_mlps": confirmed(record, "mlp"),
        "top_neurons": confirmed(record, "neuron"),
    }


EXPERIMENT = Experiment(
    name="task-parts",
    title="Parts",
    question="Which heads, MLPs and neurons carry it?",
    tables=("task_effects", "task_tests"),
    needs=("task_behaviour",),
    only_if=studied_groups,
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    summary=summary,
)
