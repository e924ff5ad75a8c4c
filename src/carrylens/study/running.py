"""Running a study: each unit that its folder lacks is done here or on a Ray cluster, all on one and the same model."""

import shlex
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any
from uuid import uuid4

import pandas as pd
import torch

from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Tokens
from carrylens.engine.devices import GIB
from carrylens.errors import CarrylensError, CarrylensWarning, NoEvidence, NoSuchPlace, Unsupported
from carrylens.identity import Identity
from carrylens.methods.opening import Opening
from carrylens.progress import Advance, meter
from carrylens.study.design import Design, joined, left_tables
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import FORMAT, Manifest, ModelFacts, Provenance, carry_over
from carrylens.study.record import Record
from carrylens.study.source import Source
from carrylens.study.units import SCRATCH, USUAL_HEADS, Agenda, Unit, Work, expected_seconds

_LEAST_SECONDS = 2.0
_LENGTH = 16
_FIRST_COUNT = 16
_MOST_COUNT = 4096
# Python and its libraries, and what the allocator holds beyond the batch itself.
_OVERHEAD_GIB = 1.0
# It is given the provenance of each model that is opened, and raises if that model's results would not belong.
Admit = Callable[[Provenance], None]
WorkThrough = Callable[[Agenda, Opening, Admit], None]


@dataclass(frozen=True, eq=False)
class Forecast:
    """What a study has left to do, and what that will take.

    `units` has a row for each unit of work that is not done yet: its `table`, `key`, `label` and `seconds`.
    """

    units: pd.DataFrame
    memory_gib: float
    tokens_per_second: float

    @property
    def seconds(self) -> float:
        return float(self.units["seconds"].sum())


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
        begin(folder, settings, here, agenda.has_work)
        folder.update(experiments=entries)

    with workplace(ray, opening) as work_through, meter("Starting", quiet) as progress:
        agenda = Agenda(units, folder, progress)
        agenda.watch = watch
        work_through(agenda, opening, admit)
    return agenda.tables | left_tables(folder, [each.name for each in design.own])


def measure_without_a_folder(study: Source, opening: Opening, quiet: bool) -> dict[str, pd.DataFrame]:
    """Return the tables of a study whose units read none of each other's. Nothing is stored."""
    with opening.open() as (model, _), meter("Measuring", quiet) as progress:
        work = Work(model, Record(None, {}, study.kind_name), progress.advance)
        return {unit.table: unit.run(work) for unit in Design(study).units()}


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
    """Yield the function that does units, here or on a cluster. The `first` model is checked before one is joined."""
    if ray is None:
        yield _work_here
        return
    if find_spec("ray") is None:
        raise CarrylensError("Ray is not installed. Install the extra on every node: pip install 'carrylens[ray]'.")
    from carrylens.study.cluster import RemoteModel, connected, work_on_cluster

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


def do(
    engine: Engine, work: Work, unit: Unit, record: Record, advance: Advance
) -> tuple[pd.DataFrame | Exception, float]:
    """Return the unit's rows, or the reason why it has none, and the seconds that they took."""
    started = time.monotonic()
    try:
        rows = engine.budget.within(partial(unit.run, replace(work, record=record, advance=advance)))
    except NoSuchPlace:
        raise
    except (Unsupported, NoEvidence) as reason:
        return reason.with_traceback(None), 0.0
    if not isinstance(rows, pd.DataFrame):
        raise CarrylensError(f"A unit of {unit.table} gave a {type(rows).__name__}. Return a data frame of pandas.")
    # A named index holds data, such as the keys of a group.
    is_data = all(name is not None and name not in rows for name in rows.index.names)
    return rows.reset_index(drop=not is_data), time.monotonic() - started


def forecast(engine: Engine, units: Sequence[Unit], expected: Sequence[float] | None = None) -> Forecast:
    """A run that has begun has `expected` seconds for each unit, from its own pace."""
    rate = measured_rate(engine)
    heads = engine.layers * engine.heads
    expected = expected or [unit.cost * (heads / USUAL_HEADS if unit.every_head else 1) / rate for unit in units]
    rows = [(unit.table, unit.key, str(unit), seconds) for unit, seconds in zip(units, expected, strict=True)]
    return Forecast(pd.DataFrame(rows, columns=["table", "key", "label", "seconds"]), memory_needed(engine), rate)


