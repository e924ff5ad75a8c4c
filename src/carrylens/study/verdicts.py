"""One rule for every claim.

A check is supported if its whole interval is on the claim's side of its bar. It holds, but weaker, if the interval lies
between the bar and the least worthwhile effect. It is contradicted only if the interval rules out even that effect, so
a smaller sample can never be harsher on a true claim. A claim gets the worst of its checks' outcomes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, isfinite
from typing import Literal, get_args

from carrylens.study.claims import Check, Claim, DoesNotApply, NoEvidence, NotMeasured
from carrylens.study.record import Record

Outcome = Literal["supported", "holds, but weaker", "contradicted", "does not apply", "not enough data", "not measured"]
# Those that a tally counts.
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)[:-1]
_WITHOUT_CHECKS: dict[type, Outcome] = {DoesNotApply: "does not apply", NotMeasured: "not measured"}
_HOPELESS = 10


@dataclass(frozen=True)
class Judged:
    """One check's figures. An end of its interval is None if there is none."""

    value: float | None
    low: float | None
    high: float | None
    bar: float
    above: bool
    outcome: Outcome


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


def verdict(claim: Claim, record: Record, missing_part: str = "") -> Verdict:
    """Judge a claim, unless it rests on a `missing_part` of the run."""
    try:
        if missing_part:
            raise NotMeasured(f"This run left it out. To measure it, give --add {missing_part}.")
        if not (checks := list(claim.checks(record))):
            raise NoEvidence("This run has nothing that bears on it.")
    except NoEvidence as reason:
        outcome = _WITHOUT_CHECKS.get(type(reason), "not enough data")
        return Verdict(claim.name, claim.statement, outcome, [str(reason)], claim.paper, claim.figure)
    outcomes = {_outcome(check) for check in checks}
    worst = next(outcome for outcome in _PRECEDENCE if outcome in outcomes)
    sentences = list(map(_sentence, checks))
    judged = list(map(_judged, checks))
    if worst == "not enough data":
        sentences = [sentence + _shortfall(check) for sentence, check in zip(sentences, checks, strict=True)]
    return Verdict(claim.name, claim.statement, worst, sentences, claim.paper, claim.figure, judged)


def _shortfall(check: Check) -> str:
    """Say how many more problems would decide an open check. An interval narrows with the square root of its sample."""
    value, low, high, n = check.estimate
    if _outcome(check) != "not enough data" or not isfinite(high - low):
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
    return Judged(value, low, high, float(check.bar), check.above, _outcome(check))


_PRECEDENCE: tuple[Outcome, ...] = ("contradicted", "not enough data", "holds, but weaker", "supported")


def _outcome(check: Check) -> Outcome:
    # With this sign, more is always better for the claim.
    sign = 1 if check.above else -1
    least, most = sorted([sign * check.estimate.low, sign * check.estimate.high])
    bar = sign * check.bar
    worthwhile = sign * check.worthwhile
    if least > bar:
        return "supported"
    if most < worthwhile:
        return "contradicted"
    return "holds, but weaker" if worthwhile < least and most < bar else "not enough data"


def _sentence(check: Check) -> str:
    estimate = check.estimate
    size = f", N = {check.estimate.n}"
    bar: Callable[[float], str]
    if check.unit is not None:
        figure = f"{estimate.value:+.3g} {check.unit} [{estimate.low:+.3g}, {estimate.high:+.3g}]{size}"
        bar = "{:.3g}".format
    elif check.is_share:
        figure = (
            f"{estimate.value:.0%}" if estimate.n < 2 and estimate.low == estimate.high else estimate.percent() + size
        )
        bar = "{:.0%}".format
    else:
        figure = estimate.points() + size
        bar = _in_points
    sentence = f"{check.what}: {figure}; the claim needs {'more' if check.above else 'less'} than {bar(check.bar)}"
    if check.worthwhile == check.bar or _outcome(check) == "supported":
        return f"{sentence}."
    return f"{sentence}, and the least worthwhile effect is {bar(check.worthwhile)}."


def _in_points(share: float) -> str:
    return f"{share * 100:.3g}"
