"""The flags that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from carrylens.engine.settings import Loading
from carrylens.prompting import Prompting

Json = Annotated[bool, Parameter(negative=(), help="Print one JSON document on standard output.")]
Quiet = Annotated[bool, Parameter(negative=(), help="Show no progress.")]
Source = Annotated[str, Parameter(allow_leading_hyphen=True)]
Experiments = Annotated[tuple[Path, ...], Parameter(help="Python files with experiments of your own, to run as well.")]
Encoding = Annotated[str | None, Parameter(help="The file's text encoding, if it is guessed wrongly.")]
Switch = Annotated[bool, Parameter(negative=())]
Prompts = Annotated[Prompting | None, Parameter(name="*", group=Group("Prompt", sort_key=2))]
Loads = Annotated[Loading | None, Parameter(name="*", group=Group("Model", sort_key=3))]
PairColumns = Annotated[
    tuple[str, ...], Parameter(help="The file's own names for BASE SOURCE TARGET FOIL, in that order.")
]
Spans = Annotated[
    tuple[str, ...],
    Parameter(
        help="Named stretches of the texts, such as subject. Their words are in the columns base_subject and "
        "source_subject, or in square brackets in both texts."
    ),
]
HoldOut = Annotated[str | None, Parameter(help="A column, no value of which may be both searched on and tested on.")]
Metric = Annotated[
    str,
    Parameter(
        help="logit-difference (the default), probability, log-probability, kl, or a Python file with a function "
        "metric(logits, pairs)."
    ),
]
Bos = Annotated[bool, Parameter(negative=(), help="Put a start token before each text, if the tokenizer does not.")]


def passed_on(flags: Mapping[str, Any], *own: str) -> dict[str, Any]:
    """Return a command's flags as the arguments of its library call, without `json` and its `own` others."""
    return {name: value for name, value in flags.items() if name not in ("json", *own)}
