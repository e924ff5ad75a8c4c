"""Working out a model's identity, at about the speed at which its weights can be read."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from xxhash import xxh3_64

from carrylens.identity import HASH, Identity

# Settings that say where a model came from, or that act only in training or in transformers' own generation.
_IDLE = re.compile(
    r"_.*|transformers_version|architectures|(torch_)?dtype|use_cache|carrylens_.*|initializer_range|.*drop(out)?.*"
    r"|(bos|eos|pad)_token_id|output_.*|return_dict|id2label|label2id|task_specific_params|gradient_checkpointing"
)
_TEXT = "Calculate: 1234567 + 890 = 1235457\nWhat's  é-3?"
_WEIGHTS_AT_ONCE = 2**20
_HASHED: WeakKeyDictionary[nn.Module, tuple[Any, dict[str, str]]] = WeakKeyDictionary()
_WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identify(model: Any, tokenizer: Any, trusts_samples: bool = False) -> Identity:
    """Return a model's identity.

    Hashing a large model takes seconds. A call that `trusts_samples` therefore takes the last hashes again, unless
    torch has counted a change to some weight, or a sample of the weights has changed.
    """
    stamp = (
        [(each.data_ptr(), each._version) for each in model.parameters() if not each.is_inference()],
        fingerprint(model),
    )
    if not (trusts_samples and model in _HASHED and _HASHED[model][0] == stamp):
        _HASHED[model] = stamp, _hashes(model)
    adapters = [
        [module.disable_adapters, module.active_adapters, module.merged_adapters, getattr(module, "scaling", None)]
        for module in model.modules()
        if hasattr(module, "merged_adapters")
    ]
    vocabulary = tokenizer.get_vocab()
    known_text = "".join(character for character in _TEXT if tokenizer.unk_token or character in vocabulary)
    return Identity(
        weights=_HASHED[model][1],
        settings=dict(_flattened(json.loads(model.config.to_json_string(use_diff=False)))),
        tokenizer=_digest([sorted(vocabulary.items()), tokenizer.encode(known_text)]),
        adapters=_digest(adapters),
    )


def _hashes(model: Any) -> dict[str, str]:
    exact = xxh3_64()
    rounded = xxh3_64()
    for part in _parts(model):
        exact.update(_bytes(part))
        rounded.update(_bytes(_rounded(part)))
    return {f"{HASH} {_precision(model)}": exact.hexdigest(), f"{HASH} rounded": rounded.hexdigest()}


def fingerprint(model: nn.Module) -> str:
    """Return a hash of a sample of every weight, which is all that folders and plans of format 1 hold."""
    digest = hashlib.sha256()
    for weight in _weights(model, with_buffers=False):
        digest.update(str(tuple(weight.shape)).encode())
        flat = weight.flatten()
        digest.update(flat[:: len(flat) // 1021 + 1].cpu().bfloat16().half().numpy().tobytes())
    return digest.hexdigest()[:16]


def row_sums(model: Any) -> dict[str, str]:
    """Return the `weights` of an identity that was stored without a hash.

    They miss signs, which its fingerprint has.
    """
    exact = hashlib.sha256()
    rounded = hashlib.sha256()
    for part in _parts(model):
        exact.update(_sums(part))
        rounded.update(_sums(_rounded(part)))
    return {_precision(model): exact.hexdigest()[:16], "rounded": rounded.hexdigest()[:16]}


def _precision(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")


def _parts(model: nn.Module) -> Iterator[Annotated[Tensor, "rows columns"]]:
    """Yield every weight, in pieces that stay in a processor's cache, or that are worth a transfer from a GPU."""
    for weight in _weights(model):
        rows = weight.reshape(len(weight), -1) if weight.dim() > 1 else weight.reshape(1, -1)
        at_once = _WEIGHTS_AT_ONCE if rows.is_cpu else 64 * _WEIGHTS_AT_ONCE
        yield from rows.split(max(1, at_once // rows.shape[1]))


def _bytes(weights: Tensor) -> Any:
    return weights.contiguous().view(torch.uint8).cpu().numpy()


def _weights(model: nn.Module, with_buffers: bool = True) -> Iterator[Tensor]:
    stored = model.state_dict().keys() if with_buffers else ()
    names = [name for name, _ in model.named_parameters()] + [
        name for name, _ in model.named_buffers() if name in stored
    ]
    for holder, _, own in (name.rpartition(".") for name in names):
        # An offloaded weight is only there while its module is.
        with align_module_device(module := model.get_submodule(holder)):
            if (weight := getattr(module, own).detach()).numel():
                yield weight


def _rounded(weights: Tensor) -> Tensor:
    """Round the weights through both half formats, so that a half-precision checkpoint may load in either, or in
    float32.
    """
    return weights.bfloat16().half() if weights.is_floating_point() else weights


def _sums(rows: Tensor) -> bytes:
    """Return, for each row, two wrapping sums of its bits, a plain one, and one in which each column has its own odd
    factor.
    """
    bits = rows.contiguous().view(_WHOLE_NUMBERS[rows.itemsize])
    factors = (2 * torch.arange(bits.shape[1], device=bits.device) + 1).to(bits.dtype)
    return torch.stack([each.sum(1, dtype=bits.dtype) for each in (bits, bits * factors)], 1).cpu().numpy().tobytes()


def _flattened(settings: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if not _IDLE.fullmatch(name):
            yield from _flattened(value, f"{path}{name}.") if isinstance(value, dict) else [(path + name, value)]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
