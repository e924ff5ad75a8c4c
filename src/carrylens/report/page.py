"""The report: one HTML file that holds its own scripts and data, for one run or several side by side."""

import re
from collections.abc import Sequence
from pathlib import Path

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from carrylens.report.sections import SECTIONS, figures
from carrylens.storage import write_atomically
from carrylens.study.findings import findings, left_out
from carrylens.study.folder import Record
from carrylens.study.verdicts import verdicts

PAPER = "Is Transformer a Stochastic Parrot? A Case Study in Simple Arithmetic Task"


def write_page(records: Sequence[Record], path: Path) -> None:
    drawn = [figures(record) for record in records]
    sections = {}
    for title in SECTIONS:
        by_name = [{figure.name: figure for figure in run[title]} for run in drawn]
        names = dict.fromkeys(name for run in sorted(by_name, key=len, reverse=True) for name in run)
        if names:
            sections[title] = [[run.get(name) for run in by_name] for name in names]
    environment = Environment(
        loader=PackageLoader("carrylens.report", "assets"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["unbroken"] = _unbroken
    page = environment.get_template("page.html").render(
        runs=[
            {"label": label, "manifest": record.manifest, "findings": findings(record), "left_out": left_out(record)}
            for label, record in zip(labels(records), records, strict=True)
        ],
        claims=list(zip(*(verdicts(record) for record in records), strict=True)),
        sections=sections,
        paper=PAPER,
        vega=vl_convert.javascript_bundle().replace("</script", r"<\/script"),  # type: ignore[call-arg]
    )
    write_atomically(path, page)


def labels(records: Sequence[Record]) -> list[str]:
    """A short name for each run, numbered where two would be the same."""
    names = [f"{Path(r.manifest['model']['name']).name}, {r.manifest['study']['preset']}" for r in records]
    return [f"{name} ({index})" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]


def _unbroken(sentence: str) -> str:
    """No line break inside an interval or a sample size."""
    return re.sub(r"\[[^]]*]|N = ", lambda found: found[0].replace(" ", "\N{NO-BREAK SPACE}"), sentence)
