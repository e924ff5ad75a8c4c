"""A task: pairs of texts with their answers, spans and groups, and its split into sets that share no text.

Hashes of the texts decide, so the order of a file's rows, and repeats among them, change nothing. Pairs that are linked
by a common text, or by a value of the column that is held out, stay together. A large web of linked pairs, such as all
those of one template, would make the sets unlike each other. So it is cut, and the pairs that would join two sets are
left out.
"""

import hashlib
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from carrylens.batching import grouped
from carrylens.errors import CarrylensError

OwnMetric = Callable[[Any, pd.DataFrame], Any]


@dataclass(frozen=True)
class Answers:
    """A pair's targets or its foils. A file may give them as texts, as the numbers of single tokens, or as both."""

    texts: tuple[str, ...] = ()
    ids: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.texts or self.ids)


class Span(NamedTuple):
    """A named stretch of both texts, in characters or in tokens. It is empty in a text that lacks it."""

    name: str
    base: range
    source: range

    @property
    def turned(self) -> "Span":
        return Span(self.name, self.source, self.base)


@dataclass(frozen=True)
class TextPair:
    """Two texts. The `targets` are the source's answers, and the `foils` the base's.

    A source that knows its tokens may name `places` that both texts share, by positions that count from their ends.
    Unlike spans, those may overlap.
    """

    base: str
    source: str
    targets: Answers
    foils: Answers
    spans: tuple[Span, ...] = ()
    group: str = ""
    places: tuple[tuple[str, tuple[int, ...]], ...] = field(default=(), repr=False)


@dataclass(frozen=True, repr=False)
class Task:
    """Pairs of texts with their answers, as `read_task` makes them.

    `columns` has a row for each pair, with all that is known of it.

    Unless they are `complete`, the texts get the special tokens that a tokenizer adds by itself, and with `bos` a start
    token if it adds none. No value of the column `hold_out` is in two of its sets. `left_out` says in sentences which
    rows of the input are not among the pairs, and `read_from` has the files that it came from.
    """

    pairs: Sequence[TextPair]
    columns: pd.DataFrame = field(compare=False)
    metric: str | OwnMetric = "logit-difference"
    complete: bool = False
    bos: bool = False
    hold_out: str | None = None
    left_out: tuple[str, ...] = ()
    read_from: tuple[Path, ...] = field(default=(), compare=False)

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return f"<carrylens.Task of {len(self)} pairs>"

    @property
    def metric_name(self) -> str:
        return "own" if callable(self.metric) else self.metric

    @property
    def groups(self) -> list[str]:
        return sorted({pair.group for pair in self.pairs if pair.group})

    @property
    def spans(self) -> list[str]:
        return [span.name for span in self.pairs[0].spans]

    def values_of(self, name: str) -> list[set[str]]:
        """Return each pair's values of a column. Those of a span are its own words in both texts."""
        names = list(map(plain, self.spans))
        if plain(name) not in names:
            columns = columns_named(self, name)
            return [{str(value).strip() for value in row} for row in self.columns[columns].to_numpy().tolist()]
        spans = [pair.spans[names.index(plain(name))] for pair in self.pairs]
        return [
            {pair.base[span.base.start : span.base.stop], pair.source[span.source.start : span.source.stop]} - {""}
            for pair, span in zip(self.pairs, spans, strict=True)
        ]

    def select(self, indices: Sequence[int]) -> "Task":
        """Return the task of these pairs, in this order."""
        columns = self.columns.iloc[list(indices)].reset_index(drop=True)
        return replace(self, pairs=[self.pairs[index] for index in indices], columns=columns)

    def exchanged(self) -> "Task":
        """Return the pairs with each source in its base's place, and their answers as they are."""
        pairs = [
            replace(pair, base=pair.source, source=pair.base, spans=tuple(span.turned for span in pair.spans))
            for pair in self.pairs
        ]
        return replace(self, pairs=pairs)

    def shuffled(self, seed: int) -> "Task":
        """Return the same texts, each pair with another's answers and columns."""
        lenders = self.select(random.Random(seed).sample(range(len(self)), len(self)))
        couples = zip(self.pairs, lenders.pairs, strict=True)
        return replace(
            lenders, pairs=[replace(own, targets=other.targets, foils=other.foils) for own, other in couples]
        )

    def with_foils_as_targets(self) -> "Task":
        """Return the pairs that have foils, with those as their targets: a foil is what the base itself answers."""
        chosen = self.select([at for at, pair in enumerate(self.pairs) if pair.foils])
        return replace(chosen, pairs=[replace(pair, targets=pair.foils, foils=pair.targets) for pair in chosen.pairs])

    def idle(self) -> "Task":
        """Return pairs of two bases that have the same target and the same foil, and so one value of a variable."""
        own = self.with_foils_as_targets()
        pairs = {}
        for indices in grouped(own.pairs, lambda pair: (pair.targets, pair.foils)).values():
            for index, other in pairwise([*indices, indices[0]]):
                pair = own.pairs[index]
                lender = own.pairs[other]
                spans = tuple(
                    mine._replace(source=its.base) for mine, its in zip(pair.spans, lender.spans, strict=True)
                )
                if pair.base != lender.base:
                    pairs[index] = replace(pair, source=lender.base, spans=spans)
        return replace(own.select(list(pairs)), pairs=list(pairs.values()))

    def joined(self, other: "Task") -> "Task":
        """Return the task of these pairs, and then the other's."""
        columns = pd.concat([self.columns, other.columns], ignore_index=True)
        return replace(self, pairs=[*self.pairs, *other.pairs], columns=columns)


