"""A model that is opened once, and then read, edited and decoded on any texts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from carrylens.batching import shared_length
from carrylens.engine.attaching import require_fitting_dictionaries
from carrylens.engine.core import Engine, Outcome, Run
from carrylens.engine.devices import stacked
from carrylens.engine.edits import of_rows
from carrylens.engine.held import greedy
from carrylens.engine.loading import Source, find_source, open_engine, untrained_twin
from carrylens.engine.settings import Loading
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.methods.editing.activations import activation_in, as_tensor, require_fitting, size_of
from carrylens.methods.editing.edits import (
    At,
    Edits,
    Names,
    Parts,
    Place,
    Text,
    as_edits,
    as_parts,
    as_texts,
)
from carrylens.methods.editing.measuring import as_conditions, measure
from carrylens.methods.editing.patches import Patcher, read
from carrylens.methods.editing.recording import Recorder, Recording
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.methods.readout import direct_effects, lens
from carrylens.methods.variables.subspace import Subspace, labelled, orthonormal
from carrylens.prompting import Prompting
from carrylens.sites import EVERY, PATTERN, Component, Head, as_heads
from carrylens.storage import validated
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.addition.arithmetic.problem import Problem
    from carrylens.addition.arithmetic.prompts import Prompter
    from carrylens.addition.sums.engine import SumEngine
    from carrylens.api.results import Result


# A task stands for its sources.
Texts = str | Iterable[str] | Task


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A model that `open_model` has loaded and checked.

    One text gives one result, and a list or a task gives a list, since lengths differ.

    Tensors come in float32, on the CPU. With `bos`, a start token is put before each text that lacks one.
    """

    _source: Source
    _prompting: Prompting
    # While a call or a run is at work, the engine that it holds open.
    _engine: SumEngine | None = None

    @property
    def prompting(self) -> Prompting:
        return self._prompting.settled()

    def with_prompting(self, **changes: Any) -> Model:
        """Return the same weights, with these changes to how sums are put to it."""
        prompting = replace(self.prompting, **changes)
        return Model(self._source, prompting, self._engine and self._engine.with_prompting(prompting))

    def with_random_weights(self, seed: int = 0) -> Model:
        """Return a model of the same shape, as it would be before any training."""
        with open_engine(self._source) as engine:
            name = f"{engine.name} with random weights"
            untrained = replace(self._source, name=name, anatomy=None, by_name=None, recordings=None, dictionaries=())
            made = untrained_twin(engine.model, seed)
        with open_engine(replace(untrained, weights=lambda: made)) as engine:
            return Model(untrained.held(engine), self._prompting)

    @property
    def layers(self) -> int:
        return self._source.config.get_text_config().num_hidden_layers

    @property
    def heads(self) -> int:
        """Return the number of heads in each layer."""
        return self._source.config.get_text_config().num_attention_heads

    @property
    def context(self) -> int | None:
        """Return the most tokens that a text may have, if the model says."""
        return self._source.context

    @property
    def dictionary_layers(self) -> list[int]:
        """Return the layers that have a dictionary."""
        return sorted(min(each.ends[0].layer, self.layers - 1) for each in self._source.dictionaries)

    @property
    def tokenizer(self) -> Any:
        return self._source.tokenizer

    def tokens(self, text: str, *, bos: bool = False) -> list[str]:
        """Return the text of the token at each position."""
        encoder = self._encoder(bos)
        return encoder.pieces(encoder.encode(text))

    def places(self, task: Task) -> list[dict[str, list[int]]]:
        """Return, for each source of a task, the positions of its tokens at each named place."""
        pairs = TokenizedTask.of(task, self._source).tokens
        return [{name: list(own) for name, own in pair.turned.every_place.items()} for pair in pairs]

    def width(self, component: str) -> int:
        """Return how many heads, or neurons, the layer of that part has. Without softmax attention, it has no heads."""
        site, layer, _ = Component.parse(component)
        return self._measured(lambda engine: engine.anatomy.width(site, layer))

    def prompt(self, problem: Problem | str) -> str:
        """Return the text with which a sum is put to this model."""
        from carrylens.addition.arithmetic.problem import as_problem

        return self._prompter.text(as_problem(problem))

    @cached_property
    def _prompter(self) -> Prompter:
        from carrylens.addition.arithmetic.prompts import Prompter

        return (
            self._engine.prompter if self._engine else Prompter(self.tokenizer, self._prompting, self._source.context)
        )

    def digit_positions(self, problem: Problem | str) -> dict[str, list[int]]:
        """Return, under `x` and `y`, the position in that text of each of the operand's tokens, from the left."""
        from carrylens.addition.arithmetic.problem import as_problem

        layout = self._prompter.prompt(as_problem(problem)).layout
        # As a text, a chat prompt gains a start token if the tokenizer adds one that its template does not write.
        shift = len(self._encoder(False).encode(self.prompt(problem))) - layout.length
        return {"x": [at + shift for at in layout.x], "y": [at + shift for at in layout.y]}

    def logits(self, texts: Texts, *, edits: Edits = (), bos: bool = False) -> Any:
        """Return the logits, as `[tokens vocabulary]`."""
        return self._read(texts, edits, bos, [], lambda _, run: run.logits)

    def activations(self, texts: Texts, component: str, *, edits: Edits = (), bos: bool = False) -> Any:
        """Return the activations of a component such as `L9H9` or `L8MLP`, as `[tokens size]`.

        Keys and values are read before their edits.
        """
        part = Component.parse(component)
        return self._read(texts, edits, bos, [part], lambda engine, run: activation_in(engine, run, part))

    def record(
        self,
        texts: Texts,
        components: Parts,
        *,
        at: At = "last",
        gradient: Callable[[Tensor], Tensor] | None = None,
        edits: Edits = (),
        bos: bool = False,
    ) -> Recording:
        """Return, for names such as `L3RES`, `L*RES` or `L8N*`, and for subspaces, a tensor with a row for each text.

        That is `[texts size]` at one position, and `[texts positions size]` at any other place that an `Edit` takes,
        with NaN where a text has fewer. `gradient` gets all texts' next-token logits, and gives a number for each.
        """
        wholes, subspaces = as_parts(components, stars=True)
        wanted = [*wholes, *(subspace.part for subspace in subspaces)]
        place = Place.of(at)
        is_one = place.is_fixed and (isinstance(at, str) or not isinstance(at, Iterable) or getattr(at, "ndim", 1) == 0)

        def work(engine: Engine, patcher: Patcher, encoded: list[Text]) -> Any:
            for subspace in subspaces:
                require_fitting(engine, subspace)
            # The state after the last layer can be read, although no layer takes it in.
            last = [part for part in wanted if part == Component("residual", engine.layers)]
            parts = engine.in_each_layer(part for part in wanted if part not in last)
            return Recorder(engine, patcher, encoded, parts + last, place).record(gradient)

        found: Any = self._on([texts] if isinstance(texts, str) else texts, edits, bos, 0, work)
        for tensors in filter(None, (found, found.gradients)):
            for name, subspace in labelled(subspaces).items():
                tensors[name] = tensors[subspace.component] @ torch.tensor(subspace.basis)
            for part in {subspace.part for subspace in subspaces}:
                if part not in wholes and part._replace(layer=EVERY) not in wholes:
                    del tensors[str(part)]
            if is_one:
                tensors.update({name: rows[:, 0] for name, rows in tensors.items()})
        return found

    def subspace(self, component: str, vectors: Any) -> Subspace:
        """Return the span of one vector or of several, `[count size]`, such as a probe's, as a subspace of a part.

        Its basis is orthonormal, and its first direction is the first vector's.
        """
        part = Component.parse(component)

        def made(engine: Engine) -> Subspace:
            engine.check_components([part])
            size = size_of(engine, part)
            rows = torch.atleast_2d(as_tensor(vectors, part, size).detach().cpu().double())
            if rows.shape[1:] != (size,) or not rows.isfinite().all() or not rows.any():
                raise CarrylensError(
                    f"Vectors of shape {list(rows.shape)} span nothing in {part}. Give finite ones that are not all "
                    f"zero, of shape [{size}] or [count, {size}]."
                )
            return Subspace(str(part), orthonormal(rows.numpy().T), engine.name, engine.identity)

        return self._measured(made)

    def measure(self, task: Task, conditions: Mapping[str, Edits], *, of_bases: bool = False) -> Result:
        """Measure a task's sources untouched, and under each named condition, which is an edit or a list of them.

        The result's `frame` has a row for each source and `condition`, with the task's `metric`, whether a target is
        the `top` answer, and the `next_token`. Its `summary` has each condition's mean, and its `change`.
        With `of_bases`, the pairs' other texts are measured, against the same answers.
        """
        from carrylens.api.results import of_conditions

        if not isinstance(task, Task):
            raise CarrylensError("Measuring needs answers. Give a task, as carrylens.read_task makes from pairs.")
        tokens = TokenizedTask.of(task, self._source)
        listed = as_conditions(conditions)
        return of_conditions(self._measured(lambda engine: measure(engine, tokens, listed, of_bases)), task)

    def attention(self, texts: Texts, head: Names, *, edits: Edits = (), bos: bool = False) -> Any:
        """Return a head's attention as `[queries keys]`, with a row for each token that looks.

        For a list of heads, it is `[heads queries keys]`.
        """
        heads = [Head.parse(head)] if isinstance(head, str) else as_heads(head)

        def patterns(_: Engine, run: Run) -> Tensor:
            found = stacked([run.kept[PATTERN, layer][:, index] for layer, index in heads], 1)
            return found[:, 0] if isinstance(head, str) else found

        return self._read(texts, edits, bos, [Component("head", *each) for each in heads], patterns, PATTERN)

    def generate(self, texts: Texts, *, edits: Edits = (), max_tokens: int = 16, bos: bool = False) -> Any:
        """Return what the model writes next, greedily, up to an end token or `max_tokens`."""
        if not isinstance(max_tokens, int) or max_tokens < 1:
            raise CarrylensError(f"Cannot write {max_tokens} tokens. Ask for a whole number, at least 1.")
        encoder = self._encoder(bos)

        def write(engine: Engine, patcher: Patcher, encoded: list[Text]) -> list[str]:
            stops = engine.model.generation_config.eos_token_id
            ends = {self.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}

            def work(batch: list[Text]) -> list[str]:
                feed, cache = engine.split_prefix([text.tokens for text in batch], 0)
                patches = patcher.patches(batch, max_tokens - 1)

                def edits_at(position: int, rows: list[int]) -> list[Any]:
                    start = 0 if position < feed.shape[1] else position
                    return [of_rows(patch, rows) for patch in patches if patch.meets(start, position + 1)]

                written = greedy(
                    engine, cache, feed, lambda _, own: own[-1] not in ends and len(own) < max_tokens, edits_at
                )
                kept = [tuple(token for token in own if token not in ends) for own in written]
                return [encoder.after(text.tokens, own) for text, own in zip(batch, kept, strict=True)]

            def length(text: Text) -> int:
                return len(text.tokens) + max_tokens

            return engine.in_batches(encoded, work, length, length, "decode")

        return self._on(texts, edits, bos, max_tokens - 1, write)

    def logit_lens(self, texts: Texts, *, edits: Edits = (), bos: bool = False) -> Any:
        """Return the next token's logits from the embedding and after each layer, as `[layers+1 vocabulary]`."""

        def work(engine: Engine, patcher: Patcher, encoded: list[Text]) -> list[Tensor]:
            return [lens(engine, text.tokens, patcher.patches([text])) for text in encoded]

        return self._on(texts, edits, bos, 0, work)

    def attribution(
        self, text: str, target: str, foil: str | None = None, *, edits: Edits = (), bos: bool = False
    ) -> pd.Series:
        """Return, by component, what it writes straight into the target's logit minus the foil's.

        For answers of several tokens, that is at the first token in which they differ.
        """
        encoder = self._encoder(bos)
        wanted = encoder.answer(text, target)
        other = () if foil is None else encoder.answer(text, foil)
        shared = shared_length([wanted, other])
        if other and shared == min(len(wanted), len(other)):
            raise CarrylensError(f"No token sets {target!r} and {foil!r} apart: one starts with the other. Change one.")
        answers = wanted[shared], other[shared] if other else None

        def work(engine: Engine, patcher: Patcher, encoded: list[Text]) -> list[pd.Series]:
            patches = patcher.patches(encoded, shared)
            return [
                pd.Series(
                    dict(direct_effects(engine, encoded[0].tokens + wanted[:shared], *answers, patches)), name="logits"
                )
            ]

        return self._on(text, edits, bos, shared, work)

    def __repr__(self) -> str:
        return f"<carrylens.Model {self._source.name}: {self.layers} layers of {self.heads} heads>"

    def _read(
        self,
        texts: Texts,
        edits: Edits,
        bos: bool,
        parts: Sequence[Component],
        reader: Callable[[Engine, Run], Tensor],
        site: str | None = None,
    ) -> Any:
        def work(engine: Engine, patcher: Patcher, encoded: list[Text]) -> list[Tensor]:
            engine.check_components(parts)
            keep = [(site, part.layer) if site else part.activation for part in parts]
            return read(
                engine,
                encoded,
                keep,
                lambda run, _: list(reader(engine, run).float().cpu().contiguous()),
                patcher,
                not parts,
            )

        return self._on(texts, edits, bos, 0, work)

    def _on(
        self,
        texts: Texts,
        edits: Edits,
        bos: bool,
        room: int,
        work: Callable[[Engine, Patcher, list[Text]], Sequence[Any]],
    ) -> Any:
        listed = as_edits(edits)
        if isinstance(texts, Task):
            task = TokenizedTask.of(replace(texts, bos=texts.bos or bos), self._source)
            encoder = task.encoder
            sources = zip(task.tokens, texts.pairs, strict=True)
            encoded = [replace(Text.source_of(own), tokens=encoder.encode(pair.source, room)) for own, pair in sources]
        else:
            encoder = self._encoder(bos)
            encoded = [Text(encoder.encode(text, room), number) for number, text in enumerate(as_texts(texts))]

        def checked(engine: Engine) -> Sequence[Any]:
            require_fitting_dictionaries(engine, [text.tokens for text in encoded])
            return work(engine, Patcher(engine, listed, encoded, encoder), encoded)

        found = self._measured(checked)
        return found[0] if isinstance(texts, str) else found

    def _measured(self, work: Callable[[Engine], Outcome]) -> Outcome:
        """Do some work on the open engine, in smaller batches if memory runs out."""
        with open_engine(self._source) if self._engine is None else nullcontext(self._engine) as engine:
            return engine.budget.within(lambda: work(engine))

    def _encoder(self, bos: bool) -> Encoder:
        return Encoder(self.tokenizer, self._source.context, bos)


# The key in config.json, so that the prompt travels with a tuned model, also to the hub.
TUNED_PROMPT = "carrylens_prompting"


def find_model(
    model: Any, tokenizer: Any = None, prompting: Prompting | None = None, loading: Loading | None = None
) -> tuple[Source, Prompting]:
    """Without `prompting`, a model gets the prompt that it was opened or tuned with, or else the default."""
    if not isinstance(prompting, Prompting | None):
        raise CarrylensError(f"{prompting!r} is no Prompting. Pass prompting=carrylens.Prompting(template=...).")
    if isinstance(model, Model):
        prompting = prompting or model._prompting
        model = model._source
    source = find_source(model, tokenizer, loading)
    return source, prompting or remembered_prompt(source) or Prompting()


def remembered_prompt(source: Source) -> Prompting | None:
    if (stored := getattr(source.config, TUNED_PROMPT, None)) is None:
        return None
    name = f"{TUNED_PROMPT} in the model's config.json"
    fix = "Upgrade carrylens, or remove that entry"
    prompting = validated(stored, Prompting, name, fix)
    if unknown := stored.keys() - vars(prompting):
        raise CarrylensError(f"{name} has the unknown setting {min(unknown)}. {fix}.")
    return prompting.settled()
