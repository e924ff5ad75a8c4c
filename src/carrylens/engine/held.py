"""Texts that are recorded once and resumed at one token under any number of edits, and greedy decoding.

Only the layers from the edit on, and the tokens from there on, are run again. A text that another starts with is not
run by itself, so all the digits of an answer cost one pass. Texts that are resumed at their last token share a pass
whatever their lengths: the batch is edited as if they were all as long as its longest.

Keys and values take far more memory than the parts that are read. Where the budget does not hold them all, the later
texts keep only those parts, on the CPU, and are run again for each batch.

The loop is the engine's own, because a model's generation config may hold penalties that change greedy decoding too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from carrylens.batching import even_chunks, grouped, shared_length
from carrylens.engine.cache import Cache
from carrylens.engine.core import Condition, Engine, Run, Tokens
from carrylens.engine.devices import Purpose, bytes_held, stacked
from carrylens.engine.edits import Edit
from carrylens.sites import EVERY, Component

Vectors = Annotated[Tensor, "spots width"]
Logits = Annotated[Tensor, "spots vocabulary"]
_LIKELY = 8


class Spot(NamedTuple):
    """The token of a text that is read or edited. The logits are always those after the whole text."""

    text: Tokens
    position: int


@dataclass(frozen=True)
class RecordedTexts:
    """Texts that were run once, and can be resumed at any of their tokens.

    `homes` has each text's run and row, and `hosts` the longest text that starts with it, which was run in its place.
    `likely` has the tokens that the model nearly wrote after that. A run that is too large to hold has no cache.
    """

    runs: Sequence[Run]
    homes: Mapping[Tokens, tuple[int, int]]
    parts: Sequence[Component]
    likely: Mapping[Tokens, list[int]]
    hosts: Mapping[Tokens, Tokens]

    @classmethod
    def record(
        cls, engine: Engine, spots: Sequence[Spot], parts: Sequence[Component], earlier: "RecordedTexts | None" = None
    ) -> "RecordedTexts":
        """Record texts so that the `parts` can be read and edited. Those of an `earlier` recording are kept."""
        if earlier is None or any(part.activation not in earlier.runs[-1].kept for part in parts):
            earlier = cls((), {}, parts, {}, {})
        missing = [spot for spot in spots if not earlier._has(spot)]
        hosts = _hosts(engine, {spot.text for spot in missing})
        earliest: dict[Tokens, int] = {}
        for text, position in missing:
            earliest[hosts[text]] = min(position, earliest.get(hosts[text], position))
        keep = [
            *(part.activation for part in earlier.parts),
            *engine.to_resume_at(min(part.layer, engine.layers - 1) for part in earlier.parts),
        ]
        texts = list(earliest)
        runs = list(earlier.runs)
        homes: dict[Tokens, tuple[int, int]] = {}
        likely: dict[Tokens, list[int]] = {}
        for (length, first), alike in grouped(texts, lambda text: (len(text), earliest[text])).items():
            own = [texts[index] for index in alike]
            # Only texts of one run can share a later pass, so a run is as large as memory allows.
            size = engine.row_size(length - min(first, shared_length(own)), "record")
            rows = min(engine.rows_that_fit(length - first), engine.budget.rows(size, 1, "record"))
            for chunk in even_chunks(own, rows):
                run = engine.forward(*engine.split_prefix(chunk, first), keep=keep)
                homes |= {text: (len(runs), row) for row, text in enumerate(chunk)}
                likeliest = run.logits[:, 0].topk(min(_LIKELY, run.logits.shape[-1])).indices
                likely |= zip(chunk, likeliest.tolist(), strict=True)
                runs.append(_from(run, first))
                del run
                if not engine.budget.can_hold(bytes_held(_held_by(runs))):
                    kept = {place: found.cpu() for place, found in runs[-1].kept.items()}
                    runs[-1] = replace(runs[-1], cache=Cache(), kept=kept)
        homes = {**earlier.homes, **{text: homes[host] for text, host in hosts.items()}}
        likely = {**earlier.likely, **{text: likely[host] for text, host in hosts.items()}}
        return cls(runs, homes, earlier.parts, likely, {**earlier.hosts, **hosts})

    def tensors(self) -> Iterator[Tensor]:
        return _held_by(self.runs)

    def _has(self, spot: Spot) -> bool:
        return spot.text in self.homes and spot.position >= self.runs[self.homes[spot.text][0]].start

    def length_of(self, text: Tokens) -> int:
        """Return the length of the recorded text that starts with this one."""
        return len(self.hosts[text])

    def activations(self, spots: Sequence[Spot], part: Component) -> Vectors:
        """A part with a star has those of its layer side by side."""
        rows = []
        for text, position in spots:
            number, row = self.homes[text]
            run = self.runs[number]
            found = run.kept[part.activation][row, position - run.start]
            rows.append(found.flatten() if part.head == EVERY else found[part.head])
        return stacked(rows, 0).float()

    def alike(self, engine: Engine, spots: Sequence[Spot], indices: Sequence[int] | None = None) -> list[list[int]]:
        """Return sets of indices, each of spots that can share a pass."""
        chosen = range(len(spots)) if indices is None else indices
        longest = max(len(spot.text) for spot in spots)
        # An edit that holds in every pass may be meant for one position.
        may_lag = not (engine.runs_whole(longest) or engine.always(longest))

        def key(index: int) -> tuple[int, ...]:
            text, position = spots[index]
            run, _ = self.homes[text]
            return (run,) if may_lag and position == len(text) - 1 else (run, position, len(text))

        return [[chosen[at] for at in own] for own in grouped(chosen, key).values()]

    def batches(
        self, engine: Engine, spots: Sequence[Spot], purpose: Purpose, indices: Sequence[int] | None = None
    ) -> Iterator[list[int]]:
        for own in self.alike(engine, spots, indices):
            text, position = spots[own[0]]
            # Each row gets a copy of its text's keys and values.
            size = engine.row_size(self.length_of(text), "decode") + engine.row_size(len(text) - position, purpose)
            room = engine.budget.rows(size, 1, purpose)
            yield from even_chunks(own, min(room, engine.rows_that_fit(len(text) - position, purpose)))

    def resumed(self, engine: Engine, spots: Sequence[Spot], edits: Sequence[Edit] = ()) -> Logits:
        """Return the logits of one batch under these edits."""
        return next(self.resumed_under_each(engine, spots, [edits]))

    def resumed_under_each(
        self, engine: Engine, spots: Sequence[Spot], conditions: Sequence[Sequence[Edit]]
    ) -> Iterator[Logits]:
        """Yield the logits of one batch under each list of edits."""
        highest = min(engine.layers - 1, max(part.layer for part in self.parts))
        layers = [min((edit.layer for edit in edits), default=highest) for edits in conditions]
        batch = self.as_a_run(engine, spots, min(layers), engine.to_resume_at(set(layers)))
        placed = (Condition(layer, batch.start, edits) for layer, edits in zip(layers, conditions, strict=True))
        return (logits[:, 0] for logits in engine.resume_each(batch, placed))

    def as_a_run(
        self, engine: Engine, spots: Sequence[Spot], layer: int = 0, kept: Sequence[tuple[str, int]] = ()
    ) -> Run:
        """Return one batch as a pass over its tokens from the spots on, with its cache from that `layer` up."""
        text, position = max(spots, key=lambda spot: spot.position)
        run = self.runs[self.homes[text][0]]
        rows = [self.homes[spot.text][1] for spot in spots]
        # If the copies below run out of memory, it is this batch that must be halved.
        engine.budget.last_rows = len(spots)
        if not run.cache.segments:
            run = engine.forward(*engine.split_prefix([self.hosts[spot.text] for spot in spots], run.start), keep=kept)
            rows = list(range(len(spots)))
        lags = torch.tensor(lags_of(spots))[:, None]
        fed = torch.tensor(rows)[:, None], torch.arange(position, len(text)) - run.start - lags
        cache = replace(run.cache.from_layer(layer).before(len(text)).select(rows), lags=lags if lags.any() else None)
        return Run(run.tokens[fed], position, run.logits, cache, {place: run.kept[place][fed] for place in kept})


def lags_of(spots: Sequence[Spot]) -> list[int]:
    """Return how far each spot of a batch stands before the position at which the batch is edited."""
    latest = max(spot.position for spot in spots)
    return [latest - spot.position for spot in spots]


def only(engine: Engine, part: Component) -> Annotated[Tensor, "1 1 heads"]:
    """Return the weight of a patch that changes this part alone."""
    heads = torch.arange(engine.anatomy.width(*part[:2]))
    return ((heads == part.head) | (part.head == EVERY)).float()[None, None]


def _hosts(engine: Engine, texts: set[Tokens]) -> dict[Tokens, Tokens]:
    """Return, for each text, the longest that starts with it, unless the model or a hook goes by the length of the
    whole.
    """
    hosts = {}
    longer: Tokens = ()
    for text in sorted(texts, reverse=True):
        if longer[: len(text)] != text or engine.runs_whole(len(longer)):
            longer = text
        hosts[text] = longer
    return hosts


def _held_by(runs: Sequence[Run]) -> Iterator[Tensor]:
    """Yield the tensors that these runs keep on the model's device."""
    for run in (run for run in runs if run.cache.segments):
        yield from run.kept.values()
        yield from (tensor for segment in run.cache.segments for tensor in segment.tensors())


