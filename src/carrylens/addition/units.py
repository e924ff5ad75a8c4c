"""Kinds of unit that several of addition's experiments list."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.addition.arithmetic.problem import At, Pair, Problem
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.arithmetic.sampling import Split, carry_pairs, uniform_problems
from carrylens.addition.evidence.carry import (
    CONFIRMED,
    SHORTLIST,
    TOP,
    best_of_each_depth,
    can_carry,
    found_heads,
    held_out,
    required_lead,
    top_heads,
    traced_depths,
)
from carrylens.addition.repair.plan import Plan
from carrylens.addition.repair.settings import TOLD, Calibration
from carrylens.addition.settings import StudySettings
from carrylens.batching import even_chunks
from carrylens.methods.patching.pairs import Method
from carrylens.sites import Head
from carrylens.study.experiment import USUAL_HEADS, Sizes, Unit, Work
from carrylens.study.heads import HeadSearch
from carrylens.study.record import Record

if TYPE_CHECKING:
    from carrylens.addition.repair.calibration import Calibrator

STAIRCASE_WIDTH = 6
# The example of the paper's Figure 5, and a difference of the same size.
_EXAMPLES = {"+": Problem(34316, 24352), "-": Problem(58668, 24352, "-")}
FITTED = ("guided", "blind")
_UNIT_TOKENS = 6000


def behaviour_unit(table: str, key: str, problems: Sequence[Problem]) -> Unit:
    label = f"Behaviour at depth {problems[0].deciding(0)}"
    cost = len(problems) * tokens_in(problems[0])
    return Unit(
        table,
        lambda work: work.model.sums.first_digits(problems),
        key=key,
        label=label,
        cost=cost,
        longest=problems[0],
    )


def search_units(sizes: Sizes, study: Any, width: int | None = None) -> Iterator[Unit]:
    """Yield a map for each depth, and its leading heads on fresh pairs. Depth 1 does not wait for the others."""

    def pairs(depth: int, split: Split) -> list[Pair]:
        return carry_pairs(depth, sizes.pairs, split, study.seed, width, study.op, group=study.group)

    def confirming(depth: int, run: Callable[[Sequence[Pair], Work], pd.DataFrame]) -> Unit:
        testing = pairs(depth, "test")
        label = f"Confirming the heads of depth {depth}"
        cost = len(testing) * tokens_in(testing[0].base) * 3
        return Unit("confirmation", partial(run, testing), key=study.unit_key(depth), label=label, cost=cost)

    for depth in sizes.depths:
        yield from map_units("effects", study.unit_key(depth), pairs(depth, "find"), sizes.method, sizes.candidates)
        yield confirming(depth, _confirm)
    if 2 in sizes.depths:
        unit = confirming(1, _try_rivals)
        yield replace(unit, key=f"{unit.key}-rivals", reads=(unit.table,), only_if=_untried_rivals)


def map_units(
    table: str, key: str, pairs: Sequence[Pair], method: Method, candidates: int, site: str = "value", at: At = "digit"
) -> Iterator[Unit]:
    """An exact map is split by pairs. A screen is not, since all its pairs choose the candidates."""

    def run(chunk: Sequence[Pair], work: Work) -> pd.DataFrame:
        return work.model.sums.patch(
            chunk, site=site, at=at, method=method, candidates=candidates, advance=work.advance
        )

    base = pairs[0].base
    every_head = method == "exact" and site in ("value", "query", "key", "head")
    patches = candidates if method == "screen" else USUAL_HEADS if every_head else 32
    cost = tokens_in(base) * (5 + 0.45 * patches) / (1 if at == "digit" else 2)
    label = f"Patching the {site} site at depth {pairs[0].column}"
    for number, chunk in enumerate(even_chunks(pairs, len(pairs) if method == "screen" else 10)):
        yield Unit(
            table,
            partial(run, chunk),
            key=f"{key}-{number}",
            label=label,
            cost=len(chunk) * cost,
            longest=base,
            every_head=every_head,
        )


def _confirm(pairs: Sequence[Pair], work: Work) -> pd.DataFrame:
    """Patch the shortlist, and the heads that it is compared with: those of depths 1 and 2, and those of addition."""
    record = work.record
    depth = pairs[0].column
    heads = found_heads(record, depth)[:SHORTLIST] + found_heads(record, 1)[: SHORTLIST if depth == 2 else 1]
    heads += found_heads(record.of(op="+"), depth)[:TOP] + (found_heads(record, 2)[:TOP] if depth == 1 else [])
    return work.model.sums.patch(pairs, sorted(set(heads)), advance=work.advance)


def _untried_rivals(record: Record) -> list[Head]:
    """Return depth 2's best heads that have not been patched on depth 1's test pairs."""
    return sorted(head for head in found_heads(record, 2)[:TOP] if held_out(record, 1, head).empty)


def _try_rivals(pairs: Sequence[Pair], work: Work) -> pd.DataFrame:
    return work.model.sums.patch(pairs, _untried_rivals(work.record), advance=work.advance)


def staircase_units(width: int, sizes: Sizes, study: Any) -> Iterator[Unit]:
    problems = uniform_problems(width, sizes.staircase, "test", study.seed, study.op, study.group)
    key = study.unit_key()

    def score(work: Work) -> pd.DataFrame:
        heads = {*best_of_each_depth(work.record), *found_heads(work.record, 1)[:SHORTLIST]}
        return work.model.sums.staircase(problems, sorted(heads))

    def record(work: Work) -> pd.DataFrame:
        example = _EXAMPLES[study.op] if study.group == 1 else problems[0]
        return work.model.sums.pattern(example, best_of_each_depth(work.record))

    yield Unit("staircase", score, key=key, label="Scoring staircases", cost=len(problems) * 4 * width)
    yield Unit("pattern", record, key=key, label="Recording attention", cost=50)


def _patch_on_test_pairs(study: Any, work: Work, count: int, sets: Sequence[Sequence[str]]) -> pd.DataFrame:
    pairs = carry_pairs(1, count, "test", study.seed, group=study.group)
    rows = work.model.sums.patch(pairs, [list(map(Head.parse, names)) for names in sets])
    return rows.assign(pair=rows.groupby(["base", "source"], sort=False).ngroup())


CARRY_SEARCH = HeadSearch(
    prefix="",
    tables=CONFIRMED,
    is_able=can_carry,
    require_able=required_lead,
    nominated=lambda record: list(map(str, found_heads(record, 1))),
    confirmed=lambda record: list(map(str, top_heads(record).get(1, []))),
    patch=_patch_on_test_pairs,
)


def stored_plans(record: Record, table: str = "plans") -> dict[str, Plan]:
    return {row.repair: Plan.from_json(json.loads(row.plan)) for row in record.rows(table).itertuples()}


def plan_row(name: str, plan: Plan) -> pd.DataFrame:
    row = {"op": plan.op, "repair": name, "told": TOLD[name], "fitted": plan.fitted, "heads": len(plan.heads)}
    return pd.DataFrame([row | {"isolate": plan.isolate, "plan": json.dumps(plan.to_json())}])


def fit_cost(settings: Calibration) -> float:
    return 5 * settings.longest_fitted * settings.problems + 320 * settings.steps


def calibrator(work: Work, study: StudySettings) -> Calibrator:
    """Return the study's calibrator. It starts from the heads that the study has found."""
    heads = {depth: found_heads(work.record, depth) for depth in traced_depths(work.record)}
    settings = replace(study.calibration, op=study.op, depths=tuple(heads))
    # A calibrator holds its recordings, so only the latest is kept.
    if work.memo.get("calibration") != settings:
        reliable = top_heads(work.record)
        if study.force and not reliable[1]:
            reliable = heads
        calibrator = work.model.sums._calibrator(settings, work.scratch, heads, reliable)
        work.memo.update(calibration=settings, calibrator=calibrator)
    return work.memo["calibrator"]


def answer_units(table: str, key: str, problems: Sequence[Problem], names: Sequence[str]) -> Iterator[Unit]:
    def run(chunk: Sequence[Problem], work: Work) -> pd.DataFrame:
        if set(names) - {"none", "paper", "redirect", "shuffled carries"}:
            work.model.sums.require_fitting()
        plans = stored_plans(work.record)
        chosen = {name: plans.get(name) for name in names if name in (*plans, "none")}
        return work.model.sums.answers(
            chunk, chosen, stop_early=True, advance=work.advance, with_mistakes=table == "answers"
        )

    # An unfitted repair soon goes wrong on a long sum, and is stopped.
    width = problems[0].width
    tokens = tokens_in(problems[0])
    cost = tokens + sum(4 * width if name in FITTED else 2.5 * min(width, 6) for name in names)
    for number, chunk in enumerate(even_chunks(problems, max(1, _UNIT_TOKENS // tokens))):
        yield Unit(
            table,
            partial(run, chunk),
            key=f"{key}-{number}",
            label=f"Decoding {problems[0].digits}-digit problems",
            cost=len(chunk) * cost,
            longest=problems[0],
        )
