"""The engine: the model's own forward pass, recorded, edited and resumed.

An edit at token p in layer l changes nothing before p or below l. So `run` records once, and `resume` feeds only the
tokens from p on, with the layers below l stubbed out and the recorded input put into layer l. Copies that are edited
in later layers join the batch there, so edits of many layers share one reading of the weights.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor, nn

from carrylens.batching import even_chunks, grouped, shared_length
from carrylens.engine.anatomy import Anatomy, attention_set_to, forward_replaced
from carrylens.engine.attention import ACTIVE, IMPLEMENTATION, Pass
from carrylens.engine.budget import Budget, Purpose
from carrylens.engine.cache import Cache, Segment
from carrylens.engine.edits import Edit, Patch
from carrylens.engine.identify import fingerprint, identify
from carrylens.engine.sites import PATTERN, SITES, Component
from carrylens.errors import CarrylensError
from carrylens.heads import Head
from carrylens.identity import Identity

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
Tokens = tuple[int, ...]
# For a layer, the input of the copies that join the batch there.
Entrances = Mapping[int, Annotated[Tensor, "rows copies tokens hidden"]]
_REMEMBERED_PREFIXES = 32


@dataclass(frozen=True)
class Run:
    """One pass over the tokens from position `start` on.

    `kept` holds `[rows heads tokens keys]` for a pattern and `[rows tokens heads size]` for any other site, with KV
    heads for keys and values, and one head where the site has none.
    """

    tokens: Annotated[Tensor, "rows tokens"]
    start: int
    logits: Annotated[Tensor, "rows last_tokens vocabulary"]
    cache: Cache
    kept: dict[tuple[str, int], Tensor]

    def residual(self, layer: int) -> Annotated[Tensor, "rows tokens hidden"]:
        return self.kept["residual", layer][:, :, 0]

    def last_rows(self, heads: Sequence[Head]) -> Annotated[Tensor, "rows heads keys"]:
        """The last token's attention in heads whose patterns were kept."""
        return torch.stack([self.kept[PATTERN, layer][:, head, -1].cpu() for layer, head in heads], 1)

    def select(self, rows: list[int]) -> "Run":
        if len(rows) == len(self.tokens):
            return self
        kept = {site: activation[rows] for site, activation in self.kept.items()}
        return Run(self.tokens[rows], self.start, self.logits[rows], self.cache.select(rows), kept)


