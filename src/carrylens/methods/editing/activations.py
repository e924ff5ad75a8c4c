"""The tensors of an edit: finding a named part among the activations, its mask, and what other texts give to it."""

import random
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from carrylens.batching import grouped
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Run, Tokens
from carrylens.engine.edits import Rewrite
from carrylens.errors import CarrylensError
from carrylens.methods.editing.edits import Reweighting, Text
from carrylens.methods.variables.subspace import Subspace
from carrylens.sites import EVERY, Component

Activation = Annotated[Tensor, "tokens size"]


def part_of(
    engine: Engine, activation: Annotated[Tensor, "rows tokens heads size"], part: Component
) -> Annotated[Tensor, "rows tokens size"]:
    """A query head's key or value is that of its KV head. All parts of a site stand side by side."""
    width = engine.anatomy.width(*part[:2])
    heads = activation.shape[2]
    if part.head != EVERY:
        return activation[:, :, part.head * heads // width]
    if heads == width:
        return activation.flatten(2)
    return activation[:, :, [head * heads // width for head in range(width)]].flatten(2)


def activation_in(engine: Engine, run: Run, part: Component) -> Annotated[Tensor, "rows tokens size"]:
    return part_of(engine, run.kept[part.activation], part)


def size_of(engine: Engine, part: Component) -> int:
    """Return how many numbers the part's activation has at one token."""
    if part.activation not in engine.anatomy.sizes:
        run = engine.forward(torch.zeros(1, 1, dtype=torch.long), Cache(), keep=[part.activation])
        engine.anatomy.sizes[part.activation] = run.kept[part.activation].shape[3]
    return engine.anatomy.sizes[part.activation] * (engine.anatomy.width(*part[:2]) if part.head == EVERY else 1)


def as_tensor(given: Any, part: Component, size: int) -> Tensor:
    """Return a user's value for a part as a tensor. A list of tensors or arrays is stacked."""
    try:
        if isinstance(given, list | tuple) and given and hasattr(given[0], "shape"):
            return torch.stack(list(map(torch.as_tensor, given)))
        return torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CarrylensError(f"The value for {part} is no tensor. Give one of shape [{size}].") from error


def require_fitting(engine: Engine, subspace: Subspace) -> None:
    """Refuse a subspace of another model, or one whose basis is not as wide as its part."""
    subspace.require_model(engine.name, engine.recent_identity)
    engine.check_components([subspace.part])
    if len(subspace.basis) != (size := size_of(engine, subspace.part)):
        raise CarrylensError(
            f"The subspace's basis has {len(subspace.basis)} rows, and {subspace.component} is {size} wide. Give the "
            "file that carrylens variable wrote."
        )


def basis_of(subspace: Subspace | None) -> Annotated[Tensor, "1 size rank"] | None:
    return None if subspace is None else torch.tensor(subspace.basis)[None]


def rewrites(
    engine: Engine,
    heads: Sequence[Component],
    change: Reweighting,
    queries: Sequence[list[int]],
    keys: Sequence[list[int]],
) -> Iterator[Rewrite]:
    """Yield an edit of attention for each layer. A query cannot be made to see a key that comes after it."""
    first = min(min(own) for own in queries if own)
    looking = marked(queries)
    stop = looking.shape[1]
    seen = marked([[at for at in own if at < stop] for own in keys], stop)
    chosen = (looking[:, first:, None] * seen[:, None]).tril(first)
    if change.only:
        count = chosen.sum(2, keepdim=True)
        lost, gained = (count > 0).float(), chosen / count.clamp_min(1)
    else:
        lost, gained = chosen * (1 - change.scale), chosen * change.add
    for layer, indices in grouped(heads, lambda head: head.layer).items():
        is_edited = heads_among([heads[index] for index in indices], engine.heads)[:, None, None]
        add = gained[:, None] * is_edited if gained.any() else None
        yield Rewrite(layer, stop - 1, 1 - lost[:, None] * is_edited, add, change.renormalise)


def heads_among(parts: Sequence[Component], width: int) -> Annotated[Tensor, "heads"]:
    chosen = torch.zeros(width)
    for part in parts:
        chosen[slice(None) if part.head == EVERY else part.head] = 1
    return chosen


def marked(places: Sequence[list[int]], length: int | None = None) -> Annotated[Tensor, "rows tokens"]:
    """Return 1 at each row's places, up to the last of them or to `length`. Rows that are all alike become one."""
    rows = places[:1] if places.count(places[0]) == len(places) else places
    marked = torch.zeros(len(rows), length or max(max(own) for own in rows if own) + 1)
    for row, own in enumerate(rows):
        marked[row, own] = 1
    return marked


def spread_out(
    values: Sequence[Activation], places: Sequence[list[int]], first: int
) -> Annotated[Tensor, "rows tokens size"]:
    if all(len(value) == 1 for value in values):
        return torch.stack(list(values))
    spread = values[0].new_zeros(len(values), max(max(own) for own in places if own) + 1, values[0].shape[1])
    for row, (value, own) in enumerate(zip(values, places, strict=True)):
        spread[row, own] = value
    return spread[:, first:]


class Donation(NamedTuple):
    """What another text has at some of its `positions`."""

    tokens: Tokens
    positions: list[int]
    activations: dict[Component, Activation]


def mean_values(
    donors: Sequence[Donation], part: Component, places: Sequence[list[int]], is_fixed: bool
) -> list[Activation]:
    if is_fixed:
        return [torch.stack([donor.activations[part] for donor in donors]).mean(0)] * len(places)
    tokens = torch.cat([donor.activations[part] for donor in donors])
    is_later = torch.tensor([at > 0 for donor in donors for at in donor.positions], dtype=torch.bool)
    first_and_later = torch.stack([tokens[~is_later].mean(0), tokens[is_later].mean(0)])
    means = [first_and_later[[int(at > 0) for at in own]] for own in places]
    if any(mean.isnan().any() for mean in means):
        raise CarrylensError(
            "The texts of Edit.mean have no token like one that is edited: a text's first token takes the mean of "
            "first tokens, and any other that of later ones. Give texts like the edited ones."
        )
    return means


def drawn_values(donors: Sequence[Donation], part: Component, text: Text, places: list[int], seed: int) -> Activation:
    if places and max(places) >= len(text.tokens):
        raise CarrylensError(
            "The texts to resample from have no activations for the tokens that are generated. Name the positions, "
            f"such as at=range({len(text.tokens)}) for the prompt, or use Edit.mean."
        )
    if not places:
        return donors[0].activations[part][:0]
    others = [donor for donor in donors if donor.tokens != text.tokens]
    if not (fitting := [donor for donor in others if len(donor.positions) == len(places)]):
        raise CarrylensError(
            f"No text to resample from has {len(places)} tokens there, as the edited one has, apart from that text "
            "itself. Add one, or name the positions."
        )
    return random.Random(f"{text.tokens} {seed}").choice(fitting).activations[part]
