"""Where a claim is still open, more problems are drawn for that claim alone.

The units that it rests on are run again on new problems. Each look doubles its sample, and is taken only if the claim
was open after the look before. The claim's intervals are widened for all the looks that it could have had, so stopping
at the first that decides it is sound. Sampling also stops once the rest of it is unlikely to decide the claim, which
can only make wrong verdicts rarer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import pandas as pd

from carrylens.evidence.claims import Claim
from carrylens.evidence.record import FURTHER, Record
from carrylens.evidence.verdicts import is_open
from carrylens.experiments.settings import StudySettings
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work, is_wanted

# For the time left: about this share of the claims is still open after a look.
_LEFT_OPEN = 1 / 4


def sampling(experiments: Sequence[Experiment]) -> Experiment:
    return Experiment(
        name="further",
        title="Further samples",
        sizes=lambda study: {"further_looks": study.further_looks},
        units=partial(_units, experiments),
    )


def _units(experiments: Sequence[Experiment], sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    chosen = [each for each in experiments if sizes.further_looks and each.is_among(study.parts)]
    listed = [(each, list(each.units(Sizes(**each.sized(study)), study))) for each in chosen]
    claims = [claim for each in chosen for claim in each.claims]
    needed = {claim.name: list(_rested_on(claim, listed, study)) for claim in claims}
    for sample, claim in product(range(1, 2**sizes.further_looks), claims):
        for experiment, unit in needed[claim.name]:
            yield _again(unit, experiment, study.further(claim.name, sample), claim, sample)


def _rested_on(
    claim: Claim, listed: Sequence[tuple[Experiment, Sequence[Unit]]], study: StudySettings
) -> Iterator[tuple[Experiment, Unit]]:
    for experiment, units in listed:
        if any(unit.matches(claim.rests_on) for unit in units):
            # Listed again, since an experiment that is told the claim leaves out the units that it does not read.
            for_the_claim = experiment.units(Sizes(**experiment.sized(study)), replace(study, claim=claim.name))
            yield from ((experiment, unit) for unit in for_the_claim if unit.matches(claim.rests_on))


def _again(unit: Unit, experiment: Experiment, fresh: StudySettings, claim: Claim, sample: int) -> Unit:
    look = sample.bit_length()
    share_drawn = 2 ** (look - 1 - fresh.further_looks)

    def run(work: Work) -> pd.DataFrame:
        # Sampled only now, since most of these units are never needed.
        units = experiment.units(Sizes(**experiment.sized(fresh)), fresh)
        twin = next(each for each in units if (each.table, each.key) == (unit.table, unit.key))
        return twin.run(work).assign(claim=claim.name, look=look, sample=sample)

    def is_needed(record: Record) -> bool:
        return is_wanted(unit, record) and is_open(claim, record, look, share_drawn)

    return replace(
        unit,
        table=FURTHER + unit.table,
        run=run,
        key=f"{claim.name}-{sample}-{unit.key}",
        label=f"The claim {claim.name} is open: further sample {sample} of at most {2**fresh.further_looks - 1}",
        reads=None,
        cost=unit.cost * _LEFT_OPEN**look,
        only_if=is_needed,
    )
