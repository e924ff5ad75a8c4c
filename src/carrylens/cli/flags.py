"""A command's flags, which are made from the arguments of its call in the library."""

from collections.abc import Callable, Sequence
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from carrylens.sites import SiteName
from carrylens.storage import check_ending, check_not_an_input, input_paths
from carrylens.study.variable_source import Within

Json = Annotated[bool, Parameter(negative=(), help="Print one JSON document on standard output.")]
Command = TypeVar("Command", bound=Callable[..., None])
FileName = Annotated[str, Parameter(allow_leading_hyphen=True)]
Switch = Annotated[bool, Parameter(negative=())]
Experiments = Annotated[
    tuple[Path, ...], Parameter(name="--experiment", help="Python files with experiments of your own, to run as well.")
]
Encoding = Annotated[str | None, Parameter(help="The file's text encoding, if it is guessed wrongly.")]
_TEXTS = tuple[str, ...]


# How the arguments of the library's calls are written as flags, where that differs from their type in Python.
_AS_FLAGS: dict[str, Any] = {
    **dict.fromkeys(("components", "freeze", "path", "heads", "edges", "nodes"), _TEXTS),
    **dict.fromkeys(("depths", "test_widths", "seeds", "layers"), tuple[int, ...]),
    **dict.fromkeys(("together", "by_position", "force"), Switch),
    **dict.fromkeys(("pairs", "task"), FileName | None),
    **dict.fromkeys(("plan", "export", "hypothesis"), Path | None),
    "out": Path,
    "site": SiteName,
    "dictionary": Annotated[
        _TEXTS,
        Parameter(help="Sparse dictionaries: each a folder of SAELens or sparsify, or a hub release as RELEASE:NAME."),
    ],
    "quiet": Annotated[bool, Parameter(negative=(), help="Show no progress.")],
    "within": Annotated[Within, Parameter(name="--in")],
    "encoding": Encoding,
    "experiments": Experiments,
    "plans": Annotated[tuple[Path, ...], Parameter(name="--plan")],
    "columns": Annotated[_TEXTS, Parameter(help="The file's own names for BASE SOURCE TARGET FOIL, in that order.")],
    "spans": Annotated[
        _TEXTS,
        Parameter(
            help="Named stretches of the texts, such as subject. Their words are in the columns base_subject and "
            "source_subject, or in square brackets in both texts."
        ),
    ],
    "hold_out": Annotated[
        str | None, Parameter(help="A column, no value of which may be both searched on and tested on.")
    ],
    "metric": Annotated[
        str | None,
        Parameter(
            help="logit-difference (the default), probability, log-probability, kl, or a Python file with a function "
            "metric(logits, pairs)."
        ),
    ],
    "bos": Annotated[
        bool, Parameter(negative=(), help="Put a start token before each text, if the tokenizer does not.")
    ],
}
_HEADINGS = {
    "growth": "The adder",
    "training": "Training",
    "calibration": "Calibration",
    "scope": "Changes to the preset",
    "analysis": "Analysis",
    "prompting": "Prompt",
    "loading": "Model",
}


def with_flags_of(call: Callable[..., Any], *but: str) -> Callable[[Command], Command]:
    """Give a command a flag for each argument of a library call that it does not name itself, or leave out."""

    def extend(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        taken = {*(each.name for each in own), *but, "tokenizer", "edits"}
        flags = [_as_flag(each) for each in signature(call).parameters.values() if each.name not in taken]
        command.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        command.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return extend


def _as_flag(argument: Any) -> Any:
    kind = _AS_FLAGS.get(argument.name, _TEXTS if argument.annotation == Sequence[str] else argument.annotation)
    if title := _HEADINGS.get(argument.name):
        group = Group(title, sort_key=list(_HEADINGS).index(argument.name))
        kind = Annotated[kind, Parameter(name="*", group=group)]
    return argument.replace(annotation=kind, kind=argument.KEYWORD_ONLY)


def check_saving(path: Path | None, *inputs: Any) -> None:
    """Refuse, before any work, a file that `--save` could not or must not write."""
    if path:
        check_ending(path)
        check_not_an_input(path, input_paths(*inputs))
