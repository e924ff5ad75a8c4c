"""Numbers, signs and problems as people write them. Whatever could be misread raises `Unreadable` with the reason."""

import re
import unicodedata
from typing import Literal, NamedTuple

from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import Unreadable

Op = Literal["+", "-"]

OPS: tuple[Op, Op] = ("+", "-")

MAX_DIGITS = 1000


def checked_op(op: Op) -> Op:
    if op not in OPS:
        raise CarrylensError(f"The operator {op!r} is not supported. Use '+' or '-'.")
    return op


_SIGNS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-") | {"\u2019": "'", "\u200b": "", "\ufeff": ""}
)
_OPERATORS: dict[str, Op] = {"+": "+", "plus": "+", "add": "+", "addition": "+", "sum": "+"}
_OPERATORS |= dict.fromkeys(("-", "minus", "sub", "subtract", "subtraction"), "-")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,' _])[0-9]{3}(?:\1[0-9]{3})*|[1-9][0-9]{0,2}(?:\.[0-9]{3}){2,}")
# A run of digits and the marks that can stand inside a number; `read_number` then judges it.
_NUMERAL = r"(?:\.(?=[0-9]))?[0-9]++(?:[.,' _][0-9]++)*+(?:[eE][+-]?[0-9]++)?"
_PROBLEM = re.compile(
    rf"(?P<before>[^0-9]*?)(?P<x>{_NUMERAL})(?P<between>[^0-9]*?)(?P<y>{_NUMERAL})(?P<after>.*)", re.DOTALL
)
# Words that ask a question without changing it. Any other word might, as in "twice" or "squared".
_HARMLESS = re.compile(
    r"(?:[\s:?$\"']|\b(?:q|a|question|answer|what's|what|how|much|is|the|calculate|compute|evaluate|solve|find|work|out"
    r"|result|value|of|please|equals?|to|does|add|determine|give)\b)*+",
    re.IGNORECASE,
)
_STATED = re.compile(rf"(?P<words>[^0-9]*?)(?P<answer>-?{_NUMERAL})?[\s.$?\"']*+", re.DOTALL)
_LONGEST_TEXT = 8 * MAX_DIGITS
_FLOAT_DIGITS = 15
# The words that end the text before x, the word between the operands, and the operator that they mean.
_WORDED: list[tuple[str, str, Op]] = [
    (r"add(?: the numbers)?|(?:sum|total)(?: of)?", "and", "+"),
    ("add", "to", "+"),
    ("difference (?:between|of)", "and", "-"),
    ("subtract|take", "from", "-"),
]


def tidy(text: str) -> str:
    """Full-width digits and signs, odd spaces and dashes become plain. A power or a fraction stays what it is."""
    if not text.isascii():
        text = "".join(c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in text)
        text = text.translate(_SIGNS)
    return text.strip()


def read_number(text: str) -> int:
    """Read a whole number from 0 up."""
    if text.isascii() and text.isdigit() and len(text) <= MAX_DIGITS:
        return int(text)
    text = tidy(text).removeprefix("'").removeprefix("+")
    if not text:
        raise Unreadable("an operand is missing")
    if len(text) > _LONGEST_TEXT:
        raise Unreadable(f"an operand has more than {MAX_DIGITS} digits")
    if re.fullmatch(r"- ?[0-9].*|\([0-9.,]+\)", text):
        raise Unreadable(f"the operand {_shown(text)} is negative")
    if re.fullmatch(r"[0-9.,]+[eE][+-]?[0-9]+", text):
        return _read_scientific(text)
    # 123.000 might be 123 thousand, so only one or two zeros are taken for a spreadsheet's decimals.
    whole = re.sub(r"[.,]00?$", "", text)
    digits = re.sub(r"[^0-9]", "", whole) if _GROUPED.fullmatch(whole) else whole
    if not (digits.isascii() and digits.isdigit()):
        raise Unreadable(
            f"{_shown(text)} is {'a decimal' if re.fullmatch(r'[0-9]*[.,][0-9]+', text) else 'not a whole number'}"
        )
    if whole != text and len(digits) > _FLOAT_DIGITS:
        raise Unreadable(f"{_shown(text)} has been a float, which keeps only 15 digits; store long numbers as text")
    if len(digits) > MAX_DIGITS:
        raise Unreadable(f"an operand has more than {MAX_DIGITS} digits")
    return int(digits)


