"""The paper's Algorithms 1 and 2, extended to the overflow digit.

For each answer digit, find the deciding column, at depth m. If it generates, add the strength at its two digits on
the top heads for depth m. Otherwise zero the next column on the depth-1 heads. The last digit gets no edit.
"""

from collections.abc import Sequence

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import Layout, Prompt
from carrylens.addition.arithmetic.sampling import stable_hash, uniform_problems
from carrylens.addition.repair.plan import Plan
from carrylens.addition.sums.decoding import Steering, Step
from carrylens.engine.edits import Nudge, Rewrite, last_row_rewrites


def paper_steering(plan: Plan, prompts: Sequence[Prompt], heads: int, shuffle: bool = False) -> Steering:
    """Return the steering of the paper's repair. With `shuffle`, the control: each problem is told the carries of
    another, random one.
    """
    carries = [_carries(prompt.problem, shuffle) for prompt in prompts]

    def edits(step: Step) -> list[Rewrite]:
        nudges = [
            _nudge(plan, index, prompts[row].problem, prompts[row].layout, written, carries[row][written])
            for index, (row, written) in enumerate(zip(step.rows, step.written, strict=True))
            if written < len(carries[row])
        ]
        return last_row_rewrites(nudges, len(step.rows), heads, step.position)

    return Steering(edits, persist=False)


def fallbacks(plan: Plan, problem: Problem) -> int:
    """Return how many of the problem's carries come from a depth that has no heads of its own."""
    carried = [column for column in problem.answer_columns if problem.carries_into(column)]
    return sum((problem.deciding(column) or 0) - column not in plan.carry_heads for column in carried)


def _carries(problem: Problem, shuffle: bool) -> list[bool]:
    source = (
        uniform_problems(problem.width, 1, "tune", stable_hash(str(problem)), group=problem.group)[0]
        if shuffle
        else problem
    )
    return [source.carries_into(column) for column in problem.answer_columns[:-1]]


def _nudge(plan: Plan, row: int, problem: Problem, layout: Layout, written: int, carry: bool) -> Nudge:
    column = problem.answer_columns[written]
    deciding = problem.deciding(column)
    if deciding is None:
        deciding = column + 1
    if carry:
        depth = max(traced for traced in plan.carry_heads if traced <= deciding - column)
        return Nudge(row, plan.carry_heads[depth], layout.column(deciding), plan.strength)
    return Nudge(row, plan.carry_heads[1], layout.column(deciding if plan.ablate == "deciding" else column + 1), None)
