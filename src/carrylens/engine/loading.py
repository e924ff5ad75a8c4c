"""Opening a model: the cheap checks first, then the weights, then a proof that the engine can drive it."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from carrylens.arithmetic.problem import Problem
from carrylens.engine.anatomy import FAMILIES, attention_set_to, borrowed, unsupported
from carrylens.engine.budget import Budget, is_out_of_memory
from carrylens.engine.core import Engine
from carrylens.engine.devices import choose_device, placement
from carrylens.engine.edits import Rewrite
from carrylens.engine.hub import SMALL_FILES, WEIGHT_FILES, fetch, holds_all_weights
from carrylens.engine.linear import quick_linears
from carrylens.engine.prompts import Prompter
from carrylens.engine.settings import Loading, Prompting, template_advice
from carrylens.errors import CarrylensError, CarrylensWarning

# The key in config.json, so that the prompt travels with a tuned model, also to the hub.
TUNED_PROMPT = "carrylens_prompting"


@dataclass(frozen=True)
class Source:
    """A model whose small files have been read and checked. `weights` gives the model itself."""

    name: str
    revision: str | None
    config: Any
    prompter: Prompter
    weights: Callable[[], Any]


@contextmanager
def open_engine(
    model: Any,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    problems: Sequence[Problem] = (),
) -> Iterator[Engine]:
    """Yield an engine for a hub id, a folder or a loaded model, which is handed back as it was.

    The widest of `problems` is formatted before any weights load, so that work that cannot be done is refused early.
    """
    loading = loading or Loading()
    source = find_source(model, tokenizer, prompting, loading)
    source.prompter.check(problems)
    if (tuned_with := _remembered(source.config)) not in (None, source.prompter.prompting):
        warnings.warn(
            f"{source.name} was tuned with another prompt: {tuned_with}. Leave out the prompt's options to use that.",
            CarrylensWarning,
            stacklevel=4,
        )
    model = source.weights()
    # A screen and a fit need gradients, even if the caller has turned them off.
    with torch.inference_mode(False), borrowed(model), quick_linears(model):
        engine = Engine(model, source.prompter, source.name, source.revision, Budget.of(loading.memory, model.device))
        engine.budget.within(lambda: _verify(engine))
        yield engine


def find_source(model: Any, tokenizer: Any, prompting: Prompting | None, loading: Loading) -> Source:
    """Without `prompting`, a tuned model gets the prompt that it was tuned with, and any other the default."""
    if not isinstance(prompting, Prompting | None):
        raise CarrylensError(f"{prompting!r} is no Prompting. Pass prompting=carrylens.Prompting(template=...).")
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        choose_device(loading.device)
        folder, revision = fetch(name, loading.revision, SMALL_FILES)
        config = _read(AutoConfig, folder, name)
        tokenizer = tokenizer or _read(AutoTokenizer, folder, name)

        def weights() -> Any:
            whole = folder if holds_all_weights(folder) else fetch(name, revision, WEIGHT_FILES)[0]
            return _load_weights(whole, name, loading)

    elif isinstance(model, torch.nn.Module) and hasattr(model, "get_decoder"):
        if Loading(memory=loading.memory) != loading:
            raise CarrylensError("A loaded model is used as it is. Leave out device, dtype and revision.")
        if tokenizer is None:
            raise CarrylensError("A loaded model needs its tokenizer. Pass tokenizer=... as well.")
        name, config = str(model.name_or_path) or type(model).__name__, model.config
        revision = getattr(config, "_commit_hash", None)

        def weights() -> Any:
            return model

    else:
        raise CarrylensError(f"A {type(model).__name__} is no model. Give a hub id, a folder or a transformers model.")
    prompter = Prompter(tokenizer, prompting or _remembered(config) or Prompting(), _context(config))
    return Source(name, revision, config, prompter, weights)


def usual_prompting(model: Any, loading: Loading) -> Prompting:
    """The prompt that a model was tuned with, or else the default, not yet settled."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        return _remembered(_read(AutoConfig, fetch(name, loading.revision, SMALL_FILES)[0], name)) or Prompting()
    return _remembered(getattr(model, "config", None)) or Prompting()


def _remembered(config: Any) -> Prompting | None:
    if (stored := getattr(config, TUNED_PROMPT, None)) is None:
        return None
    try:
        return Prompting(**stored)
    except TypeError as error:
        raise CarrylensError(
            f"Cannot read {TUNED_PROMPT} in the model's config.json. Upgrade carrylens, or remove that entry."
        ) from error


def _context(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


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


def _verify(engine: Engine) -> None:
    """Most ways of failing to drive a model are silent, so compare with its stock attention before trusting it."""
    model, last = engine.model, engine.layers - 1
    prompt = engine.prompter.prompt(Problem(356, 247))
    position = prompt.layout.length - 1
    if max(*prompt.tokens, *engine.prompter.digit_tokens) >= engine.anatomy.vocabulary:
        raise CarrylensError(f"The tokenizer has tokens that {engine.name} lacks. Pass the model's own tokenizer.")
    if model.get_output_embeddings() is None:
        raise unsupported(model, "it has no language-model head; load it with AutoModelForCausalLM")
    with attention_set_to(model, "eager"):
        stock = model(input_ids=torch.tensor([prompt.tokens], device=model.device), use_cache=False).logits[0, -1]
    try:
        run = engine.run([prompt], keep=[("residual", last)])
        if len(run.cache.segments[-1].layers) != engine.layers:
            raise unsupported(model, "some of its layers do not use transformers' attention interface")
        resumed = engine.resume(run, {last: 1}, position, [])[0]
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
    on_digits = float(stock.float().softmax(-1)[list(engine.prompter.digit_tokens)].sum())
    if advice := template_advice(on_digits, repr(engine.prompter.text(prompt.problem)[-60:])):
        warnings.warn(advice, CarrylensWarning, stacklevel=7)
