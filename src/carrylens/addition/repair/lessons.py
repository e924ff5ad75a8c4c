"""What the pointers are fitted to do, and the recorded problems that they are fitted on."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import OVERFLOW, Problem, State
from carrylens.addition.arithmetic.prompts import Layout
from carrylens.addition.arithmetic.sampling import close_calls
from carrylens.addition.repair.apply import under_control
from carrylens.addition.repair.plan import Calibration, Control
from carrylens.addition.repair.pointers import (
    END,
    Aim,
    Pointing,
    QueryStrengths,
    answer_aims,
    column_questions,
    digit_positions,
    overflow_question,
)
from carrylens.addition.sums.engine import SumEngine
from carrylens.batching import even_chunks, grouped
from carrylens.engine.cache import Cache


@dataclass(frozen=True)
class Batch:
    """A batch of one layout. Its queries are the prompt's last token and the answer's digits."""

    problems: Sequence[Problem]
    layout: Layout
    layer: int
    cache: Cache
    tokens: Annotated[Tensor, "rows queries"]
    position_ids: Annotated[Tensor, "rows queries"]
    hidden: Annotated[Tensor, "rows queries hidden"]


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


# A batch of the longest problems has so many columns.
_COLUMNS = 192
# In twelfths of the longest.
_WIDTHS = (12, 10, 8, 10, 11, 3, 9)
_EVERY_UNEQUAL = 4


class Batches:
    """Batches of problems from the tuning set, each recorded when it is first wanted."""

    def __init__(self, engine: SumEngine, settings: Calibration, pointing: Pointing) -> None:
        self._engine = engine
        self._settings = settings
        self._pointing = pointing
        self.layer = pointing.layers[0]
        self._problems = draw_problems(engine, settings)
        self._recorded: dict[int, Batch] = {}

    def parts_for(self, step: int) -> Iterator[Batch]:
        """Yield the step's batch, in several parts once the memory has run out."""
        if (number := self._number(step)) not in self._recorded:
            self._recorded[number] = self._record(self._problems[number])
        batch = self._recorded[number]
        for rows in even_chunks(range(len(batch.problems)), self._engine.budget.most_rows):
            if len(rows) == len(batch.problems):
                yield batch
                continue
            parts = (part[rows] for part in (batch.tokens, batch.position_ids, batch.hidden))
            problems = [batch.problems[row] for row in rows]
            yield Batch(problems, batch.layout, batch.layer, batch.cache.select(rows), *parts)

    def is_new(self, step: int) -> bool:
        return step < len(self._problems) and self._number(step) not in self._recorded

    def _number(self, step: int) -> int:
        """Each epoch has an order of its own, which depends on nothing but the seed."""
        epoch, place = divmod(step, count := len(self._problems))
        return random.Random(f"order {self._settings.seed} {epoch}").sample(range(count), count)[place]

    def _record(self, problems: Sequence[Problem]) -> Batch:
        engine = self._engine
        layer = self.layer
        prompts = [engine.prompter.prompt(problem) for problem in problems]
        layout = prompts[0].layout
        tokens, cache = engine.start(prompts)
        # An answer without an overflow digit is filled up with a token that no loss reads.
        answers = [[*engine.prompter.answer_tokens(problem), 0][: layout.width + 1] for problem in problems]
        tokens = torch.cat([tokens, torch.tensor(answers)], 1)
        total = layout.length + layout.width + 1
        queries = layout.width + 2
        positions = torch.stack([self._positions(problem, layout, total) for problem in problems])[:, cache.length :]
        hiding = self._pointing.hide_digits(layout, layout.start, total - 1)
        run = engine.forward(tokens, cache, hiding, [("residual", layer)], position_ids=positions)
        return Batch(
            problems,
            layout,
            layer,
            run.cache.before(layout.length - 1).from_layer(layer),
            tokens[:, -queries:],
            positions[:, -queries:],
            run.residual(layer)[:, -queries:].clone(),
        )

    def _positions(self, problem: Problem, layout: Layout, total: int) -> Annotated[Tensor, "tokens"]:
        """With a spread, random gaps let the fit meet the distances of long numbers on short ones."""
        if self._settings.stacked:
            return digit_positions(layout, total)
        rng = random.Random(f"gaps {problem}")
        context = self._engine.prompter.context
        longest = round(4 * ((self._settings.spread or 1) - 1) * rng.random() ** 2)

        def step() -> int:
            gap = rng.randint(0, longest)
            return 1 + gap if rng.random() < 0.5 else 1

        spread = digit_positions(layout, total, step)
        return spread if context is None or spread[-1] < context else torch.arange(total)


def draw_problems(engine: SumEngine, settings: Calibration) -> list[list[Problem]]:
    rng = random.Random(f"widths {settings.seed}")
    shapes = []
    rows = _COLUMNS // settings.longest_fitted
    for index in range(-(-settings.problems // rows)):
        width = _WIDTHS[index % len(_WIDTHS)] * settings.longest_fitted // max(_WIDTHS)
        other = rng.randint(1, width - 1) if index % _EVERY_UNEQUAL == _EVERY_UNEQUAL - 1 else width
        shapes.append((width, other) if index // _EVERY_UNEQUAL % 2 else (other, width))
    batches = []
    for x_width, y_width in sorted(set(shapes)):
        problems = close_calls(x_width, y_width, rows * shapes.count((x_width, y_width)), "tune", settings.seed)
        for indices in grouped(problems, lambda problem: engine.prompter.prompt(problem).layout).values():
            batches += [[problems[i] for i in indices[at : at + rows]] for at in range(0, len(indices), rows)]
    return batches
