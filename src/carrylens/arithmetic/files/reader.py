"""Records become problems or pairs. A record that cannot be read surely is skipped, with its line and the reason."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Generic, NamedTuple, TypeVar

from carrylens.arithmetic.files.notation import Unreadable, read_number, read_operator, read_problem, tidy
from carrylens.arithmetic.files.records import LINES_FOR_A_HEADER, Hints, Record, read_records
from carrylens.arithmetic.problem import Pair, Problem
from carrylens.errors import CarrylensError

MAX_RECORDS = 1_000_000

_NAMES = {
    "x": ("x", "a", "num1", "number1", "operand1", "left", "first"),
    "y": ("y", "b", "num2", "number2", "operand2", "right", "second"),
    "op": ("op", "operator", "operation", "sign"),
    "kind": ("type", "task", "kind", "category"),
    "third": ("z", "c", "num3", "number3", "operand3", "third"),
    "no sum": ("difference", "product", "quotient"),
    "text": ("problem", "question", "input", "query", "context", "prompt", "expression", "equation", "text"),
    "answer": ("answer", "target", "completion", "response", "result", "sum", "output"),
    "base": ("base",),
    "source": ("source",),
}
_ROLES = {name: (role, rank) for role, names in _NAMES.items() for rank, name in enumerate(names)}

Item = TypeVar("Item")
# A record's cells by role, or in order where the file has no header.
Fields = dict[str, str] | list[str]


class Skipped(NamedTuple):
    line: int
    reason: str


@dataclass
class Reading(Generic[Item]):
    """What a file held, the records that were skipped, and warnings about the answers that it states."""

    items: list[Item] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_problems(source: str | os.PathLike[str]) -> Reading[Problem]:
    """Read problems from text, CSV, TSV, xlsx, JSON or JSON Lines. `-` is standard input."""
    found = _read(os.fspath(source), _problem, "problem", "Write one such as 356+247 on each line.")
    reading = Reading([problem for _, (problem, _) in found.items], found.skipped)
    stated = ((line, problem, tidy(answer or "")) for line, (problem, answer) in found.items)
    wrong = [
        (line, problem, answer) for line, problem, answer in stated if answer and not _agrees(answer, problem.answer)
    ]
    if wrong:
        line, problem, answer = wrong[0]
        reversed_ = len(wrong) > 1 and all(text == each.answer[::-1] for _, each, text in wrong)
        reading.warnings.append(
            f"{len(wrong)} of the stated answers {'look reversed' if reversed_ else 'are wrong'}; the first is on line "
            f"{line}, where {problem} is {problem.answer}, not {answer[:40]!r}. The computed answers are used."
        )
    return reading


def read_pairs(source: str | os.PathLike[str]) -> Reading[Pair]:
    """Read pairs, in the columns base and source, from any of the same formats."""
    found = _read(os.fspath(source), _pair, "pair", "Use the columns base,source, with rows such as 44+23,44+28.")
    reading = Reading([pair for _, pair in found.items], found.skipped)
    backwards = [line for line, pair in found.items if pair.base.carries_into(0) and not pair.source.carries_into(0)]
    if 0 < len(backwards) < len(found.items):
        reading.warnings.append(
            f"In {len(backwards)} of the pairs the base carries and the source does not; the first is on line "
            f"{backwards[0]}. Their effects are averaged with those of the others, so check the order of the columns."
        )
    return reading


def _read(source: str, convert: Callable[[Fields], Item], noun: str, fix: str) -> Reading[tuple[int, Item]]:
    """Each item comes with its line."""
    reading: Reading[tuple[int, Item]] = Reading()
    hints = Hints(_is_header, partial(_converts, convert))
    for count, (line, fields) in enumerate(_with_roles(read_records(source, hints), hints), 1):
        if count > MAX_RECORDS:
            raise CarrylensError(f"{source} has more than {MAX_RECORDS:,} records. Split it into smaller files.")
        try:
            if isinstance(fields, Unreadable):
                raise fields
            reading.items.append((line, convert(fields)))
        except (Unreadable, CarrylensError) as reason:
            reading.skipped.append(Skipped(line, str(reason)))
    if not reading.items:
        why = "it is empty" if not reading.skipped else "on line {}, {}".format(*reading.skipped[0])
        raise CarrylensError(f"{source} holds no {noun} that can be read: {why.rstrip('.')}. {fix}")
    return reading


def _with_roles(records: Iterator[Record], hints: Hints) -> Iterator[tuple[int, Fields | Unreadable]]:
    """Find the header, pass over the title above it and empty rows, and name each record's cells."""
    filled = (
        record for record in records if not isinstance(record[1], list) or any(cell.strip() for cell in record[1])
    )
    opening = list(islice(filled, LINES_FOR_A_HEADER))
    at = next((i for i, (_, cells) in enumerate(opening) if isinstance(cells, list) and _is_header(cells)), None)
    header = None if at is None else opening[at][1]
    for index, (line, cells) in enumerate(chain(opening, filled)):
        if isinstance(cells, dict):
            yield line, _by_role(list(cells), list(cells.values()))
        elif isinstance(cells, Unreadable) or not isinstance(header, list) or at is None:
            yield line, cells
        elif index < at:
            # A title is passed over in silence, but not a line that may be a problem.
            if hints.is_usable(cells):
                yield line, cells
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield line, Unreadable("the row has more cells than the header; quote numbers that hold commas")
        elif cells != header:
            yield line, _by_role(header, cells)


