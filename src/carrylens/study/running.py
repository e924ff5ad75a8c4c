"""Running a study: each unit that its folder lacks is done here or on a Ray cluster, or only forecast."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import pandas as pd

from carrylens.engine.core import Engine
from carrylens.errors import CarrylensError, Unsupported
from carrylens.methods.opening import Opening
from carrylens.progress import Advance, meter
from carrylens.study.agenda import Agenda, expected_seconds
from carrylens.study.design import Design, joined, left_tables
from carrylens.study.experiment import SCRATCH, Unit, Work
from carrylens.study.folder import RunFolder
from carrylens.study.forecast import Forecast, forecast
from carrylens.study.manifest import FORMAT, Provenance
from carrylens.study.migration import carry_over
from carrylens.study.provenance import begin, provenance, require_same, stored_identity
from carrylens.study.record import Record

# It is given the provenance of each model that is opened, and raises if that model's results would not belong.
Admit = Callable[[Provenance], None]
WorkThrough = Callable[[Agenda, Opening, Admit], None]


def measure(
    design: Design,
    settings: Mapping[str, Any],
    opening: Opening,
    folder: RunFolder,
    ray: str | None,
    quiet: bool,
    watch: Callable[[Agenda], None] = lambda _: None,
) -> dict[str, pd.DataFrame]:
    """Return all the folder's tables, once the work is done. `settings` are the sections of a new manifest."""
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
    longest = [unit.longest for unit in design.units() if unit.longest is not None]
    return replace(opening.fitting(longest), shares=not design.own)


@contextmanager
def workplace(ray: str | None, first: Opening) -> Iterator[WorkThrough]:
    """Say whether the `first` model can be sent to a cluster is checked before one is joined."""
    if ray is None:
        yield _work_here
        return
    if find_spec("ray") is None:
        raise CarrylensError("Ray is not installed. Install the extra on every node: pip install 'carrylens[ray]'.")
    from carrylens.study.cluster import work_on_cluster
    from carrylens.study.connection import connected
    from carrylens.study.worker import RemoteModel

    RemoteModel.of(first)
    with connected(ray):
        yield work_on_cluster


def _work_here(agenda: Agenda, opening: Opening, admit: Admit) -> None:
    with opening.open() as (model, engine):
        admit(provenance(engine, opening.expected))
        work = Work(model, scratch=agenda.folder.units_of(SCRATCH))
        for unit, record in iter(agenda.take, None):
            agenda.progress.label = str(unit)
            with agenda.progress.step(agenda.share(unit)) as advance:
                agenda.finish(unit, *do(engine, work, unit, record, advance))


def do(engine: Engine, work: Work, unit: Unit, record: Record, advance: Advance) -> tuple[pd.DataFrame | str, float]:
    """Return the unit's rows, or why this model cannot give them, and the seconds that they took."""
    started = time.monotonic()
    try:
        rows = engine.budget.within(partial(unit.run, replace(work, record=record, advance=advance)))
    except Unsupported as reason:
        return str(reason), 0.0
    if not isinstance(rows, pd.DataFrame):
        raise CarrylensError(f"A unit of {unit.table} gave a {type(rows).__name__}. Return a data frame of pandas.")
    # A named index holds data, such as the keys of a group.
    is_data = all(name is not None and name not in rows for name in rows.index.names)
    return rows.reset_index(drop=not is_data), time.monotonic() - started
