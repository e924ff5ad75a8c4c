"""Spreading a run's units over the workers of a Ray cluster, or of one that contacts nothing but this machine."""

import hashlib
import logging
import os
import socket
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from carrylens.engine.loading import find_source
from carrylens.engine.saved import ADAPTER_FILE, SMALL_FILES, WEIGHT_FILES
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.methods.opening import Opening
from carrylens.progress import ignore
from carrylens.study.manifest import Provenance
from carrylens.study.record import Record
from carrylens.study.running import do, provenance
from carrylens.study.units import Agenda, Unit, Work

_PIECE_BYTES = 2**26
# A call's result, and the warnings that it gave.
Reply = tuple[Any, list[str]]


@dataclass(frozen=True)
class RemoteModel:
    """Each node downloads a hub model itself, at one commit. A folder's `files` travel through Ray, in pieces."""

    opening: Opening
    code: str
    files: Mapping[str, Sequence["ray.ObjectRef[bytes]"]] | None = None

    @classmethod
    def of(cls, opening: Opening) -> "RemoteModel":
        """Run the checks that need neither weights nor a cluster."""
        source, _ = opening.found
        if (loading := source.by_name) is None:
            raise CarrylensError(
                "A loaded model cannot be sent to Ray. Write it with save_pretrained; give the folder."
            )
        if ":" in loading.device:
            raise CarrylensError(f"Ray gives each worker its GPU, so {loading.device} cannot be chosen. Use cuda.")
        tokenizer = source.tokenizer if source.is_shared else opening.tokenizer
        by_name = replace(
            opening,
            model=source.name,
            tokenizer=tokenizer,
            loading=replace(loading, memory=source.memory),
            dictionaries=source.dictionaries,
        )
        return cls(by_name, _code_digest())

    def with_files(self) -> "RemoteModel":
        if not (folder := Path(self.opening.model).expanduser()).is_dir():
            return self
        files = {}
        for path in (
            path
            for pattern in [*SMALL_FILES, *WEIGHT_FILES, ADAPTER_FILE]
            for path in folder.glob(pattern)
            if path.is_file()
        ):
            with path.open("rb") as file:
                files[path.name] = [ray.put(piece) for piece in iter(partial(file.read, _PIECE_BYTES), b"")]
        return replace(self, files=files)


class Worker:
    """A Ray actor that holds the model, and does one unit at a time.

    It writes nothing that lasts, so a fit that it loses starts again.
    """

    def answer(self) -> None:
        """Calls run in order, so a reply shows that the worker lived to start the next one."""

    def open(self, model: RemoteModel) -> Reply:
        if _code_digest() != model.code:
            raise CarrylensError("Its node has other carrylens code than this one. Install the same on them all.")
        return _noting_warnings(partial(self._open, model))

    def do(self, unit: Unit, record: Record) -> Reply:
        return _noting_warnings(partial(do, self._engine, self._work, unit, record, ignore))

    def _open(self, model: RemoteModel) -> Provenance:
        self._held = ExitStack()
        opening = model.opening
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for name, pieces in (model.files or {}).items():
                with (Path(folder) / name).open("wb") as file:
                    file.writelines(ray.get(piece) for piece in pieces)
            source = find_source(opening.model if model.files is None else folder, opening.tokenizer, opening.loading)
            found = replace(opening, model=replace(source, name=opening.model), loading=Loading())
            opened, self._engine = self._held.enter_context(found.open())
        self._work = Work(opened)
        return provenance(self._engine, opening.expected)


def _code_digest() -> str:
    """Two commits may have one version number."""
    package = Path(__file__).parents[1]
    sources = sorted(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    return hashlib.sha256("".join(sources).encode()).hexdigest()


def _noting_warnings(work: Callable[[], Any]) -> Reply:
    with warnings.catch_warnings(record=True) as caught:
        result = work()
    return result, [str(each.message) for each in caught if each.category is CarrylensWarning]


_ADDRESSES = "Give a head node's HOST:PORT or ray://HOST:PORT, auto on a node, or local to start a cluster here."
_SECONDS_TO_ANSWER = 5
_PRIVATE_SETTINGS: list[tuple[str, str, object]] = [
    ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
    ("ray._private.node:Node", "start_api_server", lambda *_, **__: None),
]


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make the Ray nodes that are started inside listen on loopback, and send nothing out.

    Ray has no option for all of that. Even without the dashboard and usage statistics, its API server asks the metadata
    addresses of three clouds where it is; nothing here needs that server, so it is not started. A Ray that
    lacks those private names is refused.
    """
    with ExitStack() as stack:
        for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, "0")
        for path, name, value in _PRIVATE_SETTINGS:
            try:
                owner = resolve_name(path)
                stack.callback(setattr, owner, name, getattr(owner, name))
            except (ImportError, AttributeError) as error:
                raise CarrylensError(
                    f"Ray {ray.__version__} has no {name}, so a cluster started here might listen to the network or "
                    "call out. Start one yourself with `ray start --head`, and give --ray auto."
                ) from error
            setattr(owner, name, value)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller has already made is used with `auto`, and left open."""
    with ExitStack() as stack:
        # Ray prints its notices on standard output, which is for results.
        stack.enter_context(redirect_stdout(sys.stderr))
        if ray.is_initialized():
            if address != "auto":
                raise CarrylensError("This process is connected to Ray already. Pass ray='auto' to use that cluster.")
        else:
            own = {"include_dashboard": False} if address == "local" else {}
            if own:
                stack.enter_context(loopback_only())
            elif address != "auto":
                _knock(address)
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)  # type: ignore[arg-type]
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise CarrylensError(f"Cannot use the Ray cluster {address!r}: {error} {_ADDRESSES}") from error
        yield


def worker_places(use_gpus: bool) -> list[dict[str, Any]]:
    """Return the actor options of each worker: one for each GPU, or where there is none, one for each node."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    kind = "GPU" if use_gpus and any(node["Resources"].get("GPU") for node in nodes) else "CPU"
    places = []
    for node in (node for node in nodes if node["Resources"].get(kind, 0) >= 1):
        count = int(node["Resources"]["GPU"]) if kind == "GPU" else 1
        shares = {"num_cpus": int(node["Resources"].get("CPU", 0)) // count, "num_gpus": int(kind == "GPU")}
        places += [shares | {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)}] * count
    if not places:
        raise CarrylensError("No node of the Ray cluster offers a CPU or a GPU. Start its worker nodes first.")
    return places


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_ANSWER).close()
    except (OSError, ValueError, OverflowError) as error:
        raise CarrylensError(f"No Ray cluster answers at {address!r}. {_ADDRESSES}") from error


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
