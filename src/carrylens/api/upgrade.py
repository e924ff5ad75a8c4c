"""Bringing a folder of format 1 up to date, before more work is done in it. Reading one needs none of this.

Format 1 stored one set of sizes for the whole run, and gave a few units a key that format 2 uses for less.
Each step can be done again, and the manifest changes last, so an interrupted upgrade loses nothing.
"""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

from carrylens.errors import CarrylensError
from carrylens.experiments.settings import Scope, StudySettings
from carrylens.repair.settings import Calibration
from carrylens.runs.design import Design
from carrylens.runs.folder import RunFolder
from carrylens.runs.manifest import FORMAT
from carrylens.training.settings import Recipe, Training

Settings = TypeVar("Settings", Calibration, Training)
# The defaults of the first release that have changed since.
_FORMER_CALIBRATION = {"problems": 768, "steps": 520, "spread": 8.0}
_FORMER_LAPTOP = {"learning_rate": 2e-4, "held": 0.0, "close_calls": False, "trained_layers": 0}


def calibration_as_begun(folder: RunFolder, calibration: Calibration) -> Calibration:
    return _as_begun(calibration, _FORMER_CALIBRATION, folder.manifest.get("calibration", {}))


def training_as_begun(folder: RunFolder, training: Training) -> Training:
    """A setting that the folder does not have, or has as None, was not in use."""
    stored = {name: value for name, value in folder.manifest.get("training", {}).items() if value is not None}
    return _as_begun(training, _FORMER_LAPTOP, _FORMER_LAPTOP | stored) if stored else training


def _as_begun(asked: Settings, former: Mapping[str, Any], stored: Mapping[str, Any]) -> Settings:
    """What is left at its default keeps the former one, if the folder has that. So the same command goes on."""
    left = [name for name in former if getattr(asked, name) == getattr(type(asked), name)]
    return replace(asked, **{name: former[name] for name in left if stored.get(name) == former[name]})


def upgrade_study(folder: RunFolder, design: Design) -> None:
    """In memory alone, until `store_upgrade`, so that a dry run or a refused one writes nothing."""
    manifest = folder.manifest
    if manifest.get("format") != 1:
        return
    try:
        asked, plans = dict(manifest["study"]), manifest["study"]["plans"]
        scope = Scope(**{name: value for name, value in asked.items() if name not in ("preset", "plans")})
        study = StudySettings.of(asked["preset"], scope, Calibration(**manifest["calibration"]))
        given = {f"{name} plan": digest for name, digest in plans.items()}
        _set_entries(folder, replace(design, study=replace(study, rules=1)), manifest["sizes"], given)
    except (KeyError, TypeError) as error:
        raise CarrylensError(f"The manifest of {folder.path} is damaged ({error!r}). Choose another --out.") from error


def upgrade_tuning(folder: RunFolder, design: Design) -> None:
    if folder.manifest.get("format") != 1:
        return
    added = {field.name: field.default for field in fields(Recipe) if field.default is not MISSING}
    folder.manifest["training"] = added | folder.manifest["training"]
    if sizes := folder.manifest.get("analysis"):
        study = replace(design.study, problems=sizes["problems"], pairs=sizes["pairs"])
        _set_entries(folder, replace(design, study=study), sizes, {})


def _set_entries(folder: RunFolder, design: Design, stored: Mapping[str, Any], plans: Mapping[str, str]) -> None:
    entries = replace(design, own=()).entries
    for name, entry in entries.items():
        # Subtraction's sizes were never stored: they follow from the others.
        known = plans if name == "subtraction" else {**stored, **plans}
        entry["sizes"] = {key: known.get(key, size) for key, size in entry["sizes"].items()}
    if "repairs" in entries:
        entries["repairs"]["sizes"] |= plans
    folder.manifest["experiments"] = entries


def store_upgrade(folder: RunFolder) -> None:
    if folder.manifest.get("format") != 1:
        return
    sizes = folder.manifest.get("sizes", {})
    if "last-token" in sizes.get("parts", ()) and sizes["method"] == "screen":
        for path in [
            path
            for table in ("sites", "sites_confirmation", "mediation")
            for path in folder.units_of(table).glob("*.parquet")
        ]:
            if match := re.fullmatch(r"((?:attention|mlp|residual)(?:-digit|-last)?)(-[0-9]+)?", path.stem):
                path.replace(path.with_stem(f"{match[1]}-exact{match[2] or ''}"))
    for path in sorted(folder.units_of("answers").glob("add-[0-9]*.parquet")) if sizes else ():
        if (rows := folder.read_unit("answers", path.stem)) is None:
            continue
        is_fitted = rows["repair"].isin(["guided", "blind"])
        for name, part in rows[is_fitted].groupby("repair"):
            folder.write_unit("answers", path.stem.replace("add", f"add-{name}"), part)
        if is_fitted.any():
            folder.write_unit("answers", path.stem, rows[~is_fitted])
    folder.update(format=FORMAT)
