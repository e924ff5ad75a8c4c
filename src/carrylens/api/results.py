"""What the public calls return. No torch."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
import vl_convert

from carrylens.methods.variables.subspace import FILE, Subspace
from carrylens.outputs import Destination, check_not_an_input
from carrylens.report.drawing import Figure
from carrylens.report.export import all_files, export
from carrylens.report.patches import conditions_figure
from carrylens.report.write_up import RunReport
from carrylens.storage import as_json
from carrylens.study.record import Record
from carrylens.tasks.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A measurement, with its table and its chart.

    `frame` has a row for each problem, and `summary` the figures that `chart` draws, with their intervals.
    """

    frame: pd.DataFrame
    _figure: Figure
    _inputs: tuple[Path, ...] = ()
    _first_pair: Mapping[str, Any] | None = None

    @property
    def summary(self) -> pd.DataFrame:
        return self._figure.table

    @property
    def chart(self) -> Any:
        """Return the chart, which is Altair's."""
        return self._figure.themed

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the chart (.svg, .png, .pdf) or the summary (.csv, .tex)."""
        check_not_an_input(Path(path), self._inputs)
        export(self._figure, Path(path))

    def __repr__(self) -> str:
        return f"{self._figure.title}\n{self.summary}"

    def _repr_html_(self) -> str:
        picture = vl_convert.vegalite_to_svg(self._figure.spec)
        return f"<h4>{escape(self._figure.title)}</h4>{picture}<p>{escape(self._figure.caption)}</p>"


def of_conditions(rows: pd.DataFrame, task: Task) -> Result:
    return Result(rows, conditions_figure(rows, task.metric_name), task.read_from)


class Study:
    """A finished study, read from its folder."""

    def __init__(self, folder: Path, record: Record, report: Callable[[], RunReport]) -> None:
        self.folder = folder
        self._record = record
        self._write_up = report

    @cached_property
    def _said(self) -> RunReport:
        return self._write_up()

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def manifest(self) -> dict[str, Any]:
        return as_json(self._record.manifest)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return dict(self._record.tables)

    @property
    def answer(self) -> str:
        """Return one plain sentence on what the run found."""
        return self._said.answer

    @property
    def findings(self) -> list[str]:
        return self._said.findings

    @property
    def top_heads(self) -> dict[Any, list[str]]:
        """Return the heads that held up on fresh pairs: by depth, or for a task by group and for `all`."""
        found = self._said.summary["top_heads"]
        return dict(found) if self._record.manifest.task else {int(depth): heads for depth, heads in found.items()}

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        return pd.DataFrame(asdict(verdict) for verdict in self._said.verdicts)

    @cached_property
    def charts(self) -> dict[str, Any]:
        """Return the report's Altair charts, by name."""
        return {figure.name: figure.themed for figure in self._said.figures if figure.chart is not None}

    def export(self, folder: str | os.PathLike[str], *, column_width: float | None = None) -> None:
        """Write every chart as SVG, PNG and PDF, and every table as CSV and LaTeX."""
        Destination(Path(folder), self._said.id).write(all_files(self._said, column_width))

    def to_json(self) -> dict[str, Any]:
        said = {"answer": self.answer, "findings": self.findings, "verdicts": self.verdicts.to_dict("records")}
        if task := self._record.manifest.task:
            said["split"] = task.make_up
        return {"model": self.manifest["model"], "report": str(self.report)} | self._said.summary | said

    def __repr__(self) -> str:
        return "\n".join(self.findings)

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(sentence)}</li>" for sentence in self.findings)
        return f"<ul>{items}</ul>{self.verdicts[['claim', 'verdict']].to_html(index=False)}"


class Tuning(Study):
    """A finished tuning. Its folder is also the tuned model, which its heads are those of."""

    @property
    def target_heads(self) -> list[str]:
        return self._said.summary["target_heads"]

    @property
    def detection_heads(self) -> list[str]:
        return self._said.summary["detection_heads"]

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"folder": str(self.folder)}


class Variable(Study):
    """A finished search for a variable. `found` says whether its subspace stood up to the controls."""

    @property
    def found(self) -> bool:
        return self._said.summary["found"]

    @property
    def subspace(self) -> Subspace:
        return Subspace.load(self.folder / FILE)
