"""A user's text for the programs that cannot take every character: LaTeX, and the renderer of charts."""

import re
import unicodedata
from typing import Any

# XML has no place for these, and the renderer ends the process when it meets one.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# The renderer takes a label that is one of these for the member that every JavaScript object has by that name.
_IN_EVERY_OBJECT = re.compile(
    "constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|to(Locale)?String|valueOf"
    "|__(define|lookup)[GS]etter__"
)
_IN_LATEX = {mark: "\\" + mark for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    "<": "$<$",
    ">": "$>$",
    "[": "{[}",
    "|": "$|$",
    "\N{NO-BREAK SPACE}": "~",
    "\N{OPEN BOX}": r"\textvisiblespace{}",
    "\N{LOWER ONE EIGHTH BLOCK}": r"\rule{0.6em}{0.15ex}",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
    "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
    "\N{NOT EQUAL TO}": r"$\neq$",
    "\N{ALMOST EQUAL TO}": r"$\approx$",
    "\N{MINUS SIGN}": "$-$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{RIGHTWARDS ARROW}": r"$\rightarrow$",
    "\N{HORIZONTAL ELLIPSIS}": r"\ldots{}",
    "\N{LEFT DOUBLE QUOTATION MARK}": "``",
    "\N{RIGHT DOUBLE QUOTATION MARK}": "''",
    "\N{LEFT SINGLE QUOTATION MARK}": "`",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{EN DASH}": r"\textendash{}",
    "\N{EM DASH}": r"\textemdash{}",
    "\N{LATIN SMALL LETTER SHARP S}": r"\ss{}",
}
# The accents that need no package, and their commands.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True))


def escaped(text: object) -> str:
    """Escape a text for pdflatex without packages.

    A character that its fonts lack is written as its code, such as <U+4E2D>.
    """
    marks = "".join(map(_in_latex, unicodedata.normalize("NFC", str(text))))
    # Two hyphens would be joined into a dash.
    return re.sub("-(?=-)", "-{}", marks)


def drawable(spec: Any, key: str = "") -> Any:
    """Return a chart's specification, with each control character written as its code."""
    if isinstance(spec, dict):
        return {drawable(name): drawable(part, name) for name, part in spec.items()}
    if isinstance(spec, list):
        return [drawable(part, key) for part in spec]
    if not isinstance(spec, str):
        return spec
    if _IN_EVERY_OBJECT.fullmatch(spec):
        return f"{spec}\N{NO-BREAK SPACE}"
    text = _NOT_IN_XML.sub(lambda found: f"<U+{ord(found[0]):04X}>", spec)
    # Vega-Lite puts a title into code as it is, where a backslash would start an escape.
    return text.replace("\\", "\N{SET MINUS}") if key == "title" else text


def _in_latex(mark: str) -> str:
    if mark in _IN_LATEX:
        return _IN_LATEX[mark]
    if mark.isascii():
        return mark if mark.isprintable() else escaped(ascii(mark)[1:-1])
    letter, *accents = list(unicodedata.normalize("NFD", mark))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return rf"\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"$<$U+{ord(mark):04X}$>$"
