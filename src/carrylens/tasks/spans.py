"""Finding a named stretch, such as the subject, in both texts of a pair.

Each text's own words come from the columns `base_NAME` and `source_NAME`, or from square brackets in the texts. One
column serves both texts only where what stands around its words settles what stands in their place.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from carrylens.batching import shared_length
from carrylens.tasks.files.entries import Unreadable
from carrylens.tasks.naming import is_empty
from carrylens.tasks.task import Span, TextPair, columns_of

_PIECE = re.compile(r"\w+|\S")
_LETTER = re.compile(r"\S")
_MARKED = re.compile(r"([^[]*)\[(.+)\](.*)", re.DOTALL)
_BRACKETED = re.compile(r"\[([^][]+)\]")
_MISSING = range(0)


def with_spans(pair: TextPair, cells: Mapping[str, Any], names: Sequence[str]) -> TextPair:
    """Return the pair with these spans. An empty cell stands for a span that its text lacks."""
    spans = {}
    if bracketed := [name for name in names if cells.keys().isdisjoint(columns_of(name))]:
        base, in_base = _without_brackets(pair.base, bracketed, cells)
        source, in_source = _without_brackets(pair.source, bracketed, cells)
        spans = {span.name: span for span in map(Span, bracketed, in_base, in_source)}
        pair = replace(pair, base=base, source=source)
    for name in names:
        both, of_base, of_source = columns_of(name)
        if of_base in cells and of_source in cells:
            spans[name] = Span(name, _own(of_base, cells, pair.base), _own(of_source, cells, pair.source))
        elif both in cells:
            spans[name] = _from_one_column(name, _words(both, cells), pair)
        elif name not in spans:
            raise Unreadable(f"has only one of the columns {of_base} and {of_source}. Give both.")
    return replace(pair, spans=tuple(spans[name] for name in names))


def _without_brackets(text: str, names: Sequence[str], cells: Mapping[str, Any]) -> tuple[str, list[range]]:
    """Return the text without its brackets, and where each of the bracketed stretches then lies."""
    marked = list(_BRACKETED.finditer(text))
    if len(marked) != len(names):
        raise Unreadable(
            f"has no column {names[0]!r}. Its columns are {', '.join(map(repr, cells))}. Add {_two_columns(names[0])}, "
            f"or put these spans in square brackets in both texts, in this order: {', '.join(names)}."
        )
    # Each earlier stretch has lost two brackets.
    places = [range(each.start() - 2 * earlier, each.end() - 2 * earlier - 2) for earlier, each in enumerate(marked)]
    return _BRACKETED.sub(r"\1", text), places


def _two_columns(name: str) -> str:
    return "the columns {1} and {2}".format(*columns_of(name))


def _words(column: str, cells: Mapping[str, Any]) -> str:
    cell = cells[column]
    if is_empty(cell):
        return ""
    if not (isinstance(cell, str) or pd.api.types.is_integer(cell)):
        raise Unreadable(f"has {cell!r} as its {column}. Give the words that make up that span, as text.")
    return str(cell).strip()


def _own(column: str, cells: Mapping[str, Any], text: str) -> range:
    words = _words(column, cells)
    return located(column, words, [text])[0] if words else _MISSING


def located(column: str, words: str, texts: Sequence[str]) -> list[range]:
    """Find the words in each text that has them. Whole words count before parts of words."""
    marked = _MARKED.fullmatch(words)
    is_literal = marked is None or any(words in text for text in texts)
    parts = ("", words, "") if is_literal or marked is None else marked.groups()
    pattern = "{}({}){}".format(*map(re.escape, parts))
    for around in (rf"(?<!\w){pattern}(?!\w)", pattern):
        found = [[range(*each.span(1)) for each in re.finditer(f"(?={around})", text)] for text in texts]
        if any(found):
            break
    else:
        where = "neither of its texts" if len(texts) > 1 else f"no part of {texts[0][:80]!r}"
        raise Unreadable(f"has {words!r} as its {column}, which is in {where}. Write it as it stands there.")
    for text, places in zip(texts, found, strict=True):
        if len(places) > 1:
            raise Unreadable(
                f"has {words!r} as its {column}, which is {len(places)} times in {text[:80]!r}. Add a word beside the "
                "one that you mean, and put the span itself in square brackets, as in '[Mary] and'."
            )
    return [places[0] if places else _MISSING for places in found]


def _from_one_column(name: str, words: str, pair: TextPair) -> Span:
    if not words:
        return Span(name, _MISSING, _MISSING)
    in_base, in_source = located(name, words, [pair.base, pair.source])
    if in_source:
        counterpart = _in_its_place(in_source, pair.source, pair.base)
        # Words that stand elsewhere in the other text may have moved, or may have another role there.
        if counterpart is not None and (not in_base or in_base == counterpart):
            return Span(name, counterpart, in_source)
    elif (counterpart := _in_its_place(in_base, pair.base, pair.source)) is not None:
        return Span(name, in_base, counterpart)
    raise Unreadable(
        f"has {words!r} as its {name}, but its texts differ too much to show which words those are in both. Give each "
        f"text's own words, in {_two_columns(name)}."
    )


def _in_its_place(span: range, text: str, other: str) -> range | None:
    """Find what stands in the span's place in the other text, or return None if that would be a guess.

    A part of a word is followed letter by letter.
    """
    edges = (span.start, span.stop)
    splits_a_word = any(word.start() < edge < word.end() for word in _PIECE.finditer(text) for edge in edges)
    pieces, others = (list((_LETTER if splits_a_word else _PIECE).finditer(own)) for own in (text, other))
    inside = [at for at, piece in enumerate(pieces) if piece.start() in span]
    if not inside:
        return None
    matched = _matched(inside[0], inside[-1] + 1, [each[0] for each in pieces], [each[0] for each in others])
    if matched is None:
        return None
    return range(others[matched[0]].start(), others[matched[-1]].end()) if matched else _MISSING


def _matched(start: int, stop: int, pieces: list[str], others: list[str]) -> range | None:
    """Match a stretch of pieces in texts of one template, or else by the start and the end that the texts share."""
    if _have_one_template(pieces, others):
        return range(start, stop)
    shared_start = shared_length([pieces, others])
    shared_end = shared_length([pieces[::-1], others[::-1]])
    longer_by = len(others) - len(pieces)
    if start <= shared_start < stop and stop >= len(pieces) - shared_end:
        return range(start, stop + longer_by)
    # Two templates can start or end with one word by chance, so they must share more than the stretch.
    if stop <= shared_start and stop - start < shared_start:
        return range(start, stop)
    if start >= len(pieces) - shared_end and stop - start < shared_end:
        return range(start + longer_by, stop + longer_by)
    return None


def _have_one_template(pieces: list[str], others: list[str]) -> bool:
    """Say whether the texts differ only in single pieces, each of which has unchanged neighbours."""
    if len(pieces) != len(others):
        return False
    differing = {at for at, (one, other) in enumerate(zip(pieces, others, strict=True)) if one != other}
    return not any(at + 1 in differing for at in differing)
