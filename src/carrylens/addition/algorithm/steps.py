"""Sums with their right answers fed in, so that each digit can be read, edited and judged by itself.

The sums are run once. A step is then resumed at its own token, so an edit changes no other step.
"""

import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from carrylens.addition.algorithm.ladder import END, FIRST, STEPS, Ladder, cause_of, places_of_step
from carrylens.addition.arithmetic.problem import SIDES, Problem
from carrylens.addition.arithmetic.prompts import Prompt
from carrylens.addition.sums.attention import patterns_of
from carrylens.addition.sums.engine import SumEngine
from carrylens.engine.edits import Patch
from carrylens.engine.held import Logits, RecordedTexts, Spot
from carrylens.engine.linear import only_logits_of
from carrylens.errors import Unsupported
from carrylens.methods.editing.edits import Edit, Text
from carrylens.methods.editing.measuring import Conditions, every_edit
from carrylens.methods.editing.patches import Patcher
from carrylens.methods.variables import masks
from carrylens.sites import EVERY, Component, as_heads

_RECORDED = [Component.parse(name, stars=True) for name in ("L*H*", "L*H*.q", "L*RES")]
_STEPS_IN_A_LESSON = 16


class Zeroing(NamedTuple):
    """How heads to zero are searched for, in so many `steps` of a mask.

    Each head must add its `price` to the right token's probability, and there are at `most` so many. The `free` ones
    count for neither.
    """

    price: float
    most: int
    steps: int = masks.STEPS
    free: Collection[str] = ()


