"""The one way from a folder of an earlier format to today's. No torch.

`current` converts its manifest as it is read, and changes nothing on disk. Before anything in the folder is replaced,
`keep_as_stored` copies what it said. Before more work is done there, `carry_over` sets aside the units that today's
rules would measure otherwise. Each step can be done again, so an interrupted one loses nothing.
"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrylens.errors import CarrylensError
from carrylens.storage import PARTIAL
from carrylens.study.manifest import FORMAT, MANIFEST, STUDY, TUNING, VARIABLE

if TYPE_CHECKING:
    from carrylens.study.folder import RunFolder


KEPT = "as-stored"
_SAID = (MANIFEST, "report.html", "experiments", "tables", "plans", "variables", "subspace.safetensors")
# Format 1 had one set of sizes for the whole run.
_SIZES_IN_FORMAT_1 = {
    STUDY: {
        "behaviour": ("behaviour_depths", "behaviour"),
        "heads": ("depths", "pairs", "method", "candidates"),
        "attention": ("staircase",),
        "ablation": ("ablation_depths", "ablation", "strength", "renormalise"),
        "sites": ("pairs", "method", "site_pairs"),
        "states": ("states",),
        "repairs": ("lengths", "side_problems", "calibration"),
    },
    TUNING: {"generalisation": ("trained_depth", "width", "problems", "pairs", "seed"), "prose": ("text",)},
}
# Parts that were within another before format 3.
_SPLIT_OFF = {"probes": "states", "chains": "repairs"}
FITTED = ("guided", "blind")


def current(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] >= 3:
        return stored
    entries = stored.get("experiments") or _entries_of_format_1(stored)
    # Before the second version of the rules, the controls were fewer and shorter.
    if stored.get("rules", 1) == 1:
        entries.pop("repair-controls", None)
    for entry in entries.values():
        entry["sizes"].pop("control_share", None)
    if stored["kind"] == TUNING:
        return stored | {"experiments": entries}
    scope = dict(stored["study"])
    study = {"preset": scope.pop("preset"), "plans": list(scope.pop("plans")), "seed": scope["seed"], "scope": scope}
    parts = stored["sizes"]["parts"]
    parts = [*parts, *(new for new, old in _SPLIT_OFF.items() if old in parts)]
    study |= {"parts": parts, "calibration": stored["calibration"]}
    return stored | {"experiments": entries, "study": study}


def _entries_of_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    sizes = stored.get("analysis", {})
    plans = {}
    if stored["kind"] == STUDY:
        calibration = {name: value for name, value in stored["calibration"].items() if name not in ("op", "depths")}
        sizes = stored["study"] | stored["sizes"] | {"calibration": calibration}
        repairs = ("paper", "redirect", *(FITTED if "fits" in sizes["parts"] else ()), *sizes["plans"])
        plans = {f"{name} plan": sizes["plans"].get(name) for name in repairs}
    listed = _SIZES_IN_FORMAT_1[stored["kind"]] if sizes else {}
    entries = {name: {"sizes": {key: sizes[key] for key in keys}, "tables": []} for name, keys in listed.items()}
    if plans:
        entries["repairs"]["sizes"] |= plans  # type: ignore[operator]
    return entries


def keep_as_stored(folder: RunFolder) -> None:
    """Copy a folder's page, its verdicts and its tables, as the earlier release left them."""
    kept = folder.path / KEPT
    if folder.manifest.format == FORMAT or kept.exists():
        return
    partial = kept.with_name(KEPT + PARTIAL)
    try:
        partial.mkdir(exist_ok=True)
        for path in filter(Path.exists, (folder.path / name for name in _SAID)):
            if path.is_dir():
                shutil.copytree(path, partial / path.name, dirs_exist_ok=True)
            else:
                shutil.copy2(path, partial)
        partial.rename(kept)
    except OSError as error:
        raise CarrylensError(f"Cannot keep the earlier results in {kept}: {error}. Free some space.") from error


def carry_over(folder: RunFolder) -> None:
    if folder.is_new or folder.manifest.format == FORMAT:
        return
    keep_as_stored(folder)
    # No claim reads further samples now. Swaps and a task's behaviour were not judged on whole answers, and
    # the carry's heads were patched together without random ones.
    outdated = unit_paths(folder, "further_*", "task_behaviour", "together", "varied_together")
    if folder.manifest.kind == VARIABLE:
        outdated += unit_paths(folder, "*")
    if folder.manifest.kind == STUDY and folder.manifest.format < 3:
        from carrylens.addition.migration import outdated_in_format_2

        outdated += outdated_in_format_2(folder)
    for path in outdated:
        place = folder.path / KEPT / path.relative_to(folder.path)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.replace(place)
    folder.update(format=FORMAT)


def unit_paths(folder: RunFolder, *tables: str) -> list[Path]:
    return [path for table in tables for path in sorted(folder.path.glob(f"units/{table}/*.parquet"))]
