"""Patches and circuits on pairs of sums (the paper's eq. 5)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.problem import At, Pair, Problem
from carrylens.addition.arithmetic.tasks import Digit, VariableName, carry_task, interchange_task
from carrylens.addition.sums.engine import SumEngine
from carrylens.methods.circuits.settings import CircuitSearch
from carrylens.methods.circuits.tables import find_circuit
from carrylens.methods.patching.contrast import Setup
from carrylens.methods.patching.metrics import logit_difference
from carrylens.methods.patching.pairs import Method, Patching
from carrylens.methods.patching.table import patch_table
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.progress import Advance, ignore
from carrylens.sites import Component, Head
from carrylens.tasks.task import Task

# A part, or a list of parts that are patched together. A head stands for that head at the site that is patched.
Parts = Head | Component | list[Head] | list[Component]


def patch(
    engine: SumEngine,
    pairs: Sequence[Pair],
    parts: Iterable[Parts] | None = None,
    *,
    site: str = "value",
    at: At = "digit",
    frozen: Iterable[Component] = (),
    method: Method = "screen",
    candidates: int = 12,
    advance: Advance = ignore,
) -> pd.DataFrame:
    """Return a row for each pair and each of the `parts`, which are patched exactly, or else each part of the `site`.

    An `effect` is the change in the probability of the source's digit. `head` is 0 at a site without heads.
    """
    groups = [each if isinstance(each, list) else [each] for each in parts or ()]
    asked = Patching(
        site=site,
        where="changed" if at == "digit" else "last",
        groups=tuple(tuple(Component(site, *part[-2:]) for part in group) for group in groups),
        frozen=tuple(frozen),
        method=method,
        candidates=candidates,
        favour_positive=True,
        also=("logit-difference",),
    )
    tokens = tokenized(engine, pairs, "probability")
    rows = patch_table(engine, tokens, asked, advance)
    if all(len(group) == 1 for group in groups):
        rows = rows.fillna({"head": 0}).astype({"layer": int, "head": int})
    about = tokens.task.columns.iloc[rows["pair"]].reset_index(drop=True)
    found = about.join(rows.drop(columns=["pair", "base", "source", "left_out"]))
    return found.assign(at=at, frozen=" ".join(map(str, asked.frozen)))


def circuit(
    engine: SumEngine, finding: Sequence[Pair], testing: Sequence[Pair], advance: Advance = ignore, **wanted: Any
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the tables of a circuit's edges, and of what each circuit kept.

    `wanted` are the settings of the search.
    """
    halves = [tokenized(engine, pairs, "logit-difference").tokens for pairs in (finding, testing)]
    found = find_circuit(engine, halves[0], halves[1], Setup((logit_difference,)), CircuitSearch(**wanted), advance)
    return found.parts, found.runs


def interchanges(
    engine: SumEngine,
    name: VariableName,
    problems: Sequence[Problem | Digit],
    sources_each: int,
    seed: int,
    idle: bool = False,
) -> Task:
    """Return pairs of these sums whose target has the source's value of that variable, and the base's of the other."""
    return interchange_task(name, problems, engine.prompter, sources_each, seed, idle)


def tokenized(engine: SumEngine, pairs: Sequence[Pair], metric: str) -> TokenizedTask:
    return TokenizedTask.of(replace(carry_task(pairs, engine.prompter), metric=metric), engine.source)


def last_tokens(engine: SumEngine, problem: Problem) -> list[str]:
    """Return what stands at each position of a prompt like this one, for a drawing. A digit is named, as `x2` is."""
    prompt = engine.prompter.prompt(problem)
    names = [engine.prompter.decode([token]).strip() or "␣" for token in prompt.tokens]
    for side, positions in (("x", prompt.layout.x), ("y", prompt.layout.y)):
        for column, position in enumerate(positions, 1):
            names[position] = f"{side}{column}"
    return [*names[:-1], "last"]
