"""The report: one HTML file that holds its own scripts and data, for one run or several side by side."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from carrylens.report.drawing import Figure
from carrylens.report.write_up import RunReport
from carrylens.storage import write_atomically

PAPER = "Is Transformer a Stochastic Parrot? A Case Study in Simple Arithmetic Task"


def write_page(runs: Sequence[RunReport], path: Path, joint: Figure | None = None) -> None:
    """`joint` is a chart that the runs share."""
    sections: list[tuple[str, list[list[Figure | None]]]] = [("Together", [[joint]])] if joint else []
    for name, title in {name: each.title for run in runs for name, each in run.write_ups.items()}.items():
        drawn = [run.write_ups[name].figures if name in run.write_ups else [] for run in runs]
        if rows := _side_by_side(drawn):
            sections.append((title, rows))
    environment = Environment(
        loader=PackageLoader("carrylens.report", "assets"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["unbroken"] = _unbroken
    page = environment.get_template("page.html").render(
        runs=runs,
        labels=labels(runs),
        claims=_side_by_side([run.verdicts for run in runs]),
        sections=sections,
        paper=PAPER,
        vega=vl_convert.javascript_bundle().replace("</script", r"<\/script"),  # type: ignore[call-arg]
    )
    write_atomically(path, page)


def labels(runs: Sequence[RunReport]) -> list[str]:
    """A short name for each run, numbered where two would be the same."""
    names = [f"{Path(run.manifest['model']['name']).name}, {run.variant}" for run in runs]
    return [f"{name} ({index})" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]


def _side_by_side(of_each_run: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """A row for each name among figures or verdicts, with None for a run that lacks it."""
    by_name = [{each.name: each for each in listed} for listed in of_each_run]
    names = dict.fromkeys(name for run in sorted(by_name, key=len, reverse=True) for name in run)
    return [[run.get(name) for run in by_name] for name in names]


def _unbroken(sentence: str) -> str:
    """No line break inside an interval or a sample size."""
    return re.sub(r"\[[^]]*]|N = ", lambda found: found[0].replace(" ", "\N{NO-BREAK SPACE}"), sentence)
