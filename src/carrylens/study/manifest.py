"""What a run folder says of its run, and the one way from a folder of an earlier format to today's. No torch.

`current` converts its manifest as it is read, and changes nothing on disk. Before anything in the folder is replaced,
`keep_as_stored` copies what it said. Before more work is done there, `carry_over` sets aside the units that today's
rules would measure otherwise. Each step can be done again, so an interrupted one loses nothing.
"""

from __future__ import annotations

import shutil
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrylens.errors import CarrylensError
from carrylens.identity import Identity
from carrylens.prompting import Prompting
from carrylens.storage import PARTIAL, check_name

if TYPE_CHECKING:
    from carrylens.study.folder import RunFolder


FORMAT = 4
STUDY = "carrylens run"
TUNING = "carrylens tuning"
TASK = "carrylens task"
CIRCUIT = "carrylens circuit"
VARIABLE = "carrylens variable"
MANIFEST = "manifest.json"


def request_key(kind: str) -> str:
    """Return the key under which a manifest of this kind has its request."""
    return "study" if kind == STUDY else "task"


@dataclass(frozen=True)
class ModelFacts:
    name: str
    revision: str | None
    fingerprint: str
    dtype: str
    device: str
    layers: int
    heads: int
    kv_heads: int


@dataclass(frozen=True)
class SpellingFacts:
    rule: str
    tokens: list[str]


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Where a run's units are done. Format 1 had no `identity`, and only a run on sums has a prompt and a spelling."""

    model: ModelFacts
    versions: dict[str, str]
    example_prompt: str = ""
    identity: Identity | None = None
    spelling: SpellingFacts | None = None
    hooks: str = ""


@dataclass(frozen=True)
class Entry:
    """What a manifest holds of one experiment. Only a user's has a digest of its `code`."""

    sizes: dict[str, Any]
    tables: list[str]
    code: str = ""


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a run was asked for. Only the seed, the pairs and each experiment's own sizes are ever compared.

    Pairs have a `name` and a `digest`. `counts` are the sizes of their sets, and `make_up` says what those hold. Only
    a study of the carry has `plans` and a `calibration`.
    """

    seed: int
    parts: list[str]
    preset: str = ""
    scope: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    digest: str = ""
    # A digest of what a user's metric makes of random logits, since it may read more than its code shows.
    metric_scores: str = ""
    counts: list[int] = field(default_factory=list)
    make_up: list[str] = field(default_factory=list)
    plans: list[str] = field(default_factory=list)
    calibration: Any = None


@dataclass(frozen=True, kw_only=True)
class Manifest(Provenance):
    """A study has `study` or `task`, and a tuning `training`. `tables` are listed once the run is finished.

    The settings of a training and of a calibration are checked where they are read. `format` is that of the folder on
    disk. A run that began in format 1 has no `id`. `passed_over` has the reason for each unit that gave no rows, and
    `commands` repeat the run.
    """

    kind: str
    format: int = FORMAT
    id: str = ""
    seconds: float
    unit_seconds: dict[str, float] = field(default_factory=dict)
    prompting: Prompting = field(default_factory=Prompting)
    task: Request | None = None
    study: Request | None = None
    training: Any = None
    growth: dict[str, int] | None = None
    steps: int = 0
    tokens: int = 0
    dtypes: dict[str, str] = field(default_factory=dict)
    keep_checkpoints: bool = False
    experiments: dict[str, Entry] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    resumed_with: list[dict[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not {STUDY: self.study, TUNING: self.training and self.steps}.get(self.kind, self.task):
            raise ValueError("it does not say what was asked for")
        for table in (*self.tables, *(table for entry in self.experiments.values() for table in entry.tables)):
            check_name(table, "table")

    @property
    def asked(self) -> Request:
        """Return what was asked for. A tuning has no request, and so gets an empty one."""
        return self.study or self.task or Request(seed=0, parts=[])

    @property
    def label(self) -> str:
        """Return a few words that tell this run from others of the same model."""
        if not self.task:
            return f"{self.asked.preset}, seed {self.asked.seed}"
        return Path(self.task.name).stem + (f", revision {self.model.revision[:7]}" if self.model.revision else "")

    @property
    def sizes(self) -> Mapping[str, Any]:
        """Return the sizes of the experiments. Where several have one name, the first counts."""
        return ChainMap(*(entry.sizes for entry in self.experiments.values()))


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
# Before format 4, these sizes had other names.
_RENAMED_SIZES = {
    "depths": "groups",
    "behaviour": "problems",
    "fixed_width": "fixed_problems",
    "ablation": "ablated",
    "staircase": "staircase_sums",
    "states": "probed",
    "head_counts": "fitted_heads",
}
FITTED = ("guided", "blind")


def current(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored manifest as today's code writes it, but for its `format`."""
    if stored["format"] < 3:
        stored = _in_format_3(stored)
    if stored["format"] < 4:
        for entry in (entry for entry in stored.get("experiments", {}).values() if not entry.get("code")):
            entry["sizes"] = {_RENAMED_SIZES.get(name, name): size for name, size in entry["sizes"].items()}
        if task := stored.get("task"):
            task["preset"] = task["flags"].get("preset", "")
    return stored


def _in_format_3(stored: dict[str, Any]) -> dict[str, Any]:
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
    # No claim reads further samples now, and the carry's heads were patched together without random ones.
    outdated = unit_paths(folder, "further_*", "together", "varied_together")
    # A task's units were cut otherwise, and its answers were not judged whole.
    if folder.manifest.task:
        outdated = unit_paths(folder, "*")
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
