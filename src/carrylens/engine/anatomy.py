"""All that the engine assumes about a model's modules, and the context managers that borrow them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from sys import maxsize
from typing import Any

import torch
from torch import nn

from carrylens.engine.features import Attached
from carrylens.errors import CarrylensError, Unsupported
from carrylens.sites import OF_A_DICTIONARY, SITES, Component

_NORMS = {"attention-normed": "post_attention_layernorm", "mlp-normed": "post_feedforward_layernorm"}
FAMILIES = "Llama, Mistral, Gemma, Qwen or another family in the manual's table"


@dataclass(frozen=True)
class Anatomy:
    """Where a model keeps its layers and sites, and which shortcuts it allows.

    `of` reads the config, and `survey` corrects and completes that by running the model. `kv_heads_in` lists the layers
    that have heads. `faults` say why a site cannot be used. A pass of `whole_from` tokens or more takes no shortcut: it
    runs every layer on the whole text. A model that `rounds` gives logits that depend on the batch. The patches of the
    `verified` sites have been compared with plain hooks, and a verified dictionary has been tried on texts. The
    `dictionaries` are by layer, and `sizes` has the length of one part's activation wherever that has been asked.
    """

    modules: list[nn.Module]
    layers: list[nn.Module]
    heads: int
    kv_heads_in: Mapping[int, int]
    head_size: int
    hidden_size: int
    mlp_size: int
    vocabulary: int
    faults: Mapping[str, str] = field(default_factory=dict)
    whole_from: int = maxsize
    runs_whole_because: str = ""
    trims_last_mlp: bool = False
    rounds: bool = False
    is_hooked: bool = False
    dictionaries: Mapping[int, Attached] = field(default_factory=dict)
    verified: set[Any] = field(default_factory=set)
    sizes: dict[tuple[str, int], int] = field(default_factory=dict)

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
        # A setting that varies by layer cannot be read as an attribute.
        heads = config.num_attention_heads
        hidden = config.hidden_size
        stored = config.to_dict()
        mlp_size = stored.get("intermediate_size") or 4 * hidden
        return cls(
            modules=list(model.modules()),
            layers=list(stacks[0]),
            heads=heads,
            kv_heads_in=dict.fromkeys(range(len(stacks[0])), heads),
            head_size=hidden // heads,
            hidden_size=hidden,
            mlp_size=max(mlp_size) if isinstance(mlp_size, list) else mlp_size,
            vocabulary=config.vocab_size,
        )

    @property
    def kv_heads(self) -> int:
        return max(self.kv_heads_in.values())

    def width(self, site: str, layer: int) -> int:
        """Return how many separate parts the site has in that layer."""
        if site in OF_A_DICTIONARY:
            features = self.dictionaries[layer].features if layer in self.dictionaries else 0
            return features if site == "feature" else min(1, features)
        if (count := SITES[site].width) is None:
            return 1
        if count == "neurons":
            module: Any = self.module(site, layer)[0]
            return getattr(module, "in_features", None) or module.nx
        if layer not in self.kv_heads_in:
            return 0
        return self.heads if count == "heads" else self.kv_heads_in[layer]

    def components(self, site: str) -> list[Component]:
        self.require(site)
        layers = range(len(self.layers))
        return [Component(site, layer, head) for layer in layers for head in range(self.width(site, layer))]

    def require(self, site: str) -> None:
        if site in OF_A_DICTIONARY and not self.dictionaries:
            raise CarrylensError("Features belong to a sparse dictionary. Give one, with --dictionary or dictionary=.")
        if site in self.faults:
            raise Unsupported(f"This model's {site} site cannot be used: {self.faults[site]}. Choose another site.")

    def module(self, site: str, layer: int) -> tuple[nn.Module, str]:
        """Return the module that has the site's activation, and at which end."""
        self.require(site)
        own = self.layers[layer]
        if site == "mlp" and hasattr(own, "experts") and hasattr(own, "post_feedforward_layernorm"):
            # Gemma 4 keeps its experts beside a dense branch, and the two are joined only here.
            return own.get_submodule("post_feedforward_layernorm"), "input"
        if site in _NORMS and hasattr(own, _NORMS["mlp-normed"]):
            return own.get_submodule(_NORMS[site]), "output"
        if site == "neuron" and hasattr(own, "experts"):
            raise Unsupported("some of its neurons are in experts")
        for path in SITES[site].modules:
            with suppress(AttributeError):
                return own.get_submodule(path), SITES[site].end
        raise Unsupported(f"layer {layer} has no such module that carrylens knows")


def unsupported(model: Any, reason: str) -> CarrylensError:
    return CarrylensError(f"carrylens cannot run a {type(model).__name__}: {reason}. Use {FAMILIES}.")


@contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """Freeze the model, and run it in evaluation mode and in its own precision; hand it back as it was."""
    if any(weight.is_inference() for weight in model.parameters()):
        raise CarrylensError(
            "This model was built under torch.inference_mode(), so no gradient can ever pass through it. Load it "
            "outside that block, or under torch.no_grad()."
        )
    modes = [(module, module.training) for module in model.modules()]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with ExitStack() as stack:
        for kind in {weight.device.type for weight in model.parameters()} - {"meta"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if hasattr(model, "_original_forward"):
            # Training in mixed precision leaves accelerate's autocast around the forward pass.
            stack.enter_context(forward_replaced(model, model._original_forward))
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
