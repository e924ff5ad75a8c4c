"""Attaching dictionaries to an open model, and trying each on the first texts that the model is given."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, takewhile

import torch

from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Tokens
from carrylens.engine.dictionaries import Dictionary
from carrylens.engine.features import ABOVE_DOUBT, Attached, Place, Vectors
from carrylens.errors import CarrylensError, Unsupported
from carrylens.sites import EVERY, Component

# A check reads texts until it has the second count of tokens. With fewer than the first, it waits for other texts.
_LEAST_TOKENS = 4
_ENOUGH_TOKENS = 256
_OF_ONE_SIZE = ("residual", "attention-normed", "mlp-input", "mlp-normed", "output")


@torch.no_grad()
def attach(engine: Engine, dictionaries: Sequence[Dictionary]) -> None:
    """Make the dictionaries' features parts of the model, once their shapes are seen to fit."""
    attached: dict[int, Attached] = {}
    for dictionary in dictionaries:
        last = Component("residual", engine.layers)
        ends = [Component("output", engine.layers - 1) if end == last else end for end in dictionary.ends]
        engine.in_each_layer(ends)
        if ends[0].layer in attached:
            raise CarrylensError(f"Two dictionaries are in layer {ends[0].layer}. Give at most one for each layer.")
        own = Attached(dictionary, ends[0].activation, ends[1].activation)
        found = _vectors(engine, [(0, 0)], [own.reads, own.writes])
        try:
            features = own.encoded(found[own.reads])
            own.error(found[own.reads], features, found[own.writes])
        except (RuntimeError, ValueError, AttributeError, TypeError) as error:
            raise CarrylensError(
                f"The model's {dictionary.site} has {found[own.reads].shape[1]} numbers for each token, and the "
                f"dictionary cannot take those: {error}. It may be for another model or site."
            ) from error
        attached[ends[0].layer] = replace(own, features=features.shape[-1])
    engine.anatomy = replace(engine.anatomy, dictionaries=attached)


@torch.no_grad()
def require_fitting_dictionaries(engine: Engine, texts: Sequence[Tokens]) -> None:
    """Refuse a dictionary that explains too little of these texts. Each is tried only once."""
    counts = list(takewhile(lambda count: count < _ENOUGH_TOKENS, accumulate(len(text) - 1 for text in texts)))
    sample = texts[: len(counts) + 1]
    for layer, own in engine.anatomy.dictionaries.items():
        is_due = own.dictionary.check and own.dictionary not in engine.anatomy.verified
        if not is_due or sum(len(text) - 1 for text in sample) < _LEAST_TOKENS:
            continue
        found = _vectors(engine, sample, [own.reads, own.writes])
        if not own.explained(found[own.reads], found[own.writes]) > ABOVE_DOUBT:
            rivals = _other_sites(engine, own, layer)
            found |= _vectors(engine, sample, [place for ends in rivals.values() for place in ends])
            others = {name: (found[read], found[written]) for name, (read, written) in rivals.items()}
            own.require_fit((found[own.reads], found[own.writes]), others)
        engine.anatomy.verified.add(own.dictionary)


def _other_sites(engine: Engine, own: Attached, layer: int) -> dict[str, tuple[Place, Place]]:
    """Return the same sites in the other layers, and for an autoencoder the other sites of its size in this one."""
    read, written = own.reads[0], own.writes[0]
    layers = [other for other in range(engine.layers) if other != layer and engine.anatomy.width(read, other)]
    ends = [((read, other), (written, other)) for other in layers]
    for site in _OF_ONE_SIZE if read == written and read not in ("head", "neuron") else ():
        try:
            engine.anatomy.module(site, layer)
        except Unsupported:
            continue
        ends.append(((site, layer), (site, layer)))
    return {str(Component(*first, EVERY)): (first, second) for first, second in ends}


def _vectors(engine: Engine, texts: Sequence[Tokens], places: Sequence[Place]) -> dict[Place, Vectors]:
    """Return the sites at every token but the first of a text, whose activations can be a hundred times as large."""
    runs = [engine.forward(torch.tensor([text]), Cache(), keep=places, last_tokens=0) for text in texts]
    return {place: torch.cat([run.kept[place][0, 1:].flatten(1).float() for run in runs]) for place in places}
