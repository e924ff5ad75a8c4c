"""Is there a circuit of Detection and Target heads? (The paper's section 5.2, Figure 9 and Table 3.)

A Detection head looks from a column's second digit back to its first. A Target head looks from the last token to the
deciding column, wherever that is, and needs the Detection heads to find it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem
from carrylens.engine.core import Engine, Run
from carrylens.engine.edits import Edit, Nudge, Rewrite, last_row_rewrites
from carrylens.engine.prompts import Layout, Prompt
from carrylens.experiments.ablation import other_heads, rest_is_right
from carrylens.experiments.rows import describe, describe_chain, judge_first_digit
from carrylens.heads import Head

# A head stays among the Detection heads if sparing it undoes this share of the harm that cutting them all does.
_NEEDED = 0.05


@dataclass(frozen=True)
class Cut:
    """Heads that lose the edges within each column, and heads whose last row loses the deciding column."""

    detection: Sequence[Head] = ()
    target: Sequence[Head] = ()


def following(
    engine: Engine, problems: Sequence[Problem], twins: Sequence[Problem], heads: Sequence[Head]
) -> pd.DataFrame:
    """A row for each problem and head: the deciding column's share of the last token's attention to the operands.

    `elsewhere` is the same column's share in the problem's twin, which is as wide and has another depth. A head that
    always looks at one place gets the same for both.
    """
    depths = torch.tensor([problem.deciding(0) for problem in problems])
    weights = [_last_rows(engine, part, heads) for part in (problems, twins)]
    own, other = (
        (part / part.sum(-1, keepdim=True).clamp_min(1e-30))[range(len(depths)), :, depths] for part in weights
    )
    return pd.DataFrame(
        describe_chain(problem) | {"head": str(head), "deciding": float(own[i, j]), "elsewhere": float(other[i, j])}
        for i, problem in enumerate(problems)
        for j, head in enumerate(heads)
    )


def pairing(engine: Engine, problems: Sequence[Problem]) -> pd.DataFrame:
    """A row for each problem and every head: its mean attention from a column's second digit to its first."""
    prompts, layers = [engine.prompter.prompt(problem) for problem in problems], range(engine.layers)
    weights = torch.empty(len(problems), engine.layers, engine.heads)
    for batch in engine.batches(prompts, "gradient"):
        run = engine.run([prompts[index] for index in batch], keep=[("pattern", layer) for layer in layers])
        keys, queries = _edges(prompts[batch[0]].layout)
        for layer in layers:
            weights[batch, layer] = run.kept["pattern", layer][:, :, queries - run.start, keys].mean(-1).cpu()
    return pd.DataFrame(
        describe(problem) | {"layer": layer, "head": head, "weight": weight}
        for problem, by_layer in zip(problems, weights.tolist(), strict=True)
        for layer, by_head in enumerate(by_layer)
        for head, weight in enumerate(by_head)
    )


def needed_heads(
    engine: Engine, problems: Sequence[Problem], candidates: Sequence[Head], targets: Sequence[Head]
) -> list[Head]:
    """Cut all `candidates`, then spare each, from the last on, that adds nothing to the harm done to the `targets`.

    Cutting them one at a time would miss heads that stand in for each other.
    """

    def focus(heads: Sequence[Head]) -> float:
        passes = _cut_passes(engine, problems, [Cut(detection=heads)], targets)
        return sum(float(watched.sum()) for *_, watched in passes) / len(problems)

    kept, now = list(candidates), focus(candidates)
    harm = abs(focus(()) - now)
    for head in reversed(candidates):
        rest = [other for other in kept if other != head]
        if rest and (spared := focus(rest)) - now <= _NEEDED * harm:
            kept, now = rest, spared
    return kept


