"""What the manifest of a run folder must hold. No torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from carrylens.arithmetic.prompting import Prompting
from carrylens.evidence.record import RULES
from carrylens.identity import Identity
from carrylens.storage import check_name, read_versioned, validated

FORMAT = 2
STUDY, TUNING = "carrylens run", "carrylens tuning"
MANIFEST = "manifest.json"


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_versioned(folder / MANIFEST, STUDY, FORMAT, TUNING)
    shape = _OfStudy if manifest["kind"] == STUDY else _OfTuning
    validated(manifest, shape, folder / MANIFEST, "Put back a good copy of it, or choose another --out")
    return manifest


@dataclass
class _Model:
    name: str
    revision: str | None
    fingerprint: str
    dtype: str
    device: str
    layers: int
    heads: int
    kv_heads: int


@dataclass
class _Spelling:
    rule: str
    tokens: list[str]


@dataclass
class _Entry:
    """Of one experiment. Only a user's has a digest of its `code`."""

    sizes: dict[str, Any]
    tables: list[str]
    code: str = ""


@dataclass(kw_only=True)
class _OfAnyRun:
    model: _Model
    prompting: Prompting
    example_prompt: str
    versions: dict[str, str]
    seconds: float
    id: str = ""
    rules: int = 1
    identity: Identity | None = None
    spelling: _Spelling | None = None
    left_out: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    experiments: dict[str, _Entry] = field(default_factory=dict)
    resumed_with: list[dict[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 1 <= self.rules <= RULES:
            raise ValueError(f"it was judged by version {self.rules} of the rules, which needs a later carrylens")
        for table in (*self.tables, *(table for entry in self.experiments.values() for table in entry.tables)):
            check_name(table, "table")


@dataclass
class _Asked:
    preset: str
    seed: int
    plans: dict[str, str]


@dataclass
class _Sizes:
    method: str
    parts: list[str]
    further_looks: int = 0


@dataclass(kw_only=True)
class _OfStudy(_OfAnyRun):
    study: _Asked
    sizes: _Sizes
    calibration: dict[str, Any]


@dataclass
class _Recipe:
    preset: str
    max_depth: int
    max_digits: int
    batch: int
    learning_rate: float
    optimizer: str
    bf16: bool
    seed: int


@dataclass(kw_only=True)
class _OfTuning(_OfAnyRun):
    training: _Recipe
    steps: int
    tokens: int
    analysis: dict[str, Any] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    keep_checkpoints: bool = False
