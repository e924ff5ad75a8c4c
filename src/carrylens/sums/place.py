"""Where a carry pair is patched. No torch."""

from dataclasses import dataclass
from typing import Literal

from carrylens.engine.sites import Component, has_heads

At = Literal["digit", "last"]


@dataclass(frozen=True)
class Place:
    """A site, at the changed digit or the last token, and what is held at the base's activations meanwhile."""

    site: str = "value"
    at: At = "digit"
    frozen: tuple[Component, ...] = ()


VALUE = Place()


def place_name(site: str, layer: int, head: int) -> str:
    """`L24H0` for a query head, `L24KV0` for a KV group, and `L24` at a site without heads."""
    return str(Component(site, layer, head)).partition(".")[0] if has_heads(site) else f"L{layer}"
