"""Which heads move the carry at each depth, before and after tuning? (The paper's Figure 19.)"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from carrylens.addition.analysis import TuningSettings
from carrylens.addition.evidence.carry import found_heads, heads_summary, held_out
from carrylens.addition.evidence.training import after, before, trained_depth, tuned_and_able, untrained_rows
from carrylens.addition.figures.maps import head_figures
from carrylens.addition.units import search_units
from carrylens.report.drawing import Figure
from carrylens.study.claims import Check, Claim
from carrylens.study.experiment import Experiment, Sizes, Unit
from carrylens.study.intervals import difference, mean_change
from carrylens.study.record import Record


def sizes(tuning: TuningSettings) -> dict[str, Any]:
    return tuning.sizes() | {"depths": list(tuning.depths), "method": "screen", "candidates": 8}


def units(sizes: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    return search_units(sizes, tuning, tuning.width)


def figures(record: Record) -> Iterator[Figure]:
    yield from head_figures(after(record))
    for figure in list(head_figures(before(record)))[:1]:
        yield replace(figure, name="untuned-maps", title="The same maps before tuning")


def _effect_falls(record: Record) -> list[Check]:
    stage = tuned_and_able(record)
    depths = trained_depth(record), int(untrained_rows(stage.rows("confirmation"), record)["depth"].max())
    effects = (mean_change(held_out(stage, depth, found_heads(stage, depth)[0])["effect"]) for depth in depths)
    return [
        Check("The best head's effect at depth {} minus that at depth {}".format(*depths), difference(*effects), 0.0)
    ]


EXPERIMENT = Experiment(
    name="maps",
    title="Heads",
    question="Which heads move the carry now?",
    tables=("effects", "confirmation"),
    needs=("behaviour",),
    sizes=sizes,
    units=units,
    figures=figures,
    claims=(
        Claim(
            "effect-falls",
            "The largest head effect falls beyond the trained depth",
            _effect_falls,
            "Section 5.1 and Figure 8: a chart, and no figure",
            rule="It is larger at the deepest trained depth than at the deepest tested.",
        ),
    ),
    summary=lambda record: heads_summary(after(record)),
)
