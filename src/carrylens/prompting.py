"""The settings by which a problem is put to a model."""

import re
from dataclasses import asdict, dataclass, replace
from string import Formatter
from typing import Any, Literal, get_args

from carrylens.errors import CarrylensError

SpellingName = Literal["auto", "written", "spaced", "commas"]
# The prompts of the paper's Table 4.
PAPER_PREFIXES = (
    "Do math calculations:",
    "Calculate:",
    "Compute the following sum:",
    "Solve the addition:",
    "Calculate the result of:",
    "Solve the following problem:",
    "Perform the calculation:",
    "Determine the result of:",
    "Find the value of:",
    "Complete the calculation:",
    "What is the solution to:",
    "Solve this equation:",
    "Compute the answer for:",
    "What is the sum of:",
    "Figure out the result of:",
    "Determine the answer to:",
    "Find the solution to:",
    "Perform the operation:",
)


_LITTLE_ON_DIGITS = 0.5
_OPERAND = r"\{[xy]\}"
# Any sign but a plus or a mark that only lists the operands, and the words for the other operations.
_NOT_PLUS = (
    r"(?:[^\w\s+\uff0b\u2795,;|&(){}\[\]$'\"`\\\u3001\uff0c]{1,2}|x|\\(?:times|cdot|div|bmod)|times|multiplied by"
    r"|divided by|over|mod|modulo|minus|less|take away|subtracted from|to the power of)"
)
_ANY_SIGN = r"(?:[-+*/x\u00d7\u00f7\u00b7^%\u2212]|\*\*|//|\{op\}|\\times|\\cdot|plus|minus|times|divided by|mod)"
# Only spaces and brackets come between the parts, so that a solved example on another line is no part of the question.
_OTHER_QUESTION = re.compile(
    rf"{_OPERAND}[\s)$]*{_NOT_PLUS}[\s($]*{_OPERAND}"
    rf"|{_OPERAND}[ )]*{_ANY_SIGN}[ (]*\d+|\d+[ )]*{_ANY_SIGN}[ (]*{_OPERAND}"
    rf"|(?:multiply|divide|subtract|(?:product|difference|average|mean) (?:of|between)) {_OPERAND}",
    re.IGNORECASE,
)
_NUMBERING = re.compile(r"\b(?:problem|question|example|exercise|q) ?\d+", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """How a problem becomes text.

    Parameters
    ----------
    template
        The prompt, with {x} and {y} once each, and {op} and {prefix} if wanted. The answer must come
        next, so most templates end with a space.
    prefix
        The text for {prefix}, by default Calculate: (and paper in the paper preset). The word paper gives each
        problem one of the paper's 18 prefixes.
    shots
        How many solved examples come before the problem.
    chat
        Put the prompt in the tokenizer's chat template, as the user's turn.
    reply
        With chat, the start of the assistant's turn, up to the answer.
    spelling
        How numbers are written: written (356), spaced (3 5 6) or commas (1,356). auto is written, unless the
        tokenizer merges digits irregularly, and then spaced.
    """

    template: str = "{prefix} {x} {op} {y} = "
    prefix: str | None = None
    shots: int = 0
    chat: bool = False
    reply: str = "The answer is "
    spelling: SpellingName = "auto"

    def __post_init__(self) -> None:
        if not 0 <= self.shots <= 100:
            raise CarrylensError(f"Cannot use {self.shots} shots. Choose 0 to 100.")
        if self.spelling not in get_args(SpellingName):
            raise CarrylensError(f"Unknown spelling {self.spelling!r}. Choose auto, written, spaced or commas.")
        if fault := _template_fault(self.template):
            raise CarrylensError(
                f"The template {self.template!r} {fault}. A good one is 'Calculate: {{x}} + {{y}} = '; "
                "it may also hold {op} and {prefix}, and a literal brace is written twice."
            )

    def prefixes(self, op: str) -> list[str]:
        """Three of the paper's prefixes ask for a sum, so a difference never gets those."""
        prefix = self.settled().prefix or ""
        if prefix != "paper":
            return [prefix]
        return [each for each in PAPER_PREFIXES if op == "+" or not re.search("sum|addition", each)]

    def stored(self) -> dict[str, Any]:
        """Return the settings without a spelling that was not chosen, as in format 1."""
        return {name: value for name, value in asdict(self).items() if (name, value) != ("spelling", "auto")}

    def doubts(self, on_digits: float) -> list[str]:
        """Return what may be wrong with this prompt, if a model puts that much probability on digits after it."""
        return list(filter(None, [other_question(self.template), template_advice(on_digits, "the prompt")]))

    def settled(self, paper: bool = False) -> "Prompting":
        """Return the settings with the default prefix, or that of a `paper` preset, filled in, as it is stored and
        compared.
        """
        return self if self.prefix is not None else replace(self, prefix="paper" if paper else "Calculate:")


def template_advice(on_digits: float, prompt: str) -> str | None:
    """Return what to tell a user whose model gives digits this much of the probability after `prompt`, if anything."""
    if on_digits >= _LITTLE_ON_DIGITS:
        return None
    return (
        f"Only {on_digits:.0%} of the probability after {prompt} is on digits. Check that the template ends where the "
        "answer starts; most need a closing space."
    )


def other_question(template: str) -> str | None:
    """Return why a template cannot be used, if it asks for something else than the sum or the difference."""
    if not (found := _OTHER_QUESTION.search(_NUMBERING.sub("", template))):
        return None
    return (
        f"The template asks for something other than the sum, since it holds {found[0]!r}. Answers are compared with "
        "x + y, or x - y, so a right answer to that question would count as a mistake. Use {x} {op} {y}."
    )


def _template_fault(template: str) -> str | None:
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        return "has an unmatched brace"
    names = [name for _, name, _, _ in parts if name is not None]
    if unknown := [name for name in names if name not in ("x", "y", "op", "prefix")]:
        return f"has the unknown field {{{unknown[0]}}}"
    if any(spec or conversion for _, _, spec, conversion in parts):
        return "formats a field, which would move its digits"
    if names.count("x") != 1 or names.count("y") != 1:
        return "must hold {x} and {y} exactly once each"
    if re.search(r"\{[xy]\}\s*(-|minus)\s*\{[xy]\}", template):
        return "would show a sum as a difference; write {op} for the sign"
    marked = template.format(x="\0", y="\0", op="+", prefix="P")
    if marked.endswith("\0") or "\0\0" in marked or any(f"{d}\0" in marked or f"\0{d}" in marked for d in "0123456789"):
        return "lets an operand run into another number or into the answer"
    return None