def memory_needed(engine: Engine) -> float:
    """Return the memory in GiB, for the model's weights, a full batch and the recordings."""
    weights = engine.model.get_memory_footprint()
    return (weights + engine.budget.size + engine.budget.room) / GIB + _OVERHEAD_GIB


def measured_rate(engine: Engine) -> float:
    """Measure tokens a second, on ever more texts until a clock can be trusted with them."""

    def read(texts: list[Tokens]) -> list[int]:
        return engine.forward(torch.tensor(texts), Cache()).logits[:, 0].argmax(1).tolist()

    text = tuple(at % engine.anatomy.vocabulary for at in range(_LENGTH))
    count = _FIRST_COUNT
    while True:
        started = time.monotonic()
        engine.budget.within(partial(engine.in_batches, [text] * count, read, len, len))
        if (seconds := time.monotonic() - started) > _LEAST_SECONDS or count == _MOST_COUNT:
            return count * _LENGTH / seconds
        count *= 4


_LIBRARIES = ("carrylens", "torch", "transformers", "tokenizers", "numpy", "pandas", "scipy", "scikit-learn")


def stored_identity(folder: RunFolder) -> Identity | None:
    return None if folder.is_new else folder.manifest.identity


def provenance(engine: Engine, stored: Identity | None = None) -> Provenance:
    """Its identity can be compared with the `stored` one."""
    model = ModelFacts(
        name=engine.name,
        revision=engine.revision,
        fingerprint=engine.fingerprint,
        dtype=engine.dtype_name,
        device=engine.model.device.type,
        layers=engine.layers,
        heads=engine.heads,
        kv_heads=engine.anatomy.kv_heads,
    )
    return Provenance(
        model=model,
        identity=engine.identity if stored is None else engine.identity_like(stored),
        hooks=engine.hooks,
        **engine.prompt_facts,
        versions={library: version(library) for library in _LIBRARIES},
    )


def require_same(folder: RunFolder, here: Provenance) -> None:
    """Refuse a folder whose run had another model or prompt than the provenance `here`."""
    if folder.is_new:
        return
    folder.require(model={"fingerprint": here.model.fingerprint, "dtype": here.model.dtype})
    stored = folder.manifest
    if stored.identity and here.identity and (difference := stored.identity.difference(here.identity)):
        raise CarrylensError(f"This is not the model of the run in {folder.path}: {difference}. Choose another --out.")
    if stored.hooks != here.hooks:
        raise CarrylensError(
            f"The model's hooks or dictionaries are not those of the run in {folder.path}. Choose another --out."
        )
    if stored.example_prompt != here.example_prompt:
        raise CarrylensError(
            f"{folder.path} holds a run with the prompt {stored.example_prompt!r}, and the tokenizer now gives "
            f"{here.example_prompt!r}. Choose another --out."
        )


def _as_flags(model: ModelFacts, is_trained: bool, is_grown: bool) -> str:
    """Return the words of a command that give this very model. A tuning chooses its own precision."""
    revision = ["--revision", model.revision] if model.revision else []
    return "" if is_grown else shlex.join([model.name, *revision, *([] if is_trained else ["--dtype", model.dtype])])


def begin(folder: RunFolder, settings: Mapping[str, Any], here: Provenance, has_work: bool) -> None:
    """Write a new folder's manifest, or check an old one's. Other libraries change only rounding, and just warn."""
    require_same(folder, here)
    sections = dict(settings)
    command = sections.pop("command")(
        _as_flags(here.model, is_trained="training" in sections, is_grown=bool(sections.get("growth")))
    )
    if folder.is_new:
        folder.store(Manifest(id=uuid4().hex, **vars(here), **sections, seconds=0))
    carry_over(folder)
    stored = folder.manifest
    if command not in stored.commands:
        folder.update(commands=[*stored.commands, command])
    if stored.identity is None or not stored.identity.is_hashed:
        # From now on, an older folder is held to the hash of the whole model too.
        folder.update(identity=here.identity)
    now, then = ({**each.versions, "device": each.model.device} for each in (here, stored))
    changed = {name: value for name, value in now.items() if then.get(name) != value}
    if changed and has_work and changed not in stored.resumed_with:
        warnings.warn(f"The run goes on with {changed}, which it did not start with.", CarrylensWarning, stacklevel=5)
        folder.update(resumed_with=[*stored.resumed_with, changed])
