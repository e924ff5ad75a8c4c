"""When do the tuned model's heads form? They are measured in every checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

import altair as alt
import pandas as pd

from carrylens.arithmetic.prompts import tokens_in
from carrylens.arithmetic.sampling import (
    carry_pairs,
)
from carrylens.evidence.intervals import mean, summarise
from carrylens.evidence.record import Record
from carrylens.experiments.behaviour import (
    can_carry,
)
from carrylens.experiments.heads import (
    found_heads,
    tracer,
    with_head_names,
)
from carrylens.experiments.tuning.circuit import FOLLOWS, candidates, following_scores, measure_following
from carrylens.experiments.tuning.stages import (
    TuningSettings,
    after,
)
from carrylens.progress import part_of
from carrylens.report.drawing import (
    Figure,
    colours,
    curves,
    sample_sizes,
)
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    shallow = carry_pairs(1, tuning.pairs, "test", tuning.seed, tuning.width)
    deep = tuning.deep_pairs() if tuning.deep else []

    def effects(work: Work) -> pd.DataFrame:
        stage = tuning.tuned or work.record
        parts = {"depth 1": (shallow, found_heads(stage, 1)[:1]), "target": (deep, candidates(stage, "target"))}
        tables = (
            tracer(work, pairs).each(heads, part_of(work.advance, 0.5)).assign(role=role)
            for role, (pairs, heads) in parts.items()
            if heads
        )
        return pd.concat(tables, ignore_index=True)

    def follow(work: Work) -> pd.DataFrame:
        return measure_following(
            work.engine, *tuning.twinned("test"), candidates(tuning.tuned or work.record, "target")
        )

    tokens = tokens_in(shallow[0].base)
    yield Unit("history", effects, label="Patching over checkpoints", cost=2 * len(shallow + deep) * tokens)
    if deep:
        yield Unit("following_history", follow, label="Attention over checkpoints", cost=4 * len(deep) * tokens)


def figures(record: Record) -> Iterator[Figure]:
    if not can_carry(after(record)):
        return
    rows = with_head_names(record.rows("history"))
    role = rows["role"].replace({"target": "deep chains"})
    table = summarise(rows.assign(curve=rows["head"] + ", " + role), ["curve", "step"], "effect", mean)
    chart = curves(table, "step", "curve", "effect", shares=False, rule=0, width=340)
    chart = chart.encode(color=colours(table, "curve").legend(columns=2, title=None))
    caption = (
        "The tuned model's best head at depth 1 and its Target candidates, patched in each checkpoint. "
        f"{sample_sizes(table, 'fresh pairs')}."
    )
    if not (rows := record.rows("following_history")).empty:
        rows = rows.assign(curve=rows["head"] + " follows", score=following_scores(rows))
        scores = summarise(rows, ["curve", "step"], "score", mean)
        right = curves(scores, "step", "curve", "following score", shares=False, rule=FOLLOWS, width=340)
        right = right.encode(color=colours(scores, "curve").legend(columns=2, title=None))
        chart = alt.hconcat(chart, right, spacing=30).resolve_scale(color="independent")
        table = pd.concat([table, scores])
        caption += f" On the right, how well they follow the deciding column; {sample_sizes(scores, 'problems')}."
    yield Figure("history", "When the heads form", caption, table, chart)


EXPERIMENT = Experiment(
    name="history",
    title="Checkpoints",
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
    every_checkpoint=True,
)
