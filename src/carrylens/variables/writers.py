"""Which heads and neurons write a subspace: how far their patches move its coordinates towards the source's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.engine.core import Engine
from carrylens.engine.edits import Patch
from carrylens.engine.held import adding, setting
from carrylens.sites import EVERY, Component
from carrylens.variables.subspace import Directions
from carrylens.variables.swaps import Swaps


def feeding(engine: Engine, site: str, part: Component) -> list[Component]:
    """All the site's parts, as one for each layer, that come before `part`."""
    layers = range(engine.layers) if site not in engine.anatomy.faults else ()
    wholes = (Component(site, layer, EVERY) for layer in layers if engine.anatomy.width(site, layer))
    return [each for each in wholes if each.feeds(part)]


def nominated(engine: Engine, swaps: Swaps, directions: Directions, site: str, count: int) -> list[Component]:
    """By one gradient."""
    if not (layers := feeding(engine, site, directions.part)):
        return []
    differences = [swaps.differences(part) for part in layers]
    gains = [torch.zeros(engine.anatomy.width(site, part.layer)) for part in layers]
    for batch in swaps.batches(engine, "gradient"):
        position = swaps.bases[batch[0]].position
        with torch.enable_grad():
            zeros = [torch.zeros_like(own[batch]).requires_grad_() for own in differences]
            patches = [adding(engine, part, position, own) for part, own in zip(layers, zeros, strict=True)]
            slopes = torch.autograd.grad(_moved(engine, swaps, directions, batch, patches).sum(), zeros)
        for gain, slope, own in zip(gains, slopes, differences, strict=True):
            gain += (slope * own[batch]).view(len(batch), len(gain), -1).sum((0, 2))
    leaders = [
        (float(gain[at]), part._replace(head=at))
        for part, gain in zip(layers, gains, strict=True)
        for at in gain.argsort(descending=True)[:count].tolist()
    ]
    return [part for _, part in sorted(leaders, reverse=True)[:count]]


def effects(
    engine: Engine, swaps: Swaps, directions: Directions, parts: Sequence[Component]
) -> tuple[Annotated[Tensor, "pairs"], Annotated[Tensor, "pairs"]]:
    """Of patching these parts together, exactly, and of the whole source."""
    moved = torch.zeros(len(swaps.pairs))
    for batch in swaps.batches(engine, "resume"):
        position = swaps.bases[batch[0]].position
        sources = [swaps.sources[index] for index in batch]
        patches = [setting(engine, part, position, swaps.held.activations(sources, part)) for part in parts]
        moved[batch] = _moved(engine, swaps, directions, batch, patches)
    return moved, (swaps.differences(directions.part) @ torch.tensor(directions.basis)).square().sum(1)


def _moved(
    engine: Engine, swaps: Swaps, directions: Directions, batch: list[int], patches: Sequence[Patch]
) -> Annotated[Tensor, "pairs"]:
    """The change in the coordinates, times the change that the source would make."""
    part = directions.part
    basis = torch.tensor(directions.basis)
    bases = [swaps.bases[index] for index in batch]
    before = swaps.held.activations(bases, part)
    wanted = (swaps.held.activations([swaps.sources[index] for index in batch], part) - before) @ basis
    seen = []

    def watch(activation: Annotated[Tensor, "rows 1 heads size"]) -> Tensor:
        seen.append(activation[:, 0, part.head].float().cpu())
        return activation

    tap = replace(setting(engine, part, bases[0].position, before), source=watch)
    swaps.held.resume(engine, bases, [*patches, tap], last_tokens=0)
    return (((seen[0] - before) @ basis) * wanted).sum(1)
