"""What the pointers are fitted to do: write the answer, or reply to the `blind` repair's questions."""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from carrylens.arithmetic.problem import OVERFLOW
from carrylens.repair.apply import told_aims
from carrylens.repair.batches import Batch
from carrylens.repair.blind import column_questions, overflow_question
from carrylens.repair.pointers import END, Aim, Pointing
from carrylens.repair.settings import Control
from carrylens.sums.engine import SumEngine


def writing_loss(engine: SumEngine, control: Control | None, batch: Batch, pointing: Pointing) -> Annotated[Tensor, ""]:
    """Cross-entropy of the answer's digits, and after them, of all the tokens that end a number taken together."""
    separators = [engine.tokenizer.encode(f"1{mark}1", add_special_tokens=False)[-2] for mark in ".,"]
    going_on = torch.tensor([*engine.prompter.digit_tokens, *separators])
    rows, queries = batch.tokens.shape
    lengths = torch.tensor([len(problem.answer) for problem in batch.problems])
    # -100 is the label that cross_entropy passes over.
    wanted = batch.tokens.roll(-1, 1).masked_fill(torch.arange(queries) >= lengths[:, None], -100)
    aims = [[*told_aims(problem, control), END, END][:queries] for problem in batch.problems]
    edits = pointing.edits(batch.layout, aims, batch.cache.length + queries - 1, batch.layer)
    enter = {batch.layer: batch.hidden[:, None]}
    logits = engine.forward(batch.tokens, batch.cache, edits, (), enter, queries, batch.position_ids).logits
    digits = cross_entropy(logits.flatten(0, 1), wanted.flatten().to(logits.device), reduction="none")
    last = logits[torch.arange(rows), lengths]
    ends = last.logsumexp(1) - last.index_fill(1, going_on.to(last.device), -torch.inf).logsumexp(1)
    return digits.cpu().view(rows, queries).scatter(1, lengths[:, None], ends.cpu()[:, None]).mean()


def asking_loss(engine: SumEngine, batch: Batch, pointing: Pointing) -> Annotated[Tensor, ""]:
    """Cross-entropy of each column's own sum, and of the overflow digit, 0 or 1."""
    width, aims, wanted = batch.layout.width, list[Aim](), list[int]()
    for problem in batch.problems:
        aims += [*column_questions(width), overflow_question(problem.passes)]
        wanted += [problem.digit(column, False) for column in range(width)] + [problem.carries_into(OVERFLOW)]
    tokens, positions, hidden = (
        part[:, :1].repeat_interleave(width + 1, 0) for part in (batch.tokens, batch.position_ids, batch.hidden)
    )
    edits = pointing.edits(batch.layout, [[aim] for aim in aims], batch.cache.length, batch.layer)
    logits = engine.forward(tokens, batch.cache, edits, (), {batch.layer: hidden[:, None]}, 1, positions).logits[:, 0]
    labels = torch.tensor([engine.prompter.digit_tokens[digit] for digit in wanted], device=logits.device)
    return cross_entropy(logits, labels).cpu()
