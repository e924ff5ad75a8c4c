"""The edits that a user can make to a pass, and the places at which they act, as values. No torch."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from math import isfinite
from numbers import Integral
from typing import Any, Literal, NamedTuple

from carrylens.errors import CarrylensError
from carrylens.methods.patching.pairs import TokenPair, Tokens, counted
from carrylens.methods.variables.subspace import Subspace, by_part, names_and_subspaces
from carrylens.sites import Component
from carrylens.tasks.task import Task

# What a user writes: all, last, a name, a position or a slice, a list of those, or a list of positions for each text.
At = Any
_MOST_POSITIONS = 2**20


@dataclass(frozen=True)
class Text:
    """One of a call's texts, with its `number` among them and its named `places`.

    It is the base of its `pair`, and may be followed by an `ending`, which is the start of an answer.
    """

    tokens: Tokens
    number: int = 0
    places: Mapping[str, Sequence[int]] = field(default_factory=dict)
    pair: TokenPair | None = None
    ending: Tokens = ()

    @classmethod
    def base_of(cls, pair: TokenPair) -> "Text":
        return cls(pair.base, pair.number, pair.every_place, pair)

    @classmethod
    def source_of(cls, pair: TokenPair) -> "Text":
        return cls.base_of(pair.turned)


class _Slice(NamedTuple):
    """A slice that can be hashed."""

    start: int
    stop: int | None
    step: int

    def within(self, length: int, further: int) -> range:
        start = self.start if self.start >= 0 else max(0, length + self.start)
        stop = length + further if self.stop is None else self.stop
        return range(start, min(stop, length + further) if stop >= 0 else length + stop, self.step)


@dataclass(frozen=True)
class Place:
    """The tokens of all its `parts`, or else those that `by_text` lists for each text of a call."""

    parts: tuple[int | str | _Slice, ...] = ()
    by_text: tuple["Place", ...] = ()

    @classmethod
    def of(cls, at: At) -> "Place":
        listed = _listed(at)
        if not listed:
            raise CarrylensError("No positions were given. Give all, last, a span's name, or numbers such as 3 or -1.")
        if all(isinstance(each, Iterable) and not isinstance(each, str) for each in listed):
            return cls(by_text=tuple(cls(tuple(map(_part, _listed(each)))) for each in listed))
        return cls(tuple(map(_part, listed)))

    @property
    def is_fixed(self) -> bool:
        """Say whether it is a list of positions, so that every text has as many of them."""
        return not self.by_text and all(isinstance(part, int) for part in self.parts)

    @property
    def reach(self) -> int | None:
        """Return the length that a text needs to have this place, or None if the place moves with the text."""
        bounds = [bound for part in self.parts for bound in (part[:2] if isinstance(part, _Slice) else [part])]
        if self.by_text or any(isinstance(bound, str) or (bound or 0) < 0 for bound in bounds):
            return None
        return max((part for part in self.parts if isinstance(part, int)), default=0) + 1

    def require_in(self, texts: Sequence[Text]) -> None:
        """Refuse a name that none of the texts has, and lists of positions for another number of texts."""
        if self.by_text and len(self.by_text) != len(texts):
            raise CarrylensError(f"Give a list of positions for each of the {len(texts)} texts.")
        names = {part for own in (self, *self.by_text) for part in own.parts if isinstance(part, str)}
        known = dict.fromkeys(name for text in texts for name in text.places)
        if unknown := sorted(names - known.keys()):
            fix = f"Their places are {', '.join(known)}" if known else "Give a task from read_task, with its spans"
            raise CarrylensError(f"These texts have no place {unknown[0]!r}. {fix}, or give all, last or positions.")

    def within(self, text: Text, further: int = 0) -> list[int]:
        """Return its positions in a text, after which so many `further` tokens are fed in."""
        if self.by_text:
            return self.by_text[text.number].within(text, further)
        length = len(text.tokens)
        positions: list[int] = []
        for part in self.parts:
            if isinstance(part, _Slice):
                positions += part.within(length, further)
            elif isinstance(part, str):
                positions += text.places.get(part, ())
            else:
                positions.append(counted(part, length))
        return positions


def _listed(at: At) -> list[Any]:
    at = at.tolist() if hasattr(at, "tolist") else at
    if isinstance(at, str) or not isinstance(at, Iterable):
        return [at]
    if len(listed := list(islice(at, _MOST_POSITIONS + 1))) > _MOST_POSITIONS:
        raise CarrylensError(f"That is more than {_MOST_POSITIONS:,} positions. For every position, give all.")
    return [each.tolist() if hasattr(each, "tolist") else each for each in listed]


def _part(given: object) -> int | str | _Slice:
    if isinstance(given, bool):
        raise CarrylensError("Positions are numbers, and not a mask. Give those at which the mask is true.")
    if isinstance(given, Integral):
        return int(given)
    if isinstance(given, str):
        return {"all": _Slice(0, None, 1), "last": -1}.get(given, given)  # type: ignore[return-value]
    if isinstance(given, slice):
        part = _Slice(given.start or 0, given.stop, 1 if given.step is None else given.step)
        if all(isinstance(bound, Integral | None) for bound in part) and part.step > 0:
            return part
    raise CarrylensError(
        f"Cannot read {given!r} as positions. Give all, last, a span's name, a forward slice, or whole numbers such as "
        "3 or -1."
    )


Names = str | Iterable[str]
Parts = str | Subspace | Iterable[str | Subspace]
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
    In a `Subspace`, only its coordinates change, and values and functions are of those. Parts may be a list of names
    and subspaces, in which the subspaces of one component become their joint span.
    """

    _kind: Literal["scale", "mean", "resample", "replace", "add", "apply", "patch", "attention"]
    _components: tuple[Component, ...]
    _place: Place
    _given: Any
    _seed: int = 0
    _subspaces: Mapping[Component, Subspace] = field(default_factory=dict)
    _is_for_last_token: bool = False

    @classmethod
    def _of(cls, kind: Any, components: Any, at: At, given: Any, seed: int = 0) -> "Edit":
        wholes, subspaces = as_parts(components, stars=True)
        joined = by_part(subspaces, wholes)
        return cls(kind, (*wholes, *joined), Place.of(at), given, seed, joined)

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
        """Put in `function(activation)`. It gets `[rows tokens size]` on the CPU, and must treat each token alone."""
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
        if edit._subspaces or any(part.site != "head" for part in edit._components):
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


def as_parts(given: Parts, site: str = "head", stars: bool = False) -> tuple[tuple[Component, ...], list[Subspace]]:
    """Return the whole components and the subspaces among a call's parts."""
    names, subspaces = names_and_subspaces(given)
    return (as_components(names, site, stars) if names or not subspaces else ()), subspaces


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
