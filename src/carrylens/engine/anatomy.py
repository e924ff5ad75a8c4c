"""All that the engine assumes about a model's modules, and the context managers that borrow them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from carrylens.engine.sites import SITES, Component
from carrylens.errors import CarrylensError

FAMILIES = "Llama, Mistral, Gemma, Gemma2, Gemma3, Qwen2, Qwen3 or Phi-3"


@dataclass(frozen=True)
class Anatomy:
    layers: list[nn.Module]
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    mlp_size: int
    vocabulary: int

    @classmethod
    def of(cls, model: Any) -> "Anatomy":
        config = model.config.get_text_config()
        stacks = [
            module
            for module in model.get_decoder().modules()
            if isinstance(module, nn.ModuleList) and len(module) == getattr(config, "num_hidden_layers", None)
        ]
        if not stacks or not hasattr(config, "num_attention_heads"):
            raise unsupported(model, "it has no stack of attention layers")
        heads, hidden = config.num_attention_heads, config.hidden_size
        return cls(
            layers=list(stacks[0]),
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_size=getattr(config, "head_dim", None) or hidden // heads,
            hidden_size=hidden,
            mlp_size=getattr(config, "intermediate_size", None) or 4 * hidden,
            vocabulary=config.vocab_size,
        )

    def width(self, site: str) -> int:
        """How many separate parts the site has in a layer."""
        return 1 if (count := SITES[site].width) is None else getattr(self, count)

    def components(self, site: str) -> list[Component]:
        return [Component(site, layer, head) for layer in range(len(self.layers)) for head in range(self.width(site))]

    def module(self, site: str, layer: int) -> nn.Module:
        for path in SITES[site].modules:
            with suppress(AttributeError):
                return self.layers[layer].get_submodule(path)
        raise CarrylensError(f"This model's layers have no {site} module that carrylens knows. Choose another site.")


def unsupported(model: Any, reason: str) -> CarrylensError:
    return CarrylensError(f"carrylens cannot run a {type(model).__name__}: {reason}. Use a {FAMILIES} model.")


@contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """Freeze the model and put it in evaluation mode; hand it back as it was."""
    modes = [(module, module.training) for module in model.modules()]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        model.eval()
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def attention_set_to(model: Any, implementation: str) -> Iterator[None]:
    """Only the text decoder's config changes, so a vision tower keeps its own attention."""
    config = model.get_decoder().config
    before = config._attn_implementation
    try:
        config._attn_implementation_internal = implementation
        yield
    finally:
        config._attn_implementation_internal = before


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    # accelerate keeps its own wrapper in the same slot.
    before = vars(module).get("forward")
    try:
        vars(module)["forward"] = forward
        yield
    finally:
        if before is None:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = before
