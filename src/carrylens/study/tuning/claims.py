"""The claims of the paper's section 5, each with the figures that would bear it out. All come from test problems."""

import pandas as pd

from carrylens.study.checks import Check, Claim, NoEvidence, some
from carrylens.study.claims import CLAIMS as STUDY_CLAIMS
from carrylens.study.evidence import can_carry, found_heads, held_out
from carrylens.study.folder import Record
from carrylens.study.intervals import difference, mean, paired, proportion
from carrylens.study.tuning import evidence
from carrylens.study.tuning.evidence import DEEP, DISRUPTS, FOLLOWS, after, before, candidates, trained_depth


def _tuned(record: Record) -> Record:
    some(record.rows("behaviour"), "analysis")
    if not can_carry(after(record)):
        raise NoEvidence("The tuned model does not carry reliably even at depth 1.")
    return after(record)


def _with_targets(record: Record) -> Record:
    if not evidence.target_heads(stage := _tuned(record)):
        raise NoEvidence("No Target head was found.")
    return stage


def _unseen(rows: pd.DataFrame, record: Record) -> pd.DataFrame:
    return some(rows[rows["depth"] > trained_depth(record)], "depth beyond the trained ones")


def _learns(record: Record) -> list[Check]:
    depth = trained_depth(record)
    rows = some(after(record).rows("behaviour", depth=depth), f"analysis at depth {depth}")
    return [
        Check(f"First-digit accuracy on {kind}{depth}", proportion(part["first_digit"]), 0.8, is_share=True)
        for kind, part in rows.groupby("kind")
    ]


def _stops(record: Record) -> list[Check]:
    rows = _tuned(record).rows("behaviour")
    unseen = _unseen(rows, record)
    drop = difference(proportion(rows.drop(unseen.index)["first_digit"]), proportion(unseen["first_digit"]))
    return [Check("First-digit accuracy at the trained depths minus that beyond them", drop, 0.1)]


def _effect_falls(record: Record) -> list[Check]:
    stage = _tuned(record)
    depths = trained_depth(record), int(_unseen(stage.rows("confirmation"), record)["depth"].max())
    effects = (mean(held_out(stage, depth, found_heads(stage, depth)[0])["effect"]) for depth in depths)
    return [
        Check("The best head's effect at depth {} minus that at depth {}".format(*depths), difference(*effects), 0.0)
    ]


def _staircase_stays(record: Record) -> list[Check]:
    return next(claim for claim in STUDY_CLAIMS if claim.name == "staircase").checks(_tuned(record))


def _targets(record: Record) -> list[Check]:
    stage = _tuned(record)
    if trained_depth(record) < DEEP:
        raise NoEvidence(f"Training showed no chain of depth {DEEP} or more.")
    head = (evidence.target_heads(stage) or candidates(stage, "target"))[0]
    follows = evidence.following(stage, head)
    untuned = [evidence.following(before(record), other) for other in candidates(before(record), "target")]
    return [
        Check(f"How much more of {head}'s attention a column gets when it decides", follows, FOLLOWS),
        Check(f"Effect of {head} on deep chains", evidence.deep_effect(stage, head), 0.0),
        Check("That attention minus the same head's before tuning", evidence.following_gained(record, head), 0.0),
        Check("That attention minus the untuned model's best", difference(follows, max(untuned)), 0.0),
    ]


def _detection(record: Record) -> list[Check]:
    if (found := evidence.disruption(_with_targets(record))) is None:
        raise NoEvidence("No layer lies below the Target heads.")
    what = "Share of the Target heads' attention that goes when the Detection heads are cut, beyond a random cut"
    return [Check(what, found, DISRUPTS, is_share=True)]


def _two_mechanisms(record: Record) -> list[Check]:
    rows = _with_targets(record).rows("circuit_ablation")
    deep, shallow = (
        paired(*(part[part["method"] == method]["first_digit"] for method in ("random", "combined")))
        for part in (rows[rows["depth"] >= DEEP], rows[rows["depth"] == 1])
    )
    return [
        Check(f"Loss of first-digit accuracy at depth {DEEP} and beyond: both cuts against random ones", deep, 0.1),
        Check("The same loss at depth 1", shallow, 0.1, above=False),
    ]


CLAIMS = (
    Claim(
        "learns", "Fine-tuning teaches the trained depths", "Gemma2-2B: 91.72% on CC10, trained to depth 10", _learns
    ),
    Claim("stops", "Accuracy drops beyond the trained depth", "Gemma2-2B: a chart, and no figure", _stops),
    Claim("effect-falls", "The largest head effect falls with it", "Gemma2-2B: a chart, and no figure", _effect_falls),
    Claim("staircase-stays", "The depth-1 staircase remains", "One example, without a score", _staircase_stays),
    Claim("targets", "New Target heads look at the deciding column", "One example, without a score", _targets),
    Claim("detection", "Detection heads steer the Target heads", "One example, without a score", _detection),
    Claim(
        "two-mechanisms",
        "Cutting the circuit harms deep chains and spares depth 1",
        "Gemma2-2B: CC4 from 99.67% to 44.11%, CC1 stays at 100%",
        _two_mechanisms,
    ),
)
