"""Opening a model: the cheap checks first, then the weights, then a proof that the engine can drive it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate import dispatch_model, infer_auto_device_map

from carrylens.engine.anatomy import Anatomy, borrowed
from carrylens.engine.attaching import attach
from carrylens.engine.core import Engine
from carrylens.engine.devices import Budget, Recordings, free_bytes, rounds
from carrylens.engine.dictionaries import Dictionary
from carrylens.engine.hooks import REASON, user_hooks, without_user_hooks
from carrylens.engine.linear import forgetting_offloaded, quick_linears
from carrylens.engine.saved import SavedModel, only_cached_commit
from carrylens.engine.settings import Loading
from carrylens.engine.survey import survey
from carrylens.errors import CarrylensError, Unsupported

# The engine puts hooks on a model while it works, so only one thread at a time may have that model.
_TURNS: WeakKeyDictionary[torch.nn.Module, RLock] = WeakKeyDictionary()


@dataclass(frozen=True)
class Source:
    """A model whose small files have been read and checked. `weights` gives the model itself.

    With `is_shared`, that is the caller's own model, and otherwise a fresh one. `by_name` is how another process can
    load it, if it can. While a run holds it, nothing changes its weights, and all its engines share `recordings`.
    """

    name: str
    revision: str | None
    config: Any
    tokenizer: Any
    memory: float | None
    weights: Callable[[], Any]
    is_shared: bool
    by_name: Loading | None
    anatomy: Anatomy | None = None
    recordings: Recordings | None = None
    dictionaries: tuple[Dictionary, ...] = ()

    @property
    def context(self) -> int | None:
        """Return the most tokens that a text may have."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def held(self, engine: Engine) -> "Source":
        """Return this source once `engine` has loaded and checked it, so that neither is done again."""
        model = engine.model
        return replace(self, weights=lambda: model, is_shared=True, anatomy=engine.surveyed)


@contextmanager
def open_engine(source: Source) -> Iterator[Engine]:
    """Yield an engine on the model, which is then handed back as it was. Other threads wait for that."""
    with ExitStack() as stack:
        # A screen and a fit need gradients, even if the caller has turned them off.
        stack.enter_context(torch.inference_mode(False))
        model = source.weights()
        # By its embedding, which a wrapper such as PEFT's shares with the model inside it.
        stack.enter_context(_TURNS.setdefault(model.get_input_embeddings(), RLock()))
        for borrow in (borrowed, quick_linears, forgetting_offloaded):
            stack.enter_context(borrow(model))
        budget = Budget.of(
            source.memory, {model.device, *(each.device for each in model.parameters() if not each.is_meta)}
        )
        budget.recordings = source.recordings or budget.recordings
        anatomy = source.anatomy or Anatomy.of(model)
        engine = Engine(model, source.tokenizer, source.name, source.revision, budget, anatomy)
        # A user may have wrapped or replaced a module since the model was opened.
        if source.anatomy is None or anatomy.modules != list(model.modules()):
            engine.anatomy = Anatomy.of(model)
            with without_user_hooks(model):
                engine.surveyed = budget.within(lambda: survey(engine))
        engine.anatomy = _as_it_is_now(engine.surveyed, model)
        attach(engine, source.dictionaries)
        yield engine


def _as_it_is_now(surveyed: Anatomy, model: Any) -> Anatomy:
    """A user may have added hooks, or changed the precision, since the model was opened."""
    anatomy = replace(surveyed, rounds=rounds(model))
    if not user_hooks(model):
        return anatomy
    return replace(
        anatomy,
        whole_from=0,
        runs_whole_because=anatomy.runs_whole_because or REASON,
        trims_last_mlp=False,
        is_hooked=True,
    )


def find_source(model: Any, tokenizer: Any = None, loading: Loading | None = None) -> Source:
    """`model` is a hub id, a folder, a loaded model, or a source that was found before."""
    loading = loading or Loading()
    if isinstance(model, str | os.PathLike):
        return _by_name(os.fspath(model), tokenizer, loading)
    if not (isinstance(model, Source) or (isinstance(model, torch.nn.Module) and hasattr(model, "get_decoder"))):
        raise CarrylensError(f"A {type(model).__name__} is no model. Give a hub id, a folder or a transformers model.")
    if Loading(memory=loading.memory) != loading:
        raise CarrylensError("A loaded model is used as it is. Leave out device, dtype and revision.")
    if isinstance(model, Source):
        return replace(model, tokenizer=tokenizer or model.tokenizer, memory=loading.memory or model.memory)
    if tokenizer is None:
        raise CarrylensError("A loaded model needs its tokenizer. Pass tokenizer=... as well.")
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise CarrylensError(
            "This model has a learnt prompt or prefix, whose virtual tokens shift every position. Use its "
            "get_base_model(), or an adapter that changes weights, such as LoRA."
        )
    name = str(model.name_or_path) or type(model).__name__
    revision = getattr(model.config, "_commit_hash", None) or only_cached_commit(name)
    return Source(name, revision, model.config, tokenizer, loading.memory, lambda: model, True, None)


def _by_name(name: str, tokenizer: Any, loading: Loading) -> Source:
    saved = SavedModel.find(name, loading.revision)
    config = saved.config()
    tokenizer = tokenizer or saved.tokenizer()
    pinned = replace(loading, revision=saved.revision)
    return Source(name, saved.revision, config, tokenizer, loading.memory, lambda: saved.load(loading), False, pinned)


def untrained_twin(model: Any, seed: int) -> Any:
    """Return a model of the same shape with random weights. The layers that its GPU has no room for stay on the CPU."""
    stock = model.get_base_model() if hasattr(model, "get_base_model") else model
    config = deepcopy(stock.config)
    # A quantised model's twin has plain weights.
    vars(config).pop("quantization_config", None)
    build = partial(type(stock)._from_config, config, dtype=stock.dtype)
    with torch.device("meta"):
        size = build().get_memory_footprint()
    if size > free_bytes(torch.device("cpu")):
        raise Unsupported("The memory does not hold a second copy of the model, with random weights.")
    with torch.random.fork_rng([]):
        # `torch.manual_seed` would reseed the user's GPUs too.
        torch.default_generator.manual_seed(seed)
        made = build()
    room = free_bytes(model.device) // 2
    if model.device.type != "cuda" or size < room:
        return made.to(model.device)
    limits = {model.device.index: room, "cpu": size}
    return dispatch_model(made, infer_auto_device_map(made, limits, made._no_split_modules), model.device)
