"""What one experiment says of a run. It is stored as data, so that a folder opens without the experiment's code."""

import json
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from math import isfinite
from pathlib import Path
from typing import Any

import pandas as pd
from altair.utils.schemapi import debug_mode

from carrylens.errors import CarrylensError, NoEvidence, NotMeasured
from carrylens.report.drawing import Figure
from carrylens.storage import read_versioned, validated, write_atomically
from carrylens.study.claims import OUTCOMES, Claim, Finding, Verdict
from carrylens.study.experiment import Experiment
from carrylens.study.intervals import Estimate, methods_used
from carrylens.study.manifest import FORMAT, Manifest
from carrylens.study.record import Record, RunKind, kind_named

_KIND = "carrylens write-up"


@dataclass(frozen=True)
class WriteUp:
    """What one experiment says of a run. Figures are slow to make, so they are drawn when they are first wanted."""

    title: str
    findings: list[Finding]
    verdicts: list[Verdict]
    summary: dict[str, Any]
    draw: Callable[[], list[Figure]]
    question: str = ""
    methods: str = ""
    intervals: set[str] = field(default_factory=set)

    @cached_property
    def figures(self) -> list[Figure]:
        # Altair would check every part of a chart against its schema, which takes most of a page's time.
        with debug_mode(False), methods_used(self.intervals):
            return self.draw()

    @classmethod
    def of(cls, experiment: Experiment, run: Record) -> "WriteUp":
        """Write an experiment up. It has no findings on a model that it was only forced to measure."""
        names = experiment._renames
        is_built_in = any(each.name == experiment.name for each in run.kind.experiments)

        def reworded(text: str) -> str:
            return run.kind.reworded(run.manifest, text) if is_built_in else text

        def listed(role: str, kinds: Any, noun: str) -> list[Any]:
            found = experiment.results(role, run)
            if not all(isinstance(each, kinds) for each in found):
                raise CarrylensError(f"The {role} of {experiment.name} must each be a {noun}. Yield only those.")
            return found

        def figures() -> list[Figure]:
            return [
                replace(
                    each,
                    name=names.get(each.name, each.name),
                    title=reworded(each.title),
                    caption=reworded(each.caption),
                )
                for each in listed("figures", Figure, "Figure")
            ]

        is_due = run.heads.is_able if experiment.needs_skill else True
        with methods_used(intervals := set[str]()):
            findings = _as_findings(listed("findings", str | Finding, "str or a Finding") if is_due else [])
            verdicts = [verdict_on(experiment, claim, run) for claim in experiment.claims]
        methods = dict.fromkeys(each.in_words(run) for each in experiment._measurements)
        return cls(
            experiment.title,
            [
                replace(each, sentence=reworded(each.sentence), figure=names.get(each.figure, each.figure))
                for each in findings
            ],
            verdicts,
            dict(ChainMap(*reversed(experiment.results("summary", run)))),
            figures,
            reworded(experiment.question),
            reworded(" ".join(filter(None, methods))),
            intervals,
        )

    def save(self, path: Path) -> None:
        figures = [
            {"name": figure.name, "title": figure.title, "caption": figure.caption}
            | {"table": json.loads(figure.table.to_json(orient="split", index=False, double_precision=15))}
            | {"chart": None if figure.chart is None else figure.spec}
            for figure in self.figures
        ]
        said: dict[str, Any] = {
            "title": self.title,
            "question": self.question,
            "methods": self.methods,
            "summary": self.summary,
            "intervals": sorted(self.intervals),
        }
        said["findings"] = [asdict(replace(each, estimate=_storable(each.estimate))) for each in self.findings]
        verdicts = list(map(asdict, self.verdicts))
        write_atomically(
            path, json.dumps({"kind": _KIND, "format": FORMAT, **said, "verdicts": verdicts, "figures": figures})
        )

    @classmethod
    def load(cls, path: Path) -> "WriteUp":
        fix = "Run the study's command again, with that --experiment"
        stored = validated(read_versioned(path, _KIND, FORMAT), _StoredWriteUp, path, fix)
        figures = [Figure(**vars(each) | {"table": pd.DataFrame(**vars(each.table))}) for each in stored.figures]
        findings = _as_findings(stored.findings)
        about = stored.question, stored.methods, stored.intervals
        return cls(stored.title, findings, stored.verdicts, stored.summary, lambda: figures, *about)


