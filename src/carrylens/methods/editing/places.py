"""Where in a text an edit acts, or an activation is read. No torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

from carrylens.errors import CarrylensError
from carrylens.methods.patching.lining import Tokens
from carrylens.methods.patching.pairs import TokenPair, counted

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
        places: dict[str, Sequence[int]] = {**pair.places, "changed": pair.changed}
        places |= {span.name: span.base for span in pair.spans}
        return cls(pair.base, pair.number, places, pair)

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
