"""What share of the whole change does each depth's leading head move?

Deep in a chain the model may be at chance, so that even changing the digit moves nothing. A small effect there says
nothing of the head, but its share of a change that is clear of zero does.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from carrylens.arithmetic.problem import Pair
from carrylens.arithmetic.prompts import tokens_in
from carrylens.arithmetic.sampling import carry_pairs
from carrylens.evidence.carry import CONFIRMED, able_rows, lead_head, required_lead, top_heads
from carrylens.evidence.claims import Check, Claim, NoEvidence
from carrylens.evidence.intervals import Estimate, difference, shares_of_the_whole
from carrylens.evidence.record import Record
from carrylens.experiments.settings import StudySettings
from carrylens.experiments.units import needs_carrying
from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work


def sizes(study: StudySettings) -> dict[str, Any]:
    """The quick preset has too few pairs to tell two shares apart."""
    is_wanted = study.preset != "quick" or study.scope.depths
    return {"depths": study.traced_depths if is_wanted else [], "pairs": study.pairs}


@needs_carrying
def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    for depth in sizes.depths:
        # Not the pairs on which the head was judged reliable, which would flatter a weak one.
        pairs = carry_pairs(depth, sizes.pairs, "test", study.reseeded("shares").seed, group=study.group)
        yield Unit(
            "shares",
            partial(_measure, pairs),
            key=str(depth),
            label=f"Patching the leading head of depth {depth}",
            cost=len(pairs) * tokens_in(pairs[0].base) * 2.5,
            reads=CONFIRMED,
            only_if=partial(_has_a_lead, depth),
        )


def _has_a_lead(depth: int, record: Record) -> bool:
    return lead_head(record, depth) is not None


def _measure(pairs: Sequence[Pair], work: Work) -> pd.DataFrame:
    head = top_heads(work.record)[pairs[0].column][0]
    return work.model.sums.patch(pairs, [head]).assign(count=1, heads=str(head))


def _shares(record: Record) -> pd.DataFrame:
    return shares_of_the_whole(record.rows("shares"), ["depth", "heads"], record.looks)


def figures(record: Record) -> Iterator[Figure]:
    if not (table := _shares(record)).empty:
        table.insert(0, "head", table.pop("heads") + " at depth " + table.pop("depth").astype(str))
        caption = (
            "Each depth's leading head, as a share of the effect of changing the digit itself. A depth is left out if "
            f"it has no reliable head, or if that effect is not clear of zero. {sample_sizes(table, 'test pairs')}."
        )
        chart = dots(table.assign(patch="value"), "head", "patch", "share of the whole change", shares=False, rule=0)
        yield Figure("shares", "The leading head's share, by depth", caption, table, chart)


def _effect_fades(record: Record) -> list[Check]:
    head = str(required_lead(record))
    able_rows(record, "shares", "patch of the leading head")
    shares = {(depth, name): Estimate(*share) for depth, name, *share in _shares(record).itertuples(index=False)}
    if (1, head) not in shares or len(shares) == 1:
        raise NoEvidence("It takes depth 1 and a deeper one, each with a reliable head and a change clear of zero.")
    depth, deep = max(shares)
    what = f"{head}'s share of the whole change at depth 1, minus {deep}'s at depth {depth}"
    return [Check(what, difference(shares[1, head], shares[depth, deep]), 0.0)]


EXPERIMENT = Experiment(
    name="shares",
    title="Fading",
    tables=("shares",),
    needs=CONFIRMED,
    sizes=sizes,
    units=units,
    figures=figures,
    claims=(
        Claim(
            "fading",
            "The heads' effect fades with depth",
            _effect_fades,
            "Section 3.2. Mistral-7B: 50 points at depth 1, 2 at depth 2",
            "shares",
            rests_on=("shares/*",),
            rule="The lead head's share at depth 1 exceeds that of the deepest reliable head.",
        ),
    ),
)
