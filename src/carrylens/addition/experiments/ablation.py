"""Is the carry lost when the top heads cannot see the deciding column? (The paper's Table 1 and Figure 6.)"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.arithmetic.sampling import both_kinds
from carrylens.addition.evidence.carry import (
    CONFIRMED,
    DEEP_CHAIN,
    DEEP_FLAGS,
    ablation_summary,
    able_rows,
    can_carry,
    heads_to_edit,
    is_aligned,
    per_problem,
    require_reliable,
    required_lead,
    top_heads,
)
from carrylens.addition.figures.first_digits import ablation_figure, ablation_table
from carrylens.addition.settings import StudySettings
from carrylens.batching import even_chunks
from carrylens.report.drawing import Figure
from carrylens.study.claims import Check, Claim, DoesNotApply, NotMeasured, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import Estimate, difference, paired, proportion
from carrylens.study.record import Record

_CEILING = 0.95
_FADES_BY = 0.1


def sizes(study: StudySettings) -> dict[str, Any]:
    """Return the sizes, which count the problems of each kind at each depth."""
    return {
        "ablation_depths": study.depths((1,), (1, 2, 4), (1, 4, 6, 10)),
        "ablation": study.scope.problems or study.by_preset(40, 200, 350),
        "strength": study.scope.strength,
        "renormalise": study.scope.renormalise,
    }


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    def run(problems: Sequence[Problem], depth: int, work: Work) -> pd.DataFrame:
        heads = heads_to_edit(work.record, depth, study.force)
        return work.model.sums.ablate(problems, heads, sizes.strength, sizes.renormalise, study.seed)

    for depth in sizes.ablation_depths:
        every = both_kinds(depth, sizes.ablation, "test", study.seed, op=study.op, group=study.group)
        for number, problems in enumerate(even_chunks(every, 200)):
            key = study.unit_key(depth, number)
            cost = len(problems) * (1.5 * tokens_in(problems[0]) + 24)
            yield Unit(
                "ablation",
                partial(run, problems, depth),
                key=key,
                label=f"Ablating at depth {depth}",
                cost=cost,
                longest=problems[0],
                only_if=partial(heads_to_edit, depth=depth, force=study.force),
            )


def figures(record: Record) -> Iterator[Figure]:
    reliable = {str(head) for heads in top_heads(record).values() for head in heads}
    rows = record.rows("ablation")
    if reliable:
        names = rows["heads"].str.replace(
            r"\S+", lambda name: name[0] if name[0] in reliable else f"{name[0]} (not reliable)", regex=True
        )
        yield ablation_figure(rows.assign(heads=names.where(rows["method"] == "zero", rows["heads"])))
        yield ablation_table(rows)


def findings(record: Record) -> Iterator[str]:
    required_lead(record)
    heads = record.rows("ablation", depth=1, method="zero")["heads"].iloc[0].replace(" ", " and ")
    groups = per_problem(record.rows("ablation", depth=1)).groupby(["kind", "method"])
    right = {key: proportion(part["first_digit"]) for key, part in groups}
    controls = f"with random heads CC1 is at {right['CC', 'random'].value:.0%}"
    if ("CC", "matched") in right:
        # Random heads hardly look at that column, so zeroing their weight there could hardly matter.
        controls += f", and with other heads that look at that column as much, at {right['CC', 'matched'].percent()}"
    yield (
        f"Hiding the deciding column from {heads} takes CC1's first digit from {right['CC', 'baseline'].value:.0%} to "
        f"{right['CC', 'zero'].percent()} and OC1's from {right['OC', 'baseline'].value:.0%} to "
        f"{right['OC', 'zero'].percent()}; {controls}. In "
        f"{proportion(groups.get_group(('CC', 'zero'))['flipped']).percent()} of CC1 problems the digit is then "
        f"exactly the one without its {'carry' if record.where['op'] == '+' else 'borrow'}."
    )
    left = {method: found.percent() for (kind, method), found in right.items() if kind == "CC"}
    yield (
        f"With the mean value in that column instead, CC1 is at {left['mean']}, and with another problem's at "
        f"{left['resample']}."
    )


def _of_reliable_heads(record: Record, what: str, **wanted: Any) -> pd.DataFrame:
    rows = able_rows(record, "ablation", what, kind="CC", **wanted)
    require_reliable(record, rows.query("method == 'zero'")["heads"], "ablation")
    return per_problem(rows)


def _outcomes(rows: pd.DataFrame, method: str, column: str) -> pd.Series:
    return rows[rows["method"] == method][column]


def _loses_just_the_carry(record: Record, ablation: str) -> Check:
    required_lead(record)
    rows = _of_reliable_heads(record, "ablation at depth 1", depth=1)
    had_carry = _outcomes(rows, "baseline", "first_digit").to_numpy() == 1
    if not had_carry.any():
        raise DoesNotApply("The untouched model got no CC1 problem right.")
    ablated, random = (_outcomes(rows, method, "flipped")[had_carry] for method in (ablation, "random"))
    gain = paired(ablated, random)
    return Check(
        "Right CC1 first digits that lose just their carry or borrow: top heads ablated minus random heads",
        gain,
        0.5,
    )


def _modular(record: Record) -> list[Check]:
    """The paper's claim is of zeroing. Half of the resampled values have a carry, so they could not reach its bar."""
    zero, by_mean, resampled = (_loses_just_the_carry(record, name) for name in ("zero", "mean", "resample"))
    others = f"by the mean {by_mean.estimate.points()}, by resampling {resampled.estimate.points()}, and by zeroing"
    return [replace(zero, what=f"{zero.what}, {others}")]


