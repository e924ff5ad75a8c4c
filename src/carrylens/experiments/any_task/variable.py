"""Which is the smallest subspace whose swap gives the base the source's value of a variable?

1. A gradient nominates sites, and a short fit of each is scored on the tuning set.
2. At the best, one fit serves all ranks, and the smallest that is nearly as good as the best is taken.
3. That rank is fitted afresh and tested, beside controls, since a learned subspace can fit nearly anything.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from carrylens.errors import CarrylensError
from carrylens.evidence.claims import Check, Claim, NoEvidence, share_of, some
from carrylens.evidence.intervals import Estimate, difference, paired, proportion, summarise
from carrylens.evidence.record import Record
from carrylens.evidence.verdicts import verdict
from carrylens.experiments.variable_settings import SetName, VariableSettings
from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work
from carrylens.sites import Component
from carrylens.variables.subspace import FILE, Subspace

if TYPE_CHECKING:
    from carrylens.model.variables import Interchanges

# A residual has the variable once it is expected to gain this share of what the best one does.
_ARRIVED = 0.75
_NOMINATED_AT = 8
# A rank is nearly as good as the best if it is within so much of it.
_NEARLY = 0.03
_ITSELF = "the subspace"
_NOTHING = "no swap"
_WHOLE = "the whole state"
_RANDOM = "a random subspace"
_MEANS = "a difference of means"
_SHUFFLED = "a fit to shuffled targets"
_UNTRAINED = "a fit on random weights"
_NATURAL = "only where texts vary"
_IDLE = "swaps that should change nothing"
_BEFORE_IDLE = "the same bases, with no swap"


def sizes(study: VariableSettings) -> dict[str, Any]:
    at = study.at if isinstance(study.at, str) else list(study.at)
    return {
        "what": study.what,
        "at": at,
        "component": study.component,
        "ranks": list(study.ranks),
        "steps": study.steps,
    }


def units(sizes: Sizes, study: VariableSettings) -> Iterator[Unit]:
    def recorded(work: Work, name: SetName) -> Interchanges:
        """Once the site is chosen, it alone is recorded."""
        if (key := f"interchanges {name}") not in work.memo:
            known = (
                [_site(work.record)] if "variable_sites" in set(work.tables) else list(filter(None, [study.component]))
            )
            work.memo[key] = work.model.interchanges(study.draw(work.model, name), study.at, known)
        return work.memo[key]

    def tried(work: Work, site: str, steps: int) -> pd.DataFrame:
        finding = recorded(work, "find")
        if not (ranks := [rank for rank in study.ranks if rank <= finding.width(site)]):
            raise CarrylensError(
                f"{site} is only {finding.width(site)} wide, so it has no rank {study.rank}. Give a smaller --rank."
            )
        basis = finding.fit(site, ranks, steps, study.seed)
        tuning = recorded(work, "tune")
        return pd.concat(tuning.test(site, basis[:, :rank]).assign(component=site, rank=rank) for rank in ranks)

    def sites(work: Work) -> pd.DataFrame:
        finding = recorded(work, "find")
        finding.require_telling()
        leaders = _worth_trying(finding.nominate(_NOMINATED_AT))
        return pd.concat(tried(work, site, max(1, study.steps // 4)) for site in leaders)

    def fit(work: Work) -> pd.DataFrame:
        site = _site(work.record)
        basis = recorded(work, "find").fit(site, [_rank(work.record)], study.steps, study.seed, work.advance)
        return pd.DataFrame(basis).rename(columns=str)

    def cheap_tests(work: Work) -> pd.DataFrame:
        site = _site(work.record)
        basis = _basis(work.record)
        finding = recorded(work, "find")
        swapped: dict[str, Any] = {_ITSELF: basis, _NOTHING: "nothing", _WHOLE: "whole", _RANDOM: basis.shape[1]}
        swapped[_MEANS] = finding.between_means(site, basis.shape[1])
        swapped[_NATURAL] = finding.where_texts_vary(site, basis)
        rows = [
            recorded(work, "test").test(site, each, study.seed).assign(swapped=name) for name, each in swapped.items()
        ]
        if study.draw(work.model, "idle"):
            rows.append(recorded(work, "idle").test(site, basis).assign(swapped=_IDLE))
            rows.append(recorded(work, "idle").test(site, "nothing").assign(swapped=_BEFORE_IDLE))
        return pd.concat(rows)

    def shuffled(work: Work) -> pd.DataFrame:
        site = _site(work.record)
        basis = (
            recorded(work, "find")
            .shuffled(study.seed)
            .fit(site, [_rank(work.record)], study.steps, study.seed, work.advance)
        )
        return recorded(work, "test").test(site, basis).assign(swapped=_SHUFFLED)

    def untrained(work: Work) -> pd.DataFrame:
        site = _site(work.record)
        work.memo.clear()
        twin = work.model.with_random_weights(study.seed)
        finding = twin.interchanges(study.draw(work.model, "find"), study.at, [site])
        basis = finding.fit(site, [_rank(work.record)], study.steps, study.seed, work.advance)
        testing = twin.interchanges(study.draw(work.model, "test"), study.at, [site])
        return testing.test(site, basis).assign(swapped=_UNTRAINED)

    def at_width(width: int, work: Work) -> pd.DataFrame:
        site = _site(work.record)
        testing = work.model.interchanges(study.draw(work.model, width), study.at, [site])
        return testing.test(site, _basis(work.record)).assign(width=width)

    def ranks(work: Work) -> pd.DataFrame:
        return tried(work, _site(work.record), study.steps if len(study.ranks) > 1 else 1)

    chosen = ("variable_sites", "variable_ranks", "subspace")
    yield Unit("variable_sites", sites, label="Searching the sites", cost=4500, reads=())
    yield Unit("variable_ranks", ranks, label="Searching the ranks", cost=1800, reads=chosen)
    yield Unit("subspace", fit, label="Fitting the subspace", cost=1500, reads=chosen)
    yield Unit("variable_tests", cheap_tests, label="Testing the subspace", cost=2500, reads=chosen)
    yield Unit("variable_tests", shuffled, key="shuffled", label="Fitting shuffled targets", cost=1500, reads=chosen)
    yield Unit("variable_tests", untrained, key="untrained", label="Fitting random weights", cost=4500, reads=chosen)
    for width in study.widths:
        label = f"Testing at width {width}"
        yield Unit(
            "variable_widths", partial(at_width, width), key=str(width), label=label, cost=400 * width, reads=chosen
        )


def _worth_trying(gains: pd.Series) -> list[str]:
    """The best of each kind, and the first residual that has the variable: later ones may mix it with others."""
    parts = {name: Component.parse(name) for name in gains.index}
    best = gains.groupby(lambda name: parts[name].site, sort=False).idxmax()
    arrived = [
        name
        for name, part in parts.items()
        if part.site == "residual" and gains[name] >= _ARRIVED * gains[best["residual"]]
    ]
    return list(dict.fromkeys([*sorted(arrived, key=lambda name: parts[name].layer)[:1], *best]))


def _site(record: Record) -> str:
    scores = record.tables["variable_sites"].groupby(["component", "rank"], sort=False)["right"].mean()
    return str(scores.idxmax()[0])


def _rank(record: Record) -> int:
    scores = record.tables["variable_ranks"].groupby("rank")["right"].mean()
    return int(scores.index[scores >= scores.max() - _NEARLY][0])


def _basis(record: Record) -> np.ndarray:
    return record.tables["subspace"].to_numpy(np.float32)


def _right(record: Record, swapped: str) -> pd.Series:
    return some(record.rows("variable_tests", swapped=swapped), f"test of {swapped}")["right"]


def _holds(record: Record) -> Iterator[Check]:
    itself = _right(record, _ITSELF)
    yield Check("Share of the swaps that give their target", proportion(itself), 0.6, is_share=True)
    for control in (_NOTHING, _RANDOM, _SHUFFLED):
        yield Check(f"Its lead over {control}", paired(itself, _right(record, control)), 0.2)


HOLDS = Claim("variable", "A small subspace holds the variable", _holds)


def _once_found(record: Record) -> pd.Series:
    if verdict(HOLDS, record).verdict != "supported":
        raise NoEvidence("No subspace was found.")
    return _right(record, _ITSELF)


def _learnt(record: Record) -> list[Check]:
    lead = difference(proportion(_once_found(record)), proportion(_right(record, _UNTRAINED)))
    return [Check(f"Its lead over {_UNTRAINED}", lead, 0.2)]


def _used(record: Record) -> list[Check]:
    nothing = _right(record, _NOTHING).to_numpy(float)
    gains = [pd.Series(own.to_numpy(float) - nothing) for own in (_right(record, _NATURAL), _once_found(record))]
    kept = share_of(record, gains[0], gains[1], "The subspace's gain")
    return [
        Check("Share of its gain that is left without the directions that texts leave still", kept, 0.5, is_share=True)
    ]


def _alone(record: Record) -> list[Check]:
    _once_found(record)
    change = paired(_right(record, _IDLE), _right(record, _BEFORE_IDLE))
    return [Check("What a swap between texts of one value does to right answers", change, -0.2)]


CLAIMS = (
    HOLDS,
    Claim("variable-learnt", "Training put it there", _learnt),
    Claim("variable-used", "The model uses it by itself", _used),
    Claim("variable-alone", "It holds little else of the answer", _alone),
)


def _scores(record: Record) -> dict[str, Estimate]:
    rows = record.tables["variable_tests"]
    return {str(name): proportion(own) for name, own in rows.groupby("swapped", sort=False)["right"]}


def _answer(record: Record) -> str:
    what = record.manifest.sizes["what"]
    rank = _rank(record)
    directions = "one direction" if rank == 1 else f"{rank} directions"
    scores = _scores(record)
    share = f"{scores[_ITSELF].percent()} of {scores[_ITSELF].n} test pairs"
    swap = f"Swapping {directions} of {_site(record)} gives the predicted answer in {share}"
    if verdict(HOLDS, record).verdict != "supported":
        return f"{what.capitalize()} was not found. {swap}, which is not clear of the bar and the controls."
    if scores[_WHOLE].high > scores[_ITSELF].low:
        return f"{swap}. The whole state does as well, so these pairs do not tell {what} from the answer itself."
    return f"{swap}, as if {what} had been swapped."


def findings(record: Record) -> Iterator[str]:
    yield _answer(record)
    scores = _scores(record)
    controls = [name for name in (_NOTHING, _WHOLE, _RANDOM, _MEANS, _SHUFFLED, _UNTRAINED) if name in scores]
    yield f"The controls give: {'; '.join(f'{name}, {scores[name].value:.0%}' for name in controls)}."
    if verdict(CLAIMS[2], record).verdict == "contradicted":
        yield "Most of the effect needs directions that real texts hardly move, so the fit may have woken one."
    if not (rows := record.rows("variable_widths")).empty:
        listed = [f"{proportion(own).percent()} at width {width}" for width, own in rows.groupby("width")["right"]]
        yield f"With no new fit, it gives {', '.join(listed)}."


def figures(record: Record) -> Iterator[Figure]:
    title = "swaps that give their target"
    table = summarise(record.tables["variable_tests"], ["swapped"], "right")
    caption = (
        "Only the subspace was fitted, and the model was frozen. For swaps that should change nothing, the target is "
        f"the base's own answer. {sample_sizes(table, 'test pairs')}."
    )
    chart = dots(table.assign(series=""), "swapped", "series", title)
    yield Figure("variable", "The subspace beside its controls", caption, table, chart)
    for name, heading in (("sites", "The sites that were tried"), ("ranks", "The ranks at the best site")):
        table = summarise(record.tables[f"variable_{name}"], ["component", "rank"], "right")
        chart = dots(table.assign(rank="rank " + table["rank"].astype(str)), "component", "rank", title)
        yield Figure(f"variable-{name}", heading, f"{sample_sizes(table, 'tuning pairs')}.", table, chart)


def summary(record: Record) -> dict[str, Any]:
    scores = _scores(record)
    accuracy, low, high, n = scores.pop(_ITSELF)
    found = {"answer": _answer(record), "found": verdict(HOLDS, record).verdict == "supported"}
    found |= {"component": _site(record), "rank": _rank(record), "accuracy": accuracy, "low": low, "high": high, "n": n}
    rows = record.rows("variable_widths")
    widths = {} if rows.empty else {str(width): float(own.mean()) for width, own in rows.groupby("width")["right"]}
    return found | {"controls": {name: own.value for name, own in scores.items()}, "widths": widths, "top_heads": {}}


def files(record: Record) -> dict[str, bytes]:
    manifest = record.manifest
    assert manifest.identity
    return {FILE: Subspace(_site(record), _basis(record), manifest.model.name, manifest.identity).to_bytes()}


EXPERIMENT = Experiment(
    name="variable",
    title="Variable",
    question="Does a subspace hold the variable?",
    tables=("variable_sites", "variable_ranks", "subspace", "variable_tests", "variable_widths"),
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=CLAIMS,
    summary=summary,
    files=files,
)
