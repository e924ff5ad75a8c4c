"""Finding a model's files, and reading it or its LoRA adapter. Only safetensors are read, and no custom code is run."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, get_token, snapshot_download, try_to_load_from_cache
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
from carrylens.engine.devices import choose_device, is_out_of_memory, placement
from carrylens.engine.settings import DEFAULT_MODEL, Loading
from carrylens.errors import CarrylensError
from carrylens.storage import validated

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
# Loading from the downloaded folder, never by name, means that no pickle is read and no conversion is requested.
WEIGHT_FILES = ["model*.safetensors"]
ADAPTER_FILE = "adapter_model.safetensors"


def holds_all_weights(folder: Path) -> bool:
    """Asking the hub for weights that the cache holds would, without a network, cost half a minute of retries."""
    names = [file.name for file in folder.glob(WEIGHT_FILES[0]) if file.exists()]
    shards = re.search(r"-of-([0-9]+)\.", names[0]) if names else None
    return len(names) == (int(shards[1]) if shards else 1)


def fetch(name: str, revision: str | None, patterns: list[str]) -> tuple[Path, str | None]:
    """Return the folder that holds the files, and its hub commit if it has one."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise CarrylensError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        return folder, None
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        # A cache that transformers filled lacks files that are never read, such as a licence.
        cached = _cached_folder(name, revision) if patterns == SMALL_FILES else None
        if cached is None:
            raise CarrylensError(_cause(name, revision, error)) from error
        folder = cached
    return folder, folder.name


def only_cached_commit(name: str) -> str | None:
    """A loaded model does not know its commit. If the cache holds only one, it came from that."""
    folder = None if Path(name).is_dir() else _cached_folder(name, None)
    return folder.name if folder and len(list(folder.parent.iterdir())) == 1 else None


def _cached_folder(name: str, revision: str | None) -> Path | None:
    try:
        found = [
            try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "adapter_config.json")
        ]
    except errors.HFValidationError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _cause(name: str, revision: str | None, error: BaseException) -> str:
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    kinds = {kind.__name__ for each in chain for kind in type(each).__mro__}
    words = " ".join(map(str, chain))
    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in chain}
    if "GatedRepoError" in kinds:
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
    if "RevisionNotFoundError" in kinds:
        return f"{name} has no revision {revision!r}. Give one of its branches or commits."
    if "ProxyError" in kinds or 407 in statuses:
        return f"A proxy refused the download of {name}. Check HTTPS_PROXY and its password, or give a folder."
    if 429 in statuses:
        return f"The hub has limited your requests, so {name} cannot be fetched. Wait a few minutes, or log in."
    if 403 in statuses and get_token():
        return f"Your token has no right to read {name}. Give it that right on the hub, or run `hf auth login` again."
    if kinds & {"RepositoryNotFoundError", "HFValidationError"} or statuses & {401, 403, 404}:
        return (
            f"There is no folder {name!r}, and the hub has no such model that you may read. Check the spelling (an id "
            f"looks like {DEFAULT_MODEL}); for a private model, run `hf auth login` first."
        )
    if kinds & {"RemoteProtocolError", "ReadError"} or "Consistency check failed" in words:
        return f"The download of {name} was cut short. Run the command again; finished files are kept."
    return (
        f"Cannot download {name}, and the cache does not hold all of it ({type(error).__name__}). Check the network "
        "and the free disk space, or give a folder that holds the model."
    )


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
