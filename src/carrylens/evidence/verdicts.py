"""One rule for every claim.

A check holds if its whole interval is on the claim's side of its bar. If the whole interval is on the other side, it
fails, or is weaker if it is still clear of no effect. A claim gets the worst of its checks' outcomes.
"""

from dataclasses import dataclass, field
from math import ceil, inf, isfinite, sqrt
from typing import Literal, get_args

from carrylens.evidence.claims import Check, Claim, DoesNotApply, NoEvidence
from carrylens.evidence.record import Record

Outcome = Literal["supported", "holds, but weaker", "contradicted", "does not apply", "not enough data"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
_HOPELESS = 10
# The share of its interval's reach that a figure drifts away from the bar about once in five times.
_DRIFT = 1 / 3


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
    """`evidence` has a sentence for each check, with its figure and its bar, or says why there are none."""

    name: str
    claim: str
    verdict: Outcome
    evidence: list[str]
    paper: str
    figure: str = ""
    checks: list[Judged] = field(default_factory=list)


def verdict(claim: Claim, record: Record, before: float = inf) -> Verdict:
    """On the run's rows, and on those that were drawn for this claim in its looks `before` this one."""
    record = record.for_claim(claim.name, before) if claim.rests_on else record
    try:
        if not (checks := list(claim.checks(record))):
            raise NoEvidence("This run has nothing that bears on it.")
    except NoEvidence as reason:
        outcome: Outcome = "does not apply" if isinstance(reason, DoesNotApply) else "not enough data"
        return Verdict(claim.name, claim.statement, outcome, [str(reason)], claim.paper, claim.figure)
    outcomes = {_outcome(check) for check in checks}
    worst = next(outcome for outcome in _PRECEDENCE if outcome in outcomes)
    sentences = list(map(_sentence, checks))
    judged = list(map(_judged, checks))
    if worst == "not enough data":
        sentences = [sentence + _shortfall(check) for sentence, check in zip(sentences, checks, strict=True)]
    return Verdict(claim.name, claim.statement, worst, sentences, claim.paper, claim.figure, judged)


def is_open(claim: Claim, record: Record, before: int, share_drawn: float = 0) -> bool:
    """Whether the rest of its samples could decide it, once this share of them is drawn.

    None can where the run has nothing to check. To be supported it needs all of its checks, and to fail only one.
    """
    found = verdict(claim, record, before)
    checks = [check for check in found.checks if check.outcome == "not enough data"]
    if found.verdict != "not enough data" or not checks:
        return False
    within_reach = [check for check in checks if _may_be_decided(check, share_drawn)]
    return within_reach == checks or any(((check.value or 0) > check.bar) != check.above for check in within_reach)


def _may_be_decided(check: Judged, share_drawn: float) -> bool:
    """The interval narrows with the square root of its sample, and the figure may still drift."""
    if check.value is None or check.low is None or check.high is None:
        return True
    reach = check.value - check.low if check.value > check.bar else check.high - check.value
    return abs(check.value - check.bar) + _DRIFT * reach * sqrt(1 - share_drawn) > reach * sqrt(share_drawn)


def _shortfall(check: Check) -> str:
    """An interval narrows with the square root of its sample."""
    value, low, high, n = check.estimate
    gap = abs(value - check.bar)
    reach = value - low if value > check.bar else high - value
    if _outcome(check) != "not enough data" or not isfinite(reach):
        return ""
    if reach > _HOPELESS * gap or not gap:
        return " The figure is so near its bar that a sample a hundred times as large would not decide it."
    more = max(1, ceil(n * ((reach / gap) ** 2 - 1)))
    return f" If the figure stays where it is, about {float(f'{more:.2g}'):,.0f} more would decide it."


def _judged(check: Check) -> Judged:
    value, low, high = (float(each) if isfinite(each) else None for each in check.estimate[:3])
    return Judged(value, low, high, float(check.bar), check.above, _outcome(check))


_PRECEDENCE: tuple[Outcome, ...] = ("contradicted", "not enough data", "holds, but weaker", "supported")


def _outcome(check: Check) -> Outcome:
    above = check.estimate.low > check.bar
    below = check.estimate.high < check.bar
    if not (above or below):
        return "not enough data"
    if above == check.above:
        return "supported"
    if check.no_effect is None:
        return "contradicted"
    has_the_direction = check.estimate.low > check.no_effect if check.above else check.estimate.high < check.no_effect
    return "holds, but weaker" if has_the_direction else "contradicted"


def _sentence(check: Check) -> str:
    estimate = check.estimate
    size = f", N = {check.estimate.n}"
    if check.unit is not None:
        figure = f"{estimate.value:+.3g} {check.unit} [{estimate.low:+.3g}, {estimate.high:+.3g}]{size}"
        bar = f"{check.bar:g}"
    elif check.is_share:
        figure = (
            f"{estimate.value:.0%}" if estimate.n < 2 and estimate.low == estimate.high else estimate.percent() + size
        )
        bar = f"{check.bar:.0%}"
    else:
        figure = estimate.points() + size
        bar = f"{check.bar * 100:g}"
    return f"{check.what}: {figure}; the claim needs {'more' if check.above else 'less'} than {bar}."
