"""Decoding problems under plans, with the paper's Algorithms 1 and 2 extended to the overflow digit.

For each answer digit, find the deciding column, at depth m. If it generates, add the strength at its two digits on
the top heads for depth m. Otherwise zero the next column on the depth-1 heads. The last digit gets no edit.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from carrylens.addition.algorithm.ladder import FIRST, places_of_step
from carrylens.addition.arithmetic.mistakes import EVIDENCE, find_mistake, shuffled_kinds
from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import Prompt
from carrylens.addition.arithmetic.sampling import stable_hash, uniform_problems
from carrylens.addition.repair.plan import CONTROLS, Control, Plan
from carrylens.addition.repair.pointers import Aim, Ask, Pointing, answer_aims, blind_aims, digit_positions
from carrylens.addition.sums.decoding import Decoded, Prefill, Steering, Step, decode, prefill
from carrylens.addition.sums.engine import SumEngine, on_sums
from carrylens.batching import even_chunks
from carrylens.errors import CarrylensError
from carrylens.methods.editing.edits import Edit, Text
from carrylens.methods.editing.patches import Patcher
from carrylens.progress import Advance, ignore

_UNCARRIED = "the column of no carry"
# From a prompt, the columns of its answer that are written and the writing token's position, to that step's places.
Places = Callable[[Prompt, int, int], dict[str, list[int]]]


def _at_each_step(engine: SumEngine, prompts: Sequence[Prompt], edits: Sequence[Edit], places: Places) -> Steering:
    """Return the steering that makes these edits at each step's own places. They are gone by the next step."""

    def text(row: int, written: int, position: int) -> Text:
        return Text((0,) * (position + 1), row, places(prompts[row], written, position))

    def texts(step: Step) -> list[Text]:
        return [text(row, written, step.position) for row, written in zip(step.rows, step.written, strict=True)]

    patcher = Patcher(engine, edits, [text(row, 0, prompt.layout.length - 1) for row, prompt in enumerate(prompts)])
    return Steering(lambda step: patcher.patches(texts(step)), persist=False)


def _first_token(prompt: Prompt, _written: int, position: int) -> dict[str, list[int]]:
    return {FIRST: [position] if position < prompt.layout.length else []}


def _paper_steering(engine: SumEngine, plan: Plan, prompts: Sequence[Prompt], shuffle: bool = False) -> Steering:
    """Return the steering of the paper's repair.

    With `shuffle` it is the control, in which each problem is told the carries of another, random one.
    """
    carries = {prompt.problem: _carries(prompt.problem, shuffle) for prompt in prompts}
    edits = {_UNCARRIED: Edit.attention(map(str, plan.carry_heads[1]), _UNCARRIED)}
    for depth, heads in plan.carry_heads.items():
        edits[f"depth {depth}"] = Edit.attention(map(str, heads), f"depth {depth}", scale=1, add=plan.strength)

    def places(prompt: Prompt, written: int, _position: int) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {name: [] for name in edits}
        if written < len(carries[prompt.problem]):
            name, column = _edited_column(plan, prompt.problem, written, carries[prompt.problem][written])
            found[name] = prompt.layout.column(column)
        return found

    return _at_each_step(engine, prompts, list(edits.values()), places)


def fallbacks(plan: Plan, problem: Problem) -> int:
    """Return how many of the problem's carries come from a depth that has no heads of its own."""
    carried = [column for column in problem.answer_columns if problem.carries_into(column)]
    return sum((problem.deciding(column) or 0) - column not in plan.carry_heads for column in carried)


def _carries(problem: Problem, shuffle: bool) -> list[bool]:
    source = (
        uniform_problems(problem.width, 1, "tune", stable_hash(str(problem)), group=problem.group)[0]
        if shuffle
        else problem
    )
    return [source.carries_into(column) for column in problem.answer_columns[:-1]]


