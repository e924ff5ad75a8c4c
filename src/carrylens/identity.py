"""What makes a model, or a user's code that measures, the one that a run or a plan was made with. No torch.

A function is followed to all that it uses, until that is a library's. An object is taken apart as pickle would take it
apart. One that cannot be is known by its address, and so counts as changed.
"""

import copyreg
import hashlib
import inspect
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

HASH = "xxh3"


@dataclass(frozen=True)
class Identity:
    """What tells one model from another.

    `weights` has a hash of all weights for each precision in which they can be compared, `rounded` among them.
    `settings` are the config's, by their dotted names.
    """

    weights: dict[str, str]
    settings: dict[str, Any]
    tokenizer: str
    adapters: str

    @property
    def is_hashed(self) -> bool:
        """The first identities that were stored have sums of the weights instead."""
        return any(name.startswith(HASH) for name in self.weights)

    def difference(self, other: "Identity") -> str | None:
        """Return how the other model differs, if it does.

        A setting that only one library version knows does not count.
        """
        if any(other.weights.get(precision, own) != own for precision, own in self.weights.items()):
            return "its weights differ"
        for name, own in self.settings.items():
            if (its := other.settings.get(name, own)) != own:
                return f"its {name} is {its!r}, not {own!r}"
        if self.tokenizer != other.tokenizer:
            return "its tokenizer differs"
        return None if self.adapters == other.adapters else "its adapters are switched or scaled differently"


_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LARGEST_LISTED = 10_000


def code_digest(function: object) -> str:
    """Comments do not count."""
    return hashlib.sha256(repr(list(_contents(function, {}))).encode()).hexdigest()[:16]


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | range | None):
        yield value
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif id(value) in seen:
        yield "again", seen[id(value)][0]
    else:
        # The value is kept, so that its address cannot become another's.
        seen[id(value)] = len(seen), value
        parts = list(_parts(value))
        if parts:
            yield "parts", len(parts)
        for part in parts:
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
    if isinstance(value, FunctionType):
        return _of_a_function(value)
    if isinstance(value, property | cached_property):
        return (value.fget if isinstance(value, property) else value.func,)
    if isinstance(value, type):
        return (repr(value),) if _is_a_library(value.__module__) else (value.__bases__, _members(value))
    if isinstance(value, ModuleType):
        return () if _is_a_library(value.__name__) else _members(value)
    if isinstance(value, Path):
        return str(value), _file_digest(value)
    if is_dataclass(value):
        return type(value), [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, np.ndarray | np.generic) or (hasattr(type(value), "detach") and hasattr(value, "shape")):
        return (_numbers(value),)
    if hasattr(value, "__wrapped__"):
        # A cached function is an object that holds the real one.
        return (value.__wrapped__,)
    return type(value), _as_pickled(value)


def _of_a_function(function: FunctionType) -> Iterable[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if _is_a_library(function.__globals__.get("__name__", "")):
        # A library's decorator holds the user's function.
        return function.__module__, function.__qualname__, *cells
    used = [function.__globals__.get(name) for name in _names(function.__code__)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, *used, *cells


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _members(holder: type | ModuleType) -> list[Any]:
    own = vars(holder).items()
    return [member for name, member in own if not name.startswith(("__", "_abc_")) or inspect.isfunction(member)]


def _is_a_library(module: str) -> bool:
    if module.partition(".")[0] in (*sys.stdlib_module_names, "carrylens"):
        return True
    return str(getattr(sys.modules.get(module), "__file__", "")).startswith(_LIBRARIES) and module != "__main__"


def _file_digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _numbers(array: Any) -> Any:
    """Return the numbers of an array or a tensor."""
    if np.prod(array.shape) <= _LARGEST_LISTED or array.dtype == object:
        return array.tolist()
    plain = array if isinstance(array, np.ndarray) else array.detach().cpu().double().numpy()
    return hashlib.sha256(plain.tobytes()).hexdigest()


def _as_pickled(value: Any) -> Any:
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
        return repr(value)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
