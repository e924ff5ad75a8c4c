"""The engine: the model's own forward pass, recorded, edited and resumed.

An edit at token p in layer l changes nothing before p or below l. So `run` records once, and `resume` feeds only the
tokens from p on, with the layers below l stubbed out and the recorded input put into layer l.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from carrylens.engine.anatomy import Anatomy, attention_set_to, fingerprint, forward_replaced
from carrylens.engine.attention import ACTIVE, IMPLEMENTATION, Pass
from carrylens.engine.budget import Budget
from carrylens.engine.cache import Cache, Segment
from carrylens.engine.edits import Edit, Patch, Site
from carrylens.engine.prompts import Prompt, Prompter, even_chunks, group_by_layout
from carrylens.engine.settings import SITES_WITHOUT_HEADS, Prompting
from carrylens.errors import CarrylensError
from carrylens.heads import Head

Purpose = Literal["record", "decode", "gradient"]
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
    kept: dict[tuple[Site, int], Tensor]

    def residual(self, layer: int) -> Annotated[Tensor, "rows tokens hidden"]:
        return self.kept["residual", layer][:, :, 0]


class Engine:
    """Runs edited passes on a borrowed model. `loading.open_engine` makes one. It is not thread-safe."""

    def __init__(self, model: Any, prompter: Prompter, name: str, revision: str | None, budget: Budget) -> None:
        self.model, self.prompter, self.name, self.revision, self.budget = model, prompter, name, revision, budget
        self.anatomy = Anatomy.of(model)
        self.layers, self.heads = len(self.anatomy.layers), self.anatomy.heads
        self._prefixes: dict[tuple[int, ...], Cache] = {}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.model)

    def with_prompting(self, prompting: Prompting) -> "Engine":
        prompter = Prompter(self.prompter.tokenizer, prompting, self.prompter.context)
        return Engine(self.model, prompter, self.name, self.revision, self.budget)

    def check_heads(self, heads: Collection[Head]) -> None:
        for head in heads:
            if not (0 <= head.layer < self.layers and 0 <= head.head < self.heads):
                raise CarrylensError(
                    f"{self.name} has no head {head}. Its last is L{self.layers - 1}H{self.heads - 1}."
                )

    def rows_that_fit(self, tokens: int, purpose: Purpose = "record") -> int:
        """How many rows of so many tokens stay within the memory budget."""
        shape = self.anatomy
        working = 4 * shape.mlp_size + 8 * shape.hidden_size + 4 * shape.heads * tokens
        stored = 2 * shape.kv_heads * shape.head_size
        stored += {"decode": 0, "record": shape.hidden_size, "gradient": working}[purpose]
        row = tokens * (self.layers * stored + working) * self.model.dtype.itemsize + 3 * 4 * shape.vocabulary
        return self.budget.rows(row)

    def batches(
        self, prompts: Sequence[Prompt], purpose: Purpose = "record", answers: bool = False
    ) -> Iterator[list[int]]:
        """Indices of prompts that share a layout and fit in memory, with room for their `answers` if asked."""
        for layout, indices in group_by_layout(prompts).items():
            tokens = layout.length - layout.start + (layout.width + 2 if answers else 0)
            yield from even_chunks(indices, self.rows_that_fit(tokens, purpose))

    def start(self, prompts: Sequence[Prompt]) -> tuple[Annotated[Tensor, "rows tokens"], Cache]:
        """Split prompts of one layout into the cache of the prefix that they share, and the tokens after it."""
        tokens = torch.tensor([prompt.tokens for prompt in prompts])
        same = (tokens == tokens[0]).all(0)[: prompts[0].layout.start]
        prefix = prompts[0].tokens[: int(same.cumprod(0).sum())]
        if prefix and prefix not in self._prefixes:
            if len(self._prefixes) == _REMEMBERED_PREFIXES:
                self._prefixes.clear()
            self._prefixes[prefix] = self.forward(torch.tensor([prefix]), Cache()).cache
        return tokens[:, len(prefix) :], self._prefixes.get(prefix, Cache())

    def run(
        self, prompts: Sequence[Prompt], edits: Sequence[Edit] = (), keep: Collection[tuple[Site, int]] = ()
    ) -> Run:
        """A pass over prompts of one layout."""
        return self.forward(*self.start(prompts), edits, keep)

    def resume(self, run: Run, layer: int, position: int, edits: Sequence[Edit], copies: int = 1) -> Run:
        """Do `run` again from `layer` and `position` on, each row `copies` times. It must have kept that residual."""
        tokens, hidden = (
            part[:, position - run.start :].repeat_interleave(copies, 0) for part in (run.tokens, run.residual(layer))
        )
        return self.forward(tokens, run.cache.before(position), edits, enter=(layer, hidden))

    def forward(
        self,
        tokens: Annotated[Tensor, "rows tokens"],
        cache: Cache,
        edits: Sequence[Edit] = (),
        keep: Collection[tuple[Site, int]] = (),
        enter: tuple[int, Annotated[Tensor, "rows tokens hidden"]] | None = None,
        last_tokens: int = 1,
        position_ids: Annotated[Tensor, "rows tokens"] | None = None,
    ) -> Run:
        """The one call of the model. `enter` gives a layer and its input; the layers below it are skipped.

        `position_ids` change only the position embeddings: masks and edits still count tokens.
        """
        current = Pass(cache, edits, keep)
        rows, length = tokens.shape
        self.budget.last_rows = rows
        if position_ids is None:
            position_ids = torch.arange(cache.length, cache.length + length)[None]
        with ExitStack() as stack:
            stack.callback(ACTIVE.reset, ACTIVE.set(current))
            stack.enter_context(attention_set_to(self.model, IMPLEMENTATION))
            self._hook(stack, current, enter)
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
            raise CarrylensError(f"{self.name} gave non-finite logits in {self.model.dtype}. Try --dtype float32.")
        own = Segment(rows, length, current.keys_and_values)
        return Run(tokens, cache.length, logits.float(), Cache((*cache.segments, own)), current.kept)

    def _hook(self, stack: ExitStack, current: Pass, enter: tuple[int, Tensor] | None) -> None:
        layers = self.anatomy.layers
        patched = [(edit.site, edit.layer) for edit in current.edits if isinstance(edit, Patch)]
        entrance, given = enter or (0, None)
        for module in layers[:entrance]:
            stack.enter_context(forward_replaced(module, _skip))
        sites: set[tuple[Site, int]] = {*current.keep, *patched, ("residual", entrance)}
        for site, layer in sites:
            if site == "residual" and layer < len(layers):
                # First among the hooks, so that a user's own acts on a resumed pass exactly as on a whole one.
                hook = partial(_at_input, current, layer, given if layer == entrance else None)
                stack.enter_context(layers[layer].register_forward_pre_hook(hook, prepend=True))
            elif site in SITES_WITHOUT_HEADS:
                module = layers[-1] if site == "residual" else self.anatomy.block(site, layer)
                stack.enter_context(module.register_forward_hook(partial(_at_output, current, site, layer)))


def _skip(hidden: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return hidden


def _at_input(
    current: Pass, layer: int, given: Tensor | None, _module: nn.Module, args: tuple[Any, ...]
) -> tuple[Any, ...]:
    hidden = args[0] if given is None else given.to(args[0].device)
    return (current.visit("residual", layer, hidden[:, :, None])[:, :, 0], *args[1:])


def _at_output(current: Pass, site: Site, layer: int, _module: nn.Module, _args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return (_at_output(current, site, layer, _module, _args, output[0]), *output[1:])
    return current.visit(site, layer, output[:, :, None])[:, :, 0]
