"""When does each variable form in a grown adder?

The last model is searched as any is. At its site and rank, each checkpoint then gets a fit of its own, since the
directions turn during training.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import pandas as pd

from carrylens.addition.analysis import GROW, TuningSettings
from carrylens.addition.arithmetic.tasks import VARIABLES, VariableName, in_words
from carrylens.addition.evidence.carry import can_carry
from carrylens.addition.evidence.training import after, stays_above
from carrylens.addition.variables import from_sums, searches
from carrylens.methods.variables.subspace import Directions
from carrylens.report.drawing import Figure, curves, sample_sizes
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import summarise
from carrylens.study.record import Record
from carrylens.study.variables import HOLDS_IT, SEARCHED, accuracy, directions, is_found

_STEPS = 40
# Among fewer sums, some would have no other to swap with.
_FEWEST_SWAPS = 24


def searching(search: Experiment) -> Experiment:
    def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
        if tuning.preset == GROW and tuning.tuned is None:
            yield from searches(
                search,
                _depths(tuning),
                tuning.width,
                _count(tuning),
                tuning.seed,
                tuning.group,
                with_random_weights=False,
            )

    return Experiment(
        name="variables",
        title="Variables",
        tables=SEARCHED,
        needs=("behaviour",),
        only_if=can_carry,
        sizes=TuningSettings.sizes,
        units=units,
    )


def _depths(tuning: TuningSettings) -> range:
    return tuning.depths[: tuning.trained_depth]


def _count(tuning: TuningSettings) -> int:
    return max(_FEWEST_SWAPS, 2 * tuning.problems)


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    if tuning.preset == GROW and (tuning.tuned is None or _was_searched(tuning.tuned)):
        only_if = _was_searched if tuning.tuned is None else None
        label = "Fitting the variables"
        yield Unit("variable_history", partial(_refit, tuning), label=label, only_if=only_if)


def _was_searched(record: Record) -> bool:
    return not record.rows("subspace").empty


def _refit(tuning: TuningSettings, work: Work) -> pd.DataFrame:
    # It holds the searches' recordings.
    work.memo.clear()
    last = tuning.tuned or work.record
    found = {name: directions(last.of(variable=name)) for name in VARIABLES}
    sites = [own.component for own in found.values()]
    tables = []
    finding = testing = None
    for name, own in found.items():
        draw = from_sums(name, _depths(tuning), tuning.width, (), _count(tuning), tuning.seed, tuning.group)
        finding = work.model.interchanges(draw(work.model, "find"), components=sites, like=finding)
        testing = work.model.interchanges(draw(work.model, "test"), components=sites, like=testing)
        basis = finding.fit(own.component, own.rank, _STEPS, tuning.seed, start=own.basis)
        tables.append(testing.test(own.component, basis).assign(variable=name))
    return pd.concat(tables)


def _curves(record: Record) -> pd.DataFrame:
    rows = record.rows("variable_history")
    return summarise(rows.assign(curve=rows["variable"].map(in_words)), ["curve", "step"], "right")


def figures(record: Record) -> Iterator[Figure]:
    table = _curves(record)
    caption = (
        "A variable is a few directions in the last token's state. A swap gives them the values that they have in "
        "another sum, and works if the first digit changes as the arithmetic predicts. Each checkpoint has a fit "
        f"of its own, and the dashed line is the bar for being found. {sample_sizes(table, 'test pairs')}."
    )
    chart = curves(table, "step", "curve", "swaps that work", rule=HOLDS_IT)
    yield Figure("variables-forming", "The two variables forming", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    found = found_variables(after(record))
    for name in VARIABLES:
        what = in_words(name)
        if name not in found:
            yield f"No subspace was found for {what}."
            continue
        step = stays_above(_curves(record), what, HOLDS_IT)
        since = "" if step is None else f" From step {step:,} on, every checkpoint's own fit is above {HOLDS_IT:.0%}."
        share = accuracy(after(record).of(variable=name)).percent()
        own = found[name]
        yield f"A subspace of rank {own.rank} in {own.component} swaps {what} in {share} of sums.{since}"


EXPERIMENT = Experiment(
    name="forming",
    title="Variables",
    question="When do the carry and the column's sum form?",
    tables=("variable_history",),
    needs=SEARCHED,
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
    findings=findings,
    every_checkpoint=True,
)


def found_variables(record: Record) -> dict[VariableName, Directions]:
    """Return the variables of a sum's digit that were found."""
    if found_variables not in record.memo:
        views = {name: record.of(variable=name) for name in VARIABLES}
        record.memo[found_variables] = {name: directions(own) for name, own in views.items() if is_found(own)}
    return dict(record.memo[found_variables])
