"""A task: pairs of texts with their answers, spans and groups, and what a patch of them is measured by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

OwnMetric = Callable[[Any, pd.DataFrame], Any]


@dataclass(frozen=True)
class Answers:
    """A pair's targets or its foils. A file may give them as texts, as the numbers of single tokens, or as both."""

    texts: tuple[str, ...] = ()
    ids: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.texts or self.ids)


class Span(NamedTuple):
    """A named stretch of both texts, in characters or in tokens. It is empty in a text that lacks it."""

    name: str
    base: range
    source: range

    @property
    def turned(self) -> "Span":
        return Span(self.name, self.source, self.base)


@dataclass(frozen=True)
class TextPair:
    """The `targets` are the source's answers, and the `foils` the base's."""

    base: str
    source: str
    targets: Answers
    foils: Answers
    spans: tuple[Span, ...] = ()
    group: str = ""


@dataclass(frozen=True, repr=False)
class Task:
    """Pairs of texts with their answers, as `read_task` makes them.

    `columns` has a row for each pair, with all that is known of it.

    Unless they are `complete`, the texts get the special tokens that a tokenizer adds by itself, and with `bos` a start
    token if it adds none. No value of the column `hold_out` is in two of its sets. `left_out` says in sentences which
    rows of the input are not among the pairs, and `read_from` has the files that it came from.
    """

    pairs: Sequence[TextPair]
    columns: pd.DataFrame = field(compare=False)
    metric: str | OwnMetric = "logit-difference"
    complete: bool = False
    bos: bool = False
    hold_out: str | None = None
    left_out: tuple[str, ...] = ()
    read_from: tuple[Path, ...] = field(default=(), compare=False)

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return f"<carrylens.Task of {len(self)} pairs>"

    @property
    def metric_name(self) -> str:
        return "own" if callable(self.metric) else self.metric

    @property
    def groups(self) -> list[str]:
        return sorted({pair.group for pair in self.pairs if pair.group})

    @property
    def spans(self) -> list[str]:
        return [span.name for span in self.pairs[0].spans]

    def values_of(self, name: str) -> list[set[str]]:
        """Return each pair's values of a column. Those of a span are its own words in both texts."""
        names = list(map(plain, self.spans))
        if plain(name) not in names:
            columns = columns_named(self, name)
            return [{str(value).strip() for value in row} for row in self.columns[columns].to_numpy().tolist()]
        spans = [pair.spans[names.index(plain(name))] for pair in self.pairs]
        return [
            {pair.base[span.base.start : span.base.stop], pair.source[span.source.start : span.source.stop]} - {""}
            for pair, span in zip(self.pairs, spans, strict=True)
        ]

    def select(self, indices: Sequence[int]) -> "Task":
        """Return the task of these pairs, in this order."""
        columns = self.columns.iloc[list(indices)].reset_index(drop=True)
        return replace(self, pairs=[self.pairs[index] for index in indices], columns=columns)

    def joined(self, other: "Task") -> "Task":
        columns = pd.concat([self.columns, other.columns], ignore_index=True)
        return replace(self, pairs=[*self.pairs, *other.pairs], columns=columns)


def plain(name: object) -> str:
    return str(name).strip().lower()


def columns_of(name: str) -> list[str]:
    """Return the columns that may hold a name's words: the one for both texts, the base's, and the source's."""
    return [prefix + plain(name) for prefix in ("", "base_", "source_")]


def columns_named(task: Task, name: str) -> list[str]:
    """Return those of a task's columns that hold a name's words."""
    return [column for column in task.columns if plain(column) in columns_of(name)]
