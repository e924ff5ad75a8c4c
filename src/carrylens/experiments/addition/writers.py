"""Where does each variable first appear at the last token, and which heads and neurons write it?"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from carrylens.arithmetic.interchange import VARIABLES, VariableName, in_words
from carrylens.arithmetic.sampling import Split, both_kinds
from carrylens.evidence.claims import Check, Claim, DoesNotApply, share_of
from carrylens.evidence.intervals import paired, shares_of_the_whole, summarise
from carrylens.evidence.record import Record
from carrylens.evidence.variables import SEARCHED, found_variables, leading_writers, rows_once_found
from carrylens.experiments.settings import FEWEST_SWAPS, StudySettings
from carrylens.experiments.units import ALGORITHM, REACH, once_found
from carrylens.experiments.variable_settings import FITTED_WIDTH
from carrylens.report.drawing import Figure, about, curves, dots, sample_sizes
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work
from carrylens.sites import Component

if TYPE_CHECKING:
    from carrylens.tasks.task import Task

_LEADERS = {"head": 4, "neuron": 8}
# The layers up to the variable's own that each get a fit, and the steps of each.
_LAYERS_FITTED = 4
_STEPS = 20


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    def pairs(work: Work, name: VariableName, split: Split, sources: int = 1) -> Task:
        problems = both_kinds(1, sizes.pairs, split, study.seed, FITTED_WIDTH, group=study.group)
        return work.model.sums.interchanges(name, problems, sources, study.seed)

    def layers(name: VariableName, work: Work) -> pd.DataFrame:
        """The residuals up to the variable's own. A block's output stands for the residual that it writes to."""
        found = found_variables(work.record)[name]
        top = found.part.layer
        sites = [Component("residual", layer) for layer in range(top, max(-1, top - _LAYERS_FITTED), -1)]
        names = list(map(str, sites))
        finding = work.model.interchanges(pairs(work, name, "find", 8), components=names)
        testing = work.model.interchanges(pairs(work, name, "test"), components=[*names, found.component])
        own_layer = top if found.part.site == "residual" else top + 1
        tables = [testing.test(found.component, found.basis).assign(layer=own_layer)]
        for site, component in zip(sites, names, strict=True):
            if site != found.part:
                basis = finding.fit(component, found.rank, _STEPS, study.seed, start=found.basis)
                tables.append(testing.test(component, basis).assign(layer=site.layer))
        return pd.concat(tables).assign(variable=name)

    def write(name: VariableName, work: Work) -> pd.DataFrame:
        found = found_variables(work.record)[name]
        finding = work.model.writers(pairs(work, name, "find"), found)
        testing = work.model.writers(pairs(work, name, "test"), found)
        tables = []
        for site, count in _LEADERS.items():
            leaders = finding.nominate(site, count)
            others = _others_of_their_layers(leaders, work, study.seed)
            groups = [("alone", [part]) for part in leaders] + [("together", leaders), ("random", others)]
            tables += [
                testing.patch(parts).assign(site=site, how=how, parts=" ".join(map(str, parts)))
                for how, parts in groups
                if parts
            ]
        return pd.concat(tables).assign(variable=name)

    for name in VARIABLES:
        what = in_words(name)
        cost = 25 * sizes.pairs
        if REACH in study.parts:
            label = f"Finding where {what} appears"
            yield once_found(Unit("variable_layers", partial(layers, name), key=name, label=label, cost=2 * cost), name)
        yield once_found(
            Unit("writers", partial(write, name), key=name, label=f"Finding what writes {what}", cost=cost), name
        )


def _others_of_their_layers(leaders: Sequence[Component], work: Work, seed: int) -> list[Component]:
    rng = random.Random(seed)
    drawn: list[Component] = []
    for part in leaders:
        beside = (part._replace(head=at) for at in range(work.model.sums.width(part.site, part.layer)))
        pool = [each for each in beside if each not in (*leaders, *drawn)]
        drawn += rng.sample(pool, min(1, len(pool)))
    return drawn


def _by_layer(record: Record, name: VariableName) -> dict[int, pd.Series]:
    rows = record.rows("variable_layers", variable=name)
    return {} if rows.empty else {int(layer): own for layer, own in rows.groupby("layer")["right"]}


def _steepest(by_layer: dict[int, pd.Series]) -> int | None:
    """The layer that adds most between its input and the next one's."""
    rises = {at: by_layer[at + 1].mean() - own.mean() for at, own in by_layer.items() if at + 1 in by_layer}
    return max(rises, key=rises.__getitem__, default=None)


