"""The problems that pointers are fitted on, recorded once up to the lowest pointed layer."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import Layout
from carrylens.addition.arithmetic.sampling import close_calls
from carrylens.addition.repair.pointers import Pointing, digit_positions
from carrylens.addition.repair.settings import Calibration
from carrylens.addition.sums.engine import SumEngine
from carrylens.batching import even_chunks, grouped
from carrylens.engine.cache import Cache

# A batch of the longest problems has so many columns.
_COLUMNS = 192
# In twelfths of the longest.
_WIDTHS = (12, 10, 8, 10, 11, 3, 9)
_EVERY_UNEQUAL = 4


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
