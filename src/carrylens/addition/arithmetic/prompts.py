"""Problems become tokens, and each column's digit is found among them.

Digits are found by character offsets in the tokenization of the whole text: a digit encoded alone may come out as
other tokens. Tracing, decoding and calibration all use this one formatter.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import accumulate, pairwise
from string import Formatter
from typing import Any

from carrylens.addition.arithmetic.notation import OPS
from carrylens.addition.arithmetic.problem import SIDES, Pair, Problem, Side, split_digits
from carrylens.addition.arithmetic.sampling import stable_hash, uniform_problems
from carrylens.errors import CarrylensError, Unsupported
from carrylens.prompting import Prompting, other_question

_NAMES = {"written": "as written", "spaced": "with spaces between the digits", "commas": "with commas"}
_SEPARATORS = {"written": ("", 1), "spaced": (" ", 1), "commas": (",", 3)}
# Some templates hold today's date. With a fixed one, a run can go on tomorrow.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_DAY = date(2025, 1, 1)
_MARK = "ANSWERMARK"
Spans = Sequence[tuple[int, int]]
_EXAMPLE = Problem(44, 28)
# Long and varied enough that a tokenizer with irregular merges cannot pass for a regular one.
_PROBES = (Problem(123456789012, 100099000007), Problem(200020193141, 555555867530))


@dataclass(frozen=True)
class Spelling:
    """Each token holds `group` digits. If it is not `regular`, tokens hold any number, and there are no columns."""

    name: str = "written"
    group: int = 1
    regular: bool = True

    def spell(self, number: str) -> str:
        separator, size = _SEPARATORS[self.name]
        digits = number.removeprefix("-")
        return number[: -len(digits)] + separator.join(split_digits(digits, size))

    def read(self, text: str) -> str:
        """Return what a model wrote, without this spelling's spaces. Commas are read under any spelling."""
        return re.sub(r"(?<=[-0-9]) (?=[0-9]|$)", "", text) if self.name == "spaced" else text

    def __str__(self) -> str:
        held = "one digit" if self.group == 1 else f"{self.group} digits"
        return f"{_NAMES[self.name]}; {f'a column is a token of {held}' if self.regular else 'tokens are irregular'}"


def chat_text(tokenizer: Any, turns: Sequence[str]) -> str:
    """`turns` are the user's and the assistant's by turns, and end with the user's.

    A model that thinks first is asked not to. Its template knows what comes before a finished answer, such as an empty
    thought or a channel's name, so where that differs from the usual opening of a turn, it is used.
    """
    messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate([*turns, _MARK])]
    template = _TODAY.sub(lambda found: repr(_DAY.strftime(found[2])), tokenizer.get_chat_template())
    options = {"tokenize": False, "enable_thinking": False, "chat_template": template}
    opened = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
    answered, mark, _ = tokenizer.apply_chat_template(messages, **options).rpartition(_MARK)
    text = answered if mark and answered.strip() != opened.strip() and not _closes_a_thought(opened) else opened
    if turns[-1] not in text:
        raise CarrylensError("The chat template rewrites the user's text. Leave out --chat.")
    return text + "</think>\n\n" if re.search(r"<think>\s*$", text) else text


def _closes_a_thought(text: str) -> bool:
    return re.search(r"(</think>|<channel\|>)\s*$", text) is not None


DECIDING = "deciding column"


@dataclass(frozen=True)
class Layout:
    """Where the operands' digits sit among a prompt's tokens. It says nothing of their values.

    Unless it `has_columns`, the tokens cut across the columns, and the prompt can only be answered.
    """

    length: int
    x: tuple[int, ...]
    y: tuple[int, ...]
    has_columns: bool = True

    @property
    def width(self) -> int:
        return max(len(self.x), len(self.y))

    @property
    def start(self) -> int:
        """Return the position of the first operand digit; the tokens before it do not depend on the problem."""
        return min(self.x[0], self.y[0])

    def position(self, side: Side, column: int | None) -> int | None:
        """Return the token of one operand's digit in a column; None where it has no digit there."""
        if not self.has_columns:
            raise _no_columns("these operands")
        positions = self.x if side == "x" else self.y
        if column is None:
            return None
        index = column - (self.width - len(positions))
        return positions[index] if 0 <= index < len(positions) else None

    def column(self, column: int | None) -> list[int]:
        """Return the tokens of a column: two, or fewer where an operand is short."""
        return [at for at in (self.position("x", column), self.position("y", column)) if at is not None]


