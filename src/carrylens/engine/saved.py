"""Reading a saved model or a LoRA adapter. Weights come from safetensors alone, and no custom code is run."""

from dataclasses import dataclass
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from carrylens.engine.anatomy import FAMILIES
from carrylens.engine.budget import is_out_of_memory
from carrylens.engine.devices import choose_device, placement
from carrylens.engine.hub import ADAPTER_FILE, SMALL_FILES, WEIGHT_FILES, fetch, holds_all_weights
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.storage import validated

_TOKENIZER_FILES = ("tokenizer.json", "*.model", "vocab.json", "tekken.json")
_FIRST_WITH_FP8 = (8, 9)


@dataclass
class _Adapter:
    base_model_name_or_path: str
    revision: str | None = None


@dataclass(frozen=True)
class SavedModel:
    """An adapter has a `base`, into which it is merged when it loads."""

    name: str
    folder: Path
    revision: str | None
    base: "SavedModel | None" = None

    @classmethod
    def find(cls, name: str, revision: str | None) -> "SavedModel":
        folder, commit = fetch(name, revision, SMALL_FILES)
        if (folder / "config.json").is_file() and not (folder / ADAPTER_FILE).is_file():
            return cls(name, folder, commit)
        if not (settings := folder / "adapter_config.json").is_file():
            raise CarrylensError(f"{name} has no config.json. Give a model that transformers saved.")
        if find_spec("peft") is None:
            raise CarrylensError(f"{name} is an adapter, which needs PEFT. Install it: pip install 'carrylens[lora]'.")
        adapter = validated(settings.read_bytes(), _Adapter, settings, "Name the model that it adapts in that file")
        try:
            base = cls(
                adapter.base_model_name_or_path, *fetch(adapter.base_model_name_or_path, adapter.revision, SMALL_FILES)
            )
        except CarrylensError as error:
            raise CarrylensError(f"{name} is an adapter, and the model that it adapts is missing. {error}") from error
        return cls(name, folder, commit, base)

    def config(self) -> Any:
        return self.base.config() if self.base else self._read(AutoConfig)

    def tokenizer(self) -> Any:
        if any(any(self.folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            # Mistral's own tokenizer class gives no character offsets.
            return self._read(
                AutoTokenizer, **{"mistral_format": False} if (self.folder / "tekken.json").exists() else {}
            )
        if self.base:
            return self.base.tokenizer()
        raise CarrylensError(
            f"{self.name} has no tokenizer. Write the model's own there, with tokenizer.save_pretrained, or in Python "
            "pass tokenizer=..."
        )

    def load(self, loading: Loading) -> Any:
        choose_device(loading.device)
        if self.base:
            return self._adapted(self.base.load(loading))
        if not holds_all_weights(self.folder):
            fetch(self.name, self.revision, WEIGHT_FILES)
        if not (files := [file for pattern in WEIGHT_FILES for file in self.folder.glob(pattern)]):
            raise CarrylensError(
                f"{self.name} has no safetensors weights, and pickled ones are never read. If you trust them, load the "
                "model yourself and write it out again with save_pretrained."
            )
        floats, packed_bytes = self._sizes(files, choose_device(loading.device))
        dtype, device_map = placement(floats, loading, packed_bytes)
        options = {"dtype": dtype, "device_map": device_map, "use_safetensors": True, "use_kernels": False}
        model, outcome = self._read(model_class(self.config()), output_loading_info=True, **options)
        if missing := sorted(outcome["missing_keys"]):
            raise CarrylensError(f"{self.name} lacks weights such as {missing[0]}. Give a whole causal language model.")
        return model

    def _sizes(self, files: list[Path], device: torch.device) -> tuple[int, int]:
        """Return how many weights take the model's dtype, and the bytes of the quantised ones, which keep their own."""
        floats = packed_bytes = 0
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    for name in opened.keys():  # noqa: SIM118
                        part = opened.get_slice(name)
                        count = prod(part.get_shape())
                        kind = part.get_dtype()
                        if each := _floats_in_one(name, kind, device):
                            floats += each * count
                        else:
                            packed_bytes += count * {"I64": 8, "I32": 4, "U32": 4, "I16": 2}.get(kind, 1)
            except (SafetensorError, OSError) as error:
                raise CarrylensError(
                    f"Cannot load {self.name}: {file.name} is cut short or damaged. Remove {file.resolve()} and fetch "
                    "it again."
                ) from error
        return floats, packed_bytes

    def _adapted(self, model: Any) -> Any:
        from peft import PeftModel

        if not (self.folder / ADAPTER_FILE).exists():
            fetch(self.name, self.revision, [ADAPTER_FILE])
        if not (self.folder / ADAPTER_FILE).exists():
            raise CarrylensError(f"{self.name} has no {ADAPTER_FILE}, and pickles are never read. Save it again.")
        try:
            adapted = PeftModel.from_pretrained(model, self.folder)
            # Merging would round the change away in packed or half-precision weights.
            is_exact = all(weight.dtype == torch.float32 for weight in model.parameters())
            return adapted.merge_and_unload() if is_exact else adapted
        except (RuntimeError, ValueError, AttributeError, SafetensorError) as error:
            cause = str(error).partition("\n")[0][:300]
            raise CarrylensError(f"Cannot apply {self.name}: {cause} Give a LoRA adapter of that model.") from error

    def _read(self, auto_class: Any, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=False, **options)
        except Exception as error:  # Readers in three libraries raise types of their own for a damaged file.
            if is_out_of_memory(error):
                raise CarrylensError(
                    f"The memory ran out while {self.name} was loading. Free some, or use --dtype bfloat16 or a "
                    "smaller model."
                ) from error
            if "trust_remote_code" in str(error):
                raise CarrylensError(f"{self.name} needs custom code, which is never run. Use {FAMILIES}.") from error
            cause = str(error).partition("\n")[0][:300]
            raise CarrylensError(
                f"Cannot load {self.name}: {cause} Check that it is a whole causal language model."
            ) from error


def model_class(config: Any) -> Any:
    """Some language models, such as Mistral 3, are listed only among those that also see images."""
    sees = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def _floats_in_one(name: str, kind: str, device: torch.device) -> int:
    """Return how many numbers one stored element holds, or 0 if it stays packed.

    transformers unpacks FP8 and MXFP4 where it has no kernel.
    """
    on_gpu = device.type == "cuda"
    if kind.startswith("F8"):
        return 0 if on_gpu and torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8 else 1
    if kind == "U8" and name.endswith("_blocks"):
        return 0 if on_gpu and find_spec("kernels") and find_spec("triton") else 2
    return int(kind in ("F64", "F32", "F16", "BF16"))
