"""What a user asks of a study, and the source that draws its tasks. No torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, get_args

from pandas import DataFrame

from carrylens.batching import even_chunks
from carrylens.errors import CarrylensError, check_size
from carrylens.methods.circuits.settings import CircuitSearch
from carrylens.methods.editing.edits import Edit, Names, as_components
from carrylens.methods.opening import Opening
from carrylens.methods.patching.pairs import Method, Patching
from carrylens.progress import Advance
from carrylens.sites import Component, Head, other_heads
from carrylens.storage import as_json
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import CIRCUIT, TASK, Request, request_key
from carrylens.study.record import RunKind, kind_named
from carrylens.study.units import Work
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.methods.model import Model


Preset = Literal["quick", "standard", "paper"]

Part = Literal[
    "algorithm", "wrong-digits", "circuit", "copying", "sites", "last-token", "states", "probes", "repairs",
    "chains", "fits", "controls", "head-counts", "subtraction", "confounds", "robustness",
]  # fmt: skip

PRESETS: tuple[Preset, ...] = get_args(Preset)

PARTS: tuple[Part, ...] = get_args(Part)

Size = TypeVar("Size")


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Changes to a preset.

    Parameters
    ----------
    depths
        The depths to score, trace and ablate, from 1 to 15. Depth 1 is always among them, and some claims need a 4.
    pairs
        Pairs for finding heads at each depth; as many fresh ones confirm them.
    problems
        CC problems, and as many OC problems, at each depth.
    lengths
        The numbers of digits at which whole answers are scored.
    sums
        Sums of each length.
    method
        screen patches the leading heads of a gradient estimate; exact patches every head.
    strength
        The weight that re-weighting adds (the paper's lambda).
    renormalise
        Make a row of attention sum to 1 again after ablation or re-weighting. The paper does not.
    add
        Parts to run that the preset leaves out.
    skip
        Parts of the preset to leave out.
    force
        Go on even if the model cannot add.
    seed
        Seeds every sample.
    """

    depths: tuple[int, ...] | None = None
    pairs: int | None = None
    problems: int | None = None
    lengths: tuple[int, ...] | None = None
    sums: int | None = None
    method: Method | None = None
    strength: float = 0.6
    renormalise: bool = False
    add: tuple[Part, ...] = ()
    skip: tuple[Part, ...] = ()
    force: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("pairs", "problems", "sums"):
            check_size(name, getattr(self, name), least=2)
        if unknown := {*self.add, *self.skip} - set(PARTS):
            raise CarrylensError(f"There is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
        if self.method not in (None, *get_args(Method)):
            raise CarrylensError(f"Unknown method {self.method!r}. Choose screen or exact.")


def check_preset(preset: str) -> None:
    if preset not in PRESETS:
        raise CarrylensError(f"Unknown preset {preset!r}. Choose one of {', '.join(PRESETS)}.")


# For each size: the flag that sets it, and what it is in the quick, the standard and the paper's preset.
Presets = Mapping[str, tuple[str, Any, Any, Any]]
_USUAL_TOKENS = 16
_USUAL_PAIRS = 100


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """The settings of a run, and the source of its tasks. It is the `study` that an experiment's functions are given.

    Its `sizes` come from its class's table of presets, from the `scope`, and from those that a command has `fixed`. A
    folder that goes on has `begun` with its own. `about` describes its pairs for the manifest. A column of a sum has
    `group` digits. `search` has the settings of a search for a circuit, and `edits` hold in all its passes. While a
    unit is at `work`, it draws and patches for that unit's model.
    """

    PRESETS: ClassVar[Presets] = {}
    # The sizes that every measurement depends on.
    ALWAYS: ClassVar[tuple[str, ...]] = ()
    # The key of a unit of the search for heads, and how many pairs one of an exact search has.
    SEARCH_KEY: ClassVar[str] = "head-{direction}-{number}"
    PAIRS_IN_A_UNIT: ClassVar[int] = 100_000

    kind_name: str
    preset: str = "quick"
    scope: Scope = field(default_factory=Scope)
    parts: tuple[str, ...] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    begun: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    about: Mapping[str, Any] = field(default_factory=dict)
    group: int = 1
    has_dictionary: bool = False
    search: CircuitSearch = field(default_factory=CircuitSearch)
    edits: Sequence[Edit] = ()
    written: frozenset[str] = frozenset()
    work: Work | None = None

    @abstractmethod
    def draw(self, split: str, count: int, groups: Sequence[Any] = ()) -> Task:
        """Return about `count` pairs of the set `find` or `test`, from these `groups` or else from the usual ones."""

    @abstractmethod
    def opened(self, opening: Opening, quiet: bool) -> tuple[Self, Opening]:
        """Return the source as this model's tokenizer sees it, and the opening for it, before any weights load."""

    @property
    def kind(self) -> RunKind:
        return kind_named(self.kind_name)

    @property
    def seed(self) -> int:
        return self.scope.seed

    @property
    def force(self) -> bool:
        return self.scope.force

    @property
    def model(self) -> Model:
        return self._work.model

    @property
    def advance(self) -> Advance:
        return self._work.advance

    @property
    def memo(self) -> dict[Any, Any]:
        """Return a dictionary that lasts from one unit to the next, for what is slow to make."""
        return self._work.memo

    @cached_property
    def sizes(self) -> dict[str, Any]:
        chosen = {
            name: getattr(self.scope, flag, None) or self.by_preset(*usual)
            for name, (flag, *usual) in self.PRESETS.items()
        }
        return self._derived(chosen) | dict(self.fixed)

    def by_preset(self, quick: Size, standard: Size, paper: Size) -> Size:
        """Return the one of these that the preset names. A training's presets, but for the paper's, count as quick."""
        return {"standard": standard, "paper": paper}.get(self.preset, quick)

    def sample(self, work: Work, split: str, count: int) -> Task:
        """Do as `draw` does, for a unit that was listed by hand."""
        return replace(self, work=work).draw(split, count)

    def patch(self, task: Task, parts: Iterable[Names] = (), **how: Any) -> DataFrame:
        """Return a row for each pair and each of the `parts`, or else for each part of the site.

        A part is a name, or several that are patched together. `how` may give the `site`, its `layers`, the
        place `where`, the `direction`, `method` and `candidates`, or ask for each place in turn with `by_place`.
        """
        from carrylens.methods.tasks import patch_rows

        asked = Patching(groups=tuple(map(as_components, parts)), **how)
        return patch_rows(self.model, task, asked, self.advance).assign(direction=asked.direction)

    def profile(self, task: Task, parts: Sequence[str], at: Any = "last") -> DataFrame:
        """Return the rows of a `Profile` for each of these parts, on a task's sources."""
        from carrylens.methods.profiles import profile_rows

        return profile_rows(self.model, task, parts, at)

    def circuit(self, finding: Task, testing: Task, **changes: Any) -> DataFrame:
        """Find a circuit on some pairs and run it on others, with these changes to the `search`."""
        from carrylens.methods.tasks import circuit_rows
        from carrylens.study.checkpoints import Checkpoints

        # Only the command for one circuit takes long enough to keep its steps, and gives its whole graph.
        is_alone = self.kind_name == CIRCUIT
        steps = Checkpoints(self._work.scratch if is_alone else None, self.about.get("digest"))
        search = replace(self.search, **changes)
        return circuit_rows(self.model, finding, testing, search, self.edits, self.advance, steps.remember, is_alone)

    def ablate(self, task: Task, donors: Task, heads: Sequence[str]) -> DataFrame:
        """Return what is `left` of each pair's difference without these heads, and without random ones.

        They are zeroed, given their mean over the `donors`, and given one donor's activations.
        """
        from carrylens.methods.tasks import ablation_rows

        return ablation_rows(self.model, task, donors, heads, self.seed, self.advance)

    def in_units(self, key: str, items: Sequence[Any], most: int) -> Iterator[tuple[str, list[Any]]]:
        """Cut a sample into cases of at most so many items, each after its key, so that a stopped run loses little."""
        for number, chunk in enumerate(even_chunks(items, most)):
            yield f"{key}-{number}", chunk

    def others(self, parts: Sequence[str], spare: Sequence[str] = ()) -> list[list[str]]:
        """Return 20 random draws of as many other heads, or neurons, of the same layers. None has a `spare` one."""
        own, spared = ([Component.parse(name) for name in names] for names in (parts, spare))
        width = min((self.model.width(str(part)) for part in own), default=0)
        draws = other_heads([Head(*part[1:]) for part in own], width, self.seed, [Head(*part[1:]) for part in spared])
        return [[str(Component(own[0].site, *each)) for each in draw] for draw in draws]

    def size_of(self, case: Sequence[Any]) -> tuple[float, Any]:
        """Return about how many tokens a unit's sample has, and its longest problem if that is known."""
        sample = next((each for each in case if isinstance(each, list)), None)
        return _USUAL_TOKENS * (len(sample) if sample else self.sizes.get("pairs", _USUAL_PAIRS)), None

    def request(self) -> Request:
        """Return what a manifest says of these settings."""
        scope = as_json(self.scope)
        return Request(preset=self.preset, seed=self.seed, scope=scope, parts=list(self.parts), **self.about)

    def continuing(self, folder: RunFolder) -> Self:
        """Return the source with the parts that the folder has already. A folder of other pairs is refused."""
        if folder.is_new:
            return self
        stored = folder.manifest.asked
        asked = self.request()
        if stored.digest != asked.digest:
            raise CarrylensError(
                f"{folder.path} holds a run with other pairs, spans, groups, metric or search. Choose another --out."
            )
        # An earlier release split a task otherwise, which shows in the sizes of its sets.
        counts = {"counts": asked.counts} if self.kind_name == TASK else {}
        folder.require(**{request_key(self.kind_name): {"seed": asked.seed} | counts})
        # Presets change with releases, so a folder that is asked for in the same way keeps the sizes that it has.
        compared = asked.scope.keys() - {"add", "skip", "force"}
        is_same = stored.preset == asked.preset and all(stored.scope.get(key) == asked.scope[key] for key in compared)
        kept = self.PRESETS.keys() - self.fixed.keys() if is_same else ()
        begun = {
            name: {key: size for key, size in entry.sizes.items() if key in kept}
            for name, entry in folder.manifest.experiments.items()
            if not entry.code
        }
        return replace(self, parts=tuple(part for part in PARTS if part in (*self.parts, *stored.parts)), begun=begun)

    def _derived(self, sizes: dict[str, Any]) -> dict[str, Any]:
        """Return the sizes of the table of presets, with those that follow from them."""
        return sizes

    @property
    def _work(self) -> Work:
        if self.work is None:
            raise CarrylensError("Only a function that measures a table has a model. Draw and patch inside one.")
        return self.work
