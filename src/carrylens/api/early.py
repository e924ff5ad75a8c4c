"""What a study says while it runs: each finding once it is confirmed, and a page that marks what is still to come."""

import time
from dataclasses import replace
from itertools import accumulate

from carrylens.api.stored import PAGE, run_report
from carrylens.report.page import page_of
from carrylens.report.write_up import RunReport, WriteUp
from carrylens.study.agenda import Agenda
from carrylens.study.design import Design
from carrylens.study.record import Record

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
        self._told = end
        report = self._report(agenda, end)
        for sentence in report.findings:
            if sentence not in self._said:
                agenda.progress.say(f"Found: {sentence}")
        self._said.update(report.findings)
        if (started := time.monotonic()) < (self._next_page or 0):
            return
        page = agenda.folder.path / PAGE
        agenda.folder.write_files({PAGE: page_of([report])})
        if self._next_page is None:
            agenda.progress.say(f"{page} shows what is found so far, and grows as the study goes on.")
        self._next_page = time.monotonic() + _WORK_FOR_A_PAGE * (time.monotonic() - started)

    def _report(self, agenda: Agenda, end: int) -> RunReport:
        design = self._design
        owners = [design.owners[unit.name] for unit in design.units()]
        record = Record(agenda.folder.manifest, agenda.tables_before(end))
        begun = [replace(each, claims=()) for each in design.built_in if each.name in owners[:end]]
        write_ups = {each.name: WriteUp.of(each, record) for each in begun}
        to_come = [each.title for each in (*design.built_in, *design.own) if each.name in owners[end:]]
        return replace(run_report(record, write_ups), to_come=list(dict.fromkeys(to_come)))
