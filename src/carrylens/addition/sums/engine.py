"""An engine that is asked sums. It formats them, and batches those whose digits sit alike.

Its prompt is chosen and tried before any weights load.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Annotated, Any, Concatenate, ParamSpec

import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import Prompt, Prompter
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Item, Outcome, Run
from carrylens.engine.devices import Purpose
from carrylens.engine.edits import Edit
from carrylens.engine.loading import Source, open_engine
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning, Unsupported
from carrylens.methods.model import find_model, remembered_prompt
from carrylens.prompting import Prompting, template_advice
from carrylens.study.manifest import SpellingFacts


class SumEngine(Engine):
    """An engine with the prompter that turns sums into its tokens.

    `source` opens the same weights again, without loading them.
    """

    def __init__(self, engine: Engine, prompter: Prompter, source: Source) -> None:
        super().__init__(engine.model, engine.tokenizer, engine.name, engine.revision, engine.budget, engine.anatomy)
        self.surveyed = engine.surveyed
        self.always = engine.always
        self.prompter = prompter
        self.source = source

    @property
    def prompt_facts(self) -> dict[str, Any]:
        spelling = SpellingFacts(str(self.prompter.spelling), self.prompter.pieces(Problem(356123, 247911)))
        return {"spelling": spelling, "example_prompt": self.prompter.text(Problem(44, 28))}

    def with_prompting(self, prompting: Prompting) -> "SumEngine":
        return SumEngine(self, Prompter(self.tokenizer, prompting, self.prompter.context), self.source)

    def each(
        self,
        problems: Sequence[Problem],
        work: Callable[[list[Prompt]], Iterable[Outcome]],
        purpose: Purpose = "record",
        answers: bool = False,
    ) -> list[Outcome]:
        """Return each problem's outcome. `work` gets prompts of one layout, with room for their `answers` if asked."""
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
        """Do as `each` does, for items that hold a prompt and something more."""

        def tokens(item: Item) -> int:
            layout = prompt(item).layout
            return layout.length - layout.start + (layout.width + 2 if answers else 0)

        return self.in_batches(items, work, lambda item: prompt(item).layout, tokens, purpose)

    def start(self, prompts: Sequence[Prompt]) -> tuple[Annotated[Tensor, "rows tokens"], Cache]:
        """Return the tokens of prompts of one layout, and the cache of what they share before their first digit."""
        return self.split_prefix([prompt.tokens for prompt in prompts], prompts[0].layout.start)

    def run(self, prompts: Sequence[Prompt], edits: Sequence[Edit] = (), keep: Collection[tuple[str, int]] = ()) -> Run:
        """Make a pass over prompts of one layout."""
        return self.forward(*self.start(prompts), edits, keep)

    def at_the_end(self, prompts: Sequence[Prompt], keep: Collection[tuple[str, int]] = ()) -> Run:
        """Make a pass for work that reads or edits only the last token. What comes before it is shared."""
        return self.forward(
            *self.split_prefix([each.tokens for each in prompts], len(prompts[0].tokens) - 1), keep=keep
        )

    def read(self, prompts: Sequence[Prompt], keep: Collection[tuple[str, int]]) -> Run:
        """Make a pass without logits, and without the layers after those that are kept."""
        return self.forward(*self.start(prompts), keep=keep, last_tokens=0)

    def judged(self, prompts: Sequence[Prompt], logits: Annotated[Tensor, "rows vocabulary"]) -> list[dict[str, Any]]:
        """Return each problem and the digit that it is at. `flipped` is the digit with the carry the other way."""
        at = prompts[0].digit
        digits = self.prompter.later_tokens if at else self.prompter.digit_tokens
        problems = [prompt.problem for prompt in prompts]
        wanted = [[each.digit(at, each.carries_into(at) != flip) for flip in (False, True)] for each in problems]
        tokens = torch.tensor(digits, device=logits.device)
        chosen = tokens[torch.tensor(wanted, device=logits.device)]
        probability = logits.softmax(-1)
        parts = [chosen == logits.argmax(1, True), probability.gather(1, chosen), probability[:, tokens].sum(1, True)]
        return [
            problem.described_with_chain(at)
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


@contextmanager
def open_sums(
    model: Any,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    problems: Sequence[Problem] = (),
) -> Iterator[SumEngine]:
    """Yield an engine for a hub id, a folder, an opened model, or a loaded one, which is handed back as it was.

    The widest of the `problems` is formatted first, so that work that cannot be done is refused early.
    """
    source, prompting = find_model(model, tokenizer, prompting, loading)
    prompter = Prompter(source.tokenizer, prompting, source.context)
    prompter.check(problems)
    if (tuned_with := remembered_prompt(source)) not in (None, prompter.prompting):
        warnings.warn(
            f"{source.name} was tuned with another prompt: {tuned_with}. Leave out the prompt's options to use that.",
            CarrylensWarning,
            stacklevel=4,
        )
    with open_engine(source) as plain:
        engine = SumEngine(plain, prompter, source.held(plain))
        engine.budget.within(lambda: _try_the_prompt(engine))
        yield engine


def _try_the_prompt(engine: SumEngine) -> None:
    prompt = engine.prompter.prompt(Problem(356, 247))
    digits = list(engine.prompter.digit_tokens)
    if max(digits) >= engine.anatomy.vocabulary:
        raise CarrylensError(f"The tokenizer has tokens that {engine.name} lacks. Pass the model's own tokenizer.")
    on_digits = float(engine.run([prompt]).logits[0, 0].softmax(-1)[digits].sum())
    if engine.prompter.spelling.regular and (
        advice := template_advice(on_digits, repr(engine.prompter.text(prompt.problem)[-60:]))
    ):
        warnings.warn(advice, CarrylensWarning, stacklevel=7)


Arguments = ParamSpec("Arguments")


def on_sums(
    measure: Callable[Concatenate[SumEngine, Arguments], Outcome],
) -> Callable[Concatenate[Any, Arguments], Outcome]:
    """Let a measurement take an opened model in the place of its engine."""

    @wraps(measure)
    def measured(model: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        held = model if isinstance(model, SumEngine) else getattr(model, "_engine", None)
        with open_sums(model) if held is None else nullcontext(held) as engine:
            return engine.budget.within(lambda: measure(engine, *args, **kwargs))

    return measured
