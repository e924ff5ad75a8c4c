"""What a manifest says of where a run's units were done, and the check that all were done alike."""

import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any
from uuid import uuid4

from carrylens.engine.core import Engine
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.identity import Identity
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import Manifest, ModelFacts, Provenance
from carrylens.study.migration import carry_over

_LIBRARIES = ("carrylens", "torch", "transformers", "tokenizers", "numpy", "pandas", "scipy", "scikit-learn")


def stored_identity(folder: RunFolder) -> Identity | None:
    return None if folder.is_new else folder.manifest.identity


def provenance(engine: Engine, stored: Identity | None = None) -> Provenance:
    """Its identity can be compared with the `stored` one."""
    model = ModelFacts(
        name=engine.name,
        revision=engine.revision,
        fingerprint=engine.fingerprint,
        dtype=engine.dtype_name,
        device=engine.model.device.type,
        layers=engine.layers,
        heads=engine.heads,
        kv_heads=engine.anatomy.kv_heads,
    )
    return Provenance(
        model=model,
        identity=engine.identity if stored is None else engine.identity_like(stored),
        hooks=engine.hooks,
        **engine.prompt_facts,
        versions={library: version(library) for library in _LIBRARIES},
    )


def require_same(folder: RunFolder, here: Provenance) -> None:
    """Refuse a folder whose run had another model or prompt than the provenance `here`."""
    if folder.is_new:
        return
    folder.require(model={"fingerprint": here.model.fingerprint, "dtype": here.model.dtype})
    stored = folder.manifest
    if stored.identity and here.identity and (difference := stored.identity.difference(here.identity)):
        raise CarrylensError(f"This is not the model of the run in {folder.path}: {difference}. Choose another --out.")
    if stored.hooks != here.hooks:
        raise CarrylensError(f"The model's hooks are not those of the run in {folder.path}. Choose another --out.")
    if stored.example_prompt != here.example_prompt:
        raise CarrylensError(
            f"{folder.path} holds a run with the prompt {stored.example_prompt!r}, and the tokenizer now gives "
            f"{here.example_prompt!r}. Choose another --out."
        )


def new_manifest(here: Provenance, settings: Mapping[str, Any]) -> Manifest:
    return Manifest(id=uuid4().hex, **vars(here), **settings, seconds=0)


def begin(folder: RunFolder, settings: Mapping[str, Any], here: Provenance, has_work: bool) -> None:
    """Write a new folder's manifest, or check an old one's. Other libraries change only rounding, and just warn."""
    require_same(folder, here)
    if folder.is_new:
        folder.store(new_manifest(here, settings))
    carry_over(folder)
    stored = folder.manifest
    if stored.identity is None or not stored.identity.is_hashed:
        # From now on, an older folder is held to the hash of the whole model too.
        folder.update(identity=here.identity)
    now, then = ({**each.versions, "device": each.model.device} for each in (here, stored))
    changed = {name: value for name, value in now.items() if then.get(name) != value}
    if changed and has_work and changed not in stored.resumed_with:
        warnings.warn(f"The run goes on with {changed}, which it did not start with.", CarrylensWarning, stacklevel=5)
        folder.update(resumed_with=[*stored.resumed_with, changed])
