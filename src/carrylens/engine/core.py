"""The engine: the model's own forward pass, recorded, edited and resumed.

An edit at token p in layer l changes nothing before p or below l. So `run` records once, and `resume` feeds only the
tokens from p on, with the layers below l stubbed out and the recorded input put into layer l. Copies that are edited
in later layers join the batch there, so edits of many layers share one reading of the weights.

Where that does not hold, as in a layer with a recurrent state, the same calls run the whole text through every layer.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from sys import maxsize
from typing import Annotated, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from carrylens.batching import even_chunks, grouped, shared_length
from carrylens.engine.anatomy import Anatomy, attention_set_to
from carrylens.engine.attention import ACTIVE, IMPLEMENTATION, Pass
from carrylens.engine.cache import Cache, Segment, branches
from carrylens.engine.devices import Budget, Purpose, Recordings, distance, indices_for, stacked, tolerance
from carrylens.engine.edits import Edit, of_rows, tensors_of, uploaded, with_standing
from carrylens.engine.hooks import Entrances, Stopped, hook_sites, last_of, stop_after, user_hooks, watch_gradients
from carrylens.engine.identify import fingerprint, identify, row_sums
from carrylens.errors import CarrylensError
from carrylens.identity import Identity, code_digest
from carrylens.sites import EVERY, OF_A_DICTIONARY, PATTERN, Component, Head

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
Tokens = tuple[int, ...]
# Samples that start with the same texts share the recordings of whole blocks of so many.
_BLOCK = 64


@dataclass(frozen=True)
class Run:
    """One pass over the tokens from position `start` on.

    `kept` holds `[rows heads tokens keys]` for a pattern and `[rows tokens heads size]` for any other site, with KV
    heads for keys and values, and one head where the site has none. Its `standing` edits hold when it is resumed too.
    """

    tokens: Annotated[Tensor, "rows tokens"]
    start: int
    logits: Annotated[Tensor, "rows last_tokens vocabulary"]
    cache: Cache
    kept: dict[tuple[str, int], Tensor]
    standing: tuple[Edit, ...] = ()

    def residual(self, layer: int) -> Annotated[Tensor, "rows tokens hidden"]:
        return self.kept["residual", layer][:, :, 0]

    def last_rows(self, heads: Sequence[Head]) -> Annotated[Tensor, "rows heads keys"]:
        """Return the last token's attention in heads whose patterns were kept."""
        return stacked([self.kept[PATTERN, layer][:, head, -1] for layer, head in heads], 1)

    def tensors(self) -> Iterator[Tensor]:
        yield from (self.logits, *self.kept.values())
        yield from self.cache.segments[-1].tensors()

    def select(self, rows: list[int]) -> "Run":
        if rows == list(range(len(self.tokens))):
            return self
        chosen = indices_for(rows, [self.logits, *self.kept.values()])
        kept = {site: activation[chosen[activation.device]] for site, activation in self.kept.items()}
        logits = self.logits[chosen[self.logits.device]]
        standing = tuple(of_rows(edit, rows) for edit in self.standing)
        return Run(self.tokens[rows], self.start, logits, self.cache.select(rows), kept, standing)

    def with_standing(self, edits: Sequence[Edit], position: int, entered: int | None = None) -> list[Edit]:
        return with_standing(self.standing, edits, range(position, self.cache.length), entered)


class Condition(NamedTuple):
    """Some `edits` that change nothing below a `layer`, or before a `position`."""

    layer: int
    position: int
    edits: Sequence[Edit]