def _storable(estimate: Estimate | None) -> Estimate | None:
    """JSON has no place for the endless interval of a single value."""
    if estimate is None or not all(map(isfinite, estimate)):
        return None
    return Estimate(float(estimate.value), float(estimate.low), float(estimate.high), int(estimate.n))


def _as_findings(given: Sequence[str | Finding]) -> list[Finding]:
    return [Finding(each) if isinstance(each, str) else each for each in given]


def verdict_on(experiment: Experiment, claim: Claim, run: Record) -> Verdict:
    """Judge a claim, unless the run lacks its part, or its model the skill that it needs."""
    part = claim.part or next(iter(experiment.parts), "")
    if part and part not in run.manifest.asked.parts and not run.manifest.training:
        return claim.unjudged(NotMeasured(f"This run left it out. To measure it, give --add {part}."))
    try:
        if experiment.needs_skill:
            run.heads.require_able()
    except NoEvidence as reason:
        return claim.unjudged(reason)
    return claim.verdict(run)


@dataclass
class _StoredTable:
    columns: list[Any]
    data: list[list[Any]]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.data):
            raise ValueError("a row does not fit its table's columns")


@dataclass
class _StoredFigure:
    name: str
    title: str
    caption: str
    table: _StoredTable
    chart: dict[str, Any] | None


