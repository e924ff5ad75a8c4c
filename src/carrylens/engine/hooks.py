"""The hooks through which a pass reaches a model's sites, and those that a user has put on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from carrylens.engine.anatomy import Anatomy, forward_replaced
from carrylens.engine.attention import Pass
from carrylens.errors import Unsupported
from carrylens.sites import OF_A_DICTIONARY, SITES

# For a layer, the input of the copies that join the batch there.
Entrances = Mapping[int, Annotated[Tensor, "rows copies tokens hidden"]]
REASON = "it has a hook of yours, which must see each text whole"
# Their hooks move tensors between devices, or collect outputs, and treat all tokens alike.
_LIBRARIES = ("accelerate", "carrylens", "peft", "torch", "transformers")


def hook_sites(stack: ExitStack, anatomy: Anatomy, current: Pass, enter: Entrances, last_tokens: int) -> None:
    layers = anatomy.layers
    last = len(anatomy.layers) - 1
    used = {layer for site, layer in current.places if site in OF_A_DICTIONARY}
    current.dictionaries = {layer: anatomy.dictionaries[layer] for layer in used}
    ends = (end for each in current.dictionaries.values() for end in (each.reads, each.writes))
    places = {*current.places, *ends, *(("residual", layer) for layer in enter)}
    places = {(site, layer) for site, layer in places if site in SITES and SITES[site].modules}
    for module in layers[: min(enter, default=0)]:
        stack.enter_context(forward_replaced(module, skip))
    # Two sites may be one activation, which the earlier must then edit first.
    for site, layer in sorted(places, key=lambda place: (place[1], SITES[place[0]].stage)):
        # The residual one past the last layer is that layer's output.
        module, end = anatomy.module(site, min(layer, last))
        visit = partial(_visit, current, site, layer, anatomy.width(site, layer))
        if end == "output" or layer > last:
            stack.enter_context(module.register_forward_hook(partial(at_output, visit)))
        else:
            # First among the hooks, so that a user's own acts on a resumed pass exactly as on a whole one.
            joining = enter.get(layer) if site == "residual" else None
            hook = partial(at_input, visit, joining, layer == min(enter, default=None))
            stack.enter_context(module.register_forward_pre_hook(hook, prepend=True))
    is_read = any((layer, SITES[site].stage) > (last, SITES["attention"].stage) for site, layer in places)
    if anatomy.trims_last_mlp and last_tokens <= 1 and not is_read:
        stack.enter_context(layers[last].get_submodule("mlp").register_forward_pre_hook(_last_token_only))


class Stopped(Exception):
    """A pass has run all the layers that it needs."""


def stop_after(layer: nn.Module) -> RemovableHandle:
    def stop(*_: Any) -> None:
        raise Stopped

    return layer.register_forward_hook(stop)


class NoGradient(Unsupported):
    """The metric, or a part of the model, has no backward pass."""


def watch_gradients(stack: ExitStack, anatomy: Anatomy) -> None:
    """The kernels of some quantised experts, such as MXFP4's, end the graph without an error."""
    for layer in anatomy.layers:
        for name, module in layer.named_modules():
            if name.rpartition(".")[2] in ("mlp", "experts"):
                stack.enter_context(module.register_forward_hook(_require_a_gradient))


def _require_a_gradient(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    written = output[0] if isinstance(output, tuple) else output
    if args and args[0].requires_grad and not written.requires_grad:
        raise NoGradient(
            f"This model's {type(module).__name__} has no backward pass, so gradients would leave it out. Load the "
            "model without quantisation, or patch named parts exactly."
        )


def skip(hidden: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return hidden


def last_of(hidden: Annotated[Tensor, "rows tokens size"], tokens: int) -> Tensor:
    """Return a copy, since a linear layer multiplies a view row by row, and in bfloat16 copies its weights for each."""
    return hidden[:, -tokens:].contiguous()


def _last_token_only(_module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Nothing reads the other tokens after the last layer, so it is no matter that they get this one's output too."""
    return (last_of(args[0], 1),) if len(args) == 1 and args[0].dim() == 3 else args


def _visit(current: Pass, site: str, layer: int, width: int, activation: Tensor) -> Tensor:
    """Some families run their rows and tokens together as one axis."""
    if activation.dim() != 2 and activation.shape[1:-1] != (current.tokens,):
        raise Unsupported("it is not one vector for each token")
    parts = activation.reshape(-1, current.tokens, width, activation.shape[-1] // width)
    visited = current.visit(site, layer, parts).reshape(activation.shape)
    # Some layers add to a block's output in place, which must not reach what was kept.
    return visited.clone() if (site, layer) in current.keep else visited


def at_input(
    visit: Callable[[Tensor], Tensor],
    joining: Annotated[Tensor, "rows copies tokens hidden"] | None,
    is_first: bool,
    _module: nn.Module,
    args: tuple[Any, ...],
) -> tuple[Any, ...]:
    hidden = args[0]
    if joining is not None:
        earlier = [] if is_first else [hidden.unflatten(0, (len(joining), -1))]
        hidden = torch.cat([*earlier, joining.to(hidden.device)], 1).flatten(0, 1)
    return (visit(hidden), *args[1:])


def at_output(visit: Callable[[Tensor], Tensor], _module: nn.Module, _args: Any, output: Any) -> Any:
    return (visit(output[0]), *output[1:]) if isinstance(output, tuple) else visit(output)


def user_hooks(model: nn.Module) -> list[tuple[int, Callable[..., Any]]]:
    """Return the user's hooks, each with a number for its place.

    A forward method that was replaced on one module counts too.
    """
    places = [list(table.values()) for table in _tables(model)]
    places += [[vars(module)["forward"]] if "forward" in vars(module) else [] for module in model.modules()]
    return [(place, hook) for place, hooks in enumerate(places) for hook in hooks if _is_the_user_s(hook)]


@contextmanager
def without_user_hooks(model: nn.Module) -> Iterator[None]:
    """Take the user's hooks off for the engine's checks of itself, whose texts a hook is not meant for."""
    before = [(table, dict(table)) for table in _tables(model) if table]
    try:
        for table, hooks in before:
            for key in [key for key, hook in hooks.items() if _is_the_user_s(hook)]:
                del table[key]
        yield
    finally:
        for table, hooks in before:
            table.clear()
            table.update(hooks)


def _tables(model: nn.Module) -> Iterator[dict[int, Callable[..., Any]]]:
    yield nn.modules.module._global_forward_pre_hooks
    yield nn.modules.module._global_forward_hooks
    for module in model.modules():
        yield module._forward_pre_hooks
        yield module._forward_hooks


def _is_the_user_s(hook: Callable[..., Any]) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).partition(".")[0] not in _LIBRARIES
