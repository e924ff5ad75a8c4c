"""What the cells of a record are for: operands, their operator, a problem's text, an answer, or something else."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from carrylens.addition.arithmetic.notation import Op, agrees, holds_a_problem, read_operator, read_problem, tidy
from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import Cells, Unreadable

# Where two columns could serve, as `x` and `a` or `answer` and `output`, the earlier name wins.
_NAMES = {
    "x": ("x", "a", "num1", "number1", "operand1", "left", "first", "augend", "addend1", "minuend"),
    "y": ("y", "b", "num2", "number2", "operand2", "right", "second", "addend", "addend2", "subtrahend"),
    "op": ("op", "operator", "operation", "sign", "symbol"),
    "third": ("z", "c", "num3", "number3", "operand3", "addend3", "third"),
    "text": (
        "problem",
        "question",
        "input",
        "query",
        "context",
        "prompt",
        "expression",
        "equation",
        "text",
        "instruction",
    ),
    "answer": ("answer", "target", "completion", "response", "result", "sum", "output"),
    "base": ("base",),
    "source": ("source",),
}
_ROLES = {name: (role, rank) for role, names in _NAMES.items() for rank, name in enumerate(names)}
_SPEAKERS = {"user": "question", "human": "question", "assistant": "response", "gpt": "response", "model": "response"}
_DEEPEST_FIELD = 4


@dataclass(frozen=True)
class Fields:
    """A record's cells by role, and the `others` by their columns' names. `x_name` is the first operand's column."""

    roles: dict[str, str]
    others: dict[str, str] = field(default_factory=dict)
    x_name: str = ""


def plain(name: str) -> str:
    return re.sub(r"[\s_]", "", tidy(name).lower())


def is_header(names: Iterable[str], columns: Sequence[str] = ()) -> bool:
    if named := [plain(column) for column in columns if not column.isdecimal()]:
        return set(named) <= set(map(plain, names))
    roles = {role for name in names if (role := _role(name)[0])}
    return "text" in roles or roles >= {"x", "y"} or roles >= {"base", "source"}


def fields_of(cells: Cells, columns: Sequence[str] = ()) -> Fields:
    """`columns` are the user's: a problem's text, or x and y, or x, the operator and y."""
    named = (
        dict(_flattened(cells))
        if isinstance(cells, dict)
        else {str(at): _text(cell) for at, cell in enumerate(cells, 1)}
    )
    if columns:
        return _chosen(named, columns)
    if isinstance(cells, list):
        return _by_place(list(named.values()))
    roles: dict[str, str] = {}
    x_name = ""
    others = {}
    # A text column counts only if it has digits: beside it, another often holds just an instruction.
    for name in sorted(named, key=lambda name: (_role(name)[0] == "text" and not _has_digit(named[name]), _role(name))):
        if (role := _role(name)[0]) and role not in roles:
            roles[role] = named[name]
            x_name = name if role == "x" else x_name
        else:
            others[name] = named[name]
    if holds_a_problem(roles.get("x", "")):
        return Fields({"text": roles["x"], "answer": roles.get("y", "")}, others)
    return Fields(roles, others, plain(x_name))


@lru_cache(maxsize=4096)
def _role(name: str) -> tuple[str, int]:
    """A nested field such as `input.text` goes by its own name, or else by its holder's."""
    return next((_ROLES[part] for part in reversed(plain(name).split(".")) if part in _ROLES), ("", 0))


def _flattened(record: dict[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict) and path.count(".") < _DEEPEST_FIELD:
            # A holder's own fields come first, so a nested one with the same role stays among the others.
            yield from _flattened(value, f"{path}{key}.")
        elif (
            isinstance(value, list)
            and value
            and all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in value)
        ):
            yield from _turns(value)
        else:
            yield f"{path}{key}", _text(value)


def _turns(chat: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    speakers = [_SPEAKERS.get(str(turn.get("role", turn.get("from"))), "system") for turn in chat]
    if speakers.count("question") > 1:
        raise Unreadable("the chat has several turns of the user; give each problem a record of its own")
    for speaker, turn in zip(speakers, chat, strict=True):
        yield speaker, _text(turn.get("content", turn.get("value")))


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0].get("text") if isinstance(value[0], dict) else value[0]
    return value if isinstance(value, str) else "" if value is None else f"<{type(value).__name__}>"


def _has_digit(cell: str) -> bool:
    return bool(re.search(r"[0-9]", tidy(cell)))


def _chosen(named: dict[str, str], columns: Sequence[str]) -> Fields:
    cells = {str(at): cell for at, cell in enumerate(named.values(), 1)} | {
        plain(name): cell for name, cell in named.items()
    }
    if missing := [column for column in columns if plain(column) not in cells]:
        raise Unreadable(f"it has no column {missing[0]!r}")
    roles = {1: ("text",), 2: ("x", "y"), 3: ("x", "op", "y")}[len(columns)]
    picked = {plain(column) for column in columns}
    others = {name: cell for at, (name, cell) in enumerate(named.items(), 1) if not picked & {plain(name), str(at)}}
    return Fields(
        {role: cells[plain(column)] for role, column in zip(roles, columns, strict=True)}, others, plain(columns[0])
    )


