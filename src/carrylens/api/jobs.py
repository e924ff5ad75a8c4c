"""One way to run every kind of study, into a folder or as a forecast, with its command and its early page."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from inspect import signature
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrylens.api.results import Study
from carrylens.api.stored import PAGE, finish
from carrylens.methods.opening import Opening
from carrylens.prompting import Prompting
from carrylens.report.page import page_of
from carrylens.report.write_up import RunReport, WriteUp
from carrylens.study.design import Design, joined
from carrylens.study.experiment import Experiment
from carrylens.study.folder import RunFolder, claim
from carrylens.study.manifest import request_key
from carrylens.study.record import Record
from carrylens.study.source import Source
from carrylens.study.units import Agenda

if TYPE_CHECKING:
    from carrylens.study.running import Forecast


# These say where and how fast the work is done, and not what it gives.
_NOT_RECORDED = ("model", "out", "quiet", "ray", "device", "memory", "dtype", "revision", "keep_checkpoints")
_ONLY_IN_PYTHON = ("tokenizer", "edits", "calibration")
_FLAGS = {"plans": "plan", "experiments": "experiment", "within": "in", "hypothesis": "hypothesis"}


@dataclass(frozen=True)
class Job:
    """A study that has passed all the checks which need neither its folder nor its model."""

    study: Source
    opening: Opening
    out: Path
    command: Callable[[str], str]
    own: Sequence[Experiment] = ()
    ray: str | None = None
    quiet: bool = False

    def run(self) -> Study:
        """Do the work that the folder lacks, and write its report."""
        with claim(self.out, self.study.kind_name) as folder:
            design, opening = self._prepared(folder)
            from carrylens.study.running import measure

            sections = {"kind": folder.kind, request_key(folder.kind): design.study.request()}
            settings = sections | {"prompting": opening.prompting or Prompting(), "command": self.command}
            tables = measure(design, settings, opening, folder, self.ray, self.quiet, EarlyPage(design))
            return finish(folder, self.own, tables, **sections)

    def forecast(self) -> Forecast:
        folder = RunFolder(self.out, self.study.kind_name)
        design, opening = replace(self, quiet=True)._prepared(folder)
        from carrylens.study.running import dry_run

        return dry_run(design, opening, folder)

    def _prepared(self, folder: RunFolder) -> tuple[Design, Opening]:
        """Refuse a folder whose results would be mixed, first without torch, and then with the tokenizer."""
        study = self.study.continuing(folder)
        joined(folder, Design(study, self.own).entries)
        study, opening = study.opened(self.opening, self.quiet)
        folder.require(prompting=opening.prompting)
        if not folder.is_new and folder.manifest.asked.metric_scores:
            folder.require(**{request_key(folder.kind): {"metric_scores": study.request().metric_scores}})
        return Design(replace(study, has_dictionary=bool(opening.found[0].dictionaries)), self.own), opening


def command_of(name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[[str], str]:
    """Return the command that repeats a call, for the name of its model. A file goes by its name alone."""
    defaults = {each.name: each.default for each in signature(function).parameters.values()}
    flags = list(_flags(arguments, defaults))
    in_python = [each for each in _ONLY_IN_PYTHON if arguments.get(each) not in (None, (), [])]
    note = f" # and in Python: {', '.join(in_python)}" if in_python else ""

    def command(model: str) -> str:
        return " ".join(filter(None, ["carrylens", name, model, "--out again", shlex.join(flags)])) + note

    return command


def _flags(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> Iterator[str]:
    for name in (name for name in defaults if name not in (*_NOT_RECORDED, *_ONLY_IN_PYTHON)):
        value = values[name]
        flag = _FLAGS.get(name, name).replace("_", "-")
        if value is None or (isinstance(value, str | int | float | tuple) and value == defaults[name]):
            continue
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif name in ("task", "pairs") and not isinstance(value, int):
            yield from (f"--{flag}", name_of(value))
        elif is_dataclass(value) and name not in (*_FLAGS, "dictionary"):
            yield from _flags(vars(value), {each.name: each.default for each in fields(value)})
        elif listed := [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value):
            yield from (f"--{flag}", *(_word(flag, each) for each in listed))


def _word(flag: str, value: object) -> str:
    if isinstance(value, os.PathLike) or (
        flag in ("plan", "experiment", "hypothesis", "metric", "text", "edges", "dictionary") and isinstance(value, str)
    ):
        return Path(value).name
    return str(value) if isinstance(value, str | int | float) else f"YOUR-{flag.upper()}"


def name_of(pairs: object) -> str:
    """Return the name of a file of pairs, or what stands for pairs that were given in Python."""
    return Path(pairs).name if isinstance(pairs, str | os.PathLike) else "YOUR-PAIRS.csv"


# The work between two pages takes at least so many times as long as a page does.
_WORK_FOR_A_PAGE = 30


class EarlyPage:
    """The page of a study that is still running.

    It shows only whole stages, since half of one could say that a head was not found before it was looked for. It has
    no verdicts, since each glance at a claim would be one more chance to decide it wrongly.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self._ends = list(accumulate(map(len, design.stages), initial=0))
        self._told = 0
        self._said: set[str] = set()
        self._next_page: float | None = None

    def __call__(self, agenda: Agenda) -> None:
        end = max(end for end in self._ends if end <= agenda.finished_up_to)
        # A folder that gains a part keeps its finished page until the new one is whole.
        if end == self._told or agenda.folder.manifest.tables:
            return
        for sentence in self._report(agenda, self._told, end).findings:
            if sentence not in self._said:
                agenda.progress.say(f"Found: {sentence}")
                self._said.add(sentence)
        self._told = end
        if (started := time.monotonic()) < (self._next_page or 0):
            return
        page = agenda.folder.path / PAGE
        agenda.folder.write_files({PAGE: page_of([self._report(agenda, 0, end)])})
        if self._next_page is None:
            agenda.progress.say(f"{page} shows what is found so far, and grows as the study goes on.")
        self._next_page = time.monotonic() + _WORK_FOR_A_PAGE * (time.monotonic() - started)

    def _report(self, agenda: Agenda, start: int, end: int) -> RunReport:
        """Return what is said by the experiments that have a unit from `start` up to `end`."""
        design = self._design
        owners = [design.owners[unit.name] for unit in design.units()]
        record = Record(agenda.folder.manifest, agenda.tables_before(end))
        begun = [
            replace(each, claims=())
            for each in design.experiments
            if each.name in owners[start:end] and each not in design.own
        ]
        write_ups = {each.name: WriteUp.of(each, record) for each in begun}
        to_come = [each.title for each in design.experiments if each.name in owners[end:]]
        return RunReport(record.manifest, write_ups, list(dict.fromkeys(to_come)))
