"""Do borrows go the way that carries do? Other experiments are run again on differences, with fewer problems."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from carrylens.addition.evidence.carry import CONFIRMED, can_carry, held_out, lead_head, skill
from carrylens.addition.settings import StudySettings
from carrylens.report.drawing import Figure
from carrylens.study.claims import Claim
from carrylens.study.experiment import Experiment, Sizes, Unit
from carrylens.study.intervals import mean_change, mean_lead
from carrylens.study.record import Record


def _fewer_lengths(lengths: Mapping[int, int]) -> dict[int, int]:
    return {length: max(2, count // 2) for length, count in lengths.items() if length <= max(10, min(lengths))}


_FEWER: dict[str, Callable[[Any], Any]] = {
    "behaviour_depths": lambda depths: [depth for depth in depths if depth <= 6],
    "depths": lambda depths: depths[:2],
    "ablation_depths": lambda depths: depths[:1],
    "lengths": _fewer_lengths,
}


def repeating(listed: Sequence[Experiment]) -> Experiment:
    experiments = [each for each in listed if each.is_core and each.name != "together"]
    return Experiment(
        name="subtraction",
        title="Subtraction",
        question="Do borrows go the same way?",
        needs=CONFIRMED,
        parts={"subtraction": "a smaller study of borrows"},
        sizes=partial(_sizes, experiments),
        units=partial(_units, experiments),
        figures=partial(_figures, experiments),
        findings=partial(_findings, [each for each in experiments if each.name == "ablation"]),
        claims=[_in_subtraction(claim) for each in experiments for claim in each.claims if claim.name == "modular"],
    )


def _in_subtraction(claim: Claim) -> Claim:
    return Claim(
        "borrow",
        "Ablation acts alike in subtraction",
        lambda record: claim.checks(record.of(op="-")),
        "Figure 6: one example, without a score",
        "subtraction-ablation",
        rule="As `modular`, on differences.",
    )


def _sizes(experiments: Sequence[Experiment], study: StudySettings) -> dict[str, Any]:
    chosen = [each.sizes(replace(study, op="-")) for each in experiments if each.is_among(study.parts)]
    return {name: _FEWER[name](size) if name in _FEWER else size for sizes in chosen for name, size in sizes.items()}


def _units(experiments: Sequence[Experiment], sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    for experiment in (each for each in experiments if each.is_among(study.parts)):
        for unit in experiment.listed(sizes, replace(study, op="-")):
            yield unit.again(lambda record: record.of(op="-"))


def _figures(experiments: Sequence[Experiment], record: Record) -> Iterator[Figure]:
    for figure in (figure for experiment in experiments for figure in experiment.drawn(record.of(op="-"))):
        yield replace(figure, name=f"subtraction-{figure.name}", title=f"{figure.title} (borrows)")


def _findings(quoted: Sequence[Experiment], sums: Record) -> Iterator[str]:
    record = sums.of(op="-")
    if not can_carry(sums) or (found := skill(record)) is None:
        return
    if not can_carry(record):
        yield (
            f"The model cannot subtract reliably: with a borrow one column away, {found.percent()} of first digits are "
            "right."
        )
        return
    borrowing = lead_head(record)
    carrying = lead_head(sums)
    if borrowing is None:
        yield "In subtraction no head moves the borrow reliably."
        return
    own = held_out(record, 1, borrowing)["effect"]
    sentence = f"In subtraction the borrow goes through {borrowing}, {mean_change(own).points()}"
    if carrying == borrowing:
        sentence += ": the same head as in addition"
    elif carrying is not None and not (other := held_out(record, 1, carrying)).empty:
        lead = mean_lead(own.array - other["effect"].array)
        sentence += f". Addition's {carrying} moves it by {mean_change(other['effect']).points()}, which is "
        sentence += "clearly less" if lead.low > 0 else "not clearly less"
    yield " ".join([sentence + ".", *(each for experiment in quoted for each in experiment.said(record))])
