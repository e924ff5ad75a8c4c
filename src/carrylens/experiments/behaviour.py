"""Does the model get the first digit's carry right, at each depth? (The paper's Figure 2.)

Its table decides whether a study goes on, and other experiments draw CC against OC as it does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompting import other_question, template_advice
from carrylens.arithmetic.prompts import Prompt, tokens_in
from carrylens.arithmetic.rows import describe_chain
from carrylens.arithmetic.sampling import (
    MAX_DEPTH,
    both_kinds,
)
from carrylens.evidence.claims import Check, Claim, NoEvidence, some
from carrylens.evidence.intervals import Estimate, difference, mean_share, proportion, summarise
from carrylens.evidence.record import Record, first_look
from carrylens.experiments.settings import StudySettings
from carrylens.report.drawing import (
    BLUE,
    GREY,
    RED,
    SKY,
    Figure,
    curves,
    dots,
    sample_sizes,
    side_by_side,
)
from carrylens.runs.experiment import Experiment, Sizes, Unit, is_wanted

if TYPE_CHECKING:
    from carrylens.sums.engine import SumEngine


# From this depth on, a chain counts as deep.
DEEP_CHAIN = 4
# The fewest columns that hold a deep chain, and so the width that a model is likeliest to align.
FIXED_WIDTH = DEEP_CHAIN + 1
KIND_COLOURS = {"CC": RED, "OC": BLUE}
CANNOT_ADD = "This model cannot add reliably with this prompt, so there is no carry to trace."
BOTH = "mean of both"
_MEASURES = {"first_digit": "first digit", "whole_answer": "whole answer", "flipped": "carry flipped"}
# Depth 1 decides whether the study goes on, and is cheap.
_LEAST_AT_DEPTH_1 = 64

Units = Callable[[Sizes, Any], Iterator[Unit]]


def sizes(study: StudySettings) -> dict[str, Any]:
    """So many problems of each kind at each depth."""
    every = range(1, MAX_DEPTH + 1)
    depths = study.depths((1, 2, 3, 4, 6, 10, 15), every, every)
    return {
        "behaviour_depths": depths,
        "behaviour": study.scope.problems or study.by_preset(16, 24, 100),
        "fixed_width": (study.scope.problems or study.by_preset(32, 96, 200)) if depths[-1] >= DEEP_CHAIN else 0,
    }


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    for depth in sizes.behaviour_depths:
        count = max(sizes.behaviour, _LEAST_AT_DEPTH_1) if depth == 1 else sizes.behaviour
        yield behaviour_unit(
            "behaviour",
            study.unit_key(depth),
            both_kinds(depth, count, "test", study.seed, op=study.op, group=study.group),
        )
    for depth in (1, DEEP_CHAIN) if sizes.fixed_width and study.op == "+" and study.rules > 1 else ():
        problems = both_kinds(depth, sizes.fixed_width, "test", study.seed, FIXED_WIDTH, group=study.group)
        yield behaviour_unit("fixed_width", str(depth), problems)


def behaviour_unit(table: str, key: str, problems: Sequence[Problem]) -> Unit:
    label, cost = f"Behaviour at depth {problems[0].deciding(0)}", len(problems) * tokens_in(problems[0])
    return Unit(
        table,
        lambda work: measure(work.engine, problems),
        key=key,
        label=label,
        cost=cost,
        longest=problems[0],
        reads=(),
    )


def measure(engine: SumEngine, problems: Sequence[Problem]) -> pd.DataFrame:
    """A row for each CC or OC problem."""

    def judged(prompts: list[Prompt]) -> Iterator[dict[str, Any]]:
        for prompt, found in zip(
            prompts, engine.judge_first_digits(prompts, engine.run(prompts).logits[:, 0]), strict=True
        ):
            yield describe_chain(prompt.problem) | found

    return pd.DataFrame(engine.each(problems, judged))


def skill(record: Record) -> Estimate | None:
    """First-digit accuracy at depth 1, over as many CC as OC problems."""
    rows = record.rows("behaviour", depth=1)
    return None if rows.empty else proportion(rows["first_digit"])


def can_carry(record: Record) -> bool:
    """A model that ignores the carry gets at most half of the first digits right."""
    found = skill(record)
    return found is not None and found.low > 0.5


def needs_carrying(listed: Units) -> Units:
    """Unless the study is forced, these units are passed over for a model that cannot carry."""

    @wraps(listed)
    def gated(sizes: Sizes, study: Any) -> Iterator[Unit]:
        for unit in listed(sizes, study):
            reads = None if unit.reads is None else ("behaviour", *unit.reads)
            yield replace(unit, only_if=partial(_may_run, unit, study.force), reads=reads)

    return gated


def _may_run(unit: Unit, force: bool, record: Record) -> bool:
    return (force or can_carry(record)) and is_wanted(unit, record)


def figures(record: Record) -> Iterator[Figure]:
    if not (rows := record.rows("behaviour")).empty:
        yield behaviour_figure(rows)
    if not (rows := record.rows("fixed_width")).empty:
        yield _fixed_width_figure(rows)


def _fixed_width_figure(rows: pd.DataFrame) -> Figure:
    digits = {"right": rows["first_digit"], "a carry mistake": rows["flipped"], "another mistake": ~is_aligned(rows)}
    long = pd.concat(rows.assign(digit=name, it=found) for name, found in digits.items())
    table = summarise(long.assign(depth="depth " + long["depth"].astype(str)), ["depth", "digit"], "it")
    caption = (
        f"Longer sums go wrong for other reasons than the carry, so these all have {FIXED_WIDTH} columns. A carry "
        f"mistake is the digit with its carry the other way. {sample_sizes(table, 'test problems')}, half of them CC."
    )
    chart = dots(table, "depth", "digit", "share of first digits", fixed={"another mistake": GREY})
    return Figure("fixed-width", "Depth alone, at one width", caption, table, chart)


def is_aligned(rows: pd.DataFrame) -> pd.Series:
    """Whether the first digit is right but for the carry, which shows that the model read the right column."""
    return rows["first_digit"] | rows["flipped"]


def behaviour_figure(rows: pd.DataFrame) -> Figure:
    names = {
        ("CC", "p_right"): "CC: right digit",
        ("CC", "p_flipped"): "CC: carry left out",
        ("OC", "p_right"): "OC: right digit",
        ("OC", "p_flipped"): "OC: carry put in",
    }
    long = pd.concat(
        rows[rows["kind"] == kind].assign(curve=name, p=rows[column]) for (kind, column), name in names.items()
    )
    probability = summarise(long, ["curve", "depth"], "p", mean_share)
    accuracy = summarise(rows.assign(curve=rows["kind"]), ["curve", "depth"], "first_digit")
    shades = dict(zip(names.values(), (RED, "#f2a673", BLUE, SKY), strict=True))
    left = curves(probability, "depth", "curve", "mean probability", width=340, fixed=shades)
    right = curves(accuracy, "depth", "curve", "first-digit accuracy", rule=0.5, width=340, fixed=KIND_COLOURS)
    caption = (
        "Depth is the distance from the first column to the one that decides its carry. CC problems have that carry, "
        f"and OC problems do not. {sample_sizes(accuracy, 'test problems')} of each kind at each depth. The paper's "
        "Figure 2."
    )
    table = pd.concat([probability, accuracy.assign(curve=accuracy["curve"] + ": accuracy")])
    chart = side_by_side(left, right)
    return Figure("behaviour", "The first digit, by the depth of its carry", caption, table, chart)


def by_kind(
    rows: pd.DataFrame, label: str, panel: str | None = None, rule: float | None = None
) -> tuple[pd.DataFrame, Any]:
    """The table and the chart of first-digit accuracy on CC, on OC and on both, for each `label`."""
    keys = [*([panel] if panel else []), label, "kind"]
    table = summarise(pd.concat([rows, rows.assign(kind=BOTH)]), keys, "first_digit")
    shades = KIND_COLOURS | {BOTH: GREY}
    return table, dots(table, label, "kind", "first-digit accuracy", panel=panel, rule=rule, fixed=shades)


def percentages_by_kind(rows: pd.DataFrame, *columns: str) -> dict[str, str]:
    """The cells of one line of an ablation table."""
    return {
        f"{kind} {_MEASURES[column]}": proportion(of_kind[column]).percent()
        for kind, of_kind in rows.groupby("kind")
        for column in columns
    }


def per_problem(ablation: pd.DataFrame) -> pd.DataFrame:
    """The ablation table with the random draws of each problem averaged, so that N counts problems."""
    keys = ["depth", "method", "kind", "x", "op", "y"]
    return ablation.groupby(keys, sort=False)[["first_digit", "whole_answer", "flipped"]].mean().reset_index()


def ablation_summary(rows: pd.DataFrame) -> dict[str, Any]:
    groups = () if rows.empty else per_problem(rows).groupby(["depth", "method", "kind"], sort=False)
    return {
        "ablation": [
            {"depth": int(depth), "method": method, "kind": kind, "n": len(part)}
            | {name: float(part[name].mean()) for name in ("first_digit", "whole_answer", "flipped")}
            | {"first_digit_interval": list(proportion(part["first_digit"])[1:3])}
            for (depth, method, kind), part in groups
        ]
    }


def findings(record: Record) -> list[str]:
    advice = template_advice(record.rows("behaviour", depth=1)["p_digits"].mean(), "the prompt")
    warning = [each for each in (other_question(record.manifest["prompting"]["template"]), advice) if each]
    return [*warning, *_accuracy(record)] if can_carry(record) else [*_cannot_add(record), *warning]


def _cannot_add(record: Record) -> Iterator[str]:
    found = skill(record)
    assert found is not None
    yield (
        "This model cannot add reliably with this prompt. On the easiest problems, where the carry comes from the "
        f"next column, its first digit is right in {found.percent()} of {found.n}; ignoring the carry would give 50%."
    )
    yield (
        "No carry heads are reported, since the best of hundreds of heads would be noise. Try --shots 3, or another "
        "model."
    )


def _accuracy(record: Record) -> Iterator[str]:
    rows = record.rows("behaviour")
    accuracy = {int(depth): proportion(part) for depth, part in rows.groupby("depth")["first_digit"]}
    sentence = f"The first digit is right in {accuracy[1].percent()} of sums whose carry is decided in the next column"
    if len(accuracy) > 1:
        depth = next((depth for depth, found in accuracy.items() if found.low <= 0.5), None)
        if depth is None:
            sentence += f", and in {accuracy[max(accuracy)].percent()} at depth {max(accuracy)}, the deepest tried"
        else:
            sentence += f". At depth {depth} that is {accuracy[depth].percent()}, not clearly above the 50% of a guess"
            if depth > 1:
                columns = rows.loc[rows["depth"] == depth, "width"].max()
                sentence += f". Those sums have {columns} columns, so their width may be at fault as well"
    yield sentence + "."


def able_rows(record: Record, table: str, what: str, **wanted: object) -> pd.DataFrame:
    if not can_carry(record):
        raise NoEvidence("The model does not carry reliably even at depth 1.")
    return some(record.rows(table, **wanted), what)


def deep_rows(rows: pd.DataFrame) -> pd.DataFrame:
    return some(rows[rows["depth"] >= DEEP_CHAIN], f"such problems of depth {DEEP_CHAIN} or more")


def _fails_with_depth(record: Record) -> list[Check]:
    rows, mistakes = able_rows(record, "fixed_width", f"problems of depth {DEEP_CHAIN}"), {}
    for depth, part in rows.groupby("depth"):
        if is_aligned(first_look(part)).mean() <= 0.5:
            raise NoEvidence(f"At {FIXED_WIDTH} columns, most first digits are wrong by more than a carry.")
        mistakes[depth] = proportion(part[is_aligned(part)]["flipped"], record.looks)
    what = f"Carry mistakes at depth {DEEP_CHAIN} minus those at depth 1, at {FIXED_WIDTH} columns, "
    what += "among digits that are right but for the carry"
    return [Check(what, difference(mistakes[DEEP_CHAIN], mistakes[1]), 0.1)]


EXPERIMENT = Experiment(
    name="behaviour",
    title="Behaviour",
    question="How well does it carry?",
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "depth",
            "Carrying fails with depth",
            _fails_with_depth,
            "Mistral-7B: 99.21% on CC1, 29.99% on CC4",
            "fixed-width",
            rests_on=("fixed_width/*",),
        ),
    ),
    summary=lambda record: {"can_add": can_carry(record)} | ({} if can_carry(record) else {"answer": CANNOT_ADD}),
)
