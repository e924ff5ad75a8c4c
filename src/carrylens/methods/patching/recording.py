"""Recording pairs in batches, for patches to be tried on, and other texts whose activations stand in for a part's.

The base runs whole. The source runs only from where it differs, on the base's cache. In a run, a small sample is
recorded at every site, since other units will patch it at others.

Texts are lined up at their ends. Their first tokens are matched with each other, since many heads rest there.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.batching import even_chunks, grouped, shared_length
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Run, Tokens
from carrylens.engine.edits import Patch
from carrylens.methods.patching.contrast import BEFORE_THE_SOFTMAX, Contrast, Setup, StandingEdits, lowest_layer
from carrylens.methods.patching.pairs import Group, Row, TokenPair, rows_of
from carrylens.sites import Component

# Sites, each with a layer.
Places = set[tuple[str, int]]
# A layer's neurons would take as much room as half of these.
_SHARED_SITES = ("residual", "query", "key", "value", "head", "attention", "mlp")
# So that two samples can take turns.
_SHARE_OF_THE_ROOM = 0.6


def contrasts(
    engine: Engine, pairs: Sequence[TokenPair], setup: Setup, groups: Collection[Group], for_slopes: bool = False
) -> Iterator[Contrast]:
    """Yield batches in which any of `groups` can be patched, and with `for_slopes` also estimated."""
    rows = rows_of(apart(pairs) if setup.standing else pairs)
    of_source = {component.activation for group in groups for component in group}
    of_base = {*engine.to_resume_at(map(lowest_layer, groups))} | {each.activation for each in setup.frozen}
    if for_slopes:
        of_base |= of_source | {("head", layer) for site, layer in of_source if site in BEFORE_THE_SOFTMAX}
    # A circuit resumes the source's pass too.
    of_source |= of_base if for_slopes and setup.where == "all" else set()
    for_others = set() if setup.standing else _for_other_units(engine, rows)

    for (length, further), indices in grouped(rows, lambda row: (len(row.pair.base), len(row.continuation))).items():
        alike = [rows[index] for index in indices]
        shared = min(shared_length([row.pair.base for row in alike]), *(row.pair.start for row in alike))
        for batch in even_chunks(alike, engine.rows_that_fit(length + further - shared)):
            parts = grouped(batch, lambda row: (row.pair.start, row.first_patched(setup.where), len(row.pair.source)))
            chosen = list(parts.values())
            wanted = of_base | for_others, of_source | for_others
            recorded = _recorded(engine, batch, chosen, shared, setup.standing, *wanted)
            if for_others:
                recorded = _kept(engine, batch, chosen, shared, (of_base, of_source), recorded)
            for ((_, position, _), own), runs in zip(parts.items(), recorded, strict=True):
                # Rows are copied as they are chosen, so they hold no more than is read.
                base, source = (_only(run, places) for run, places in zip(runs, (of_base, of_source), strict=True))
                yield Contrast(engine, setup, [batch[row] for row in own], position, base, source)


def _for_other_units(engine: Engine, rows: Sequence[Row]) -> Places:
    """Return the sites to record for other units: none, unless recordings are shared, small and lined up."""
    shape = engine.anatomy
    if not engine.budget.recordings.are_shared or engine.runs_whole(1) or any(_shifts([row]) for row in rows):
        return set()
    shared = min(row.pair.start for row in rows)
    tokens = sum(len(row.pair.base) + len(row.pair.source) - row.pair.start - shared + 1 for row in rows)
    in_a_layer = 3 * shape.hidden_size + 2 * (shape.heads + shape.kv_heads) * shape.head_size
    if tokens * engine.layers * in_a_layer * engine.model.dtype.itemsize > _SHARE_OF_THE_ROOM * engine.budget.room:
        return set()
    sites = [site for site in _SHARED_SITES if site not in shape.faults]
    return {(site, layer) for site in sites for layer in range(engine.layers) if shape.width(site, layer)}


def _kept(
    engine: Engine,
    batch: Sequence[Row],
    parts: Sequence[list[int]],
    shared: int,
    needed: tuple[Places, Places],
    recording: Iterator[tuple[Run, Run]],
) -> Iterator[tuple[Run, Run]]:
    """Return what an earlier unit recorded of this batch, or else the `recording`, which has not yet begun."""
    budget = engine.budget
    texts = tuple((row.pair.base, row.pair.source, row.pair.start, row.continuation) for row in batch)
    key = texts, tuple(map(tuple, parts)), shared
    found = budget.recordings.get(key)
    if found is None or not all(own <= run.kept.keys() for own, run in zip(needed, found[0], strict=True)):
        found = list(recording)
        tensors = (each for runs in found for run in runs for each in run.tensors())
        budget.recordings.put(key, found, tensors, budget.room)
    return iter(found)


def _only(run: Run, places: Places) -> Run:
    return replace(run, kept={place: kept for place, kept in run.kept.items() if place in places})


def _recorded(
    engine: Engine,
    batch: Sequence[Row],
    parts: Sequence[list[int]],
    shared: int,
    standing: StandingEdits | None,
    of_base: Places,
    of_source: Places,
) -> Iterator[tuple[Run, Run]]:
    """Yield the bases and the sources of each of the batch's `parts`. Its texts start with `shared` tokens."""

    def run(own: Sequence[Row], texts: Sequence[Tokens], cache: Cache, keep: Places, shift: int = 0) -> Run:
        further = len(own[0].continuation)
        tokens = torch.tensor([(text + row.continuation)[cache.length :] for text, row in zip(texts, own, strict=True)])
        edits = standing(texts, [row.pair.number for row in own], further) if standing else ()
        moved = cache.next_positions(tokens.shape[1]) + shift if shift else None
        found = engine.forward(tokens, cache, edits, keep, last_tokens=further + 1, position_ids=moved)
        return replace(found, standing=tuple(edits))

    texts = [row.pair.base for row in batch]
    whole = run(batch, texts, engine.split_prefix(texts, shared)[1], of_base)
    bases = [whole.select(chosen) for chosen in parts]
    del whole
    rotated = {place for place in of_source if place[0] in BEFORE_THE_SOFTMAX and engine.is_rotary}
    for chosen, base in zip(parts, bases, strict=True):
        own = [batch[row] for row in chosen]
        start = own[0].pair.start
        sources = [row.pair.source for row in own]
        source = run(own, sources, base.cache.before(start), of_source)
        for shift, moved in _shifts(own).items() if rotated else ():
            again = run(own, sources, Cache(), rotated, shift)
            for place in rotated:
                is_moved = moved[:, start:, None, None].to(source.kept[place].device)
                source.kept[place] = again.kept[place][:, start:].where(is_moved, source.kept[place])
        yield base, source


