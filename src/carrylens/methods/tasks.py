"""What a model does on any task, as tables. The experiments that fit any task measure with nothing else."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from carrylens.engine.core import Engine, Outcome
from carrylens.engine.loading import Source, open_engine
from carrylens.methods.circuits.settings import CircuitSearch
from carrylens.methods.circuits.tables import find_circuit
from carrylens.methods.circuits.wiring import Inseparable
from carrylens.methods.editing.edits import Names, as_components
from carrylens.methods.patching import table as looking
from carrylens.methods.patching.ablation import ablation_table
from carrylens.methods.patching.contrast import Setup
from carrylens.methods.patching.pairs import Patching
from carrylens.methods.patching.table import behaviour_table, patch_table
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.progress import Advance, ignore
from carrylens.sites import Head
from carrylens.tasks.task import Task


@dataclass(frozen=True)
class Tasks:
    """The measurements of a model on any task. Each table has a row for each pair, with its texts and its `group`."""

    _source: Source = field(repr=False)

    def behaviour(self, task: Task) -> pd.DataFrame:
        """Return the metric `in_base` and `in_source`, and the token that the model would write after each."""
        return self._on([task], behaviour_table)

    def patch(self, task: Task, parts: Iterable[Names] = (), advance: Advance = ignore, **how: Any) -> pd.DataFrame:
        """Return the table of effects. Each of `parts` is a name, or several that are patched together.

        `how` may give the `site`, `direction`, `method`, `candidates` and `by_place`.
        """
        asked = Patching(groups=tuple(map(as_components, parts)), **how)
        return self._on([task], lambda engine, tokens: patch_table(engine, tokens, asked, advance))

    def ablate(
        self, task: Task, others: Task, heads: Sequence[str], seed: int = 0, advance: Advance = ignore
    ) -> pd.DataFrame:
        """Return what is left without these heads, and without random ones. Means and samples are those of `others`."""
        parsed = list(map(Head.parse, heads))
        return self._on(
            [task, others], lambda engine, *both: ablation_table(engine, both[0], both[1], parsed, seed, advance)
        )

    def attention(self, task: Task, places: Mapping[str, str]) -> pd.DataFrame:
        """Return, for heads and the place that each looks from, its `weight` on each `token` of the source."""
        parsed = {Head.parse(head): place for head, place in places.items()}
        return self._on([task], lambda engine, tokens: looking.attention_table(engine, tokens, parsed))

    def circuit(
        self, finding: Task, testing: Task, advance: Advance = ignore, **wanted: Any
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the tables of a circuit's parts, and of what each circuit kept.

        A model without edges gets one of nodes.
        """
        asked = CircuitSearch(**wanted)

        def search(engine: Engine, *both: TokenizedTask) -> tuple[pd.DataFrame, pd.DataFrame]:
            halves = [tokens.checked(engine) for tokens in both]
            # One numbering for both, since a user's metric looks its pairs up by their numbers.
            joined = TokenizedTask.of(finding.joined(testing), self._source)
            halves[1] = [joined.tokens[len(finding) + pair.number] for pair in halves[1]]
            setup = Setup((joined.metric,))
            try:
                found = find_circuit(engine, halves[0], halves[1], setup, asked, advance)
            except Inseparable:
                found = find_circuit(engine, halves[0], halves[1], setup, replace(asked, level="nodes"), advance)
            return found.parts, found.runs

        return self._on([finding, testing], search)

    def _on(self, tasks: Sequence[Task], measure: Callable[..., Outcome]) -> Outcome:
        tokens = [TokenizedTask.of(task, self._source) for task in tasks]
        with open_engine(self._source) as engine:
            return engine.budget.within(lambda: measure(engine, *tokens))
