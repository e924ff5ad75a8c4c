"""What the pointers are fitted to do: write the answer, or reply to the `blind` repair's questions."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import OVERFLOW, Problem, State
from carrylens.addition.repair.apply import under_control
from carrylens.addition.repair.batches import Batch
from carrylens.addition.repair.pointers import (
    END,
    Aim,
    Pointing,
    QueryStrengths,
    answer_aims,
    column_questions,
    overflow_question,
)
from carrylens.addition.repair.settings import Control
from carrylens.addition.sums.engine import SumEngine

# In place of a wanted token: any token that ends a number will do, or nothing is asked of the query.
ENDING = -1
UNSCORED = -2
# A carry is hardest to judge where the deciding column comes to 8 or 10.
_CLOSE_SUMS = (8, 10)
_SHARE_CLOSE = 0.3
_COLUMNS_BETWEEN_OVERFLOW_QUESTIONS = 3


@dataclass(frozen=True)
class Lesson:
    """One step's queries, where each is aimed, and the token that it should write."""

    engine: SumEngine
    batch: Batch
    aims: list[list[Aim]]
    wanted: Annotated[Tensor, "rows queries"]

    def losses(self, pointing: Pointing, strengths: QueryStrengths) -> Annotated[Tensor, "rows queries"]:
        """Return the cross-entropy, in which all the tokens that end a number count as one."""
        engine = self.engine
        batch = self.batch
        queries = self.wanted.shape[1]
        edits = pointing.edits(batch.layout, self.aims, batch.cache.length + queries - 1, batch.layer, strengths)
        enter = {batch.layer: batch.hidden[:, None]}
        logits = engine.forward(batch.tokens, batch.cache, edits, (), enter, queries, batch.position_ids).logits
        wanted = self.wanted.to(logits.device)
        log_shares = logits.log_softmax(-1)
        separators = [engine.tokenizer.encode(f"1{mark}1", add_special_tokens=False)[-2] for mark in ".,"]
        going_on = torch.tensor([*engine.prompter.digit_tokens, *separators], device=logits.device)
        right = log_shares.gather(2, wanted.clamp_min(0)[..., None])[..., 0].cpu()
        ends = log_shares[wanted == ENDING].index_fill(1, going_on, -torch.inf).logsumexp(1).cpu()
        return -right.masked_scatter(self.wanted == ENDING, ends) * (self.wanted != UNSCORED)


def writing(engine: SumEngine, control: Control | None, isolate: bool, batch: Batch, step: int) -> Lesson:
    """Return the answer's digits, and then its end."""
    queries = batch.tokens.shape[1]
    aims = []
    wanted = []
    if isolate and batch.layout.width > 1:
        # A first digit follows no digit, and is too rare to be learnt unless the second query writes one too.
        batch = _with_queries(batch, lambda part: part[:, [0, 0, *range(2, queries)]])
    for problem in batch.problems:
        own = answer_aims(problem.passes, len(problem.answer))
        if isolate:
            rng = random.Random(f"columns {step} {problem}")
            own = [_at_other_columns(aim, problem, rng) for aim in own]
        aims.append([*under_control(own, problem, control), END, END][:queries])
        wanted.append([*(_right_token(engine, problem, aim) for aim in own), ENDING, UNSCORED][:queries])
    return Lesson(engine, batch, aims, torch.tensor(wanted))


def asking(engine: SumEngine, batch: Batch, _step: int) -> Lesson:
    """Return each column's own sum, and whether a carry, 0 or 1, comes out of a few columns. A question is a row."""
    width = batch.layout.width
    aims = []
    wanted = []
    for problem in batch.problems:
        carried_into = range(OVERFLOW, width - 1, _COLUMNS_BETWEEN_OVERFLOW_QUESTIONS)
        own = [*column_questions(width), *(overflow_question(problem.passes, at) for at in carried_into)]
        aims += [[aim] for aim in own]
        wanted += [[_right_token(engine, problem, aim)] for aim in own]
    questions = _with_queries(batch, lambda part: part[:, :1].repeat_interleave(len(aims) // len(part), 0))
    return Lesson(engine, questions, aims, torch.tensor(wanted))


def _with_queries(batch: Batch, chosen: Callable[[Tensor], Tensor]) -> Batch:
    return replace(
        batch, tokens=chosen(batch.tokens), position_ids=chosen(batch.position_ids), hidden=chosen(batch.hidden)
    )


def _at_other_columns(aim: Aim, problem: Problem, rng: random.Random) -> Aim:
    """An isolated digit knows nothing of its neighbours, so any two columns of a recorded sum make a new example."""
    if aim.role != "digit":
        return aim
    column = rng.randrange(problem.width)
    others = [at for at, passes in enumerate(problem.passes) if at != column and not passes]
    if aim.deciding is None or not others:
        return Aim(aim.role, column)
    close = [at for at in others if sum(problem.columns[at]) in _CLOSE_SUMS]
    return Aim(aim.role, column, rng.choice(close if close and rng.random() < _SHARE_CLOSE else others))


def _right_token(engine: SumEngine, problem: Problem, aim: Aim) -> int:
    carry = aim.deciding is not None and problem.states[aim.deciding] is State.GENERATES
    return engine.prompter.digit_tokens[problem.digit(OVERFLOW if aim.column is None else aim.column, carry)]
