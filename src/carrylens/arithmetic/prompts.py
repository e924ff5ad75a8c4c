"""Problems become tokens, and each column's digit is found among them.

Digits are found by character offsets in the tokenization of the whole text: a digit encoded alone may come out as
other tokens. Tracing, decoding and calibration all use this one formatter.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

from carrylens.arithmetic.problem import OPS, Pair, Problem, Side
from carrylens.arithmetic.prompting import Prompting
from carrylens.arithmetic.sampling import stable_hash, uniform_problems
from carrylens.defaults import DEFAULT_MODEL
from carrylens.errors import CarrylensError

_SINGLE_DIGIT_MODELS = f"{DEFAULT_MODEL}, mistralai/Mistral-7B-v0.1, google/gemma-2-2b or Qwen/Qwen2.5-1.5B"


@dataclass(frozen=True)
class Layout:
    """Where the operands' digits sit among a prompt's tokens. It says nothing of their values."""

    length: int
    x: tuple[int, ...]
    y: tuple[int, ...]

    @property
    def width(self) -> int:
        return max(len(self.x), len(self.y))

    @property
    def start(self) -> int:
        """The position of the first operand digit; the tokens before it do not depend on the problem."""
        return min(self.x[0], self.y[0])

    def position(self, side: Side, column: int | None) -> int | None:
        """The token of one operand's digit in a column; None where it has no digit there."""
        positions = self.x if side == "x" else self.y
        if column is None:
            return None
        index = column - (self.width - len(positions))
        return positions[index] if 0 <= index < len(positions) else None

    def column(self, column: int | None) -> list[int]:
        """The tokens of a column: two, or fewer where an operand is short."""
        return [at for at in (self.position("x", column), self.position("y", column)) if at is not None]


@dataclass(frozen=True)
class Prompt:
    problem: Problem
    tokens: tuple[int, ...]
    layout: Layout


