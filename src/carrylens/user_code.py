"""A user's own Python: the names that a file makes, and what a function asks for."""

import runpy
import traceback
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

from carrylens.errors import CarrylensError


def names_in(path: Path) -> dict[str, Any]:
    """Run a Python file, and return what it defines."""
    if not path.is_file():
        raise CarrylensError(f"Cannot read {path}: there is no such file. Give a Python file.")
    try:
        # Its module is not importable afterwards, so Ray sends the functions themselves to its workers.
        return runpy.run_path(str(path), run_name="carrylens_user_file")
    except CarrylensError:
        raise
    except SyntaxError as error:
        raise CarrylensError(f"{path} is not valid Python: {error}. Mend it, and run the command again.") from error
    except Exception as error:
        line = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", at line {line[-1]}" if line else ""
        raise CarrylensError(f"{path} failed with {error!r}{where}. Mend it, and run the command again.") from error


def needed_by(function: Callable[..., Any] | None) -> list[str]:
    """Return the names of the function's parameters, but for those that have a default."""
    try:
        parameters = signature(function).parameters.values() if function else ()
    except (TypeError, ValueError) as error:
        raise CarrylensError(f"{function!r:.60} names no parameters. Write it as a def or a lambda.") from error
    return [each.name for each in parameters if each.default is Parameter.empty]
