"""A Ray actor that holds the model and does one unit at a time, and the form in which it is sent that model."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from carrylens.engine.hub import ADAPTER_FILE, SMALL_FILES, WEIGHT_FILES
from carrylens.engine.loading import find_source
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.methods.opening import Opening
from carrylens.progress import ignore
from carrylens.study.experiment import Unit, Work
from carrylens.study.manifest import Provenance
from carrylens.study.provenance import provenance
from carrylens.study.record import Record
from carrylens.study.running import do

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
            opening, model=source.name, tokenizer=tokenizer, loading=replace(loading, memory=source.memory)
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
