"""When the model is unsure of a deep carry, does it lean one way?"""

from __future__ import annotations

from carrylens.addition.evidence.carry import DEEP_CHAIN, DEEP_FLAGS, FIXED_WIDTH, able_rows, is_aligned
from carrylens.study.claims import Check, Claim, DoesNotApply, some
from carrylens.study.experiment import Experiment
from carrylens.study.intervals import difference, proportion
from carrylens.study.record import Record

_SURE = 0.8


def _leans(record: Record) -> list[Check]:
    rows = able_rows(record, "fixed_width", f"problems of depth {DEEP_CHAIN}", DEEP_FLAGS, depth=DEEP_CHAIN)
    # On a sum too long for it a model writes neither digit, which would pass for having no lean.
    torn = rows[is_aligned(rows)]
    what = "deep problems of each kind whose digit is right but for the carry"
    accuracy = {kind: proportion(some(torn[torn["kind"] == kind], what)["first_digit"]) for kind in ("CC", "OC")}
    if min(each.low for each in accuracy.values()) > _SURE:
        raise DoesNotApply(f"The model is not unsure: over {_SURE:.0%} of both kinds are right at depth {DEEP_CHAIN}.")
    worse, better = sorted(accuracy, key=lambda kind: accuracy[kind].value)
    gap = difference(accuracy[better], accuracy[worse])
    # Either direction would do, so the claim fails only if the gap is small both ways.
    gap = gap._replace(high=max(gap.high, -gap.low))
    where = f"depth {DEEP_CHAIN} and {FIXED_WIDTH} columns"
    what = f"{better} minus {worse} accuracy at {where}, among digits that are right but for the carry"
    return [Check(what, gap, 0.1)]


EXPERIMENT = Experiment(
    name="lean",
    title="Leaning",
    question="Does it lean one way when it is unsure?",
    needs=("fixed_width",),
    is_core=True,
    claims=(
        Claim(
            "lean",
            "When unsure, the model leans to CC or to OC",
            _leans,
            "Section 3.3. Mistral-7B: 29.99% on CC4, 80.24% on OC4",
            "fixed-width",
            rule="At five columns and depth 4, CC and OC accuracy differ by over 10 points, either way. It does not "
            "apply if both exceed 80%.",
        ),
    ),
)
