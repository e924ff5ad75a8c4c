"""Would another seed or another prompt have given the same heads and verdicts?

The core of a quick study is run again for each variant, from its own search for heads on. Its rows go to tables of
their own, so nothing else in the run sees them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import pandas as pd

from carrylens.addition.evidence.carry import CONFIRMED, can_carry, held_out, lead_head, skill
from carrylens.addition.figures.pictures import verdict_grid
from carrylens.addition.settings import StudySettings
from carrylens.prompting import OTHER_TEMPLATES
from carrylens.report.drawing import Figure
from carrylens.study.experiment import Experiment, Sizes, Unit
from carrylens.study.intervals import Estimate, over_seeds, paired
from carrylens.study.record import VARIED, Record
from carrylens.study.verdicts import verdict

_SEEDS = [f"seed {letter}" for letter in "ABCD"]
_LENGTH = 5
_CLAIMS = ("depth", "few-heads", "lean", "staircase", "modular")
_CORE = ("behaviour", "fixed_width", "effects", "confirmation", "together", "staircase", "ablation")
_REPAIRS = ("plans", "answers")


def repeating(listed: Sequence[Experiment]) -> Experiment:
    experiments = [each for each in listed if each.is_core]
    return Experiment(
        name="robustness",
        title="Robustness",
        question="Would another seed or prompt say the same?",
        needs=CONFIRMED,
        parts={"robustness": "the core of the study again, under other seeds and prompts"},
        sizes=partial(_sizes, experiments),
        only_if=can_carry,
        units=partial(_units, experiments),
        figures=partial(_figures, experiments),
        findings=_findings,
    )


def _core(study: StudySettings) -> StudySettings:
    length = study.length_near(_LENGTH)
    scope = replace(study.scope, depths=(1, 4), lengths=(length,), sums=study.scope.sums or 48, force=False)
    return replace(StudySettings.of("quick", replace(scope, add=(), skip=())), group=study.group)


def _sizes(experiments: Sequence[Experiment], study: StudySettings) -> dict[str, Any]:
    sizes = {name: size for each in experiments for name, size in each.sizes(_core(study)).items()}
    return sizes | {name: [1] for name in ("behaviour_depths", "depths", "ablation_depths")}


def _units(experiments: Sequence[Experiment], sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    for number, variant in enumerate([*_SEEDS, *OTHER_TEMPLATES]):
        # The prompts meet the first seed's problems, so that only the prompt differs.
        own = _core(study).reseeded(variant if variant in _SEEDS else _SEEDS[0])
        wanted = _CORE + _REPAIRS if variant in _SEEDS and "repairs" in study.parts else _CORE
        for unit in (unit for each in experiments for unit in each.listed(sizes, own)):
            if unit.table in wanted:
                yield _in_variant(unit, variant, number)


def _in_variant(unit: Unit, variant: str, number: int) -> Unit:
    prompted = methodcaller("with_prompting", template=OTHER_TEMPLATES[variant]) if variant in OTHER_TEMPLATES else None
    again = unit.again(lambda record: record.variant(variant), str(number), prompted, variant=variant)
    return replace(again, table=VARIED + unit.table, reads=tuple(VARIED + table for table in unit.reads or ()))


def _lead(run: Record) -> str:
    if (head := lead_head(run)) is None:
        return "no reliable head" if can_carry(run) else "cannot carry"
    return f"{head}, {100 * held_out(run, 1, head)['effect'].mean():+.0f} points"


def _figures(experiments: Sequence[Experiment], record: Record) -> Iterator[Figure]:
    if not (variants := record.variants()):
        return
    claims = [claim for each in experiments for claim in each.claims if claim.name in _CLAIMS]
    table = pd.DataFrame(
        {"variant": variant, "leading_head": _lead(run), "claim": claim.name}
        | {"verdict": (found := verdict(claim, run)).verdict, "evidence": " ".join(found.evidence)}
        for variant, run in variants.items()
        for claim in claims
    )
    prompts = "; ".join(f"{name} is {template!r}" for name, template in OTHER_TEMPLATES.items())
    caption = (
        "Each row searches for its own heads at depth 1, names the leader with its effect on test pairs, and judges "
        f"the claims that so small a study can reach. The seeds keep this study's prompt. Of the others, {prompts}."
    )
    yield Figure(
        "robustness", "The leading head and the verdicts, by seed and prompt", caption, table, verdict_grid(table)
    )


def gain_over_seeds(record: Record, repair: str) -> Estimate | None:
    """Each seed has heads and problems of its own, so the spread of their gains holds the chance in both.

    A seed that found no reliable head has no plan, and gains nothing.
    """
    seeds = []
    for run in (run for run in record.variants().values() if not run.rows("answers").empty):
        after, before = (run.rows("answers", repair=name)["correct"] for name in (repair, "none"))
        seeds.append((before if after.empty else after, before))
    if len(seeds) < 2:
        return None
    gains = [after.mean() - before.mean() for after, before in seeds]
    return over_seeds(gains, paired(*map(pd.concat, zip(*seeds, strict=True))))


def _findings(record: Record) -> Iterator[str]:
    if (head := lead_head(record)) is None or not (variants := record.variants()):
        return
    seeds, prompts = (sum(lead_head(variants[name]) == head for name in names) for names in (_SEEDS, OTHER_TEMPLATES))
    unable = {name: skill(variants[name]) for name in OTHER_TEMPLATES if not can_carry(variants[name])}
    lost = [f"{name} ({found.percent()})" for name, found in unable.items() if found]
    yield (
        f"{head} leads again in {seeds} of {len(_SEEDS)} other seeds, and under {prompts} of {len(OTHER_TEMPLATES)} "
        "other prompts."
    )
    if lost:
        yield f"First digits are not clearly above the 50% of ignoring the carry with {' or '.join(lost)}."
    if (paper := gain_over_seeds(record, "paper")) and (redirect := gain_over_seeds(record, "redirect")):
        length = record.rows(VARIED + "answers")["length"].iloc[0]
        yield (
            f"With heads chosen anew in each of {paper.n} seeds, the paper's repair changes {length}-digit sums by "
            f"{paper.points()}, and redirect by {redirect.points()}. These intervals include the choice of heads."
        )
