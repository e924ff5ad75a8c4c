"""Finding out, by running it, how a model can be driven, and patching it the plain way for comparison.

1. Run the slow way, and compare with the model's stock attention. That also shows which layers have heads.
2. Try each site that is a module, and make sure that no branch of a layer goes around its MLP.
3. Try the shortcuts, and keep those that give the same logits.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from sys import maxsize
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from carrylens.engine.anatomy import Anatomy, attention_set_to, unsupported
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Tokens
from carrylens.engine.devices import distance, is_out_of_memory, rounds, tolerance
from carrylens.engine.edits import Patch, Rewrite
from carrylens.engine.hooks import at_input, at_output
from carrylens.errors import CarrylensError, Unsupported
from carrylens.sites import SITES, USUAL_SITES, Component

_TOKENS = 8
# Branches of Gemma 3n and 4 that are neither attention nor an MLP, and belong to no site.
_OTHER_BRANCHES = ("per_layer", "laurel", "altup")
_FAILURES = (RuntimeError, TypeError, IndexError, KeyError, ValueError, AttributeError, Unsupported)


def survey(engine: Engine) -> Anatomy:
    """Survey the model. It leaves the result in the engine too."""
    model = engine.model
    if model.get_output_embeddings() is None:
        raise unsupported(model, "it has no language-model head; load it with AutoModelForCausalLM")
    tokens = trial_tokens(engine)
    engine.anatomy = replace(Anatomy.of(model), whole_from=0, rounds=rounds(model))
    stock = _first_logits(model, tokens)

    def agrees(logits: Annotated[Tensor, "rows*copies 1 vocabulary"]) -> bool:
        return engine.agrees(logits.view(2, -1, stock.shape[1]), stock[:, None])

    try:
        _find_heads(engine, tokens, agrees)
    except _FAILURES as error:
        if is_out_of_memory(error):
            raise
        raise unsupported(model, f"its forward pass cannot be edited ({error})") from error
    if model.device.type == "mps":
        with _on_the_cpu(model):
            if not agrees(_stock_logits(model, tokens).to(stock.device)):
                raise CarrylensError(f"{engine.name} gives other logits on MPS than on the CPU. Use --device cpu.")
    for site in (site for site, row in USUAL_SITES.items() if row.modules):
        if fault := _failure(partial(_try_site, engine, tokens[:1], site)):
            engine.anatomy = replace(engine.anatomy, faults={**engine.anatomy.faults, site: fault})
    slow = engine.anatomy
    reason = _against_shortcuts(engine.anatomy)
    for trims in () if reason else dict.fromkeys([hasattr(slow.layers[-1], "mlp"), False]):
        engine.anatomy = replace(slow, whole_from=maxsize, trims_last_mlp=trims)
        if not _failure(partial(_try_shortcuts, engine, tokens, agrees)):
            engine.anatomy = replace(engine.anatomy, whole_from=_positions_switch(model.config.get_text_config()))
            return engine.anatomy
    engine.anatomy = replace(slow, runs_whole_because=reason or "its layers read more than the layer before them")
    return engine.anatomy


def trial_tokens(engine: Engine) -> Annotated[Tensor, "2 tokens"]:
    """Return two texts whose first halves are the same."""
    context = getattr(engine.model.config.get_text_config(), "max_position_embeddings", None)
    count = min(_TOKENS, context or _TOKENS)
    # Spread over the lower half of the vocabulary, since tokens that stand for images come at its end.
    tokens = torch.linspace(0, engine.anatomy.vocabulary // 2, count).long().repeat(2, 1)
    tokens[1, count // 2 :] = tokens[1, count // 2 :].flip(0)
    return tokens


def _first_logits(model: Any, tokens: Tensor) -> Annotated[Tensor, "rows vocabulary"]:
    try:
        return _stock_logits(model, tokens)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        dtypes = sorted({str(weight.dtype).removeprefix("torch.") for weight in model.parameters()})
        fix = "Load it again"
        if len(dtypes) > 1:
            fix = f"Its weights are in {' and '.join(dtypes)}, and autocast is not used. Call model.float() first"
        raise CarrylensError(f"The model's own forward pass fails: {error}. {fix}.") from error


@torch.no_grad()
def _stock_logits(model: Any, tokens: Tensor) -> Annotated[Tensor, "rows vocabulary"]:
    with attention_set_to(model, "eager"):
        fed = tokens.to(model.device)
        return model(input_ids=fed, attention_mask=torch.ones_like(fed), use_cache=False).logits[:, -1].float()


@contextmanager
def _on_the_cpu(model: Any) -> Iterator[None]:
    device = model.device
    try:
        model.to("cpu")
        yield
    finally:
        model.to(device)


def _failure(attempt: Callable[[], None]) -> str | None:
    try:
        attempt()
    except _FAILURES as error:
        if is_out_of_memory(error):
            raise
        return str(error).partition("\n")[0][:200]
    return None


def _find_heads(engine: Engine, tokens: Tensor, agrees: Callable[[Tensor], bool]) -> None:
    model = engine.model
    layers = range(engine.layers)
    run = engine.forward(tokens, Cache(), keep=[(site, layer) for site in ("query", "key") for layer in layers])
    keys = {layer: run.kept["key", layer].shape for layer in layers if ("key", layer) in run.kept}
    if not keys:
        raise unsupported(model, "none of its layers uses transformers' attention interface")
    if any(run.kept["query", layer].shape[2] != engine.heads for layer in keys):
        raise unsupported(model, "its layers differ in their number of heads")
    if not agrees(run.logits):
        raise unsupported(model, "its logits differ from those of its stock attention")
    # Each head is scaled differently, since a norm after the attention would undo the same change to all of them.
    scales = torch.arange(engine.heads).view(1, -1, 1, 1) / engine.heads
    edits = [Rewrite(layer, tokens.shape[1] - 1, scales) for layer in keys]
    if torch.equal(run.logits, engine.forward(tokens, Cache(), edits).logits):
        raise unsupported(model, "an edit to its attention does not move its logits")
    counts = {layer: shape[2] for layer, shape in keys.items()}
    size = max(shape[3] for shape in keys.values())
    engine.anatomy = replace(engine.anatomy, kv_heads_in=counts, head_size=size)


def _try_site(engine: Engine, tokens: Tensor, site: str) -> None:
    anatomy = engine.anatomy
    places = [(site, layer) for layer in range(engine.layers)]
    run = engine.forward(tokens, Cache(), keep=places)
    sizes = {run.kept[place].shape[3] if place in run.kept else 0 for place in places}
    if sizes != {1 if site == "neuron" else anatomy.hidden_size}:
        raise Unsupported("it is not one vector of the usual size for each token")
    if site != "mlp":
        return
    others = [module for layer in range(engine.layers) for module in _beside_the_sites(anatomy, layer)]
    if others:
        held = [Patch(*place, 0, run.kept[place], torch.ones(1, tokens.shape[1], 1)) for place in places]
        plain = engine.forward(tokens, Cache(), held).logits
        with ExitStack() as stack:
            for module in others:
                stack.enter_context(module.register_forward_hook(partial(at_output, torch.zeros_like)))
            moved = engine.forward(tokens, Cache(), held).logits
        # Both passes have one shape, so they round alike.
        if distance(moved, plain) > tolerance(plain, torch.float32, is_rounded=False):
            raise Unsupported(f"a branch of the layer, a {type(others[0]).__name__}, goes around it")


def _beside_the_sites(anatomy: Anatomy, layer: int) -> list[nn.Module]:
    """Return the layer's modules with matrices, apart from its attention and its MLP."""
    sites = {anatomy.module(site, layer)[0] for site in ("attention", "mlp") if site not in anatomy.faults}
    return [
        module
        for name, module in anatomy.layers[layer].named_children()
        if module not in sites and not name.startswith(_OTHER_BRANCHES)
        if any(weight.dim() > 1 for weight in module.parameters())
    ]


