"""The operator of two operands in columns: read where the file gives it, and + only where nothing speaks against it."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from carrylens.addition.arithmetic.layouts import Fields, plain
from carrylens.addition.arithmetic.notation import agrees, holds_a_problem, read_operator, read_problem, tidy
from carrylens.addition.arithmetic.signs import Op
from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import Unreadable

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
