"""Spreading a run's units over the workers of a Ray cluster."""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.methods.opening import Opening
from carrylens.study.agenda import Agenda
from carrylens.study.connection import worker_places
from carrylens.study.experiment import Unit
from carrylens.study.manifest import Provenance
from carrylens.study.worker import RemoteModel, Worker

# Work that has killed so many workers would kill the next one too.
_MOST_LOSSES = 3
_PATIENCE_SECONDS = 60
_NO_ROOM = (
    "Ray has found no room for a worker, which needs a free GPU with its share of the CPUs, or else a whole free node. "
    "The run waits for that. Free one, or stop with Ctrl-C; finished work is kept."
)


class _Call(NamedTuple):
    """One request that a worker is busy with.

    `unit` is None while the model loads. `begun` is the worker's answer just before the call.
    """

    worker: int
    unit: Unit | None
    begun: Any


def work_on_cluster(agenda: Agenda, opening: Opening, admit: Callable[[Provenance], None]) -> None:
    pool = _Pool(RemoteModel.of(opening).with_files(), agenda, admit)
    try:
        pool.run()
    finally:
        for actor in pool.actors.values():
            ray.kill(actor)


class _Pool:
    def __init__(self, model: RemoteModel, agenda: Agenda, admit: Callable[[Provenance], None]) -> None:
        self.model = model
        self.agenda = agenda
        self.admit = admit
        self.places = dict(enumerate(worker_places((model.opening.loading or Loading()).device != "cpu"), 1))
        agenda.workers = len(self.places)
        self.actors: dict[int, Any] = {}
        self.calls: dict[Any, _Call] = {}
        self.last_sign = time.monotonic()
        self.idle: list[int] = []
        self.losses: Counter[object] = Counter()
        self.finished: Counter[int] = Counter()

    def run(self) -> None:
        for worker in self.places:
            self._start(worker)
        # Even a finished run waits for one worker, which shows that the model is the same.
        while not (self.agenda.done and self.idle):
            self._show()
            for call in ray.wait(list(self.calls), timeout=1)[0]:
                self._receive(call)
            while self.idle and (task := self.agenda.take()):
                self._call(self.idle.pop(0), task[0], "do", *task)
        counts = ", ".join(str(self.finished[worker]) for worker in self.places)
        self.agenda.progress.say(f"Units done by each worker: {counts}.")

    def _show(self) -> None:
        working = [str(call.unit) for call in self.calls.values() if call.unit is not None]
        label = f"{len(working)} of {len(self.places)} workers: {working[0]}" if working else "Waiting for workers"
        self.agenda.progress.label = label
        self.agenda.progress.advance(0.0)
        if self.idle or ray.wait([call.begun for call in self.calls.values()], timeout=0)[0]:
            self.last_sign = time.monotonic()
        elif time.monotonic() - self.last_sign > _PATIENCE_SECONDS:
            self.last_sign = time.monotonic()
            warnings.warn(_NO_ROOM, CarrylensWarning, stacklevel=1)

    def _call(self, worker: int, unit: Unit | None, method: str, *arguments: object) -> None:
        begun = self.actors[worker].answer.remote()
        self.calls[getattr(self.actors[worker], method).remote(*arguments)] = _Call(worker, unit, begun)

    def _start(self, worker: int) -> None:
        self.actors[worker] = ray.remote(Worker).options(**self.places[worker]).remote()
        self._call(worker, None, "open", self.model)

    def _receive(self, call: Any) -> None:
        worker, unit, begun = self.calls.pop(call)
        try:
            result, messages = ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, CarrylensError):
                raise CarrylensError(f"On worker {worker}: {error.cause}") from error
            raise
        except RayError as error:
            self._replace(worker, unit, begun, error)
            return
        for message in messages:
            warnings.warn(message, CarrylensWarning, stacklevel=1)
        if unit is None:
            self.admit(result)
            self.losses[worker] = 0
        else:
            self.agenda.finish(unit, *result)
            self.agenda.progress.advance(self.agenda.share(unit))
            self.finished[worker] += 1
        self.idle.append(worker)

    def _replace(self, worker: int, unit: Unit | None, begun: Any, error: RayError) -> None:
        ray.kill(self.actors[worker])
        work, label = (worker, "Loading the model") if unit is None else ((unit.table, unit.key), str(unit))
        # A unit is not to blame for a worker that had died while idle, as several do when a node is lost.
        self.losses[work] += unit is None or _succeeded(begun)
        if self.losses[work] == _MOST_LOSSES:
            raise CarrylensError(
                f"{_MOST_LOSSES} workers were lost at one piece of work ({label}). Ray says: {str(error)[-400:]} Check "
                "that each node has carrylens and enough memory, then run the same command; finished work is kept."
            ) from error
        self.agenda.progress.say(f"Worker {worker} was lost ({label}). That work is done again.")
        if unit is not None:
            self.agenda.put_back(unit)
        self._start(worker)


def _succeeded(call: Any) -> bool:
    try:
        ray.get(call)
    except RayError:
        return False
    return True
