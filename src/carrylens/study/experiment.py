"""An experiment: the tables that it measures, and the findings, figures and claims that it makes of them. No torch.

Each of its functions names what it needs by its parameters: a size, a table, or one of these.

- `run` is the run's tables, `heads` what its search has found, and `lead` the leading reliable head.
- `study` is the source of its tasks, and `model` the model. Only a function that measures a table has those two.

What a unit waits for, and which sizes a folder is held to, follow from the same parameters. A function that needs
what the run does not have is passed over.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from inspect import Parameter, getdoc, signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from carrylens.errors import CarrylensError, NoEvidence
from carrylens.storage import check_name
from carrylens.study.claims import Claim
from carrylens.study.manifest import FORMAT
from carrylens.study.record import Record
from carrylens.study.source import Source
from carrylens.study.units import Unit, Work
from carrylens.user_code import names_in, needed_by

Function = TypeVar("Function", bound=Callable[..., Any])
Method = str | Callable[..., Any]
_EVIDENCE: dict[str, Callable[[Record], Any]] = {
    "run": lambda run: run,
    "heads": lambda run: run.heads,
    "lead": lambda run: run.heads.lead(),
}
PROVIDED = (*_EVIDENCE, "study", "model")
_IN_BRACES = re.compile(r"\{(\w+)}")
# Patching every head takes about so many times as long as screening them.
_EXACT_COST = 20


def _supplied(names: Iterable[str], run: Record, known: Mapping[str, Any]) -> dict[str, Any]:
    """Return what each name stands for, or raise `NoEvidence` at the first that the run lacks."""
    return {
        name: known[name] if name in known else _EVIDENCE[name](run) if name in _EVIDENCE else run.some(name)
        for name in names
    }


def _results(function: Callable[..., Any], run: Record) -> Iterable[Any]:
    """Call a function of a finished run with what it names, and pass on what it returns or yields."""
    sizes = run._manifest.sizes if run._manifest else {}
    return _each(function(**_supplied(needed_by(function), run, sizes)))


def _each(given: Any) -> Iterable[Any]:
    return given if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else filter(None, [given])


class _Bar(float):
    """A claim's bar, which its rule may write as `{bar:.0%}` or as `{bar:points}`."""

    def __format__(self, form: str) -> str:
        return f"{abs(self) * 100:g} points" if form == "points" else super().__format__(form)


@dataclass(frozen=True)
class Measurement:
    """A function that gives rows of a table, with the arguments of `Experiment.table`."""

    function: Callable[..., Any]
    table: str
    each: Callable[..., Iterable[tuple[Any, ...]]] | None
    key: str
    cost: float
    part: str
    method: Method

    def in_words(self, run: Record) -> str:
        """Return its sentence in a run's methods, which is empty if the run did not measure it."""
        sizes = {
            name: ", ".join(map(str, size)) if isinstance(size, list) else size
            for name, size in run.manifest.sizes.items()
        }
        with suppress(NoEvidence):
            run.some(self.table)
            if callable(self.method):
                return " ".join(_results(self.method, run))
            # A run of an earlier release may lack a size. Any other braces, such as LaTeX's, are the author's own.
            if run.manifest.format == FORMAT or set(_IN_BRACES.findall(self.method)) <= sizes.keys():
                return _IN_BRACES.sub(lambda found: str(sizes.get(found[1], found[0])), self.method)
        return ""

    def units(self, sizes: Mapping[str, Any], study: Source) -> Iterator[Unit]:
        """Yield a unit for each case, which reads the tables that the function's parameters name."""
        known = {**sizes, "study": study}
        cases = self.each(*map(known.get, needed_by(self.each))) if self.each else [(self.key.format(study=study),)]
        kind = study.kind
        for key, *case in cases:
            names = needed_by(self.function)[len(case) :]
            of_the_run = [name for name in names if name not in (*known, "model")]
            reads = {name for name in of_the_run if name not in _EVIDENCE}
            reads.update(kind.heads.tables if {"heads", "lead"} & {*names} else ())
            reads.update(study.written - {self.table} if "run" in names else ())
            tokens, longest = study.size_of(case)
            every_head = "method" in names and sizes["method"] == "exact"
            yield Unit(
                kind.table(self.table),
                partial(self._measure, case, names, known),
                key=str(key),
                reads=tuple(map(kind.table, reads)),
                cost=self.cost * tokens * (_EXACT_COST if every_head else 1),
                longest=longest,
                every_head=every_head,
            )

    def _measure(self, case: Sequence[Any], names: Sequence[str], known: Mapping[str, Any], work: Work) -> Any:
        at_work = {**known, "study": replace(known["study"], work=work), "model": work.model}
        return self.function(*case, **_supplied(names, work.record, at_work))


