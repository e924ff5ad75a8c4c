"""An engine that is asked sums: it formats them, and batches those whose digits sit alike."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompting import Prompting
from carrylens.arithmetic.prompts import Prompt, Prompter
from carrylens.arithmetic.rows import describe_chain
from carrylens.engine.budget import Purpose
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Item, Outcome, Run
from carrylens.engine.edits import Edit
from carrylens.engine.loading import Source
from carrylens.errors import Unsupported


class SumEngine(Engine):
    """`source` opens the same weights again, without loading them."""

    def __init__(self, engine: Engine, prompter: Prompter, source: Source) -> None:
        super().__init__(engine.model, engine.tokenizer, engine.name, engine.revision, engine.budget, engine.anatomy)
        self.surveyed = engine.surveyed
        self.always = engine.always
        self.prompter = prompter
        self.source = source

    def with_prompting(self, prompting: Prompting) -> "SumEngine":
        return SumEngine(self, Prompter(self.tokenizer, prompting, self.prompter.context), self.source)

    def each(
        self,
        problems: Sequence[Problem],
        work: Callable[[list[Prompt]], Iterable[Outcome]],
        purpose: Purpose = "record",
        answers: bool = False,
    ) -> list[Outcome]:
        """Each problem's outcome. `work` gets prompts of one layout, with room for their `answers` if asked."""
        prompts = [self.prompter.prompt(problem) for problem in problems]
        return self.each_of(prompts, lambda prompt: prompt, work, purpose, answers)

    def each_of(
        self,
        items: Sequence[Item],
        prompt: Callable[[Item], Prompt],
        work: Callable[[list[Item]], Iterable[Outcome]],
        purpose: Purpose = "record",
        answers: bool = False,
    ) -> list[Outcome]:
        """As `each`, for items that hold a prompt and something more."""

        def tokens(item: Item) -> int:
            layout = prompt(item).layout
            return layout.length - layout.start + (layout.width + 2 if answers else 0)

        return self.in_batches(items, work, lambda item: prompt(item).layout, tokens, purpose)

    def start(self, prompts: Sequence[Prompt]) -> tuple[Annotated[Tensor, "rows tokens"], Cache]:
        """The tokens of prompts of one layout, and the cache of what they share before their first digit."""
        return self.split_prefix([prompt.tokens for prompt in prompts], prompts[0].layout.start)

    def run(self, prompts: Sequence[Prompt], edits: Sequence[Edit] = (), keep: Collection[tuple[str, int]] = ()) -> Run:
        """A pass over prompts of one layout."""
        return self.forward(*self.start(prompts), edits, keep)

    def at_the_end(self, prompts: Sequence[Prompt], keep: Collection[tuple[str, int]] = ()) -> Run:
        """As `run`, for work that reads or edits only the last token. What comes before it is shared."""
        return self.forward(
            *self.split_prefix([each.tokens for each in prompts], len(prompts[0].tokens) - 1), keep=keep
        )

    def read(self, prompts: Sequence[Prompt], keep: Collection[tuple[str, int]]) -> Run:
        """As `run`, without logits, and without the layers after those that are kept."""
        return self.forward(*self.start(prompts), keep=keep, last_tokens=0)

    def judged(self, prompts: Sequence[Prompt], logits: Annotated[Tensor, "rows vocabulary"]) -> list[dict[str, Any]]:
        """Each problem and its first digit. `flipped` is the digit with the carry the other way."""
        digits = self.prompter.digit_tokens
        problems = [prompt.problem for prompt in prompts]
        wanted = [[each.digit(0, each.carries_into(0) != flip) for flip in (False, True)] for each in problems]
        tokens = torch.tensor(digits, device=logits.device)
        chosen = tokens[torch.tensor(wanted, device=logits.device)]
        probability = logits.softmax(-1)
        parts = [chosen == logits.argmax(1, True), probability.gather(1, chosen), probability[:, tokens].sum(1, True)]
        return [
            describe_chain(problem)
            | {"first_digit": bool(right), "flipped": bool(flipped)}
            | dict(zip(("p_right", "p_flipped", "p_digits"), shares, strict=True))
            for problem, (right, flipped, *shares) in zip(problems, torch.cat(parts, 1).tolist(), strict=True)
        ]

    def require_fitting(self) -> None:
        """The fitted repairs point at single digits, and hide them from all else through attention alone."""
        if not self.prompter.is_plain:
            raise Unsupported(
                f"The guided and blind repairs need an answer of one token for each digit, and here it is spelled "
                f"{self.prompter.spelling}. Use the paper or the redirect repair."
            )
        if reason := self.anatomy.runs_whole_because:
            raise Unsupported(
                f"The guided and blind repairs cannot be fitted on {self.name}, since {reason}. Use the paper or the "
                "redirect repair."
            )
