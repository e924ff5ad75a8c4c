"""The name of an attention head, and the random heads that a control takes in its place."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from carrylens.errors import CarrylensError

_DRAWS = 20


class Head(NamedTuple):
    """A query head, written `L24H0`: layer first, both counted from zero."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"

    @classmethod
    def parse(cls, name: str) -> "Head":
        match = re.fullmatch(r"L([0-9]{1,4})H([0-9]{1,4})", str(name))
        if match is None:
            raise CarrylensError(f"Cannot read {name!r} as a head. Write the layer, then the head, such as L24H0.")
        return cls(int(match[1]), int(match[2]))


def other_heads(heads: Sequence[Head], in_a_layer: int, seed: int, spare: Sequence[Head] = ()) -> list[list[Head]]:
    """Each draw has as many heads in each layer as `heads` has, or all the others where there are too few."""
    taken = {*heads, *spare}
    rng = random.Random(seed)
    wanted = Counter(head.layer for head in heads)
    pools = {layer: [Head(layer, i) for i in range(in_a_layer) if Head(layer, i) not in taken] for layer in wanted}
    return [
        [head for layer, pool in pools.items() for head in rng.sample(pool, min(wanted[layer], len(pool)))]
        for _ in range(_DRAWS)
    ]
