"""How long units will take, from those that a run has finished. No torch."""

from collections.abc import Mapping, Sequence

import numpy as np

from carrylens.batching import grouped
from carrylens.runs.experiment import Unit


def expected_seconds(
    left: Sequence[Unit], every: Sequence[Unit], unit_seconds: Mapping[str, float]
) -> list[float] | None:
    """For each unit that is `left`, at the pace of its table's units, or else of all. None until one is finished."""
    if not (timed := [unit for unit in every if unit.name in unit_seconds]):
        return None
    usual = _pace(timed, unit_seconds)
    by_table = grouped(timed, lambda unit: unit.table)
    paces = {table: _pace([timed[at] for at in own], unit_seconds) for table, own in by_table.items() if len(own) > 2}
    return [unit.cost * paces.get(unit.table, usual) for unit in left]


def _pace(timed: Sequence[Unit], unit_seconds: Mapping[str, float]) -> float:
    """Seconds for each token of cost. It is a median, so that a unit during which the run was paused does not count."""
    paces = [unit_seconds[unit.name] / unit.cost for unit in timed]
    return float(np.quantile(paces, 0.5, weights=[unit.cost for unit in timed], method="inverted_cdf"))