def _read_scientific(text: str) -> int:
    """Read a number only where every digit of the number is written out, and a float could hold them all."""
    match = re.fullmatch(r"([1-9])[.,]?([0-9]*)[eE]\+?0*([0-9]{1,2})", text)
    if match is None or not int(match[3]) <= min(len(match[2]), _FLOAT_DIGITS - 1):
        raise Unreadable(f"{_shown(text)} may have been rounded by a spreadsheet; store numbers in full, as text")
    if match[2][int(match[3]) :].strip("0"):
        raise Unreadable(f"{_shown(text)} is a decimal")
    return int(match[1] + match[2][: int(match[3])])


def agrees(stated: str, answer: str) -> bool:
    """Say whether a cell states this answer, in any notation."""
    stated = tidy(stated)
    try:
        sign = "-" if stated.startswith("-") else ""
        return f"{sign}{read_number(stated.removeprefix('-'))}" == answer
    except Unreadable:
        return False


def holds_a_problem(text: str) -> bool:
    """Say whether it has two numbers with a sign or a word between them, and so is no operand."""
    return not text.isdigit() and bool(re.search(r"[0-9]\s*+(?:[-+]|plus|minus|and|from|to)\s*+[0-9]", tidy(text)))


def read_operator(text: str) -> Op:
    word = tidy(text).removeprefix("'").lower()
    if word not in _OPERATORS:
        raise Unreadable(f"the operator {_shown(word)} is neither + nor -")
    return _OPERATORS[word]


class Written(NamedTuple):
    x: int
    y: int
    op: Op


def read_problem(text: str) -> tuple[Written, str | None]:
    """Read the problem in a line such as `12+34`, `12 + 34 = 46` or `What is 12 plus 34?`, and its stated answer."""
    text = tidy(text)
    if len(text) > _LONGEST_TEXT:
        raise Unreadable(f"the text is too long for two operands of at most {MAX_DIGITS} digits")
    if (match := _PROBLEM.fullmatch(text)) is None:
        raise Unreadable(f"{_shown(text)} does not hold two numbers")
    before = match["before"]
    between = match["between"].strip()
    if before.rstrip(" (").endswith("-") or re.fullmatch(r"(?:[+-]|plus|minus)[\s(]*-", between):
        raise Unreadable("an operand is negative")
    before, problem = _operation(before, read_number(match["x"]), between, read_number(match["y"]))
    ending = _STATED.fullmatch(match["after"])
    words = "" if ending is None else ending["words"]
    introduced = re.search(r"[=:]|\b(?:is|equals)\b", words, re.IGNORECASE)
    if ending is None or (ending["answer"] and not introduced):
        raise Unreadable("it has more than two operands")
    for extra in (before, words.replace("=", " ", 1)):
        if not _HARMLESS.fullmatch(extra):
            raise Unreadable(f"{_shown(extra.strip())} may change what is asked")
    if (" " in match["x"]) != (" " in match["y"]):
        raise Unreadable("a number after or before a space may be a row number or an answer; join digits, or add =")
    if not match["after"] and "," not in match["x"] and match["y"].count(",") == 1:
        x, y, op = problem._replace(y=problem.y // 1000)
        if len(str(x + y if op == "+" else x - y)) == 3:
            raise Unreadable(f"the digits after the comma may be the answer to {x}{op}{y}; end the problem with =")
    return problem, ending["answer"]


def _operation(before: str, x: int, between: str, y: int) -> tuple[str, Written]:
    """Read the problem, and what is left of the text `before` it once the words that name its operator are gone."""
    for words, link, op in _WORDED:
        if between.lower() == link and (found := re.search(rf"\b(?:{words}):?\s*$", before, re.IGNORECASE)):
            if op == "-" and link == "and" and x < y:
                raise Unreadable("a difference between a smaller and a larger number may or may not be negative")
            return before[: found.start()], Written(y, x, op) if link == "from" else Written(x, y, op)
    return before, Written(x, y, read_operator(between))


def _shown(text: str) -> str:
    return repr(text if len(text) <= 30 else text[:27] + "...")
