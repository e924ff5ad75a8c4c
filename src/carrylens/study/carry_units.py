"""The units of the paper's section 3: behaviour, the search for heads, their attention, and ablation."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from carrylens.arithmetic.problem import Op, Pair, Problem
from carrylens.arithmetic.sampling import both_kinds, carry_pairs, uniform_problems
from carrylens.engine.contrast import Place
from carrylens.engine.settings import Method
from carrylens.engine.sweep import VALUE, exact_effects, sweep
from carrylens.experiments.ablation import DONORS, ablation
from carrylens.experiments.behaviour import behaviour
from carrylens.experiments.staircase import pattern, staircase
from carrylens.experiments.together import together
from carrylens.experiments.tracing import effects_table
from carrylens.heads import Head
from carrylens.progress import Advance
from carrylens.repair.settings import TOP
from carrylens.study.evidence import SHORTLIST, found_heads, traced_depths
from carrylens.study.folder import Record
from carrylens.study.settings import Scope, Sizes
from carrylens.study.units import MAPS, USUAL_HEADS, Bench, Unit, name_of, numbered_chunks, tokens_in

# Depth 1 decides whether the study goes on, and is cheap.
_LEAST_AT_DEPTH_1 = 64
STAIRCASE_WIDTH = 6
_COUNTS = (1, 2, 3, 4, 8, 12)
# The example of the paper's Figure 5, and a difference of the same size.
_EXAMPLES = {"+": Problem(34316, 24352), "-": Problem(58668, 24352, "-")}


def carry_units(sizes: Sizes, scope: Scope, op: Op) -> Iterator[Unit]:
    name, seed = name_of(op), scope.seed
    for depth in sizes.behaviour_depths:
        count = max(sizes.behaviour, _LEAST_AT_DEPTH_1) if depth == 1 else sizes.behaviour
        problems = both_kinds(depth, count, "test", seed, op=op)
        yield behaviour_unit("behaviour", f"{name}-{depth}", problems, needs=None)
    yield from search_units(sizes.depths, sizes.pairs, sizes.method, sizes.candidates, seed, op)
    if op == "+":
        pairs = carry_pairs(1, sizes.pairs, "test", seed)
        label = "Patching the top heads together"
        yield Unit("together", name, label, len(pairs) * 45, partial(_together, pairs), reads=MAPS)
    yield from attention_units(sizes.staircase, seed, op)
    for depth in sizes.ablation_depths:
        donors = both_kinds(depth, DONORS, "tune", seed, op=op)
        for number, problems in numbered_chunks(both_kinds(depth, sizes.ablation, "test", seed, op=op), 200):
            label, cost = f"Ablating at depth {depth}", len(problems) * (2 * tokens_in(problems[0]) + 28)
            run = partial(_ablate, problems, donors, depth, scope)
            yield Unit("ablation", f"{name}-{depth}-{number}", label, cost, run, op, problems[0], reads=MAPS)


def search_units(
    depths: Sequence[int], count: int, method: Method, candidates: int, seed: int, op: Op, width: int | None = None
) -> Iterator[Unit]:
    """A map for each depth, then its leading heads on fresh pairs."""
    for depth in depths:
        pairs = carry_pairs(depth, count, "find", seed, width, op)
        yield from map_units("effects", f"{name_of(op)}-{depth}", pairs, VALUE, method, candidates)
    for depth in depths:
        pairs = carry_pairs(depth, count, "test", seed, width, op)
        label, cost = f"Confirming the heads of depth {depth}", len(pairs) * tokens_in(pairs[0].base) * 2.5
        yield Unit("confirmation", f"{name_of(op)}-{depth}", label, cost, partial(_confirm, pairs), op, reads=MAPS)


def attention_units(count: int, seed: int, op: Op, width: int = STAIRCASE_WIDTH) -> Iterator[Unit]:
    problems = uniform_problems(width, count, "test", seed, op=op)
    name, cost = name_of(op), count * 4 * width
    yield Unit("staircase", name, "Scoring staircases", cost, partial(_staircase, problems), op, reads=MAPS)
    yield Unit("pattern", name, "Recording attention", 50, partial(_pattern, _EXAMPLES[op]), op, reads=MAPS)


def behaviour_unit(table: str, key: str, problems: Sequence[Problem], needs: Op | None = "+") -> Unit:
    label, cost = f"Behaviour at depth {problems[0].deciding(0)}", len(problems) * tokens_in(problems[0])
    return Unit(
        table, key, label, cost, lambda bench, _: behaviour(bench.engine, problems), needs, problems[0], reads=()
    )


def map_units(
    table: str, key: str, pairs: Sequence[Pair], place: Place, method: Method, candidates: int
) -> Iterator[Unit]:
    """An exact map is split by pairs. A screen is not, since all its pairs choose the candidates."""

    def run(chunk: Sequence[Pair], bench: Bench, advance: Advance) -> pd.DataFrame:
        return effects_table(chunk, sweep(bench.engine, chunk, place, method, candidates, advance), place)

    base = pairs[0].base
    every_head = method == "exact" and place.site in ("value", "query", "key", "head")
    patches = candidates if method == "screen" else USUAL_HEADS if every_head else 32
    cost = tokens_in(base) * (5 + 0.45 * patches) / (1 if place.at == "digit" else 2)
    label = f"Patching the {place.site} site at depth {pairs[0].column}"
    for number, chunk in numbered_chunks(pairs, len(pairs) if method == "screen" else 10):
        work = partial(run, chunk)
        yield Unit(table, f"{key}-{number}", label, len(chunk) * cost, work, base.op, base, every_head, reads=())


def patch_each(
    bench: Bench, pairs: Sequence[Pair], heads: Sequence[Head], place: Place, advance: Advance
) -> pd.DataFrame:
    return effects_table(pairs, exact_effects(bench.engine, pairs, heads, place, advance), place)


def best_of_each_depth(record: Record, op: str) -> list[Head]:
    return sorted({head for depth in traced_depths(record, op) for head in found_heads(record, depth, op)[:TOP]})


def _confirm(pairs: Sequence[Pair], bench: Bench, advance: Advance) -> pd.DataFrame:
    """The shortlist, and the heads that it is compared with: those of depths 1 and 2, and those of addition."""
    record, depth, op = bench.record, pairs[0].column, pairs[0].base.op
    heads = found_heads(record, depth, op)[:SHORTLIST] + found_heads(record, 1, op)[: SHORTLIST if depth == 2 else 1]
    heads += found_heads(record, depth, "+")[:TOP] + (found_heads(record, 2, op)[:TOP] if depth == 1 else [])
    return patch_each(bench, pairs, heads, VALUE, advance)


def _together(pairs: Sequence[Pair], bench: Bench, _: Advance) -> pd.DataFrame:
    heads = found_heads(bench.record, 1)[: _COUNTS[-1]]
    return together(bench.engine, pairs, heads, sorted({min(count, len(heads)) for count in _COUNTS}))


def _staircase(problems: Sequence[Problem], bench: Bench, _: Advance) -> pd.DataFrame:
    op = problems[0].op
    heads = {*best_of_each_depth(bench.record, op), *found_heads(bench.record, 1, op)[:SHORTLIST]}
    return staircase(bench.engine, problems, sorted(heads))


def _pattern(problem: Problem, bench: Bench, _: Advance) -> pd.DataFrame:
    return pattern(bench.engine, problem, best_of_each_depth(bench.record, problem.op))


def _ablate(
    problems: Sequence[Problem], donors: Sequence[Problem], depth: int, scope: Scope, bench: Bench, _: Advance
) -> pd.DataFrame:
    heads = found_heads(bench.record, depth, problems[0].op)[:TOP]
    return ablation(
        bench.engine, problems, donors, heads, scope.strength, renormalise=scope.renormalise, seed=scope.seed
    )
