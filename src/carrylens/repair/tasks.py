"""What the pointers are fitted to do: write the answer, or reply to the `blind` repair's questions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from carrylens.arithmetic.problem import OVERFLOW
from carrylens.engine.core import Engine
from carrylens.engine.edits import Rewrite
from carrylens.repair.apply import told_aims
from carrylens.repair.blind import column_questions, overflow_question
from carrylens.repair.lessons import Lesson
from carrylens.repair.pointers import END, Aim
from carrylens.repair.settings import Control


@dataclass(frozen=True)
class Exercise:
    """The aims of a lesson's queries, and their losses under the edits that those aims give."""

    aims: Sequence[Sequence[Aim]]
    losses: Callable[[Sequence[Rewrite]], Annotated[Tensor, "rows queries"]]


Task = Callable[[Lesson], Exercise]


def writing(engine: Engine, control: Control | None = None) -> Task:
    """Cross-entropy of the answer's digits, and after them, of all the tokens that end a number taken together."""
    separators = [engine.prompter.tokenizer.encode(f"1{mark}1", add_special_tokens=False)[-2] for mark in ".,"]
    going_on = torch.tensor([*engine.prompter.digit_tokens, *separators])

    def exercise(lesson: Lesson) -> Exercise:
        rows, queries = lesson.tokens.shape
        lengths = torch.tensor([len(problem.answer) for problem in lesson.problems])
        # -100 is the label that cross_entropy passes over.
        wanted = lesson.tokens.roll(-1, 1).masked_fill(torch.arange(queries) >= lengths[:, None], -100)

        def losses(edits: Sequence[Rewrite]) -> Tensor:
            enter = {lesson.layer: lesson.hidden[:, None]}
            logits = engine.forward(lesson.tokens, lesson.cache, edits, (), enter, queries, lesson.position_ids).logits
            digits = cross_entropy(logits.flatten(0, 1), wanted.flatten().to(logits.device), reduction="none")
            last = logits[torch.arange(rows), lengths]
            ends = last.logsumexp(1) - last.index_fill(1, going_on.to(last.device), -torch.inf).logsumexp(1)
            return digits.cpu().view(rows, queries).scatter(1, lengths[:, None], ends.cpu()[:, None])

        return Exercise([[*told_aims(problem, control), END, END][:queries] for problem in lesson.problems], losses)

    return exercise


def asking(engine: Engine) -> Task:
    """Cross-entropy of each column's own sum, and of the overflow digit, 0 or 1."""

    def exercise(lesson: Lesson) -> Exercise:
        width, aims, wanted = lesson.layout.width, list[Aim](), list[int]()
        for problem in lesson.problems:
            aims += [*column_questions(width), overflow_question(problem.passes)]
            wanted += [problem.digit(column, False) for column in range(width)] + [problem.carries_into(OVERFLOW)]
        tokens, positions, hidden = (
            part[:, :1].repeat_interleave(width + 1, 0) for part in (lesson.tokens, lesson.position_ids, lesson.hidden)
        )

        def losses(edits: Sequence[Rewrite]) -> Tensor:
            logits = engine.forward(
                tokens, lesson.cache, edits, (), {lesson.layer: hidden[:, None]}, 1, positions
            ).logits[:, 0]
            labels = torch.tensor([engine.prompter.digit_tokens[digit] for digit in wanted], device=logits.device)
            return cross_entropy(logits, labels, reduction="none").cpu()[:, None]

        return Exercise([[aim] for aim in aims], losses)

    return exercise
