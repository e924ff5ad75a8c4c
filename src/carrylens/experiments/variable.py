"""Which is the smallest subspace whose swap gives the base the source's value of a variable?

1. A gradient nominates sites, and a short fit of each is scored on the tuning set.
2. At the best, short fits try larger and smaller ranks, and the smallest that is nearly as good as the best is taken.
3. That rank is fitted afresh and tested, beside controls, since a learned subspace can fit nearly anything.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil, log
from typing import Any

import numpy as np
import pandas as pd
from pandas import DataFrame

import carrylens
from carrylens import (
    CarrylensError,
    Check,
    Component,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    NoEvidence,
    Record,
    Source,
    Subspace,
    Task,
    dots,
    sample_sizes,
    summarise,
)

experiment = Experiment("variable", "Variable", "Does a subspace hold the variable?")

ITSELF = "the subspace"
NOTHING = "no swap"
RANDOM = "a random subspace"
SHUFFLED = "a fit to shuffled targets"
WHOLE = "the whole state"
COPYING = "the source itself"
UNTRAINED = "a fit on random weights"
NATURAL = "only where texts vary"
MEANS = "a difference of means"
IDLE = "swaps that should change nothing"
BEFORE_IDLE = "the same bases, with no swap"
REAL = "the real text, for its own answer"
CONTROLS = (NOTHING, COPYING, WHOLE, RANDOM, SHUFFLED, UNTRAINED)

# More than this share of the swaps must give their target.
HOLDS_IT = 0.6
# A subspace must lead each control by so much, and may lose so much to idle swaps or to the real text.
_MARGIN = 0.2
_NOT_DORMANT = 0.5
# A site or a rank is nearly as good as the best if it is within so much of it.
_NEARLY = 0.05
# A residual has the variable once it is expected to gain this share of what the best one does.
_ARRIVED = 0.75
_NOMINATED_AT = 8
# A gradient can misorder sites, so this many more are tried while none holds the variable.
_RUNNERS_UP = 3
_PAIRS = {"find": 512, "tune": 128}


def _task(study: Source, split: str) -> Task:
    return study.draw(split, _PAIRS.get(split, study.sizes["count"]))


def _swaps(study: Source, task: Task, site: str | None, like: Any = None, model: Any = None) -> Any:
    at: Any = study.sizes["at"]
    at = at if isinstance(at, str) else tuple(at)
    return carrylens.Interchanges(model or study.model, task, at, [site] if site else [], like)


def _recorded(study: Source, split: str, site: str | None) -> Any:
    """Return a set's pairs, recorded at a site or at all. Another variable's search may have the same texts."""
    earlier = study.memo.setdefault(f"interchanges {split}", {})
    if (what := study.sizes["what"]) not in earlier:
        earlier[what] = _swaps(study, _task(study, split), site, next(iter(earlier.values()), None))
    return earlier[what]


def _allowed(finding: Any, site: str, ranks: Sequence[int]) -> list[int]:
    if not (allowed := [rank for rank in ranks if rank <= finding.width(site)]):
        raise CarrylensError(
            f"{site} is only {finding.width(site)} wide, so it has no rank {ranks[0]}. Give a smaller --rank."
        )
    return allowed


def _tried(study: Source, recorded_at: str | None, site: str, rank: int, steps: int) -> DataFrame:
    """Return the outcomes of a short fit on the tuning pairs."""
    basis = _recorded(study, "find", recorded_at).fit(site, rank, ceil(steps / 2), study.seed)
    return _recorded(study, "tune", recorded_at).test(site, basis).assign(component=site, rank=rank)


@experiment.table(cost=4)
def variable_sites(study: Source, what: str, at: Any, component: str | None, ranks: list[int], steps: int) -> DataFrame:
    finding = _recorded(study, "find", component)
    finding.require_telling()
    gains = finding.nominate(_NOMINATED_AT)
    first = _worth_trying(gains)
    tables: list[DataFrame] = []
    for site in [*first, *gains.drop(first).index[:_RUNNERS_UP]]:
        if site not in first and max(table["right"].mean() for table in tables) > HOLDS_IT:
            break
        options = _allowed(finding, site, ranks)
        nearest = [min(options, key=lambda rank: abs(log(rank / likely))) for likely in finding.likely_ranks]
        tables += [_tried(study, component, site, rank, steps) for rank in dict.fromkeys(nearest)]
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


@experiment.table()
def variable_ranks(study: Source, variable_sites: DataFrame, ranks: list[int], steps: int) -> DataFrame:
    """Try ranks at the best site, until both neighbours of the rank that would be chosen have been tried."""
    site, _ = _nearly_best(variable_sites, ["component", "rank"])
    options = _allowed(_recorded(study, "find", site), site, ranks)
    rows = variable_sites[variable_sites["component"] == site]
    while True:
        rows = rows.sort_values("rank", kind="stable")
        at = options.index(_nearly_best(rows, ["rank"]))
        if not (untried := [rank for rank in options[max(0, at - 1) : at + 2] if rank not in set(rows["rank"])]):
            return rows
        rows = pd.concat([rows, _tried(study, site, site, untried[0], steps)])


def _chosen(variable_ranks: DataFrame) -> tuple[str, int]:
    """Return the site and the rank that the search chose."""
    return variable_ranks["component"].iloc[0], int(_nearly_best(variable_ranks, ["rank"]))


def _basis(subspace: DataFrame) -> np.ndarray:
    return subspace.filter(regex="^[0-9]+$").dropna(axis=1).to_numpy(np.float32)


@experiment.table(
    cost=2,
    method="With the model frozen, we fitted an orthonormal subspace by distributed alignment search, in {steps} steps "
    "of Adam. Its site and rank were chosen on a second set of pairs, and it was tested on a third.",
)
def subspace(study: Source, variable_ranks: DataFrame, steps: int) -> DataFrame:
    site, rank = _chosen(variable_ranks)
    return DataFrame(_recorded(study, "find", site).fit(site, rank, steps, study.seed, study.advance)).rename(
        columns=str
    )


@experiment.table()
def variable_tests(study: Source, variable_ranks: DataFrame, subspace: DataFrame, count: int) -> DataFrame:
    site, rank = _chosen(variable_ranks)
    basis = _basis(subspace)
    finding, testing = (_recorded(study, split, site) for split in ("find", "test"))
    swapped: dict[str, Any] = {ITSELF: basis, NOTHING: "nothing", WHOLE: "whole", RANDOM: rank}
    swapped |= {MEANS: finding.between_means(site, rank), NATURAL: finding.where_texts_vary(site, basis)}
    rows = [testing.test(site, each, study.seed).assign(swapped=name) for name, each in swapped.items()]
    task = _task(study, "test")
    others: list[tuple[Task, dict[str, Any]]] = [
        (study.idle(count), {IDLE: basis, BEFORE_IDLE: "nothing"}),
        (task.with_foils_as_targets(), {REAL: "nothing"}),
        (task.exchanged(), {COPYING: "nothing"}),
    ]
    for task, swapped in (each for each in others if each[0]):
        # The verdict says so if a control has no pairs.
        with suppress(NoEvidence):
            other = _swaps(study, task, site, testing)
            rows += [other.test(site, each).assign(swapped=name) for name, each in swapped.items()]
    return pd.concat(rows)


@experiment.table("variable_tests", key="shuffled", cost=2)
def shuffled_targets(study: Source, variable_ranks: DataFrame, steps: int) -> DataFrame:
    """Fit and test on shuffled targets. On the true ones, a fit that chanced on the real direction would count."""
    site, rank = _chosen(variable_ranks)
    finding, testing = (
        _swaps(study, _task(study, split).shuffled(study.seed), site, _recorded(study, split, site))
        for split in ("find", "test")
    )
    return testing.test(site, finding.fit(site, rank, steps, study.seed, study.advance)).assign(swapped=SHUFFLED)


@experiment.table("variable_tests", key="untrained", cost=6)
def random_weights(study: Source, variable_ranks: DataFrame, steps: int) -> DataFrame:
    site, rank = _chosen(variable_ranks)
    study.memo.clear()
    twin = study.model.with_random_weights(study.seed)
    basis = _swaps(study, _task(study, "find"), site, model=twin).fit(site, rank, steps, study.seed, study.advance)
    return _swaps(study, _task(study, "test"), site, model=twin).test(site, basis).assign(swapped=UNTRAINED)


@experiment.table(each=lambda study: [(width, width) for width in study.sizes.get("widths", ())])
def variable_widths(width: int, study: Any, variable_ranks: DataFrame, subspace: DataFrame) -> DataFrame:
    site, _ = _chosen(variable_ranks)
    return (
        _swaps(study, _task(replace(study, width=width), "test"), site).test(site, _basis(subspace)).assign(width=width)
    )


def _outcomes(run: Record, swapped: str, column: str = "right") -> pd.Series:
    """Return the outcomes of one kind of swap, of which there may be none. Runs of format 3 lack the column `top`."""
    return run.rows("variable_tests", swapped=swapped).get(column, pd.Series())


def _score(run: Record, swapped: str = ITSELF, column: str = "right") -> Estimate | None:
    return Estimate.proportion(own) if len(own := _outcomes(run, swapped, column)) else None


def _accuracy(run: Record) -> Estimate:
    return Estimate.proportion(run.some("variable_tests", swapped=ITSELF)["right"])


def _require_telling_pairs(run: Record) -> None:
    for control in (COPYING, WHOLE):
        if (share := _score(run, control)) and share.value > 1 - _MARGIN:
            raise DoesNotApply(
                f"These pairs cannot show a variable: {control} gives the target in {share.value:.0%} of them, so a "
                "subspace may hold the answer and not the variable. Let the two texts differ in other things too, so "
                "that the target is not the source's own answer, or name a site that holds more with --component."
            )


def _require_working(run: Record) -> None:
    _require_telling_pairs(run)
    if _accuracy(run).low <= HOLDS_IT:
        raise DoesNotApply("No subspace clearly swaps the variable.")


def _lead_over(run: Record, control: str) -> Check:
    own, its = (run.some("variable_tests", swapped=name)["right"] for name in (ITSELF, control))
    is_paired = control not in (COPYING, SHUFFLED, UNTRAINED)
    lead = Estimate.paired(own, its) if is_paired else _accuracy(run).minus(Estimate.proportion(its))
    return Check(f"Its lead over {control}", lead, _MARGIN)


def _is_not_dormant(run: Record) -> Check:
    nothing, natural, whole = (_outcomes(run, name).to_numpy(float) for name in (NOTHING, NATURAL, ITSELF))
    what = "Share of its gain that is left if it may use only the directions in which real texts differ"
    return Check(
        what, Estimate.ratio(natural - nothing, whole - nothing, "The subspace's gain"), _NOT_DORMANT, is_share=True
    )


def _leaves_idle_swaps_alone(run: Record) -> Check:
    if not _score(run, IDLE):
        raise DoesNotApply(
            "These pairs cannot show that a swap between equal values changes nothing, since no two test pairs have "
            "the same target and foil, and the place in both bases. Give foils, and more pairs with the same answers."
        )
    change = Estimate.paired(_outcomes(run, IDLE), _outcomes(run, BEFORE_IDLE))
    return Check("What a swap between texts of one value does to right answers", change, -_MARGIN)


@experiment.claim("variable", "A small subspace holds the variable")
def holds(run: Record, bar: float = HOLDS_IT, margin: float = _MARGIN) -> Iterator[Check]:
    """Over {bar:.0%} of swaps give their target, which is over {margin:points} more than each control does. As the top
    answer it is under {margin:points} behind the real text, and the two claims on its use are supported too.
    """
    _require_telling_pairs(run)
    yield Check("Share of the swaps that give their target", _accuracy(run), bar, is_share=True)
    yield from (_lead_over(run, control) for control in CONTROLS if _score(run, control))
    if (top := _score(run, ITSELF, "top")) and (real := _score(run, REAL, "top")):
        yield Check("How often its target is the top answer, minus the real text's rate", top.minus(real), -margin)
    if _accuracy(run).value > bar:
        yield _is_not_dormant(run)
        yield _leaves_idle_swaps_alone(run)


@experiment.claim("variable-learnt", "Training put it there")
def learnt(run: Record, margin: float = _MARGIN) -> Check:
    """It leads a fit on random weights by over {margin:points}."""
    _require_working(run)
    return _lead_over(run, UNTRAINED)


@experiment.claim("variable-used", "The model uses it by itself")
def used(run: Record, bar: float = _NOT_DORMANT) -> Check:
    """Over {bar:.0%} of the swap's gain is left if it may use only the directions in which real texts differ."""
    _require_working(run)
    return _is_not_dormant(run)


