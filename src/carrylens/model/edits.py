"""The edits that a user can make to a pass, as values. No torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from math import isfinite
from numbers import Integral
from typing import Any, Literal

from carrylens.errors import CarrylensError
from carrylens.sites import Component
from carrylens.variables.subspace import Subspace, as_subspace

_MOST_POSITIONS = 2**20

Names = str | Iterable[str]
Parts = Names | Subspace
Positions = Literal["all", "last"] | int | Iterable[int]


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to some parts at some positions. Make one with a method below. A star in a name stands for every number.

    Positions count from 0, or from the text's end if they are negative. `all` includes the tokens that are generated.
    In a `Subspace`, only its coordinates change, and values and functions are of those.
    """

    _kind: Literal["scale", "mean", "resample", "replace", "add", "apply"]
    _components: tuple[Component, ...]
    _positions: tuple[int, ...] | None
    _given: Any
    _seed: int = 0
    _subspace: Subspace | None = None

    @classmethod
    def _of(cls, kind: Any, components: Any, at: Positions, given: Any, seed: int = 0) -> "Edit":
        subspace = as_subspace(components)
        parts = (subspace.part,) if subspace else as_components(components, stars=True)
        return cls(kind, parts, as_positions(at), given, seed, subspace)

    @classmethod
    def zero(cls, components: Parts, *, at: Positions = "all") -> "Edit":
        return cls.scale(components, 0.0, at=at)

    @classmethod
    def scale(cls, components: Parts, factor: float, *, at: Positions = "all") -> "Edit":
        if not (hasattr(factor, "__float__") and isfinite(factor)):
            raise CarrylensError(f"Cannot scale by {factor!r}. Give a finite number.")
        return cls._of("scale", components, at, float(factor))

    @classmethod
    def mean(cls, components: Parts, texts: Iterable[str], *, at: Positions = "all") -> "Edit":
        """Put in their mean over `texts`: at the same positions, or with `all`, over all their tokens but the first.

        A first token's activations can be a hundred times as large, so it gets the mean of the first tokens.
        """
        return cls._of("mean", components, at, as_texts(texts))

    @classmethod
    def resample(cls, components: Parts, texts: Iterable[str], *, at: Positions = "all", seed: int = 0) -> "Edit":
        """Put in their activations in one of `texts`, drawn at random. With `all` it must have as many tokens."""
        return cls._of("resample", components, at, as_texts(texts), seed)

    @classmethod
    def replace(cls, components: Parts, value: Any, *, at: Positions = "all") -> "Edit":
        """Put in `value`, a tensor: one vector, a row for each position or each text, or `[texts positions size]`."""
        return cls._of("replace", components, at, value)

    @classmethod
    def add(cls, components: Parts, vector: Any, *, at: Positions = "all") -> "Edit":
        """Steer: add `vector`, which may have the shapes that `replace` takes."""
        return cls._of("add", components, at, vector)

    @classmethod
    def apply(cls, components: Parts, function: Callable[[Any], Any], *, at: Positions = "all") -> "Edit":
        """Put in `function(activation)`. It gets `[rows tokens size]`, and must treat each token by itself."""
        if not callable(function):
            raise CarrylensError("Edit.apply takes a function of a tensor. For a fixed value, use Edit.replace.")
        return cls._of("apply", components, at, function)


Edits = Edit | Iterable[Edit]


def as_edits(edits: Edits) -> list[Edit]:
    listed = list(edits) if isinstance(edits, Iterable) else [edits]
    if not all(isinstance(edit, Edit) for edit in listed):
        raise CarrylensError("Each edit must be a carrylens.Edit, such as carrylens.Edit.zero('L9H9').")
    return listed


def as_components(names: Names, site: str = "head", stars: bool = False) -> tuple[Component, ...]:
    listed = names.replace(",", " ").split() if isinstance(names, str) else names
    if not (found := tuple(dict.fromkeys(Component.parse(name, site, stars) for name in listed))):
        raise CarrylensError("No components were given. Give at least one, such as L9H9 or L8MLP.")
    return found


def as_positions(at: Any) -> tuple[int, ...] | None:
    """None for all of them."""
    if isinstance(at, str) and at in ("all", "last"):
        return None if at == "all" else (-1,)
    at = at.tolist() if hasattr(at, "tolist") else at
    listed = list(islice(at, _MOST_POSITIONS + 1)) if isinstance(at, Iterable) else [at]
    if len(listed) > _MOST_POSITIONS:
        raise CarrylensError(f"That is more than {_MOST_POSITIONS:,} positions. For every position, give all.")
    if any(str(getattr(each, "dtype", type(each).__name__)).endswith("bool") for each in listed):
        raise CarrylensError("Positions are numbers, and not a mask. Give those at which the mask is true.")
    if not listed or not all(isinstance(each, Integral) for each in listed):
        raise CarrylensError(f"Cannot read {at!r} as positions. Give all, last, or whole numbers such as 3 or -1.")
    return tuple(map(int, listed))


def as_texts(texts: str | Iterable[str]) -> tuple[str, ...]:
    listed = tuple(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else (texts,)
    if not listed or not all(isinstance(text, str) for text in listed):
        raise CarrylensError("Give a text, or a list of at least one. A sum's text is model.prompt(problem).")
    return listed
