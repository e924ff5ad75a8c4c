"""Opening a model: the cheap checks first, then the weights, then a proof that the engine can drive it."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from carrylens.arithmetic.problem import Problem
from carrylens.engine.anatomy import FAMILIES, attention_set_to, borrowed, unsupported
from carrylens.engine.core import Engine
from carrylens.engine.edits import Rewrite
from carrylens.engine.hub import SMALL_FILES, WEIGHT_FILES, fetch
from carrylens.engine.linear import quick_linears
from carrylens.engine.prompts import Prompter
from carrylens.engine.settings import Loading, Prompting
from carrylens.errors import CarrylensError, CarrylensWarning

_GIB = 2**30
_LITTLE_ON_DIGITS = 0.3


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
    prompting, loading = prompting or Prompting(), loading or Loading()
    if isinstance(model, str | os.PathLike):
        name, device = os.fspath(model), _device(loading.device)
        folder, revision = fetch(name, loading.revision, SMALL_FILES)
        config = _read(AutoConfig, folder, name)
        prompter = Prompter(tokenizer or _read(AutoTokenizer, folder, name), prompting, _context(config))
        prompter.check(problems)
        model = _load_weights(fetch(name, revision, WEIGHT_FILES)[0], name, loading, device)
    elif isinstance(model, torch.nn.Module) and hasattr(model, "get_decoder"):
        if Loading(memory=loading.memory) != loading:
            raise CarrylensError("A loaded model is used as it is. Leave out device, dtype and revision.")
        if tokenizer is None:
            raise CarrylensError("A loaded model needs its tokenizer. Pass tokenizer=... as well.")
        name = str(model.name_or_path) or type(model).__name__
        revision = getattr(model.config, "_commit_hash", None)
        prompter = Prompter(tokenizer, prompting, _context(model.config))
        prompter.check(problems)
    else:
        raise CarrylensError(f"A {type(model).__name__} is no model. Give a hub id, a folder or a transformers model.")
    # A screen and a fit need gradients, even if the caller has turned them off.
    with torch.inference_mode(False), borrowed(model), quick_linears(model):
        engine = Engine(model, prompter, name, revision, _budget(loading, model.device))
        _verify(engine)
        yield engine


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


def _device(wanted: str) -> torch.device:
    if wanted == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=wanted).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CarrylensError(f"The device {wanted!r} is not available here. Use auto or cpu.") from error


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def _budget(loading: Loading, device: torch.device) -> int:
    if loading.memory is not None:
        return int(loading.memory * _GIB)
    # Larger batches gain nothing on a CPU.
    return _free_bytes(device) // 2 if device.type == "cuda" else _GIB


def _load_weights(folder: Path, name: str, loading: Loading, device: torch.device) -> Any:
    files = [file for pattern in WEIGHT_FILES for file in folder.glob(pattern)]
    if not files:
        raise CarrylensError(
            f"{name} has no safetensors weights, and pickled ones are never read. If you trust them, load the model "
            "yourself and write it out again with save_pretrained."
        )
    dtype = loading.dtype
    if dtype == "auto":
        # bfloat16's rounding rivals a 2% effect, so it is the last resort.
        stored = getattr(_read(AutoConfig, folder, name), "dtype", None) or torch.float32
        needed = sum(file.stat().st_size for file in files) * 4 / stored.itemsize
        dtype = "float32" if 1.2 * needed < _free_bytes(device) else "bfloat16"
    options = {"dtype": getattr(torch, dtype), "device_map": device, "use_safetensors": True, "use_kernels": False}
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
        resumed = engine.resume(run, last, position, []).logits[0, 0]
        halved = [Rewrite(layer, position, torch.tensor([1.0, 0.5]).view(2, 1, 1, 1)) for layer in range(engine.layers)]
        plain, edited = engine.forward(run.tokens[:, -1:].repeat(2, 1), run.cache.before(position), halved).logits
    except (RuntimeError, TypeError, IndexError, KeyError, ValueError) as error:
        raise unsupported(model, f"its forward pass cannot be resumed ({error})") from error
    tolerance = (1e-3 if model.dtype == torch.float32 else 0.1) * float(stock.abs().max())
    if any((logits - stock).abs().max() > tolerance for logits in (run.logits[0, 0], resumed)):
        raise unsupported(model, "its logits differ from those of its stock attention")
    if torch.equal(plain, edited):
        raise unsupported(model, "an edit to its attention does not move its logits")
    if (on_digits := float(stock.float().softmax(-1)[list(engine.prompter.digit_tokens)].sum())) < _LITTLE_ON_DIGITS:
        warnings.warn(
            f"Only {on_digits:.0%} of the probability after {engine.prompter.text(prompt.problem)[-60:]!r} is on "
            "digits. Check that the template ends where the answer starts; most need a closing space.",
            CarrylensWarning,
            stacklevel=5,
        )
