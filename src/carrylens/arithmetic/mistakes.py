"""What kind of mistake an output is, judged at its first wrong digit."""

import random
from dataclasses import dataclass
from itertools import product

from carrylens.arithmetic.problem import OVERFLOW, Problem, State

KINDS = ("missing carry", "extra carry", "misalignment", "column sum", "wrong length", "no number")
# One digit fits some shift by chance, so a shift must explain this many in a row.
EVIDENCE = 3
_SHIFTS = [shift for shift in product(range(-2, 3), repeat=2) if shift != (0, 0)]


@dataclass(frozen=True)
class Mistake:
    """`index` counts the output's characters from zero."""

    kind: str
    index: int


def find_mistake(problem: Problem, output: str) -> Mistake | None:
    """None if `output` is the answer."""
    answer = problem.answer
    if output == answer:
        return None
    if not output:
        return Mistake("no number", 0)
    index = next((i for i, (a, b) in enumerate(zip(answer, output, strict=False)) if a != b), None)
    if index is None:
        return Mistake("wrong length", min(len(answer), len(output)))
    if problem.negative:
        if index == 0:
            return Mistake("column sum", 0)
        unsigned = find_mistake(Problem(problem.y, problem.x, "-"), output[1:])
        assert unsigned is not None
        return Mistake(unsigned.kind, unsigned.index + 1)
    return Mistake(_kind(problem, problem.answer_columns[index], output[index:], index == 0), index)


def shuffled_mistake(problem: Problem, output: str) -> Mistake | None:
    """The null for the misalignment rule: the same judgement with the digits shuffled from the first wrong one on."""
    mistake = find_mistake(problem, output)
    if mistake is None:
        return None
    rest = list(output[mistake.index :])
    random.Random(f"{problem}={output}").shuffle(rest)
    return find_mistake(problem, output[: mistake.index] + "".join(rest))


def _kind(problem: Problem, column: int, rest: str, first: bool) -> str:
    carried = problem.carries_into(column)
    # A wrong overflow moves every digit by one place, which must not be taken for a shifted operand.
    if first and problem.op == "+":
        passes = problem.states[0] is State.PASSES
        if column == OVERFLOW and passes and rest[0] == "9":
            return "missing carry"
        if column == 0 and passes and rest[:2] == "10":
            return "extra carry"
    if len(rest) >= EVIDENCE and any(_shifted(problem, column, *shift) == rest[:EVIDENCE] for shift in _SHIFTS):
        return "misalignment"
    if column != OVERFLOW and rest[0] == str(problem.digit(column, not carried)):
        return "missing carry" if carried else "extra carry"
    return "column sum"


def _shifted(problem: Problem, column: int, x_shift: int, y_shift: int) -> str:
    """The digits from `column` on, had each operand been read that many columns too far to the right."""

    def window(side: int, shift: int) -> int:
        columns = range(column + shift, column + shift + EVIDENCE + 1)
        return int("".join(str(problem.columns[at][side]) if 0 <= at < problem.width else "0" for at in columns))

    x, y = window(0, x_shift), window(1, y_shift)
    total = (x + y if problem.op == "+" else x - y) % 10 ** (EVIDENCE + 1)
    return str(total // 10).zfill(EVIDENCE)