def apart(pairs: Sequence[TokenPair]) -> list[TokenPair]:
    return [replace(pair, is_apart=True) for pair in pairs]


def _shifts(rows: Sequence[Row]) -> dict[int, Annotated[Tensor, "rows source_tokens"]]:
    """Return which of the source's tokens move by each distance.

    A rotary model has turned their queries and keys by their positions, so they must be read again at the new ones.
    """
    shape = (len(rows), len(rows[0].pair.source) + len(rows[0].continuation))
    moved: dict[int, Tensor] = {}
    for number, row in enumerate(rows):
        for at, its in enumerate(row.counterparts):
            if its is not None and its != at:
                moved.setdefault(at - its, torch.zeros(shape, dtype=torch.bool))[number, its] = True
    return moved


Kept = dict[tuple[str, int], Annotated[Tensor, "texts tokens heads size"]]


@dataclass(frozen=True)
class Donors:
    kept: Kept

    @classmethod
    def each(cls, engine: Engine, pairs: Sequence[TokenPair], setup: Setup, groups: Collection[Group]) -> "Donors":
        """Record each pair's base and then its source, in the order of the pairs whatever the batches are."""
        rows, batches = zip(*_donor_batches(engine, pairs, setup, groups), strict=True)
        order = torch.cat(rows).argsort()
        return cls({place: torch.cat([batch[place] for batch in batches])[order] for place in batches[0]})

    @classmethod
    def means(cls, engine: Engine, pairs: Sequence[TokenPair], setup: Setup, groups: Collection[Group]) -> "Donors":
        """Return one row, over all bases and sources. It holds the last state too."""
        totals: Kept = {}
        for _, batch in _donor_batches(engine, pairs, setup, [*groups, (Component("residual", engine.layers),)]):
            for place, rows in batch.items():
                totals[place] = totals.get(place, 0) + rows.float().sum(0, keepdim=True)
        return cls({place: (total / (2 * len(pairs))).to(engine.model.dtype) for place, total in totals.items()})

    def for_text(
        self, place: tuple[str, int], length: int, further: int
    ) -> Annotated[Tensor, "texts tokens heads size"]:
        """The `further` tokens of an answer get the last token's."""
        kept = self.kept[place]
        return kept[:, [*_from_the_end(kept.shape[1], length), *[-1] * further]]

    def as_the_base(self, contrast: Contrast) -> Contrast:
        """Return the contrast with the means in the place of the base's pass, and the logits that their last state
        gives.
        """
        engine = contrast.engine
        source = contrast.source
        length = len(contrast.rows[0].pair.source)
        further = source.cache.length - length
        kept = {
            place: self.for_text(place, length, further).expand(len(source.tokens), -1, -1, -1) for place in self.kept
        }
        last = Patch("residual", engine.layers, 0, kept["residual", engine.layers], torch.ones(1, length + further, 1))
        logits = engine.resume(source, {engine.layers - 1: 1}, length - 1, [last], further + 1)
        return replace(contrast, base=replace(source, logits=logits, kept=kept))


def _donor_batches(
    engine: Engine, pairs: Sequence[TokenPair], setup: Setup, groups: Collection[Group]
) -> Iterator[tuple[Annotated[Tensor, "texts"], Kept]]:
    """Yield batches of texts, with the number of each: twice its pair's, and one more for a source."""
    longest = max(len(text) for pair in pairs for text in (pair.base, pair.source))
    places = {component.activation for group in groups for component in group}
    without_answers = apart([replace(pair, targets=(), foils=()) for pair in pairs])
    for contrast in contrasts(engine, without_answers, setup, groups, for_slopes=True):
        for side, run in enumerate((contrast.base, contrast.source)):
            chosen = _from_the_end(run.cache.length, longest)
            yield 2 * contrast.indices + side, {place: run.kept[place][:, chosen] for place in places}


def _from_the_end(has: int, wanted: int) -> list[int]:
    """Return, for each of `wanted` positions, one of a text that `has` so many.

    Its second token fills what it lacks.
    """
    return [0, *(max(min(1, has - 1), has - wanted + at) for at in range(1, wanted))]
