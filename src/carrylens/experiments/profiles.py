"""What do the leading parts respond to, and what do they promote? A profile describes a part, and tests nothing."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from pandas import DataFrame

from carrylens import Experiment, Figure, Heads, NoEvidence, Profile, Record, Source

experiment = Experiment("profiles", "Profiles", "What do the leading parts do?", needs_skill=True)
_TEXTS = 24


@experiment.table(
    method="A part's direct effect on the logits was found by zeroing it while all later blocks were held."
)
def profiles(study: Source, run: Record, heads: Heads) -> DataFrame:
    """Profile the first head that helps and the first that opposes, at the last token, and a neuron and a feature."""
    drawn = study.draw("test", _TEXTS)
    task = replace(drawn, columns=drawn.columns[[]])
    leaders = heads.reliable()[:1] + heads.reliable(opposing=True)[:1]
    sparse = Heads.ranking(run.rows("feature_effects", site="feature"))[:1]
    sparse += heads.reliable(None, "neuron")[:1] if "neuron" in heads.shortlists else []
    if not (tables := [study.profile(task, own, at) for at, own in (("last", leaders), ("peak", sparse)) if own]):
        raise NoEvidence("No part held up on fresh pairs, so none has a profile.")
    return pd.concat(tables)


@experiment.figure
def each_part(profiles: DataFrame) -> Iterator[Figure]:
    for part, rows in profiles.groupby("part", sort=False):
        yield Profile(rows).figure(f"profile-{part.lower()}")