def plain(name: object) -> str:
    return str(name).strip().lower()


def columns_of(name: str) -> list[str]:
    """Return the columns that may hold a name's words: the one for both texts, the base's, and the source's."""
    return [prefix + plain(name) for prefix in ("", "base_", "source_")]


def columns_named(task: Task, name: str) -> list[str]:
    """Return those of a task's columns that hold a name's words."""
    return [column for column in task.columns if plain(column) in columns_of(name)]


# The indices of some pairs of a task.
Indices = list[int]

# A web of linked pairs is cut if it has more than this share of all pairs.
_LARGEST_WEB = 0.1
# Columns of up to so many values are counted value by value.
_MOST_VALUES_LISTED = 6
_MOST_COLUMNS_SHOWN = 10


def split(task: Task, shares: Sequence[float], seed: int = 0, among: Iterable[int] | None = None) -> list[Indices]:
    """Return a set of the task's pairs, or of those `among` them, for each share."""
    order = _in_order(task, range(len(task)) if among is None else among, seed)
    links = _links(task)
    linked = DisjointSet(link for index in order for link in links[index])
    for index in order:
        for link in links[index]:
            linked.merge(link, task.pairs[index].base)
    # Holding a column out is meant to make the sets follow it.
    largest = max(2, (max(shares) + 0.2 if task.hold_out else _LARGEST_WEB) * _size(task, order))
    lots = []
    for web in _alike(order, lambda index: linked[task.pairs[index].base]):
        lots += [web] if _size(task, web) <= largest else _alike(web, lambda index: _texts(task.pairs[index]))
    homes = _dealt(task, sorted(lots, key=lambda lot: -_size(task, lot)), links, shares)
    sets = [[index for index in order if homes.get(index) == number] for number in range(len(shares))]
    if not all(sets):
        commonest, count = Counter(link for index in order for link in links[index]).most_common(1)[0]
        raise CarrylensError(
            f"The {len(order)} pairs cannot be split into {len(shares)} sets that share no text or held-out value: "
            f"{commonest[:60]!r} is in {count} of them. Add pairs, and give each a base and a source of its own."
        )
    return sets


