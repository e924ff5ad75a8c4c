"""What does each leading head look at, on one sum with a carry and on its twin without?"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import pandas as pd

from carrylens.addition.arithmetic.problem import Pair
from carrylens.addition.arithmetic.sampling import carry_pairs
from carrylens.addition.evidence.carry import CONFIRMED, can_carry, found_heads, held_out, is_reliable, lead_head
from carrylens.addition.figures.pictures import sum_chooser, sum_picture
from carrylens.addition.settings import StudySettings
from carrylens.report.drawing import Figure
from carrylens.sites import Head
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import mean_change
from carrylens.study.record import Record

_LEADERS = 12
_READING = "A digit with more blue gets more of the head's attention while the model writes the red digit."


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    for depth in sizes.depths:
        (pair,) = carry_pairs(depth, 1, "test", study.seed, group=study.group)
        yield Unit("worked", partial(_measure, pair), key=str(depth), label="Recording attention", cost=30)


def _measure(pair: Pair, work: Work) -> pd.DataFrame:
    leaders = found_heads(work.record, pair.column)[:_LEADERS]
    kinds = {"a carry": pair.source, "no carry": pair.base}
    parts = (
        work.model.sums.on_the_digits(problem, leaders).assign(panel=f"with {kind}") for kind, problem in kinds.items()
    )
    return pd.concat(parts).assign(depth=pair.column)


def figures(record: Record) -> Iterator[Figure]:
    if not can_carry(record):
        return
    if (head := lead_head(record)) is not None:
        own = record.rows("worked", depth=1, head=str(head))
        caption = f"{_READING} These are single test sums."
        yield Figure("worked-sum", f"Where {head} looks", caption, own, sum_picture(own.reset_index(drop=True)))
    yield _explorer(record, record.rows("worked"))


def _explorer(record: Record, rows: pd.DataFrame) -> Figure:
    def effect(depth: int, name: str) -> str:
        head = Head.parse(name)
        tested = held_out(record, depth, head)
        own = record.rows("effects", depth=depth, layer=head.layer, head=head.head) if tested.empty else tested
        note = "finding" if tested.empty else "test" if is_reliable(record, depth, head) else "test, not reliable"
        return f"{mean_change(own['effect']).points()}, N = {len(own)} ({note})"

    rows = rows.assign(choice=rows["head"] + " at depth " + rows["depth"].astype(str)).reset_index(drop=True)
    choices = rows.drop_duplicates("choice").itertuples()
    chart = sum_chooser(rows, {row.choice: f"Effect: {effect(row.depth, row.head)}" for row in choices})
    caption = f"Click a boxed cell of the map, or choose a head here. {_READING} One test pair for each depth."
    return Figure("maps-detail", "One head at a time", caption, rows, chart)


EXPERIMENT = Experiment(
    name="worked",
    title="Examples",
    tables=("worked",),
    needs=CONFIRMED,
    only_if=can_carry,
    sizes=lambda study: {"depths": study.traced_depths},
    units=units,
    figures=figures,
)
