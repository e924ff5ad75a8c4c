"""A user's experiments: reading their files, and noticing when the code that measures has changed. No torch."""

import hashlib
import os
import runpy
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from carrylens.errors import CarrylensError
from carrylens.runs.experiment import Experiment

ExperimentLike = Experiment | str | os.PathLike[str]


def as_experiments(given: ExperimentLike | Iterable[ExperimentLike]) -> list[Experiment]:
    found: list[Experiment] = []
    for each in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(each, Experiment | str | os.PathLike):
            raise CarrylensError(f"{each!r} is no experiment. Give a carrylens.Experiment, or a file that makes one.")
        found += [each] if isinstance(each, Experiment) else _in_file(Path(each))
    return found


def _in_file(path: Path) -> list[Experiment]:
    if not path.is_file():
        raise CarrylensError(f"Cannot read {path}: there is no such file. Give the Python file of an experiment.")
    try:
        # Its module is not importable afterwards, so Ray sends the functions themselves to its workers.
        names = runpy.run_path(str(path), run_name="carrylens_experiment")
    except SyntaxError as error:
        raise CarrylensError(f"{path} is not valid Python: {error}. Mend it, and run the command again.") from error
    found = {id(value): value for value in names.values() if isinstance(value, Experiment)}
    if not found:
        raise CarrylensError(f"{path} makes no experiment. End it with EXPERIMENT = carrylens.Experiment(...).")
    return list(found.values())


def code_digest(function: object) -> str:
    """Of a function, and the functions and plain values of its file that it uses. Comments do not count."""
    return hashlib.sha256(repr(list(_contents(function, {}))).encode()).hexdigest()[:16]


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | range | None):
        yield value
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif id(value) not in seen:
        seen[id(value)] = value
        for part in _parts(value):
            yield from _contents(part, seen)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type | ModuleType):
        return ()
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    if hasattr(value, "tolist"):
        return (value.tolist(),)
    if not isinstance(value, FunctionType):
        # A cached function is an object that holds the real one.
        return (getattr(value, "__wrapped__", None),)
    used = [value.__globals__.get(name) for name in _names(value.__code__)]
    own = [each for each in used if not isinstance(each, FunctionType) or each.__globals__ is value.__globals__]
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return value.__code__, value.__defaults__, value.__kwdefaults__, own, cells


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
