"""Digits of answers that the model is about to write, recorded once, with the right digits before each."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.arithmetic.interchange import Digit
from carrylens.arithmetic.rows import describe_chain
from carrylens.engine.core import Tokens
from carrylens.engine.edits import Patch
from carrylens.engine.held import Held, Spot, Vectors, setting
from carrylens.heads import Head
from carrylens.sites import Component
from carrylens.sums.engine import SumEngine
from carrylens.variables.subspace import Directions

Coordinates = Annotated[Tensor, "digits rank"]


class Writing:
    """The `zeroed` heads are so from the last token of each prompt on."""

    def __init__(
        self, engine: SumEngine, digits: Sequence[Digit], parts: Sequence[Component], zeroed: Sequence[Head] = ()
    ) -> None:
        self._engine = engine
        self.digits = digits
        self.spots = [Spot(text := text_before(engine, digit), len(text) - 1) for digit in digits]
        prompts = [engine.prompter.prompt(problem).tokens for problem in {digit.problem for digit in digits}]
        starts = [Spot(text, len(text) - 1) for text in prompts if zeroed]
        self.held = Held.record(engine, [*self.spots, *starts], parts, [Component("head", *head) for head in zeroed])

    def coordinates(self, directions: Directions) -> Coordinates:
        return self.held.activations(self.spots, directions.part) @ torch.tensor(directions.basis)

    def written(self, given: Sequence[tuple[Directions, Coordinates]] = (), rows: Sequence[int] = ()) -> list[int]:
        """The value of each digit, or of those in `rows`, once these subspaces have these coordinates, set in turn.

        It is -1 for any other token.
        """
        engine = self._engine
        states: list[tuple[Component, Vectors, Tensor]] = []
        for directions, coordinates in given:
            basis = torch.tensor(directions.basis)
            states.append((directions.part, coordinates @ basis.T, basis))

        def editing(batch: list[int], position: int) -> list[Patch]:
            return [setting(engine, part, position, state[batch], basis) for part, state, basis in states]

        spots = [self.spots[row] for row in rows] or self.spots
        values = {token: value for value, token in enumerate(engine.prompter.digit_tokens)}
        tokens = self.held.under(engine, spots, editing, lambda logits, _: logits.argmax(1))
        return [values.get(token, -1) for token in tokens.tolist()]


def text_before(engine: SumEngine, digit: Digit) -> Tokens:
    return (*engine.prompter.prompt(digit.problem).tokens, *digit.tokens_before(engine.prompter))


def describe_digit(digit: Digit) -> dict[str, Any]:
    """Columns count from 1 here, as on a page."""
    return describe_chain(digit.problem) | {"column": digit.column + 1}