@experiment.claim("variable-alone", "It holds little else of the answer")
def alone(run: Record, margin: float = _MARGIN) -> Check:
    """Swaps that should change nothing lose under {margin:points}."""
    _require_working(run)
    return _leaves_idle_swaps_alone(run)


def _real_text(run: Record) -> Estimate | None:
    """Return how often the untouched model's top answer to a base is that base's own, where the pairs say which."""
    return _score(run, REAL, "top") or _score(run, BEFORE_IDLE, "top")


@experiment.finding
def what_was_found(run: Record, what: str, variable_ranks: DataFrame) -> Iterator[str | Finding]:
    site, rank = _chosen(variable_ranks)
    right = _accuracy(run)
    judged = experiment.claims[0].verdict(run)
    is_found = judged.verdict == "supported"
    said = f"{what.capitalize()} was {'' if is_found else 'not '}found. "
    said += f"Swapping {'one direction' if rank == 1 else f'{rank} directions'} of {site} "
    if top := _score(run, ITSELF, "top"):
        said += f"makes the predicted answer the top one in {top.percent()} of {top.n} test pairs."
    else:
        said += f"favours the predicted answer in {right.percent()} of {right.n} test pairs."
    if real := _real_text(run):
        said += f" A real text's own answer is the top one in {real.percent()}."
    if _score(run, REAL):
        said += f" After the swap, the predicted answer beats the foil in {right.percent()}."
    failed = [own for own, check in zip(judged.evidence, judged.checks, strict=False) if check.outcome != "supported"]
    yield Finding(said if is_found else f"{said} {(failed or judged.evidence)[0]}", right)
    controls = "; ".join(f"{name}, {share.value:.0%}" for name in CONTROLS if (share := _score(run, name)))
    yield f"Beside the subspace's {right.value:.0%}, the controls give: {controls}."
    yield f"With no fit, a difference of means gives {_outcomes(run, MEANS).mean():.0%}."


