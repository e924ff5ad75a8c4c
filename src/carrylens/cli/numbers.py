"""Refusing a fraction where a flag takes a whole number, which the parser would round without a word."""

import re
from typing import Any, get_args

from cyclopts import App, ArgumentCollection

from carrylens.errors import CarrylensError


def refuse_fractions(_app: App, _commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    for argument in arguments:
        for token in argument.tokens if _counts(argument.hint) else ():
            if re.search(r"\.\d*[1-9]", token.value):
                raise CarrylensError(f"{argument.name} is {token.value}. Give a whole number.")


def _counts(hint: Any) -> bool:
    return hint is int or any(map(_counts, get_args(hint)))
