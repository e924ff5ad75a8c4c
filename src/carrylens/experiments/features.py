"""Do a sparse dictionary's features carry the answer, and do they do so better than the layer's neurons?

Both are screened on finding pairs, at all positions, and their leaders are patched on fresh ones. Most features never
fire, so the random ones are drawn from those that do. What the dictionary leaves out is patched too, as its error.
"""

import random
from collections.abc import Iterator
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Component,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    Record,
    Source,
    Task,
    dots,
    sample_sizes,
    summarise,
)

experiment = Experiment("features", "Features", "Which features carry it?", needs_skill=True)
_SITES = ("feature", "neuron")
_LEADERS = 5
_DRAWS = 5
_TEXTS_READ = 16


def _each_site(study: Source) -> list[tuple[str, str]]:
    return [(site, site) for site in _SITES if study.has_dictionary]


@experiment.table(
    each=_each_site,
    cost=4,
    method="A sparse dictionary's features, and the neurons of the same layer, were screened at all positions. A "
    "patch of a feature kept the dictionary's error.",
)
def feature_effects(site: str, study: Source, pairs: int, candidates: int) -> DataFrame:
    layers = tuple(study.model.dictionary_layers)
    return study.patch(study.draw("find", pairs), site=site, layers=layers, where="all", candidates=candidates)


def _leaders(run: Record, site: str) -> list[str]:
    return Heads.ranking(run.some("feature_effects", site=site))[:_LEADERS]


def _firing(study: Source, task: Task) -> list[str]:
    recorded = study.model.record(task.select(range(min(len(task), _TEXTS_READ))), "L*F*", at="all")
    fired = {name: own[:, 1:].nan_to_num().any(0).any(0).nonzero()[:, 0] for name, own in recorded.items()}
    return [name.replace("*", str(int(index))) for name, indices in fired.items() for index in indices]


@experiment.table(
    each=_each_site,
    cost=4,
    method="The five leaders of each kind were patched on fresh pairs, alone and together, beside random ones.",
)
def feature_tests(site: str, study: Source, run: Record, pairs: int) -> DataFrame:
    task = study.draw("test", pairs)
    leaders = _leaders(run, site)
    groups = {"alone": [[part] for part in leaders], "together": [leaders], "random": study.others(leaders)[:_DRAWS]}
    if site == "feature":
        others = [part for part in _firing(study, task) if part not in leaders]
        rng = random.Random(study.seed)
        groups["random"] = [rng.sample(others, min(len(others), len(leaders))) for _ in range(_DRAWS)]
        groups["error"] = [[str(Component("error", layer)) for layer in study.model.dictionary_layers]]
    kinds = {" ".join(group): kind for kind, own in reversed(groups.items()) for group in own if group}
    rows = study.patch(task, list(kinds), site=site, where="all")
    return rows.assign(kind=rows["component"].map(kinds), of=site)


def reliable(run: Record, site: str) -> list[str]:
    """Return the leaders that held up on fresh pairs, by the rule for a head."""
    rows = run.some("feature_tests", of=site)
    return [part for part in _leaders(run, site) if run.heads.holds_up(rows[rows["component"] == part], _LEADERS)]


def _share(run: Record, site: str, **which: str) -> Estimate:
    return Estimate.of_whole(run.some("feature_tests", of=site, **which))


@experiment.finding
def confirmed(run: Record) -> Iterator[Finding]:
    listed = ", ".join(
        f"{part} ({_share(run, 'feature', component=part).percent()})" for part in reliable(run, "feature")
    )
    held = f"These features held up on fresh pairs, each with its share of the whole change: {listed}."
    yield Finding(held if listed else "No feature held up on fresh pairs.", figure="features")
    features, neurons = (_share(run, site, kind="together") for site in _SITES)
    yield Finding(
        f"Together, the leading features move {features.percent()} of the change, and as many neurons of the same "
        f"layer {neurons.percent()}. The dictionary's error, which no feature holds, moves "
        f"{_share(run, 'feature', kind='error').percent()}.",
        features,
        # Features lead a page only if they beat the fair baseline.
        weight=5 if features.low > max(0, neurons.high) else 1,
    )
    yield Finding(f"Random features that fire on these texts move {_share(run, 'feature', kind='random').percent()}.")


@experiment.figure
def beside_the_neurons(feature_tests: DataFrame) -> Figure:
    names = {"together": "the leaders together", "random": "as many random ones", "error": "the dictionary's error"}
    rows = feature_tests.assign(patched=feature_tests["kind"].map(names).fillna(feature_tests["component"]))
    ordered = pd.concat(rows[rows["kind"] == kind] for kind in ("alone", *names))
    table = summarise(ordered.assign(of=ordered["of"] + "s"), ["of", "patched"], "effect", Estimate.of_whole)
    caption = (
        "Each is patched at all positions. The neurons of the same layer are the fair baseline, since they need no "
        f"dictionary. {sample_sizes(table, 'test pairs')}."
    )
    chart = dots(table, "patched", None, "share of the whole change", shares=False, rule=0, panel="of")
    return Figure("features", "The leading features, beside neurons", caption, table, chart)


@experiment.json
def top_features(run: Record) -> dict[str, Any]:
    return {"top_features": reliable(run, "feature")}
