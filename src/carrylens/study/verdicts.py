"""One rule for every claim.

A check holds if its whole 95% interval is on the claim's side of its bar, and fails if the whole interval is on the
other side. A claim is contradicted if any check fails, supported if all hold, and otherwise has not enough data.
"""

from dataclasses import dataclass
from typing import Literal

from carrylens.study.checks import Check, Claim, NoEvidence
from carrylens.study.claims import CLAIMS
from carrylens.study.folder import Record
from carrylens.study.tuning.claims import CLAIMS as TUNING_CLAIMS

Outcome = Literal["supported", "contradicted", "not enough data"]


@dataclass(frozen=True)
class Verdict:
    """`evidence` has a sentence for each check, with its figure and its bar, or says why there are none."""

    name: str
    claim: str
    verdict: Outcome
    evidence: list[str]
    paper: str


def verdicts(record: Record) -> list[Verdict]:
    return [_verdict(claim, record) for claim in (TUNING_CLAIMS if record.is_tuning else CLAIMS)]


def _verdict(claim: Claim, record: Record) -> Verdict:
    try:
        checks = claim.checks(record)
    except NoEvidence as reason:
        return Verdict(claim.name, claim.statement, "not enough data", [str(reason)], claim.paper)
    outcomes = {_outcome(check) for check in checks}
    worst = next(outcome for outcome in _PRECEDENCE if outcome in outcomes)
    return Verdict(claim.name, claim.statement, worst, [_sentence(check) for check in checks], claim.paper)


_PRECEDENCE: tuple[Outcome, ...] = ("contradicted", "not enough data", "supported")


def _outcome(check: Check) -> Outcome:
    above, below = check.estimate.low > check.bar, check.estimate.high < check.bar
    if not (above or below):
        return "not enough data"
    return "supported" if above == check.above else "contradicted"


def _sentence(check: Check) -> str:
    estimate = check.estimate
    figure = estimate.percent() if check.is_share else estimate.points()
    figure = (
        f"{estimate.value:.0%}" if estimate.low == estimate.high and check.is_share else f"{figure}, N = {estimate.n}"
    )
    bar = f"{check.bar:.0%}" if check.is_share else f"{check.bar * 100:g}"
    return f"{check.what}: {figure}; the claim needs {'more' if check.above else 'less'} than {bar}."
