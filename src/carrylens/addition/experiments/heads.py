"""Which heads move the carry at each depth? (The paper's eq. 5, and Figures 4, 10 and 11.)

Heads are ranked on finding pairs, and the leaders are patched again on fresh ones. Later experiments start from them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from carrylens.addition.evidence.carry import (
    TOP,
    able_rows,
    can_carry,
    found_heads,
    heads_summary,
    held_out,
    is_reliable,
    required_lead,
    top_heads,
)
from carrylens.addition.figures.maps import head_figures
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import search_units
from carrylens.report.drawing import about
from carrylens.sites import Head
from carrylens.study.claims import Check, Claim, NoEvidence, some
from carrylens.study.experiment import Experiment
from carrylens.study.intervals import Estimate, difference, mean_change, mean_lead
from carrylens.study.record import Record


def sizes(study: StudySettings) -> dict[str, Any]:
    return {
        "depths": study.traced_depths,
        "pairs": study.pairs,
        "method": study.method,
        "candidates": study.by_preset(8, 12, 12),
    }


def findings(record: Record) -> Iterator[str]:
    found = top_heads(record)

    def effects(depth: int) -> str:
        return ", ".join(
            f"{head} {mean_change(held_out(record, depth, head)['effect']).points()}" for head in found[depth]
        )

    if found[1]:
        yield about(
            "confirmation",
            "Patching one head's value at the deciding digit moves the carry. At depth 1, on fresh pairs: "
            f"{effects(1)}.",
        )
    deeper = [f"at depth {depth}, {effects(depth)}" for depth in found if depth > 1 and found[depth]]
    missing = [str(depth) for depth in found if not found[depth]]
    sentences = [f"Deeper chains: {'; '.join(deeper)}."] if deeper else []
    if missing:
        sentences.append(f"No reliable head at depth {' or '.join(missing)}.")
    if sentences:
        yield about("confirmation", " ".join(sentences))


def _is_late(record: Record) -> list[Check]:
    head = required_lead(record)
    height = (head.layer + 0.5) / record.manifest.model.layers
    return [Check(f"How far up the model {head} sits", Estimate(height, height, height, 1), 1 / 3, is_share=True)]


def _rival(record: Record) -> Head:
    """Return depth 2's best head other than the leader of depth 1."""
    first = required_lead(record)
    _ = required_lead(record, 2)
    return next(head for head in found_heads(record, 2)[:TOP] if head != first)


def _require_depth_2(record: Record) -> None:
    able_rows(record, "confirmation", "trace at depth 2", "--depths 1 2, with a new --out", depth=2)


def _effect_fades(record: Record) -> list[Check]:
    """Compare each depth's best head, which the finding pairs alone chose, so that the test pairs flatter neither."""
    _require_depth_2(record)
    required_lead(record)
    first, second = (found_heads(record, depth)[0] for depth in (1, 2))
    shallow = mean_change(held_out(record, 1, first)["effect"])
    deep = mean_change(held_out(record, 2, second)["effect"])
    return [Check(f"{first}'s effect at depth 1, minus {second}'s at depth 2", difference(shallow, deep), 0.0)]


def _different_heads(record: Record) -> list[Check]:
    _require_depth_2(record)
    first = required_lead(record)
    rival = _rival(record)
    checks = []
    for depth, own, other in ((1, first, rival), (2, rival, first)):
        ahead, behind = (some(held_out(record, depth, head), f"test of {head}")["effect"] for head in (own, other))
        lead = mean_lead(ahead.array - behind.array)
        checks.append(Check(f"Lead of {own} over {other} at depth {depth}", lead, 0.0))
    # A rival that is not reliable can only lose to the depth-1 leader, where that serves depth 2 as well.
    if not is_reliable(record, 2, rival) and checks[1].estimate.value > 0:
        raise NoEvidence(f"{rival} is ahead at depth 2, but did not hold up on fresh pairs.")
    return checks


EXPERIMENT = Experiment(
    name="heads",
    title="Heads",
    question="Which heads move the carry?",
    tables=("effects", "confirmation"),
    needs=("behaviour",),
    only_if=can_carry,
    is_core=True,
    sizes=sizes,
    units=search_units,
    figures=head_figures,
    findings=findings,
    claims=(
        Claim(
            "late-heads",
            "The carry's heads are in the middle or late layers",
            _is_late,
            "Section 3.2. Mistral-7B: layers 15 to 20 of 32",
            rule="The lead head is above the lowest third of the layers.",
        ),
        Claim(
            "different-heads",
            "Different heads serve different depths",
            _different_heads,
            "Section 3.3 and Figure 5. Mistral-7B: L17H25 at depth 1, L20H15 beyond",
            "confirmation",
            rule="The lead head beats depth 2's best other head at depth 1, and loses to it at depth 2.",
        ),
        Claim(
            "fading",
            "The heads' effect fades with depth",
            _effect_fades,
            "Section 3.2. Mistral-7B: 50 points at depth 1, 2 at depth 2",
            "confirmation",
            rule="The best head's effect at depth 1 exceeds the best head's at depth 2.",
        ),
    ),
    summary=heads_summary,
)
