"""Pairs of token sequences, how they are lined up, their answers, and what is to be patched in them. No torch.

Spans are matched by name, and the stretches between them by their order. A stretch is matched by its common start,
and then from its last token, where a word of several tokens is complete. The last tokens of the texts always match.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from carrylens.batching import shared_length
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.sites import Component
from carrylens.tasks.task import Span

Tokens = tuple[int, ...]
# For each of the base's positions, the source's, if it has one.
Counterparts = tuple[int | None, ...]


def lined_up(base: Tokens, source: Tokens, spans: Sequence[Span] = ()) -> Counterparts:
    shared = [span for span in spans if span.base and span.source]
    gaps = zip(
        _between([span.base for span in shared], len(base)),
        _between([span.source for span in shared], len(source)),
        strict=True,
    )
    matched: dict[int, int] = {}
    for span in shared:
        matched |= _from_the_end(span.base, span.source)
    for own, other in gaps:
        common = shared_length([base[own.start : own.stop], source[other.start : other.stop]])
        matched |= zip(own[:common], other[:common], strict=True)
        matched |= _from_the_end(own[common:], other[common:])
    last = len(source) - 1
    return (*(None if matched.get(at) == last else matched.get(at) for at in range(len(base) - 1)), last)


def _stretches(base: Tokens, source: Tokens, spans: Sequence[Span]) -> dict[str, range]:
    """Return the base's stretches in their order, by name. Without spans, the one span is where the texts differ."""
    last = len(base) - 1
    named = {
        span.name: span.base for span in sorted(spans, key=lambda span: span.base.start) if span.base and span.source
    }
    if not spans:
        first = min(last, shared_length([base, source]))
        named = {"the change": range(first, max(first, len(base) - shared_length([base[::-1], source[first:][::-1]])))}
    before, *gaps = _between(list(named.values()), last)
    found = {"start": before}
    for (name, own), gap in zip(named.items(), gaps, strict=True):
        found |= {name: own, f"after {name}": gap}
    return {name: own for name, own in (found | {"last": range(last, last + 1)}).items() if own}


def _between(spans: Sequence[range], length: int) -> list[range]:
    ordered = sorted(spans, key=lambda span: span.start)
    starts = [0, *(span.stop for span in ordered)]
    stops = [*(span.start for span in ordered), length]
    return list(map(range, starts, stops))


def _from_the_end(own: range, other: range) -> dict[int, int]:
    return dict(zip(reversed(own), reversed(other), strict=False))


Method = Literal["screen", "exact"]
Direction = Literal["denoise", "noise"]
# Positions count from 0, or from the prompt's end if they are negative. A name is that of a span, or another place.
Where = Literal["all", "last", "changed"] | tuple[int | str, ...]
_ANSWERS_SHOWN = 5
# Components that are patched together.
Group = tuple[Component, ...]


@dataclass(frozen=True)
class TokenPair:
    """Any of the `targets` is the source's answer, and the `foils` the base's. A user's metric knows it by `number`.

    In a pair that `is_turned`, the texts have changed places, and the answers have not. One that `is_apart` shares no
    work between its texts, whose activations may then differ even where their tokens do not. The positions of
    its `named` places count from the end.
    """

    base: Tokens
    source: Tokens
    targets: tuple[Tokens, ...] = ()
    foils: tuple[Tokens, ...] = ()
    number: int = 0
    spans: tuple[Span, ...] = ()
    named: tuple[tuple[str, tuple[int, ...]], ...] = ()
    is_turned: bool = False
    is_apart: bool = False

    @cached_property
    def counterparts(self) -> Counterparts:
        return lined_up(self.base, self.source, self.spans)

    @cached_property
    def places(self) -> dict[str, range]:
        return _stretches(self.base, self.source, self.spans)

    @cached_property
    def every_place(self) -> dict[str, Sequence[int]]:
        """Return the base's positions under every name that an edit or a patch may give."""
        named = {name: [at % len(self.base) for at in own] for name, own in self.named}
        return {**self.places, "changed": self.changed, **{span.name: span.base for span in self.spans}, **named}

    @cached_property
    def changed(self) -> list[int]:
        """Return where the base's token is lined up with another token."""
        return [at for at, its in enumerate(self.counterparts) if its is not None and self.base[at] != self.source[its]]

    @cached_property
    def start(self) -> int:
        """Return the first position at which the two texts' activations can differ."""
        if self.is_apart:
            return 0
        return next(at for at, its in enumerate(self.counterparts) if its != at or self.base[at] != self.source[at])

    @cached_property
    def turned(self) -> "TokenPair":
        spans = tuple(span.turned for span in self.spans)
        return replace(self, base=self.source, source=self.base, spans=spans, is_turned=not self.is_turned)

    def at(self, where: Where) -> list[int]:
        """Return the wanted positions of the base that the source has too."""
        length = len(self.base)
        if isinstance(where, str):
            wanted = {*{"all": range(length), "last": [length - 1], "changed": self.changed}[where]}
        else:
            wanted = {each % length for each in where if isinstance(each, int) and -length <= each < length}
            wanted.update(at for each in where if isinstance(each, str) for at in self.every_place.get(each, ()))
        return [at for at in sorted(wanted) if self.counterparts[at] is not None]


