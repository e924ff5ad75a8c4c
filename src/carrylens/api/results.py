"""What the public calls return. No torch."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import vl_convert

from carrylens.errors import CarrylensError
from carrylens.methods.variables.subspace import Subspace
from carrylens.report.drawing import Figure
from carrylens.report.export import all_files, export
from carrylens.report.patches import conditions_figure
from carrylens.report.write_up import RunReport
from carrylens.storage import Destination, as_json, check_not_an_input
from carrylens.study.record import Record
from carrylens.study.variable_source import VariableSource
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.addition.arithmetic.problem import Problem


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A measurement, with its table and its chart.

    `frame` has a row for each problem, and `summary` the figures that `chart` draws, with their intervals.
    """

    frame: pd.DataFrame
    _draw: Callable[[], Figure]
    _inputs: tuple[Path, ...] = ()
    _first_pair: Mapping[str, Any] | None = None

    @cached_property
    def _figure(self) -> Figure:
        return self._draw()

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
        return self._figure.as_html()


def of_conditions(rows: pd.DataFrame, task: Task) -> Result:
    return Result(rows, partial(conditions_figure, rows.copy(), task.metric_name), task.read_from)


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
        found = self._said.summary.get("top_heads", {})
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
        return (
            {"model": self.manifest["model"], "report": str(self.report), "top_heads": {}} | self._said.summary | said
        )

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
    """A finished search for variables. `found` says whether each of them stood up to its controls."""

    @property
    def found(self) -> bool:
        return self._said.summary["found"]

    @property
    def parts(self) -> dict[str, list[Any]]:
        """Return, by variable, its heads or neurons, or its one subspace. Each list can be given to an `Edit`."""
        return {name: VariableSource.located(self._record, name) for name in VariableSource.names(self._record)}

    @property
    def subspace(self) -> Subspace:
        """Return the subspace of a run that searched for one."""
        (first, *_), *others = self.parts.values()
        if others or not isinstance(first, Subspace):
            raise CarrylensError("This run has heads, neurons or several variables. Take them from its `parts`.")
        return first


@dataclass(frozen=True, eq=False)
class Explanation:
    """One problem. `frame` has a row for each answer digit, and `first_wrong_digit` counts from 1.

    That digit `depends_on` these columns of x and of y, which `taken_from` puts in words.
    """

    problem: "Problem"
    output: str
    mistake: str | None
    first_wrong_digit: int | None
    heads: list[str]
    repair: str | None
    repaired: str | None
    frame: pd.DataFrame = field(repr=False)
    _figure: Figure | None = field(repr=False)
    _sum: Figure | None = field(default=None, repr=False)
    depends_on: Mapping[str, list[int]] = field(default_factory=dict)
    taken_from: str | None = None

    @property
    def cause(self) -> str | None:
        """Return the cause of the first wrong digit, which takes a `ladder` plan."""
        return next(filter(None, self.frame.get("cause", ())), None)

    @property
    def picture(self) -> Any:
        """Return the sum with each head's attention on its digits, as an Altair chart.

        None if its tokens are no columns.
        """
        return self._sum and self._sum.themed

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write that picture (.svg, .png, .pdf) or its table (.csv, .tex)."""
        if self._sum is None:
            raise CarrylensError(
                "This sum has no picture. That needs tokens that are its columns, as under --spelling spaced, and a "
                "head that moves the carry reliably, or one that --heads names."
            )
        export(self._sum, Path(path))

    @property
    def chart(self) -> Any:
        """Return the heads' attention, as an Altair chart. None if no reliable head was found."""
        return self._figure and self._figure.themed

    @property
    def sentences(self) -> list[str]:
        problem = self.problem
        lines = []
        if problem.kind != "none":
            gets = "gets" if problem.kind.startswith("CC") else "does not get"
            carry = "carry" if problem.op == "+" else "borrow"
            lines.append(
                f"{problem} is {problem.kind}: its first column {gets} a {carry}, decided in column "
                f"{int(problem.kind[2:]) + 1}."
            )
        wrote = f"The answer is {problem.answer}. The model wrote {self.output or 'no number'}"
        lines.append(wrote + (", which is right." if self.mistake is None else "."))
        if self.mistake is not None and self.output:
            lines.append(f"It first goes wrong at digit {self.first_wrong_digit}: {self.mistake}.")
        if self.taken_from is not None:
            places = [f"{side}'s column {', '.join(map(str, own))}" for side, own in self.depends_on.items()]
            detail = f": it goes when a digit changes in {' or in '.join(places)}" if places else ""
            lines.append(f"That digit depends on {self.taken_from}{detail}.")
        if self.cause:
            lines.append(f"Its cause, which is the least that mends it, is: {self.cause}.")
        if not self.heads:
            lines.append("No head was found that moves the carry reliably, so none is shown.")
        if self.repair is not None:
            judged = "right" if self.repaired == problem.answer else "wrong"
            lines.append(f"With the {self.repair} repair it wrote {self.repaired or 'no number'}, which is {judged}.")
        return lines

    def _repr_html_(self) -> str:
        picture = vl_convert.vegalite_to_svg(self._sum.spec) if self._sum else ""
        return f"<p>{escape(' '.join(self.sentences))}</p>{picture}{self.frame.to_html(index=False)}"