def _nothing(*_: object) -> dict[Any, Any]:
    return {}


@dataclass(eq=False)
class Experiment:
    """One question, from its samples to its verdicts.

    Declare its functions with the decorators below, or hand them over whole. Then `units(sizes, study)` lists the
    work, which may read the `tables` that it declares and those that it `needs`, and `figures`, `findings`, `summary`,
    `files` and the checks of its `claims` are each given the finished run.

    `sizes(study)` gives sizes of its own, by name. One that `needs_skill` runs only on a model that can do the task,
    unless the study is forced. One with `parts`, names and what they add, runs only if one of them is chosen. One that
    `is_core` is run again on differences, and under other seeds and prompts. In a tuning, it measures the model before
    and after, and with `every_checkpoint` also between. Its section is headed by its `question`, or else its `title`.
    """

    name: str
    title: str
    question: str = ""
    _: KW_ONLY
    tables: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    needs_skill: bool = False
    is_core: bool = False
    sizes: Callable[[Any], Mapping[str, Any]] = _nothing
    units: Callable[[Any, Any], Iterable[Unit]] = _nothing
    figures: Callable[[Record], Iterable[Any]] = _nothing
    findings: Callable[[Record], Iterable[Any]] = _nothing
    claims: Sequence[Claim] = ()
    parts: Mapping[str, str] = field(default_factory=dict)
    every_checkpoint: bool = False
    summary: Callable[[Record], Mapping[str, Any]] = _nothing
    files: Callable[[Record], Mapping[str, str | bytes]] = _nothing
    _measurements: list[Measurement] = field(default_factory=list, repr=False)
    # Each function of the finished run, after the name of the field that it adds to.
    _declared: list[tuple[str, Callable[..., Any]]] = field(default_factory=list, repr=False)
    _renames: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        check_name(self.name, "experiment")
        for name in ("sizes", "units", "figures", "findings"):
            if not callable(getattr(self, name)):
                raise CarrylensError(f"The {name} of the experiment {self.name} must be a function. See the manual.")

    def table(
        self,
        name: str = "",
        *,
        each: Callable[..., Iterable[tuple[Any, ...]]] | None = None,
        key: str = "all",
        cost: float = 1,
        part: str = "",
        method: Method = "",
    ) -> Callable[[Function], Function]:
        """Declare a function that returns rows of the table of that `name`, or else of its own name.

        It is one unit of work with that `key`, unless `each` yields cases: a key, and then the first arguments of one
        call. `cost` is about how many passes a call makes over its sample. It runs only in a study with its `part`.
        `method` is its sentence in the exported methods. That may name sizes in braces, or be a function like a
        finding's.
        """

        def declare(function: Function) -> Function:
            table = name or function.__name__
            self.tables = tuple(dict.fromkeys([*self.tables, table]))
            self._measurements.append(Measurement(function, table, each, key, cost, part, method))
            return function

        return declare

    def claim(
        self, name: str, statement: str, paper: str = "", figure: str = "", part: str = ""
    ) -> Callable[[Function], Function]:
        """Declare a function that returns or yields the checks of a `Claim`.

        Its bars are its parameters that have defaults. The first paragraph of its docstring is the claim's rule, in
        which `{bar:.0%}` or `{bar:points}` stands for the parameter `bar`.
        """

        def declare(function: Function) -> Function:
            parameters = signature(function).parameters.values()
            bars = {each.name: _Bar(each.default) for each in parameters if each.default is not Parameter.empty}
            rule = (getdoc(function) or "").partition("\n\n")[0].replace("\n", " ").format(**bars)
            self.claims = [*self.claims, Claim(name, statement, partial(_results, function), paper, figure, rule, part)]
            return self._declare("claims", function)

        return declare

    def finding(self, function: Function) -> Function:
        """Declare a function that returns or yields findings: each a `Finding`, or only a sentence."""
        return self._declare("findings", function)

    def figure(self, function: Function) -> Function:
        """Declare a function that returns or yields figures."""
        return self._declare("figures", function)

    def json(self, function: Function) -> Function:
        """Declare a function that returns a dictionary, which is added to the run's JSON."""
        return self._declare("summary", function)

    def file(self, function: Function) -> Function:
        """Declare a function that returns the contents of files for the run's folder, by name."""
        return self._declare("files", function)

    def renamed(self, names: Mapping[str, str]) -> Experiment:
        """Return the experiment with other names for itself, its claims and its figures."""
        claims = [
            replace(each, name=names.get(each.name, each.name), figure=names.get(each.figure, each.figure))
            for each in self.claims
        ]
        return replace(self, name=names.get(self.name, self.name), claims=claims, _renames=names)

    def sized(self, study: Source) -> dict[str, Any]:
        """Return the sizes that its measurements depend on. A folder keeps those that it began with."""
        named = [name for each in self._measurements for name in needed_by(each.each) + needed_by(each.function)]
        sizes = {name: study.sizes[name] for name in (*named, *study.ALWAYS) if name in study.sizes}
        begun = study.begun.get(self.name, {})
        own = self.sizes(study)
        return {name: begun.get(name, size) for name, size in ({**sizes, **own} if named else own).items()}

    def listed(self, sizes: Mapping[str, Any], study: Source) -> Iterator[Unit]:
        """Yield its units, each with all that it reads."""
        units = [
            unit for each in self._measurements if each.part in ("", *study.parts) for unit in each.units(sizes, study)
        ]
        for unit in _each(self.units(SimpleNamespace(**sizes), study)):
            if not isinstance(unit, Unit):
                raise CarrylensError(
                    f"The units of {self.name} must each be a carrylens.Unit. Yield Unit('table', function)."
                )
            is_declared = unit.reads is not None and (self.tables or self.needs)
            units.append(replace(unit, reads=(*self.needs, *(unit.reads or ()))) if is_declared else unit)
        for unit in units:
            if self.needs_skill:
                reads = unit.reads if unit.reads is None else (*unit.reads, study.kind.table("behaviour"))
                unit = replace(unit, reads=reads, only_if=unit.only_if if study.force else partial(_if_able, unit))
            yield replace(unit, label=unit.label or f"{self.title}: {unit.name}")

    def results(self, role: str, run: Record) -> list[Any]:
        """Return a run's `findings`, `figures`, `summary` or `files`, but for those of which it has no evidence."""
        found: list[Any] = []
        with suppress(NoEvidence):
            if not self.tables or any(len(run.rows(table)) for table in self.tables):
                found.extend(_each(getattr(self, role)(run)))
        for function in (function for own, function in self._declared if own == role):
            with suppress(NoEvidence):
                found.extend(_results(function, run))
        return found

    def is_among(self, parts: Iterable[str]) -> bool:
        """Say whether a study with these parts runs it."""
        return not self.parts or not self.parts.keys().isdisjoint(parts)

    def _declare(self, role: str, function: Function) -> Function:
        self._declared.append((role, function))
        return function


def _if_able(unit: Unit, run: Record) -> bool:
    return run.heads.is_able and unit.is_wanted(run)


ExperimentLike = Experiment | str | os.PathLike[str]
Experiments = ExperimentLike | Iterable[ExperimentLike]


def as_experiments(given: Experiments) -> list[Experiment]:
    found: list[Experiment] = []
    for each in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(each, Experiment | str | os.PathLike):
            raise CarrylensError(f"{each!r} is no experiment. Give a carrylens.Experiment, or a file that makes one.")
        found += [each] if isinstance(each, Experiment) else _in_file(Path(each))
    return found


def _in_file(path: Path) -> list[Experiment]:
    found = {id(value): value for value in names_in(path).values() if isinstance(value, Experiment)}
    if not found:
        raise CarrylensError(f"{path} makes no experiment. End it with EXPERIMENT = carrylens.Experiment(...).")
    return list(found.values())
