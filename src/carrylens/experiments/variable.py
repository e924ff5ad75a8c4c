"""Which is the smallest subspace whose swap gives the base the source's value of a variable?

1. A gradient nominates sites, and a short fit of each is scored on the tuning set.
2. At the best, short fits try larger and smaller ranks, and the smallest that is nearly as good as the best is taken.
3. That rank is fitted afresh and tested, beside controls, since a learned subspace can fit nearly anything.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import ceil, log
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.errors import CarrylensError, NoSuchPlace
from carrylens.methods.variables.subspace import FILE, Subspace
from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.sites import Component
from carrylens.study import variables
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import Estimate, proportion, summarise
from carrylens.study.record import Record
from carrylens.study.variable_settings import (
    SetName,
    VariableSettings,
    shuffled,
    with_own_answers,
    with_texts_exchanged,
)
from carrylens.study.variables import (
    BEFORE_IDLE,
    CLAIMS,
    CONTROLS,
    COPYING,
    HOLDS,
    IDLE,
    ITSELF,
    NATURAL,
    NOTHING,
    RANDOM,
    REAL,
    SEARCHED,
    SHUFFLED,
    UNTRAINED,
    WHOLE,
    is_found,
    outcomes,
)
from carrylens.study.verdicts import verdict
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.methods.variables.interchanges import Interchanges

# A residual has the variable once it is expected to gain this share of what the best one does.
_ARRIVED = 0.75
_NOMINATED_AT = 8
# A gradient can misorder sites, so this many more are tried while none holds the variable.
_RUNNERS_UP = 3
# As a share of the steps.
_SHORT_FIT = 1 / 2
_FITTED_AND_TESTED: tuple[SetName, ...] = ("find", "test")
_MEANS = "a difference of means"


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
        """Return a set's recorded pairs. Once the site is chosen, it alone is recorded.

        Another variable's search may have the same texts.
        """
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
        """Try ranks until both neighbours of the rank that would be chosen have been tried."""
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
        swapped: dict[str, Any] = {ITSELF: basis, NOTHING: "nothing", WHOLE: "whole", RANDOM: basis.shape[1]}
        swapped[_MEANS] = finding.between_means(site, basis.shape[1])
        swapped[NATURAL] = finding.where_texts_vary(site, basis)
        rows = [
            recorded(work, "test").test(site, each, study.seed).assign(swapped=name) for name, each in swapped.items()
        ]
        testing = study.draw(work.model, "test")
        others: list[tuple[Task, dict[str, Any]]] = [
            (study.draw(work.model, "idle"), {IDLE: basis, BEFORE_IDLE: "nothing"}),
            (with_own_answers(testing), {REAL: "nothing"}),
            (with_texts_exchanged(testing), {COPYING: "nothing"}),
        ]
        for task, swapped in (each for each in others if each[0]):
            # The verdict says so if a control has no pairs.
            with suppress(NoSuchPlace):
                other = work.model.interchanges(task, study.at, [site], recorded(work, "test"))
                rows += [other.test(site, each).assign(swapped=name) for name, each in swapped.items()]
        return pd.concat(rows)

    def with_shuffled_targets(work: Work) -> pd.DataFrame:
        """Test on shuffled targets too. On the true ones, a fit that chanced on the real direction would count."""
        site = variables.site(work.record)
        finding, testing = (
            work.model.interchanges(
                shuffled(study.draw(work.model, name), study.seed), study.at, [site], recorded(work, name)
            )
            for name in _FITTED_AND_TESTED
        )
        basis = finding.fit(site, variables.rank(work.record), study.steps, study.seed, work.advance)
        return testing.test(site, basis).assign(swapped=SHUFFLED)

    def untrained(work: Work) -> pd.DataFrame:
        site = variables.site(work.record)
        work.memo.clear()
        twin = work.model.with_random_weights(study.seed)
        finding = twin.interchanges(study.draw(work.model, "find"), study.at, [site])
        basis = finding.fit(site, variables.rank(work.record), study.steps, study.seed, work.advance)
        testing = twin.interchanges(study.draw(work.model, "test"), study.at, [site])
        return testing.test(site, basis).assign(swapped=UNTRAINED)

    def at_width(width: int, work: Work) -> pd.DataFrame:
        site = variables.site(work.record)
        testing = work.model.interchanges(study.draw(work.model, width), study.at, [site])
        return testing.test(site, variables.directions(work.record).basis).assign(width=width)

    fitting = 40 * study.steps
    yield Unit("variable_sites", sites, label="Searching the sites", cost=2000 + 1.2 * fitting)
    yield Unit("variable_ranks", ranks, label="Searching the ranks", cost=fitting / 2)
    yield Unit("subspace", fit, label="Fitting the subspace", cost=fitting)
    yield Unit("variable_tests", cheap_tests, label="Testing the subspace", cost=1200)
    yield Unit(
        "variable_tests",
        with_shuffled_targets,
        key="shuffled",
        label="Fitting shuffled targets",
        cost=fitting,
    )
    if study.with_random_weights:
        yield Unit(
            "variable_tests",
            untrained,
            key="untrained",
            label="Fitting random weights",
            cost=4000 + 2 * fitting,
        )
    for width in study.widths:
        label = f"Testing at width {width}"
        yield Unit("variable_widths", partial(at_width, width), key=str(width), label=label, cost=400 * width)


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


def _scores(record: Record) -> dict[str, Estimate]:
    rows = record.rows("variable_tests")
    return {str(name): proportion(own) for name, own in rows.groupby("swapped", sort=False)["right"]}


def _top(record: Record) -> Estimate | None:
    """Return how often the swap makes its target the top answer. Runs of format 3 did not record that."""
    return proportion(outcomes(record, ITSELF, "top")) if "top" in record.tables["variable_tests"] else None


def _answer(record: Record) -> str:
    what = record.manifest.sizes["what"]
    rank = variables.directions(record).rank
    swap = f"Swapping {'one direction' if rank == 1 else f'{rank} directions'} of {variables.site(record)}"
    right = variables.accuracy(record)
    if (top := _top(record)) is None:
        sentences = [f"{swap} favours the predicted answer in {right.percent()} of {right.n} test pairs."]
    else:
        sentences = [f"{swap} makes the predicted answer the top one in {top.percent()} of {top.n} test pairs."]
    if real := variables.real_text(record):
        sentences.append(f"A real text's own answer is the top one in {real.percent()}.")
    if variables.has(record, REAL):
        sentences.append(f"After the swap, the predicted answer beats the foil in {right.percent()}.")
    judged = verdict(HOLDS, record)
    if judged.verdict == "supported":
        return " ".join([f"{what.capitalize()} was found.", *sentences])
    failed = [said for said, check in zip(judged.evidence, judged.checks, strict=False) if check.outcome != "supported"]
    return " ".join([f"{what.capitalize()} was not found.", *sentences, (failed or judged.evidence)[0]])


def findings(record: Record) -> Iterator[str]:
    yield _answer(record)
    scores = _scores(record)
    controls = "; ".join(f"{name}, {scores[name].value:.0%}" for name in CONTROLS if name in scores)
    yield f"Beside the subspace's {scores[ITSELF].value:.0%}, the controls give: {controls}."
    yield f"With no fit, a difference of means gives {scores[_MEANS].value:.0%}."
    if not (rows := record.rows("variable_widths")).empty:
        listed = [f"{proportion(own).percent()} at width {width}" for width, own in rows.groupby("width")["right"]]
        yield f"With no new fit, it gives {', '.join(listed)}."


def figures(record: Record) -> Iterator[Figure]:
    title = "swaps that give their target"
    table = summarise(record.rows("variable_tests"), ["swapped"], "right")
    caption = (
        "Only the subspace was fitted, and the model was frozen. A swap gives its target if that whole answer beats "
        "every foil, or without foils is the top answer. For the real text, and for swaps that should change nothing, "
        f"the target is the base's own answer. {sample_sizes(table, 'test pairs')}."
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
    top, real = _top(record), variables.real_text(record)
    found |= {"top_answer": top and top._asdict(), "real_text": real and real._asdict()}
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
