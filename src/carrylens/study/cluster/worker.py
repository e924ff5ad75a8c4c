"""A Ray actor that holds the model and does one unit at a time, and the order that tells it what to load."""

import hashlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from carrylens.engine.hub import SMALL_FILES, WEIGHT_FILES
from carrylens.engine.loading import find_source, open_engine
from carrylens.engine.settings import Loading, Prompting
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.progress import ignore
from carrylens.repair.apply import check_plan
from carrylens.repair.plan import Plan
from carrylens.repair.settings import Calibration
from carrylens.study.design import Design
from carrylens.study.folder import Record
from carrylens.study.provenance import provenance
from carrylens.study.units import Bench, Unit

_PIECE_BYTES = 2**26
# A call's result, and the warnings that it gave.
Reply = tuple[Any, list[str]]


@dataclass(frozen=True)
class Order:
    """Each node downloads a hub model itself, at one commit. A folder's `files` travel through Ray, in pieces."""

    name: str
    tokenizer: Any
    loading: Loading
    prompting: Prompting
    calibration: Calibration
    given: Mapping[str, Plan]
    code: str
    files: Mapping[str, Sequence["ray.ObjectRef[bytes]"]] | None = None

    @classmethod
    def of(cls, design: Design, model: Any, tokenizer: Any, loading: Loading) -> "Order":
        """Runs the checks that need neither weights nor a cluster."""
        if not isinstance(model, str | os.PathLike):
            raise CarrylensError(
                "A loaded model cannot be sent to Ray. Write it with save_pretrained; give the folder."
            )
        if ":" in loading.device:
            raise CarrylensError(f"Ray gives each worker its GPU, so {loading.device} cannot be chosen. Use cuda.")
        source = find_source(model, tokenizer, design.prompting, Loading(revision=loading.revision))
        source.prompter.check(design.longest)
        settings = (replace(loading, revision=source.revision), design.prompting, design.calibration, design.given)
        return cls(source.name, tokenizer, *settings, _code_digest())

    def with_files(self) -> "Order":
        if not (folder := Path(self.name).expanduser()).is_dir():
            return self
        files = {}
        for path in (path for pattern in SMALL_FILES + WEIGHT_FILES for path in folder.glob(pattern) if path.is_file()):
            with path.open("rb") as file:
                files[path.name] = [ray.put(piece) for piece in iter(partial(file.read, _PIECE_BYTES), b"")]
        return replace(self, files=files)


class Worker:
    """It writes nothing that lasts, so a fit that it loses starts again."""

    def answer(self) -> None:
        """Calls run in order, so a reply shows that the worker lived to start the next one."""

    def open(self, order: Order) -> Reply:
        if _code_digest() != order.code:
            raise CarrylensError("Its node has other carrylens code than this one. Install the same on them all.")
        return _noting_warnings(partial(self._open, order))

    def do(self, unit: Unit, record: Record) -> Reply:
        return _noting_warnings(partial(self._bench.do, unit, record, ignore))

    def _open(self, order: Order) -> dict[str, Any]:
        self._held = ExitStack()
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for name, pieces in (order.files or {}).items():
                with (Path(folder) / name).open("wb") as file:
                    file.writelines(ray.get(piece) for piece in pieces)
            model = order.name if order.files is None else folder
            engine = self._held.enter_context(open_engine(model, order.tokenizer, order.prompting, order.loading))
        engine.name = order.name
        for plan in order.given.values():
            check_plan(plan, engine)
        self._bench = Bench(engine, None, order.calibration, order.given)
        return provenance(engine)


def _code_digest() -> str:
    """Two commits may have one version number."""
    package = Path(__file__).parents[2]
    sources = sorted(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    return hashlib.sha256("".join(sources).encode()).hexdigest()


def _noting_warnings(work: Callable[[], Any]) -> Reply:
    with warnings.catch_warnings(record=True) as caught:
        result = work()
    return result, [str(each.message) for each in caught if each.category is CarrylensWarning]
