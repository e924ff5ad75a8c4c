"""Pairs of any texts, from this project's files and from those of other tools. Texts stay as written."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import pandas as pd
from ftfy.badness import is_bad

from carrylens.batching import grouped
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.storage import input_paths
from carrylens.tasks import sentences
from carrylens.tasks.files.entries import Formatted, Hints, Unreadable
from carrylens.tasks.files.records import read_document
from carrylens.tasks.naming import ROLES, SENTENCES, Naming, answer_ids, answer_texts, is_empty
from carrylens.tasks.spans import with_spans
from carrylens.tasks.task import Answers, OwnMetric, Task, TextPair, columns_named, plain
from carrylens.user_code import names_in

MetricName = Literal["logit-difference", "probability", "log-probability", "kl"]
PairsLike: TypeAlias = (
    Task | str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any] | tuple[Any, ...] | list[Any]]
)
_PLACES = ("all", "last", "changed", "start")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_ID_COLUMNS = {
    "target": ("correct_idx", "answers_idx", "answer_idx", "target_idx"),
    "foil": ("incorrect_idx", "wrong_answers_idx", "wrong_answer_idx", "foil_idx"),
}


def read_task(
    pairs: PairsLike,
    *,
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    by: str | None = None,
    hold_out: str | None = None,
    metric: str | OwnMetric | None = None,
    bos: bool = False,
    encoding: str | None = None,
) -> Task:
    """Read a task from a file, a data frame, dictionaries, or `(base, source, target, foil)` tuples.

    `columns` name the base, the source, the target and the foil. `spans` name stretches of the texts, and `by` a column
    that sorts the pairs into groups. No value of the column `hold_out` is both searched on and tested on. `metric` is a
    name, a function, or a Python file that has `metric`.
    """
    if isinstance(pairs, Task):
        if columns or spans or by or encoding:
            raise CarrylensError("This task has been read already. Give its columns, spans and groups to read_task.")
        changes: dict[str, Any] = {"bos": bos or pairs.bos, "hold_out": hold_out or pairs.hold_out}
        return _measurable(replace(pairs, metric=_metric(metric or pairs.metric), **changes))
    chosen = _metric(metric or "logit-difference")
    naming = Naming(tuple(_listed(columns)))
    spans = _listed(spans)
    others = [*_PLACES, *(f"after {name}" for name in spans)]
    if taken := [name for name in spans if name in others or spans.count(name) > 1]:
        raise CarrylensError(f"There is a place called {taken[0]} already. Give each span a name of its own.")
    records = _records(pairs, naming, encoding)
    found = _each(range(len(records)), lambda at: _pair(records[at], naming, by))
    cells = [_by_plain_names(record) for record in records]
    left_out: list[str] = []
    if _are_sentences(list(found.values()), naming, records[0], chosen):
        found, left_out = _usable(sentences.as_prompts(list(found.values()), cells))
        if metric is None and not all(pair.foils for pair in found.values()):
            # Two prefixes that share one word have no foil.
            chosen = "log-probability"
    kept = _each(found, lambda at: with_spans(found[at], cells[at], spans))
    for place, name in enumerate(spans):
        if lacking := sum(not (pair.spans[place].base and pair.spans[place].source) for pair in kept.values()):
            left_out.append(
                f"In {lacking} of the {len(kept)} pairs a text lacks the span {name}, and is not patched there."
            )
    table = _columns([records[at] for at in kept], naming)
    about: dict[str, Any] = {"hold_out": hold_out, "left_out": tuple(left_out), "read_from": input_paths(pairs)}
    return _measurable(Task(list(kept.values()), table, chosen, bos=bos, **about))


def _are_sentences(pairs: Sequence[TextPair], naming: Naming, first: Mapping[str, Any], metric: object) -> bool:
    """Say whether the texts are whole sentences that hold their own answers, which they never are beside named ones."""
    if any(pair.targets for pair in pairs):
        return False
    needs_answers = len(naming.columns) == 2 and not callable(metric) and metric != "kl"
    return naming.by_role(list(first))["source"] in SENTENCES.source or (needs_answers and sentences.are_whole(pairs))


def _usable(rows: Sequence[TextPair | str]) -> tuple[dict[int, TextPair], list[str]]:
    """Return the pairs by their rows, and a sentence for each reason that other rows are left out for."""
    pairs = {at: row for at, row in enumerate(rows) if isinstance(row, TextPair)}
    reasons = grouped(rows, lambda row: row if isinstance(row, str) else "")
    left_out = [
        f"Left out {len(own)} of the {len(rows)} rows, starting with row {own[0] + 1}: {reason}."
        for reason, own in reasons.items()
        if reason
    ]
    if not pairs:
        raise CarrylensError(f"{' '.join(left_out)} Give the columns base, source, target and foil.")
    return pairs, left_out


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _each(rows: Iterable[int], make: Callable[[int], TextPair]) -> dict[int, TextPair]:
    found = {}
    for at in rows:
        try:
            found[at] = make(at)
        except Unreadable as reason:
            raise CarrylensError(f"Pair {at + 1} {reason}") from reason
    return found


def _records(pairs: Any, naming: Naming, encoding: str | None) -> list[Any]:
    if isinstance(pairs, str | os.PathLike):
        records: Iterable[Any] = _read(os.fspath(pairs), naming, encoding)
    else:
        records = pairs.to_dict("records") if isinstance(pairs, pd.DataFrame) else pairs
    if not (found := list(map(_named, records))):
        raise CarrylensError("No pairs were given. Give rows with a base, a source, a target and a foil.")
    return found


def _named(record: Any) -> Any:
    if isinstance(record, tuple | list) and 2 <= len(record) <= len(ROLES):
        return dict(zip(ROLES, record, strict=False))
    return _with_nested_fields(record) if isinstance(record, Mapping) else record


def _with_nested_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record with a column such as `variants.tens` for each field of a cell that has fields."""
    nested = {
        f"{name}.{field}": inner
        for name, cell in record.items()
        if isinstance(cell, Mapping)
        for field, inner in cell.items()
    }
    return {**record, **(_with_nested_fields(nested) if nested else {})}


