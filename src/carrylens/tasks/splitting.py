"""Splitting a task into sets that share no text, so that what is found on one can be tested on another.

Hashes of the texts decide, so the order of a file's rows, and repeats among them, change nothing. Pairs that are linked
by a common text, or by a value of the column that is held out, stay together. A large web of linked pairs, such as all
those of one template, would make the sets unlike each other. So it is cut, and the pairs that would join two sets are
left out.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from carrylens.batching import grouped
from carrylens.errors import CarrylensError
from carrylens.tasks.task import Task, TextPair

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
