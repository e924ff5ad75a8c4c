"""The parts of a model that can be patched, their names, and the random heads that a control takes."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from carrylens.errors import CarrylensError

# What mixes tokens in a layer: attention with heads, or a block without, such as a convolution.
_MIXERS = ("self_attn", "attn", "attention", "self_attention", "linear_attn", "conv", "mamba")
_AFTER_THE_NEURONS = (
    *(f"mlp.{name}" for name in ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2")),
    *("feed_forward.down_proj", "feed_forward.w2", "fc2"),
)
_MLPS = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2")
# For type checkers and for --help.
SiteName = Literal[
    "value", "value-group", "query", "key", "head", "attention", "neuron", "mlp", "residual",
    "attention-normed", "mlp-input", "mlp-normed", "output", "feature", "error",
]  # fmt: skip
# A head's attention, after any rewrite. It is only read.
PATTERN = "pattern"
# What the heads mixed, before any patch of their outputs. It is only read.
MIXED = "mixed"
# In the place of a layer or a head, where a name has a star.
EVERY = -1
_DRAWS = 20


@dataclass(frozen=True)
class Site:
    """Where an activation is in a layer.

    `modules` are the paths that families give its module: "" is the layer itself, and there are none inside the
    attention function. `width` names the count in `Anatomy` of its separate parts, if it has several. Within a layer,
    an activation feeds only those of a later `stage`. `label` follows the layer in a part's name.
    """

    modules: tuple[str, ...]
    end: Literal["input", "output"]
    width: str | None
    stage: int
    label: str
    same_as: str | None = None


# These are tried whenever a model is opened.
USUAL_SITES = {
    "residual": Site(("",), "input", None, 0, "RES"),
    "query": Site((), "input", "heads", 1, "H{}.q"),
    "key": Site((), "input", "heads", 1, "H{}.k"),
    "value": Site((), "input", "heads", 1, "H{}.v"),
    "value-group": Site((), "input", "kv_heads", 1, "KV{}", same_as="value"),
    "head": Site((), "output", "heads", 2, "H{}"),
    "attention": Site(_MIXERS, "output", None, 3, "ATT"),
    "neuron": Site(_AFTER_THE_NEURONS, "input", "neurons", 6, "N{}"),
    "mlp": Site(_MLPS, "output", None, 7, "MLP"),
}
# A block's output is "normed" where a norm follows it, as in Gemma 2. A dictionary's parts may be at any stage.
SITES = USUAL_SITES | {
    "attention-normed": Site(_MIXERS, "output", None, 4, "ATT.out"),
    "mlp-input": Site((*_MLPS[:-1], "fc1"), "input", None, 5, "MLP.in"),
    "mlp-normed": Site(_MLPS, "output", None, 8, "MLP.out"),
    "output": Site(("",), "output", None, 9, "OUT"),
    "feature": Site((), "output", "features", 0, "F{}"),
    "error": Site((), "output", None, 0, "ERR"),
}
OF_A_DICTIONARY = ("feature", "error")
# A layer has thousands of these, so they are always screened, and a table has only the leaders.
MANY = ("neuron", "feature")


class Component(NamedTuple):
    """One separately editable part of a site. `head` is 0 at a site without heads."""

    site: str
    layer: int
    head: int = 0

    def __str__(self) -> str:
        return f"L{self.layer}{SITES[self.site].label.format(self.head)}".replace(str(EVERY), "*")

    @property
    def activation(self) -> tuple[str, int]:
        """Return the site and the layer under which a pass keeps it."""
        return SITES[self.site].same_as or self.site, self.layer

    def feeds(self, other: "Component") -> bool:
        """Say whether a change here can change `other`."""
        own = SITES[self.site]
        its = SITES[other.site]
        if self.layer == other.layer and {self.site, other.site} & {*OF_A_DICTIONARY}:
            return self != other
        side_by_side = own.width == its.width == "heads" and self.head != other.head
        return self.layer < other.layer or (self.layer == other.layer and own.stage < its.stage and not side_by_side)

    @classmethod
    def parse(cls, name: str, site: str = "head", stars: bool = False) -> "Component":
        """A plain head, such as `L9H9`, is taken at `site` if that has query heads, and otherwise at its output."""
        star = r"|\*" if stars else ""
        for found, row in SITES.items():
            label = re.escape(row.label).replace(r"\{\}", f"([0-9]{{1,6}}{star})")
            if match := re.fullmatch(f"L([0-9]{{1,4}}{star}){label}", str(name)):
                is_plain_head = found == "head" and SITES[site].width == "heads"
                return cls(
                    site if is_plain_head else found, *(EVERY if each == "*" else int(each) for each in match.groups())
                )
        examples = ", ".join(str(cls(each, 8, 3)) for each in (*USUAL_SITES, "feature"))
        raise CarrylensError(f"Cannot read {name!r} as a part of a model. Write it like one of {examples}.")


def has_heads(site: str) -> bool:
    return SITES[site].width is not None


def place_name(site: str, layer: int, head: int) -> str:
    """Return `L24H0` for a query head, `L24KV0` for a KV group, and `L24` at a site without heads."""
    return str(Component(site, layer, head)).partition(".")[0] if has_heads(site) or site == "error" else f"L{layer}"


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


def as_heads(names: str | Iterable[Any]) -> list[Head]:
    """Return each of these heads once. One text may name several."""
    listed = names.replace(",", " ").split() if isinstance(names, str) else names
    return list(dict.fromkeys(map(Head.parse, listed)))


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
