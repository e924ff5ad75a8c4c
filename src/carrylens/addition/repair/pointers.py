"""Pointing heads at columns: the edits of `redirect`, `guided` and `blind`.

Nothing here sees a problem. It works from a layout and from aims, which name columns and hold no digit's value.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import OVERFLOW, SIDES, next_deciding
from carrylens.addition.arithmetic.prompts import Layout
from carrylens.addition.repair.plan import ROLES, SLOTS, Plan, Pointers
from carrylens.addition.sums.decoding import Steering, Step
from carrylens.addition.sums.engine import SumEngine
from carrylens.engine.edits import Rewrite
from carrylens.sites import Head

Strengths = Annotated[Tensor, "roles layers heads slots"]
QueryStrengths = Annotated[Tensor, "rows queries layers heads slots"]


class Aim(NamedTuple):
    """What one query is doing, and the columns that its pointers go to."""

    role: str
    column: int | None = None
    deciding: int | None = None


END = Aim("end")


def answer_aims(passes: list[bool], length: int) -> list[Aim]:
    """Return an aim for each digit of an answer of so many digits."""
    return [
        Aim("overflow" if column == OVERFLOW else "digit", column, next_deciding(passes, column))
        for column in range(len(passes) - length, len(passes))
    ]


@dataclass(frozen=True)
class Pointing:
    strengths: Strengths
    layers: Sequence[int]
    isolate: bool

    @classmethod
    def of(cls, plan: Plan, engine: SumEngine) -> "Pointing":
        layers = sorted({head.layer for head in plan.heads})
        return cls(to_strengths(plan.pointers, engine), layers, plan.isolate)

    def hide_digits(self, layout: Layout, first: int, last: int, from_layer: int = 0) -> list[Rewrite]:
        """Return the edits of isolation, for the queries from `first` to `last`: a digit is seen by no token but
        itself.

        A digit's keys and values then depend on no other digit, and neither the number of digits nor a misaligned
        look can disturb a step. The prompt's last token counts as a digit, since it writes one.
        """
        if not self.isolate:
            return []
        visible = torch.ones(last + 1)
        visible[[at for at in (*layout.x, *layout.y) if at <= last]] = 0
        visible[layout.length - 1 :] = 0
        scale = visible.maximum(torch.eye(last + 1)[first:])[None, None]
        return [Rewrite(layer, last, scale, renormalise=True) for layer in range(from_layer, self.strengths.shape[1])]

    def of_queries(self, aims: Sequence[Sequence[Aim]]) -> QueryStrengths:
        return self.strengths[torch.tensor([[ROLES.index(aim.role) for aim in row] for row in aims])]

    def edits(
        self,
        layout: Layout,
        aims: Sequence[Sequence[Aim]],
        last: int,
        from_layer: int = 0,
        of_queries: QueryStrengths | None = None,
    ) -> list[Rewrite]:
        """Return the rewrites for `aims[row][query]`, whose last query stands at position `last`."""
        by_layer = (self.of_queries(aims) if of_queries is None else of_queries).unbind(2)
        keys = torch.tensor([[_keys(layout, aim) for aim in row] for row in aims])
        targets = (keys[..., None] == torch.arange(last + 1)).float()
        edits = self.hide_digits(layout, last + 1 - len(aims[0]), last, from_layer)
        for layer in self.layers:
            strengths = by_layer[layer]
            scale = 1 + strengths[..., :1].transpose(1, 2)
            edits.append(Rewrite(layer, last, scale, torch.einsum("rqhs,rqsk->rhqk", strengths[..., 1:], targets)))
        return edits

    def steering(self, layout: Layout, aims: Sequence[Sequence[Aim]]) -> Steering:
        """Follow `aims[row][digit]`, then aim at the end."""

        def edits(step: Step) -> list[Rewrite]:
            due = zip(step.rows, step.written, strict=True)
            return self.edits(
                layout, [aims[row][written : written + 1] or [END] for row, written in due], step.position
            )

        return Steering(edits)


def digit_positions(layout: Layout, total: int, gap: Callable[[], int] = lambda: 0) -> Annotated[Tensor, "total"]:
    """Return position ids for a prompt and its answer, with a `gap` from each digit of a number to the next.

    Without gaps the digits are stacked, and every sum takes the positions of a one-digit sum. An isolated digit's
    value otherwise varies with its position about half as much as with the digit itself.
    """
    steps = torch.ones(total, dtype=torch.long)
    for position in (*layout.x[1:], *layout.y[1:], *range(layout.length + 1, total)):
        steps[position] = gap()
    return steps.cumsum(0) - 1


def _keys(layout: Layout, aim: Aim) -> list[int]:
    """Return a token for each slot after `own`; -1 where there is no such digit."""
    found = [layout.position(side, column) for column in (aim.column, aim.deciding) for side in SIDES]
    return [*(-1 if at is None else at for at in found), 0]


def to_strengths(pointers: Pointers, engine: SumEngine) -> Strengths:
    strengths = torch.zeros(len(ROLES), engine.layers, engine.heads, len(SLOTS))
    for role, heads in pointers.items():
        for head, weights in heads.items():
            strengths[ROLES.index(role), head.layer, head.head] = torch.tensor(weights)
    return strengths


def to_pointers(strengths: Strengths, roles: Iterable[str]) -> Pointers:
    """Return the pointers of only the heads that are edited, to four decimals."""
    return {
        role: {
            Head(layer, head): tuple(round(w, 4) for w in strengths[ROLES.index(role), layer, head].tolist())
            for layer, head in strengths[ROLES.index(role)].any(-1).nonzero().tolist()
        }
        for role in roles
    }


# For `aims[row][question]`, whether the model's next token is the given digit.
Ask = Callable[[Sequence[Sequence[Aim]], int], list[list[bool]]]


def column_questions(width: int) -> list[Aim]:
    return [Aim("ask column", column) for column in range(width)]


def overflow_question(passes: list[bool], column: int = OVERFLOW) -> Aim:
    return Aim("ask overflow", None, next_deciding(passes, column))


def blind_aims(rows: int, width: int, ask: Ask) -> list[list[Aim]]:
    passes = ask([column_questions(width)] * rows, 9)
    overflows = ask([[overflow_question(row)] for row in passes], 1)
    return [answer_aims(row, width + overflow) for row, (overflow,) in zip(passes, overflows, strict=True)]
