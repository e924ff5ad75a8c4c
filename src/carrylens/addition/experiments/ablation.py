"""Is the carry lost when the top heads cannot see the deciding column? (The paper's Table 1 and Figure 6.)"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    NoEvidence,
    NotMeasured,
    Problem,
    Record,
    addition,
)
from carrylens.addition import CarryHeads, Sums

experiment = Experiment("ablation", "Ablation", "What is lost without them?", needs_skill=True, is_core=True)
_DEEP = 4
_CEILING = 0.95


def _cases(study: Sums, ablation_depths: list[int], ablated: int) -> Iterator[tuple[Any, ...]]:
    for depth in ablation_depths:
        for case in study.in_units(f"{study.operation}-{depth}", study.problems(depth, ablated), 200):
            yield *case, depth


@experiment.table(
    each=_cases,
    cost=3,
    method="We ablated the leading heads at the deciding column, on {ablated} problems with a carry and as many "
    "without, by zeroing, by the mean and by resampling, beside random heads of the same layers (attention "
    "renormalised: {renormalise}).",
)
def ablation(
    sums: list[Problem], depth: int, study: Sums, heads: CarryHeads, strength: float, renormalise: bool
) -> DataFrame:
    return addition.ablations(study.model, sums, heads.to_edit(depth, study.force), strength, renormalise, study.seed)


def _outcomes(run: Record, method: str, depth: int = 1, kind: str = "CC", column: str = "first_digit") -> pd.Series:
    """Return each problem's outcome. Its random draws are averaged, so that N counts problems."""
    rows = run.some("ablation", depth=depth, kind=kind, method=method)
    return rows.groupby(["x", "y"], sort=False)[column].mean()


def _right(run: Record, method: str, depth: int = 1, kind: str = "CC", column: str = "first_digit") -> Estimate:
    return Estimate.proportion(_outcomes(run, method, depth, kind, column))


def _change(run: Record, method: str, depth: int = 1) -> Estimate:
    return Estimate.paired(_outcomes(run, method, depth), _outcomes(run, "baseline", depth))


@experiment.finding
def what_is_lost(run: Record, lead: str) -> Iterator[str | Finding]:
    edited = run.some("ablation", depth=1, method="zero")["heads"].iloc[0].replace(" ", " and ")
    noun = "carry" if run.where["op"] == "+" else "borrow"
    controls = f"If it is hidden from random heads instead, {_right(run, 'random').value:.0%} stay right"
    # Random heads hardly look at that column, so zeroing their weight there could hardly matter.
    with suppress(NoEvidence):
        controls += f", and if from other heads that attend to it, {_right(run, 'matched').value:.0%}"
    yield Finding(
        f"When the next column is hidden from {edited}, first digits that need a {noun} go from "
        f"{_right(run, 'baseline').value:.0%} right to {_right(run, 'zero').percent()}, or to "
        f"{_right(run, 'mean').percent()} if it is replaced by its mean. {controls}.",
        _right(run, "zero"),
        weight=3,
    )
    yield Finding(
        f"With the next column hidden from {edited}, first digits that need no {noun} go from "
        f"{_right(run, 'baseline', kind='OC').value:.0%} to "
        f"{_right(run, 'zero', kind='OC').percent()}. Of the others, {_right(run, 'zero', column='flipped').percent()} "
        f"become exactly the digit without its {noun}. With another problem's column, "
        f"{_right(run, 'resample').percent()} are right.",
        _right(run, "zero", kind="OC"),
    )


@experiment.figure
def by_method(heads: CarryHeads, ablation: DataFrame) -> tuple[Figure, ...]:
    reliable = {head for depth in heads.groups for head in heads.reliable(depth)}
    names = ablation["heads"].str.replace(
        r"\S+", lambda name: name[0] + " (not reliable)" * (name[0] not in reliable), regex=True
    )
    rows = ablation.assign(heads=names.where(ablation["method"] == "zero", ablation["heads"]))
    return addition.ablation_figures(rows) if reliable else ()


@experiment.json
def scores(heads: CarryHeads) -> dict[str, Any]:
    return {"ablation": heads.ablations("ablation")}


