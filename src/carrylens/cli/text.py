"""Printing text, tables and JSON."""

import json
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from shutil import get_terminal_size
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Control characters from a file or a model's name must not reach the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False))


def print_lists(lists: Mapping[str, Iterable[Any]]) -> None:
    """Print one JSON object of lists, written item by item, so that none is held whole."""
    for number, (key, items) in enumerate(lists.items()):
        print("], " if number else "{", json.dumps(key), ": [", sep="", end="")
        sys.stdout.writelines((", " if index else "") + json.dumps(item) for index, item in enumerate(items))
    print("]}")


def records(frame: Any) -> list[dict[str, Any]]:
    """Return a data frame's rows, with null for what is missing or endless."""
    return json.loads(frame.to_json(orient="records", double_precision=12))


def print_sentences(sentences: Iterable[str], bullet: str = "") -> None:
    width = min(get_terminal_size().columns, 110)
    wrapper = textwrap.TextWrapper(width, bullet, " " * len(bullet), break_long_words=False, break_on_hyphens=False)
    for sentence in sentences:
        print(wrapper.fill(printable(sentence)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console().print(table)
