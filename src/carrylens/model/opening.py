"""Which model to open, and how.

torch takes seconds to import, and a slip should be refused at once. So the calls and the runner reach it through here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompting import Prompting
from carrylens.defaults import DEFAULT_MODEL
from carrylens.editing.edits import Edit
from carrylens.engine.settings import Loading
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.identity import Identity
from carrylens.repair.plan import Plan

if TYPE_CHECKING:
    from carrylens.arithmetic.prompts import Prompter
    from carrylens.engine.loading import Source
    from carrylens.model.model import Model


@dataclass(frozen=True)
class Opening:
    """`model` is a hub id, a folder, an opened model, or a loaded one with its `tokenizer`.

    `problems` must fit the context, which is seen before any weights load. The model must be that of the `plans`, and
    its identity can be compared with the `expected` one. Only `for_sums` must its tokenizer spell them.
    The `edits` hold in every pass on sums. A model that `shares` keeps recordings from one measurement to the next.
    """

    model: Any
    tokenizer: Any = None
    prompting: Prompting | None = None
    loading: Loading | None = None
    problems: Sequence[Problem] = ()
    plans: Sequence[Plan] = ()
    expected: Identity | None = None
    for_sums: bool = True
    edits: Sequence[Edit] = ()
    shares: bool = False

    def with_plans(self, plans: Sequence[Plan]) -> Opening:
        """A plan brings its own prompt, and its own model unless one is given, at the revision that it was made on."""
        if not plans:
            return replace(self, model=DEFAULT_MODEL if self.model is None else self.model)
        first = plans[0]
        prompting = self.prompting or first.prompting
        for plan in plans:
            plan.check_prompting(prompting)
        model = first.model if self.model is None else self.model
        loading = self.loading or Loading()
        if isinstance(model, str) and model == first.model and not Path(model).is_dir():
            loading = replace(loading, revision=loading.revision or first.revision)
        return replace(self, model=model, prompting=prompting, loading=loading, plans=plans)

    @cached_property
    def found(self) -> tuple[Source, Prompting]:
        """Its small files, and the prompt that it is given."""
        from carrylens.sums.opening import find_model

        return find_model(self.model, self.tokenizer, self.prompting, self.loading)

    @cached_property
    def prompter(self) -> Prompter:
        from carrylens.sums.opening import prompter_for

        return prompter_for(*self.found, self.problems)

    @property
    def group(self) -> int:
        """How many digits make a column. Work that samples by columns cannot be done under a spelling without them."""
        if not self.prompter.spelling.regular:
            raise CarrylensError(
                f"Spelled like this, a sum's tokens are not its columns: {self.prompter.pieces()}. Only solve, explain "
                "and finetune --no-analyse can do without those. Use --spelling spaced."
            )
        return self.prompter.group

    @contextmanager
    def open(self, problems: Sequence[Problem] = ()) -> Iterator[tuple[Model, Any]]:
        """The model, held open, and its engine. These `problems` must fit as well."""
        from carrylens.editing.patches import hold
        from carrylens.engine.loading import open_engine
        from carrylens.engine.recordings import Recordings
        from carrylens.model.model import Model
        from carrylens.repair.apply import check_plan
        from carrylens.sums.opening import open_sums

        source, prompting = self.found
        if self.shares:
            source = replace(source, recordings=Recordings(are_shared=True))
        if not self.for_sums:
            with open_engine(source) as plain:
                yield Model(source.held(plain), prompting), plain
            return
        with open_sums(source, prompting=prompting, problems=[*self.problems, *problems]) as engine:
            for plan in self.plans:
                check_plan(plan, engine)
            if self.edits:
                hold(engine, Encoder(source.tokenizer, source.context), self.edits)
            yield Model(engine.source, prompting, engine), engine


def open_model(
    model: Any, *, tokenizer: Any = None, prompting: Prompting | None = None, loading: Loading | None = None
) -> Model:
    """Load and check a model once. Every call takes the result, and puts sums to it with `prompting`."""
    with Opening(model, tokenizer, prompting, loading, for_sums=False).open() as (opened, _):
        return opened