def _from(run: Run, position: int) -> Run:
    """Return the run without the logits, and the activations before that position, which nothing reads."""
    skipped = position - run.start
    kept = {place: found[:, skipped:].clone() for place, found in run.kept.items()}
    return Run(run.tokens[:, skipped:], position, run.logits[..., :1].clone(), run.cache, kept)


def greedy(
    engine: Engine,
    cache: Cache,
    feed: Annotated[Tensor, "rows tokens"],
    goes_on: Callable[[int, list[int]], bool],
    edits_at: Callable[[int, list[int]], Sequence[Edit]],
    persist: bool = True,
) -> list[list[int]]:
    """Return the tokens that each row writes after `cache` and `feed`, for as long as it `goes_on(row, tokens)`.

    `edits_at(position, rows)` are for the step at which the query at `position` writes for those rows. Unless they
    `persist`, later steps see the text as if it had been run again unedited.
    """
    rows = list(range(len(feed)))
    segments = len(cache.segments)
    written: list[list[int]] = [[] for _ in rows]
    while True:
        position = cache.length + feed.shape[1] - 1
        edits = edits_at(position, rows)
        run = engine.forward(feed, cache, edits)
        chosen = run.logits[:, 0].argmax(-1).cpu()
        for row, token in zip(rows, chosen.tolist(), strict=True):
            written[row].append(token)
        if not (going := [i for i, row in enumerate(rows) if goes_on(row, written[row])]):
            return written
        if persist or not edits:
            cache = run.cache
            feed = chosen[:, None]
        else:
            # The edited token is dropped from the cache and fed again, unedited, beside the new one.
            cache = run.cache.before(position)
            feed = torch.cat([feed[:, -1:], chosen[:, None]], 1)
        if len(cache.segments) > segments + 1:
            cache = cache.join_last_two()
        if len(going) < len(rows):
            rows = [rows[i] for i in going]
            cache = cache.select(going)
            feed = feed[going]
