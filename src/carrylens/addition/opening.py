"""Which model to put sums to, and with which prompt, plans and edits. It imports torch only to open that model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.repair.plan import Plan
from carrylens.engine.settings import DEFAULT_MODEL, Loading
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.methods.editing.edits import Edit
from carrylens.methods.opening import Opening

if TYPE_CHECKING:
    from carrylens.methods.model import Model


@dataclass(frozen=True)
class SumOpening(Opening):
    """A model that is yet to be opened for sums.

    The `problems` must fit the context, which is seen before any weights load. The model must be that of the `plans`,
    and the `edits` hold in every pass.
    """

    problems: Sequence[Problem] = ()
    plans: Sequence[Plan] = ()
    edits: Sequence[Edit] = ()

    def with_plans(self, plans: Sequence[Plan]) -> SumOpening:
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

    def fitting(self, longest: Sequence[Problem]) -> SumOpening:
        self.prompter.check(longest)
        return replace(self, problems=longest)

    @cached_property
    def prompter(self) -> Prompter:
        source, prompting = self.found
        return Prompter(source.tokenizer, prompting, source.context)

    @property
    def group(self) -> int:
        """Return how many digits make a column.

        Work that samples by columns cannot be done under a spelling without them.
        """
        if not self.prompter.spelling.regular:
            raise CarrylensError(
                f"Spelled like this, a sum's tokens are not its columns: {self.prompter.pieces()}. Only solve, explain "
                "and finetune --no-analyse can do without those. Use --spelling spaced."
            )
        return self.prompter.group

    @contextmanager
    def open(self, problems: Sequence[Problem] = ()) -> Iterator[tuple[Model, Any]]:
        """Yield the model, held open, and its engine. These `problems` must fit as well."""
        from carrylens.addition.repair.apply import check_plan
        from carrylens.addition.sums.engine import open_sums
        from carrylens.methods.editing.measuring import hold
        from carrylens.methods.model import Model

        source, prompting = self._source(), self.found[1]
        with open_sums(source, prompting=prompting, problems=[*self.problems, *problems]) as engine:
            for plan in self.plans:
                check_plan(plan, engine)
            if self.edits:
                hold(engine, Encoder(source.tokenizer, source.context), self.edits)
            yield Model(engine.source, prompting, engine), engine