def make_up(task: Task, sets: Mapping[str, Indices], among: Iterable[int] | None = None) -> list[str]:
    """Say in sentences what each of the named sets holds, what they share, and which pairs are in none."""
    sizes = " and ".join(f"{len(own)} {name} pairs" for name, own in sets.items())
    held = f", and no value of {task.hold_out}" if task.hold_out else ""
    sentences = [f"The sets have {sizes}. They share no text{held}."]
    dealt = [index for own in sets.values() for index in own]
    if lost := _size(task, range(len(task)) if among is None else among) - _size(task, dealt):
        sentences.append(f"{lost} pairs are left out, since each would join two sets.")
    for column in task.columns.columns[:_MOST_COLUMNS_SHOWN]:
        values = task.values_of(column)
        counts = [Counter(value for index in own for value in values[index]) for own in sets.values()]
        every = sorted(set().union(*counts))
        shared = [value for value in every if sum(value in own for own in counts) > 1]
        if 1 < len(every) <= _MOST_VALUES_LISTED < len(dealt) / 2:
            listed = (f"{value[:40]!r} {' and '.join(str(own[value]) for own in counts)}" for value in every)
            sentences.append(f"By {column}, they have: {'; '.join(listed)}.")
        elif len(every) > 1 and shared:
            sentences.append(f"Of the {len(every)} values of {column}, {len(shared)} are in more than one set.")
    return sentences


def leading(task: Task, indices: Indices, count: int) -> Indices:
    """Return the indices of the first so many couples of texts, without exact repeats."""
    couples = _alike(indices, lambda index: (task.pairs[index].base, task.pairs[index].source))[:count]
    chosen = [index for own in couples for index in own]
    # A user's metric may read any column.
    known = task.columns.to_numpy().tolist() if callable(task.metric) else [()] * len(task)
    return [own[0] for own in _alike(chosen, lambda index: (task.pairs[index], repr(known[index])))]


def _links(task: Task) -> list[set[str]]:
    """Return, for each pair, what no other set may have: its texts and its held-out values."""
    held = task.values_of(task.hold_out) if task.hold_out else [set()] * len(task)
    return [
        {pair.base, pair.source, *(f"{task.hold_out} = {value}" for value in values)}
        for pair, values in zip(task.pairs, held, strict=True)
    ]


def _dealt(task: Task, lots: Sequence[Indices], links: Sequence[set[str]], shares: Sequence[float]) -> dict[int, int]:
    """Return each pair's set. Lots that are linked to no earlier one go first, each where its group is scarcest."""
    of_group = Counter[tuple[int, str]]()
    of_all = Counter[int]()
    homes: dict[int, int] = {}
    owners: dict[str, int] = {}
    for may_join in (False, True):
        for lot in (lot for lot in lots if lot[0] not in homes):
            own = set().union(*(links[index] for index in lot))
            bound_to = {owners[link] for link in own if link in owners}
            if len(bound_to) > may_join:
                continue
            group = task.pairs[lot[0]].group
            fills = [(of_group[at, group] / share, of_all[at] / share) for at, share in enumerate(shares)]
            home = bound_to.pop() if bound_to else fills.index(min(fills))
            of_group[home, group] += _size(task, lot)
            of_all[home] += _size(task, lot)
            homes |= dict.fromkeys(lot, home)
            owners |= dict.fromkeys(own, home)
    return homes


def _texts(pair: TextPair) -> tuple[str, ...]:
    return tuple(sorted((pair.base, pair.source)))


def _in_order(task: Task, among: Iterable[int], seed: int) -> Indices:
    def rank(index: int) -> tuple[bytes, str]:
        pair = task.pairs[index]
        return hashlib.sha256(repr((_texts(pair), seed)).encode()).digest(), repr(pair)

    return sorted(among, key=rank)


def _alike(indices: Indices, key: Callable[[int], Hashable]) -> list[Indices]:
    return [[indices[at] for at in own] for own in grouped(indices, key).values()]


def _size(task: Task, indices: Iterable[int]) -> int:
    return len({_texts(task.pairs[index]) for index in indices})
