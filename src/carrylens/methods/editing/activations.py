"""Finding a named part, or a subspace of it, among a model's activations."""

from collections.abc import Iterable
from typing import Annotated

import torch
from torch import Tensor

from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Run
from carrylens.errors import CarrylensError
from carrylens.methods.variables.subspace import Subspace
from carrylens.sites import EVERY, Component

Activation = Annotated[Tensor, "tokens size"]


def in_each_layer(engine: Engine, components: Iterable[Component]) -> list[Component]:
    """Return the parts with `L*` written out. A part that the model lacks is refused."""
    found = []
    for part in components:
        engine.anatomy.require(part.site)
        layers = [layer for layer in range(engine.layers) if engine.anatomy.width(part.site, layer)]
        found += [part._replace(layer=layer) for layer in layers] if part.layer == EVERY else [part]
    engine.check_components(part._replace(head=max(0, part.head)) for part in found)
    return list(dict.fromkeys(found))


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


def require_fitting(engine: Engine, subspace: Subspace) -> None:
    """Refuse a subspace of another model, or one whose basis is not as wide as its part."""
    subspace.require_model(engine.name, engine.identity)
    engine.check_components([subspace.part])
    if len(subspace.basis) != (size := size_of(engine, subspace.part)):
        raise CarrylensError(
            f"The subspace's basis has {len(subspace.basis)} rows, and {subspace.component} is {size} wide. Give the "
            "file that carrylens variable wrote."
        )


def basis_of(subspace: Subspace | None) -> Annotated[Tensor, "1 size rank"] | None:
    return None if subspace is None else torch.tensor(subspace.basis)[None]
