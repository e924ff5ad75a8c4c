"""The report: one HTML file that holds its own scripts and data, for one run or for several together.

It opens with an abstract, which is made from the findings that weigh most. Each section then shows one finding and its
chart, and folds the rest. A link leads only to a chart whose table holds the figure that it is about.
"""

import gzip
import json
import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from carrylens.report.drawing import Figure
from carrylens.report.export import as_csv, stacked
from carrylens.report.latex import PAPER
from carrylens.report.words import WORDS, Glossary
from carrylens.report.write_up import RunReport, WriteUp
from carrylens.study.claims import Finding, Judged, Verdict
from carrylens.study.intervals import Estimate

_RESULTS = 3


@dataclass(frozen=True, eq=False)
class Shown:
    """A figure on the page, with the `label` of its run if there are several."""

    figure: Figure
    anchor: str
    model: str = ""
    label: str = ""


@dataclass(frozen=True, eq=False)
class Said:
    """A finding on the page, with the anchor of its `section`, and the `chart` that shows it, if any does."""

    finding: Finding
    section: str
    chart: Shown | None = None


@dataclass(frozen=True)
class Section:
    """What a few experiments on one question say and draw. The first of each is open, and the rest are folded."""

    anchor: str
    heading: WriteUp
    said: list[Said]
    figures: list[Shown]


class RunOnThePage:
    """One run's findings and figures, and the links between them. With a `label`, it is one run of several."""

    def __init__(self, run: RunReport, label: str = "", suffix: str = "") -> None:
        self.run = run
        self.label = label
        self.suffix = suffix
        self.shown = {
            each.name: Shown(each, f"figure-{each.name}{suffix}", run.model_name, label) for each in run.figures
        }
        self.said = {
            name: [
                Said(each, f"section-{names[0]}", self._chart_of(each, name)) for each in run.write_ups[name].findings
            ]
            for names in run.sections
            for name in names
        }
        every = [each for own in self.said.values() for each in own]
        weighty = sorted((each for each in every if each.finding.weight), key=lambda each: -each.finding.weight)
        self.answer = next((each for each in every if each.finding.sentence == run.answer), None)
        self.results = [each for each in weighty if each is not self.answer][:_RESULTS]
        doubts = (each for each in every if each.finding.doubt and each not in self.results)
        self.doubt = max(doubts, key=lambda each: each.finding.doubt, default=Said(Finding(run.kind.doubt), "run"))
        self.opening = [self.shown[name] for name in run.kind.opening if name in self.shown][:2]

    def sections(self) -> Iterator[Section]:
        """Yield the sections. Each leads with a finding and a chart that the abstract has not shown, if it has any."""
        in_the_abstract = [self.answer, *self.results, self.doubt]
        for names in self.run.sections:
            said = [each for name in names for each in self.said[name]]
            said.sort(key=lambda each: (each.chart in (None, *self.opening), each in in_the_abstract))
            figures = [self.shown[figure.name] for name in names for figure in self.run.write_ups[name].figures]
            figures = [each for each in figures if each not in self.opening]
            figures.sort(key=lambda each: not said or each is not said[0].chart)
            if said or figures:
                yield Section(f"section-{names[0]}", self.run.write_ups[names[0]], said, figures)

    def chart_of(self, verdict: Verdict) -> Shown | None:
        """Return a chart that holds the figure of a claim's first check."""
        experiment = next(name for name, each in self.run.write_ups.items() if verdict in each.verdicts)
        return self._holding(verdict.checks[0], verdict.figure, experiment) if verdict.checks else None

    def _chart_of(self, finding: Finding, experiment: str) -> Shown | None:
        if finding.estimate is None:
            return self.shown.get(finding.figure)
        return self._holding(finding.estimate, finding.figure, experiment)

    def _holding(self, estimate: Estimate | Judged, named: str, experiment: str) -> Shown | None:
        names = [named, *(figure.name for figure in self.run.write_ups[experiment].figures)]
        charts = (self.shown[name] for name in names if name in self.shown)
        return next((each for each in charts if each.figure.holds(estimate.value, estimate.low, estimate.high)), None)


def page_of(runs: Sequence[RunReport], joint: Sequence[Figure] = ()) -> str:
    """Return the page. `joint` are charts that several runs share, beside which each run's own are folded away."""
    names = labels(runs)
    if len(runs) == 1:
        pages = [RunOnThePage(runs[0])]
    else:
        pages = [RunOnThePage(run, names[at], f"-{at + 1}") for at, run in enumerate(runs)]
    environment = Environment(
        loader=PackageLoader("carrylens.report", "assets"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"unbroken": _unbroken, "as_csv": as_csv, "layouts": _layouts, "on_a_line": _on_a_line}
    environment.filters |= {"packed": _packed, "as_class": lambda words: re.sub(r"\W+", "-", words)}
    environment.filters |= {"new_words": Glossary(WORDS | dict(runs[0].kind.words)).first_used_in}
    return environment.get_template("page.html").render(
        pages=pages,
        labels=names,
        sections=list(pages[0].sections()) if len(runs) == 1 else [],
        joint=[Shown(figure, f"figure-{figure.name}") for figure in joint],
        claims=_by_claim(pages),
        paper=PAPER,
        vega=_vega(),
    )


@cache
def _vega() -> str:
    return vl_convert.javascript_bundle().replace("</script", r"<\/script")  # type: ignore[call-arg]


def labels(runs: Sequence[RunReport]) -> list[str]:
    """Name each run by its model, and then by as many of its facts as it takes to tell the runs apart."""
    names = [run.model_name for run in runs]
    for facts in zip(*(run.facts for run in runs), strict=True):
        longer = [f"{name}, {fact}" for name, fact in zip(names, facts, strict=True)]
        if len(set(longer)) > len(set(names)):
            names = longer
    return names


def _by_claim(pages: Sequence[RunOnThePage]) -> list[list[tuple[RunOnThePage, Verdict]]]:
    """Return each claim's verdict in each run that has it."""
    claims: dict[str, list[tuple[RunOnThePage, Verdict]]] = {}
    for page in pages:
        for verdict in page.run.verdicts:
            claims.setdefault(verdict.name, []).append((page, verdict))
    return list(claims.values())


def _layouts(figure: Figure) -> dict[str, Any]:
    """Return the chart for a wide place and for a narrow one, and the data that they share."""
    wide = {key: part for key, part in figure.spec.items() if key != "datasets"}
    return {"wide": wide, "narrow": stacked(wide), "datasets": figure.spec.get("datasets", {})}


def _packed(data: Any) -> str:
    """Return data as compressed JSON, in letters that can end no tag."""
    return b64encode(gzip.compress(json.dumps(data, sort_keys=True).encode(), 6, mtime=0)).decode()


def _on_a_line(check: Judged) -> dict[str, float]:
    """Return where a check's value and its interval's ends lie, in percent of a line whose middle is its bar.

    The side that the claim needs is the right one, so that all checks read alike.
    """
    marks = {name: mark for name in ("value", "low", "high") if (mark := getattr(check, name)) is not None}
    reach = max(abs(mark - check.bar) for mark in (0, *marks.values())) or 1
    step = (44 if check.above else -44) / reach
    places = {name: round(50 + step * (mark - check.bar), 1) for name, mark in marks.items()}
    return {"low": 0, "high": 100, "value": 50} | places


def _unbroken(sentence: str) -> str:
    """Keep line breaks out of intervals and sample sizes."""
    return re.sub(r"\[[^]]*]|N = ", lambda found: found[0].replace(" ", "\N{NO-BREAK SPACE}"), sentence)
