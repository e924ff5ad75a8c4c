"""What a run folder says of its run. No torch."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from carrylens.identity import Identity
from carrylens.prompting import Prompting
from carrylens.storage import check_name

FORMAT = 4
STUDY = "carrylens run"
TUNING = "carrylens tuning"
TASK = "carrylens task"
CIRCUIT = "carrylens circuit"
VARIABLE = "carrylens variable"
MANIFEST = "manifest.json"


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
class StudyRequest:
    """What a study was asked for, for a reader. Only the seed, and each experiment's own sizes, are ever compared."""

    preset: str
    seed: int
    scope: dict[str, Any]
    parts: list[str]
    plans: list[str]
    calibration: Any


@dataclass(frozen=True, kw_only=True)
class TaskRequest:
    """What a task's study, or a search, was asked for. `counts` are the sizes of its sets, and `make_up` says
    what they hold.
    """

    name: str
    digest: str
    seed: int
    counts: list[int]
    parts: list[str]
    flags: dict[str, Any]
    make_up: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Manifest(Provenance):
    """A study has `study` or `task`, and a tuning `training`. `tables` are listed once the run is finished.

    The settings of a training and of a calibration are checked where they are read. `format` is that of the folder on
    disk. A run that began in format 1 has no `id`.
    """

    kind: str
    format: int = FORMAT
    id: str = ""
    seconds: float
    unit_seconds: dict[str, float] = field(default_factory=dict)
    prompting: Prompting = field(default_factory=Prompting)
    task: TaskRequest | None = None
    study: StudyRequest | None = None
    training: Any = None
    growth: dict[str, int] | None = None
    steps: int = 0
    tokens: int = 0
    dtypes: dict[str, str] = field(default_factory=dict)
    keep_checkpoints: bool = False
    experiments: dict[str, Entry] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    resumed_with: list[dict[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not {STUDY: self.study, TUNING: self.training and self.steps}.get(self.kind, self.task):
            raise ValueError("it does not say what was asked for")
        for table in (*self.tables, *(table for entry in self.experiments.values() for table in entry.tables)):
            check_name(table, "table")

    @property
    def asked(self) -> StudyRequest:
        return cast(StudyRequest, self.study)

    @property
    def tasked(self) -> TaskRequest:
        return cast(TaskRequest, self.task)

    @property
    def sizes(self) -> Mapping[str, Any]:
        """Return the sizes of the built-in experiments. Where several have one name, the first counts."""
        return ChainMap(*(entry.sizes for entry in self.experiments.values() if not entry.code))