@experiment.claim(
    "modular", "Ablating them leaves modular addition", "Section 3.3 and Table 1. Mistral-7B: CC1 from 99.21% to 34.80%"
)
def modular(run: Record, heads: CarryHeads, lead: str, bar: float = 0.5) -> Check:
    """Zeroing takes just the carry from over {bar:points} more of the right CC1 digits than zeroing random heads does.

    The paper's claim is of zeroing. Half of the resampled values have a carry, so they could not reach its bar.
    """
    heads.require_reliable(run.some("ablation", depth=1, method="zero")["heads"], "ablation")
    if not (had_carry := _outcomes(run, "baseline") == 1).any():
        raise DoesNotApply("The untouched model got no CC1 problem right.")
    random, *ablated = (
        _outcomes(run, method, column="flipped")[had_carry] for method in ("random", "zero", "mean", "resample")
    )
    zero, by_mean, resampled = (Estimate.paired(each, random) for each in ablated)
    what = (
        "Right CC1 first digits that lose just their carry or borrow: top heads ablated minus random heads, by the "
        f"mean {by_mean.points()}, by resampling {resampled.points()}, and by zeroing"
    )
    return Check(what, zero, bar)


def _deep(run: Record, heads: CarryHeads, method: str) -> int:
    """Return the first deep depth. As in the paper, it must have its own heads, and sums that the model can read."""
    if not (depth := next((own for own in run.manifest.sizes.get("ablation_depths", ()) if own >= _DEEP), 0)):
        raise NotMeasured(
            f"This run has no ablation at depth {_DEEP}. To measure that, give --depths 1 2 {_DEEP}, with a new --out."
        )
    heads.lead()
    heads.require_reliable(run.some("ablation", method="zero")["heads"], "ablation")
    untouched = run.some("ablation", depth=depth, kind="CC", method="baseline")
    if untouched.eval("first_digit or flipped").mean() <= 0.5:
        raise DoesNotApply(f"At depth {depth}, most first digits are wrong by more than a carry.")
    if method == "reweight" and (right := untouched["first_digit"].mean()) > _CEILING:
        raise DoesNotApply(f"{right:.0%} of the deep chains' first digits are right already.")
    if not heads.reliable(depth):
        raise DoesNotApply(
            f"Depth {depth} has no reliable head of its own. With {' and '.join(heads.to_edit(depth))}, of a shallower "
            f"depth, its CC accuracy changes by {_change(run, method, depth).points()}."
        )
    return depth


@experiment.claim(
    "ablation-fades",
    "Ablation matters less with depth",
    "Section 3.3 and Table 1. Mistral-7B: it loses 64.4 points at CC1, and 5.5 at CC4",
)
def matters_less(run: Record, heads: CarryHeads, bar: float = 0.1) -> Check:
    """Zeroing loses over {bar:points} more at CC1 than at CC4. Depth 4 must have a reliable head of its own, as for the
    claims on re-weighting, and CC1 must be able to lose that much.
    """
    depth = _deep(run, heads, "zero")
    if (shallow := _change(run, "zero")).low > -bar:
        raise DoesNotApply(f"Zeroing changes CC1 accuracy by only {shallow.points()}, so little is there to fade.")
    what = f"CC accuracy that zeroing loses at depth 1, minus that at depth {depth}"
    return Check(what, _change(run, "zero", depth).minus(shallow), bar)


@experiment.claim(
    "reweighting",
    "Re-weighting helps deep chains and harms CC1",
    "Sections 3.3 and 4.2. Mistral-7B: CC4 gains 11.8 points, CC10 gains 1.3, and CC1 loses 1.1",
)
def reweighting(run: Record, heads: CarryHeads) -> Iterator[Check]:
    """CC4 accuracy rises, and CC1 accuracy falls. As in the paper, OC is not counted.

    The paper calls the gain limited, and has as little as 1.3 points, so only the directions are asked for.
    """
    depth = _deep(run, heads, "reweight")
    yield Check(f"Change in CC{depth} accuracy", _change(run, "reweight", depth), 0)
    yield Check("Change in CC1 accuracy", _change(run, "reweight"), 0, above=False)


@experiment.claim(
    "reweighting-limited",
    "Re-weighting does not bring deep chains up to CC1",
    "Section 3.3 and Table 1. Mistral-7B: CC4 reaches 41.83%, where CC1 has 99.21%",
)
def gains_little(run: Record, heads: CarryHeads) -> Check:
    """Re-weighted CC4 accuracy stays below untouched CC1 accuracy."""
    depth = _deep(run, heads, "reweight")
    gap = _right(run, "baseline").minus(_right(run, "reweight", depth))
    return Check(f"Untouched CC1 accuracy minus re-weighted CC{depth} accuracy", gap, 0)