@dataclass(frozen=True)
class Steps:
    """The steps of some sums. `frame` has a row for each, in the order of every table and tensor here.

    Its `digit` counts the answer's digits from 1, and its `column` the sum's from 0. A step `is_plain` if the next
    column decides its carry. `target` is its right digit, and `last` the one before.
    """

    frame: pd.DataFrame
    _engine: SumEngine
    _record: Callable[[], RecordedTexts]
    _prompts: Sequence[Prompt]
    _texts: Sequence[Text]

    @classmethod
    def of(cls, engine: SumEngine, sums: Sequence[Problem], digits: int | None = None, ends: bool = False) -> "Steps":
        """Return the steps of the first so many `digits` of each answer, or of all, and with `ends` of its end."""
        prompter = engine.prompter
        rows: list[dict[str, Any]] = []
        prompts = []
        texts: list[Text] = []
        for prompt in map(prompter.prompt, sums):
            answer = tuple(prompter.answer_tokens(prompt.problem))
            starts = [*prompter.answer_places(prompt.problem)[:digits], *([len(answer)] if ends else [])]
            for written, start in enumerate(starts):
                tokens = prompt.tokens + answer[:start]
                texts.append(Text(tokens, len(texts), places_of_step(prompt, written, len(tokens) - 1)))
                prompts.append(prompt)
                rows.append(_described(prompt.problem, written, texts[-1]))
        spots = tuple(map(_spot, texts))

        @cache
        def record() -> RecordedTexts:
            if (held := engine.budget.recordings.get(spots)) is None:
                parts = [*engine.in_each_layer(_RECORDED), Component("residual", engine.layers)]
                held = RecordedTexts.record(engine, spots, parts)
                engine.budget.recordings.put(spots, held, held.tensors(), engine.budget.room)
            return held

        return cls(pd.DataFrame(rows), engine, record, prompts, texts)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def upper_layers(self) -> list[int]:
        """Return the layers whose heads are searched: those of the upper half, and the one below."""
        return [layer for layer in self._engine.anatomy.kv_heads_in if layer >= self._engine.layers // 2 - 1]

    def select(self, chosen: Any) -> "Steps":
        """Return the steps that a mask, a list of indices or a query of the `frame` chooses."""
        rows = self.frame.query(chosen) if isinstance(chosen, str) else self.frame.loc[chosen]
        texts = [replace(self._texts[at], number=number) for number, at in enumerate(rows.index)]
        prompts = [self._prompts[at] for at in rows.index]
        return replace(self, frame=rows.reset_index(drop=True), _prompts=prompts, _texts=texts)

    def some(self, most: int, seed: int) -> "Steps":
        """Return a random choice of at most so many of the steps."""
        return self.select(self.frame.sample(min(len(self), most), random_state=seed).index)

    def recording(self, parts: Sequence[str]) -> "Steps":
        """Return the same steps, run again so that these other parts can be read."""
        held = RecordedTexts.record(self._engine, self._spots, list(map(Component.parse, parts)))
        return replace(self, _record=lambda: held)

    def record(self, part: str) -> Annotated[Tensor, "steps size"]:
        """Return a head's output, such as `L9H9`, its query, `L9H9.q`, or a residual, at each step."""
        return self._held.activations(self._spots, Component.parse(part))

    def measure(self, conditions: Conditions, wanted: Sequence[int] | None = None) -> pd.DataFrame:
        """Return a row for each `condition` and step, with what the model `wrote`, and whether that is `right`.

        With `wanted`, it is right if it is that digit. `probability` is the right token's.
        """
        patcher = self._patcher(every_edit(conditions))
        tokens = self._tokens(self.frame["target"] if wanted is None else wanted)
        found = torch.empty(len(conditions), len(self), 3, dtype=torch.float64)
        for batch in self._held.batches(self._engine, self._spots, "resume"):
            texts = self._as_a_batch(batch)
            patches = {edit: patcher.patches(texts, 0, [edit]) for edit in patcher.edits}
            # Conditions that differ only in edits of other steps share a pass.
            acting = [tuple(edit for edit in edits if patches[edit]) for edits in conditions.values()]
            distinct = {edits: [patch for edit in edits for patch in patches[edit]] for edits in acting}
            resumed = self._held.resumed_under_each(self._engine, self._spots_of(batch), list(distinct.values()))
            outcomes = {}
            for edits, logits in zip(distinct, resumed, strict=True):
                is_right = self._is_right(logits, [tokens[at] for at in batch])
                top = logits.argmax(1, keepdim=True)
                chance = (logits.softmax(1) * is_right).sum(1, keepdim=True)
                outcomes[edits] = torch.cat([top, is_right.gather(1, top), chance], 1).cpu().double()
            found[:, batch] = torch.stack([outcomes[edits] for edits in acting])
        tables = (
            self.frame.assign(condition=name, wrote=self._words(top), right=right > 0, probability=chance)
            for name, (top, right, chance) in zip(conditions, found.mT.numpy(), strict=True)
        )
        return pd.concat(tables, ignore_index=True)

    def read(
        self, heads: Sequence[str], shift: int = 0, after: Sequence[int] | None = None
    ) -> tuple[Annotated[np.ndarray, "steps heads x_and_y columns"], list[str]]:
        """Return these heads' attention to each digit of the operands, and what the model writes.

        The writing token's position may be moved by a `shift`, or it may come `after` another digit than the right one.
        """
        watched = as_heads(heads)
        looks = torch.zeros(len(self), len(watched), len(SIDES), self.frame["width"].max())
        written = torch.zeros(len(self), dtype=torch.long)
        for batch in self._held.batches(self._engine, self._spots, "record"):
            recorded = self._held.as_a_run(self._engine, self._spots_of(batch))
            tokens = recorded.tokens if after is None else torch.tensor([[self._last(at, after[at])] for at in batch])
            positions = torch.arange(recorded.start + 1)
            is_moved = positions >= min(self._spots[at].position for at in batch)
            cache = replace(recorded.cache.before(recorded.start), position_ids=positions + shift * is_moved)
            run = self._engine.forward(tokens, cache, keep=patterns_of(watched))
            written[batch] = run.logits[:, 0].argmax(1).cpu()
            for at, weights in zip(batch, run.last_rows(watched).float(), strict=True):
                layout = self._prompts[at].layout
                for side, own in enumerate((layout.x, layout.y)):
                    looks[at, :, side, layout.width - len(own) : layout.width] = weights[:, own]
        return looks.numpy(), self._words(written)

    def climb(self, ladder: Ladder) -> pd.DataFrame:
        """Measure each step under every rung and control. The `cause` of a wrong digit is the least that mends it."""
        rows = self.measure(ladder.conditions)
        right = {name: own.to_numpy() for name, own in rows.groupby("condition")["right"]}
        causes = [cause_of({name for name in right if right[name][at]}) for at in range(len(self))]
        return rows.assign(cause=causes * len(right))

    def chance(self, edits: Sequence[Edit]) -> float:
        """Return the mean probability of the right token under these edits."""
        return float(self.measure({"": edits})["probability"].mean())

    def to_zero(self, edits: Sequence[Edit], tuning: "Steps", search: Zeroing, seed: int) -> list[str]:
        """Return a small set of upper heads whose zeroing, on top of the edits, mends these steps. It may be empty.

        A mask nominates them, and the `tuning` steps drop each that is not worth its price.
        """
        engine = self._engine
        layers = [Component("head", layer, EVERY) for layer in self.upper_layers]
        patcher = self._patcher(edits)
        tokens = self._tokens(self.frame["target"])
        rng = random.Random(seed)
        likely = (self._held.likely[spot.text] for spot in self._spots)
        contenders = sorted(set(engine.prompter.number_tokens).union(*likely))

        def backward(shares: Callable[[], masks.Shares]) -> None:
            drawn = rng.sample(range(len(self)), min(len(self), _STEPS_IN_A_LESSON))
            for batch in self._held.batches(engine, self._spots, "gradient", drawn):
                with torch.enable_grad(), only_logits_of(engine.model, contenders):
                    texts = self._as_a_batch(batch)
                    position = len(texts[0].tokens) - 1
                    zeros = torch.zeros(1, 1, 1, 1)
                    zeroing = [Patch(*part.activation, position, zeros, own[None]) for part, own in shares().items()]
                    logits = self._held.resumed(engine, self._spots_of(batch), [*patcher.patches(texts), *zeroing])
                    wrong = ~self._is_right(logits, [tokens[at] for at in batch])
                    losses = logits.logsumexp(1) - logits.masked_fill(wrong, -torch.inf).logsumexp(1)
                    (losses.sum() / len(drawn) * masks.HEAD_COST / search.price).backward()

        def paid(heads: Sequence[str]) -> list[str]:
            return [head for head in heads if head not in search.free]

        def worth(heads: Sequence[str]) -> float:
            gained = tuning.chance([*edits, *(Edit.zero(head, at="last") for head in heads)])
            return gained - search.price * len(paid(heads))

        if (before := worth([])) > 1 - search.price:
            return []
        heads = masks.pruned(list(map(str, masks.nominated(engine, layers, backward, search.steps))), worth, slack=0)
        while len(paid(heads)) > search.most:
            heads = max(([head for head in heads if head != dropped] for dropped in paid(heads)), key=worth)
        return sorted(heads, key=Component.parse) if worth(heads) > before else []

    @property
    def _held(self) -> RecordedTexts:
        return self._record()

    @cached_property
    def _spots(self) -> list[Spot]:
        return list(map(_spot, self._texts))

    def _as_a_batch(self, batch: list[int]) -> list[Text]:
        """Return these steps' texts as a pass edits them: each as long as the longest, with its own token last."""
        longest = max((self._texts[at].tokens for at in batch), key=len)
        digits = self.frame["digit"].to_numpy()
        return [Text(longest, at, places_of_step(self._prompts[at], digits[at] - 1, len(longest) - 1)) for at in batch]

    def _patcher(self, edits: Sequence[Edit]) -> Patcher:
        return Patcher(self._engine, list(dict.fromkeys(edits)), self._texts)

    def _spots_of(self, batch: list[int]) -> list[Spot]:
        return [self._spots[at] for at in batch]

    def _tokens(self, digits: Sequence[int]) -> list[int | None]:
        """Return the token of each step's digit. An answer's end has none of its own."""
        prompter = self._engine.prompter
        return [
            None if step == END else (prompter.digit_tokens if step == FIRST else prompter.later_tokens)[digit]
            for step, digit in zip(self.frame["step"], digits, strict=True)
        ]

    def _is_right(self, logits: Logits, tokens: Sequence[int | None]) -> Annotated[Tensor, "rows vocabulary"]:
        """Mark each row's right tokens. At an answer's end, those are all that no number goes on with."""
        marked = torch.zeros(logits.shape, dtype=torch.bool)
        for row, token in enumerate(tokens):
            marked[row] = token is None
            marked[row, self._engine.prompter.number_tokens if token is None else token] = token is not None
        return marked.to(logits.device)

    def _last(self, at: int, digit: int) -> int:
        """Return the token that a step would come after, if the model had just written that digit."""
        prompter = self._engine.prompter
        spelled = prompter.digit_tokens if self.frame["digit"][at] == 2 else prompter.later_tokens
        if self._texts[at].tokens[-1] not in spelled:
            raise Unsupported("A digit here follows a separator, so the digit before it cannot be changed by itself.")
        return spelled[digit]

    def _words(self, tokens: Iterable[Any]) -> list[str]:
        return [self._engine.prompter.decode([int(token)]).strip() for token in tokens]


def _spot(text: Text) -> Spot:
    return Spot(text.tokens, len(text.tokens) - 1)


def _described(problem: Problem, written: int, text: Text) -> dict[str, Any]:
    column = problem.answer_columns[0] + written
    x, y = problem.columns[column] if 0 <= column < problem.width else (0, 0)
    return problem.described | {
        "width": problem.width,
        "digit": written + 1,
        "column": column,
        "step": next(step for step in STEPS if text.places[step]),
        "x_digit": x,
        "y_digit": y,
        "carry": bool(text.places["carry"]),
        "next_sum": sum(problem.columns[column + 1]) if column + 1 < problem.width else 0,
        "passes": x + y == problem.base - 1,
        "is_plain": problem.deciding(column) == column + 1,
        "last": problem.digit(column - 1, problem.carries_into(column - 1)) if written else 0,
        "target": problem.digit(column, problem.carries_into(column)) if column < problem.width else 0,
    }