def _by_place(cells: list[str]) -> Fields:
    """Read a row that has no header: a text and its answer, x and y and their answer, or x, the operator, y and the
    answer.
    """
    cells = cells if len(cells) == 2 else [cell for cell in cells if cell.strip()]
    if len(cells) == 1 or (len(cells) == 2 and holds_a_problem(cells[0])):
        roles: Sequence[str] = ("text", "answer")
    elif len(cells) in (3, 4) and not _has_digit(cells[1]):
        roles = ("x", "op", "y", "answer")
    elif len(cells) == 3 and not _has_digit(cells[2]):
        return Fields({"x": cells[0], "y": cells[1]}, {"3": cells[2]})
    elif len(cells) in (2, 3):
        roles = ("x", "y", "third")
    else:
        raise Unreadable(f"it has {len(cells)} cells, and no header says which are the operands; give --columns")
    return Fields(dict(zip(roles, cells, strict=False)))


_ANOTHER = re.compile(
    r"(?<![a-z])(?:sub(?:tract\w*|trahend)?|minus|minuend|borrow\w*|diff(?:erences?)?|mul(?:t|tipl\w*)?|times|products?"
    r"|div(?:i[ds]\w*)?|quotients?|take away)(?![a-z])"
)
_ONE_WORD = re.compile(
    r"[-+*/\u00d7\u00f7^%]|plus|minus|times|add(?:ition)?|sub(?:tract(?:ion)?)?|mul(?:tipl\w*)?|div(?:i[ds]\w*)?"
)
_KINDS = ("type", "task", "kind", "category", "mode", "function")


class Operators:
    """One file's operators. Whether + may be assumed is known only when all of it has been read."""

    def __init__(self, labels: Iterable[str], given: Op | None) -> None:
        self._given = given
        self._assumed = 0
        self._against: str | None = None
        self._other_answers: Counter[str] = Counter()
        for label in labels:
            self.note(label)

    def note(self, words: str) -> None:
        """Take note of words that stand in the file outside its records."""
        if found := _ANOTHER.search(words.lower()):
            self._against = self._against or f"it speaks of {found[0]!r}"

    def of(self, line: int, fields: Fields, x: int, y: int) -> Op:
        if (op := self._stated(fields, x, y)) is not None:
            if op == "-":
                self._against = self._against or f"line {line} is a difference, and others have no operator"
            return op
        if self._given is None:
            self._assumed += 1
            self._weigh(line, fields, x, y)
        return self._given or "+"

    def check(self, source: str) -> None:
        # An unnamed column, such as a row number, may equal a difference by chance, but not in most rows.
        for name, count in self._other_answers.items():
            if 2 * count > self._assumed:
                self._against = self._against or f"its column {name!r} holds their difference, product or quotient"
        if self._assumed and self._against:
            raise CarrylensError(
                f"{source} does not say that its operands are added, and {self._against}. Give the operator, as "
                "--op + or --op -, and if need be the operands' --columns."
            )

    def _stated(self, fields: Fields, x: int, y: int) -> Op | None:
        if "op" in fields.roles and (fields.roles["op"].strip() or self._given is None):
            return read_operator(fields.roles["op"])
        for name, cell in fields.others.items():
            word = tidy(cell).lower()
            # Alone in just any column, a dash more often means "nothing".
            if _ONE_WORD.fullmatch(word) and (word != "-" or plain(name) in _KINDS or name.isdecimal()):
                return read_operator(word)
            if holds_a_problem(cell):
                with suppress(Unreadable):
                    if ((told := read_problem(cell)[0]).x, told.y) == (x, y):
                        return told.op
        return "-" if fields.x_name == "minuend" else None

    def _weigh(self, line: int, fields: Fields, x: int, y: int) -> None:
        roles = fields.roles
        total = str(x + y)
        if len(roles) == 2 and not fields.others:
            return
        if any(agrees(roles[role], total) for role in ("answer", "third") if role in roles):
            return
        if "third" in roles and re.search("[0-9]", roles["third"]):
            self._against = self._against or f"line {line} has a third number, which is not their sum"
        results = {str(each) for each in (x - y, abs(x - y), x * y, x // y if y else x - y)} - {total}
        if any(agrees(roles.get("answer", ""), result) for result in results):
            self._against = self._against or f"the answer on line {line} is their difference, product or quotient"
        for name, cell in (*fields.others.items(), ("text", roles.get("text", ""))):
            if cell.strip() == "-" or any(agrees(cell, result) for result in results):
                self._other_answers[name] += 1
            if cell.strip() and not self._against:
                self.note(f"{name} {cell}")