def _is_header(cells: list[str]) -> bool:
    roles = _by_role(cells, cells).keys()
    return ("text" in roles or roles >= {"x", "y"} or roles >= {"base", "source"}) and not _converts(_problem, cells)


def _converts(convert: Callable[[Fields], object], cells: list[str] | dict[str, str]) -> bool:
    try:
        convert(cells if isinstance(cells, list) else _by_role(list(cells), list(cells.values())))
    except (Unreadable, CarrylensError):
        return False
    return True


def _by_role(names: list[str], cells: list[str]) -> dict[str, str]:
    """Where two columns could serve, as `x` and `a` or `answer` and `output`, the more usual name wins."""
    roles = [_ROLES.get(re.sub(r"[\s_]", "", tidy(name).lower())) for name in names]
    ranked = sorted((role, cell) for role, cell in zip(roles, chain(cells, [""] * len(names)), strict=False) if role)
    return {role: cell for (role, _), cell in reversed(ranked)}


def _problem(fields: Fields) -> tuple[Problem, str | None]:
    if isinstance(fields, list):
        fields = _guess_roles([cell for cell in fields if cell.strip()] if len(fields) != 2 else fields)
    if "x" in fields and "y" in fields:
        x, y = read_number(fields["x"]), read_number(fields["y"])
        if "op" in fields or not re.search(r"[0-9]", fields.get("text", "")):
            problem = Problem(x, y, read_operator(fields["op"] if "op" in fields else _implied_operator(fields)))
            if re.search(r"[0-9]", third := tidy(fields.get("third", ""))) and not _agrees(third, problem.answer):
                raise Unreadable("it has a third number, which is not the answer")
            return problem, fields.get("answer")
    if "base" in fields and "source" in fields:
        raise Unreadable("it is a pair, which trace --pairs reads")
    if "text" not in fields:
        raise Unreadable("it has neither operands (x and y) nor a problem's text")
    # Beside operand columns, the text is what says whether they are added.
    problem, stated = read_problem(fields["text"])
    return problem, fields.get("answer") or stated


def _implied_operator(fields: dict[str, str]) -> str:
    """Two operands are added, unless another column suggests otherwise."""
    if re.match(r"sub(tract|$)|minus|mul(tipl|$)|times|div(i[ds]|$)", kind := tidy(fields.get("kind", "")).lower()):
        return kind
    if fields.get("no sum", "").strip() and "answer" not in fields:
        raise Unreadable("it states a difference, a product or a quotient, and no op column says what to do")
    return "+"


def _guess_roles(cells: list[str]) -> dict[str, str]:
    if len(cells) == 1 or (len(cells) == 2 and re.search(r"[0-9]\s*(?:[-+]|plus|minus)\s*[0-9]", tidy(cells[0]))):
        return dict(zip(("text", "answer"), cells, strict=False))
    if len(cells) == 2:
        return dict(zip("xy", cells, strict=True))
    if len(cells) in (3, 4) and not re.search(r"[0-9]", tidy(cells[1])):
        return dict(zip(("x", "op", "y", "answer"), cells, strict=False))
    if len(cells) == 3 and _agrees(tidy(cells[2]), str(read_number(cells[0]) + read_number(cells[1]))):
        return dict(zip(("x", "y"), cells, strict=False))
    raise Unreadable(f"it has {len(cells)} cells, and no header says which are the two operands")


def _pair(fields: Fields) -> Pair:
    cells = fields if isinstance(fields, list) else [fields.get("base", ""), fields.get("source", "")]
    texts = [cell for cell in cells if cell.strip()]
    if len(texts) != 2:
        raise Unreadable("it does not hold a base and a source")
    return Pair(read_problem(texts[0])[0], read_problem(texts[1])[0])


def _agrees(stated: str, answer: str) -> bool:
    try:
        return f"{'-' * stated.startswith('-')}{read_number(stated.removeprefix('-'))}" == answer
    except Unreadable:
        return stated == answer