def _by_plain_names(record: Mapping[str, Any]) -> dict[str, Any]:
    return {plain(name): cell for name, cell in record.items()}


def _columns(records: Iterable[Mapping[str, Any]], naming: Naming) -> pd.DataFrame:
    """Return a row for each pair. A file holds only text, so its further columns become numbers where they can."""
    table = pd.DataFrame(list(records))
    for name in table:
        if not naming.is_text(name):
            with suppress(ValueError, TypeError):
                table[name] = pd.to_numeric(table[name])
    return table


def _read(source: str, naming: Naming, encoding: str | None) -> Iterator[Any]:
    """A damaged row is refused, not skipped: the pairs are the experiment."""
    hints = Hints(
        naming.is_header,
        lambda cells: isinstance(cells, dict) and naming.is_header(_with_nested_fields(cells)),
        is_verbatim=True,
    )
    document = read_document(source, hints, encoding)
    if encoding is None and not (document.encoding or "utf").startswith("utf"):
        doubt = f"{source} is not UTF-8, and was read as {document.encoding}. If that is wrong, give its --encoding."
        warnings.warn(doubt, CarrylensWarning, stacklevel=5)
    for line, cells in document.entries:
        if isinstance(cells, Unreadable):
            raise CarrylensError(f"Cannot read line {line} of {source}: {cells}. Mend it, or remove it.")
        if not isinstance(cells, dict):
            raise CarrylensError(f"{source} {naming.lacking(cells)}")
        if any(name.startswith(" ") and naming.is_text(name) for name in cells):
            raise CarrylensError(
                f"The header of {source} has spaces after its delimiters, so it is not clear which spaces belong to "
                "the texts. Remove all that do not."
            )
        if document.encoding is not None and _is_garbled(str(cells), document.encoding, is_guess=encoding is None):
            raise CarrylensError(
                f"Line {line} of {source} is garbled when the file is read as {document.encoding}, so it may mix two "
                "encodings. Save all of it as UTF-8, or give its --encoding."
            )
        yield cells


def _is_garbled(text: str, encoding: str, is_guess: bool) -> bool:
    if is_guess:
        return not encoding.startswith("utf") and is_bad(text)
    return "\N{REPLACEMENT CHARACTER}" in text


