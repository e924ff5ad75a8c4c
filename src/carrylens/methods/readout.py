"""What the last token's state says before the end: after each layer, and in what each part wrote."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from torch import Tensor, nn

from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Tokens
from carrylens.engine.edits import Edit, Patch
from carrylens.errors import Unsupported
from carrylens.methods.circuits.wiring import Inseparable, Wiring


def lens(engine: Engine, text: Tokens, edits: Sequence[Edit]) -> Annotated[Tensor, "layers+1 vocabulary"]:
    """Each state is put in the place of the last layer's output, so that the model's own norm and head read it."""
    end = engine.layers
    last = len(text) - 1
    run = engine.forward(torch.tensor([text]), Cache(), edits, [("residual", layer) for layer in range(end + 1)])
    states = torch.cat([run.kept["residual", layer][:, -1:].to(run.logits.device) for layer in range(end + 1)])
    patch = Patch("residual", end, last, states, torch.ones(1, 1, 1))
    return engine.resume(run, {end - 1: len(states)}, last, [patch])[:, 0].cpu()


def direct_effects(
    engine: Engine, text: Tokens, target: int, foil: int | None, edits: Sequence[Edit] = ()
) -> Iterator[tuple[str, float]]:
    """Yield what each part adds to the target's logit minus the foil's, with the last norm's scale held as it is.

    They add up to the whole, before any cap or scale on the logits. `biases` is what no part wrote, and `edits`
    what those of a residual or of a whole attention block changed.
    """
    try:
        layers = range(engine.layers)
        wirings = [Wiring.of(engine, layer) for layer in range(engine.layers)]
    except Inseparable as error:
        raise _no_attribution(error.reason) from error
    places = [("residual", 0), ("residual", engine.layers), *((site, at) for at in layers for site in ("head", "mlp"))]
    kept = {
        place: found[:, -1:]
        for place, found in engine.forward(torch.tensor([text]), Cache(), edits, places).kept.items()
    }
    written = {"embed": kept["residual", 0]}
    for layer, wiring in zip(layers, wirings, strict=True):
        written |= {f"L{layer}H{head}": own for head, own in enumerate(wiring.written_by_heads(kept["head", layer]))}
        written[f"L{layer}MLP"] = wiring.written_by_mlp(kept["mlp", layer].flatten(2))
    state = kept["residual", engine.layers].flatten()
    biases = sum(_bias(wiring, kept["head", layer]).to(state) for layer, wiring in enumerate(wirings))
    if any(edit.site in ("residual", "attention") for edit in edits):
        # What is left over would hide a model whose parts do not add up, so that is checked without the edits.
        list(direct_effects(engine, text, target, foil))
        written["edits"] = state - biases - sum(part.flatten().to(state) for part in written.values())
    parts = torch.stack([part.flatten().to(state) for part in written.values()])
    if (parts.float().sum(0) + biases - state).norm() > (0.1 if engine.anatomy.rounds else 1e-3) * state.float().norm():
        raise _no_attribution("what its heads and MLPs write does not add up to the residual stream")
    norms = [module for module in engine.model.get_decoder().children() if "Norm" in type(module).__name__]
    if not norms:
        raise _no_attribution("it has no last norm that carrylens knows")
    norm = norms[-1]
    head = engine.model.get_output_embeddings()

    def lead(normed: Tensor) -> Tensor:
        logits = head(normed.to(state)).float()
        return logits[..., target] - (0 if foil is None else logits[..., foil])

    def spread(vectors: Tensor) -> Tensor:
        is_centred = isinstance(norm, nn.LayerNorm) or "LayerNorm" in type(norm).__name__
        centre = vectors.float().mean(-1, keepdim=True) if is_centred else 0
        return (vectors.float() - centre).norm(dim=-1, keepdim=True)

    # A norm keeps only a part's direction, so its size is put back as a share of the whole state's.
    shown = (norm((parts * spread(state) / spread(parts).clamp_min(1e-30)).to(state)) - norm(0 * state)).float()
    effects = lead(shown * spread(parts) / spread(state)) - lead(0 * state)
    yield from zip([*written, "biases"], [*effects.tolist(), float(lead(norm(state)) - effects.sum())], strict=True)


def _bias(wiring: Wiring, mixed: Annotated[Tensor, "1 1 heads size"]) -> Annotated[Tensor, "hidden"]:
    """Return what the attention's output projection adds to all that the heads wrote."""
    whole = wiring.written_by_attention(wiring.output.forward(mixed.flatten(2)))
    return (whole - wiring.written_by_heads(mixed).sum(0)).flatten()


def _no_attribution(reason: str) -> Unsupported:
    return Unsupported(f"This model's logits cannot be shared out among its parts, since {reason}. Patch them instead.")