@dataclass
class _StoredWriteUp:
    title: str
    findings: list[str | Finding]
    summary: dict[str, Any]
    verdicts: list[Verdict]
    figures: list[_StoredFigure]
    methods: str = ""
    question: str = ""
    intervals: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class RunReport:
    """All that a page or an export shows of one run. An unfinished run has the titles of what is still `to_come`."""

    manifest: Manifest
    write_ups: dict[str, WriteUp]
    to_come: Sequence[str] = ()
    folder: Path = Path()

    @property
    def kind(self) -> RunKind:
        return kind_named(self.manifest.kind)

    @property
    def heading(self) -> str:
        return self.kind.heading.format(model=self.manifest.model.name, task=self.manifest.asked.name or "this task")

    @property
    def model_name(self) -> str:
        return Path(self.manifest.model.name).name

    @property
    def setting(self) -> str:
        """Say what was studied, for the top of the page."""
        model = self.manifest.model
        prompt = self.manifest.example_prompt
        asked = f", and is given sums such as “{prompt[-80:]}”" if prompt else ""
        return f"The model has {model.layers} layers of {model.heads} attention heads{asked}."

    @property
    def facts(self) -> list[str]:
        """Return what could tell this run from another of its model, with the most telling first."""
        manifest = self.manifest
        asked = manifest.asked
        return [
            *((self.variant,) if manifest.training else (asked.name, f"{asked.preset} preset", f"seed {asked.seed}")),
            f"revision {(manifest.model.revision or 'unknown')[:8]}",
            manifest.model.dtype,
            f"“{manifest.example_prompt[-40:]}”",
            f"in {self.folder.name}",
            f"of {self.folder.parent.name}",
        ]

    @property
    def sections(self) -> list[list[str]]:
        """Return the names of the write-ups, by section. One of a user's own experiments has a section to itself."""
        sections = [[each.name for each in own if each.name in self.write_ups] for own in self.kind.sections]
        listed = {name for own in sections for name in own}
        sections += [[name] for name in self.write_ups if name not in listed]
        with_content = {name for name, each in self.write_ups.items() if each.findings or each.figures}
        return list(filter(None, ([name for name in own if name in with_content] for own in sections)))

    @property
    def variant(self) -> str:
        return self.kind.label(self.manifest)

    @property
    def commands(self) -> Sequence[str]:
        return self.manifest.commands

    @property
    def id(self) -> str:
        """Return the run's id. It stays the same when the run goes on, or its folder is moved."""
        return self.manifest.id or f"{self.manifest.model} {self.variant}"

    @property
    def details(self) -> dict[str, str]:
        """Return the terms and texts that say how the run was made."""
        manifest = self.manifest
        asked = manifest.asked
        seconds = Counter[str]()
        for unit, own in manifest.unit_seconds.items():
            seconds.update({unit.partition("/")[0]: own})
        parts = {part: what for each in self.kind.experiments for part, what in each.parts.items()}
        left = "; ".join(f"{what} ({part})" for part, what in parts.items() if part not in asked.parts)
        settings = f"{asked.preset} preset, seed {asked.seed}; " if asked.preset else ""
        details = {
            "Studied": asked.name,
            "The sets": " ".join(asked.make_up),
            **self.kind.details(manifest),
            "Work": f"{settings}{manifest.seconds / 60:.1f} minutes",
            "Left out": left and f"{left}. The same command with --add NAME adds one to this run.",
            "Seconds, by table": ", ".join(f"{table} {own:.1f}" for table, own in seconds.most_common()),
        }
        if manifest.format < FORMAT:
            details["Stored"] = "An earlier release measured this run. Its claims are judged here by today's rules."
        return {term: text for term, text in details.items() if text}

    @property
    def methods(self) -> str:
        """Return a paragraph for a paper, with a sentence for each thing that the run measured."""
        manifest = self.manifest
        model = manifest.model
        revision = f", revision {model.revision[:12]}" if model.revision else ""
        spelling = f", with numbers {manifest.spelling.rule}" if manifest.spelling else ""
        # Drawing the figures makes intervals too.
        _ = self.figures
        intervals = ", ".join(sorted(set().union(*(each.intervals for each in self.write_ups.values()))))
        sentences = [
            f"The model was {model.name}{revision}, with {model.layers} layers of {model.heads} heads, in "
            f"{model.dtype}.",
            manifest.example_prompt and f"A prompt was “{manifest.example_prompt}”{spelling}.",
            manifest.asked.name and f"We studied {manifest.asked.name}.",
            *(sentence for sentence in manifest.asked.make_up if sentence.startswith("The sets")),
            self.kind.details(manifest).get("Training"),
            *(each.methods for each in self.write_ups.values()),
            intervals and f"Intervals are 95%, and are not corrected across figures: {intervals}.",
            None if manifest.training else f"The seed was {manifest.asked.seed}.",
        ]
        return " ".join(filter(None, sentences))

    @property
    def answer(self) -> str:
        """Return the finding that matters most, or the first of several."""
        found = [finding for each in self.write_ups.values() for finding in each.findings]
        return self.summary.get("answer") or max(found, key=lambda each: each.weight, default=Finding("")).sentence

    @property
    def findings(self) -> list[str]:
        return [finding.sentence for each in self.write_ups.values() for finding in each.findings]

    @property
    def verdicts(self) -> list[Verdict]:
        return [found for each in self.write_ups.values() for found in each.verdicts]

    @property
    def tally(self) -> dict[str, int]:
        """Return how many of the claims that the run measured have each verdict."""
        counts = Counter(each.verdict for each in self.verdicts)
        return {outcome: counts[outcome] for outcome in OUTCOMES if counts[outcome]}

    @property
    def summary(self) -> dict[str, Any]:
        return {key: value for each in self.write_ups.values() for key, value in each.summary.items()}

    @property
    def figures(self) -> list[Figure]:
        found = [figure for each in self.write_ups.values() for figure in each.figures]
        names = ["verdicts", *(figure.name for figure in found)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise CarrylensError(f"Two figures are called {twice[0]}. Rename yours; the finished work is kept.")
        return found