def _deep_and_shallow(record: Record) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The paper edits each depth's own heads, on sums whose other digits its models can add."""
    if max(record.manifest.sizes.get("ablation_depths", [0])) < DEEP_CHAIN:
        raise NotMeasured(f"This run has no ablation at depth {DEEP_CHAIN}. To measure that, give {DEEP_FLAGS}.")
    required_lead(record)
    rows = _of_reliable_heads(record, "ablation")
    deep = rows[rows["depth"] >= DEEP_CHAIN]
    deep = deep[deep["depth"] == (depth := int(deep["depth"].min()))]
    untouched = record.rows("ablation", depth=depth, kind="CC", method="baseline")
    if is_aligned(untouched).mean() <= 0.5:
        raise DoesNotApply(f"At depth {depth}, most first digits are wrong by more than a carry.")
    return deep, some(rows[rows["depth"] == 1], "ablation at depth 1")


def _change(rows: pd.DataFrame, method: str) -> Estimate:
    return paired(_outcomes(rows, method, "first_digit"), _outcomes(rows, "baseline", "first_digit"))


def _with_its_own_heads(record: Record, deep: pd.DataFrame, method: str) -> int:
    if not top_heads(record).get(depth := int(deep["depth"].iloc[0])):
        heads = " and ".join(map(str, heads_to_edit(record, depth)))
        raise DoesNotApply(
            f"Depth {depth} has no reliable head of its own. With {heads}, of a shallower depth, its CC accuracy "
            f"changes by {_change(deep, method).points()}."
        )
    return depth


def _room_to_gain(record: Record) -> tuple[pd.DataFrame, pd.DataFrame, int]:
    deep, shallow = _deep_and_shallow(record)
    if (untouched := _outcomes(deep, "baseline", "first_digit").mean()) > _CEILING:
        raise DoesNotApply(f"{untouched:.0%} of the deep chains' first digits are right already.")
    return deep, shallow, _with_its_own_heads(record, deep, "reweight")


def _reweighting(record: Record) -> list[Check]:
    """The paper calls the gain limited, and has as little as 1.3 points, so only the directions are asked for."""
    deep, shallow, depth = _room_to_gain(record)
    return [
        Check(f"Change in CC{depth} accuracy", _change(deep, "reweight"), 0.0),
        Check("Change in CC1 accuracy", _change(shallow, "reweight"), 0.0, above=False),
    ]


def _gains_little(record: Record) -> list[Check]:
    deep, shallow, depth = _room_to_gain(record)
    sides = ((shallow, "baseline"), (deep, "reweight"))
    gap = difference(*(proportion(_outcomes(rows, method, "first_digit")) for rows, method in sides))
    return [Check(f"Untouched CC1 accuracy minus re-weighted CC{depth} accuracy", gap, 0.0)]


def _matters_less(record: Record) -> list[Check]:
    deep, shallow = _deep_and_shallow(record)
    depth = _with_its_own_heads(record, deep, "zero")
    if (at_depth_1 := _change(shallow, "zero")).low > -_FADES_BY:
        raise DoesNotApply(f"Zeroing changes CC1 accuracy by only {at_depth_1.points()}, so little is there to fade.")
    gap = difference(_change(deep, "zero"), at_depth_1)
    return [Check(f"CC accuracy that zeroing loses at depth 1, minus that at depth {depth}", gap, _FADES_BY)]


EXPERIMENT = Experiment(
    name="ablation",
    title="Ablation",
    question="What is lost without them?",
    tables=("ablation",),
    needs=CONFIRMED,
    only_if=can_carry,
    is_core=True,
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "modular",
            "Ablating them leaves modular addition",
            _modular,
            "Section 3.3 and Table 1. Mistral-7B: CC1 from 99.21% to 34.80%",
            rule="Zeroing takes just the carry from over 50 points more of the right CC1 digits than zeroing random "
            "heads does.",
        ),
        Claim(
            "ablation-fades",
            "Ablation matters less with depth",
            _matters_less,
            "Section 3.3 and Table 1. Mistral-7B: it loses 64.4 points at CC1, and 5.5 at CC4",
            rule="Zeroing loses over 10 points more at CC1 than at CC4. Depth 4 must have a reliable head of its own, "
            "as for the claims on re-weighting, and CC1 must be able to lose that much.",
        ),
        Claim(
            "reweighting",
            "Re-weighting helps deep chains and harms CC1",
            _reweighting,
            "Sections 3.3 and 4.2. Mistral-7B: CC4 gains 11.8 points, CC10 gains 1.3, and CC1 loses 1.1",
            rule="CC4 accuracy rises, and CC1 accuracy falls. As in the paper, OC is not counted.",
        ),
        Claim(
            "reweighting-limited",
            "Re-weighting does not bring deep chains up to CC1",
            _gains_little,
            "Section 3.3 and Table 1. Mistral-7B: CC4 reaches 41.83%, where CC1 has 99.21%",
            rule="Re-weighted CC4 accuracy stays below untouched CC1 accuracy.",
        ),
    ),
    summary=lambda record: ablation_summary(record.rows("ablation")),
)