def _against_shortcuts(anatomy: Anatomy) -> str:
    """Rounding could hide these from a comparison of logits."""
    mixes = any(isinstance(module, nn.Conv1d) for layer in anatomy.layers for module in layer.modules())
    if mixes or len(anatomy.kv_heads_in) < len(anatomy.layers):
        return "some of its layers pass a state from token to token without attention"
    return "its layers do not hand on one residual stream" if "residual" in anatomy.faults else ""


def _try_shortcuts(engine: Engine, tokens: Tensor, agrees: Callable[[Tensor], bool]) -> None:
    shared = tokens.shape[1] // 2
    starts = sorted({engine.layers // 2, engine.layers - 1})
    prefix = engine.forward(tokens[:1, :shared], Cache()).cache
    run = engine.forward(tokens[:, shared:], prefix, keep=engine.to_resume_at(starts))
    resumed = engine.resume(run, dict.fromkeys(starts, 1), max(shared, tokens.shape[1] - 2), [])
    if not (agrees(run.logits) and agrees(resumed)):
        raise Unsupported("the logits differ")


def _positions_switch(config: Any) -> int:
    """From this length on, a text's length changes how its earlier tokens are computed, so no cache of them holds."""
    stored = config.to_dict()
    rope = stored.get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope" or "llama_4_scaling_beta" in rope:
        return 1 + (rope.get("original_max_position_embeddings") or stored["original_max_position_embeddings"])
    return stored["floor_scale"] if stored.get("attn_temperature_tuning") else maxsize


_NAME = "carrylens_plain"


@torch.no_grad()
def plainly_patched(
    engine: Engine, base: Tokens, source: Tokens, parts: Sequence[Component]
) -> Annotated[Tensor, "2+parts vocabulary"]:
    """Return the last logits of the source, of the base, and of the base with each part taken from the source.

    They are the rows of one pass. The parts are of one site.
    """
    model = engine.model
    site = parts[0].site
    rows = 2 + len(parts)

    def swapped(activation: Tensor, given: Tensor, layer: int, axis: int) -> Tensor:
        result = activation.clone()
        for row, part in enumerate(parts, 2):
            if part.layer == layer:
                size = activation.shape[axis] // engine.anatomy.width(site, layer)
                where = (axis, part.head * size, size)
                result.narrow(*where)[row] = given.narrow(*where)[row]
        return result

    def from_the_source(activation: Tensor) -> Tensor:
        return activation[:1].expand_as(activation).contiguous()

    def visit(layer: int, activation: Tensor) -> Tensor:
        # Some families run their rows and tokens together as one axis.
        by_row = activation.reshape(rows, -1, activation.shape[-1])
        return swapped(by_row, from_the_source(by_row), layer, -1).reshape(activation.shape)

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        inputs = {"query": query, "key": key, "value": value}
        output = eager(module, *inputs.values(), *rest, **options)[0]
        if (taken := parts[0].activation[0]) in inputs:
            inputs[taken] = from_the_source(inputs[taken])
            given = eager(module, *inputs.values(), *rest, **options)[0]
        else:
            given = from_the_source(output)
        return swapped(output, given, int(module.layer_idx), 2), None  # type: ignore[arg-type]

    with ExitStack() as stack:
        if SITES[site].modules:
            stack.enter_context(attention_set_to(model, "eager"))
            for layer in {part.layer for part in parts}:
                module, end = engine.anatomy.module(site, layer)
                own = partial(visit, layer)
                if end == "output":
                    stack.enter_context(module.register_forward_hook(partial(at_output, own)))
                else:
                    stack.enter_context(module.register_forward_pre_hook(partial(at_input, own, None, False)))
        else:
            AttentionInterface.register(_NAME, attend)
            AttentionMaskInterface.register(_NAME, eager_mask)
            stack.enter_context(attention_set_to(model, _NAME))
        fed = torch.tensor([source, *[base] * (rows - 1)], device=model.device)
        return model(input_ids=fed, attention_mask=torch.ones_like(fed), use_cache=False).logits[:, -1].float()
