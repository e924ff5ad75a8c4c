"""A sum's first digit under edits, patches and the paper's ablation, and what any digit depends on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import pandas as pd
import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import SIDES, At, Pair, Problem, Side, as_pair, as_problem
from carrylens.addition.arithmetic.prompts import DECIDING, Prompt
from carrylens.addition.arithmetic.sampling import both_kinds, stable_hash
from carrylens.addition.arithmetic.tasks import carry_task, problem_task
from carrylens.addition.sums.attention import patterns_of
from carrylens.addition.sums.decoding import rest_is_right
from carrylens.addition.sums.engine import SumEngine, on_sums
from carrylens.engine.core import Tokens
from carrylens.engine.devices import Purpose
from carrylens.methods.editing.activations import activation_in
from carrylens.methods.editing.edits import Edit, Names, Text, as_components
from carrylens.methods.editing.measuring import UNTOUCHED, Conditions, every_edit, under
from carrylens.methods.editing.patches import Patcher
from carrylens.methods.patching.pairs import Patching
from carrylens.methods.patching.table import patch_table
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.progress import Advance, ignore
from carrylens.sites import Component, Head, as_heads, other_heads
from carrylens.tasks.task import Task


@on_sums
def first_digits(
    engine: SumEngine,
    problems: Sequence[Problem],
    conditions: Conditions | None = None,
    whole_answers: bool = False,
    digit: int = 0,
) -> pd.DataFrame:
    """Return a row for each CC or OC problem: whether its first digit is right, and the probabilities.

    With `conditions` it has a row for each `condition`, whose edits may name the places of a sum. They are gone by the
    second digit, so the rest of a `whole_answer` is decoded only once. A later `digit`, counted from 0, takes the
    first's place, with the right ones before it fed in.
    """
    prompts = [engine.prompter.before_digit(problem, digit) for problem in problems]
    texts = [Text(prompt.tokens, number, prompt.places) for number, prompt in enumerate(prompts)]
    listed = conditions or {UNTOUCHED: []}
    patcher = Patcher(engine, every_edit(listed), texts)

    def work(batch: list[Text]) -> Iterator[list[dict[str, Any]]]:
        own = [prompts[text.number] for text in batch]
        run, by_condition = under(engine, batch, patcher, listed)
        judged = zip(*(engine.judged(own, logits[:, 0]) for logits in by_condition), strict=True)
        finishes = rest_is_right(engine, own, run) if whole_answers else [False] * len(batch)
        for rows, is_finished in zip(judged, finishes, strict=True):
            yield [
                row | {"condition": name, "whole_answer": row["first_digit"] and is_finished}
                for name, row in zip(listed, rows, strict=True)
            ]

    purpose: Purpose = "decode" if whole_answers else "record"
    found = engine.each_of(texts, lambda text: prompts[text.number], work, purpose, whole_answers)
    unasked = {"condition": conditions is None, "whole_answer": not whole_answers}
    table = pd.DataFrame(row for rows in found for row in rows)
    return table.drop(columns=[column for column, is_unasked in unasked.items() if is_unasked])


@on_sums
def dependence(engine: SumEngine, problem: Problem, written_column: int) -> pd.DataFrame:
    """Return a row for each digit of an operand, which stands `offset` columns to the right of the written one.

    `loss` is the share of its probability that the token which the model writes there loses when that digit changes.
    """
    prompt = engine.prompter.prompt(problem)
    layout = prompt.layout
    written_so_far = tuple(engine.prompter.tokens_before(problem, problem.answer_columns.index(written_column)))
    own = _probabilities(engine, [prompt.tokens + written_so_far], layout.start)[0]
    written = int(own.argmax())
    rows = []
    for side in SIDES:
        columns = [column for column in range(layout.width) if layout.position(side, column) is not None]
        prompts = [engine.prompter.prompt(_changed(problem, side, each), problem) for each in columns]
        texts = [each.tokens + written_so_far for each in prompts]
        left = _probabilities(engine, texts, layout.length - 1)[:, written] / own[written]
        rows += [
            {"side": side, "offset": column - written_column, "loss": max(0.0, 1 - share)}
            for column, share in zip(columns, left.tolist(), strict=True)
        ]
    return pd.DataFrame(rows)


def _probabilities(engine: SumEngine, texts: Sequence[Tokens], shared: int) -> Annotated[Tensor, "texts vocabulary"]:
    def read(batch: list[Tokens]) -> Tensor:
        return engine.forward(*engine.split_prefix(batch, shared)).logits[:, 0].softmax(1).cpu()

    return torch.stack(engine.in_batches(texts, read, len, len))


def _changed(problem: Problem, side: Side, column: int) -> Problem:
    """Change one digit by about half of its range, and never to 0, which would shorten an operand that starts there."""
    old = problem.columns[column][SIDES.index(side)]
    step = (((old + 5) % 10 or 1) - old) * 10 ** (problem.width - 1 - column)
    return (
        Problem(problem.x + step, problem.y, problem.op)
        if side == "x"
        else Problem(problem.x, problem.y + step, problem.op)
    )


# A written digit depends on an operand's digit if changing that takes more than this share of its probability.
DEPENDS = 0.5


def taken_from(rows: pd.DataFrame) -> str:
    """Say in words which column a written digit was taken from, given its table of `dependence`.

    A right digit may depend on the next column as well, through the carry, so its own column is looked for first.
    """
    offsets = rows[rows["loss"] > DEPENDS].groupby("side")["offset"].agg(set)
    if offsets.empty:
        return "no digit"
    if not all(0 in own for own in offsets):
        return "another column"
    return "the same column" if len(offsets) == rows[rows["offset"] == 0]["side"].nunique() else "one operand alone"


@on_sums
def as_task(engine: SumEngine, sums: Sequence[Any]) -> Task:
    """Return sums, or `(base, source)` pairs of them, as a task on the answer's first digit.

    Its places are `x`, `y`, each digit as `x1` or `y2`, each `column 1`, the `deciding column`, and its digits
    `deciding x` and `deciding y`. `measure`, `record` and every `Edit` take those names.
    """
    prompter = engine.prompter
    if all(isinstance(each, Problem | str) for each in sums):
        return problem_task([as_problem(each).in_groups(prompter.group) for each in sums], prompter)
    pairs = [each if isinstance(each, Pair) else as_pair(as_problem(each[0]), as_problem(each[1]), 0) for each in sums]
    return carry_task([pair.in_groups(prompter.group) for pair in pairs], prompter)


@on_sums
def carry_patches(
    engine: SumEngine,
    task: Task,
    parts: Iterable[Names] = (),
    advance: Advance = ignore,
    *,
    site: str = "value",
    at: At = "digit",
    frozen: Sequence[str] = (),
    candidates: int = 12,
    **how: Any,
) -> pd.DataFrame:
    """Return a row for each pair and each of the `parts`, which are patched exactly, or else each part of the `site`.

    An `effect` is the change in the probability of the source's digit. `head` is 0 at a site without heads.
    """
    at = how.pop("where", at)
    asked = Patching(
        site=site,
        where={"digit": "changed"}.get(at, at),  # type: ignore[arg-type]
        groups=tuple(as_components(names, site) for names in parts),
        frozen=tuple(map(Component.parse, frozen)),
        candidates=candidates,
        favour_positive=True,
        also=("logit-difference",),
        **how,
    )
    rows = patch_table(engine, TokenizedTask.of(replace(task, metric="probability"), engine.source), asked, advance)
    if all(len(group) == 1 for group in asked.groups):
        rows = rows.fillna({"head": 0}).astype({"layer": int, "head": int})
    about = task.columns.iloc[rows["pair"]].reset_index(drop=True)
    found = about.join(rows.drop(columns=["pair", "base", "source", "left_out"]))
    return found.assign(at=at, frozen=" ".join(frozen))


Values = Annotated[Tensor, "problems heads x_and_y size"]
# Of each kind.
_DONORS = 16


@on_sums
def ablations(
    engine: SumEngine,
    problems: Sequence[Problem],
    names: Sequence[Any],
    strength: float = 0.6,
    renormalise: bool = False,
    seed: int = 0,
    digit: int = 0,
) -> pd.DataFrame:
    """Return a row for each problem, which must be of one depth, and each `method`.

    They are `baseline`, `zero`, `reweight`, each `random` draw, `matched`, `mean` and `resample`. `matched` zeroes
    other heads, whose `attention` to that column is nearest to theirs. The last two leave the attention alone, and give
    the heads the values of other problems in that column.
    """
    heads = as_heads(names)
    engine.check_heads(heads)
    first = problems[0]
    depth = first.described_with_chain(digit)["depth"] or 0
    donors = both_kinds(depth, _DONORS, "tune", seed, first.width, first.op, first.group, digit)
    attention, values = _read_donors(engine, [engine.prompter.before_digit(each, digit) for each in donors], heads)
    picks = [stable_hash(f"donor {problem} {seed}") % len(donors) for problem in problems]

    def attending(chosen: Sequence[Head], add: float = 0) -> list[Edit]:
        return [Edit.attention(map(str, chosen), DECIDING, add=add, renormalise=renormalise)] if chosen else []

    def reading(given: Values) -> list[Edit]:
        return [
            Edit.replace(f"{head}.v", given[:, index, column, None], at=f"deciding {side}").for_last_token()
            for index, head in enumerate(heads)
            for column, side in enumerate(SIDES)
        ]

    matched = _looking_as_much(heads, attention)
    draws = other_heads(heads, engine.heads, seed)
    methods = [
        ("baseline", 0, (), []),
        ("zero", 0, heads, attending(heads)),
        ("reweight", 0, heads, attending(heads, strength) if strength else []),
        *(("random", draw, drawn, attending(drawn)) for draw, drawn in enumerate(draws)),
        ("matched", 0, matched, attending(matched)),
        ("mean", 0, heads, reading(values.mean(0, keepdim=True))),
        ("resample", 0, heads, reading(values[picks])),
    ]
    about = pd.DataFrame(
        {"condition": f"{method} {draw}", "method": method, "draw": draw, "heads": " ".join(map(str, chosen))}
        | {"attention": sum(attention[head] for head in chosen) / max(1, len(chosen))}
        for method, draw, chosen, _ in methods
    )
    conditions = dict(zip(about["condition"], (edits for *_, edits in methods), strict=True))
    rows = first_digits(engine, problems, conditions, whole_answers=True, digit=digit)
    return about.merge(rows, how="right", on="condition").drop(columns="condition")


def _read_donors(
    engine: SumEngine, donors: Sequence[Prompt], heads: Sequence[Head]
) -> tuple[dict[Head, float], Values]:
    """Return every head's attention from the last token to the deciding column, and these heads' values there."""
    every = [Head(layer, head) for _, layer, head in engine.anatomy.components("value")]
    parts = [Component("value", *head) for head in heads]

    def read(prompts: list[Prompt]) -> Iterator[tuple[Tensor, Tensor]]:
        run = engine.read(prompts, [*patterns_of(every), *(part.activation for part in parts)])
        keys = prompts[0].places[DECIDING]
        values = [activation_in(engine, run, part)[:, [key - run.start for key in keys]].cpu() for part in parts]
        return zip(run.last_rows(every)[..., list(keys)].sum(-1).float(), torch.stack(values, 1), strict=True)

    weights, values = map(torch.stack, zip(*engine.each_of(donors, lambda prompt: prompt, read), strict=True))
    return dict(zip(every, weights.mean(0).tolist(), strict=True)), values


def _looking_as_much(heads: Sequence[Head], attention: Mapping[Head, float]) -> list[Head]:
    chosen: list[Head] = []
    for head in heads:
        gaps = {other: abs(own - attention[head]) for other, own in attention.items() if other not in (*heads, *chosen)}
        chosen += sorted(gaps, key=gaps.__getitem__)[:1]
    return chosen
