"""Does the model hold the two variables of a digit, its column's sum and its carry, apart from each other?

Each is searched for as any variable is, on the first digits of two-column sums.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from carrylens.arithmetic.interchange import VARIABLES, VariableName, in_words
from carrylens.evidence.claims import Claim
from carrylens.evidence.record import Record
from carrylens.evidence.variables import HOLDS, SEARCHED, USED, found_variables, may_be_woken
from carrylens.experiments.settings import StudySettings
from carrylens.experiments.units import ALGORITHM, needs_carrying
from carrylens.experiments.variable_settings import FITTED_WIDTH, STEPS, searches
from carrylens.report.drawing import Figure, about
from carrylens.runs.experiment import Experiment, Sizes, Unit
from carrylens.variables.subspace import SUFFIX, Subspace

_CLAIMED = {HOLDS.name: "A small subspace holds {}", USED.name: "The model uses the subspace of {} by itself"}


def searching(search: Experiment) -> Experiment:
    claims = [claim for claim in search.claims if claim.name in _CLAIMED]
    return Experiment(
        name="variables",
        title="Variables",
        question="Are the carry and the column's sum held apart?",
        tables=SEARCHED,
        needs=("behaviour",),
        parts=ALGORITHM,
        sizes=lambda study: {"swaps": study.swaps, "fit_steps": study.by_preset(32, STEPS, STEPS)},
        units=needs_carrying(partial(_units, search)),
        figures=partial(_figures, search),
        findings=partial(_findings, search),
        claims=[_claim_on(name, claim) for name in VARIABLES for claim in claims],
        summary=partial(_summary, search),
        files=_files,
    )


def _units(search: Experiment, sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    """Random weights need room for a second model, so a quick study leaves that control out."""
    how = {"is_quick": study.preset == "quick", "with_random_weights": study.preset != "quick"}
    return searches(search, (1,), FITTED_WIDTH, sizes.swaps, study.seed, study.group, steps=sizes.fit_steps, **how)


def _searched(record: Record) -> dict[VariableName, Record]:
    views = {name: record.of(variable=name) for name in VARIABLES}
    return {name: own for name, own in views.items() if not own.rows("variable_tests").empty}


def _claim_on(name: VariableName, claim: Claim) -> Claim:
    return replace(
        claim,
        name=claim.name.replace("variable", f"{name}-variable"),
        statement=_CLAIMED[claim.name].format(in_words(name)),
        checks=lambda record: claim.checks(record.of(variable=name)),
        figure=f"{name}-variable",
    )


def _figures(search: Experiment, record: Record) -> Iterator[Figure]:
    for name, own in _searched(record).items():
        for figure in search.figures(own):
            yield replace(figure, name=f"{name}-{figure.name}", title=f"{figure.title}, for {in_words(name)}")


def _findings(search: Experiment, record: Record) -> Iterator[str]:
    for name, own in _searched(record).items():
        yield about(f"{name}-variable", " ".join(search.findings(own)))


def _summary(search: Experiment, record: Record) -> dict[str, Any]:
    searched = _searched(record)
    summary: dict[str, Any] = {"variables": {name: search.summary(own) for name, own in searched.items()}}
    if doubted := [in_words(name) for name, own in searched.items() if may_be_woken(own)]:
        summary["proviso"] = f"But the fit for {' and for '.join(doubted)} leans on directions that sums hardly move."
    return summary


def _files(record: Record) -> dict[str, bytes]:
    manifest = record.manifest
    return {
        f"variables/{name}{SUFFIX}": Subspace(
            own.component, own.basis, manifest.model.name, manifest.identity
        ).to_bytes()
        for name, own in found_variables(record).items()
        if manifest.identity
    }
