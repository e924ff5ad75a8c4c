"""Opening a model: the cheap checks first, then the weights, then a proof that the engine can drive it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from carrylens.engine.anatomy import FAMILIES, attention_set_to, borrowed, unsupported
from carrylens.engine.budget import Budget, is_out_of_memory
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine
from carrylens.engine.devices import choose_device, placement
from carrylens.engine.edits import Rewrite
from carrylens.engine.hub import SMALL_FILES, WEIGHT_FILES, fetch, holds_all_weights
from carrylens.engine.linear import quick_linears
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError

_TOKENS_TO_VERIFY = 12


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
    is_verified: bool = False

    @property
    def context(self) -> int | None:
        """The most tokens that a text may have."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def held(self, engine: Engine) -> "Source":
        """This source once `engine` has loaded and checked it, so that neither is done again."""
        model = engine.model
        return replace(self, weights=lambda: model, is_shared=True, is_verified=True)


@contextmanager
def open_engine(source: Source) -> Iterator[Engine]:
    """Yield an engine on the model, which is then handed back as it was."""
    model = source.weights()
    # A screen and a fit need gradients, even if the caller has turned them off.
    with torch.inference_mode(False), borrowed(model), quick_linears(model):
        engine = Engine(model, source.tokenizer, source.name, source.revision, Budget.of(source.memory, model.device))
        if not source.is_verified:
            engine.budget.within(lambda: _verify(engine, source.context))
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
    name, revision = str(model.name_or_path) or type(model).__name__, getattr(model.config, "_commit_hash", None)
    return Source(name, revision, model.config, tokenizer, loading.memory, lambda: model, True, None)


def _by_name(name: str, tokenizer: Any, loading: Loading) -> Source:
    folder, revision = fetch(name, loading.revision, SMALL_FILES)
    config, tokenizer = _read(AutoConfig, folder, name), tokenizer or _read(AutoTokenizer, folder, name)

    def weights() -> Any:
        choose_device(loading.device)
        return _load_weights(
            folder if holds_all_weights(folder) else fetch(name, revision, WEIGHT_FILES)[0], name, loading
        )

    return Source(
        name, revision, config, tokenizer, loading.memory, weights, False, replace(loading, revision=revision)
    )


def _read(auto_class: Any, folder: Path, name: str, **options: Any) -> Any:
    if not (folder / "config.json").is_file():
        raise CarrylensError(f"{name} has no config.json. Give a model that transformers saved.")
    try:
        return auto_class.from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:  # Readers in three libraries raise types of their own for a damaged file.
        if "trust_remote_code" in str(error):
            raise CarrylensError(f"{name} needs custom code, which is never run. Use a {FAMILIES} model.") from error
        cause = str(error).partition("\n")[0][:300]
        raise CarrylensError(f"Cannot load {name}: {cause} Check that it is a whole causal language model.") from error


def _load_weights(folder: Path, name: str, loading: Loading) -> Any:
    files = [file for pattern in WEIGHT_FILES for file in folder.glob(pattern)]
    if not files:
        raise CarrylensError(
            f"{name} has no safetensors weights, and pickled ones are never read. If you trust them, load the model "
            "yourself and write it out again with save_pretrained."
        )
    stored = getattr(_read(AutoConfig, folder, name), "dtype", None) or torch.float32
    dtype, device_map = placement(sum(file.stat().st_size for file in files) // stored.itemsize, loading)
    options = {"dtype": dtype, "device_map": device_map, "use_safetensors": True, "use_kernels": False}
    model, outcome = _read(AutoModelForCausalLM, folder, name, output_loading_info=True, **options)
    if missing := sorted(outcome["missing_keys"]):
        raise CarrylensError(f"{name} lacks weights such as {missing[0]}. Give a whole causal language model.")
    return model


def _verify(engine: Engine, context: int | None) -> None:
    """Most ways of failing to drive a model are silent, so compare with its stock attention before trusting it."""
    model, last = engine.model, engine.layers - 1
    # Spread over the lower half of the vocabulary, since tokens that stand for images come at its end.
    count = min(_TOKENS_TO_VERIFY, context or _TOKENS_TO_VERIFY)
    tokens, position = torch.linspace(0, engine.anatomy.vocabulary // 2, count).long()[None], count - 1
    if model.get_output_embeddings() is None:
        raise unsupported(model, "it has no language-model head; load it with AutoModelForCausalLM")
    with attention_set_to(model, "eager"):
        stock = model(input_ids=tokens.to(model.device), use_cache=False).logits[0, -1]
    try:
        run = engine.forward(tokens, Cache(), keep=[("residual", last)])
        if len(run.cache.segments[-1].layers) != engine.layers:
            raise unsupported(model, "some of its layers do not use transformers' attention interface")
        resumed = engine.resume(run, {last: 1}, position, [])[0, 0]
        halved = [Rewrite(layer, position, torch.tensor([1.0, 0.5]).view(2, 1, 1, 1)) for layer in range(engine.layers)]
        plain, edited = engine.forward(run.tokens[:, -1:].repeat(2, 1), run.cache.before(position), halved).logits
    except (RuntimeError, TypeError, IndexError, KeyError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise unsupported(model, f"its forward pass cannot be resumed ({error})") from error
    tolerance = (1e-3 if model.dtype == torch.float32 else 0.1) * float(stock.abs().max())
    if any((logits - stock).abs().max() > tolerance for logits in (run.logits[0, 0], resumed)):
        raise unsupported(model, "its logits differ from those of its stock attention")
    if torch.equal(plain, edited):
        raise unsupported(model, "an edit to its attention does not move its logits")
