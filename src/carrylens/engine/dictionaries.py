"""A sparse dictionary as a site of a model, and its loading through the packages that train them. No torch."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from carrylens.errors import CarrylensError
from carrylens.sites import EVERY, OF_A_DICTIONARY, SITES, Component

if TYPE_CHECKING:
    from torch import Tensor

Coder = Callable[["Tensor"], "Tensor"]
# The site of each hook of SAELens, and of each module that sparsify names, after its layer.
_HOOKS = {
    "hook_resid_pre": "RES",
    "hook_resid_post": "OUT",
    "attn.hook_z": "H*",
    "hook_attn_out": "ATT.out",
    "mlp.hook_in": "MLP.in",
    "mlp.hook_post": "N*",
    "hook_mlp_out": "MLP.out",
    "": "OUT",
    "mlp": "MLP",
    **dict.fromkeys(("self_attn", "attn", "attention"), "ATT"),
    "self_attn.o_proj.input": "H*",
    "mlp.down_proj.input": "N*",
}


@dataclass(frozen=True, eq=False, repr=False)
class Dictionary:
    """A sparse autoencoder or transcoder. Its features are parts of the model, such as `L4F123`, and so is `L4ERR`.

    It reads a `site`, such as `L4RES`, `L4MLP.in` or all heads as `L4H*`, and a transcoder `writes` another of that
    layer. `encode` turns `[tokens size]` into `[tokens features]`, and `decode` turns those back, both in float32 on
    the model's device. With `centre`, each token's mean is taken off first, as TransformerLens does in GPT-2. A `skip`
    is added to the decoded vector, from the input. Unless `check` is off, one that does not fit the model is refused.
    """

    site: str
    encode: Coder
    decode: Coder
    writes: str | None = None
    check: bool = True
    _: KW_ONLY
    centre: bool = False
    skip: Coder | None = None

    def __post_init__(self) -> None:
        if not (callable(self.encode) and callable(self.decode)):
            raise CarrylensError("A dictionary needs two functions of a tensor. Give encode and decode.")
        read, written = self.ends
        if read.layer != written.layer:
            raise CarrylensError(
                f"This is a cross-layer transcoder, from {read} to {written}, and carrylens has none of those. Use one "
                "that reads and writes in one layer."
            )
        for part in self.ends:
            is_whole = part.head == EVERY if part.site in ("head", "neuron") else SITES[part.site].width is None
            if part.site in OF_A_DICTIONARY or part.layer == EVERY or not is_whole:
                raise CarrylensError(f"A dictionary cannot be at {part}. Name a site such as L4RES, L4MLP or L4H*.")
        if SITES[read.site].stage > SITES[written.site].stage:
            raise CarrylensError(f"{written} comes before {read} in its layer. Give the site that is read first.")

    @property
    def ends(self) -> tuple[Component, Component]:
        """Return the site that it reads, and the one that it writes."""
        return Component.parse(self.site, stars=True), Component.parse(self.writes or self.site, stars=True)

    def __repr__(self) -> str:
        return f"the dictionary at {self.site}"

    @classmethod
    def load(cls, name: str | os.PathLike[str], site: str | None = None, check: bool = True) -> Dictionary:
        """Load a folder of SAELens or of sparsify, or one of their hub releases as `RELEASE:ID` or `REPO:MODULE`.

        The `site` is by default the one that its files name.
        """
        folder = Path(name).expanduser()
        release, _, within = os.fspath(name).partition(":")
        if not (folder / "cfg.json").is_file() and (folder.exists() or not within):
            raise CarrylensError(
                f"{name} is no dictionary. Give the folder that has its cfg.json, or a hub release and the name of one "
                "of its dictionaries, as RELEASE:NAME."
            )
        is_sparsify = (folder / "sae.safetensors").exists() or (release.count("/") and _MODULE.fullmatch(within))
        try:
            made = (_of_sparsify if is_sparsify else _of_sae_lens)(folder if folder.exists() else None, release, within)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise CarrylensError(
                f"Cannot load the dictionary {name}: {error}. Check the name and its files."
            ) from error
        hook, written, parts = made
        return cls(site or _site_of(hook), writes=written and _site_of(written), check=check, **parts)


Dictionaries = Dictionary | str | os.PathLike[str] | Iterable["Dictionary | str | os.PathLike[str]"] | None
_MODULE = re.compile(r"(?:\w+\.)*(?:layers|h)\.[0-9]+(?:\.[\w.]+)?")
# The hook that is read, any other that is written, and the dictionary's other arguments.
_Loaded = tuple[str, str | None, dict[str, Any]]


def as_dictionaries(given: Dictionaries) -> tuple[Dictionary, ...]:
    listed = [given] if isinstance(given, Dictionary | str | os.PathLike) else given or ()
    return tuple(each if isinstance(each, Dictionary) else Dictionary.load(each) for each in listed)


def _site_of(hook: str) -> str:
    found = re.fullmatch(r"(?:\w+\.)*?(?:blocks|layers|h)\.([0-9]+)\.?(.*)", hook)
    if found is None or found[2] not in _HOOKS:
        raise CarrylensError(
            f"The dictionary is for {hook!r}, which is no site that carrylens knows. If it is one under another name, "
            "give Dictionary.load its site, such as L4RES."
        )
    return f"L{found[1]}{_HOOKS[found[2]]}"


def _package(module: str, extra: str) -> Any:
    try:
        # Some print as they are imported, which would spoil a command's JSON.
        with redirect_stdout(sys.stderr):
            return import_module(module)
    except ImportError as error:
        raise CarrylensError(
            f"This dictionary is read by {module}. Install it: pip install 'carrylens[{extra}]'."
        ) from error


def _of_sae_lens(folder: Path | None, release: str, within: str) -> _Loaded:
    maker = _package("sae_lens", "saelens").SAE
    coder = (maker.load_from_disk(folder) if folder else maker.from_pretrained(release, within)).float()
    coder.requires_grad_(False).turn_off_forward_pass_hook_z_reshaping()
    about = coder.cfg.metadata
    if coder.cfg.normalize_activations in ("layer_norm", "constant_norm_rescale"):
        raise CarrylensError(
            "This dictionary rescales each token as it runs, so its features cannot be decoded by themselves. Use one "
            "with a fixed scale."
        )
    parts = {
        "encode": lambda vectors: coder.to(vectors.device).encode(vectors),
        "decode": coder.decode,
        "centre": "resid" in str(about.hook_name)
        and bool((about.model_from_pretrained_kwargs or {}).get("center_writing_weights")),
        "skip": _skip_of(coder),
    }
    return str(about.hook_name), about.hook_name_out, parts


def _of_sparsify(folder: Path | None, release: str, within: str) -> _Loaded:
    maker = _package("sparsify", "sparsify").SparseCoder
    coder = (maker.load_from_disk(folder) if folder else maker.load_from_hub(release, within)).float()
    coder.requires_grad_(False)

    def encode(vectors: Annotated[Tensor, "tokens size"]) -> Annotated[Tensor, "tokens features"]:
        values, indices, _ = coder.to(vectors.device).encode(vectors)
        return values.new_zeros(len(vectors), coder.num_latents).scatter(1, indices, values)

    # Its own decoder takes only the k largest features, and an edit may turn on more.
    parts = {"encode": encode, "decode": lambda features: features @ coder.W_dec + coder.b_dec, "skip": _skip_of(coder)}
    module = folder.resolve().name if folder else within
    return (f"{module}.hook_in", module, parts) if coder.cfg.transcode else (module, None, parts)


def _skip_of(coder: Any) -> Coder | None:
    return None if getattr(coder, "W_skip", None) is None else lambda vectors: vectors @ coder.W_skip.T
