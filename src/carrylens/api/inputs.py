"""The forms in which the public calls take paths, places and choices."""

import os
from collections.abc import Collection
from typing import Any, cast, get_args

from carrylens.errors import CarrylensError
from carrylens.methods.editing.places import Place
from carrylens.methods.patching.pairs import Method, Where
from carrylens.sites import SITES

PathLike = str | os.PathLike[str]


def as_place(at: Any) -> Where:
    listed = [at] if isinstance(at, str) else list(at) if isinstance(at, list | tuple) else []
    names = tuple(each for each in listed if isinstance(each, str))
    if len(listed) == 1 and names in (("all",), ("last",), ("changed",)):
        return cast(Where, listed[0])
    if "all" in names or "changed" in names:
        raise CarrylensError("all and changed cannot be joined with other places. Give one of them alone.")
    numbers = [each for each in listed if not isinstance(each, str)] if names else at
    if names and not numbers:
        return names
    if not (place := Place.of(numbers)).is_fixed:
        raise CarrylensError("A patch has the same place in every pair. Give names, or numbers such as range(4, 9).")
    return (*names, *(part for part in place.parts if isinstance(part, int)))


def check_choice(value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise CarrylensError(f"{value!r} is not a choice here. Choose one of {', '.join(choices)}.")


def check_sweep(site: str, method: str, candidates: int) -> None:
    check_choice(site, SITES)
    check_choice(method, get_args(Method))
    if candidates < 1:
        raise CarrylensError(f"A screen with {candidates} candidates would patch nothing. Ask for at least 1.")
