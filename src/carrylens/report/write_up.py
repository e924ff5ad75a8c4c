"""What one experiment says of a run. It is stored as data, so that a folder opens without the experiment's code."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from altair.utils.schemapi import debug_mode

from carrylens.errors import CarrylensError
from carrylens.report.drawing import Figure
from carrylens.storage import read_versioned, validated, write_atomically
from carrylens.study.claims import Claim
from carrylens.study.experiment import Experiment
from carrylens.study.manifest import FORMAT, Manifest
from carrylens.study.record import Record
from carrylens.study.verdicts import OUTCOMES, Verdict, verdict

_KIND = "carrylens write-up"


@dataclass(frozen=True)
class WriteUp:
    """Figures are slow to make, so they are drawn only when they are first wanted."""

    title: str
    findings: list[str]
    verdicts: list[Verdict]
    summary: dict[str, Any]
    draw: Callable[[], list[Figure]]
    question: str = ""

    @cached_property
    def figures(self) -> list[Figure]:
        # Altair would check every part of a chart against its schema, which takes most of a page's time.
        with debug_mode(False):
            return self.draw()

    @classmethod
    def of(cls, experiment: Experiment, record: Record) -> "WriteUp":
        def listed(found: list[Any], kind: type, what: str) -> list[Any]:
            if not all(isinstance(each, kind) for each in found):
                raise CarrylensError(
                    f"The {what} of {experiment.name} must each be a {kind.__name__}. Yield only those."
                )
            return found

        return cls(
            experiment.title,
            listed(experiment.said(record), str, "findings"),
            [verdict(claim, record, _missing_part(experiment, claim, record)) for claim in experiment.claims],
            dict(experiment.summary(record)),
            lambda: listed(experiment.drawn(record), Figure, "figures"),
            experiment.question,
        )

    def save(self, path: Path) -> None:
        figures = [
            {"name": figure.name, "title": figure.title, "caption": figure.caption}
            | {"table": json.loads(figure.table.to_json(orient="split", index=False, double_precision=15))}
            | {"chart": None if figure.chart is None else figure.spec}
            for figure in self.figures
        ]
        said = {"title": self.title, "question": self.question, "findings": self.findings, "summary": self.summary}
        verdicts = list(map(asdict, self.verdicts))
        write_atomically(
            path, json.dumps({"kind": _KIND, "format": FORMAT, **said, "verdicts": verdicts, "figures": figures})
        )

    @classmethod
    def load(cls, path: Path) -> "WriteUp":
        fix = "Run the study's command again, with that --experiment"
        stored = validated(read_versioned(path, _KIND, FORMAT), _StoredWriteUp, path, fix)
        figures = [Figure(**vars(each) | {"table": pd.DataFrame(**vars(each.table))}) for each in stored.figures]
        return cls(stored.title, stored.findings, stored.verdicts, stored.summary, lambda: figures, stored.question)


def _missing_part(experiment: Experiment, claim: Claim, record: Record) -> str:
    part = claim.part or next(iter(experiment.parts), "")
    asked = record.manifest.study or record.manifest.task
    return part if asked and part not in asked.parts else ""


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
    findings: list[str]
    summary: dict[str, Any]
    verdicts: list[Verdict]
    figures: list[_StoredFigure]
    question: str = ""


@dataclass(frozen=True)
class RunReport:
    """All that a page or an export shows of one run. `details` are the terms and texts that describe it.

    The page opens with the figures named in `opening`. `command` repeats the run, and `methods` describes it. The
    `subject` chooses the words that the page explains. An unfinished run has the titles of what is still `to_come`.
    """

    heading: str
    variant: str
    details: dict[str, str]
    manifest: Manifest
    write_ups: dict[str, WriteUp]
    opening: tuple[str, ...] = ()
    command: str = ""
    methods: str = ""
    subject: str = "sums"
    to_come: Sequence[str] = ()

    @property
    def id(self) -> str:
        """Return the run's id. It stays the same when the run goes on, or its folder is moved."""
        return self.manifest.id or f"{self.manifest.model} {self.variant}"

    @property
    def answer(self) -> str:
        answer = self.summary.get("answer") or next(iter(self.findings), "")
        return " ".join(filter(None, [answer, self.summary.get("proviso")]))

    @property
    def findings(self) -> list[str]:
        return [sentence for each in self.write_ups.values() for sentence in each.findings]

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
