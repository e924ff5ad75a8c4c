"""Finding a circuit on some pairs, and measuring on others how much of the model's behaviour it keeps.

1. Score every part, and patch the leaders exactly.
2. Take the fewest leaders that keep the wanted share of the change from the base to the source.
3. Refine that set with a learnt mask, and keep the result if it does better on pairs that the mask never saw.
4. On the test pairs, run that circuit, the model without it, and circuits of many sizes beside ones of other heads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from carrylens.batching import grouped
from carrylens.errors import CarrylensError
from carrylens.methods.circuits.edges import Edge, EdgeModel, NodeModel
from carrylens.methods.circuits.graph import Ranking, in_order
from carrylens.methods.patching.contrast import Contrast
from carrylens.methods.patching.pairs import TokenPair, rows_of
from carrylens.methods.patching.recording import Donors
from carrylens.progress import Advance, ignore

Parts = Annotated[np.ndarray, "receivers senders"]
# It gives what was stored under a name, or works it out and stores it.
Remember = Callable[[str, Callable[[], Tensor]], Tensor]
POINTS = {"gradient": (0.0,), "integrated": (0.1, 0.3, 0.5, 0.7, 0.9)}
_MOST_TRIED = 160
_CANDIDATES_EACH = 4
_OPPOSING = 0.2
_RATE = 0.25
_ROWS_IN_A_STEP = 16
# With so many pairs, and so many standard errors, about one size in a hundred that is just enough is dropped.
_LEAST_TO_DROP = 8
_ERRORS_TO_DROP = 3


def afresh(_name: str, compute: Callable[[], Tensor]) -> Tensor:
    return compute()


@dataclass(frozen=True)
class Search:
    """The search for a circuit on some finding pairs.

    With `means`, what is left out of a circuit carries its mean, and not what it carried in the base.
    """

    model: EdgeModel | NodeModel
    finding: Sequence[TokenPair]
    testing: Sequence[TokenPair]
    remember: Remember = afresh
    means: Donors | None = None

    def batches(self, pairs: Sequence[TokenPair], copies: int = 1) -> Iterator[Contrast]:
        if self.means is None:
            return self.model.batches(pairs, copies)
        sources = [replace(pair, base=pair.source, spans=(), is_apart=True) for pair in pairs]
        return map(self.means.as_the_base, self.model.batches(sources, copies))

    def _towards_the_source(self, measure: Callable[[Contrast], Tensor], contrast: Contrast) -> Tensor:
        """Means are no pass that could be resumed, so there the source's is patched, and the sign is turned."""
        return measure(contrast) if self.means is None else -measure(contrast.turned)

    def scores(self, method: str, advance: Advance = ignore) -> Annotated[Tensor, "tokens receivers senders"]:
        """Return the mean estimates. Texts are lined up at their ends."""

        def compute() -> Tensor:
            total = torch.zeros(1, *self.model.every.shape)
            count = len(rows_of(self.finding))
            for contrast in self.batches(self.finding, len(POINTS[method])):
                found = self._towards_the_source(partial(self.model.scores, points=POINTS[method]), contrast)
                total = nn.functional.pad(total, (0, 0, 0, 0, max(0, len(found) - len(total)), 0))
                total[-len(found) :] += found
                advance(len(contrast.rows) / count)
            if not total.isfinite().all():
                raise CarrylensError("A gradient was not finite, so nothing can be ranked. Check the metric.")
            return total.div_(len(self.finding))

        return self.remember("scores", compute)

    def on_test_pairs(self, name: str, measure: Callable[[Contrast], Tensor], advance: Advance = ignore) -> np.ndarray:
        """`measure` gives `[rows figures]`, and the result is `[pairs figures]`."""
        return (
            self.remember(name, lambda: _summed(self.batches(self.testing), self.testing, measure, advance))
            .double()
            .numpy()
        )

    def exact(self, scores: Parts, count: int, advance: Advance = ignore) -> dict[Edge, Annotated[np.ndarray, "pairs"]]:
        """Return the leaders' effects.

        More are patched for as long as an estimate would stand among the `count` largest.
        """
        sizes = np.where(self.model.every, np.abs(scores), -1)
        found = dict[Edge, np.ndarray]()
        count = min(count, int(self.model.every.sum()))
        while wanted := [place for place in _places(sizes, count) if place not in found]:
            # A few more than are needed, since an exact effect is often smaller than its estimate.
            wanted += [place for place in _places(sizes, count + count // 4)[count:] if place not in found]
            measure = partial(self._towards_the_source, partial(self.model.effects, parts=wanted))
            effects = self.on_test_pairs(f"exact {wanted}", measure, ignore if found else advance)
            for place, values in zip(wanted, effects.T, strict=True):
                found[place] = values
                sizes[place] = abs(values.mean())
        return found

    def ranking(self, scores: Parts) -> Ranking:
        return Ranking(scores, self.model.every)

    def smallest(self, ranking: Ranking, keep: float, most: int) -> int:
        """Find the smallest size that is enough, by doubling, then three halvings.

        Faithfulness need not rise with size, so a smaller one may exist.

        The first sizes are mostly far too small, so each is dropped if a quarter of the pairs already shows that.
        """

        def is_enough(size: int) -> bool:
            return self._share(self._tried, ranking.leaders(size)) >= keep

        def compute() -> Tensor:
            if most < self.model.every.sum() and not is_enough(most):
                return torch.tensor(most)
            few = self._set_aside
            low = 0
            high = 4
            while high < most and (self._is_clearly_short(few, ranking.leaders(high), keep) or not is_enough(high)):
                low = high
                high = 2 * high
            high = min(high, most)
            for _ in range(3):
                middle = ceil((low + high) / 2)
                low, high = (low, middle) if middle == high or is_enough(middle) else (middle, high)
            return torch.tensor(high)

        return int(self.remember(f"smallest {keep} {most}", compute))

    def refined(self, scores: Parts, ranked: Parts, steps: int, advance: Advance = ignore) -> Parts | None:
        """Return the learnt set if it comes closer to the whole model than the ranking's does, on pairs set aside."""
        # A small circuit mostly keeps too little, so edges that work against the change start further back.
        change = sum(float(each.ends.diff().sum()) for each in self._among(self._tried))
        start = np.abs(scores) * np.where(scores * change < 0, _OPPOSING, 1)
        size = int(ranked.sum())
        candidates = self.ranking(start).leaders(_CANDIDATES_EACH * size)
        if isinstance(self.model, EdgeModel):
            candidates = self.model.graph.connected(candidates)
        judging = self._set_aside
        learning = [at for at in self._tried if at not in judging]
        if not (learning and judging and steps and isinstance(self.model, EdgeModel) and candidates.sum() > size):
            return None
        order = self.remember(
            f"mask {size} {steps}", lambda: self._learn(learning, start, candidates, size, steps, advance)
        )
        learnt = self.ranking(order.numpy()).leaders(size)
        gaps = [abs(1 - self._share(judging, each)) for each in (learnt, ranked)]
        return learnt if gaps[0] < gaps[1] else None

    def _learn(
        self, pairs: Sequence[int], start: Parts, candidates: Parts, size: int, steps: int, advance: Advance
    ) -> Tensor:
        """Each candidate has a weight between 0 and 1. They always add up to `size`, and are pushed to either end."""
        where = torch.tensor(candidates)
        generator = np.random.default_rng(0)
        logits = torch.tensor(start[candidates]).float().clamp_min(1e-12).log().requires_grad_()
        optimizer = torch.optim.Adam([logits], _RATE)
        # Pairs of one shape share a pass.
        alike = list(grouped(pairs, lambda at: self._shape(self.finding[at])).values())
        for step in range(steps):
            chosen = generator.permutation(alike[step % len(alike)])[:_ROWS_IN_A_STEP]
            optimizer.zero_grad()
            for batch in self._among([pairs[at] for at in chosen]):
                with torch.enable_grad():
                    soft = _soft_top(logits, size, 0.15 ** (step / steps))
                    weights = torch.zeros(where.shape).masked_scatter(where, soft)
                    gap = self.model.kept(batch, weights) - batch.measure(batch.source.logits)[0, :, 0]
                    gap.square().sum().backward(inputs=[logits])
            assert logits.grad is not None
            logits.grad /= logits.grad.norm().clamp_min(1e-30)
            optimizer.step()
            advance(1 / steps)
        return torch.full(where.shape, -torch.inf).masked_scatter(where, logits.detach())

    @staticmethod
    def _shape(pair: TokenPair) -> tuple[int, int, int]:
        return len(pair.base), len(pair.source), pair.start

    @property
    def _tried(self) -> range:
        """Return the finding pairs on which the many candidate circuits are tried."""
        return range(min(len(self.finding), _MOST_TRIED))

    @property
    def _set_aside(self) -> list[int]:
        """Return every fourth couple of those, which a mask never sees."""
        return [at for at in self._tried if at // 2 % 4 == 3]

    @cached_property
    def _recorded(self) -> list[Contrast] | None:
        """Return those pairs, recorded once, if the memory budget holds them."""
        engine = self.model.engine
        fit = engine.budget.size // (4 * engine.row_size(len(self.finding[0].base), "record"))
        return list(self.batches(self.finding[: len(self._tried)])) if len(self._tried) <= max(8, fit) else None

    def _among(self, pairs: Sequence[int]) -> Iterator[Contrast]:
        """Yield batches of these finding pairs. Without room to keep them, they are recorded again."""
        if self._recorded is None:
            for batch in self.batches([self.finding[at] for at in pairs]):
                yield replace(batch, rows=[replace(row, index=pairs[row.index]) for row in batch.rows])
        for batch in self._recorded or ():
            if rows := [at for at, row in enumerate(batch.rows) if row.index in pairs]:
                yield batch.select(rows)

    def _beside_its_ends(self, parts: Parts, contrast: Contrast) -> Annotated[Tensor, "rows kept_empty_whole"]:
        return torch.cat([self.model.kept(contrast, parts)[:, None], contrast.ends], 1)

    def _share(self, pairs: Sequence[int], parts: Parts) -> float:
        sums = [self._beside_its_ends(parts, each).sum(0).double() for each in self._among(pairs)]
        kept, empty, whole = torch.stack(sums).sum(0)
        return float((kept - empty) / (whole - empty))

    def _is_clearly_short(self, pairs: list[int], parts: Parts, keep: float) -> bool:
        if len(pairs) < _LEAST_TO_DROP:
            return False
        measure = partial(self._beside_its_ends, parts)
        kept, empty, whole = _summed(self._among(pairs), self.finding, measure, ignore)[pairs].T
        lacking = (keep * (whole - empty) - (kept - empty)) * (whole - empty).sum().sign()
        return bool(lacking.mean() > _ERRORS_TO_DROP * lacking.std() / len(pairs) ** 0.5)


def _summed(
    batches: Iterable[Contrast], pairs: Sequence[TokenPair], measure: Callable[[Contrast], Tensor], advance: Advance
) -> Annotated[Tensor, "pairs figures"]:
    total = None
    count = len(rows_of(pairs))
    for contrast in batches:
        found = measure(contrast)
        total = found.new_zeros(len(pairs), found.shape[1]) if total is None else total
        total.index_add_(0, contrast.indices, found)
        advance(len(contrast.rows) / count)
    assert total is not None
    if not total.isfinite().all():
        raise CarrylensError("The metric was not finite for some pair, so nothing can be measured. Check the metric.")
    return total


def _places(sizes: Parts, count: int) -> list[Edge]:
    order = [int(at) for at in in_order(sizes.ravel(), count) if sizes.flat[at] >= 0]
    return [divmod(at, sizes.shape[1]) for at in order]


def _soft_top(logits: Annotated[Tensor, "candidates"], size: int, temperature: float) -> Tensor:
    low = float(logits.detach().min()) - 10
    high = float(logits.detach().max()) + 10
    for _ in range(30):
        bar = (low + high) / 2
        low, high = (bar, high) if ((logits.detach() - bar) / temperature).sigmoid().sum() > size else (low, bar)
    # The bar moves with the logits, so that one edge gains weight only at the others' cost.
    slope = (weights := ((logits.detach() - bar) / temperature).sigmoid()) * (1 - weights)
    shift = (slope * (logits - logits.detach())).sum() / slope.sum().clamp_min(1e-12)
    return ((logits - bar - shift) / temperature).sigmoid()
