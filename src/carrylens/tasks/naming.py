"""Which of a file's columns holds the base, the source, the target and the foil, and how a cell of answers is read."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import Formatted, Unreadable
from carrylens.tasks.task import plain


class Names(NamedTuple):
    """One tool's names for the four columns."""

    base: tuple[str, ...]
    source: tuple[str, ...]
    target: tuple[str, ...] = ()
    foil: tuple[str, ...] = ()


ROLES = Names._fields
SENTENCES = Names(("sentence_bad",), ("sentence_good",))
# The clean text is the one whose answer a patch should bring out, so it is the source.
_KNOWN = (
    Names(("base",), ("source",), ("target",), ("foil",)),
    Names(("corrupted", "corrupt"), ("clean",), ("answers", "answer"), ("wrong_answers", "wrong_answer")),
    SENTENCES,
)


@dataclass(frozen=True)
class Naming:
    """The user's `columns`, in the order of the roles, or else the names that other tools use."""

    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.columns) not in (0, 2, 3, 4) or len(set(map(plain, self.columns))) < len(self.columns):
            raise CarrylensError(
                "--columns takes the names of two to four different columns, in the order BASE SOURCE TARGET FOIL."
            )

    @property
    def _candidates(self) -> Sequence[Names]:
        return [Names(*((plain(name),) for name in self.columns))] if self.columns else _KNOWN

    def is_text(self, name: object) -> bool:
        return any(plain(name) in own for names in self._candidates for own in names)

    def is_header(self, present: Iterable[Any]) -> bool:
        return bool(self._whole(present))

    def by_role(self, present: Sequence[Any]) -> dict[str, str]:
        """Names with both texts come first, so that a column of notes called `source` is not taken for one."""
        names = list(map(plain, present))
        whole = self._whole(present)
        if not whole or not set(map(plain, self.columns)) <= set(names):
            raise Unreadable(self.lacking(present))
        if len(whole) > 1:
            both = " and ".join(f"{each.base[0]} with {each.source[0]}" for each in whole)
            raise Unreadable(f"has both {both}. Name the two that are the texts, with --columns.")
        columns: dict[str, str] = {}
        # If only the texts are named, the answers may still have their usual names.
        usual = _KNOWN if len(self.columns) == 2 else ()
        for role in ROLES:
            for candidate in (*whole, *self._candidates, *usual):
                # The reader numbers a column whose name is taken, as in `target (5)`.
                wanted = getattr(candidate, role)
                found = [name for name in names if name in wanted or name.rpartition(" (")[0] in wanted]
                found = [name for name in found if name not in columns.values()]
                if len(found) > 1:
                    raise Unreadable(f"has two columns for its {role}: {found[0]} and {found[1]}. Rename one of them.")
                if found:
                    columns[role] = found[0]
                    break
        return columns

    def lacking(self, present: Iterable[Any]) -> str:
        """Return the end of a sentence on a file or a row."""
        has = ", ".join(repr(str(name)[:40]) for name in list(present)[:20])
        if missing := [name for name in self.columns if plain(name) not in map(plain, present)]:
            return f"has no column {missing[0]!r}. Its columns are {has}. Choose --columns among those."
        return (
            f"does not say which text is the base, and which the source. Its columns are {has}. Name them with "
            "--columns BASE SOURCE TARGET FOIL, where the target is the source's answer, and the foil the base's."
        )

    def _whole(self, present: Iterable[Any]) -> list[Names]:
        names = set(map(plain, present))
        return [each for each in self._candidates if names & set(each.base) and names & set(each.source)]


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