@experiment.finding
def at_other_widths(variable_widths: DataFrame) -> str:
    listed = (
        f"{Estimate.proportion(own).percent()} at width {width}"
        for width, own in variable_widths.groupby("width")["right"]
    )
    return f"With no new fit, it gives {', '.join(listed)}."


@experiment.figure
def tests_and_trials(run: Record, variable_tests: DataFrame) -> Iterator[Figure]:
    title = "swaps that give their target"
    table = summarise(variable_tests, ["swapped"], "right")
    caption = (
        "Only the subspace was fitted, and the model was frozen. A swap gives its target if that whole answer beats "
        "every foil, or without foils is the top answer. For the real text, and for swaps that should change nothing, "
        f"the target is the base's own answer. {sample_sizes(table, 'test pairs')}."
    )
    yield Figure("variable", "The subspace beside its controls", caption, table, dots(table, "swapped", None, title))
    for name, heading in (("sites", "The sites that were tried"), ("ranks", "The ranks at the best site")):
        table = summarise(run.some(f"variable_{name}"), ["component", "rank"], "right")
        chart = dots(table.assign(rank="rank " + table["rank"].astype(str)), "component", "rank", title)
        yield Figure(f"variable-{name}", heading, f"{sample_sizes(table, 'tuning pairs')}.", table, chart)


@experiment.json
def figures_of_the_subspace(run: Record, variable_ranks: DataFrame, variable_tests: DataFrame) -> dict[str, Any]:
    site, rank = _chosen(variable_ranks)
    accuracy, low, high, n = _accuracy(run)
    rows = run.rows("variable_widths")
    top = _score(run, ITSELF, "top")
    real = _real_text(run)
    return {
        "found": experiment.claims[0].verdict(run).verdict == "supported",
        **{"component": site, "rank": rank, "accuracy": accuracy, "low": low, "high": high, "n": n},
        "top_answer": top and top._asdict(),
        "real_text": real and real._asdict(),
        "controls": variable_tests.groupby("swapped", sort=False)["right"].mean().drop(ITSELF).to_dict(),
        "widths": rows.groupby("width")["right"].mean().rename(str).to_dict() if len(rows) else {},
    }


@experiment.file
def subspace_file(run: Record, variable_ranks: DataFrame, subspace: DataFrame) -> dict[str, bytes]:
    manifest = run.manifest
    assert manifest.identity
    found = Subspace(_chosen(variable_ranks)[0], _basis(subspace), manifest.model.name, manifest.identity)
    return {"subspace.safetensors": found.to_bytes()}
