"""The one way from a folder of an earlier format to today's. No torch.

`current` converts its manifest as it is read, and changes nothing on disk. Before anything in the folder is replaced,
`keep_as_stored` copies what it said. Before more work is done there, `carry_over` sets aside the units that today's
rules would measure otherwise. Each step can be done again, so an interrupted one loses nothing.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.errors import CarrylensError
from carrylens.evidence.carry import CONFIRMED, TOP, heads_to_edit, top_heads
from carrylens.evidence.record import Record
from carrylens.repair.plan import Plan
from carrylens.repair.settings import REPAIRS
from carrylens.runs.manifest import FORMAT, MANIFEST, STUDY, TUNING, VARIABLE
from carrylens.storage import PARTIAL

if TYPE_CHECKING:
    from carrylens.runs.folder import RunFolder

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
_FITTED = ("guided", "blind")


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
        repairs = ("paper", "redirect", *(_FITTED if "fits" in sizes["parts"] else ()), *sizes["plans"])
        plans = {f"{name} plan": sizes["plans"].get(name) for name in repairs}
    listed = _SIZES_IN_FORMAT_1[stored["kind"]] if sizes else {}
    entries = {name: {"sizes": {key: sizes[key] for key in keys}, "tables": []} for name, keys in listed.items()}
    if plans:
        entries["repairs"]["sizes"] |= plans  # type: ignore[operator]
    return entries


def keep_as_stored(folder: RunFolder) -> None:
    """Its page, its verdicts and its tables, as the earlier release left them."""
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
    outdated = _paths(folder, "further_*", "task_behaviour", "together", "varied_together")
    if folder.manifest.kind == VARIABLE:
        outdated += _paths(folder, "*")
    if folder.manifest.kind == STUDY and folder.manifest.format == 1:
        _give_today_s_keys(folder)
    if folder.manifest.kind == STUDY and folder.manifest.format < 3:
        outdated += _outdated_in_format_2(folder)
    for path in outdated:
        place = folder.path / KEPT / path.relative_to(folder.path)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.replace(place)
    folder.update(format=FORMAT)


def _give_today_s_keys(folder: RunFolder) -> None:
    """Format 1 gave a few units a key that is now used for less."""
    if "last-token" in folder.manifest.asked.parts and folder.manifest.sizes["method"] == "screen":
        for path in _paths(folder, "sites", "sites_confirmation", "mediation"):
            if match := re.fullmatch(r"((?:attention|mlp|residual)(?:-digit|-last)?)(-[0-9]+)?", path.stem):
                path.replace(path.with_stem(f"{match[1]}-exact{match[2] or ''}"))
    for path, rows in _units(folder, "answers"):
        is_fitted = rows["repair"].isin(_FITTED)
        if is_fitted.any() and re.match("add-[0-9]", path.stem):
            for name, part in rows[is_fitted].groupby("repair"):
                folder.write_unit("answers", path.stem.replace("add", f"add-{name}"), part)
            folder.write_unit("answers", path.stem, rows[~is_fitted])


def _outdated_in_format_2(folder: RunFolder) -> Iterator[Path]:
    """Screens of queries and keys could miss, and unreliable heads were edited."""
    if folder.manifest.sizes.get("method") == "screen":
        yield from (path for path in _paths(folder, "sites*") if path.stem.startswith(("query", "key")))
    found = {table: [rows for _, rows in _units(folder, table)] for table in CONFIRMED}
    record = Record(folder.manifest, {table: pd.concat(parts) for table, parts in found.items() if parts})
    for path, rows in _units(folder, "ablation", "mediation"):
        first = rows.iloc[0]
        edited = rows.query("method == 'zero'")["heads"].iloc[0] if "heads" in rows else rows["frozen"].max()
        if edited.split() != list(map(str, heads_to_edit(record.of(op=first["op"]), first["depth"]))):
            yield path
    plans = [(path, rows.iloc[0]) for path, rows in _units(folder, "plans")]
    outdated = [(path, plan) for path, plan in plans if not _is_today_s(plan, record)]
    names = {(plan["op"], plan["repair"]) for _, plan in outdated}
    for path, rows in _units(folder, "answers", "chains", "controls"):
        if names & set(zip(rows["op"], rows["repair"], strict=True)):
            yield path
    # The plans go last: after an interruption, only they can still tell which answers are outdated.
    yield from (path for path, _ in outdated)


def _is_today_s(plan: pd.Series, record: Record) -> bool:
    """A fit chooses among all heads, and a user's plan is the user's choice."""
    name = plan["repair"]
    if name not in REPAIRS:
        return "repair-controls" in record.manifest.experiments
    if name in _FITTED or (name in record.manifest.asked.plans and plan["op"] == "+"):
        return True
    reliable = top_heads(record.of(op=plan["op"]))
    edited = Plan.from_json(json.loads(plan["plan"])).carry_heads
    return all(list(heads) == reliable.get(depth, [])[:TOP] for depth, heads in edited.items())


def _paths(folder: RunFolder, *tables: str) -> list[Path]:
    return [path for table in tables for path in sorted(folder.path.glob(f"units/{table}/*.parquet"))]


def _units(folder: RunFolder, *tables: str) -> Iterator[tuple[Path, pd.DataFrame]]:
    for path in _paths(folder, *tables):
        if (rows := folder.read_unit(path.parent.name, path.stem)) is not None:
            yield path, rows