class Prompter:
    """Formats problems for one tokenizer. Building one checks the tokenizer and the template together."""

    def __init__(self, tokenizer: Any, prompting: Prompting, context: int | None = None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise CarrylensError("This tokenizer gives no character offsets. Load one that has a tokenizer.json.")
        if prompting.chat and not tokenizer.chat_template:
            raise CarrylensError("This tokenizer has no chat template. Leave out --chat, or use an instruct model.")
        self.tokenizer, self.prompting, self.context = tokenizer, prompting.settled(), context
        shots = range(prompting.shots)
        self._examples = {op: [uniform_problems(2 + i % 3, i + 1, "tune", op=op)[-1] for i in shots] for op in OPS}
        self.prompt(Problem(1234567, 1000990))
        self.digit_tokens = self._find_digit_tokens()

    def prompt(self, problem: Problem, like: Problem | None = None) -> Prompt:
        """The prompt of a problem, with the same prefix as `like` gets if that is given."""
        text, starts = self._text(problem, like or problem)
        tokens, spans = self._encode(text)
        if self.context is not None and len(tokens) + len(problem.answer) + 1 > self.context:
            raise CarrylensError(
                f"A {problem.width}-digit problem and its answer take {len(tokens) + len(problem.answer) + 1} tokens, "
                f"and the model's context holds {self.context}. Use shorter problems or fewer shots."
            )
        owner = {char: position for position, (start, end) in enumerate(spans) for char in range(start, end)}
        x, y = (
            tuple(owner.get(starts[side] + index, -1) for index in range(len(str(operand))))
            for side, operand in (("x", problem.x), ("y", problem.y))
        )
        if -1 in x + y or len(set(x + y)) < len(x + y):
            first = min(position for position in (*x, *y, len(spans)) if position >= 0)
            raise CarrylensError(
                f"This tokenizer merges digits: it splits {problem} as {_show(text, spans[first:])}. carrylens needs "
                f"a token for each digit. Use a model such as {_SINGLE_DIGIT_MODELS}."
            )
        return Prompt(problem, tuple(tokens), Layout(len(tokens), x, y))

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise if the longest problem of either operation cannot be put to the model."""
        for op in {problem.op for problem in problems}:
            self.prompt(max((p for p in problems if p.op == op), key=lambda p: len(str(p)) + len(p.answer)))

    def pair(self, pair: Pair) -> tuple[Prompt, Prompt]:
        base, source = self.prompt(pair.base), self.prompt(pair.source, like=pair.base)
        if base.layout != source.layout:
            raise CarrylensError(f"{pair.base} and {pair.source} do not tokenize alike. Put spaces around the fields.")
        return base, source

    def text(self, problem: Problem) -> str:
        return self._text(problem, problem)[0]

    def answer_tokens(self, problem: Problem) -> list[int]:
        return [self.digit_tokens[int(digit)] for digit in problem.answer]

    def decode(self, tokens: Sequence[int]) -> str:
        # After a digit, because SentencePiece drops the leading space of whatever it decodes first.
        return self.tokenizer.decode([self.digit_tokens[0], *tokens], clean_up_tokenization_spaces=False)[1:]

    def _fill(self, problem: Problem, prefix: str) -> tuple[str, dict[str, int]]:
        template = self.prompting.template
        if problem.op == "-" and not re.search(r"\{x\}.*\{op\}.*\{y\}", template, re.DOTALL):
            raise CarrylensError(
                f"The template {template!r} cannot show the subtraction {problem}. Put {{op}} between {{x}} and {{y}}."
            )
        fields = {"x": str(problem.x), "y": str(problem.y), "op": problem.op, "prefix": prefix}
        text, starts = "", {}
        for literal, name, _, _ in Formatter().parse(template):
            # An empty prefix must not leave its space behind.
            text += literal.lstrip(" ") if "prefix" in starts and not text else literal
            if name is not None:
                starts[name] = len(text)
                text += fields[name]
        return text, starts

    def _text(self, problem: Problem, like: Problem) -> tuple[str, dict[str, int]]:
        prompting = self.prompting
        prefixes = prompting.prefixes(problem.op)
        prefix = prefixes[stable_hash(f"prefix {like}") % len(prefixes)]
        question, starts = self._fill(problem, prefix)
        solved = [(self._fill(example, prefix)[0], example.answer) for example in self._examples[problem.op]]
        if not prompting.chat:
            text = "".join(f"{asked}{answer}\n" for asked, answer in solved) + question
            offset = len(text) - len(question)
        else:
            turns = [turn for asked, answer in solved for turn in (asked, prompting.reply + answer)] + [question]
            messages = [{"role": ("user", "assistant")[i % 2], "content": turn.strip()} for i, turn in enumerate(turns)]
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            if question.strip() not in text:
                raise CarrylensError("The chat template rewrites the user's text. Leave out --chat.")
            offset = text.rindex(question.strip()) - (len(question) - len(question.lstrip()))
            text += prompting.reply
        return text, {name: offset + start for name, start in starts.items()}

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        # A chat template writes its own special tokens.
        encoded = self.tokenizer(text, add_special_tokens=not self.prompting.chat, return_offsets_mapping=True)
        tokens, spans = list(encoded["input_ids"]), list(encoded["offset_mapping"])
        if tokens[:2] == [self.tokenizer.bos_token_id] * 2:
            del tokens[0], spans[0]
        if tokens[-1] == self.tokenizer.eos_token_id and spans[-1][0] == spans[-1][1]:
            del tokens[-1], spans[-1]
        return tokens, spans

    def _find_digit_tokens(self) -> tuple[int, ...]:
        text = self.text(Problem(44, 28))
        before, _ = self._encode(text)
        found = []
        for digit in "0123456789":
            tokens, spans = self._encode(text + digit * 2)
            if tokens[:-2] != before or tokens[-1] != tokens[-2]:
                raise CarrylensError(
                    f"This tokenizer does not write an answer digit by digit after the prompt: it ends "
                    f"{_show(text + digit * 2, spans[-4:])}. End the template with another character, such as '=', "
                    f"or use a model such as {_SINGLE_DIGIT_MODELS}."
                )
            found.append(tokens[-1])
        return tuple(found)


def _show(text: str, spans: Sequence[tuple[int, int]]) -> str:
    return " ".join(repr(text[start:end]) for start, end in spans)


def tokens_in(problem: Problem) -> int:
    """The usual length of a prompt after its shared prefix."""
    return 2 * problem.width + 4
