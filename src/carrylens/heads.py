"""The name of an attention head."""

import re
from typing import NamedTuple

from carrylens.errors import CarrylensError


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
