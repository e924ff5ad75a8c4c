"""Flags from a settings file, and the refusal of a fraction where a flag counts."""

import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from cyclopts import App, ArgumentCollection
from cyclopts.config import Dict

from carrylens.errors import CarrylensError

FLAG = "--settings"


def split_off(arguments: list[str]) -> tuple[Path | None, list[str]]:
    """Return the file that the arguments name, and the other arguments."""
    words = [word for each in arguments for word in (each.split("=", 1) if each.startswith(f"{FLAG}=") else [each])]
    if FLAG not in words:
        return None, arguments
    at = words.index(FLAG)
    if at + 1 == len(words) or FLAG in words[at + 1 :]:
        raise CarrylensError(f"Give {FLAG} once, with the path of a TOML file.")
    return Path(words[at + 1]), words[:at] + words[at + 2 :]


def read_settings(path: Path, app: App, command: str) -> Dict:
    try:
        stored = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CarrylensError(f"Cannot read {path}: {error.strerror}. Give the path of a TOML file.") from error
    except (ValueError, RecursionError) as error:
        raise CarrylensError(f'{path} is not TOML in UTF-8: {error}. A line looks like preset = "quick".') from error
    arguments = app[command].assemble_argument_collection()
    known = {name[2:] for each in arguments for name in each.parameter.name or () if name.startswith("--")}
    settings: dict[str, Any] = {}
    for key, value in stored.items():
        if isinstance(value, dict):
            raise CarrylensError(f"{path} has the section [{key}]. Put every setting at the top, without sections.")
        if (flag := key.replace("_", "-")) not in known:
            (nearest,) = get_close_matches(flag.lower(), known, 1, 0)
            raise CarrylensError(
                f"{path} has the key {key!r}, which {command} does not take. Did you mean {nearest!r}?"
            )
        settings[flag] = value
    # Under the command's name: at the top, the parser would drop the key `problems`, which is also a command.
    return Dict({command: settings}, source=str(path), use_commands_as_keys=True)


def refuse_fractions(_app: App, _commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    for argument in arguments:
        for token in argument.tokens if _counts(argument.hint) else ():
            if re.search(r"\.\d*[1-9]", token.value):
                raise CarrylensError(f"{argument.name} is {token.value}. Give a whole number.")


def _counts(hint: Any) -> bool:
    return hint is int or any(map(_counts, get_args(hint)))