@dataclass(frozen=True)
class Row:
    """One row of a batch: the pair numbered `index`, and then all but the last token of some of its answers.

    One-token answers all share a row. A metric that reads no answer counts a pair's `first` row alone.
    """

    index: int
    pair: TokenPair
    continuation: Tokens
    first: bool

    def answers(self, among: Sequence[Tokens]) -> list[Tokens]:
        return [answer for answer in among if answer[:-1] == self.continuation]

    def is_a_target(self, written: Sequence[int]) -> bool:
        """Say whether the likeliest tokens, from the prompt's end on, spell one of the targets that this row reads."""
        return tuple(written) in self.answers(self.pair.targets)

    @property
    def counterparts(self) -> Counterparts:
        further = range(len(self.pair.source), len(self.pair.source) + len(self.continuation))
        return (*self.pair.counterparts, *further)

    def positions(self, where: Where) -> list[int]:
        """Return those of the wanted positions at which a patch can change something."""
        length = len(self.pair.base)
        further = range(length, length + len(self.continuation)) if where == "all" else ()
        return [at for at in (*self.pair.at(where), *further) if at >= self.pair.start]

    def first_patched(self, where: Where) -> int:
        if where == "all":
            return self.pair.start
        return next(iter(self.positions(where)), len(self.pair.base) - 1)


def rows_of(pairs: Sequence[TokenPair]) -> list[Row]:
    return [
        Row(index, pair, continuation, first=number == 0)
        for index, pair in enumerate(pairs)
        for number, continuation in enumerate(dict.fromkeys(each[:-1] for each in pair.targets + pair.foils) or [()])
    ]


def counted(position: int, length: int) -> int:
    """Return a position as counted from the start of a text of so many tokens."""
    if not -length <= position < length:
        raise CarrylensError(
            f"A text of {length} tokens has no position {position}. Count from 0, or from -1 for its last token."
        )
    return position % length


def pair_in_words(seen: Mapping[str, Sequence[Any]]) -> list[str]:
    """Return the lines that show a user the first pair, from the tokens of its texts and answers."""
    lines = ["The first pair, token by token, as the model sees it:"]
    for role, tokens in seen.items():
        if role == "left_out":
            lines += tokens
        elif tokens:
            shown = tokens[:_ANSWERS_SHOWN] if role in ("target", "foil") else tokens
            more = f" and {len(tokens) - len(shown)} more" if len(shown) < len(tokens) else ""
            lines.append(f"  {role + ':':7} {' '.join(map(repr, shown))}{more}")
    return lines


@dataclass(frozen=True, kw_only=True)
class Patching:
    """The `groups` are patched exactly. Without any, the `method` is applied to the `site`, in these `layers` or in
    all.

    With `favour_positive`, a screen patches the highest estimates as well as the largest. `by_position` patches each
    group, or each whole layer, at one position after another, or `by_place` at one named place after another. In the
    `direction` of noise, the source's pass is given the base's activations. The metrics in `also` get columns too.
    Each of the `bases`, `[size rank]`, confines a component's patch to a subspace.
    """

    site: str = "head"
    layers: tuple[int, ...] = ()
    where: Where = "all"
    groups: tuple[Group, ...] = ()
    frozen: Group = ()
    method: Method = "screen"
    candidates: int = 24
    favour_positive: bool = False
    by_position: bool = False
    by_place: bool = False
    direction: Direction = "denoise"
    bases: Mapping[Component, Any] = field(default_factory=dict)
    also: tuple[str, ...] = ()


def warn_of_idle_freezes(site: str, named: Group, frozen: Group) -> None:
    def is_fed(held: Component) -> bool:
        return any(component.feeds(held) for component in named or [Component(site, 0, held.head)])

    if idle := [str(held) for held in frozen if not is_fed(held)]:
        warnings.warn(
            f"Freezing {' and '.join(idle)} cannot matter: nothing that is patched comes before it. Freeze a later "
            "component, or patch an earlier one.",
            CarrylensWarning,
            stacklevel=3,
        )
