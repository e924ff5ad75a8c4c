"""Many activations of many texts, from one pass over each, and their gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.batching import even_chunks, grouped
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Run
from carrylens.engine.devices import Purpose
from carrylens.engine.edits import Patch
from carrylens.errors import CarrylensError
from carrylens.methods.editing.activations import part_of
from carrylens.methods.editing.edits import Place, Text
from carrylens.methods.editing.patches import Patcher
from carrylens.sites import Component

Logits = Annotated[Tensor, "texts vocabulary"]


class Recording(dict[str, Tensor]):
    """Activations by name. `gradients` has the same names and shapes, if they were asked for."""

    def __init__(self, activations: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        super().__init__(activations)
        self.gradients = dict(gradients)


class Recorder:
    def __init__(
        self, engine: Engine, patcher: Patcher, texts: Sequence[Text], parts: Sequence[Component], place: Place
    ) -> None:
        self._engine = engine
        self._patcher = patcher
        self._texts = texts
        self._parts = parts
        place.require_in(texts)
        self._places = list(map(place.within, texts))
        self._keep = list(dict.fromkeys(part.activation for part in parts))

    def record(self, metric: Callable[[Logits], Any] | None) -> Recording:
        """Record the parts. Each is `[texts positions size]`.

        The metric sees all texts at once, so its gradients take a second pass.
        """
        activations: dict[str, Tensor] = {}
        logits = torch.empty(len(self._texts) if metric else 0, self._engine.anatomy.vocabulary)
        shapes = {}
        is_for_last_token = any(edit._is_for_last_token for edit in self._patcher.edits)
        for numbers in self._batches("record", is_padded=metric is None and not is_for_last_token):
            run = self._run(numbers, self._keep, last_tokens=1 if metric else 0)
            self._store(activations, numbers, run.kept)
            shapes = {place: kept.shape[2:] for place, kept in run.kept.items()}
            if metric:
                logits[numbers] = run.logits[:, 0].detach().cpu()
        gradients: dict[str, Tensor] = {}
        if metric:
            slopes = _slopes(metric, logits)
            for numbers in self._batches("gradient", is_padded=False):
                self._store(gradients, numbers, self._gradients(numbers, shapes, slopes[numbers]))
        return Recording(activations, gradients)

    def _batches(self, purpose: Purpose, is_padded: bool) -> Iterator[list[int]]:
        """Tokens after a text change nothing in it, unless a hook or the model goes by the length of the whole."""
        lengths = [len(text.tokens) for text in self._texts]
        if is_padded and not self._engine.runs_whole(max(lengths)):
            left = sorted(range(len(lengths)), key=lambda number: -lengths[number])
            while left:
                batch = next(even_chunks(left, self._engine.rows_that_fit(lengths[left[0]], purpose)))
                left = left[len(batch) :]
                yield batch
            return
        for length, numbers in grouped(lengths, int).items():
            yield from even_chunks(numbers, self._engine.rows_that_fit(length, purpose))

    def _run(
        self, numbers: list[int], keep: Sequence[tuple[str, int]], taps: Sequence[Patch] = (), last_tokens: int = 1
    ) -> Run:
        texts = [self._texts[number] for number in numbers]
        longest = max(len(text.tokens) for text in texts)
        padded = torch.tensor([text.tokens + text.tokens[-1:] * (longest - len(text.tokens)) for text in texts])
        edits = self._patcher.patches(texts)
        # Keys and values are read before their edits, and all else after them.
        early = [tap for tap in taps if tap.site in ("key", "value")]
        late = [tap for tap in taps if tap.site not in ("key", "value")]
        return self._engine.forward(padded, Cache(), [*early, *edits, *late], keep, last_tokens=last_tokens)

    def _gradients(
        self, numbers: list[int], shapes: Mapping[tuple[str, int], torch.Size], slopes: Logits
    ) -> dict[tuple[str, int], Tensor]:
        """Zeros are added to each activation, and the gradient is theirs."""
        length = len(self._texts[numbers[0]].tokens)
        zeros = {
            place: torch.zeros(len(numbers), length, *shape, requires_grad=True) for place, shape in shapes.items()
        }
        with torch.enable_grad():
            taps = [
                Patch(*place, 0, own, torch.ones(1, length, 1), torch.zeros(1, 1, 1, 1)) for place, own in zeros.items()
            ]
            logits = self._run(numbers, (), taps).logits[:, 0]
            found = torch.autograd.grad(logits, list(zeros.values()), slopes.to(logits))
        return dict(zip(zeros, found, strict=True))

    def _store(self, into: dict[str, Tensor], numbers: list[int], kept: Mapping[tuple[str, int], Tensor]) -> None:
        """Store a batch's rows. A text with fewer tokens at the place than another ends in NaN."""
        count = max(map(len, self._places))
        positions = torch.tensor([self._places[at] + [-1] * (count - len(self._places[at])) for at in numbers]).long()
        for part in self._parts:
            found = part_of(self._engine, kept[part.activation], part)[torch.arange(len(numbers))[:, None], positions]
            if str(part) not in into:
                into[str(part)] = torch.empty(len(self._texts), count, found.shape[2])
            into[str(part)][numbers] = found.float().cpu().masked_fill_(positions[..., None] < 0, torch.nan)


def _slopes(metric: Callable[[Logits], Any], logits: Logits) -> Logits:
    with torch.enable_grad():
        given = logits.requires_grad_()
        value = metric(given.clone())
        if not isinstance(value, Tensor) or not value.requires_grad:
            raise CarrylensError(
                "The function for the gradient gave no tensor that depends on the logits. Write it in torch's "
                "operations, such as lambda logits: logits[:, 11] - logits[:, 12]."
            )
        return torch.autograd.grad(value.sum(), given)[0]