def _edited_column(plan: Plan, problem: Problem, written: int, carry: bool) -> tuple[str, int]:
    """Return the name of the place that the paper's repair edits at one step, and its column."""
    column = problem.answer_columns[written]
    deciding = problem.deciding(column)
    if deciding is None:
        deciding = column + 1
    if carry:
        return f"depth {max(traced for traced in plan.carry_heads if traced <= deciding - column)}", deciding
    return _UNCARRIED, deciding if plan.ablate == "deciding" else column + 1


@dataclass(frozen=True)
class Treatment:
    """A plan, or none for the untouched model, and the control that it is run as, if any."""

    plan: Plan | None = None
    control: Control | None = None


def check_plan(plan: Plan, engine: SumEngine) -> None:
    if plan.fingerprint != engine.fingerprint:
        raise CarrylensError(
            f"The plan was calibrated for {plan.model} (weights {plan.fingerprint}), and this is {engine.name} "
            f"(weights {engine.fingerprint}). Run carrylens calibrate for this model."
        )
    if plan.identity is not None and (difference := plan.identity.difference(engine.identity_like(plan.identity))):
        raise CarrylensError(
            f"The plan was calibrated for {plan.model}, and {engine.name} is another model: {difference}. Run "
            "carrylens calibrate for this one."
        )
    plan.check_prompting(engine.prompter.prompting)
    engine.check_heads([*plan.heads, *plan.carry_heads.get(1, ())])


def told_aims(problem: Problem, control: Control | None = None) -> list[Aim]:
    """Return the aims of `redirect` and `guided`, which are told which columns pass and how long the answer is."""
    return under_control(answer_aims(problem.passes, len(problem.answer_digits)), problem, control)


def under_control(aims: list[Aim], problem: Problem, control: Control | None) -> list[Aim]:
    if control == "no pointers":
        return [Aim(aim.role) for aim in aims]
    if control == "wrong columns":
        rng = random.Random(str(problem))
        return [_misdirected(aim, problem.width, rng) for aim in aims]
    return aims


def _misdirected(aim: Aim, width: int, rng: random.Random) -> Aim:
    """Neither pointer may land on either right column, or a fit would fetch its digits through the other's slots."""
    others = [column for column in range(width) if column not in (aim.column, aim.deciding)]
    return Aim(aim.role, *(rng.choice(others) if others and at is not None else None for at in aim[1:]))


def solve(
    engine: SumEngine,
    problems: Sequence[Problem],
    treatments: Mapping[str, Treatment],
    patience: int | None = None,
    advance: Advance = ignore,
) -> dict[str, list[Decoded]]:
    """Return each treatment's outputs. Treatments that read the prompt alike share one pass over it."""
    readings: dict[tuple[bool, bool], list[str]] = {}
    for name, treatment in treatments.items():
        if (plan := treatment.plan) is not None:
            check_plan(plan, engine)
            plan.check_problems(problems)
        readings.setdefault((plan.isolate, plan.stacked) if plan else (False, False), []).append(name)

    def decoded(prompts: list[Prompt]) -> list[dict[str, Decoded]]:
        layout = prompts[0].layout
        outputs = {}
        for (_, stacked), names in readings.items():
            plan = treatments[names[0]].plan
            hiding = Pointing.of(plan, engine).hide_digits(layout, layout.start, layout.length - 2) if plan else []
            start = prefill(engine, prompts, hiding, digit_positions(layout, layout.length + 1) if stacked else None)
            for name in names:
                outputs[name] = decode(engine, start, _steering(engine, start, treatments[name]), patience)
                advance(len(prompts) / (len(problems) * len(treatments)))
        return [{name: found[row] for name, found in outputs.items()} for row in range(len(prompts))]

    by_problem = engine.each(problems, decoded, "decode", answers=True)
    return {name: [outputs[name] for outputs in by_problem] for name in treatments}


