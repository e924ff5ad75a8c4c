"""Where do the Detection and Target heads look on one deep sum? (The paper's Figure 9.)"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pandas as pd

from carrylens.addition.analysis import TuningSettings
from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.evidence.training import Role, after, candidates, roles, target_heads
from carrylens.addition.figures.attention import lines_between_tokens, pattern_figure
from carrylens.report.drawing import Figure
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.record import Record


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    if tuning.deep:
        example = tuning.chains(tuning.deep[-1], 1, "test")[0]
        yield Unit("circuit_pattern", partial(_record_attention, example), label="Recording attention", cost=100)


def _record_attention(problem: Problem, work: Work) -> pd.DataFrame:
    detection = candidates(work.record, "detection")
    target = candidates(work.record, "target")
    whole = work.model.sums.pattern(problem, detection + target).assign(cut=False)
    return pd.concat([whole, work.model.sums.pattern(problem, target, detection).assign(cut=True)], ignore_index=True)


def figures(record: Record) -> Iterator[Figure]:
    if roles(stage := after(record)):
        yield _on_the_digits(stage)
        yield _patterns(stage)


def _on_the_digits(stage: Record) -> Figure:
    rows = stage.rows("circuit_pattern", cut=False)
    problem = Problem(int(rows["x"].iloc[0]), int(rows["y"].iloc[0]))
    last = rows["query"][rows["writes"] != ""].min()
    rows = rows[rows["query"] <= last]
    tokens = rows.drop_duplicates("key")[["key", "key_token"]]
    digits = tokens[tokens["key_token"].str.contains("[0-9]")]["key"].tolist()
    problem = problem.in_groups(2 * problem.digits // len(digits))
    deciding = digits[problem.deciding(0) :: problem.width]
    tokens = tokens.assign(decides=tokens["key"].isin(deciding))
    looking: dict[Role, list[int]] = {"detection": digits[problem.width :], "target": [last]}
    called = roles(stage)
    table = pd.concat(
        rows[(rows["head"] == str(head)) & rows["query"].isin(queries)].assign(panel=f"{called[role]} head {head}")
        for role, queries in looking.items()
        for head in candidates(stage, role)
        if role in called
    )[["panel", "query", "key", "query_token", "key_token", "weight"]]
    caption = (
        f"The sum {problem.x} + {problem.y}, whose first digit is decided by the column in orange. A line runs from a "
        "token in the lower row to one that it looks at in the upper row, and is stronger for more attention."
    )
    title = "The circuit on one sum" if target_heads(stage) else "The deep chains' head on one sum"
    return Figure("circuit-digits", title, caption, table, lines_between_tokens(table, tokens))


def _patterns(stage: Record) -> Figure:
    rows = stage.rows("circuit_pattern")
    called = roles(stage)
    groups = {called[role]: candidates(stage, role) for role in sorted(called)}
    after_the_cut = f"{called['target']}, with the others cut"
    if "detection" in called:
        groups[after_the_cut] = candidates(stage, "target")
    reading = "Pairing heads draw a diagonal from y's digits to x's. The paper's Figure 9."
    figure = pattern_figure(rows.assign(group=rows["cut"].map({True: after_the_cut, False: None})), groups, reading)
    return replace(figure, name="circuit-pattern", title="Where they look")


EXPERIMENT = Experiment(
    name="patterns",
    title="Attention",
    question="Where do they look?",
    tables=("circuit_pattern",),
    needs=("circuit",),
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
)
