"""Reading heads' attention on a sum's digits."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import SIDES, Problem, split_digits
from carrylens.addition.arithmetic.prompts import DECIDING, Layout, Prompt
from carrylens.addition.sums.decoding import rest_is_right
from carrylens.addition.sums.engine import SumEngine, on_sums
from carrylens.engine.core import Outcome
from carrylens.engine.devices import stacked
from carrylens.engine.edits import Edit, Rewrite
from carrylens.sites import PATTERN, Head, as_heads

# The heads that lose their attention within each column, and those that lose the last token's to the deciding one.
Cut = tuple[Sequence[str], Sequence[str]]


def patterns_of(heads: Sequence[Head]) -> list[tuple[str, int]]:
    """Return what a pass must keep for these heads' attention to be read."""
    return [(PATTERN, head.layer) for head in heads]


def by_column(weights: Annotated[Tensor, "... keys"], layout: Layout) -> Annotated[Tensor, "... columns"]:
    return torch.stack([weights[..., layout.column(column)].sum(-1) for column in range(layout.width)], -1)


def last_token_by_column(
    engine: SumEngine, prompts: Sequence[Prompt], heads: Sequence[Head]
) -> list[Annotated[Tensor, "heads columns"]]:
    """Return, for each prompt, the weight on each column's digits as the first digit is written."""

    def read(batch: list[Prompt]) -> Tensor:
        return by_column(engine.read(batch, patterns_of(heads)).last_rows(heads), batch[0].layout)

    return engine.each_of(prompts, lambda prompt: prompt, read)


def attention_by_column(
    engine: SumEngine, problems: Sequence[Problem], heads: Sequence[Head]
) -> list[Annotated[Tensor, "heads answer_digits columns"]]:
    """Return, for each problem, the weight on each column as each answer digit is written, with the right answer fed
    in.
    """

    def read(prompt: Prompt, patterns: Tensor) -> Tensor:
        writing = patterns[:, -len(engine.prompter.answer_tokens(prompt.problem)) :]
        return by_column(writing[:, list(engine.prompter.answer_places(prompt.problem))], prompt.layout)

    return _with_answers(engine, problems, heads, read)


@on_sums
def pattern(engine: SumEngine, problem: Problem, names: Sequence[Any], cut: Sequence[Any] = ()) -> pd.DataFrame:
    """Return the attention of each head from the question's first digit on, with the right answer fed in.

    `writes` is the answer digit that a query is about to write, and is empty within the question. The heads in `cut`
    lose their attention within each column.
    """
    heads = as_heads(names)
    edits = _cuts(engine, [engine.prompter.prompt(problem)], [(cut, ())]) if cut else []
    ((prompt, patterns),) = _with_answers(engine, [problem], heads, lambda *both: both, edits)
    start = prompt.layout.start
    answer = engine.prompter.answer_tokens(problem)
    tokens = [*prompt.tokens, *answer[:-1]]
    labels = [engine.prompter.decode([token]) for token in tokens]
    writes = {at: engine.prompter.decode([token]).strip() for at, token in enumerate(answer, prompt.layout.length - 1)}
    weights = patterns[:, start - len(tokens) :].tolist()
    return pd.DataFrame(
        problem.described
        | {"head": str(head), "query": query - start, "key": key - start, "weight": weights[i][query - start][key]}
        | {"query_token": labels[query], "key_token": labels[key], "writes": writes.get(query, "")}
        for i, head in enumerate(heads)
        for query in range(start, len(tokens))
        for key in range(start, query + 1)
    )


