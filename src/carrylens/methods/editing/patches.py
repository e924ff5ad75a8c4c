"""A user's edits become the engine's patches, for one batch of texts."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.batching import grouped
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Outcome, Run
from carrylens.engine.edits import Edit as EngineEdit
from carrylens.engine.edits import Patch
from carrylens.engine.hooks import NoGradient
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.methods.editing.activations import (
    Activation,
    Donation,
    activation_in,
    as_tensor,
    basis_of,
    drawn_values,
    heads_among,
    marked,
    mean_values,
    part_of,
    require_fitting,
    rewrites,
    size_of,
    spread_out,
)
from carrylens.methods.editing.edits import Edit, Place, Text
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.contrast import BEFORE_THE_SOFTMAX
from carrylens.methods.patching.pairs import Row
from carrylens.methods.patching.tokens import token_pairs
from carrylens.sites import EVERY, Component
from carrylens.tasks.task import Task

_NOTHING = torch.zeros(1, 1, 1, 1)


class Patcher:
    """Turns edits into the engine's, for any batch of a call's `texts`. Donors are recorded once, when it is made."""

    def __init__(
        self, engine: Engine, edits: Sequence[Edit], texts: Sequence[Text], encoder: Encoder | None = None
    ) -> None:
        self._engine = engine
        self._count = len(texts)
        self._parts = {edit: engine.in_each_layer(edit._components) for edit in edits}
        self.edits = edits
        require_agreement(engine, [Component(*part[:2]) for parts in self._parts.values() for part in parts])
        for edit in edits:
            edit._place.require_in(texts)
            if edit._kind == "attention":
                edit._given.to.require_in(texts)
            if edit._kind == "patch" and texts[0].pair is None:
                raise CarrylensError("Edit.patch takes from each pair's other text. Give a task from read_task.")
            for subspace in edit._subspaces.values():
                require_fitting(engine, subspace)
        borrowing = [edit for edit in edits if edit._kind in ("mean", "resample")]
        self._donated: dict[Edit, list[Donation]] = {}
        for indices in grouped(borrowing, _donors_and_place).values():
            alike = [borrowing[index] for index in indices]
            self._donated |= dict.fromkeys(alike, self._read_donors(alike, encoder or Encoder(engine.tokenizer, None)))
        self._other_texts: tuple[Sequence[Text], list[Donation]] = ((), [])

    def patches(self, texts: Sequence[Text], further: int = 0, edits: Sequence[Edit] | None = None) -> list[EngineEdit]:
        """Return the `edits`, or all, for a batch after which so many `further` tokens may be fed in."""
        made: list[EngineEdit] = []
        for edit in self.edits if edits is None else edits:
            places = [_edited(edit, text, further) for text in texts]
            if not any(places):
                continue
            if edit._kind == "attention":
                keys = [edit._given.to.within(text, further) for text in texts]
                if any(keys):
                    made += rewrites(self._engine, self._parts[edit], edit._given, places, keys)
            else:
                made += [self._patch(edit, part, texts, places) for part in self._parts[edit]]
        return made

    def require_reaching(self, texts: Sequence[Text]) -> None:
        """Refuse an edit that changes no token of these texts, since it would pass for one without an effect."""

        def reaches(edit: Edit, text: Text) -> bool:
            places = _edited(edit, text, 0)
            keys = edit._given.to.within(text) if edit._kind == "attention" else [0]
            return bool(places and keys) and min(keys) <= max(places)

        if idle := [edit for edit in self.edits if not any(reaches(edit, text) for text in texts)]:
            raise CarrylensError(
                f"The edit of {self._parts[idle[0]][0]} reaches no token of any text. Give a place that they have. "
                "Attention can only go to a place at or before the one that it comes from."
            )

    def first_changed(self, texts: Sequence[Text], edits: Iterable[Edit]) -> int:
        """Return the first position whose activations these edits can change, or else the last of the texts."""
        early = [edit for edit in edits if not edit._is_for_last_token]
        positions = [at for edit in early for text in texts for at in _edited(edit, text, 0)]
        return min(positions, default=len(texts[0].tokens) - 1)

    def lowest_layer(self, edits: Iterable[Edit]) -> int:
        return min((part.layer for edit in edits for part in self._parts[edit]), default=self._engine.layers - 1)

    def _patch(self, edit: Edit, part: Component, texts: Sequence[Text], places: Sequence[list[int]]) -> Patch:
        first = min(min(own) for own in places if own)
        weight = marked(places)[:, first:, None]
        among = heads_among([part], self._engine.anatomy.width(*part[:2]))[None, None]
        source: Any = _NOTHING
        if edit._kind == "scale":
            weight = weight * (1 - edit._given)
        elif edit._kind == "apply":
            source = partial(self._applied, edit, part)
        else:
            source = self._by_head(spread_out(self._values(edit, part, texts, places), places, first), part)
        origin = _NOTHING if edit._kind == "add" else None
        patch = Patch(
            *part.activation, first, source, weight, origin, basis=basis_of(edit._subspaces.get(part)), among=among
        )
        length = len(texts[0].tokens)
        return replace(patch, scope=range(length - 1, length)) if edit._is_for_last_token else patch

    def _by_head(self, values: Annotated[Tensor, "rows tokens size"], part: Component) -> Tensor:
        return values.unflatten(2, (self._engine.anatomy.width(*part[:2]) if part.head == EVERY else 1, -1))

    def _applied(self, edit: Edit, part: Component, activation: Tensor) -> Tensor:
        # A copy, since the function may work in place, and on the CPU, like the tensors that it may have from `record`.
        given = part_of(self._engine, activation, part).to("cpu", torch.float32, copy=True)
        if (basis := basis_of(edit._subspaces.get(part))) is not None:
            given = given @ basis[0].to(given)
        shape = given.shape
        needs_a_gradient = given.requires_grad
        found = edit._given(given)
        if not isinstance(found, Tensor) or found.shape != shape:
            what = f"a tensor of shape {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
            raise CarrylensError(f"The function for {part} returned {what}. Return a tensor of shape {list(shape)}.")
        if needs_a_gradient and not found.requires_grad:
            raise NoGradient(
                f"The function for {part} passes no gradient back, which would hide all earlier layers from this "
                "search. Write it in torch's operations, without no_grad or detach, or use Edit.replace."
            )
        if basis is not None:
            found = found @ basis[0].to(found).T
        found = self._by_head(found.to(activation), part)
        return found.repeat_interleave(activation.shape[2] // found.shape[2], 2)

    def _values(
        self, edit: Edit, part: Component, texts: Sequence[Text], places: Sequence[list[int]]
    ) -> list[Activation]:
        """Return, for each text, what is put in at its places, or one row for all of them."""
        each = list(zip(texts, places, strict=True))
        if edit._kind == "patch":
            others = self._read_other_texts(texts)
            return [self._lined_up(other, part, *own) for other, own in zip(others, each, strict=True)]
        if edit._kind == "mean":
            return mean_values(self._donated[edit], part, places, edit._place.is_fixed)
        if edit._kind == "resample":
            return [drawn_values(self._donated[edit], part, text, own, edit._seed) for text, own in each]
        basis = basis_of(edit._subspaces.get(part))
        size = size_of(self._engine, part) if basis is None else basis.shape[2]
        rows = [self._row(edit._given, part, size, text.number, len(own)) for text, own in each]
        return rows if basis is None else [row.float() @ basis[0].to(row.device).T for row in rows]

    def _lined_up(self, other: Donation, part: Component, text: Text, places: list[int]) -> Activation:
        lined = _counterparts(text)
        counterparts = [lined[at] or 0 for at in places]
        if part.site in BEFORE_THE_SOFTMAX and self._engine.is_rotary and counterparts != places:
            raise CarrylensError(
                f"This model turns {part} by its position, which differs between the texts of pair {text.number + 1}. "
                "Use carrylens.patch, which turns it anew."
            )
        return other.activations[part][counterparts]

    def _row(self, given: object, part: Component, size: int, number: int, count: int) -> Activation:
        value = as_tensor(given, part, size)
        shape = list(value.shape)
        if value.dim() == 2 and len(value) == count == self._count > 1:
            raise CarrylensError(
                f"A tensor of shape {shape} may have a row for each text, or for each position. Give value[:, None] "
                "for the first, and value[None] for the second."
            )
        if value.dim() == 2 and len(value) == self._count:
            value = value[:, None]
        if value.dim() < 3:
            value = value.reshape(*[1] * (3 - value.dim()), *value.shape)
        if value.shape[1] > count and len(value) == self._count and value[number, count:].isnan().all():
            # That is how `record` fills up a text with fewer tokens at the place.
            value = value[:, :count]
        if value.shape[2:] != (size,) or len(value) not in (1, self._count) or value.shape[1] not in (1, count):
            raise CarrylensError(
                f"A tensor of shape {shape} does not fit {part} at {count} positions of {self._count} texts. Give one "
                f"of shape [{size}], [{count}, {size}] or [{self._count}, {count}, {size}], or name the positions. "
                "With all, generated tokens count too."
            )
        return value[number if len(value) > 1 else 0]

    def _read_donors(self, edits: Sequence[Edit], encoder: Encoder) -> list[Donation]:
        """Record the donors that these edits share, at the place that they share."""
        given, place = edits[0]._given, edits[0]._place
        if isinstance(given, Task):
            donors = [Text.source_of(pair) for pair in token_pairs(given, encoder)]
        else:
            donors = [Text(encoder.encode(text), number) for number, text in enumerate(given)]
        if place.by_text:
            raise CarrylensError("Donors have no positions of their own. Name a span, or use Edit.replace.")
        place.require_in(donors)
        return self._donations(donors, edits, place)

    def _read_other_texts(self, texts: Sequence[Text]) -> list[Donation]:
        """Record the other text of each pair, once for all the edits of a batch."""
        if texts is not self._other_texts[0]:
            others = [Text(text.pair.source + text.ending) for text in texts if text.pair]
            edits = [edit for edit in self.edits if edit._kind == "patch"]
            self._other_texts = texts, self._donations(others, edits, Place.of("all"))
        return self._other_texts[1]

    def _donations(self, donors: Sequence[Text], edits: Sequence[Edit], place: Place) -> list[Donation]:
        parts = {part for edit in edits for part in self._parts[edit]}

        def reader(run: Run, batch: Sequence[Text]) -> Iterator[Donation]:
            whole = {part: activation_in(self._engine, run, part).float().cpu() for part in parts}
            for row, positions in enumerate(map(place.within, batch)):
                yield Donation(batch[row].tokens, positions, {part: own[row, positions] for part, own in whole.items()})

        return read(self._engine, donors, [part.activation for part in parts], reader)


def detached(edits: Sequence[Edit]) -> list[Edit]:
    """A table has no gradient to pass back, so a value that is being trained counts only by its numbers."""
    return [replace(edit, _given=edit._given.detach()) if isinstance(edit._given, Tensor) else edit for edit in edits]


def _donors_and_place(edit: Edit) -> Hashable:
    return id(edit._given) if isinstance(edit._given, Task) else edit._given, edit._place


def _edited(edit: Edit, text: Text, further: int) -> list[int]:
    """Return the positions that an edit changes. A patch leaves those alone that the other text lacks."""
    places = edit._place.within(text, further)
    if edit._kind != "patch":
        return places
    counterparts = _counterparts(text)
    if max(places, default=0) >= len(counterparts):
        raise CarrylensError(
            "A pair's other text has no activations for the tokens that follow the text. Name a place within the text, "
            "such as a span."
        )
    return [at for at in places if counterparts[at] is not None]


def _counterparts(text: Text) -> tuple[int | None, ...]:
    """Return each token's position in the pair's other text, when both are followed by this text's ending."""
    assert text.pair is not None
    return Row(text.number, text.pair, text.ending, first=True).counterparts


def read(
    engine: Engine,
    texts: Sequence[Text],
    keep: Sequence[tuple[str, int]],
    reader: Callable[[Run, list[Text]], Iterable[Outcome]],
    patcher: Patcher | None = None,
    all_logits: bool = False,
) -> list[Outcome]:
    """Return what `reader` takes from a whole pass over each text."""

    def work(batch: list[Text]) -> Iterable[Outcome]:
        tokens = torch.tensor([text.tokens for text in batch])
        edits = patcher.patches(batch) if patcher else []
        last_tokens = tokens.shape[1] if all_logits else 0
        return reader(engine.forward(tokens, Cache(), edits, keep, last_tokens=last_tokens), batch)

    def length(text: Text) -> int:
        return len(text.tokens)

    return engine.in_batches(texts, work, length, length)
