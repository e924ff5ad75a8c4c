"""Reading what a model wrote as a sum's answer, and naming its mistake."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, product

import pandas as pd

from carrylens.addition.arithmetic.problem import OVERFLOW, Problem

# What a chat model puts before a number: bold type, mathematics, a box.
_OPENING = r" {0,2}(?:(?:\*\*?|\$\$?|\\[(\[]|\\(?:boxed|text|textbf|mathbf)\{) ?){0,3}"
_NUMBER = re.compile(rf" *{_OPENING}(-?)([0-9]{{1,3}}(?:,[0-9]{{3}})+(?![0-9])|[0-9]+)(\.[0-9]+)?")
# Text that more tokens could still turn into a number, or into another number. A minus sign may come in three bytes.
_UNFINISHED = re.compile(
    _OPENING
    + r"(?:\\[a-z]{0,6}|\ufffd{1,2}|-?(?:[0-9]+(?:\.[0-9]*)?|[0-9]{1,3}(?:,[0-9]{3})*(?:,[0-9]{0,2}|\{,?|\.[0-9]*)?)?)"
)
KINDS = ("missing carry", "extra carry", "copying", "misalignment", "unexplained", "wrong length", "no number")
# One digit fits some shift by chance, so a shift must explain this many in a row.
EVIDENCE = 3
_DONORS_TRIED = 10
_SHIFTS = [shift for shift in product(range(-2, 3), repeat=2) if shift != (0, 0)]


def read_output(text: str) -> str:
    """Return the number at the start of `text`, without separators: `1,053.` is `1053`. Empty if there is none."""
    match = _NUMBER.match(_plain(text))
    return "" if match is None else match[1] + match[2].replace(",", "") + (match[3] or "")


def is_finished(text: str) -> bool:
    """Say whether the number is settled, whatever follows. `603.` is not: a 5 may come next."""
    return _UNFINISHED.fullmatch(_plain(text)) is None


def _plain(text: str) -> str:
    return text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-")


def written_digits(text: str) -> str:
    return re.sub(r"[^0-9]", "", text)


def cannot_become(text: str, answer: str) -> bool:
    """Say whether no continuation of the unfinished `text` reads as `answer`."""
    digits = written_digits(text)
    wanted = written_digits(answer)
    return not wanted.startswith(digits) and read_output(text) != answer


@dataclass(frozen=True)
class Mistake:
    """The first place at which an output goes wrong, and its kind.

    `index` counts the output's characters from zero.
    """

    kind: str
    index: int


def find_mistake(problem: Problem, output: str) -> Mistake | None:
    """Name the mistake, or return None if `output` is the answer.

    It is judged digit by digit, whatever a token holds.
    """
    answer = problem.answer
    problem = problem.in_groups(1)
    if output == answer:
        return None
    if not output:
        return Mistake("no number", 0)
    index = next((i for i, (a, b) in enumerate(zip(answer, output, strict=False)) if a != b), None)
    if index is None:
        return Mistake("wrong length", min(len(answer), len(output)))
    if problem.negative:
        if index == 0:
            return Mistake("unexplained", 0)
        unsigned = find_mistake(Problem(problem.y, problem.x, "-"), output[1:])
        assert unsigned is not None
        return Mistake(unsigned.kind, unsigned.index + 1)
    if _copies(problem, output, index):
        return Mistake("copying", index)
    if kind := _leading_carry(problem, output[: index + EVIDENCE]):
        return Mistake(kind, index)
    return Mistake(_kind(problem, problem.answer_columns[index], output[index:]), index)


def with_mistakes(answers: pd.DataFrame) -> pd.DataFrame:
    """Return a table of answers with each one's `mistake` by today's rules, whichever release stored it.

    That is empty for a right answer. A wrong one's `shuffled_mistake` is the kind that another's wrong digits get.
    """
    operands = zip(answers["x"], answers["y"], answers["op"], strict=True)
    problems = pd.Series([Problem(int(x), int(y), op) for x, y, op in operands], answers.index)
    mistakes = map(find_mistake, problems, answers["output"])
    rows = answers.assign(mistake=[each.kind if each else "" for each in mistakes], shuffled_mistake="")
    for _, wrong in rows[~rows["correct"]].groupby("length"):
        rows.loc[wrong.index, "shuffled_mistake"] = shuffled_kinds(list(problems[wrong.index]), list(wrong["output"]))
    return rows


def shuffled_kinds(problems: Sequence[Problem], outputs: Sequence[str]) -> list[str]:
    """Return the null for copying and misalignment: each wrong output, from its first wrong digit on, gets another's
    digits.

    The kind is empty for a right output, and where no other fits.
    """
    mistakes = [find_mistake(problem, output) for problem, output in zip(problems, outputs, strict=True)]
    wrong = [(row, mistake.index) for row, mistake in enumerate(mistakes) if mistake]
    kinds = [""] * len(problems)
    for place, (row, index) in enumerate(wrong):
        others = (wrong[(place + step) % len(wrong)] for step in range(1, min(len(wrong), _DONORS_TRIED)))
        for other, start in others:
            mistake = find_mistake(problems[row], outputs[row][:index] + outputs[other][start:])
            if mistake and mistake.index == index:
                kinds[row] = mistake.kind
                break
    return kinds


def _copies(problem: Problem, output: str, index: int) -> bool:
    """Say whether it is an operand, or goes on as one from the wrong digit, counted from the answer's start or its end.

    Beside zeros of the other operand, a lost carry would look the same.
    """
    for own, other in permutations(str(each).zfill(problem.width) for each in (problem.x, problem.y)):
        for start in {index, index - (len(problem.answer) - problem.width)} - {-1}:
            window = slice(start, start + EVIDENCE)
            is_long_enough = len(own[window]) == EVIDENCE or output == own
            if output[index:].startswith(own[window]) and is_long_enough and len(other[window].replace("0", "")) > 1:
                return True
    return False


def _leading_carry(problem: Problem, start: str) -> str | None:
    """A lost or invented leading digit moves all the others by one place, which is no shifted operand."""
    answer = problem.answer
    first = problem.answer_columns[0]
    passes = problem.op == "+" and problem.passes[0]
    if first == OVERFLOW:
        return "missing carry" if answer[1:].startswith(start) or (passes and start[0] == "9") else None
    carried = problem.carries_into(first - 1)
    invented = start[0] == str(problem.digit(first - 1, not carried)) and answer.startswith(start[1:] or "?")
    if invented or (passes and start[:2] == "10"):
        return "missing carry" if carried else "extra carry"
    return None


def _kind(problem: Problem, column: int, rest: str) -> str:
    carried = problem.carries_into(column)
    # Beside zeros or nines, a shifted operand gives the very digits that a lost carry does.
    columns = range(column, min(column + EVIDENCE, problem.width))
    is_one_carry = rest[:EVIDENCE] == "".join(str(problem.digit(at, not carried)) for at in columns)
    if not is_one_carry and any(_shifted(problem, column, shifts) == rest[:EVIDENCE] for shifts in _SHIFTS):
        return "misalignment"
    if rest[0] == str(problem.digit(column, not carried)):
        return "missing carry" if carried else "extra carry"
    return "unexplained"


def _shifted(problem: Problem, column: int, shifts: tuple[int, ...]) -> str | None:
    """Return the digits from `column` on, had x and y been read that many columns too far to the right."""
    windows = [range(column + shift, column + shift + EVIDENCE + 1) for shift in shifts]
    # Beyond an operand's ends there are only zeros, which would explain any run of zeros.
    if any(window[0] < OVERFLOW or window[-2] >= problem.width for window in windows):
        return None
    x, y = (
        int("".join(str(problem.columns[at][side]) if 0 <= at < problem.width else "0" for at in window))
        for side, window in enumerate(windows)
    )
    total = (x + y if problem.op == "+" else x - y) % 10 ** (EVIDENCE + 1)
    return str(total // 10).zfill(EVIDENCE)
