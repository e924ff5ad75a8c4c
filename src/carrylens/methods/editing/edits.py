"""The edits that a user can make to a pass, as values. No torch."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from typing import Any, Literal

from carrylens.errors import CarrylensError
from carrylens.methods.editing.places import At, Place
from carrylens.methods.variables.subspace import Subspace, as_subspace
from carrylens.sites import Component
from carrylens.tasks.task import Task

Names = str | Iterable[str]
Parts = Names | Subspace
Donors = Iterable[str] | Task


@dataclass(frozen=True)
class Reweighting:
    """What `Edit.attention` does to the weights on the place `to`."""

    to: Place
    scale: float
    add: float
    only: bool
    renormalise: bool


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to some parts at a place. Make one with a method below. A star in a part's name stands for every number.

    `at` is `all`, `last`, the name of a task's span, a position, a slice, a list of those, or a list of positions for
    each text. Negative positions count from the text's end. `all` and an open slice include the generated tokens.
    In a `Subspace`, only its coordinates change, and values and functions are of those.
    """

    _kind: Literal["scale", "mean", "resample", "replace", "add", "apply", "patch", "attention"]
    _components: tuple[Component, ...]
    _place: Place
    _given: Any
    _seed: int = 0
    _subspace: Subspace | None = None
    _is_for_last_token: bool = False

    @classmethod
    def _of(cls, kind: Any, components: Any, at: At, given: Any, seed: int = 0) -> "Edit":
        subspace = as_subspace(components)
        parts = (subspace.part,) if subspace else as_components(components, stars=True)
        return cls(kind, parts, Place.of(at), given, seed, subspace)

    @classmethod
    def zero(cls, components: Parts, *, at: At = "all") -> "Edit":
        return cls.scale(components, 0.0, at=at)

    @classmethod
    def scale(cls, components: Parts, factor: float, *, at: At = "all") -> "Edit":
        return cls._of("scale", components, at, _finite(factor, "scale by"))

    @classmethod
    def mean(cls, components: Parts, texts: Donors, *, at: At = "all") -> "Edit":
        """Put in their mean over `texts`, or a task's sources: at each listed position, or over a place's tokens.

        A first token's activations can be a hundred times as large, so first tokens have a mean of their own.
        """
        return cls._of("mean", components, at, texts if isinstance(texts, Task) else as_texts(texts))

    @classmethod
    def resample(cls, components: Parts, texts: Donors, *, at: At = "all", seed: int = 0) -> "Edit":
        """Put in their activations in another of `texts`, drawn from those with as many tokens at that place."""
        return cls._of("resample", components, at, texts if isinstance(texts, Task) else as_texts(texts), seed)

    @classmethod
    def replace(cls, components: Parts, value: Any, *, at: At = "all") -> "Edit":
        """Put in `value`, a tensor: one vector, a row for each position or each text, or `[texts positions size]`."""
        return cls._of("replace", components, at, value)

    @classmethod
    def add(cls, components: Parts, vector: Any, *, at: At = "all") -> "Edit":
        """Steer: add `vector`, which may have the shapes that `replace` takes."""
        return cls._of("add", components, at, vector)

    @classmethod
    def apply(cls, components: Parts, function: Callable[[Any], Any], *, at: At = "all") -> "Edit":
        """Put in `function(activation)`. It gets `[rows tokens size]`, and must treat each token by itself."""
        if not callable(function):
            raise CarrylensError("Edit.apply takes a function of a tensor. For a fixed value, use Edit.replace.")
        return cls._of("apply", components, at, function)

    @classmethod
    def patch(cls, components: Parts, *, at: At = "all") -> "Edit":
        """Put in their activations in the pair's other text, at the tokens that are lined up with this place."""
        return cls._of("patch", components, at, None)

    @classmethod
    def attention(
        cls,
        heads: Names,
        to: At,
        *,
        at: At = "last",
        scale: float | None = None,
        add: float = 0.0,
        only: bool = False,
        renormalise: bool = False,
    ) -> "Edit":
        """Change, after the softmax, the weight that the tokens `at` one place give to each token of the place `to`.

        It is multiplied by `scale`, and then gains `add`. With `only`, all weight goes there instead, in equal shares.
        With none of those, the place is hidden. The weights no longer add up to 1, unless you `renormalise` them.
        """
        if only and (scale is not None or add):
            raise CarrylensError("With only, all attention goes to that place. Leave out scale and add.")
        factor = float(bool(add)) if scale is None else _finite(scale, "scale by")
        edit = cls._of(
            "attention", heads, at, Reweighting(Place.of(to), factor, _finite(add, "add"), only, renormalise)
        )
        if edit._subspace or any(part.site != "head" for part in edit._components):
            raise CarrylensError("Only heads have attention. Name some, such as L9H9, or a layer's, as L9H*.")
        return edit

    def for_last_token(self) -> "Edit":
        """Return this edit of keys or values as one that the text's last token alone reads."""
        if any(part.site not in ("key", "value") for part in self._components):
            raise CarrylensError("Only keys and values are read by other tokens. For other parts, give at='last'.")
        return dataclasses.replace(self, _is_for_last_token=True)


Edits = Edit | Iterable[Edit]


def as_edits(edits: Edits) -> list[Edit]:
    listed = list(edits) if isinstance(edits, Iterable) else [edits]
    if not all(isinstance(edit, Edit) for edit in listed):
        raise CarrylensError("Each edit must be a carrylens.Edit, such as carrylens.Edit.zero('L9H9').")
    return listed


def as_components(names: Names, site: str = "head", stars: bool = False) -> tuple[Component, ...]:
    listed = names.replace(",", " ").split() if isinstance(names, str) else names
    if not isinstance(listed, Iterable):
        raise CarrylensError(f"Cannot read {names!r} as parts of a model. Give names, such as L9H9 or L8MLP.")
    if not (found := tuple(dict.fromkeys(Component.parse(name, site, stars) for name in listed))):
        raise CarrylensError("No components were given. Give at least one, such as L9H9 or L8MLP.")
    return found


def as_texts(texts: str | Iterable[str]) -> tuple[str, ...]:
    listed = tuple(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else (texts,)
    if not listed or not all(isinstance(text, str) for text in listed):
        raise CarrylensError("Give a text, or a list of at least one. A sum's text is model.prompt(problem).")
    return listed


def _finite(number: Any, purpose: str) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if isfinite(number):
            return float(number)
    raise CarrylensError(f"Cannot {purpose} {number!r}. Give a finite number.")
