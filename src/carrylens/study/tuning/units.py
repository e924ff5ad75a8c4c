"""The units of the paper's section 5 and appendix D, for one model: the untuned one, a checkpoint, or the tuned one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil

import pandas as pd

from carrylens.arithmetic.problem import Pair, Problem
from carrylens.arithmetic.sampling import Split, both_kinds, carry_pairs, uniform_problems
from carrylens.engine.sweep import VALUE
from carrylens.experiments import circuit
from carrylens.experiments.lengths import answers
from carrylens.experiments.prose import prose_loss
from carrylens.experiments.rows import describe_chain
from carrylens.experiments.staircase import pattern
from carrylens.heads import Head
from carrylens.progress import Advance, part_of
from carrylens.repair.apply import Treatment
from carrylens.study.carry_units import STAIRCASE_WIDTH, attention_units, patch_each, search_units
from carrylens.study.evidence import SHORTLIST, found_heads, ranked
from carrylens.study.folder import Record
from carrylens.study.tuning.evidence import DEEP, FOLLOWS, candidates, following_scores
from carrylens.study.units import Bench, Unit, tokens_in

_SCREENED, _PAIRING_SHORTLIST = 8, 8
_SHORT_SUMS = 3


@dataclass(frozen=True)
class Survey:
    """The problems that every model of a tuning is given. All CC and OC problems are `width` digits wide."""

    trained_depth: int
    width: int
    problems: int
    pairs: int
    # Not the training's seed, so that runs of several seeds meet the same problems.
    seed: int = 0

    @property
    def depths(self) -> range:
        return range(1, self.width)

    @property
    def deep(self) -> range:
        """Where the circuit is looked for: the trained depths beyond 2, or depth 3 if there are none."""
        return range(DEEP, min(max(DEEP, self.trained_depth) + 1, self.width))

    def chains(self, depth: int, count: int, split: Split) -> list[Problem]:
        return both_kinds(depth, count, split, self.seed, self.width)

    def deep_pairs(self) -> list[Pair]:
        each = 2 * ceil(self.pairs / len(self.deep))
        return [pair for depth in self.deep for pair in carry_pairs(depth, each, "test", self.seed, self.width)]

    def twinned(self, split: Split) -> tuple[list[Problem], list[Problem]]:
        """Deep problems, and for each one of the same kind and another depth."""
        each = ceil(self.pairs / len(self.deep)) * (2 if split == "test" else 1)
        by_depth = {depth: self.chains(depth, each, split) for depth in range(1, self.deep[-1] + 1)}
        couples = []
        for depth in self.deep:
            others = [other for other in by_depth if other != depth]
            couples += [(own, by_depth[others[i // 2 % len(others)]][i]) for i, own in enumerate(by_depth[depth])]
        return [own for own, _ in couples], [twin for _, twin in couples]


def model_units(survey: Survey, passages: Sequence[str]) -> Iterator[Unit]:
    for depth in survey.depths:
        problems = survey.chains(depth, survey.problems, "test")
        yield _decoding_unit("behaviour", str(depth), f"Scoring depth {depth}", problems)
    for length in sorted({min(_SHORT_SUMS, survey.width), survey.width}):
        problems = uniform_problems(length, 2 * survey.problems, "test", survey.seed)
        yield _decoding_unit("answers", str(length), f"Scoring {length}-digit sums", problems)
    cost = sum(len(passage) for passage in passages) / 2
    yield Unit("prose", "all", "Reading ordinary text", cost, lambda bench, _: prose_loss(bench.engine, passages))
    yield from search_units(survey.depths, survey.pairs, "screen", _SCREENED, survey.seed, "+", survey.width)
    yield from attention_units(2 * survey.pairs, survey.seed, "+", min(STAIRCASE_WIDTH, survey.width))
    if survey.deep:
        yield from circuit_units(survey)


def circuit_units(survey: Survey) -> Iterator[Unit]:
    """They read the maps of the deep depths."""
    finding, testing, pairs = survey.twinned("find"), survey.twinned("test"), survey.deep_pairs()
    one_pass = len(finding[0]) * tokens_in(finding[0][0])

    def follow(bench: Bench, _: Advance) -> pd.DataFrame:
        heads = {head for depth in survey.deep for head in found_heads(bench.record, depth)[:SHORTLIST]}
        return circuit.following(bench.engine, *finding, sorted(heads))

    def confirm_following(bench: Bench, _: Advance) -> pd.DataFrame:
        return circuit.following(bench.engine, *testing, candidates(bench.record, "target"))

    def confirm_effect(bench: Bench, advance: Advance) -> pd.DataFrame:
        return patch_each(bench, pairs, candidates(bench.record, "target"), VALUE, advance)

    def pair_up(bench: Bench, _: Advance) -> pd.DataFrame:
        return circuit.pairing(bench.engine, finding[0])

    yield Unit("following", "all", "Looking for Target heads", 2 * one_pass, follow)
    yield Unit("pairing", "all", "Looking for Detection heads", one_pass, pair_up)
    yield Unit("circuit", "all", "Choosing the circuit", 10 * one_pass, partial(_choose, survey, finding[0]))
    yield Unit("following_confirmation", "all", "Confirming the Target heads", 4 * one_pass, confirm_following)
    yield Unit("target_confirmation", "all", "Confirming the Target heads", 2 * one_pass, confirm_effect)
    example = survey.chains(survey.deep[-1], 1, "test")[0]
    yield Unit("circuit_pattern", "all", "Recording attention", 100, partial(_patterns, example))
    for depth in sorted({1, survey.deep[0], survey.deep[len(survey.deep) // 2], survey.deep[-1]}):
        problems = survey.chains(depth, survey.problems, "test")
        cost, run = 7 * len(problems) * tokens_in(problems[0]), partial(_ablate, problems, survey.seed)
        yield Unit("circuit_ablation", str(depth), f"Cutting the circuit at depth {depth}", cost, run)


def history_units(survey: Survey, tuned: Record | None) -> Iterator[Unit]:
    """The tuned model's heads, measured in any model. `tuned` is None for that model itself."""
    shallow = carry_pairs(1, survey.pairs, "test", survey.seed, survey.width)
    deep = survey.deep_pairs() if survey.deep else []

    def effects(bench: Bench, advance: Advance) -> pd.DataFrame:
        stage = tuned or bench.record
        parts = {"depth 1": (shallow, found_heads(stage, 1)[:1]), "target": (deep, candidates(stage, "target"))}
        tables = (
            patch_each(bench, pairs, heads, VALUE, part_of(advance, 0.5)).assign(role=role)
            for role, (pairs, heads) in parts.items()
            if heads
        )
        return pd.concat(tables, ignore_index=True)

    def follow(bench: Bench, _: Advance) -> pd.DataFrame:
        return circuit.following(bench.engine, *survey.twinned("test"), candidates(tuned or bench.record, "target"))

    tokens = tokens_in(shallow[0].base)
    yield Unit("history", "all", "Patching over checkpoints", 2 * len(shallow + deep) * tokens, effects)
    if deep:
        yield Unit("following_history", "all", "Attention over checkpoints", 4 * len(deep) * tokens, follow)


