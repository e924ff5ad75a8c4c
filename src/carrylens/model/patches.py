"""A user's edits become the engine's patches, for one batch of texts."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Outcome, Run, Tokens
from carrylens.engine.edits import Patch
from carrylens.engine.hooks import NoGradient
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.model.edits import Edit
from carrylens.patching.agreement import require_agreement
from carrylens.patching.contrast import Standing
from carrylens.patching.pairs import counted
from carrylens.patching.tokens import Tokenized
from carrylens.sites import EVERY, SITES, Component
from carrylens.variables.subspace import Subspace

Activation = Annotated[Tensor, "tokens size"]
_NOTHING = torch.zeros(1, 1, 1, 1)


def in_each_layer(engine: Engine, components: Iterable[Component]) -> list[Component]:
    """With `L*` written out. A part that the model lacks is refused."""
    found = []
    for part in components:
        engine.anatomy.require(part.site)
        layers = [layer for layer in range(engine.layers) if engine.anatomy.width(part.site, layer)]
        found += [part._replace(layer=layer) for layer in layers] if part.layer == EVERY else [part]
    engine.check_components(part._replace(head=max(0, part.head)) for part in found)
    return list(dict.fromkeys(found))


def part_of(
    engine: Engine, activation: Annotated[Tensor, "rows tokens heads size"], part: Component
) -> Annotated[Tensor, "rows tokens size"]:
    """A query head's key or value is that of its KV head. All parts of a site stand side by side."""
    width = engine.anatomy.width(*part[:2])
    heads = activation.shape[2]
    if part.head != EVERY:
        return activation[:, :, part.head * heads // width]
    if heads == width:
        return activation.flatten(2)
    return activation[:, :, [head * heads // width for head in range(width)]].flatten(2)


def activation_in(engine: Engine, run: Run, part: Component) -> Annotated[Tensor, "rows tokens size"]:
    return part_of(engine, run.kept[part.activation], part)


class Patcher:
    """For a call on `count` texts. What the edits take from other texts is recorded once, when it is made."""

    def __init__(self, engine: Engine, encoder: Encoder, edits: Sequence[Edit], count: int) -> None:
        self._engine = engine
        self._count = count
        self._edits = [(edit, in_each_layer(engine, edit._components)) for edit in edits]
        require_agreement(engine, [Component(*part[:2]) for _, parts in self._edits for part in parts])
        for edit in edits:
            if edit._subspace:
                require_fitting(engine, edit._subspace)
        self._recorded = {
            edit: self._record(edit, parts, encoder)
            for edit, parts in self._edits
            if edit._kind in ("mean", "resample")
        }

    def patches(self, texts: Sequence[Tokens], numbers: Sequence[int], further: int = 0) -> list[Patch]:
        """For those of the call's texts, after each of which so many `further` tokens may be fed in."""
        patches = []
        for edit, parts in self._edits:
            if edit._kind == "resample" and edit._positions is None and further:
                raise CarrylensError(
                    "The texts to resample from have no activations for the tokens that are generated. Name the "
                    f"positions, such as at=range({len(texts[0])}) for the prompt, or use Edit.mean."
                )
            places = [_places(edit, len(text), further) for text in texts]
            first = min(map(min, places))
            chosen = _marked(places, first)
            for part in parts:
                weight = torch.zeros(*chosen.shape, self._engine.anatomy.width(*part[:2]))
                weight[:, :, slice(None) if part.head == EVERY else [part.head]] = chosen[..., None]
                source: Any = _NOTHING
                if edit._kind == "scale":
                    weight = weight * (1 - edit._given)
                elif edit._kind == "apply":
                    source = partial(self._applied, edit, part)
                else:
                    values = self._values(edit, part, texts, numbers, list(map(len, places)))
                    source = self._by_head(_spread(values, places, first), part)
                origin = _NOTHING if edit._kind == "add" else None
                patches.append(Patch(*part.activation, first, source, weight, origin, basis=basis_of(edit._subspace)))
        return patches

    def _by_head(self, values: Annotated[Tensor, "rows tokens size"], part: Component) -> Tensor:
        return values.unflatten(2, (self._engine.anatomy.width(*part[:2]) if part.head == EVERY else 1, -1))

    def _applied(self, edit: Edit, part: Component, activation: Tensor) -> Tensor:
        # A copy, since the function may work in place.
        given = part_of(self._engine, activation, part).to(torch.float32, copy=True)
        if (basis := basis_of(edit._subspace)) is not None:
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
        self, edit: Edit, part: Component, texts: Sequence[Tokens], numbers: Sequence[int], counts: Sequence[int]
    ) -> list[Activation]:
        """For each text, what is put in at its `counts` positions, or one row for all of them."""
        if edit._kind in ("replace", "add"):
            size = edit._subspace.rank if edit._subspace else size_of(self._engine, part)
            rows = [self._row(edit._given, part, size, *each) for each in zip(numbers, counts, strict=True)]
            basis = basis_of(edit._subspace)
            return rows if basis is None else [row.float() @ basis[0].to(row.device).T for row in rows]
        others = [recorded[part] for recorded in self._recorded[edit]]
        if edit._kind == "mean":
            if edit._positions:
                return [torch.stack(others).mean(0)] * len(texts)
            if not len(later := torch.cat([other[1:] for other in others])):
                raise CarrylensError("The texts of Edit.mean have only one token each. Give some longer ones.")
            first = torch.stack([other[0] for other in others]).mean(0, keepdim=True)
            return [torch.cat([first, later.mean(0).expand(count - 1, -1)]) for count in counts]
        drawn = []
        for text, count in zip(texts, counts, strict=True):
            if not (fitting := [other for other in others if len(other) == count]):
                raise CarrylensError(
                    f"No text to resample from has {count} tokens, as the edited one has. Add one, or name the "
                    "positions."
                )
            drawn.append(random.Random(f"{text} {edit._seed}").choice(fitting))
        return drawn

    def _row(self, given: object, part: Component, size: int, number: int, count: int) -> Activation:
        try:
            value = torch.as_tensor(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise CarrylensError(f"The value for {part} is no tensor. Give one of shape [{size}].") from error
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
        if value.shape[2:] != (size,) or len(value) not in (1, self._count) or value.shape[1] not in (1, count):
            raise CarrylensError(
                f"A tensor of shape {shape} does not fit {part} at {count} positions of {self._count} texts. Give one "
                f"of shape [{size}], [{count}, {size}] or [{self._count}, {count}, {size}], or name the positions. "
                "With all, generated tokens count too."
            )
        return value[number if len(value) > 1 else 0]

    def _record(self, edit: Edit, parts: Sequence[Component], encoder: Encoder) -> list[dict[Component, Activation]]:
        """For each of the edit's texts, each part's activations at the edited positions."""

        def reader(run: Run) -> list[dict[Component, Activation]]:
            places = _places(edit, run.tokens.shape[1], 0)
            found = [activation_in(self._engine, run, part)[:, places].float().cpu() for part in parts]
            return [dict(zip(parts, own, strict=True)) for own in zip(*found, strict=True)]

        texts = [encoder.encode(text) for text in edit._given]
        return read(self._engine, texts, [part.activation for part in parts], reader)


def size_of(engine: Engine, part: Component) -> int:
    """Return how many numbers the part's activation has at one token."""
    if part.activation not in engine.anatomy.sizes:
        run = engine.forward(torch.zeros(1, 1, dtype=torch.long), Cache(), keep=[part.activation])
        engine.anatomy.sizes[part.activation] = run.kept[part.activation].shape[3]
    return engine.anatomy.sizes[part.activation] * (engine.anatomy.width(*part[:2]) if part.head == EVERY else 1)


def require_fitting(engine: Engine, subspace: Subspace) -> None:
    """Refuse a subspace of another model, or one whose basis is not as wide as its part."""
    subspace.require_model(engine.name, engine.identity)
    engine.check_components([subspace.part])
    if len(subspace.basis) != (size := size_of(engine, subspace.part)):
        raise CarrylensError(
            f"The subspace's basis has {len(subspace.basis)} rows, and {subspace.component} is {size} wide. Give the "
            "file that carrylens variable wrote."
        )


def basis_of(subspace: Subspace | None) -> Annotated[Tensor, "1 size rank"] | None:
    return None if subspace is None else torch.tensor(subspace.basis)[None]


def standing_edits(engine: Engine, task: Tokenized, edits: Sequence[Edit]) -> Standing | None:
    """A value's rows are for the task's pairs, and serve both texts of each."""
    return Patcher(engine, task.encoder, _detached(edits), len(task.tokens)).patches if edits else None


def _detached(edits: Sequence[Edit]) -> list[Edit]:
    """A table has no gradient to pass back, so a value that is being trained counts only by its numbers."""
    return [replace(edit, _given=edit._given.detach()) if isinstance(edit._given, Tensor) else edit for edit in edits]


def hold(engine: Engine, encoder: Encoder, edits: Sequence[Edit]) -> None:
    """For calls that make their own texts, whose edits must therefore be the same in every text."""
    positions = [at for edit in edits for at in edit._positions or ()]
    if min(positions, default=0) < 0 or any(edit._kind == "resample" for edit in edits):
        raise CarrylensError(
            "On sums, an edit holds alike in every text: at all positions, or at some that count from 0, and without "
            "resampling. For others, give model.prompt(problem) to patch, record or generate."
        )
    patcher = Patcher(engine, encoder, _detached(edits), 1)
    # The patches of each site are compared with plain hooks on the model as it is, so that comes first.
    for site in SITES:
        if site not in engine.anatomy.faults:
            require_agreement(engine, engine.anatomy.components(site)[:1])
    least = max(positions, default=0) + 1
    is_residual = any(part.site == "residual" for edit in edits for part in edit._components)
    always = cache(lambda length: patcher.patches([(0,) * max(length, least)], [0]))
    # The first call may run the model, to learn a part's size.
    always(least)
    engine.hold(always, is_residual)


def _places(edit: Edit, length: int, further: int) -> list[int]:
    return list(range(length + further)) if edit._positions is None else counted(edit._positions, length)


def _marked(places: Sequence[list[int]], first: int) -> Annotated[Tensor, "rows tokens"]:
    """1 at each row's places, counted from `first`. Rows that are all alike become one."""
    rows = places[:1] if places.count(places[0]) == len(places) else places
    marked = torch.zeros(len(rows), max(map(max, rows)) + 1)
    for row, own in enumerate(rows):
        marked[row, own] = 1
    return marked[:, first:]


def _spread(
    values: Sequence[Activation], places: Sequence[list[int]], first: int
) -> Annotated[Tensor, "rows tokens size"]:
    if all(len(value) == 1 for value in values):
        return torch.stack(list(values))
    spread = values[0].new_zeros(len(values), max(map(max, places)) + 1, values[0].shape[1])
    for row, (value, own) in enumerate(zip(values, places, strict=True)):
        spread[row, own] = value
    return spread[:, first:]


def read(
    engine: Engine,
    texts: Sequence[Tokens],
    keep: Sequence[tuple[str, int]],
    reader: Callable[[Run], Sequence[Outcome]],
    patcher: Patcher | None = None,
    all_logits: bool = False,
) -> list[Outcome]:
    """What `reader` takes from a whole pass over each text."""

    def work(numbers: list[int]) -> Sequence[Outcome]:
        batch = [texts[number] for number in numbers]
        edits = patcher.patches(batch, numbers) if patcher else []
        last_tokens = len(batch[0]) if all_logits else 0
        return reader(engine.forward(torch.tensor(batch), Cache(), edits, keep, last_tokens=last_tokens))

    def length(number: int) -> int:
        return len(texts[number])

    return engine.in_batches(range(len(texts)), work, length, length)
