"""The `carrylens` command: its entry point, its settings file, and how errors and Ctrl-C reach the user."""

import atexit
import errno
import gc
import os
import re
import sys
import tomllib
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from cyclopts import App, ArgumentCollection, CycloptsError, Parameter
from cyclopts.config import Dict

from carrylens.cli.show import printable
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.progress import remember_interrupts

app = App(
    name="carrylens",
    help="Find, test and repair the attention heads that carry digits in a language model's addition.",
    help_epilogue="With --settings FILE, a command takes its flags from a TOML file too.",
    help_format="markdown",
    default_parameter=Parameter(negative_iterable=(), negative_none=(), consume_multiple=True),
    suppress_keyboard_interrupt=False,
)
_COMMANDS = {
    "run_commands": ("study", "variable", "report", "patch", "circuit", "profile"),
    "sum_commands": ("check", "trace", "problems", "calibrate", "solve", "explain", "grow", "finetune"),
}
_RESUMING = ("study", "variable", "calibrate", "finetune", "grow")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
for module, names in _COMMANDS.items():
    for name in names:
        app.command(f"carrylens.cli.{module}:{name}", name=name)


def run() -> int:
    """Run the command as a process of its own."""
    # Importing torch makes a million objects. Walking them in frequent full collections, and at exit, takes seconds.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    remember_interrupts()
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if _HUGE_PAGES.exists():
        # PyTorch then asks for huge pages, which spares a fit's large tensors most of their page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # The parser would take the minus of `--op -` for the start of another flag.
    if ("--op", "-") in (couples := list(pairwise(arguments))):
        at = couples.index(("--op", "-"))
        arguments[at : at + 2] = ["--op=-"]
    try:
        file, arguments = split_off(arguments)
        settings = read_settings(file, app, arguments[0]) if file and _is_command(arguments) else None
        app.config = [settings, refuse_fractions] if settings else [refuse_fractions]
        if "--quiet" in arguments or (settings and settings.data[arguments[0]].get("quiet")) or not sys.stderr.isatty():
            # The libraries' download and loading bars would fill a log with carriage returns.
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
        sys.stdout.flush()
    except (CarrylensError, CycloptsError) as error:
        hint = " See --help." if isinstance(error, CycloptsError) else ""
        # The parser names a key of a settings file as if the command were its section.
        message = re.sub(r"\[\w+\]\[([\w-]+)\]", r"\1", str(error)) if hint else str(error)
        print(f"Error: {printable(message)}{hint}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " Finished work is kept: run the same command again to go on." if arguments[0] in _RESUMING else ""
        print(f"Stopped.{hint}", file=sys.stderr)
        return 130
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        # Python would complain again when it flushes at exit. A reader such as `head` has only seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno != errno.EPIPE:
            print(
                f"Error: Cannot write the output: {error.strerror}. Free some space, then run it again.",
                file=sys.stderr,
            )
            return 2
    finally:
        app.config = None
    return 0


def _is_command(arguments: Sequence[str]) -> bool:
    return bool(arguments) and not arguments[0].startswith("-") and arguments[0] in app


def _show_warning(message: Warning | str, category: type[Warning], *_args: Any, **_kwargs: Any) -> None:
    label = "Warning" if issubclass(category, CarrylensWarning) else category.__name__
    print(f"{label}: {printable(str(message))}", file=sys.stderr)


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
