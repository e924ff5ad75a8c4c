"""Where is each variable? This search reads only the finding and the tuning pairs.

For a subspace, a gradient nominates sites, and each gets a fit. At the best site, larger and smaller ranks are fitted,
and the smallest that is nearly as good as the best is taken. For heads or neurons, a mask nominates a set, and every
part that the others can do without is dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from math import log
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import (
    CarrylensError,
    Component,
    Experiment,
    Figure,
    Record,
    VariableSource,
    dots,
    sample_sizes,
    summarise,
)

experiment = Experiment("variable-search", "Search", "Where was it looked for?")
# A site or a rank is nearly as good as the best if it is within so much of it.
_NEARLY = 0.05
# A residual has the variable once it is expected to gain this share of what the best one does.
_ARRIVED = 0.75
_NOMINATED_AT = 8
# A gradient can misorder sites, so this many more are tried while none is good enough.
_RUNNERS_UP = 3
_GOOD_ENOUGH = 0.6
_MOST_MASK_STEPS = 45


def _each_variable(*kinds: str) -> Callable[..., list[tuple[str, str]]]:
    return lambda variables, within: [(name.lower(), name) for name in variables if within in kinds]


def _allowed(study: VariableSource, variable: str, site: str, ranks: Sequence[int]) -> list[int]:
    width = study.recorded(variable, "find").width(site)
    if not (allowed := [rank for rank in ranks if rank <= width]):
        raise CarrylensError(f"{site} is only {width} wide, so it has no rank {ranks[0]}. Give a smaller --rank.")
    return allowed


def _fitted(study: VariableSource, variable: str, site: str, rank: int, steps: int) -> Any:
    if (key := ("fit", variable, site, rank)) not in study.memo:
        finding, tuning = (study.recorded(variable, split) for split in ("find", "tune"))
        study.memo[key] = finding.fit(site, rank, tuning, steps, study.seed)
    return study.memo[key]


def _tried(study: VariableSource, variable: str, site: str, rank: int, steps: int) -> DataFrame:
    """Return the outcomes of a fit on the tuning pairs."""
    rows = study.recorded(variable, "tune").test([_fitted(study, variable, site, rank, steps)])
    return rows.assign(variable=variable, component=site, rank=rank)


@experiment.table(each=_each_variable("subspace"), cost=6)
def variable_sites(
    variable: str, study: VariableSource, at: Any, component: str | None, ranks: list[int], steps: int
) -> DataFrame:
    study.require_searchable(variable)
    gains = study.recorded(variable, "find").nominate(_NOMINATED_AT)
    # A variable of so many values needs at most one direction fewer. A file of pairs does not say how many it has.
    values = study.swaps(variable, "find").columns.get("value")
    likely_ranks = (1, _NOMINATED_AT) if values is None else [max(1, values.nunique() - 1)]
    first = _worth_trying(gains)
    tables: list[DataFrame] = []
    for site in [*first, *gains.drop(first).index[:_RUNNERS_UP]]:
        if site not in first and max(table["right"].mean() for table in tables) > _GOOD_ENOUGH:
            break
        options = _allowed(study, variable, site, ranks)
        nearest = [min(options, key=lambda rank: abs(log(rank / likely))) for likely in likely_ranks]
        tables += [_tried(study, variable, site, rank, steps) for rank in dict.fromkeys(nearest)]
    return pd.concat(tables)


def _worth_trying(gains: pd.Series) -> list[str]:
    """Return the first residual that has the variable, since later ones may mix it with others, and each other kind's
    best.
    """
    parts = {name: Component.parse(name) for name in gains.index}
    best = gains.groupby(lambda name: parts[name].site, sort=False).idxmax()
    arrived = [
        name
        for name, part in parts.items()
        if part.site == "residual" and gains[name] >= _ARRIVED * gains[best["residual"]]
    ]
    if arrived:
        best["residual"] = min(arrived, key=lambda name: parts[name].layer)
    return sorted(best, key=lambda name: parts[name].site != "residual")


def _nearly_best(trials: DataFrame, by: list[str]) -> Any:
    """Return the first of the trials' groups that is nearly as good as the best."""
    scores = trials.groupby(by, sort=False)["right"].mean()
    return scores.index[scores >= scores.max() - _NEARLY][0]


@experiment.table(each=_each_variable("subspace"), cost=4)
def variable_ranks(
    variable: str, study: VariableSource, variable_sites: DataFrame, ranks: list[int], steps: int
) -> DataFrame:
    """Try ranks at the best site, until both neighbours of the rank that would be chosen have been tried."""
    trials = variable_sites[variable_sites["variable"] == variable]
    site, _ = _nearly_best(trials, ["component", "rank"])
    options = _allowed(study, variable, site, ranks)
    rows = trials[trials["component"] == site]
    while True:
        rows = rows.sort_values("rank", kind="stable")
        at = options.index(_nearly_best(rows, ["rank"]))
        if not (untried := [rank for rank in options[max(0, at - 1) : at + 2] if rank not in set(rows["rank"])]):
            return rows
        rows = pd.concat([rows, _tried(study, variable, site, untried[0], steps)])


@experiment.table(
    each=_each_variable("subspace"),
    cost=0.1,
    method="With the model frozen, we fitted an orthonormal subspace by distributed alignment search, among "
    "the directions that hold 99.9% of the variance between texts, for at most {steps} steps of Adam. A second set "
    "of pairs chose its site, its rank and when to stop, and it was tested on a third.",
)
def subspace(variable: str, study: VariableSource, variable_ranks: DataFrame, steps: int) -> DataFrame:
    trials = variable_ranks[variable_ranks["variable"] == variable]
    found = _fitted(study, variable, trials["component"].iloc[0], int(_nearly_best(trials, ["rank"])), steps)
    return DataFrame(found.basis).rename(columns=str).assign(variable=variable)


@experiment.table(
    each=_each_variable("heads", "neurons", "features"),
    cost=6,
    method="With the model frozen, a sigmoid mask nominated {within} to swap. On a second set of pairs, we dropped "
    "parts while the target's mean probability stayed within a point of its best. The rest were swapped whole, and "
    "tested on a third set.",
)
def variable_parts(variable: str, study: VariableSource, at: Any, within: str, steps: int) -> DataFrame:
    study.require_searchable(variable)
    finding, tuning = (study.recorded(variable, split) for split in ("find", "tune"))
    parts = finding.choose(within.removesuffix("s"), tuning, min(steps, _MOST_MASK_STEPS), study.seed, study.advance)
    return DataFrame({"variable": variable, "part": parts})


@experiment.figure
def trials(run: Record) -> Iterator[Figure]:
    for name, heading in (("sites", "The sites that were tried"), ("ranks", "The ranks at the best site")):
        rows = run.some(f"variable_{name}")
        panel = "variable" if "variable" in rows else None
        table = summarise(rows, [*filter(None, [panel]), "component", "rank"], "right")
        shown = table.assign(rank="rank " + table["rank"].astype(str))
        chart = dots(shown, "component", "rank", "swaps that give their target", panel=panel)
        yield Figure(f"variable-{name}", heading, f"{sample_sizes(table, 'tuning pairs')}.", table, chart)


@experiment.file
def subspace_files(run: Record, subspace: DataFrame) -> dict[str, bytes]:
    names = VariableSource.names(run)
    stems = {name: name if len(names) > 1 else "subspace" for name in names}
    return {f"{stem}.safetensors": VariableSource.located(run, name)[0].to_bytes() for name, stem in stems.items()}
