"""Records become problems or pairs. A record that cannot be read surely is skipped, with its line and the reason."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from carrylens.addition.arithmetic.layouts import Fields, Operators, fields_of, is_header
from carrylens.addition.arithmetic.notation import Op, agrees, checked_op, read_number, read_problem, tidy
from carrylens.addition.arithmetic.problem import Pair, Problem, answer_to, as_pair
from carrylens.errors import CarrylensError
from carrylens.storage import input_paths
from carrylens.tasks.files.entries import Cells, Document, Entry, Hints, Unreadable
from carrylens.tasks.files.records import read_document

Item = TypeVar("Item")


class Skipped(NamedTuple):
    line: int
    reason: str


@dataclass
class Reading(Generic[Item]):
    """What a file held, the records that were skipped, and warnings about how it was read."""

    items: list[Item] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    read_from: tuple[Path, ...] = field(default=(), compare=False)


def read_problems(
    source: str | os.PathLike[str],
    *,
    op: Op | None = None,
    columns: str | Sequence[str | int] = (),
    encoding: str | None = None,
) -> Reading[Problem]:
    """Read problems from text, CSV, TSV, xlsx, JSON, JSON Lines or Parquet, gzipped or not. `-` is standard input.

    `op` is the operator of records that give none. `columns` are names, or places from 1: of a problem's text, of x
    and y, or of x, the operator and y.
    """
    name = os.fspath(source)
    chosen = [columns] if isinstance(columns, str) else list(map(str, columns))
    if len(chosen) > 3:
        raise CarrylensError("Give one to three columns: a problem's text; x and y; or x, the operator and y.")
    given = None if op is None else checked_op(op)
    is_usable = partial(_converts, lambda cells: _problem(0, fields_of(cells, chosen), Operators((), "+")))
    document = read_document(name, Hints(partial(is_header, columns=chosen), is_usable), encoding)
    operators = Operators([Path(name).name, *document.labels], given)
    reading = Reading[Problem](read_from=input_paths(name))
    wrong: list[tuple[int, Problem, str]] = []

    def convert(line: int, cells: Cells) -> Problem:
        try:
            problem, stated = _problem(line, fields_of(cells, chosen), operators)
        except Unreadable:
            # A line of words may be a header that says what the numbers under it are.
            if (
                isinstance(cells, list)
                and not reading.items
                and not re.search("[0-9]{2}", words := " ".join(map(str, cells)))
            ):
                operators.note(words)
            raise
        if (stated := tidy(stated or "")) and not agrees(stated, answer_to(problem)):
            wrong.append((line, problem, stated))
        return problem

    document = document if chosen else replace(document, entries=_without_pandas_labels(document.entries, reading))
    _fill(reading, name, document, convert, "problem", "Write one such as 356+247 on each line.")
    operators.check(name)
    if wrong:
        line, problem, answer = wrong[0]
        reversed_ = len(wrong) > 1 and all(text == each.answer[::-1] for _, each, text in wrong)
        reading.warnings.append(
            f"{len(wrong)} of the stated answers {'look reversed' if reversed_ else 'are wrong'}; the first is on line "
            f"{line}, where {problem} is {problem.answer}, not {answer[:40]!r}. The computed answers are used."
        )
    return reading


def read_pairs(source: str | os.PathLike[str], digit: int = 0, encoding: str | None = None) -> Reading[Pair]:
    """Read pairs, in the columns base and source, from any of the same formats."""
    name = os.fspath(source)
    reading = Reading[Pair]()
    document = read_document(name, Hints(is_header, partial(_converts, partial(_pair, digit))), encoding)
    fix = "Use the columns base,source, with rows such as 44+23,44+28."
    _fill(reading, name, document, lambda _line, cells: _pair(digit, cells), "pair", fix)
    return reading


def _fill(
    reading: Reading[Item], source: str, document: Document, convert: Callable[[int, Cells], Item], noun: str, fix: str
) -> None:
    for line, cells in document.entries:
        try:
            if isinstance(cells, Unreadable):
                raise cells
            reading.items.append(convert(line, cells))
        except (Unreadable, CarrylensError) as reason:
            reading.skipped.append(Skipped(line, str(reason)))
    doubt = ""
    if reading.skipped and document.encoding not in (None, "utf-8"):
        doubt = f"{source} was read as {document.encoding}. If that is wrong, give its --encoding, such as utf-8."
        reading.warnings.append(doubt)
    if not reading.items:
        why = "it is empty" if not reading.skipped else "on line {}, {}".format(*reading.skipped[0])
        raise CarrylensError(f"{source} holds no {noun} that can be read: {why.rstrip('.')}. {doubt or fix}")


def _without_pandas_labels(entries: Iterator[Entry], reading: Reading[Problem]) -> Iterator[Entry]:
    """pandas heads unnamed columns 0, 1 and so on, and leaves the cell above its row numbers empty."""
    opening = list(islice(entries, 2))
    (line, first), (_, second) = [*opening, (0, {}), (0, {})][:2]
    if (
        isinstance(first, dict)
        and isinstance(second, dict)
        and set(first) - {"__index_level_0__"} in ({"0"}, {"0", "1"}, {"0", "1", "2"})
    ):
        return (
            (at, [cells[key] for key in sorted(cells) if key.isdecimal()] if isinstance(cells, dict) else cells)
            for at, cells in chain(opening, entries)
        )
    if not (isinstance(first, list) and isinstance(second, list)):
        return chain(opening, entries)
    start = 1 if first[0] == "" else 0
    if first[start:] != list(map(str, range(len(first) - start))):
        return chain(opening, entries)
    if not start and len(first) > 1:
        if all(len(str(cell)) == 1 for cell in second):
            reading.warnings.append(f"Line {line} is read as the problem 0+1. If it is pandas' header, remove it.")
            return chain(opening, entries)
        reading.warnings.append(f"Line {line} is taken for the header that pandas writes, and not for a problem.")
    return ((at, cells[start:] if isinstance(cells, list) else cells) for at, cells in chain(opening[1:], entries))


def _converts(convert: Callable[[Cells], object], cells: Cells) -> bool:
    try:
        convert(cells)
    except (Unreadable, CarrylensError):
        return False
    return True


def _problem(line: int, fields: Fields, operators: Operators) -> tuple[Problem, str | None]:
    roles = fields.roles
    # Beside operand columns, a text with numbers is what says whether they are added.
    if "x" in roles and "y" in roles and ("op" in roles or not re.search(r"[0-9]", roles.get("text", ""))):
        x = read_number(roles["x"])
        y = read_number(roles["y"])
        problem = Problem(x, y, operators.of(line, fields, x, y))
        if (
            "op" in roles
            and re.search(r"[0-9]", third := roles.get("third", ""))
            and not agrees(third, answer_to(problem))
        ):
            raise Unreadable("it has a third number, which is not the answer")
        return problem, roles.get("answer") or roles.get("third")
    if "base" in roles and "source" in roles:
        raise Unreadable("it is a pair, which trace --pairs reads")
    if "text" not in roles:
        raise Unreadable("it has neither operands (x and y) nor a problem's text; name its --columns")
    written, stated = read_problem(roles["text"])
    return Problem(*written), roles.get("answer") or stated


def _pair(digit: int, cells: Cells) -> Pair:
    if isinstance(cells, dict):
        roles = fields_of(cells).roles
        cells = [roles.get("base", ""), roles.get("source", "")]
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    if len(texts) != 2:
        raise Unreadable("it does not hold a base and a source")
    base, source = (Problem(*read_problem(text)[0]) for text in texts)
    return as_pair(base, source, digit)
