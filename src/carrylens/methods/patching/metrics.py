"""What a patch is measured by.

A pair with answers of several tokens takes several rows of a batch. A metric gives each row its part, and a pair's
figure is the sum of its rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import torch
from torch import Tensor

from carrylens.errors import CarrylensError
from carrylens.methods.patching.pairs import Row

Scores = Annotated[Tensor, "rows copies"]
_ROWS_IN_CACHE = 8


@dataclass(frozen=True)
class Answers:
    """The answers that each row reads. `weight` is 1/n for each of n targets, -1/n for foils, and 0 for padding."""

    rows: Sequence[Row]
    tokens: Annotated[Tensor, "rows length answers"]
    weight: Annotated[Tensor, "rows answers"]
    first: Annotated[Tensor, "rows 1"]
    source_logits: Annotated[Tensor, "rows vocabulary"]

    @classmethod
    def of(cls, rows: Sequence[Row], source_logits: Annotated[Tensor, "rows vocabulary"]) -> "Answers":
        read = [
            [(answer, 1 / len(row.pair.targets)) for answer in row.answers(row.pair.targets)]
            + [(answer, -1 / len(row.pair.foils)) for answer in row.answers(row.pair.foils)]
            for row in rows
        ]
        most = max(1, *map(len, read))
        device = source_logits.device
        padded = [
            own + [((*row.continuation, 0), 0.0)] * (most - len(own)) for own, row in zip(read, rows, strict=True)
        ]
        tokens, weight = (torch.tensor([[each[i] for each in own] for own in padded], device=device) for i in (0, 1))
        return cls(rows, tokens.mT, weight, torch.tensor([[row.first] for row in rows], device=device), source_logits)


@dataclass(frozen=True)
class Output:
    """The logits of a pass, from the prompt's last token on."""

    logits: Annotated[Tensor, "rows copies length vocabulary"]
    answers: Answers

    @cached_property
    def log_probabilities(self) -> Annotated[Tensor, "rows copies answers"]:
        """Return the log-probability of each whole answer."""
        picked = self.logits.gather(3, self.answers.tokens[:, None].expand(-1, self.logits.shape[1], -1, -1))
        rows = self.logits.flatten(0, 2)
        # On a CPU a few rows at a time, whose temporaries stay in the cache.
        total = torch.cat([part.logsumexp(1) for part in rows.split(_ROWS_IN_CACHE if rows.is_cpu else len(rows))])
        return (picked - total.view(*picked.shape[:3], 1)).sum(2)


Metric = Callable[[Output], Scores]


def logit_difference(output: Output) -> Scores:
    """Return the targets' mean log-probability minus the foils'.

    For answers of one token, that is the logits' difference.
    """
    return (output.log_probabilities * output.answers.weight[:, None]).sum(2)


def probability(output: Output) -> Scores:
    return (output.log_probabilities.exp() * (output.answers.weight[:, None] > 0)).sum(2)


def log_probability(output: Output) -> Scores:
    """Return the targets' mean log-probability, which needs no foils."""
    return (output.log_probabilities * output.answers.weight[:, None].clamp_min(0)).sum(2)


def kl(output: Output) -> Scores:
    """Return how far the next token's distribution is from the source's."""
    return divergence(output.answers.source_logits[:, None], output.logits[:, :, 0]) * output.answers.first


def divergence(wanted: Annotated[Tensor, "... vocabulary"], found: Tensor) -> Annotated[Tensor, "..."]:
    """Return the divergence between two sets of logits, in nats."""
    wanted = wanted.log_softmax(-1)
    return (wanted.exp() * (wanted - found.log_softmax(-1))).nan_to_num(0.0).sum(-1)


def of_function(function: Callable[[Annotated[Tensor, "texts vocabulary"], list[int]], object]) -> Metric:
    """Wrap a caller's metric.

    It gets next-token logits and the number of each one's pair, and gives a number for each.
    """

    def metric(output: Output) -> Scores:
        rows, copies = output.logits.shape[:2]
        indices = [row.pair.number for row in output.answers.rows for _ in range(copies)]
        # A copy, since recorded logits are read many times, and a metric may change its argument in place.
        found = function(output.logits[:, :, 0].flatten(0, 1).clone(), indices)
        if not isinstance(found, Tensor) or found.shape != (rows * copies,):
            given = f"a tensor of shape {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
            raise CarrylensError(
                f"The metric returned {given} for {rows * copies} rows of logits. Return a tensor with one number for "
                "each row, and no mean."
            )
        return found.view(rows, copies).to(output.logits) * output.answers.first

    return metric


METRICS: dict[str, Metric] = {
    "logit-difference": logit_difference,
    "probability": probability,
    "log-probability": log_probability,
    "kl": kl,
}
