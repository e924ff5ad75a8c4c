"""A model that is opened once, and then read, edited and decoded on any texts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem, as_problem
from carrylens.arithmetic.prompting import Prompting
from carrylens.arithmetic.prompts import Prompter
from carrylens.batching import shared_length
from carrylens.editing import measuring
from carrylens.editing.edits import Edits, Names, as_components, as_edits, as_texts
from carrylens.editing.patches import Patcher, activation_in, in_each_layer, read, require_fitting
from carrylens.editing.places import At, Place, Text
from carrylens.editing.recording import Recorder, Recording
from carrylens.engine.core import Engine, Run
from carrylens.engine.decode import greedy
from carrylens.engine.edits import of_rows
from carrylens.engine.loading import open_engine, untrained_twin
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.heads import Head
from carrylens.model.readout import direct_effects, lens
from carrylens.model.sums import Sums
from carrylens.model.tasks import Tasks
from carrylens.model.variables import Interchanges
from carrylens.patching.pairs import Where
from carrylens.patching.tokens import Tokenized
from carrylens.sites import PATTERN, Component
from carrylens.sums.engine import SumEngine
from carrylens.sums.opening import Opened, open_sums, prompter_for
from carrylens.tasks.task import Task
from carrylens.variables.subspace import Subspace, as_subspace

if TYPE_CHECKING:
    from carrylens.api.results import Result

# A task stands for its sources.
Texts = str | Iterable[str] | Task


@dataclass(frozen=True, eq=False, repr=False)
class Model(Opened):
    """Made by `open_model`. One text gives one result, and a list or a task gives a list, since lengths differ.

    Tensors come in float32, on the CPU. With `bos`, a start token is put before each text that lacks one.
    """

    # While a call or a run is at work, the engine that it holds open.
    _engine: SumEngine | None = None

    @property
    def sums(self) -> Sums:
        """Its measurements on sums."""
        engine = self._engine
        return Sums(lambda: open_sums(self) if engine is None else nullcontext(engine))

    @property
    def tasks(self) -> Tasks:
        """Its measurements on any task."""
        return Tasks(self._source)

    @property
    def prompting(self) -> Prompting:
        return self._prompting.settled()

    def with_prompting(self, **changes: Any) -> "Model":
        """The same weights, with these changes to how sums are put to it."""
        prompting = replace(self.prompting, **changes)
        return Model(self._source, prompting, self._engine and self._engine.with_prompting(prompting))

    def with_random_weights(self, seed: int = 0) -> "Model":
        """A model of the same shape, as it would be before any training."""
        with open_engine(self._source) as engine:
            name = f"{engine.name} with random weights"
            untrained = replace(self._source, name=name, anatomy=None, by_name=None, recordings=None)
            made = untrained_twin(engine.model, seed)
        with open_engine(replace(untrained, weights=lambda: made)) as engine:
            return Model(untrained.held(engine), self._prompting)

    def interchanges(
        self, task: Task, at: Where = "last", components: Sequence[str] = (), like: Interchanges | None = None
    ) -> Interchanges:
        """The task's texts, recorded once, to fit and test subspaces on. If `like` has them all, they are shared."""
        return Interchanges(self._source, task, at, components, like)

    @property
    def layers(self) -> int:
        return self._source.config.get_text_config().num_hidden_layers

    @property
    def heads(self) -> int:
        """In each layer."""
        return self._source.config.get_text_config().num_attention_heads

    @property
    def tokenizer(self) -> Any:
        return self._source.tokenizer

    def tokens(self, text: str, *, bos: bool = False) -> list[str]:
        """The text of the token at each position."""
        encoder = self._encoder(bos)
        return encoder.pieces(encoder.encode(text))

    def prompt(self, problem: Problem | str) -> str:
        """The text with which a sum is put to this model."""
        return self._prompter().text(as_problem(problem))

    def digit_positions(self, problem: Problem | str) -> dict[str, list[int]]:
        """Under `x` and `y`, the position in that text of each of the operand's tokens, from the left."""
        layout = self._prompter().prompt(as_problem(problem)).layout
        # As a text, a chat prompt gains a start token if the tokenizer adds one that its template does not write.
        shift = len(self._encoder(False).encode(self.prompt(problem))) - layout.length
        return {"x": [at + shift for at in layout.x], "y": [at + shift for at in layout.y]}

    def logits(self, texts: Texts, *, edits: Edits = (), bos: bool = False) -> Any:
        """`[tokens vocabulary]`."""
        return self._read(texts, edits, bos, None, lambda _, run: run.logits)

    def activations(self, texts: Texts, component: str, *, edits: Edits = (), bos: bool = False) -> Any:
        """`[tokens size]`, for a component such as `L9H9` or `L8MLP`. Keys and values are read before their edits."""
        part = Component.parse(component)
        return self._read(texts, edits, bos, part, lambda engine, run: activation_in(engine, run, part))

    def record(
        self,
        texts: Texts,
        components: Names | Subspace,
        *,
        at: At = "last",
        gradient: Callable[[Tensor], Tensor] | None = None,
        edits: Edits = (),
        bos: bool = False,
    ) -> Recording:
        """For names such as `L3RES`, `L*RES` or `L8N*`, or a subspace, a tensor with a row for each text.

        That is `[texts size]` at one position, and `[texts positions size]` at any other place that an `Edit` takes,
        with NaN where a text has fewer. `gradient` gets all texts' next-token logits, and gives a number for each.
        """
        subspace = as_subspace(components)
        wanted = (subspace.part,) if subspace else as_components(components, stars=True)  # type: ignore[arg-type]
        place = Place.of(at)
        is_one = place.is_fixed and (isinstance(at, str) or np.ndim(at) == 0)

        def work(engine: Engine, patcher: Patcher, encoded: list[Text]) -> Any:
            if subspace:
                require_fitting(engine, subspace)
            return Recorder(engine, patcher, encoded, in_each_layer(engine, wanted), place).record(gradient)

        found: Any = self._on([texts] if isinstance(texts, str) else texts, edits, bos, 0, work)
        for tensors in (found, found.gradients):
            if subspace and tensors:
                tensors[str(subspace)] = tensors.pop(subspace.component) @ torch.tensor(subspace.basis)
            if is_one:
                tensors.update({name: rows[:, 0] for name, rows in tensors.items()})
        return found

    def measure(self, task: Task, conditions: Mapping[str, Edits]) -> "Result":
        """Measure a task's sources untouched, and under each named condition, which is an edit or a list of them.

        The result's `frame` has a row for each source and `condition`, with the task's `metric`, whether a target is
        the `top` answer, and the `next_token`. Its `summary` has each condition's mean, and its `change`.
        """
        from carrylens.api.results import of_conditions

        if not isinstance(task, Task):
            raise CarrylensError("Measuring needs answers. Give a task, as carrylens.read_task makes from pairs.")
        tokens = Tokenized.of(task, self._source)
        listed = measuring.as_conditions(conditions)
        with open_engine(self._source) as engine:
            return of_conditions(engine.budget.within(lambda: measuring.measure(engine, tokens, listed)), task)

    def attention(self, texts: Texts, head: str, *, edits: Edits = (), bos: bool = False) -> Any:
        """`[queries keys]`: a row for each token that looks, and a column for each that is looked at."""
        layer, index = Head.parse(head)
        part = Component("head", layer, index)
        return self._read(texts, edits, bos, part, lambda _, run: run.kept[PATTERN, layer][:, index], PATTERN)

    def generate(self, texts: Texts, *, edits: Edits = (), max_tokens: int = 16, bos: bool = False) -> Any:
        """What the model writes next, greedily, up to an end token or `max_tokens`."""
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
        """`[layers+1 vocabulary]`: the next token's logits as read from the embedding, and after each layer."""

        def work(engine: Engine, patcher: Patcher, encoded: list[Text]) -> list[Tensor]:
            return [lens(engine, text.tokens, patcher.patches([text])) for text in encoded]

        return self._on(texts, edits, bos, 0, work)

    def attribution(
        self, text: str, target: str, foil: str | None = None, *, edits: Edits = (), bos: bool = False
    ) -> pd.Series:
        """By component, what it writes straight into the target's logit minus the foil's.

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
        part: Component | None,
        reader: Callable[[Engine, Run], Tensor],
        site: str | None = None,
    ) -> Any:
        def work(engine: Engine, patcher: Patcher, encoded: list[Text]) -> list[Tensor]:
            engine.check_components([part] if part else [])
            keep = [(site, part.layer) if site else part.activation] if part else []
            return read(
                engine,
                encoded,
                keep,
                lambda run, _: list(reader(engine, run).float().cpu().contiguous()),
                patcher,
                not part,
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
            task = Tokenized.of(replace(texts, bos=texts.bos or bos), self._source)
            encoder = task.encoder
            sources = zip(task.tokens, texts.pairs, strict=True)
            encoded = [
                replace(Text.base_of(own.turned), tokens=encoder.encode(pair.source, room)) for own, pair in sources
            ]
        else:
            encoder = self._encoder(bos)
            encoded = [Text(encoder.encode(text, room), number) for number, text in enumerate(as_texts(texts))]
        with open_engine(self._source) as engine:
            found = engine.budget.within(lambda: work(engine, Patcher(engine, encoder, listed, encoded), encoded))
        return found[0] if isinstance(texts, str) else found

    def _encoder(self, bos: bool) -> Encoder:
        return Encoder(self.tokenizer, self._source.context, bos)

    def _prompter(self) -> Prompter:
        return prompter_for(self._source, self._prompting)
