"""What a manifest says of where a run's units were done, and the check that all were done alike."""

import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from carrylens.arithmetic.problem import Problem
from carrylens.engine.core import Engine
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.study.folder import RunFolder

_LIBRARIES = ("carrylens", "torch", "transformers", "tokenizers", "numpy", "pandas", "scipy", "scikit-learn")


def provenance(engine: Engine) -> dict[str, Any]:
    model = {
        "name": engine.name,
        "revision": engine.revision,
        "fingerprint": engine.fingerprint,
        "dtype": engine.dtype_name,
        "device": engine.model.device.type,
        "layers": engine.layers,
        "heads": engine.heads,
        "kv_heads": engine.anatomy.kv_heads,
    }
    versions = {library: version(library) for library in _LIBRARIES}
    return {"model": model, "example_prompt": engine.prompter.text(Problem(44, 28)), "versions": versions}


def require_same(folder: RunFolder, here: Mapping[str, Any]) -> None:
    """Refuse a folder whose run had another model or prompt than the provenance `here`."""
    folder.require(model={key: here["model"][key] for key in ("fingerprint", "dtype")})
    if (stored := folder.manifest.get("example_prompt", here["example_prompt"])) != here["example_prompt"]:
        raise CarrylensError(
            f"{folder.path} holds a run with the prompt {stored!r}, and the tokenizer now gives "
            f"{here['example_prompt']!r}. Choose another --out."
        )


def begin(folder: RunFolder, settings: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    """Write a new folder's manifest, or check an old one's. Other libraries change only rounding, and just warn."""
    require_same(folder, here)
    if not folder.manifest:
        folder.update(**here, **settings, seconds=0)
    manifest = folder.manifest
    now, then = ({**each["versions"], "device": each["model"]["device"]} for each in (here, manifest))
    changed = {name: value for name, value in now.items() if then.get(name) != value}
    if changed and not manifest.get("tables") and changed not in manifest.get("resumed_with", []):
        warnings.warn(f"The run goes on with {changed}, which it did not start with.", CarrylensWarning, stacklevel=5)
        folder.update(resumed_with=[*manifest.get("resumed_with", []), changed])