def _with_answers(
    engine: SumEngine,
    problems: Sequence[Problem],
    heads: Sequence[Head],
    read: Callable[[Prompt, Annotated[Tensor, "heads queries keys"]], Outcome],
    edits: Sequence[Edit] = (),
) -> list[Outcome]:
    """The last query of each pattern that is `read` is the one that writes the answer's last digit."""
    engine.check_heads(heads)

    def work(prompts: list[Prompt]) -> list[Outcome]:
        (tokens, cache) = engine.start(prompts)
        layout = prompts[0].layout
        # A shorter answer is filled up with tokens that come too late to be read.
        answers = [engine.prompter.answer_tokens(prompt.problem)[:-1] for prompt in prompts]
        longest = max(map(len, answers))
        tokens = torch.cat([tokens, torch.tensor([[*own, *[0] * (longest - len(own))] for own in answers]).long()], 1)
        kept = engine.forward(tokens, cache, edits, patterns_of(heads), last_tokens=0).kept
        patterns = stacked([kept[PATTERN, layer][:, head] for layer, head in heads], 1)
        ends = [layout.length + len(answer) for answer in answers]
        return [
            read(prompt, own[:, : end - cache.length, :end])
            for prompt, own, end in zip(prompts, patterns, ends, strict=True)
        ]

    return engine.each(problems, work, answers=True)


@on_sums
def staircases(
    engine: SumEngine, problems: Sequence[Problem], heads: Sequence[Any], digit: int | None = None
) -> pd.DataFrame:
    """Return a row for each problem, head and offset, averaged over the answer's digits, or for one column's `digit`.

    `weight` is the attention to the column `offset` places to the right of the one being written, and `share` is its
    part of all the head's attention to the operands.
    """
    rows = []
    problems = sorted(problems, key=lambda problem: len(problem.answer))
    for problem, by_digit in zip(problems, attention_by_column(engine, problems, as_heads(heads)), strict=True):
        # The overflow digit is left out, and a difference may have no digit in its first columns.
        weights = by_digit[:, -problem.width :]
        skipped = problem.width - weights.shape[1]
        shares = weights / weights.sum(-1, keepdim=True).clamp_min(1e-30)
        if digit is not None and digit < skipped:
            continue
        chosen = slice(None) if digit is None else slice(digit - skipped, digit - skipped + 1)
        for offset in range(problem.width - (skipped if digit is None else digit)):
            ahead = (part.diagonal(skipped + offset, 1, 2)[:, chosen] for part in (shares, weights))
            share, weight = (part.mean(-1).tolist() for part in ahead)
            about = problem.described | {"width": problem.width, "offset": offset}
            rows += [about | {"head": str(h), "share": share[i], "weight": weight[i]} for i, h in enumerate(heads)]
    return pd.DataFrame(rows)


@on_sums
def on_the_digits(engine: SumEngine, problem: Problem, heads: Sequence[Any]) -> pd.DataFrame:
    """Return each head's attention from the prompt's last token, as the rows of a picture with a panel for each."""
    watched = as_heads(heads)
    prompt = engine.prompter.prompt(problem)
    weights = engine.read([prompt], patterns_of(watched)).last_rows(watched)[0]
    places = {"x": list(prompt.layout.x), "y": list(prompt.layout.y)}
    return pd.concat(
        _sum_rows(prompt.problem, {side: own[at].tolist() for side, at in places.items()}, str(head)).assign(
            head=str(head)
        )
        for head, own in zip(watched, weights, strict=True)
    ).reset_index(drop=True)


@on_sums
def following(
    engine: SumEngine, problems: Sequence[Problem], twins: Sequence[Problem], heads: Sequence[str]
) -> pd.DataFrame:
    """Return a row for each problem and head: the deciding column's share of the last token's attention to the
    operands.

    `elsewhere` is the same column's share in the problem's twin, which is as wide and has another depth. A head that
    always looks at one place gets the same for both.
    """
    own, other = (
        [
            (weights / weights.sum(-1, keepdim=True).clamp_min(1e-30))[:, problem.deciding(0)].tolist()
            for weights, problem in zip(
                last_token_by_column(engine, list(map(engine.prompter.prompt, part)), as_heads(heads)),
                problems,
                strict=True,
            )
        ]
        for part in (problems, twins)
    )
    return pd.DataFrame(
        problem.described_with_chain() | {"head": str(head), "deciding": own[i][j], "elsewhere": other[i][j]}
        for i, problem in enumerate(problems)
        for j, head in enumerate(heads)
    )


