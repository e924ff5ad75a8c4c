"""The report: one HTML file that holds its own scripts and data, for one run or for several together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from carrylens.report.drawing import Figure
from carrylens.report.export import as_csv, stacked
from carrylens.report.latex import PAPER
from carrylens.report.write_up import RunReport
from carrylens.study.claims import Finding, Judged, Verdict


@dataclass(frozen=True)
class Shown:
    """A figure on the page, with the `label` of its run if there are several, and the `claims` that rest on it."""

    figure: Figure
    anchor: str
    label: str = ""
    claims: Sequence[Verdict] = ()
    model: str = ""


@dataclass(frozen=True)
class Section:
    """One experiment's part of a page.

    Its `main` figures are open, and the rest are `folded`.
    """

    name: str
    title: str
    question: str
    findings: list[Finding]
    verdicts: list[Verdict]
    main: list[Shown]
    folded: list[Shown]


def page_of(runs: Sequence[RunReport], joint: Sequence[Figure] = ()) -> str:
    """`joint` are charts that the runs share. With several runs, each one's own figures are folded away."""
    names = labels(runs)
    is_one = len(runs) == 1
    shown, links = zip(
        *(_shown(run, number, "" if is_one else names[number]) for number, run in enumerate(runs)), strict=True
    )
    opening = [shown[0].pop(name) for name in runs[0].kind.opening if name in shown[0]] if is_one else []
    titles = {name: each for run in runs for name, each in run.write_ups.items()}
    details = {
        name: own.pop(f"{name}-detail")
        for own in (shown if is_one else ())
        for name in list(own)
        if f"{name}-detail" in own
    }
    sections = []
    for name, first in titles.items():
        drawn = [
            [own[figure.name] for figure in run.write_ups[name].figures if figure.name in own]
            for run, own in zip(runs, shown, strict=True)
            if name in run.write_ups
        ]
        order = list(dict.fromkeys(each.figure.name for listed in drawn for each in listed))
        figures = sorted((each for listed in drawn for each in listed), key=lambda each: order.index(each.figure.name))
        main = [*figures[:1], *(details[each] for each in order[:1] if each in details)] if is_one else []
        said = (first.findings, first.verdicts) if is_one else ([], [])
        if figures or said[0]:
            sections.append(
                Section(
                    name, first.title, first.question or first.title, *said, main, figures[1:] if is_one else figures
                )
            )
    environment = Environment(
        loader=PackageLoader("carrylens.report", "assets"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "sort_keys": True}
    environment.filters |= {"unbroken": _unbroken, "as_csv": as_csv, "layouts": _layouts, "on_a_line": _on_a_line}
    environment.filters |= {"chart_among": _chart_among, "as_class": lambda words: re.sub(r"\W+", "-", words)}
    return environment.get_template("page.html").render(
        runs=runs,
        labels=names,
        opening=opening or [Shown(figure, f"figure-{figure.name}") for figure in joint],
        tally=runs[0].tally,
        claims=_by_claim([run.verdicts for run in runs]),
        links=links,
        sections=sections,
        paper=PAPER,
        vega=_vega(),
    )


@cache
def _vega() -> str:
    return vl_convert.javascript_bundle().replace("</script", r"<\/script")  # type: ignore[call-arg]


def labels(runs: Sequence[RunReport]) -> list[str]:
    """Return a short name for each run, numbered where two would be the same."""
    names = [f"{Path(run.manifest.model.name).name}, {run.variant}" for run in runs]
    return [f"{name} ({index})" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]


def _shown(run: RunReport, number: int, label: str) -> tuple[dict[str, Shown], dict[str, str]]:
    """Return a run's figures by name, and the anchor to which each of its claims and experiments leads."""
    suffix = f"-{number + 1}" if label else ""
    anchors = {figure.name: f"figure-{figure.name}{suffix}" for figure in run.figures}
    links = {f"to {name}": anchor for name, anchor in anchors.items()}
    claims = {name: list[Verdict]() for name in anchors}
    for name, write_up in run.write_ups.items():
        first = next((figure.name for figure in write_up.figures), "")
        for key, wanted in [(f"of {name}", first), *((each.name, each.figure) for each in write_up.verdicts)]:
            if (target := wanted if wanted in anchors else first) in anchors:
                links[key] = anchors[target]
                claims[target] += [each for each in write_up.verdicts if each.name == key]
    model = Path(run.manifest.model.name).name
    return {each.name: Shown(each, anchors[each.name], label, claims[each.name], model) for each in run.figures}, links


def _chart_among(finding: Finding, links: dict[str, str], experiment: str) -> str | None:
    return links.get(f"to {finding.figure}") or links.get(f"of {experiment}")


def _by_claim(of_each_run: Sequence[Sequence[Verdict]]) -> list[list[Verdict | None]]:
    by_name = [{each.name: each for each in listed} for listed in of_each_run]
    names = dict.fromkeys(name for run in sorted(by_name, key=len, reverse=True) for name in run)
    return [[run.get(name) for run in by_name] for name in names]


def _layouts(figure: Figure) -> dict[str, Any]:
    """Return the chart for a wide place and for a narrow one.

    They share their data, kept by column to halve its size.
    """
    wide = {key: part for key, part in figure.spec.items() if key != "datasets"}
    columns = {
        name: {key: [row.get(key) for row in rows] for key in set().union(*rows)}
        for name, rows in figure.spec.get("datasets", {}).items()
    }
    return {"wide": wide, "narrow": stacked(wide), "columns": columns}


def _on_a_line(check: Judged) -> dict[str, float]:
    """Return where the value, the interval's ends and the bar lie, in percent of a line that holds them all."""
    marks = {name: getattr(check, name) for name in ("value", "low", "high", "bar")}
    known = [0.0, *(mark for mark in marks.values() if mark is not None)]
    least = min(known)
    span = max(known) - min(known) or 1
    places = {name: round(8 + 84 * (mark - least) / span, 1) for name, mark in marks.items() if mark is not None}
    return {"low": 0, "high": 100, "value": places["bar"]} | places


def _unbroken(sentence: str) -> str:
    """Keep line breaks out of intervals and sample sizes."""
    return re.sub(r"\[[^]]*]|N = ", lambda found: found[0].replace(" ", "\N{NO-BREAK SPACE}"), sentence)
