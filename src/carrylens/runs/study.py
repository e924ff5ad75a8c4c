"""Running a study: do each unit that the folder does not hold yet, or only say what that would take."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from carrylens.model.opening import Opening
from carrylens.progress import meter
from carrylens.runs.agenda import Agenda
from carrylens.runs.design import Design, joined, left_tables
from carrylens.runs.folder import RunFolder
from carrylens.runs.forecast import Forecast, forecast
from carrylens.runs.manifest import FORMAT, Provenance
from carrylens.runs.migration import carry_over
from carrylens.runs.pace import expected_seconds
from carrylens.runs.provenance import begin, provenance, require_same, stored_identity
from carrylens.runs.working import workplace


def measure(
    design: Design,
    settings: Mapping[str, Any],
    opening: Opening,
    folder: RunFolder,
    ray: str | None,
    quiet: bool,
    watch: Callable[[Agenda], None] = lambda _: None,
) -> dict[str, pd.DataFrame]:
    """All the folder's tables, once the work is done. `settings` are the sections of a new manifest."""
    units = design.units()
    entries = joined(folder, design.entries)
    opening = replace(_for(design, opening), expected=stored_identity(folder))

    if not folder.is_new and folder.manifest.format < FORMAT:
        # The earlier release cannot go on with a folder that was carried over, so a refused run must leave it alone.
        with opening.open() as (_, engine):
            require_same(folder, provenance(engine, opening.expected))
        carry_over(folder)

    def admit(here: Provenance) -> None:
        begin(folder, settings, here, has_work=not agenda.done)
        folder.update(experiments=entries)

    with workplace(ray, opening) as work_through, meter("Starting", quiet) as progress:
        agenda = Agenda(units, folder, progress)
        agenda.watch = watch
        work_through(agenda, opening, admit)
    return agenda.tables | left_tables(folder, [each.name for each in design.own])


def dry_run(design: Design, opening: Opening, folder: RunFolder) -> Forecast:
    with _for(design, opening).open() as (_, engine), meter("", quiet=True) as progress:
        require_same(folder, provenance(engine, stored_identity(folder)))
        left = Agenda(design.units(), folder, progress).left()
        timed = {} if folder.is_new else folder.manifest.unit_seconds
        return forecast(engine, left, expected_seconds(left, design.units(), timed))


def _for(design: Design, opening: Opening) -> Opening:
    """A user's experiment may change the weights between two measurements, so with one, nothing is shared."""
    problems = [unit.longest for unit in design.units() if unit.longest is not None]
    return replace(opening, problems=problems, shares=not design.own)