def _cuts(engine: SumEngine, prompts: Sequence[Prompt], cuts: Sequence[Cut]) -> list[Edit]:
    """Return the edits that make a cut in each of some prompts of one layout."""
    layout = prompts[0].layout
    keys, queries = _edges(layout)
    scales: dict[int, Tensor] = defaultdict(
        lambda: torch.ones(len(cuts), engine.heads, layout.length - layout.start, layout.length)
    )
    for row, (pairing, deciding) in enumerate(cuts):
        for layer, head in as_heads(pairing):
            scales[layer][row, head, queries - layout.start, keys] = 0
        for layer, head in as_heads(deciding):
            scales[layer][row, head, -1, prompts[row].places[DECIDING]] = 0
    return [Rewrite(layer, layout.length - 1, scale) for layer, scale in scales.items()]


def _edges(layout: Layout) -> Annotated[Tensor, "key_and_query columns"]:
    """A template may put y before x."""
    return torch.tensor([sorted(layout.column(column)) for column in range(layout.width)]).T


@on_sums
def within_columns(engine: SumEngine, problems: Sequence[Problem]) -> Annotated[np.ndarray, "problems layers heads"]:
    """Return, for each problem, every head's mean attention from a column's second digit to its first."""

    def read(prompts: list[Prompt]) -> Tensor:
        layers = sorted(engine.anatomy.kv_heads_in)
        run = engine.read(prompts, [(PATTERN, layer) for layer in layers])
        keys, queries = _edges(prompts[0].layout)
        weights = [run.kept[PATTERN, layer][:, :, queries - run.start, keys] for layer in layers]
        found = torch.zeros(len(prompts), engine.layers, engine.heads)
        found[:, layers] = stacked(weights, 1).mean(-1)
        return found

    return torch.stack(engine.each(problems, read, "gradient")).double().numpy()


@on_sums
def cut(
    engine: SumEngine,
    problems: Sequence[Problem],
    cuts: Sequence[Cut],
    watched: Sequence[str],
    whole_answers: bool = False,
) -> pd.DataFrame:
    """Score first digits with a cut for each problem, and give the `watched` heads' mean weight on its deciding column.

    A cut's first heads lose their attention within each column, and the others the last token's to the deciding one.
    """

    def work(batch: list[int]) -> list[dict[str, Any]]:
        own = [prompts[index] for index in batch]
        layout = own[0].layout
        depths = [prompt.problem.deciding(0) for prompt in own]
        run = engine.run(own, _cuts(engine, own, [cuts[index] for index in batch]), patterns_of(heads))
        weights = by_column(run.last_rows(heads), layout)[range(len(batch)), :, torch.tensor(depths)]
        rows = pd.DataFrame(engine.judged(own, run.logits[:, 0])).assign(target_attention=weights.mean(1).tolist())
        if whole_answers:
            rows["whole_answer"] = rows["first_digit"] & np.array(rest_is_right(engine, own, run))
        return rows.to_dict("records")

    heads = as_heads(watched)
    prompts = [engine.prompter.prompt(problem) for problem in problems]
    return pd.DataFrame(engine.each_of(range(len(prompts)), prompts.__getitem__, work, "decode", answers=True))


def _sum_rows(problem: Problem, weights: dict[str, Sequence[float]], panel: str) -> pd.DataFrame:
    """Return a row for each digit of x, y and the answer.

    `weights` has, for x and for y, the attention to each digit.
    """
    rows: list[dict[str, Any]] = []
    for line, number in zip((*SIDES, "answer"), (problem.x, problem.y, problem.answer), strict=True):
        digits = split_digits(str(number), problem.group)
        for at, digit in enumerate(digits):
            place = {"line": line, "column": problem.width - len(digits) + at + 1, "digit": digit}
            rows.append(place | {"attention": weights[line][at] if line in weights else None})
    sign = {"line": "y", "column": min(row["column"] for row in rows) - 1, "digit": problem.op, "attention": None}
    return pd.DataFrame([*rows, sign]).astype({"attention": float}).assign(panel=panel)