def _steering(engine: SumEngine, start: Prefill, treatment: Treatment) -> Steering:
    plan = treatment.plan
    prompts = start.prompts
    layout = prompts[0].layout
    if plan is None:
        return Steering()
    if plan.zeroed:
        # Only for the first token: the later digits of short sums need these heads.
        return _at_each_step(engine, prompts, [Edit.zero(map(str, plan.zeroed), at=FIRST)], _first_token)
    for prompt in prompts:
        # It raises unless each token of the answer is a column, which every repair counts on.
        engine.prompter.answer_places(prompt.problem)
    if plan.ladder:
        return _at_each_step(engine, prompts, plan.ladder.edits("pointer", "carry", "top"), places_of_step)
    if plan.repair == "paper":
        return _paper_steering(engine, plan, prompts, shuffle=treatment.control == "shuffled carries")
    pointing = Pointing.of(plan, engine)
    if plan.repair == "blind":
        return pointing.steering(layout, blind_aims(len(start.prompts), layout.width, _asker(engine, start, pointing)))
    return pointing.steering(layout, [told_aims(prompt.problem, treatment.control) for prompt in start.prompts])


def _asker(engine: SumEngine, start: Prefill, pointing: Pointing) -> Ask:
    """Each question is the prompt's last token again, resumed from the lowest pointed layer. One bit comes back."""
    layout = start.prompts[0].layout
    layer = pointing.layers[0]
    last = layout.length - 1
    run = engine.forward(start.last, start.cache, pointing.hide_digits(layout, last, last), [("residual", layer)])

    def ask(aims: Sequence[Sequence[Aim]], digit: int) -> list[list[bool]]:
        replies: list[list[bool]] = [[] for _ in aims]
        for chunk in even_chunks(range(len(aims[0])), max(1, engine.rows_that_fit(1, "resume") // len(aims))):
            edits = pointing.edits(layout, [[row[i]] for row in aims for i in chunk], last, layer)
            written = engine.resume(run, {layer: len(chunk)}, last, edits).argmax(-1).view(len(aims), -1)
            for reply, agrees in zip(replies, (written == engine.prompter.digit_tokens[digit]).tolist(), strict=True):
                reply += agrees
        return replies

    return ask


@on_sums
def answers(
    engine: SumEngine,
    problems: Sequence[Problem],
    plans: Mapping[str, Plan | None],
    stop_early: bool = False,
    advance: Advance = ignore,
    with_mistakes: bool = True,
) -> pd.DataFrame:
    """Return a row for each plan and problem, decoded freely.

    A plan that has a control's name is applied as that control.

    With `stop_early`, a wrong output is cut once there are enough digits to judge its mistake, or without
    those, at its first wrong digit.
    """
    treatments = {name: Treatment(plan, name if name in CONTROLS else None) for name, plan in plans.items()}
    rows = []
    problems = [problem.in_groups(engine.prompter.group) for problem in problems]
    patience = EVIDENCE - 1 if with_mistakes else 0
    for name, outputs in solve(engine, problems, treatments, patience if stop_early else None, advance).items():
        plan = treatments[name].plan
        nulls = shuffled_kinds(problems, [decoded.output for decoded in outputs])
        for problem, decoded, null in zip(problems, outputs, nulls, strict=True):
            mistake = find_mistake(problem, decoded.output)
            rows.append(
                problem.described
                | {"answer": problem.answer, "length": problem.digits, "kind": problem.kind}
                | {"deepest_chain": problem.deepest_chain, "repair": name, "output": decoded.output, "cut": decoded.cut}
                | {"correct": mistake is None, "first_digit": decoded.output.startswith(problem.answer_digits[0])}
                | {"mistake": mistake.kind if mistake else "", "shuffled_mistake": null}
                | {"fallbacks": fallbacks(plan, problem) if plan and plan.repair == "paper" else 0}
                | ({} if stop_early else {"wrote": decoded.text})
            )
    return pd.DataFrame(rows).drop(columns=[] if with_mistakes else ["mistake", "shuffled_mistake"])