@dataclass(frozen=True)
class Prompt:
    """A problem's tokens. They end with the right answer's before one `digit`, which counts from 0."""

    problem: Problem
    tokens: tuple[int, ...]
    layout: Layout
    digit: int = 0

    @property
    def places(self) -> dict[str, Sequence[int]]:
        """Return the positions of the operands, of each column and digit, and of those that decide the digit's carry.

        Columns and digits count from 1, from the left, as in `column 2` and `x2`.
        """
        layout = self.layout
        places: dict[str, Sequence[int]] = {"x": layout.x, "y": layout.y}
        if not layout.has_columns:
            return places
        deciding = places[DECIDING] = layout.column(self.problem.deciding(self.digit))
        for side in SIDES:
            places[f"deciding {side}"] = [at for at in deciding if at in places[side]]
        for column in range(layout.width):
            own = places[f"column {column + 1}"] = layout.column(column)
            places |= {f"{side}{column + 1}": [at for at in own if at in places[side]] for side in SIDES}
        return places


class Prompter:
    """It formats problems for one tokenizer. Building one checks the tokenizer and the template together."""

    def __init__(self, tokenizer: Any, prompting: Prompting, context: int | None = None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise CarrylensError("This tokenizer gives no character offsets. Load one that has a tokenizer.json.")
        if prompting.chat and not tokenizer.chat_template:
            raise CarrylensError("This tokenizer has no chat template. Leave out --chat, or use an instruct model.")
        if fault := other_question(prompting.template.replace("{prefix}", prompting.prefix or "")):
            raise CarrylensError(fault)
        self.tokenizer = tokenizer
        self.prompting = prompting.settled()
        self.context = context
        shots = range(prompting.shots)
        self._examples = {op: [uniform_problems(2 + i % 3, i + 1, "tune", op=op)[-1] for i in shots] for op in OPS}
        self.spelling = Spelling()
        self._joins_space = False
        for name in ("written", "spaced") if prompting.spelling == "auto" else (prompting.spelling,):
            if self._tries(name):
                break
        else:
            if prompting.spelling == "auto":
                raise CarrylensError(
                    f"This tokenizer gives a digit no token of its own, even between spaces: {self.pieces()}. End the "
                    "template with another character, such as '=', or give --spelling written, which only solves."
                )

    @property
    def group(self) -> int:
        return self.spelling.group

    @cached_property
    def digit_tokens(self) -> tuple[int, ...]:
        """Return, for each value of a column, the first token of an answer that starts with it."""
        text = self.text(_EXAMPLE)
        before = len(self._encode(text)[0])
        return tuple(self._encode(text + self._answer_text(str(value)))[0][before] for value in range(10**self.group))

    @cached_property
    def later_tokens(self) -> tuple[int, ...]:
        """Return, for each value of a column, its token after the first of an answer."""
        base = 10**self.group
        sums = [Problem(base * (base - 1), value, group=self.group) for value in range(base)]
        return tuple(self.answer_tokens(problem)[self.answer_places(problem)[1]] for problem in sums)

    @cached_property
    def number_tokens(self) -> list[int]:
        """Return the tokens with which a number can go on: its digits, and this spelling's separators."""
        return sorted({*self.digit_tokens, *self.later_tokens, *self.answer_tokens(_PROBES[0])})

    def tokens_before(self, problem: Problem, digit: int) -> list[int]:
        """Return the tokens of the right answer that come before one of its digits, counted from 0."""
        return self.answer_tokens(problem)[: self.answer_places(problem)[digit]] if digit else []

    @cached_property
    def is_plain(self) -> bool:
        """Say whether an answer is one token for each digit, and nothing else."""
        answers = (self._answer(problem)[0] for problem in _PROBES)
        wanted = ([self.digit_tokens[int(digit)] for digit in problem.answer] for problem in _PROBES)
        return self.spelling.regular and self.group == 1 and list(answers) == list(wanted)

    def prompt(self, problem: Problem, like: Problem | None = None) -> Prompt:
        """Return the prompt of a problem, with the same prefix as `like` gets if that is given."""
        text, starts = self._text(problem, like or problem)
        tokens, spans = self._encode(text)
        if (
            self.context is not None
            and (needed := len(tokens) + len(self.spelling.spell(problem.answer)) + 1) > self.context
        ):
            raise Unsupported(
                f"A {problem.digits}-digit problem and its answer take {needed} tokens, and the model's context holds "
                f"{self.context}. Use shorter problems or fewer shots."
            )
        (x, x_fits), (y, y_fits) = (
            self._tokens_of(str(operand), starts[side], spans) for side, operand in (("x", problem.x), ("y", problem.y))
        )
        layout = Layout(len(tokens), x, y, x_fits and y_fits and not set(x) & set(y))
        return Prompt(problem.in_groups(self.group), tuple(tokens), layout)

    def before_digit(self, problem: Problem, digit: int) -> Prompt:
        """Return the prompt of a problem, followed by its right answer up to one digit, counted from 0."""
        prompt = self.prompt(problem)
        tokens = prompt.tokens + tuple(self.tokens_before(prompt.problem, digit))
        return Prompt(prompt.problem, tokens, replace(prompt.layout, length=len(tokens)), digit)

    def pieces(self, problem: Problem = _PROBES[0]) -> list[str]:
        """Return the tokens of a solved problem, from its first digit on."""
        prompt = self.prompt(problem)
        return [self.decode([token]) for token in (*prompt.tokens[prompt.layout.start :], *self._answer(problem)[0])]

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise if the longest problem of either operation cannot be put to the model."""
        for op in {problem.op for problem in problems}:
            self.prompt(max((p for p in problems if p.op == op), key=lambda p: len(str(p)) + len(p.answer)))

    def pair(self, pair: Pair) -> tuple[Prompt, Prompt]:
        base = self.prompt(pair.base)
        source = self.prompt(pair.source, like=pair.base)
        if base.layout != source.layout:
            raise CarrylensError(f"{pair.base} and {pair.source} do not tokenize alike. Put spaces around the fields.")
        return base, source

    def text(self, problem: Problem, like: Problem | None = None) -> str:
        return self._text(problem, like or problem)[0]

    def answer_tokens(self, problem: Problem) -> list[int]:
        if self.is_plain and not problem.negative:
            return [self.digit_tokens[int(digit)] for digit in problem.answer]
        return self._answer(problem)[0]

    def answer_places(self, problem: Problem) -> tuple[int, ...]:
        """Return the index among the answer's tokens of each of its columns."""
        if self.is_plain:
            return tuple(range(len(problem.answer)))
        _, places, fits = self._answer(problem)
        if not fits:
            raise _no_columns(f"the answer {problem.answer}")
        return places

    def has_columns(self, problem: Problem) -> bool:
        return self.prompt(problem).layout.has_columns and self._answer(problem)[2]

    def decode(self, tokens: Sequence[int]) -> str:
        # After a digit, because SentencePiece drops the leading space of whatever it decodes first.
        text = self.tokenizer.decode([self._zero, *tokens], clean_up_tokenization_spaces=False)
        return text.partition("0")[2]

    @cached_property
    def spaced_minus(self) -> int | None:
        """Return the one token of a prompt's closing space and a minus sign, where a digit would leave that space
        alone.
        """
        return self._token_with_the_space("-7")

    def _token_with_the_space(self, answer: str) -> int | None:
        """Return the token into which the answer's start and the prompt's closing space merge, if they do."""
        text = self.text(_EXAMPLE)
        before = self._encode(text)[0]
        whole = self._encode(text + answer)[0]
        return whole[len(before) - 1] if text.endswith(" ") and whole[: len(before)] != before else None

    @cached_property
    def _zero(self) -> int:
        return self.tokenizer.encode("0", add_special_tokens=False)[-1]

    def _tries(self, name: str) -> bool:
        """Take up this spelling, and say whether its tokens are columns."""
        self.spelling = Spelling(name)
        self._joins_space = False
        self._joins_space = self._token_with_the_space("7") is not None
        for group in (1, 2, 3):
            self.spelling = Spelling(name, group)
            context = self.context
            self.context = None
            is_regular = all(map(self.has_columns, _PROBES))
            self.context = context
            if is_regular and len(set(self.digit_tokens)) == 10**group:
                return True
            vars(self).pop("digit_tokens", None)
        self.spelling = Spelling(name, regular=False)
        return False

    def _answer(self, problem: Problem) -> tuple[list[int], tuple[int, ...], bool]:
        """Return its tokens, the indices of those that hold digits, and whether those are its columns."""
        text = self.text(problem)
        written = self._answer_text(problem.answer)
        before = self._encode(text)[0]
        (tokens, spans) = self._encode(text + written)
        if tokens[: len(before)] != before:
            return list(self.tokenizer.encode(written, add_special_tokens=False)), (), False
        digits = problem.answer.removeprefix("-")
        start = len(text + written) - len(self.spelling.spell(digits))
        return tokens[len(before) :], *self._tokens_of(digits, start, spans[len(before) :])

    def _answer_text(self, answer: str) -> str:
        spelled = self.spelling.spell(answer)
        return f" {spelled}" if self._joins_space else spelled

    def _tokens_of(self, digits: str, start: int, spans: Spans) -> tuple[tuple[int, ...], bool]:
        """Return the tokens that hold a number which is spelled from `start` on, and whether each is one of its
        columns.
        """
        owner = {char: at for at, (first, end) in enumerate(spans) if end > start for char in range(first, end)}
        owners = [owner.get(start + i, -1) for i, char in enumerate(self.spelling.spell(digits)) if char.isdigit()]
        ends = pairwise(accumulate(map(len, split_digits(digits, self.group)), initial=0))
        columns = [set(owners[first:end]) for first, end in ends]
        tokens = tuple(dict.fromkeys(owners))
        return tokens, self.spelling.regular and -1 not in tokens and columns == [{token} for token in tokens]

    def _fill(self, problem: Problem, prefix: str) -> tuple[str, dict[str, int]]:
        template = self.prompting.template
        if problem.op == "-" and not re.search(r"\{x\}.*\{op\}.*\{y\}", template, re.DOTALL):
            raise CarrylensError(
                f"The template {template!r} cannot show the subtraction {problem}. Put {{op}} between {{x}} and {{y}}."
            )
        x, y = (self.spelling.spell(str(operand)) for operand in (problem.x, problem.y))
        fields = {"x": x, "y": y, "op": problem.op, "prefix": prefix}
        text = ""
        starts = {}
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
        solved = [
            (self._fill(each, prefix)[0], self.spelling.spell(each.answer)) for each in self._examples[problem.op]
        ]
        if not prompting.chat:
            text = "".join(f"{asked}{answer}\n" for asked, answer in solved) + question
            offset = len(text) - len(question)
        else:
            turns = [turn for asked, answer in solved for turn in (asked, prompting.reply + answer)] + [question]
            text = chat_text(self.tokenizer, [turn.strip() for turn in turns])
            offset = text.rindex(question.strip()) - (len(question) - len(question.lstrip()))
            text += prompting.reply
        # Where the tokenizer joins the closing space to what follows, it belongs to the answer's first token.
        text = text.removesuffix(" ") if self._joins_space else text
        return text, {name: offset + start for name, start in starts.items()}

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        # A chat template writes its own special tokens.
        encoded = self.tokenizer(text, add_special_tokens=not self.prompting.chat, return_offsets_mapping=True)
        tokens = list(encoded["input_ids"])
        spans = list(encoded["offset_mapping"])
        if tokens[:2] == [self.tokenizer.bos_token_id] * 2:
            del tokens[0], spans[0]
        if tokens[-1] == self.tokenizer.eos_token_id and spans[-1][0] == spans[-1][1]:
            del tokens[-1], spans[-1]
        return tokens, spans


def _no_columns(what: str) -> Unsupported:
    return Unsupported(
        f"The tokens of {what} are not the sum's columns, so no column can be read or edited. Use numbers that fill "
        "whole tokens, or --spelling spaced."
    )


def tokens_in(problem: Problem) -> int:
    """Return the usual length of a prompt after its shared prefix."""
    return 2 * problem.width + 4
