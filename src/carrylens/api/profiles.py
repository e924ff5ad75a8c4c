"""The profile of one part, on a user's texts or on sums."""

from collections.abc import Sequence
from typing import Any

from carrylens.engine.dictionaries import Dictionaries, as_dictionaries
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.methods.editing.edits import as_parts
from carrylens.methods.opening import Opening
from carrylens.methods.variables.subspace import Subspace
from carrylens.prompting import Prompting
from carrylens.report.profiles import Profile
from carrylens.sites import MANY
from carrylens.storage import PathLike, input_paths
from carrylens.tasks.reading import PairsLike, read_task
from carrylens.tasks.task import Task, plain


def profile(
    model: Any,
    part: str | PathLike | Subspace,
    pairs: PairsLike | None = None,
    *,
    by: Sequence[str] = (),
    at: str | int | None = None,
    digit: int = 1,
    column: int | None = None,
    width: int | None = None,
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    bos: bool = False,
    encoding: str | None = None,
    dictionary: Dictionaries = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Profile:
    """Describe what a head, neuron, feature or subspace responds to, and which tokens it promotes.

    On the sources of your `pairs`, its activity is shown `by` one or two of their columns. It is read `at` a place: by
    default the last token, or for a neuron or a feature its `peak`. Without pairs, it is read while one `digit` of a
    sum is written, for every two digits that one `column` can have. Both count from 1, and the column is by default
    the digit's. The first column never overflows, so it has fewer pairs than the others.
    """
    wholes, subspaces = as_parts(part)  # type: ignore[arg-type]
    parts: list[str | Subspace] = [*map(str, wholes), *subspaces]
    if len(parts) != 1:
        raise CarrylensError("A profile is of one part. Name one, such as L9H9.")
    opening = Opening(model, tokenizer, prompting, loading, dictionaries=as_dictionaries(dictionary))
    if pairs is None:
        task = _grid(opening, digit, digit if column is None else column, width, bool(by or spans or columns))
        by = list(task.columns)
    elif (digit, column, width) != (1, None, None):
        raise CarrylensError("A digit, a column and a width are for sums. With pairs of your own, leave them out.")
    else:
        task = read_task(pairs, columns=columns, spans=spans, metric="kl", bos=bos, encoding=encoding)
        by = _known(task, [by] if isinstance(by, str) else by)
    from carrylens.methods.profiles import PEAK, column_name, profile_rows

    is_sparse = pairs is not None and wholes and wholes[0].site in MANY
    with opening.open() as (opened, _):
        rows = profile_rows(opened, task, parts, (PEAK if is_sparse else "last") if at is None else at)
    return Profile(rows, list(map(column_name, by)), input_paths(pairs, part))


def _known(task: Task, names: Sequence[str]) -> list[str]:
    """Return the task's own names for one or two of its columns. A span's words are the source's."""
    own = {plain(name).removeprefix("source_"): name for name in task.columns}
    if len(names) > 2 or any(plain(name).removeprefix("source_") not in own for name in names):
        raise CarrylensError(
            f"Give --by one or two of the pairs' columns, which are {', '.join(map(str, task.columns))}."
        )
    return [own[plain(name).removeprefix("source_")] for name in names]


def _grid(opening: Opening, digit: int, column: int, width: int | None, asks_for_pairs: bool) -> Task:
    from carrylens.addition.arithmetic.tasks import grid_task
    from carrylens.addition.opening import SumOpening
    from carrylens.api.sum_inputs import check_digit

    if asks_for_pairs:
        raise CarrylensError(
            "--by, --spans and --columns are for pairs of your own. Give those too, or leave them out."
        )
    width = width or max(digit, column) + 1
    for each in (digit, column):
        check_digit(each, width)
    source, prompting = opening.found
    return grid_task(SumOpening(source, None, prompting).prompter, digit - 1, column - 1, width)
