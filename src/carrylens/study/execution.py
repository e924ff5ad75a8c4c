"""Doing the units that a folder does not hold yet, and what a manifest says of where they were done."""

import time
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from carrylens.arithmetic.problem import Problem
from carrylens.engine.core import Engine
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.progress import Meter
from carrylens.study.evidence import can_carry
from carrylens.study.folder import RunFolder
from carrylens.study.units import Bench, Unit

_LIBRARIES = ("carrylens", "torch", "transformers", "tokenizers", "numpy", "pandas", "scipy", "scikit-learn")


def units_left(units: Sequence[Unit], folder: RunFolder) -> list[Unit]:
    return [unit for unit in units if folder.read_unit(unit.table, unit.key) is None]


def cost_left(units: Sequence[Unit], folder: RunFolder) -> float:
    return sum(unit.cost for unit in units_left(units, folder))


def run_units(
    units: Sequence[Unit], bench: Bench, folder: RunFolder, force: bool, progress: Meter, total: float
) -> None:
    """Fill the bench's tables. `total` is the cost of all the work that `progress` shows."""
    for unit in units:
        if (rows := folder.read_unit(unit.table, unit.key)) is None:
            progress.label = unit.label
            with progress.step(unit.cost / total) as advance:
                if not (force or unit.needs is None or can_carry(bench.record, unit.needs)):
                    continue
                started = time.monotonic()
                rows = bench.engine.budget.within(partial(unit.run, bench, advance)).reset_index(drop=True)
                folder.write_unit(unit.table, unit.key, rows)
                folder.add_seconds(time.monotonic() - started)
        bench.add(unit.table, rows)


def describe(engine: Engine) -> dict[str, Any]:
    return {
        "name": engine.name,
        "revision": engine.revision,
        "fingerprint": engine.fingerprint,
        "dtype": str(engine.model.dtype).removeprefix("torch."),
        "device": engine.model.device.type,
        "layers": engine.layers,
        "heads": engine.heads,
        "kv_heads": engine.anatomy.kv_heads,
    }


def begin(folder: RunFolder, engine: Engine, about: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Write a new folder's manifest, or check that an old one's is of the same model and prompt.

    Other libraries change only rounding, and are no reason to lose the work.
    """
    folder.require(model={key: about[key] for key in ("fingerprint", "dtype")})
    versions = {library: version(library) for library in _LIBRARIES}
    example = engine.prompter.text(Problem(44, 28))
    if not folder.manifest:
        folder.update(model=about, **settings, example_prompt=example, versions=versions, seconds=0)
    manifest = folder.manifest
    if manifest["example_prompt"] != example:
        raise CarrylensError(
            f"{folder.path} holds a run with the prompt {manifest['example_prompt']!r}, and the tokenizer now gives "
            f"{example!r}. Choose another --out."
        )
    now, then = {**versions, "device": about["device"]}, {**manifest["versions"], "device": manifest["model"]["device"]}
    changed = {name: value for name, value in now.items() if then.get(name) != value}
    if changed and not manifest.get("tables") and changed not in manifest.get("resumed_with", []):
        warnings.warn(f"The run goes on with {changed}, which it did not start with.", CarrylensWarning, stacklevel=4)
        folder.update(resumed_with=[*manifest.get("resumed_with", []), changed])
