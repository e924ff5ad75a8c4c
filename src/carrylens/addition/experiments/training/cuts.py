"""What does cutting the whole circuit cost? (The paper's Table 3.) The search has measured it already."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from carrylens.addition.evidence.training import TARGET_DEPTH, after, candidates, roles, with_targets
from carrylens.addition.figures.first_digits import BOTH, by_kind, percentages_by_kind
from carrylens.report.drawing import Figure, sample_sizes
from carrylens.study.claims import Check, Claim
from carrylens.study.experiment import Experiment
from carrylens.study.intervals import paired
from carrylens.study.record import Record


def figures(record: Record) -> Iterator[Figure]:
    if not (called := roles(stage := after(record))):
        return
    methods = {"baseline": "untouched"} | {role: f"{name} heads cut" for role, name in called.items()}
    if "detection" in called:
        methods["combined"] = "both cut"
    rows = stage.rows("circuit_ablation")
    # The random row makes both cuts, so it is no control for one of them alone.
    if "detection" in called or not candidates(stage, "detection"):
        methods["random"] = "random heads cut"
    rows = rows[rows["method"].isin(methods)].replace({"method": methods})
    table, chart = by_kind(rows.assign(depth="depth " + rows["depth"].astype(str)), "method", panel="depth")
    caption = (
        f"The {called['target']} heads lose the last token's attention to the deciding column, and any others the edge "
        "within each column. Random heads of the same layers get all the cuts, in draws that the problems take by "
        f"turns. {sample_sizes(table[table['kind'] != BOTH], 'test problems')} of each kind."
    )
    yield Figure("circuit-ablation", "Cutting the circuit", caption, table, chart)
    table = pd.DataFrame(
        {"depth": depth, "method": method}
        | percentages_by_kind(part, "first_digit", "whole_answer")
        | {"their weight on the deciding column": f"{part['target_attention'].mean():.2f}"}
        for (depth, method), part in rows.groupby(["depth", "method"], sort=False)
    )
    yield Figure("circuit-table", "The same in figures", "The paper's Table 3.", table)


def _two_mechanisms(record: Record) -> list[Check]:
    rows = with_targets(record).rows("circuit_ablation")
    deep, shallow = (
        paired(*(part[part["method"] == method]["first_digit"] for method in ("random", "combined")))
        for part in (rows[rows["depth"] >= TARGET_DEPTH], rows[rows["depth"] == 1])
    )
    return [
        Check(
            f"Loss of first-digit accuracy at depth {TARGET_DEPTH} and beyond: both cuts against random ones", deep, 0.1
        ),
        Check("The same loss at depth 1", shallow, 0.1, above=False),
    ]


EXPERIMENT = Experiment(
    name="cuts",
    title="Cuts",
    question="What does cutting the circuit cost?",
    needs=("circuit",),
    figures=figures,
    claims=(
        Claim(
            "two-mechanisms",
            "Cutting the circuit harms deep chains and spares depth 1",
            _two_mechanisms,
            "Appendix D and Table 3. Gemma2-2B: CC4 from 99.67% to 44.11%, CC1 stays at 100%",
            rule="Against random cuts, accuracy loses over 10 points from depth 3 on, and under 10 at depth 1.",
        ),
    ),
)
