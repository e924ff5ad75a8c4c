"""What does the last token's state hold after each layer? (The paper's Figures 16 and 17, with probes beside them.)"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeClassifierCV
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from carrylens.arithmetic.problem import Problem
from carrylens.engine.core import Engine
from carrylens.experiments.rows import describe

States = Annotated[np.ndarray, "layers problems hidden"]

_PLOTTED = 240
_PENALTIES = np.logspace(-1, 5, 7)


def states(engine: Engine, train: Sequence[Problem], test: Sequence[Problem], seed: int = 0) -> pd.DataFrame:
    """A row for each layer and test problem: its place in a t-SNE map, and whether each linear probe got it right.

    The probes learn from `train` alone, which also picks their penalty, by leave-one-out.
    """
    rng = np.random.default_rng(seed)
    labels = {
        "carry": [np.array([problem.carries_into(0) for problem in part]) for part in (train, test)],
        "column_sum": [np.array([problem.digit(0, False) for problem in part]) for part in (train, test)],
    }
    labels |= {f"{name}_shuffled": [rng.permutation(seen), truth] for name, (seen, truth) in labels.items()}
    about = pd.DataFrame(describe(p) | {"kind": p.kind[:2], "answer_digit": p.answer[0]} for p in test)
    tables, start = [], None
    for layer, (seen, unseen) in enumerate(zip(_last_states(engine, train), _last_states(engine, test), strict=True)):
        probe = make_pipeline(StandardScaler(), RidgeClassifierCV(_PENALTIES))
        right = {name: probe.fit(seen, taught).predict(unseen) == truth for name, (taught, truth) in labels.items()}
        start = _map(unseen[:_PLOTTED], start, seed)
        places = pd.DataFrame(start, columns=["u", "v"], dtype=float)
        tables.append(about.assign(layer=layer, **right).join(places))
    return pd.concat(tables, ignore_index=True)


def _last_states(engine: Engine, problems: Sequence[Problem]) -> States:
    prompts = [engine.prompter.prompt(problem) for problem in problems]
    outputs = range(1, engine.layers + 1)
    found = torch.empty(engine.layers, len(problems), engine.anatomy.hidden_size)
    for batch in engine.batches(prompts):
        run = engine.run([prompts[index] for index in batch], keep=[("residual", layer) for layer in outputs])
        found[:, batch] = torch.stack([run.residual(layer)[:, -1].float().cpu() for layer in outputs])
    return found.double().numpy()


def _map(
    points: Annotated[np.ndarray, "problems hidden"], previous: Annotated[np.ndarray, "problems 2"] | None, seed: int
) -> Annotated[np.ndarray, "problems 2"]:
    """Each layer starts from the layer before, shrunk, so that the map does not spin as the slider moves."""
    start = "random" if previous is None else previous * 1e-4
    tsne = TSNE(perplexity=min(30, (len(points) - 1) / 3), init=start, max_iter=400, random_state=seed)
    placed = tsne.fit_transform(points)
    placed -= placed.mean(0)
    return placed / max(np.abs(placed).max(), 1e-30)