class Engine:
    """Runs edited passes on a borrowed model. `loading.open_engine` makes one, for one thread.

    `surveyed` is the model's anatomy without the user's hooks.
    """

    def __init__(
        self, model: Any, tokenizer: Any, name: str, revision: str | None, budget: Budget, anatomy: Anatomy
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self.budget = budget
        self.anatomy = anatomy
        self.surveyed = anatomy
        self.layers = len(self.anatomy.layers)
        self.heads = self.anatomy.heads
        self._longest = 1
        self.always: Callable[[int], Sequence[Edit]] = lambda _: ()

    def hold(self, always: Callable[[int], Sequence[Edit]], edits_the_residual: bool) -> None:
        """From now on, every pass has the patches that `always` gives for a text of so many tokens."""
        self.always = always
        self.budget.recordings = Recordings()
        if edits_the_residual:
            # Copies that join a pass at several layers would have it edited once and twice.
            self.anatomy = replace(self.anatomy, whole_from=0, runs_whole_because="its residual is edited")

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.model)

    @cached_property
    def identity(self) -> Identity:
        return identify(self.model, self.tokenizer)

    @cached_property
    def recent_identity(self) -> Identity:
        """Return the identity that a short call checks, without hashing weights that seem unchanged."""
        return identify(self.model, self.tokenizer, trusts_samples=True)

    @cached_property
    def hooks(self) -> str:
        """Return a digest of the user's hooks and dictionaries, if any, which work that resumes must find unchanged."""
        found = [*user_hooks(self.model), *(each.dictionary for each in self.anatomy.dictionaries.values())]
        return code_digest(found) if found else ""

    def identity_like(self, stored: Identity) -> Identity:
        """Return this model's, with all that `stored` can be compared in."""
        if stored.is_hashed:
            return self.identity
        return replace(self.identity, weights=self.identity.weights | self._row_sums)

    @cached_property
    def _row_sums(self) -> dict[str, str]:
        return row_sums(self.model)

    @property
    def prompt_facts(self) -> dict[str, Any]:
        """Return what a run's manifest says of this engine's prompts. Texts that are given as written have none."""
        return {}

    @property
    def dtype_name(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    @property
    def is_rotary(self) -> bool:
        return bool(getattr(self.model.config.get_text_config(), "rope_parameters", None))

    def tolerance(self, logits: Annotated[Tensor, "... vocabulary"]) -> float:
        """Return the typical error of one logit that rounding may cause."""
        return tolerance(logits, self.model.dtype, self.anatomy.rounds)

    def agrees(self, logits: Annotated[Tensor, "... vocabulary"], reference: Tensor) -> bool:
        return distance(logits, reference) <= self.tolerance(reference)

    def check_components(self, components: Iterable[Component]) -> None:
        for component in components:
            self.anatomy.require(component.site)
            if component.layer >= self.layers or component.head >= self.anatomy.width(*component[:2]):
                hint = f"Its last is {self.anatomy.components(component.site)[-1]}"
                has_no_heads = component.layer < self.layers and component.layer not in self.anatomy.kv_heads_in
                if has_no_heads and component.site not in OF_A_DICTIONARY:
                    hint = f"That layer mixes tokens without heads; patch it whole, as L{component.layer}ATT"
                raise CarrylensError(f"{self.name} has no {component}. {hint}.")

    def in_each_layer(self, components: Iterable[Component]) -> list[Component]:
        """Return the parts with `L*` written out. A part that the model lacks is refused."""
        found = []
        for part in components:
            self.anatomy.require(part.site)
            layers = [layer for layer in range(self.layers) if self.anatomy.width(part.site, layer)]
            found += [part._replace(layer=layer) for layer in layers] if part.layer == EVERY else [part]
        self.check_components(part._replace(head=max(0, part.head)) for part in found)
        return list(dict.fromkeys(found))

    def check_heads(self, heads: Iterable[Head]) -> None:
        self.check_components(Component("head", *head) for head in heads)

    def runs_whole(self, length: int) -> bool:
        return length >= self.anatomy.whole_from

    def to_resume_at(self, layers: Iterable[int]) -> list[tuple[str, int]]:
        """Return what a pass must keep to be resumed at these layers."""
        return [] if self.runs_whole(1) else [("residual", layer) for layer in layers]

    def rows_that_fit(self, tokens: int, purpose: Purpose = "record") -> int:
        """Return how many rows of so many tokens stay within the memory budget."""
        if self.runs_whole(self._longest):
            tokens = max(tokens, self._longest)
        return self.budget.rows(self.row_size(tokens, purpose), tokens, purpose)

    def row_size(self, tokens: int, purpose: Purpose) -> int:
        """Return the bytes that a row of so many tokens takes."""
        shape = self.anatomy
        working = 4 * shape.mlp_size + 8 * shape.hidden_size + 4 * shape.heads * tokens
        cached = 2 * shape.kv_heads * shape.head_size
        stored = {"resume": 0, "decode": cached, "record": cached + shape.hidden_size, "gradient": cached + working}
        in_float32 = 3 * shape.vocabulary + 8 * tokens * sum(each.features for each in shape.dictionaries.values())
        return tokens * (self.layers * stored[purpose] + working) * self.model.dtype.itemsize + 4 * in_float32

    def in_batches(
        self,
        items: Sequence[Item],
        work: Callable[[list[Item]], Iterable[Outcome]],
        shape: Callable[[Item], Hashable],
        tokens: Callable[[Item], int],
        purpose: Purpose = "record",
    ) -> list[Outcome]:
        """Return each item's outcome, in order.

        `work` gets items of one `shape`, as many as fit with so many `tokens`.
        """
        outcomes: dict[int, Outcome] = {}
        for indices in grouped(items, shape).values():
            for batch in even_chunks(indices, self.rows_that_fit(tokens(items[indices[0]]), purpose)):
                outcomes.update(zip(batch, work([items[index] for index in batch]), strict=True))
        return [outcomes[index] for index in range(len(items))]

    def split_prefix(self, texts: Sequence[Tokens], most: int) -> tuple[Annotated[Tensor, "rows tokens"], Cache]:
        """Split texts of one length into the cache of up to `most` of their first tokens, and the tokens after it."""
        tokens = torch.tensor(texts)
        shared = min(most, shared_length(texts))
        if self.runs_whole(len(texts[0])):
            return tokens[:, shared:], Cache((Segment(tokens[:1, :shared], {}),) if shared else ())
        cache = Cache((self._branches([texts[0][:shared]], Cache()),) if shared else ())
        if most > shared:
            starts = [text[:most] for text in texts]
            blocks = [self._branches(starts[at : at + _BLOCK], cache) for at in range(0, len(texts), _BLOCK)]
            cache = cache.holding((*cache.segments, Segment.stacked(blocks)))
        return tokens[:, most:], cache

    def _branches(self, texts: Sequence[Tokens], trunk: Cache) -> Segment:
        key = (trunk.length, *texts)
        if (found := self.budget.recordings.get(key)) is None:
            found = branches(texts, trunk, lambda tokens, before: self.forward(tokens, before, last_tokens=0).cache)
            self.budget.recordings.put(key, found, found.tensors(), self.budget.room)
        return found

    def resume(
        self, run: Run, copies: Mapping[int, int], position: int, edits: Sequence[Edit], last_tokens: int = 1
    ) -> Annotated[Tensor, "rows*copies last_tokens vocabulary"]:
        """Return the logits of doing `run` again from `position` on.

        So many copies of each row start at each layer in `copies`, and follow the row's earlier copies. If the model
        runs whole, they must all start at one.
        """
        suffix = slice(position - run.start, None)
        tokens = run.tokens[:, suffix].repeat_interleave(copies[min(copies)], 0)
        cache = run.cache.before(position)
        if cache.lags is not None:
            cache = replace(cache, lags=cache.lags.repeat_interleave(copies[min(copies)], 0))
        if self.runs_whole(run.cache.length):
            return self.forward(tokens, cache, run.with_standing(edits, position), last_tokens=last_tokens).logits
        enter = {
            layer: run.residual(layer)[:, None, suffix].expand(-1, count, -1, -1) for layer, count in copies.items()
        }
        edits = run.with_standing(edits, position, min(copies))
        return self.forward(tokens, cache, edits, enter=enter, last_tokens=last_tokens).logits

    def resume_each(
        self, run: Run, conditions: Iterable[Condition], last_tokens: int = 1
    ) -> Iterator[Annotated[Tensor, "rows last_tokens vocabulary"]]:
        """Yield the logits of `run` under each condition. As many as fit share a pass, each in a copy of the rows."""

        def start_of(condition: Condition) -> tuple[int, int]:
            """A CPU pays for every layer that a copy runs, and a GPU mostly for each pass."""
            return condition.position, condition.layer if self.budget.on_cpu else 0

        for (position, _), alike in groupby(conditions, start_of):
            most = max(1, self.rows_that_fit(run.cache.length - position, "resume") // len(run.tokens))
            while chunk := list(islice(alike, most)):
                edits = [replace(edit, copy=(at, len(chunk))) for at, each in enumerate(chunk) for edit in each.edits]
                lowest = min(each.layer for each in chunk)
                logits = self.resume(run, {lowest: len(chunk)}, position, edits, last_tokens)
                yield from logits.unflatten(0, (-1, len(chunk))).unbind(1)

    def forward(
        self,
        tokens: Annotated[Tensor, "rows tokens"],
        cache: Cache,
        edits: Sequence[Edit] = (),
        keep: Collection[tuple[str, int]] = (),
        enter: Entrances | None = None,
        last_tokens: int = 1,
        position_ids: Annotated[Tensor, "rows tokens"] | None = None,
    ) -> Run:
        """Make the one call of the model. With `enter`, the layers below its lowest are skipped, and no keys are kept.

        With `last_tokens` of 0 there are no logits, and the pass stops after the last layer that is kept or edited.
        `position_ids` change only the position embeddings: masks and edits still count tokens.
        """
        if int(tokens.max()) >= self.anatomy.vocabulary:
            raise CarrylensError(f"The tokenizer has tokens that {self.name} lacks. Pass the model's own tokenizer.")
        enter = enter or {}
        start = cache.length
        stop = cache.length + tokens.shape[1]
        edits = uploaded(edits, self.model.device)
        held = self.always(stop)
        fed = tokens
        self._longest = stop
        if self.anatomy.whole_from < maxsize:
            edits = [edit.within(start, stop) or edit for edit in edits]
        if is_whole := self.runs_whole(stop):
            earlier, acted = cache.history(len(tokens))
            fed = torch.cat([*earlier, tokens], 1)
            every = with_standing(held, [*acted, *edits], range(stop), None)
            current = Pass(cache.holding(()), every, keep, extends_cache=False, tokens=stop)
        else:
            every = with_standing(held, edits, range(start, stop), min(enter, default=None))
            current = Pass(cache, every, keep, extends_cache=not enter, tokens=stop - start)
        self.budget.last_rows = sum(len(given) * given.shape[1] for given in enter.values()) or len(tokens)
        needed = [*(layer for _, layer in keep), *(edit.layer for edit in edits)]
        last_layer = None if last_tokens else min(max(needed, default=maxsize), self.layers - 1)
        logits = self._call(fed, current, enter, last_tokens, last_layer, position_ids)
        if idle := [edit for edit in edits if id(edit) not in current.fired]:
            raise RuntimeError(f"An edit of layer {idle[0].layer} at position {idle[0].position} never fired.")
        if last_tokens and not logits.detach().amax(-1).isfinite().all():
            raise CarrylensError(
                f"{self.name} gave non-finite logits in {self.dtype_name}. {self._non_finite_advice()}"
            )
        own = Segment(tokens, current.keys_and_values, tuple(edits) if self.anatomy.whole_from < maxsize else ())
        kept = {
            place: (found[:, :, start:] if place[0] == PATTERN else found[:, start:]) if is_whole else found
            for place, found in current.kept.items()
        }
        return Run(tokens, start, logits.float(), cache.holding((*cache.segments, own)), kept)

    def _call(
        self,
        tokens: Tensor,
        current: Pass,
        enter: Entrances,
        last_tokens: int,
        last_layer: int | None,
        position_ids: Tensor | None,
    ) -> Annotated[Tensor, "rows last_tokens vocabulary"]:
        device = self.model.device
        if position_ids is None:
            position_ids = current.cache.next_positions(current.tokens)
        # Gradient checkpointing makes the embeddings ask for a gradient, which only an edit may do.
        has_gradient = any(part.requires_grad for edit in current.edits for part in tensors_of(edit).values())
        has_gradient |= any(given.requires_grad for given in enter.values())
        with suppress(Stopped), ExitStack() as stack, torch.set_grad_enabled(has_gradient):
            stack.callback(ACTIVE.reset, ACTIVE.set(current))
            stack.enter_context(attention_set_to(self.model, IMPLEMENTATION))
            hook_sites(stack, self.anatomy, current, enter, last_tokens)
            if has_gradient:
                watch_gradients(stack, self.anatomy)
            if last_layer is not None:
                stack.enter_context(stop_after(self.anatomy.layers[last_layer]))
            # Given `logits_to_keep`, Gemma 4 drops the other tokens from its last layers too.
            head = self.model.get_output_embeddings()
            if not self.anatomy.is_hooked:
                stack.enter_context(head.register_forward_pre_hook(lambda _, inputs: last_of(inputs[0], last_tokens)))
            return (
                self.model(
                    input_ids=tokens.to(device),
                    position_ids=position_ids.to(device),
                    # Without a mask, transformers takes a jump in the positions for the start of another text.
                    attention_mask=torch.ones_like(tokens, device=device),
                    use_cache=False,
                    return_dict=True,
                )
                .logits[:, -last_tokens:]
                .contiguous()
            )
        return torch.empty(len(tokens), 0, self.anatomy.vocabulary)

    def _non_finite_advice(self) -> str:
        for name, weight in self.model.named_parameters():
            if not weight.is_meta and not weight.isfinite().all():
                return f"Its weight {name} is not finite. Fetch the model again, or use an earlier checkpoint."
        return "Check the size of any edit." if self.model.dtype == torch.float32 else "Try --dtype float32."
