"""The two kinds of edit, as data. Positions are absolute, and gradients pass through every tensor here.

In a pass with several copies of each text, an edit's `copy` gives the number of the one that it changes, and how many
there are.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from sys import maxsize
from typing import Annotated, ClassVar, TypeVar

import torch
from torch import Tensor

from carrylens.sites import PATTERN


@dataclass(frozen=True)
class Patch:
    """Move the activations of a run of tokens towards `source`: `activation += weight * (source - activation)`.

    The run starts at `position` and is as long as `weight`. Other axes broadcast, and one with a row for each KV head
    serves all of that head's query heads, as one with a row for each text serves all copies of that text. A site
    without heads counts as having one. With an `origin`, the step is `source - origin`, whatever the activation has
    become. A `source` that is a function is given the activation. With a `basis`, only the step's share
    in those directions is taken. `among` multiplies the weight, so that one neuron of thousands needs no weight for
    each row, token and neuron. The step is made in float32, since bfloat16 would round a small remainder away.

    A key or value patch changes the copy that each query head reads. It may be that of a cached token: only the
    pass's own tokens then read the patched copy. It changes what is computed for the tokens in `scope` alone.
    """

    site: str
    layer: int
    position: int
    source: Annotated[Tensor, "rows tokens heads size"] | Callable[[Tensor], Tensor]
    weight: Annotated[Tensor, "rows tokens heads"]
    origin: Annotated[Tensor, "rows tokens heads size"] | None = None
    scope: range = range(maxsize)
    basis: Annotated[Tensor, "1 size rank"] | None = None
    among: Annotated[Tensor, "1 1 heads"] | None = None
    copy: tuple[int, int] = (0, 1)

    @property
    def stop(self) -> int:
        return self.position + self.weight.shape[1]

    def meets(self, start: int, stop: int) -> bool:
        """Say whether it acts on a pass over these tokens."""
        return self.position < stop and (self.site in ("key", "value") or start < self.stop)

    def within(self, start: int, stop: int) -> "Patch | None":
        """Return the patch as it acted on a pass over these tokens, if at all."""
        scope = range(max(start, self.scope.start), min(stop, self.scope.stop))
        return replace(self, scope=scope) if scope and self.meets(scope.start, scope.stop) else None

    def applied(
        self, activation: Annotated[Tensor, "rows tokens heads size"], start: int
    ) -> Annotated[Tensor, "rows tokens heads size"]:
        """Apply the patch out of place, on an activation whose first token stands at `start`."""
        first = max(start, self.position)
        stop = min(start + activation.shape[1], self.stop)
        if self.site not in ("key", "value"):
            first = max(first, self.scope.start)
            stop = min(stop, self.scope.stop)
        where = rows_of_copy(self), slice(first - start, stop - start)
        old = activation[where].float()

        def fitted(part: Tensor) -> Tensor:
            part = part if part.shape[1] == 1 else part[:, first - self.position : stop - self.position]
            if 1 < len(part) < len(old):
                part = part.repeat_interleave(len(old) // len(part), 0)
            group = 1 if part.shape[2] == 1 else old.shape[2] // part.shape[2]
            return part.to(old) if group == 1 else part.to(old).repeat_interleave(group, 2)

        source = self.source(old) if callable(self.source) else fitted(self.source)
        step = source - (old if self.origin is None else fitted(self.origin))
        if self.basis is not None:
            step = step @ self.basis[0].to(old) @ self.basis[0].to(old).T
        weight = fitted(self.weight) if self.among is None else fitted(self.weight) * fitted(self.among)
        new = (old + weight[..., None] * step).to(activation.dtype)
        return with_part(activation, where, new)


@dataclass(frozen=True)
class Rewrite:
    """After the softmax, `pattern = pattern * scale + add` for a run of consecutive queries.

    The last query stands at `position` and there is a key for each token up to it. Other axes broadcast.
    """

    layer: int
    position: int
    scale: Annotated[Tensor, "rows heads queries keys"] | None = None
    add: Annotated[Tensor, "rows heads queries keys"] | None = None
    renormalise: bool = False
    copy: tuple[int, int] = (0, 1)
    site: ClassVar[str] = PATTERN

    @property
    def first(self) -> int:
        """Return the position of the first query."""
        return self.position + 1 - max(part.shape[2] for part in (self.scale, self.add) if part is not None)

    def meets(self, start: int, stop: int) -> bool:
        return self.first < stop and start <= self.position

    def within(self, start: int, stop: int) -> "Rewrite | None":
        """Return the part of it that acts on a pass over these tokens, if any does."""
        if not self.meets(start, stop):
            return None
        queries = slice(max(0, start - self.first), stop - self.first)
        cut = with_tensors(self, lambda part: part[:, :, queries if part.shape[2] > 1 else slice(None), :stop])
        return replace(cut, position=min(self.position, stop - 1))


Edit = Patch | Rewrite
AnyEdit = TypeVar("AnyEdit", bound=Edit)


def rows_of_copy(edit: Edit) -> slice:
    return slice(edit.copy[0], None, edit.copy[1])


def with_part(whole: Tensor, where: tuple[slice, ...], part: Tensor) -> Tensor:
    """Return the tensor with that part replaced, out of place."""
    if part.shape == whole.shape:
        return part
    changed = whole.clone()
    changed[where] = part
    return changed


def with_standing(standing: Iterable[Edit], edits: Sequence[Edit], tokens: range, entered: int | None) -> list[Edit]:
    """Return all edits of a pass over these tokens, which may enter at a layer whose recorded input is edited."""
    due = [edit for edit in standing if edit.meets(tokens.start, tokens.stop)]
    if entered is not None:
        due = [edit for edit in due if (edit.layer, edit.site != "residual") > (entered, False)]
    # Keys and values are recorded before their edits, so a patch with them must come before those too.
    late = [edit for edit in due if edit.site in ("key", "value")]
    early = [edit for edit in due if edit.site not in ("key", "value")]
    return [*early, *edits, *late]


def tensors_of(edit: Edit) -> dict[str, Tensor]:
    return {name: part for name, part in vars(edit).items() if isinstance(part, Tensor)}


def with_tensors(edit: AnyEdit, change: Callable[[Tensor], Tensor]) -> AnyEdit:
    return replace(edit, **{name: change(part) for name, part in tensors_of(edit).items()})  # type: ignore[arg-type]


def of_rows(edit: AnyEdit, rows: list[int]) -> AnyEdit:
    return with_tensors(edit, lambda part: part if len(part) == 1 else part[rows])


def uploaded(edits: Sequence[Edit], device: torch.device) -> Sequence[Edit]:
    """Upload the edits' tensors in one transfer, since each one makes a GPU wait."""
    parts = {id(part): part for edit in edits for part in tensors_of(edit).values() if part.device.type == "cpu"}
    if device.type == "cpu" or not parts:
        return edits
    joined = torch.cat([part.float().flatten() for part in parts.values()]).to(device)
    pieces = dict(zip(parts, joined.split([part.numel() for part in parts.values()]), strict=True))
    return [
        with_tensors(edit, lambda part: pieces[id(part)].view(part.shape) if id(part) in pieces else part)
        for edit in edits
    ]
