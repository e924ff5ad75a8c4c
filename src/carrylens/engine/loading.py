"""Opening a model: the cheap checks first, then the weights, then a proof that the engine can drive it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from carrylens.engine.anatomy import Anatomy, borrowed
from carrylens.engine.budget import Budget
from carrylens.engine.core import Engine
from carrylens.engine.hub import only_cached_commit
from carrylens.engine.linear import forgetting_offloaded, quick_linears
from carrylens.engine.saved import SavedModel
from carrylens.engine.settings import Loading
from carrylens.engine.survey import survey
from carrylens.errors import CarrylensError


@dataclass(frozen=True)
class Source:
    """A model whose small files have been read and checked. `weights` gives the model itself.

    With `is_shared`, that is the caller's own model, and otherwise a fresh one. `by_name` is how another process can
    load it, if it can.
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

    @property
    def context(self) -> int | None:
        """The most tokens that a text may have."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def held(self, engine: Engine) -> "Source":
        """This source once `engine` has loaded and checked it, so that neither is done again."""
        model = engine.model
        return replace(self, weights=lambda: model, is_shared=True, anatomy=engine.anatomy)


@contextmanager
def open_engine(source: Source) -> Iterator[Engine]:
    """Yield an engine on the model, which is then handed back as it was."""
    model = source.weights()
    # A screen and a fit need gradients, even if the caller has turned them off.
    with torch.inference_mode(False), borrowed(model), quick_linears(model), forgetting_offloaded(model):
        budget = Budget.of(source.memory, model.device)
        engine = Engine(
            model, source.tokenizer, source.name, source.revision, budget, source.anatomy or Anatomy.of(model)
        )
        if source.anatomy is None:
            budget.within(lambda: survey(engine, source.context))
        yield engine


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
    name = str(model.name_or_path) or type(model).__name__
    revision = getattr(model.config, "_commit_hash", None) or only_cached_commit(name)
    return Source(name, revision, model.config, tokenizer, loading.memory, lambda: model, True, None)


def _by_name(name: str, tokenizer: Any, loading: Loading) -> Source:
    saved = SavedModel.find(name, loading.revision)
    config, tokenizer = saved.config(), tokenizer or saved.tokenizer()
    pinned = replace(loading, revision=saved.revision)
    return Source(name, saved.revision, config, tokenizer, loading.memory, lambda: saved.load(loading), False, pinned)
