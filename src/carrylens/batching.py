"""Splitting work into batches whose members are alike, so that nothing is ever padded."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[int]]:
    """Return the indices of the items of each key."""
    groups: dict[Key, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(key(item), []).append(index)
    return groups


def even_chunks(items: Sequence[Item], most: int) -> Iterator[list[Item]]:
    """Split into the fewest chunks of at most `most`, all of nearly one size: a small last batch runs slowly."""
    count = -(-len(items) // most)
    for chunk in range(count):
        yield list(items[chunk * len(items) // count : (chunk + 1) * len(items) // count])


def shared_length(texts: Sequence[Sequence[Hashable]]) -> int:
    """Count how many items all the texts start with."""
    differing = (at for at, tokens in enumerate(zip(*texts, strict=False)) if len(set(tokens)) > 1)
    return next(differing, min(map(len, texts)))