def circuit_ablation(engine: Engine, problems: Sequence[Problem], circuit: Cut, seed: int = 0) -> pd.DataFrame:
    """A row for each problem under `baseline`, `detection`, `target`, `combined` and `random`.

    `random` makes both cuts on other heads of the same layers, and takes its draws by turns. `target_attention` is the
    Target heads' mean weight on the deciding column.
    """
    heads = [*circuit.detection, *circuit.target]
    drawn = [other_heads(engine, part, seed, spare=heads) for part in (circuit.detection, circuit.target)]
    methods = {
        "baseline": [Cut()],
        "detection": [Cut(detection=circuit.detection)],
        "target": [Cut(target=circuit.target)],
        "combined": [circuit],
        "random": [Cut(*both) for both in zip(*drawn, strict=True)],
    }
    rows = {}
    for order, (method, cuts) in enumerate(methods.items()):
        for batch, prompts, run, watched in _cut_passes(engine, problems, cuts, circuit.target):
            rest = rest_is_right(engine, prompts, run)
            for index, logits, finishes, weight in zip(batch, run.logits[:, 0], rest, watched.tolist(), strict=True):
                problem = problems[index]
                judged = judge_first_digit(engine, problem, logits)
                whole = judged["first_digit"] and finishes
                about = describe_chain(problem) | {"method": method, "draw": _turn(index, cuts)}
                rows[order, index] = about | judged | {"whole_answer": whole, "target_attention": weight}
    return pd.DataFrame([rows[key] for key in sorted(rows)])


def cut_edges(layout: Layout, by_row: Sequence[Sequence[Head]], heads: int) -> list[Edit]:
    """Zero, in each row's heads, the weight from every column's second digit to its first."""
    keys, queries = _edges(layout)
    first, last = int(queries.min()), int(queries.max())
    scales: dict[int, Tensor] = {}
    for row, cut in enumerate(by_row):
        for layer, head in cut:
            if layer not in scales:
                scales[layer] = torch.ones(len(by_row), heads, last + 1 - first, last + 1)
            scales[layer][row, head, queries - first, keys] = 0
    return [Rewrite(layer, last, scale) for layer, scale in scales.items()]


def _edges(layout: Layout) -> Annotated[Tensor, "key_and_query columns"]:
    """A template may put y before x."""
    return torch.tensor([sorted(layout.column(column)) for column in range(layout.width)]).T


def _cut_passes(
    engine: Engine, problems: Sequence[Problem], cuts: Sequence[Cut], watched: Sequence[Head]
) -> Iterator[tuple[list[int], list[Prompt], Run, Annotated[Tensor, "rows"]]]:
    """The problems take the `cuts` by turns. Last comes the `watched` heads' mean weight on the deciding column."""
    prompts = [engine.prompter.prompt(problem) for problem in problems]
    for batch in engine.batches(prompts, "decode", answers=True):
        chosen, own = [prompts[index] for index in batch], [cuts[_turn(index, cuts)] for index in batch]
        layout, depths = chosen[0].layout, [prompt.problem.deciding(0) for prompt in chosen]
        nudges = [Nudge(row, cut.target, layout.column(depths[row]), None) for row, cut in enumerate(own)]
        edits = cut_edges(layout, [cut.detection for cut in own], engine.heads)
        edits += last_row_rewrites(nudges, len(batch), engine.heads, layout.length - 1)
        run = engine.run(chosen, edits, keep=[("pattern", head.layer) for head in watched])
        yield batch, chosen, run, _by_column(run, layout, watched)[range(len(batch)), :, torch.tensor(depths)].mean(1)


def _turn(index: int, cuts: Sequence[Cut]) -> int:
    """CC and OC problems alternate, and each draw must meet both kinds."""
    return index // 2 % len(cuts)


def _last_rows(
    engine: Engine, problems: Sequence[Problem], heads: Sequence[Head]
) -> Annotated[Tensor, "problems heads columns"]:
    prompts = [engine.prompter.prompt(problem) for problem in problems]
    weights = torch.empty(len(problems), len(heads), problems[0].width)
    for batch in engine.batches(prompts):
        run = engine.run([prompts[index] for index in batch], keep=[("pattern", head.layer) for head in heads])
        weights[batch] = _by_column(run, prompts[batch[0]].layout, heads)
    return weights


def _by_column(run: Run, layout: Layout, heads: Sequence[Head]) -> Annotated[Tensor, "rows heads columns"]:
    return run.last_rows(heads)[..., _edges(layout)].sum(2)
