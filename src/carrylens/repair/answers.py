"""The table of a model's answers, untouched and repaired, with the kind of each mistake."""

from collections.abc import Mapping, Sequence

import pandas as pd

from carrylens.arithmetic.mistakes import EVIDENCE, find_mistake, shuffled_kinds
from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.rows import describe
from carrylens.progress import Advance, ignore
from carrylens.repair.apply import Treatment, solve
from carrylens.repair.paper import fallbacks
from carrylens.repair.plan import Plan
from carrylens.repair.settings import CONTROLS
from carrylens.sums.engine import SumEngine


def answers(
    engine: SumEngine,
    problems: Sequence[Problem],
    plans: Mapping[str, Plan | None],
    stop_early: bool = False,
    advance: Advance = ignore,
    with_mistakes: bool = True,
) -> pd.DataFrame:
    """A row for each plan and problem, decoded freely. A plan that has a control's name is applied as that control.

    With `stop_early`, a wrong output is cut once there are enough digits to judge its mistake, or without
    those, at its first wrong digit.
    """
    treatments = {name: Treatment(plan, name if name in CONTROLS else None) for name, plan in plans.items()}
    rows = []
    problems = [problem.in_groups(engine.prompter.group) for problem in problems]
    patience = EVIDENCE - 1 if with_mistakes else 0
    for name, outputs in solve(engine, problems, treatments, patience if stop_early else None, advance).items():
        plan = treatments[name].plan
        nulls = shuffled_kinds(problems, [decoded.output for decoded in outputs])
        for problem, decoded, null in zip(problems, outputs, nulls, strict=True):
            mistake = find_mistake(problem, decoded.output)
            rows.append(
                describe(problem)
                | {"answer": problem.answer, "length": problem.digits, "kind": problem.kind}
                | {"deepest_chain": problem.deepest_chain, "repair": name, "output": decoded.output, "cut": decoded.cut}
                | {"correct": mistake is None, "first_digit": decoded.output.startswith(problem.answer_digits[0])}
                | {"mistake": mistake.kind if mistake else "", "shuffled_mistake": null}
                | {"fallbacks": fallbacks(plan, problem) if plan and plan.repair == "paper" else 0}
                | ({} if stop_early else {"wrote": decoded.text})
            )
    return pd.DataFrame(rows).drop(columns=[] if with_mistakes else ["mistake", "shuffled_mistake"])
