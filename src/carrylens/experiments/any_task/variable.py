"""Which is the smallest subspace whose swap gives the base the source's value of a variable?

1. A gradient nominates sites, and a short fit of each is scored on the tuning set.
2. At the best, short fits try larger and smaller ranks, and the smallest that is nearly as good as the best is taken.
3. That rank is fitted afresh and tested, beside controls, since a learned subspace can fit nearly anything.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import ceil, log
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.arithmetic.interchange import in_words
from carrylens.errors import CarrylensError
from carrylens.evidence import variables
from carrylens.evidence.claims import Check, Claim
from carrylens.evidence.intervals import Estimate, difference, paired, proportion, summarise
from carrylens.evidence.record import Record
from carrylens.evidence.variables import (
    HOLDS,
    ITSELF,
    NATURAL,
    NOTHING,
    RANDOM,
    SEARCHED,
    SHUFFLED,
    USED,
    is_found,
    outcomes,
)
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
# A gradient can misorder sites, so this many more are tried while none holds the variable.
_RUNNERS_UP = 3
# As a share of the steps.
_SHORT_FIT = 1 / 2
_WHOLE = "the whole state"
_MEANS = "a difference of means"
_UNTRAINED = "a fit on random weights"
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
        """Once the site is chosen, it alone is recorded. Another variable's search may have the same texts."""
        earlier = work.memo.setdefault(f"interchanges {name}", {})
        if study.what not in earlier:
            is_chosen = "variable_sites" in set(work.tables) and not work.record.rows("variable_sites").empty
            known = [variables.site(work.record)] if is_chosen else list(filter(None, [study.component]))
            like = next(iter(earlier.values()), None)
            earlier[study.what] = work.model.interchanges(study.draw(work.model, name), study.at, known, like)
        return earlier[study.what]

    def allowed(work: Work, site: str) -> list[int]:
        width = recorded(work, "find").width(site)
        if not (ranks := [rank for rank in study.ranks if rank <= width]):
            raise CarrylensError(f"{site} is only {width} wide, so it has no rank {study.rank}. Give a smaller --rank.")
        return ranks

    def tried(work: Work, site: str, rank: int) -> pd.DataFrame:
        basis = recorded(work, "find").fit(site, rank, ceil(study.steps * _SHORT_FIT), study.seed)
        return recorded(work, "tune").test(site, basis).assign(component=site, rank=rank)

    def sites(work: Work) -> pd.DataFrame:
        finding = recorded(work, "find")
        finding.require_telling()
        gains = finding.nominate(_NOMINATED_AT)
        first = _worth_trying(gains)
        tables: list[pd.DataFrame] = []
        for site in [*first, *gains.drop(first).index[:_RUNNERS_UP]]:
            if site not in first and max(table["right"].mean() for table in tables) > variables.HOLDS_IT:
                break
            options = allowed(work, site)
            nearest = [min(options, key=lambda rank: abs(log(rank / likely))) for likely in finding.likely_ranks]
            tables += [tried(work, site, rank) for rank in dict.fromkeys(nearest)]
        return pd.concat(tables)

    def ranks(work: Work) -> pd.DataFrame:
        """Until both neighbours of the rank that would be chosen have been tried."""
        site = variables.site(work.record)
        options = allowed(work, site)
        rows = work.record.rows("variable_sites", component=site)
        while True:
            at = options.index(variables.smallest_good_rank(rows))
            neighbours = options[max(0, at - 1) : at + 2]
            if not (untried := [rank for rank in neighbours if rank not in set(rows["rank"])]):
                return rows.sort_values("rank", kind="stable")
            rows = pd.concat([rows, tried(work, site, untried[0])])

    def fit(work: Work) -> pd.DataFrame:
        site = variables.site(work.record)
        basis = recorded(work, "find").fit(site, variables.rank(work.record), study.steps, study.seed, work.advance)
        return pd.DataFrame(basis).rename(columns=str)

    def cheap_tests(work: Work) -> pd.DataFrame:
        site = variables.site(work.record)
        basis = variables.directions(work.record).basis
        finding = recorded(work, "find")
        swapped: dict[str, Any] = {ITSELF: basis, NOTHING: "nothing", _WHOLE: "whole", RANDOM: basis.shape[1]}
        swapped[_MEANS] = finding.between_means(site, basis.shape[1])
        swapped[NATURAL] = finding.where_texts_vary(site, basis)
        rows = [
            recorded(work, "test").test(site, each, study.seed).assign(swapped=name) for name, each in swapped.items()
        ]
        if study.draw(work.model, "idle"):
            idle = work.model.interchanges(study.draw(work.model, "idle"), study.at, [site], recorded(work, "test"))
            rows.append(idle.test(site, basis).assign(swapped=_IDLE))
            rows.append(idle.test(site, "nothing").assign(swapped=_BEFORE_IDLE))
        return pd.concat(rows)

    def shuffled(work: Work) -> pd.DataFrame:
        site = variables.site(work.record)
        basis = (
            recorded(work, "find")
            .shuffled(study.seed)
            .fit(site, variables.rank(work.record), study.steps, study.seed, work.advance)
        )
        return recorded(work, "test").test(site, basis).assign(swapped=SHUFFLED)

    def untrained(work: Work) -> pd.DataFrame:
        site = variables.site(work.record)
        work.memo.clear()
        twin = work.model.with_random_weights(study.seed)
        finding = twin.interchanges(study.draw(work.model, "find"), study.at, [site])
        basis = finding.fit(site, variables.rank(work.record), study.steps, study.seed, work.advance)
        testing = twin.interchanges(study.draw(work.model, "test"), study.at, [site])
        return testing.test(site, basis).assign(swapped=_UNTRAINED)

    def at_width(width: int, work: Work) -> pd.DataFrame:
        site = variables.site(work.record)
        testing = work.model.interchanges(study.draw(work.model, width), study.at, [site])
        return testing.test(site, variables.directions(work.record).basis).assign(width=width)

    chosen = SEARCHED[:-1]
    fitting = 40 * study.steps
    yield Unit("variable_sites", sites, label="Searching the sites", cost=2000 + 1.2 * fitting, reads=())
    yield Unit("variable_ranks", ranks, label="Searching the ranks", cost=fitting / 2, reads=chosen)
    yield Unit("subspace", fit, label="Fitting the subspace", cost=fitting, reads=chosen)
    yield Unit("variable_tests", cheap_tests, label="Testing the subspace", cost=1200, reads=chosen)
    yield Unit("variable_tests", shuffled, key="shuffled", label="Fitting shuffled targets", cost=fitting, reads=chosen)
    if study.with_random_weights:
        yield Unit(
            "variable_tests",
            untrained,
            key="untrained",
            label="Fitting random weights",
            cost=4000 + 2 * fitting,
            reads=chosen,
        )
    for width in study.widths:
        label = f"Testing at width {width}"
        yield Unit(
            "variable_widths", partial(at_width, width), key=str(width), label=label, cost=400 * width, reads=chosen
        )


