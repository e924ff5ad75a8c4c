"""A cell of answers: one text or token number, or a list of them as JSON, Python or NumPy prints it."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import pandas as pd

from carrylens.tasks.files.entries import Formatted, Unreadable

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_ITEM = re.compile(rf"{_QUOTED}|[0-9]++")
# NumPy leaves out the commas. A tuple or a set needs one, since `("hi")` may well be text.
_LIST = re.compile(rf"\s*(?:\[|[({{](?=.*,))(?:[\s,]*+(?:{_ITEM.pattern}))*+[\s,]*[\])}}]\s*")
_NUMPY_ARRAY = re.compile(r"array\((\[.*\])(?:,\s*dtype=[^)]*)?\)", re.DOTALL)
_NUMPY_ITEM = re.compile(rf"np\.\w+\(({_ITEM.pattern})\)")
_NUMBERS = re.compile(r"\s*\[[\s,]*+[0-9][0-9\s,]*\]\s*")
_BROKEN_LIST = re.compile(r"""\s*\[(?:.*['"].*|.+,.+\])""", re.DOTALL)


def answer_texts(column: str, cell: Any) -> tuple[str, ...]:
    if isinstance(cell, str) and _NUMBERS.fullmatch(cell) and not column.endswith("answers"):
        raise Unreadable(f'has {cell} as its {column}, which may be a list. Write ["{cell}"], or quote each answer.')
    listed = _listed(column, cell)
    for each in listed:
        if isinstance(each, Formatted) or not (isinstance(each, str) or pd.api.types.is_integer(each)):
            raise Unreadable(f"has {cell!r} as its {column}. Give it as text, with its leading space.")
    return tuple(dict.fromkeys(map(str, listed)))


def answer_ids(column: str, cell: Any) -> tuple[int, ...]:
    # A column of whole numbers becomes one of floats as soon as one of its cells is empty.
    listed = [str(each).strip().removesuffix(".0") for each in _listed(column, cell)]
    if not all(each.isdecimal() for each in listed):
        raise Unreadable(f"has {cell!r} as its {column}. Give the number of a token.")
    return tuple(dict.fromkeys(map(int, listed)))


def is_empty(cell: Any) -> bool:
    return pd.api.types.is_scalar(cell) and (pd.isna(cell) or cell == "")


def _listed(column: str, cell: Any) -> list[Any]:
    if isinstance(cell, str):
        array = _NUMPY_ARRAY.fullmatch(cell)
        bare = _NUMPY_ITEM.sub(r"\1", array[1] if array else cell)
        if _is_a_list(column, bare):
            cell = _items(column, bare)
    return [each for each in (cell if pd.api.types.is_list_like(cell) else [cell]) if not is_empty(each)]


def _is_a_list(column: str, cell: str) -> bool:
    """Brackets alone, as in `[MASK]` or `()`, are text, except in a column that is named for holding several."""
    if cell.startswith("[") and len(cell) > 1 and column.endswith(("answers", "_idx")):
        return True
    return bool(_BROKEN_LIST.fullmatch(cell) or (_LIST.fullmatch(cell) and _ITEM.search(cell)))


def _items(column: str, cell: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if _LIST.fullmatch(cell):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in _ITEM.findall(cell)]
    raise Unreadable(f'has {cell[:60]!r} as its {column}, which is no whole list. Write it like [" Mary", " Ann"].')