def _pair(record: Any, naming: Naming, by: str | None) -> TextPair:
    if not isinstance(record, Mapping):
        raise Unreadable("does not hold a base and a source. Give a dictionary, or (base, source, target, foil).")
    cells = _by_plain_names(record)
    columns = naming.by_role(list(record))
    for column in columns.values():
        if isinstance(cells[column], Mapping):
            example = f"{column}.{next(iter(cells[column]), 'field')}"
            raise Unreadable(f"has several fields as its {column}. Name one of them in --columns, as in {example}.")
        if isinstance(cells[column], Formatted):
            raise Unreadable(
                f"has {cells[column]} as its {column}, which is not stored as text, and may be shown as something "
                "else. Format the column as text, and enter it again."
            )
    base = cells[columns["base"]]
    source = cells[columns["source"]]
    if not (isinstance(base, str) and isinstance(source, str) and base and source):
        raise Unreadable("lacks its base or its source, or one of them is no text. Give both.")
    # Numbers beside columns that the user has named may be of other answers, so they count only if they spell those.
    targets, foils = (
        _answers(cells, columns, role, with_ids=role in columns or len(naming.columns) <= 2)
        for role in ("target", "foil")
    )
    pair = TextPair(base, source, targets, foils, group=_group(cells, by))
    if half := _HALF_A_CHARACTER.search("".join([base, source, pair.group, *targets.texts, *foils.texts])):
        raise Unreadable(f"has {half[0]!a}, which is half of a character, as in a text that was cut off. Remove it.")
    return pair


def _answers(cells: Mapping[str, Any], columns: Mapping[str, str], role: str, with_ids: bool) -> Answers:
    column = columns.get(role, "")
    if column.endswith("_idx"):
        return Answers((), answer_ids(column, cells[column]))
    texts = answer_texts(column, cells[column]) if column else ()
    for numbered in _ID_COLUMNS[role] if with_ids else ():
        if not is_empty(cells.get(numbered)):
            return Answers(texts, answer_ids(numbered, cells[numbered]))
    return Answers(texts)


def _group(cells: Mapping[str, Any], by: str | None) -> str:
    if by is None:
        return ""
    if plain(by) not in cells:
        raise Unreadable(f"has no column {by!r}. Its columns are {', '.join(map(repr, cells))}.")
    group = "" if is_empty(cells[plain(by)]) else str(cells[plain(by)]).strip()
    if group in ("", "all"):
        raise Unreadable(f"has {group!r} as its {by}, which cannot name a group. Give it another value.")
    return group


def _metric(metric: str | os.PathLike[str] | OwnMetric) -> str | OwnMetric:
    if isinstance(metric, str | os.PathLike) and Path(metric).suffix == ".py":
        return _metric(_in_file(Path(metric)))
    if callable(metric):
        try:
            inspect.signature(metric).bind("logits", "pairs")
        except TypeError as error:
            raise CarrylensError("A metric takes two arguments. Write it as metric(logits, pairs).") from error
        return metric
    if not isinstance(metric, str) or metric not in get_args(MetricName):
        choices = ", ".join(get_args(MetricName))
        raise CarrylensError(f"{metric!r} is not a choice here. Choose one of {choices}, or give a .py file.")
    return metric


def _in_file(path: Path) -> OwnMetric:
    found = names_in(path).get("metric")
    if not callable(found):
        raise CarrylensError(f"{path} has no function called metric. Write it as metric(logits, pairs).")
    return found


def _measurable(task: Task) -> Task:
    if task.hold_out and not columns_named(task, task.hold_out):
        has = ", ".join(map(repr, task.columns))
        raise CarrylensError(f"There is no column {task.hold_out!r} to hold out. Choose one of {has}.")
    if callable(task.metric) or task.metric == "kl":
        return task
    for number, pair in enumerate(task.pairs, 1):
        if not pair.targets or (task.metric == "logit-difference" and not pair.foils):
            raise CarrylensError(
                f"Pair {number} has no {'foil' if pair.targets else 'target'}, which the metric {task.metric} needs. "
                "Add that column, or use the metric kl, which needs no answers."
            )
    return task
