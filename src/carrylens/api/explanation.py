"""What `explain` says of one sum. No torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
import vl_convert

from carrylens.addition.arithmetic.problem import Problem
from carrylens.errors import CarrylensError
from carrylens.report.drawing import Figure
from carrylens.report.export import export


@dataclass(frozen=True, eq=False)
class Explanation:
    """One problem. `frame` has a row for each answer digit, and `first_wrong_digit` counts from 1.

    That digit `depends_on` these columns of x and of y, which `taken_from` puts in words.
    """

    problem: Problem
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
        if not self.heads:
            lines.append("No head was found that moves the carry reliably, so none is shown.")
        if self.repair is not None:
            judged = "right" if self.repaired == problem.answer else "wrong"
            lines.append(f"With the {self.repair} repair it wrote {self.repaired or 'no number'}, which is {judged}.")
        return lines

    def _repr_html_(self) -> str:
        picture = vl_convert.vegalite_to_svg(self._sum.spec) if self._sum else ""
        return f"<p>{escape(' '.join(self.sentences))}</p>{picture}{self.frame.to_html(index=False)}"
