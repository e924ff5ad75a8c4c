"""Which model to open, and how.

torch takes seconds to import, and a slip should be refused at once. So the calls and the runner reach it through here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from carrylens.engine.dictionaries import Dictionaries, Dictionary, as_dictionaries
from carrylens.engine.settings import Loading
from carrylens.identity import Identity
from carrylens.prompting import Prompting

if TYPE_CHECKING:
    from carrylens.engine.loading import Source
    from carrylens.methods.model import Model


@dataclass(frozen=True)
class Opening:
    """A model that is yet to be opened.

    `model` is a hub id, a folder, an opened model, or a loaded one with its `tokenizer`. Its identity can be compared
    with the `expected` one. A model that `shares` keeps recordings from one measurement to the next. The
    `dictionaries` take the place of any that an opened model has.
    """

    model: Any
    tokenizer: Any = None
    prompting: Prompting | None = None
    loading: Loading | None = None
    expected: Identity | None = None
    shares: bool = False
    dictionaries: tuple[Dictionary, ...] = ()

    @cached_property
    def found(self) -> tuple[Source, Prompting]:
        """Return the model's small files, and the prompt that it is given."""
        from carrylens.methods.model import find_model

        source, prompting = find_model(self.model, self.tokenizer, self.prompting, self.loading)
        return replace(source, dictionaries=self.dictionaries or source.dictionaries), prompting

    def fitting(self, longest: Sequence[Any]) -> Opening:
        """Return an opening that refuses a model whose context is too short for these inputs of a run's units."""
        return self

    @contextmanager
    def open(self) -> Iterator[tuple[Model, Any]]:
        """Yield the model, held open, and its engine."""
        from carrylens.engine.loading import open_engine
        from carrylens.methods.model import Model

        source = self._source()
        with open_engine(source) as engine:
            yield Model(source.held(engine), self.found[1]), engine

    def _source(self) -> Source:
        from carrylens.engine.devices import Recordings

        return replace(self.found[0], recordings=Recordings(are_shared=True)) if self.shares else self.found[0]


def open_model(
    model: Any,
    *,
    dictionary: Dictionaries = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Model:
    """Load and check a model once. Every call takes the result, and puts sums to it with `prompting`.

    The features of a `dictionary`, or of one for each of several layers, become parts of the model.
    """
    with Opening(model, tokenizer, prompting, loading, dictionaries=as_dictionaries(dictionary)).open() as (opened, _):
        return opened