class Engine:
    """Runs edited passes on a borrowed model. `loading.open_engine` makes one. It is not thread-safe."""

    def __init__(self, model: Any, tokenizer: Any, name: str, revision: str | None, budget: Budget) -> None:
        self.model, self.tokenizer, self.name, self.revision, self.budget = model, tokenizer, name, revision, budget
        self.anatomy = Anatomy.of(model)
        self.layers, self.heads = len(self.anatomy.layers), self.anatomy.heads
        self._prefixes: dict[Tokens, Cache] = {}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.model)

    @cached_property
    def identity(self) -> Identity:
        return identify(self.model, self.tokenizer)

    @property
    def dtype_name(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    def check_components(self, components: Iterable[Component]) -> None:
        for component in components:
            last = Component(component.site, self.layers - 1, self.anatomy.width(component.site) - 1)
            if component.layer > last.layer or component.head > last.head:
                raise CarrylensError(f"{self.name} has no {component}. Its last is {last}.")

    def check_heads(self, heads: Iterable[Head]) -> None:
        self.check_components(Component("head", *head) for head in heads)

    def rows_that_fit(self, tokens: int, purpose: Purpose = "record") -> int:
        """How many rows of so many tokens stay within the memory budget."""
        return self.budget.rows(self.row_size(tokens, purpose), tokens, purpose)

    def row_size(self, tokens: int, purpose: Purpose) -> int:
        """The bytes that a row of so many tokens takes."""
        shape = self.anatomy
        working = 4 * shape.mlp_size + 8 * shape.hidden_size + 4 * shape.heads * tokens
        cached = 2 * shape.kv_heads * shape.head_size
        stored = {"resume": 0, "decode": cached, "record": cached + shape.hidden_size, "gradient": cached + working}
        return tokens * (self.layers * stored[purpose] + working) * self.model.dtype.itemsize + 3 * 4 * shape.vocabulary

    def in_batches(
        self,
        items: Sequence[Item],
        work: Callable[[list[Item]], Iterable[Outcome]],
        shape: Callable[[Item], Hashable],
        tokens: Callable[[Item], int],
        purpose: Purpose = "record",
    ) -> list[Outcome]:
        """Each item's outcome, in order. `work` gets items of one `shape`, as many as fit with so many `tokens`."""
        outcomes: dict[int, Outcome] = {}
        for indices in grouped(items, shape).values():
            for batch in even_chunks(indices, self.rows_that_fit(tokens(items[indices[0]]), purpose)):
                outcomes.update(zip(batch, work([items[index] for index in batch]), strict=True))
        return [outcomes[index] for index in range(len(items))]

    def split_prefix(self, texts: Sequence[Tokens], most: int) -> tuple[Annotated[Tensor, "rows tokens"], Cache]:
        """Split texts of one length into the cache of up to `most` tokens that they share, and the tokens after it."""
        prefix = texts[0][: min(most, shared_length(texts))]
        if prefix and prefix not in self._prefixes:
            if len(self._prefixes) == _REMEMBERED_PREFIXES:
                self._prefixes.clear()
            self._prefixes[prefix] = self.forward(torch.tensor([prefix]), Cache()).cache
        return torch.tensor(texts)[:, len(prefix) :], self._prefixes.get(prefix, Cache())

    def resume(
        self, run: Run, copies: Mapping[int, int], position: int, edits: Sequence[Edit], last_tokens: int = 1
    ) -> Annotated[Tensor, "rows*copies last_tokens vocabulary"]:
        """The logits of doing `run` again from `position` on. It must have kept the residual of each layer in `copies`.

        So many copies of each row start at that layer, and follow the row's earlier copies.
        """
        suffix = slice(position - run.start, None)
        enter = {
            layer: run.residual(layer)[:, None, suffix].expand(-1, count, -1, -1) for layer, count in copies.items()
        }
        tokens = run.tokens[:, suffix].repeat_interleave(copies[min(copies)], 0)
        return self.forward(tokens, run.cache.before(position), edits, enter=enter, last_tokens=last_tokens).logits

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
        """The one call of the model. With `enter`, the layers below its lowest are skipped, and no keys are kept.

        `position_ids` change only the position embeddings: masks and edits still count tokens.
        """
        if int(tokens.max()) >= self.anatomy.vocabulary:
            raise CarrylensError(f"The tokenizer has tokens that {self.name} lacks. Pass the model's own tokenizer.")
        enter = enter or {}
        current = Pass(cache, edits, keep, extends_cache=not enter)
        rows, length = tokens.shape
        self.budget.last_rows = sum(len(given) * given.shape[1] for given in enter.values()) or rows
        if position_ids is None:
            position_ids = torch.arange(cache.length, cache.length + length)[None]
        with ExitStack() as stack:
            stack.callback(ACTIVE.reset, ACTIVE.set(current))
            stack.enter_context(attention_set_to(self.model, IMPLEMENTATION))
            self._hook(stack, current, enter, last_tokens)
            logits = self.model(
                input_ids=tokens.to(self.model.device),
                position_ids=position_ids.to(self.model.device),
                # Without a mask, transformers takes a jump in the positions for the start of another text.
                attention_mask=torch.ones_like(tokens, device=self.model.device),
                use_cache=False,
                logits_to_keep=last_tokens,
                return_dict=True,
            ).logits[:, -last_tokens:]
        if idle := [edit for edit in edits if id(edit) not in current.fired]:
            raise RuntimeError(f"An edit of layer {idle[0].layer} at position {idle[0].position} never fired.")
        if not logits.detach().amax(-1).isfinite().all():
            raise CarrylensError(
                f"{self.name} gave non-finite logits in {self.dtype_name}. {self._non_finite_advice()}"
            )
        own = Segment(rows, length, current.keys_and_values)
        return Run(tokens, cache.length, logits.float(), Cache((*cache.segments, own)), current.kept)

    def _non_finite_advice(self) -> str:
        for name, weight in self.model.named_parameters():
            if not weight.is_meta and not weight.isfinite().all():
                return f"Its weight {name} is not finite. Fetch the model again, or use an earlier checkpoint."
        return "Check the size of any edit." if self.model.dtype == torch.float32 else "Try --dtype float32."

    def _hook(self, stack: ExitStack, current: Pass, enter: Entrances, last_tokens: int) -> None:
        layers = self.anatomy.layers
        patched = [(edit.site, edit.layer) for edit in current.edits if isinstance(edit, Patch)]
        for module in layers[: min(enter, default=0)]:
            stack.enter_context(forward_replaced(module, _skip))
        hooked = set()
        for site, layer in {*current.keep, *patched, *(("residual", layer) for layer in enter)}:
            if site == PATTERN or not SITES[site].modules:
                continue
            # The residual one past the last layer is that layer's output.
            module, width = self.anatomy.module(site, min(layer, len(layers) - 1)), self.anatomy.width(site)
            visit = partial(_visit, current, site, layer, width)
            if SITES[site].end == "output" or layer == len(layers):
                stack.enter_context(module.register_forward_hook(partial(_at_output, visit)))
            else:
                # First among the hooks, so that a user's own acts on a resumed pass exactly as on a whole one.
                joining = enter.get(layer) if site == "residual" else None
                hook = partial(_at_input, visit, joining, layer == min(enter, default=None))
                stack.enter_context(module.register_forward_pre_hook(hook, prepend=True))
            hooked.add(layers[-1] if layer == len(layers) else None if site == "residual" else module)
        last_mlp = getattr(layers[-1], "mlp", None)
        if last_tokens == 1 and last_mlp is not None and not hooked & {layers[-1], *last_mlp.modules()}:
            stack.enter_context(last_mlp.register_forward_pre_hook(_last_token_only))


def _skip(hidden: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return hidden


def _last_token_only(_module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Nothing reads the other tokens after the last layer, so it is no matter that they get this one's output too."""
    return (args[0][:, -1:],) if len(args) == 1 and args[0].dim() == 3 else args


def _visit(
    current: Pass, site: str, layer: int, width: int, activation: Annotated[Tensor, "rows tokens features"]
) -> Annotated[Tensor, "rows tokens features"]:
    return current.visit(site, layer, activation.unflatten(2, (width, -1))).flatten(2)


def _at_input(
    visit: Callable[[Tensor], Tensor],
    joining: Annotated[Tensor, "rows copies tokens hidden"] | None,
    is_first: bool,
    _module: nn.Module,
    args: tuple[Any, ...],
) -> tuple[Any, ...]:
    hidden = args[0]
    if joining is not None:
        earlier = [] if is_first else [hidden.unflatten(0, (len(joining), -1))]
        hidden = torch.cat([*earlier, joining.to(hidden.device)], 1).flatten(0, 1)
    return (visit(hidden), *args[1:])


def _at_output(visit: Callable[[Tensor], Tensor], _module: nn.Module, _args: Any, output: Any) -> Any:
    return (visit(output[0]), *output[1:]) if isinstance(output, tuple) else visit(output)