def _worth_trying(gains: pd.Series) -> list[str]:
    """The first residual that has the variable, since later ones may mix it with others, and each other kind's best."""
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


def _learnt(record: Record) -> list[Check]:
    lead = difference(proportion(variables.found_outcomes(record)), proportion(outcomes(record, _UNTRAINED)))
    return [Check(f"Its lead over {_UNTRAINED}", lead, 0.2)]


def _alone(record: Record) -> list[Check]:
    variables.found_outcomes(record)
    change = paired(outcomes(record, _IDLE), outcomes(record, _BEFORE_IDLE))
    return [Check("What a swap between texts of one value does to right answers", change, -0.2)]


CLAIMS = (
    HOLDS,
    Claim(
        "variable-learnt", "Training put it there", _learnt, rule="It leads a fit on random weights by over 20 points."
    ),
    USED,
    Claim(
        "variable-alone",
        "It holds little else of the answer",
        _alone,
        rule="Swaps that should change nothing lose under 20 points.",
    ),
)


def _scores(record: Record) -> dict[str, Estimate]:
    rows = record.rows("variable_tests")
    return {str(name): proportion(own) for name, own in rows.groupby("swapped", sort=False)["right"]}


def _answer(record: Record) -> str:
    what = in_words(record.where["variable"]) if "variable" in record.where else record.manifest.sizes["what"]
    rank = variables.directions(record).rank
    directions = "one direction" if rank == 1 else f"{rank} directions"
    scores = _scores(record)
    share = f"{scores[ITSELF].percent()} of {scores[ITSELF].n} test pairs"
    swap = f"Swapping {directions} of {variables.site(record)} gives the predicted answer in {share}"
    if not is_found(record):
        return f"{what.capitalize()} was not found. {swap}, which is not clear of the bar and the controls."
    if scores[_WHOLE].high > scores[ITSELF].low:
        return f"{swap}. The whole state does as well, so these pairs show nothing else there to tell {what} from."
    return f"{swap}, as if {what} had been swapped."