def _decoding_unit(table: str, key: str, label: str, problems: Sequence[Problem]) -> Unit:
    def run(bench: Bench, advance: Advance) -> pd.DataFrame:
        rows = answers(bench.engine, problems, {"none": Treatment()}, stop_early=True, advance=advance)
        judged = rows[["output", "cut", "first_digit", "correct"]].rename(columns={"correct": "whole_answer"})
        return pd.DataFrame(map(describe_chain, problems)).join(judged)

    cost = len(problems) * (tokens_in(problems[0]) + problems[0].width)
    return Unit(table, key, label, cost, run, longest=problems[0])


def _choose(survey: Survey, problems: Sequence[Problem], bench: Bench, _: Advance) -> pd.DataFrame:
    """Target candidates are the deep maps' leaders that follow the deciding column, or else the nearest to it."""
    record = bench.record
    rows, effects = record.rows("following"), record.rows("effects")
    scores = following_scores(rows).groupby(rows["head"]).mean()
    leaders = [head for head in ranked(effects[effects["depth"].isin(survey.deep)]) if str(head) in scores]
    targets = [head for head in leaders if scores[str(head)] > FOLLOWS][:SHORTLIST] or [Head.parse(scores.idxmax())]
    weights = record.rows("pairing").groupby(["layer", "head"])["weight"].mean().sort_values(ascending=False)
    earlier = [Head(*map(int, at)) for at in weights.index if at[0] < max(targets).layer and at not in targets]
    detectors = circuit.needed_heads(bench.engine, problems, earlier[:_PAIRING_SHORTLIST], targets)
    chosen = [("target", head) for head in targets] + [("detection", head) for head in detectors]
    return pd.DataFrame({"op": "+", "role": role, "head": str(head), "pairing": weights[head]} for role, head in chosen)


def _circuit_of(bench: Bench) -> circuit.Cut:
    return circuit.Cut(candidates(bench.record, "detection"), candidates(bench.record, "target"))


def _ablate(problems: Sequence[Problem], seed: int, bench: Bench, _: Advance) -> pd.DataFrame:
    return circuit.circuit_ablation(bench.engine, problems, _circuit_of(bench), seed)


def _patterns(problem: Problem, bench: Bench, _: Advance) -> pd.DataFrame:
    engine, found = bench.engine, _circuit_of(bench)
    cut = circuit.cut_edges(engine.prompter.prompt(problem).layout, [found.detection], engine.heads)
    whole = pattern(engine, problem, [*found.detection, *found.target]).assign(cut=False)
    return pd.concat([whole, pattern(engine, problem, found.target, cut).assign(cut=True)], ignore_index=True)
