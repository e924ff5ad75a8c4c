"""The problems that pointers are fitted on, recorded once up to the lowest pointed layer."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import Layout
from carrylens.arithmetic.sampling import close_calls
from carrylens.batching import even_chunks, grouped
from carrylens.engine.cache import Cache
from carrylens.repair.pointers import Pointing
from carrylens.repair.settings import LONGEST_FITTED, Calibration
from carrylens.sums.engine import SumEngine

_BATCH = 8
_WIDTHS = (LONGEST_FITTED, 10, 8, LONGEST_FITTED, 11, 5, 9)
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
        self._engine, self._settings, self._pointing = engine, settings, pointing
        self._problems = draw_problems(engine, settings)
        self._recorded: dict[int, Batch] = {}

    def for_step(self, step: int) -> Batch:
        """Each epoch has an order of its own, which depends on nothing but the seed."""
        epoch, place = divmod(step, len(self._problems))
        order = list(range(len(self._problems)))
        random.Random(f"order {self._settings.seed} {epoch}").shuffle(order)
        if order[place] not in self._recorded:
            self._recorded[order[place]] = self._record(self._problems[order[place]])
        return self._recorded[order[place]]

    def parts_of(self, batch: Batch) -> Iterator[tuple[Batch, float]]:
        """Each with its share of the rows. There are several once the memory has run out."""
        for rows in even_chunks(range(len(batch.problems)), self._engine.budget.most_rows):
            if len(rows) == len(batch.problems):
                yield batch, 1.0
                continue
            parts = (part[rows] for part in (batch.tokens, batch.position_ids, batch.hidden))
            problems = [batch.problems[row] for row in rows]
            yield (
                Batch(problems, batch.layout, batch.layer, batch.cache.select(rows), *parts),
                len(rows) / len(batch.problems),
            )

    def is_new(self, step: int) -> bool:
        return step < len(self._problems)

    def _record(self, problems: Sequence[Problem]) -> Batch:
        engine, layer = self._engine, self._pointing.layers[0]
        prompts = [engine.prompter.prompt(problem) for problem in problems]
        layout = prompts[0].layout
        tokens, cache = engine.start(prompts)
        # An answer without an overflow digit is filled up with a token that no loss reads.
        answers = [[*engine.prompter.answer_tokens(problem), 0][: layout.width + 1] for problem in problems]
        tokens = torch.cat([tokens, torch.tensor(answers)], 1)
        total, queries = layout.length + layout.width + 1, layout.width + 2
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
        """Random gaps between digits, so that the fit meets the distances of long numbers on short ones."""
        rng = random.Random(f"gaps {problem}")
        steps = torch.ones(total, dtype=torch.long)
        longest_gap = round(4 * (self._settings.spread - 1) * rng.random() ** 2)
        for position in (*layout.x[1:], *layout.y[1:], *range(layout.length + 1, total)):
            steps[position] += rng.randint(0, longest_gap) if rng.random() < 0.5 else 0
        context = self._engine.prompter.context
        return steps.cumsum(0) - 1 if context is None or steps.sum() <= context else torch.arange(total)


def draw_problems(engine: SumEngine, settings: Calibration) -> list[list[Problem]]:
    rng = random.Random(f"widths {settings.seed}")
    shapes = []
    for index in range(-(-settings.problems // _BATCH)):
        width = _WIDTHS[index % len(_WIDTHS)]
        other = rng.randint(1, width - 1) if index % _EVERY_UNEQUAL == _EVERY_UNEQUAL - 1 else width
        shapes.append((width, other) if index // _EVERY_UNEQUAL % 2 else (other, width))
    batches = []
    for x_width, y_width in sorted(set(shapes)):
        problems = close_calls(x_width, y_width, _BATCH * shapes.count((x_width, y_width)), "tune", settings.seed)
        for indices in grouped(problems, lambda problem: engine.prompter.prompt(problem).layout).values():
            batches += [[problems[i] for i in indices[at : at + _BATCH]] for at in range(0, len(indices), _BATCH)]
    return batches
