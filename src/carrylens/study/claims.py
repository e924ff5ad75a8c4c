"""What a run says: its findings, its claims, and the one rule by which a claim gets its verdict.

A check is supported if its whole interval is on the claim's side of its bar. It holds, but weaker, if the interval lies
between the bar and the least worthwhile effect. It is contradicted only if the interval rules out even that effect, so
a smaller sample can never be harsher on a true claim. A claim gets the worst of its checks' outcomes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import ceil, isfinite
from typing import Any, Literal, get_args

from carrylens.errors import DoesNotApply, NoEvidence, NotMeasured
from carrylens.study.intervals import Estimate

Outcome = Literal["supported", "holds, but weaker", "contradicted", "does not apply", "not enough data", "not measured"]
# Those that a tally counts.
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)[:-1]
_PRECEDENCE: tuple[Outcome, ...] = ("contradicted", "not enough data", "holds, but weaker", "supported")
_WITHOUT_CHECKS: dict[type, Outcome] = {DoesNotApply: "does not apply", NotMeasured: "not measured"}
_HOPELESS = 10


@dataclass(frozen=True)
class Finding:
    """One thing that a run found, as a `sentence` and as the `estimate` that it rests on.

    The page links it to a chart that holds its estimate: the `figure` of that name, or else one of its experiment's.
    The finding with the greatest `weight` is the run's answer, and the next three follow it in the abstract. So does
    the one with the greatest `doubt`, as a warning.
    """

    sentence: str
    estimate: Estimate | None = None
    figure: str = ""
    weight: int = 0
    doubt: int = 0


@dataclass(frozen=True)
class Check:
    """The claim needs `estimate` to lie above `bar`, or below it if not `above`.

    It is shown in percentage points, as a percentage if it `is_share`, or as it is if it has a `unit`. `no_effect` is
    the value that would show not even the claim's direction. By default that is 0 for a difference, while a share's
    bar is a plain threshold.
    """

    what: str
    estimate: Estimate
    bar: float
    above: bool = True
    is_share: bool = False
    unit: str | None = None
    no_effect: float | None = None

    @property
    def worthwhile(self) -> float:
        """Return the least effect that would still be worth reporting: a third of the way from no effect to the bar."""
        no_effect = self.no_effect
        if no_effect is None:
            asks_for_a_size = not self.is_share and (self.bar > 0) == self.above
            no_effect = 0 if asks_for_a_size else self.bar
        return no_effect + (self.bar - no_effect) / 3

    @property
    def outcome(self) -> Outcome:
        # With this sign, more is always better for the claim.
        sign = 1 if self.above else -1
        least, most = sorted([sign * self.estimate.low, sign * self.estimate.high])
        bar = sign * self.bar
        worthwhile = sign * self.worthwhile
        if least > bar:
            return "supported"
        if most < worthwhile:
            return "contradicted"
        return "holds, but weaker" if worthwhile < least and most < bar else "not enough data"


@dataclass(frozen=True)
class Judged:
    """One check's figures, and their `reading` in its own unit. An end of its interval is None if there is none."""

    value: float | None
    low: float | None
    high: float | None
    bar: float
    above: bool
    outcome: Outcome
    reading: str = ""


@dataclass(frozen=True)
class Verdict:
    """The outcome of one claim in one run.

    `evidence` has a sentence for each check, with its figure and its bar, or says why there are none.
    """

    name: str
    claim: str
    verdict: Outcome
    evidence: list[str]
    paper: str
    figure: str = ""
    checks: list[Judged] = field(default_factory=list)


@dataclass(frozen=True)
class Claim:
    """A statement, and the `checks` by which a run judges it.

    `paper` is what the claim's source reports, if anything. With no checks, there is not enough data.
    The page links it to the `figure` of that name if that shows its first check. The `rule` says in words what its
    checks ask. It is measured only in a run that has its `part`, which is by default its experiment's first.
    """

    name: str
    statement: str
    checks: Callable[[Any], Iterable[Check]]
    paper: str = ""
    figure: str = ""
    rule: str = ""
    part: str = ""

    def verdict(self, run: Any) -> Verdict:
        """Judge the claim on the tables of a run."""
        try:
            if not (checks := list(self.checks(run))):
                raise NoEvidence("This run has nothing that bears on it.")
        except NoEvidence as reason:
            return self.unjudged(reason)
        worst = min((check.outcome for check in checks), key=_PRECEDENCE.index)
        is_open = worst == "not enough data"
        sentences = [_sentence(check) + (_shortfall(check) if is_open else "") for check in checks]
        return Verdict(self.name, self.statement, worst, sentences, self.paper, self.figure, list(map(_judged, checks)))

    def unjudged(self, reason: NoEvidence) -> Verdict:
        """Return the verdict of a claim that has no checks, for this reason."""
        outcome = _WITHOUT_CHECKS.get(type(reason), "not enough data")
        return Verdict(self.name, self.statement, outcome, [str(reason)], self.paper, self.figure)


def _shortfall(check: Check) -> str:
    """Say how many more problems would decide an open check. An interval narrows with the square root of its sample."""
    value, low, high, n = check.estimate
    if check.outcome != "not enough data" or not isfinite(high - low):
        return ""
    crossed = [line for line in (check.bar, check.worthwhile) if low <= line <= high]
    if (value > check.bar) == check.above:
        crossed = [check.bar]
    narrowing = max((value - low if value > line else high - value) / (abs(value - line) or 1e-12) for line in crossed)
    if narrowing > _HOPELESS:
        return " The figure is so near a bar that a sample a hundred times as large would not decide it."
    more = max(1, ceil(n * (narrowing**2 - 1)))
    return f" If the figure stays where it is, about {float(f'{more:.2g}'):,.0f} more would decide it."


def _judged(check: Check) -> Judged:
    value, low, high = (float(each) if isfinite(each) else None for each in check.estimate[:3])
    return Judged(value, low, high, float(check.bar), check.above, check.outcome, _reading(check))


def _reading(check: Check) -> str:
    estimate = check.estimate
    if check.unit is not None:
        return f"{estimate.value:+.3g} {check.unit} [{estimate.low:+.3g}, {estimate.high:+.3g}]"
    if not check.is_share:
        return estimate.points()
    return f"{estimate.value:.0%}" if _is_exact(check) else estimate.percent()


def _is_exact(check: Check) -> bool:
    return check.is_share and check.estimate.n < 2 and check.estimate.low == check.estimate.high


def _sentence(check: Check) -> str:
    def written(bar: float) -> str:
        return f"{bar:.3g}" if check.unit is not None else f"{bar:.0%}" if check.is_share else f"{bar * 100:.3g}"

    size = "" if _is_exact(check) else f", N = {check.estimate.n}"
    side = "more" if check.above else "less"
    sentence = f"{check.what}: {_reading(check)}{size}; the claim needs {side} than {written(check.bar)}"
    if check.worthwhile == check.bar or check.outcome == "supported":
        return f"{sentence}."
    return f"{sentence}, and the least worthwhile effect is {written(check.worthwhile)}."