def figures(record: Record) -> Iterator[Figure]:
    if not (rows := record.rows("variable_layers")).empty:
        yield _layers_figure(rows)
    if not (rows := record.rows("writers")).empty:
        yield from _writers_figure(rows)


def _layers_figure(rows: pd.DataFrame) -> Figure:
    rows = rows.assign(variable=rows["variable"].map(in_words))
    table = summarise(rows.sort_values("layer", kind="stable"), ["variable", "layer"], "right")
    caption = (
        "The last point is the subspace that was found. Each earlier one is a subspace of that rank in the last "
        f"token's input to a layer, fitted from it for {_STEPS} steps. {sample_sizes(table, 'test pairs')}."
    )
    chart = curves(table, "layer", "variable", "swaps that give their target")
    return Figure("variable-layers", "Where each variable appears", caption, table, chart)


def _writers_figure(rows: pd.DataFrame) -> Iterator[Figure]:
    sets = rows["site"] + "s " + rows["how"].replace({"random": "drawn at random"})
    rows = rows.assign(part=rows["parts"].where(rows["how"] == "alone", sets), variable=rows["variable"].map(in_words))
    if not (table := shares_of_the_whole(rows, ["variable", "site", "part"])).empty:
        caption = (
            "Each part takes the source's output at the last token, and the variable's coordinates are read. A head's "
            f"share includes what it does through later neurons. {sample_sizes(table, 'fresh test pairs')}."
        )
        table = table.sort_values(["variable", "site", "value"], ascending=[True, True, False])
        chart = dots(table, "part", "site", "share of the variable's change", shares=False, rule=0, panel="variable")
        yield Figure("writers", "What writes each variable", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    for name in found_variables(record):
        what = in_words(name)
        if (at := _steepest(by_layer := _by_layer(record, name))) is not None:
            before, after = (by_layer[layer].mean() for layer in (at, at + 1))
            yield (
                f"For {what}, the largest step is in layer {at}: a swap works in {before:.0%} of pairs before it, and "
                f"in {after:.0%} after it."
            )
        for site in _LEADERS:
            if found := leading_writers(record, name, site):
                parts, share = found
                yield about("writers", f"The {site}s {', '.join(parts)} together write {share.percent()} of {what}.")


def _appears(name: VariableName, record: Record) -> list[Check]:
    rows_once_found(record, "variable_layers", name, variable=name)
    if (at := _steepest(by_layer := _by_layer(record, name))) is None:
        raise DoesNotApply("No layer lies below it.")
    rise = paired(by_layer[at + 1], by_layer[at], len(by_layer) - 1)
    return [Check(f"What layer {at} adds to the swaps that give their target", rise, 0.2)]


def _few_write(name: VariableName, record: Record) -> list[Check]:
    rows = rows_once_found(record, "writers", name, variable=name, site="head")
    found, drawn = (rows[rows["how"] == how].reset_index() for how in ("together", "random"))
    if drawn.empty:
        raise DoesNotApply("Their layers have no other heads to compare them with.")
    share = share_of(record, found["effect"] - drawn["effect"], found["whole"], "The variable's change")
    return [Check("Share of its change that the leading heads make, beyond random ones", share, 0.5, is_share=True)]


def _claims(name: VariableName) -> list[Claim]:
    what = in_words(name)
    return [
        Claim(
            f"{name}-appears",
            f"One layer does much to form {what}",
            partial(_appears, name),
            rule="The steepest layer adds over 20 points to the swaps that work.",
        ),
        Claim(
            f"{name}-writers",
            f"A few heads write most of {what}",
            partial(_few_write, name),
            figure="writers",
            rule="Four heads make over half of its change, beyond random ones.",
        ),
    ]


EXPERIMENT = Experiment(
    name="writers",
    title="Writers",
    question="Where do the variables come from?",
    tables=("variable_layers", "writers"),
    needs=SEARCHED,
    parts=ALGORITHM,
    sizes=lambda study: {"pairs": max(study.swaps // 4, FEWEST_SWAPS // 2)},
    units=units,
    figures=figures,
    findings=findings,
    claims=[claim for name in VARIABLES for claim in _claims(name)],
)
