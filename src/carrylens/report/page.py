"""The report: one HTML file that holds its own scripts and data, for one run or several side by side."""

import re
from collections.abc import Sequence
from pathlib import Path

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from carrylens.errors import CarrylensError
from carrylens.report.drawing import Figure
from carrylens.report.sections import figures
from carrylens.report.tuning_figures import together_figure
from carrylens.storage import write_atomically
from carrylens.study.findings import findings, left_out
from carrylens.study.folder import Record
from carrylens.study.verdicts import verdicts

PAPER = "Is Transformer a Stochastic Parrot? A Case Study in Simple Arithmetic Task"


def write_page(records: Sequence[Record], path: Path) -> None:
    if len({record.is_tuning for record in records}) > 1:
        raise CarrylensError(
            "A study and a tuning have no figures in common. To compare a tuned model with another, study each of them."
        )
    drawn = [figures(record) for record in records]
    sections: dict[str, list[list[Figure | None]]] = {}
    if overview := joint_figure(records):
        sections["Together"] = [[overview]]
    for title in drawn[0]:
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
        tuning=records[0].is_tuning,
        paper=PAPER,
        vega=vl_convert.javascript_bundle().replace("</script", r"<\/script"),  # type: ignore[call-arg]
    )
    write_atomically(path, page)


def joint_figure(records: Sequence[Record]) -> Figure | None:
    """The chart that several runs share, if they have one."""
    return together_figure(records, labels(records)) if records[0].is_tuning else None


def labels(records: Sequence[Record]) -> list[str]:
    """A short name for each run, numbered where two would be the same."""
    names = [f"{Path(record.manifest['model']['name']).name}, {_variant(record)}" for record in records]
    return [f"{name} ({index})" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]


def _variant(record: Record) -> str:
    if record.is_tuning:
        return "depth {max_depth}, seed {seed}".format(**record.manifest["training"])
    return record.manifest["study"]["preset"]


def _unbroken(sentence: str) -> str:
    """No line break inside an interval or a sample size."""
    return re.sub(r"\[[^]]*]|N = ", lambda found: found[0].replace(" ", "\N{NO-BREAK SPACE}"), sentence)