def findings(record: Record) -> Iterator[str]:
    yield _answer(record)
    scores = _scores(record)
    controls = [name for name in (NOTHING, _WHOLE, RANDOM, _MEANS, SHUFFLED, _UNTRAINED) if name in scores]
    yield f"The controls give: {'; '.join(f'{name}, {scores[name].value:.0%}' for name in controls)}."
    if variables.may_be_woken(record):
        yield "Most of the effect needs directions that real texts hardly move, so the fit may have woken one."
    if not (rows := record.rows("variable_widths")).empty:
        listed = [f"{proportion(own).percent()} at width {width}" for width, own in rows.groupby("width")["right"]]
        yield f"With no new fit, it gives {', '.join(listed)}."


def figures(record: Record) -> Iterator[Figure]:
    title = "swaps that give their target"
    table = summarise(record.rows("variable_tests"), ["swapped"], "right")
    caption = (
        "Only the subspace was fitted, and the model was frozen. For swaps that should change nothing, the target is "
        f"the base's own answer. {sample_sizes(table, 'test pairs')}."
    )
    chart = dots(table.assign(series=""), "swapped", "series", title)
    yield Figure("variable", "The subspace beside its controls", caption, table, chart)
    for name, heading in (("sites", "The sites that were tried"), ("ranks", "The ranks at the best site")):
        table = summarise(record.rows(f"variable_{name}"), ["component", "rank"], "right")
        chart = dots(table.assign(rank="rank " + table["rank"].astype(str)), "component", "rank", title)
        yield Figure(f"variable-{name}", heading, f"{sample_sizes(table, 'tuning pairs')}.", table, chart)


def summary(record: Record) -> dict[str, Any]:
    scores = _scores(record)
    accuracy, low, high, n = scores.pop(ITSELF)
    found = {"answer": _answer(record), "found": is_found(record)}
    found |= {
        "component": variables.site(record),
        "rank": variables.directions(record).rank,
        "accuracy": accuracy,
        "low": low,
        "high": high,
        "n": n,
    }
    rows = record.rows("variable_widths")
    widths = {} if rows.empty else {str(width): float(own.mean()) for width, own in rows.groupby("width")["right"]}
    return found | {"controls": {name: own.value for name, own in scores.items()}, "widths": widths, "top_heads": {}}


def files(record: Record) -> dict[str, bytes]:
    manifest = record.manifest
    assert manifest.identity
    return {
        FILE: Subspace(
            variables.site(record), variables.directions(record).basis, manifest.model.name, manifest.identity
        ).to_bytes()
    }


EXPERIMENT = Experiment(
    name="variable",
    title="Variable",
    question="Does a subspace hold the variable?",
    tables=(*SEARCHED, "variable_widths"),
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=CLAIMS,
    summary=summary,
    files=files,
)
