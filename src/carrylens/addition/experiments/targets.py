"""Is there a circuit of Detection and Target heads, or a head for each depth? (The paper's section 5.2.)

A Detection head looks from a column's second digit back to its first. A Target head looks from the last token to the
deciding column, wherever that is, and needs the Detection heads to find it.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Component,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    Problem,
    addition,
    dots,
    sample_sizes,
)
from carrylens.addition import Sums, TrainedHeads, TrainedSums

experiment = Experiment("circuit", "Circuit", "Are there Target and Detection heads?")
# A head stays among the Detection heads if sparing it undoes this share of the harm that cutting them all does.
_NEEDED = 0.05
_PAIRING_SHORTLIST = 8
_IN_THE_PAPER = "Section 5.2 and Figure 9: one example, without a score"
_TARGET, _BY_DEPTH, _UNCLEAR = TrainedHeads.DESIGNS


@experiment.table(cost=4)
def following(study: TrainedSums, heads: TrainedHeads) -> DataFrame:
    leaders = {head for depth in study.deep for head in heads.shortlist(depth)}
    return addition.following(study.model, *study.twinned("find"), sorted(leaders, key=Component.parse))


@experiment.table(cost=2)
def pairing(study: TrainedSums) -> DataFrame:
    sums, _ = study.twinned("find")
    return DataFrame(
        problem.described | {"layer": layer, "head": head, "weight": weight}
        for problem, weights in zip(sums, addition.within_columns(study.model, sums), strict=True)
        for (layer, head), weight in np.ndenumerate(weights)
    )


@experiment.table(
    cost=20,
    method="Target candidates were the leaders of deep chains whose attention follows the deciding column. Detection "
    "candidates were earlier heads that look within a column, and whose cut takes that attention away.",
)
def circuit(study: TrainedSums, heads: TrainedHeads, following: DataFrame, pairing: DataFrame) -> DataFrame:
    """Choose the candidates. If no leader follows the deciding column, the best one stands for the Target heads."""
    scores = following.eval("deciding - elsewhere").groupby(following["head"]).mean()
    leaders = [
        head for head in Heads.ranking(pd.concat(map(heads.searched, study.deep)).query("exact")) if head in scores
    ]
    targets = [head for head in leaders if scores[head] > heads.FOLLOWS][:3] or leaders[:1]
    top = max(Component.parse(head).layer for head in targets)
    rows = Heads.named(pairing.assign(site="head"))
    weights = rows.groupby("part", sort=False)["weight"].mean().sort_values(ascending=False, kind="stable")
    earlier = [head for head in weights.index if Component.parse(head).layer < top and head not in targets]
    tried = list(islice(filter(study.model.width, earlier), _PAIRING_SHORTLIST))
    chosen = {"target": targets, "detection": _needed_heads(study, tried, targets)}
    return DataFrame(
        {"op": "+", "role": role, "head": head, "pairing": weights[head]}
        for role, own in chosen.items()
        for head in own
    )


def _needed_heads(study: TrainedSums, tried: list[str], targets: list[str]) -> list[str]:
    """Cut all `tried`, then spare each, from the last on, that adds nothing to the harm done to the `targets`.

    Cutting them one at a time would miss heads that stand in for each other.
    """
    sums, _ = study.twinned("find")

    def focus(heads: Sequence[str]) -> float:
        return addition.cut(study.model, sums, [(heads, ())] * len(sums), targets)["target_attention"].mean()

    kept = tried
    now = focus(tried)
    harm = abs(focus(()) - now)
    for head in reversed(tried):
        rest = [other for other in kept if other != head]
        if rest and (spared := focus(rest)) - now <= _NEEDED * harm:
            kept = rest
            now = spared
    return kept


@experiment.table(cost=8)
def following_confirmation(study: TrainedSums, heads: TrainedHeads, circuit: DataFrame) -> DataFrame:
    return addition.following(study.model, *study.twinned("test"), heads.candidates("target"))


@experiment.table(cost=4)
def target_confirmation(study: TrainedSums, heads: TrainedHeads, circuit: DataFrame) -> DataFrame:
    return study.patch(study.deep_pairs(), sorted(heads.candidates("target"), key=Component.parse))


def _some_depths(study: TrainedSums, problems: int) -> Iterator[tuple[Any, ...]]:
    if deep := study.deep:
        for depth in sorted({1, deep[0], deep[len(deep) // 2], deep[-1]}):
            yield depth, study.problems(depth, problems)


@experiment.table(each=_some_depths, cost=7)
def circuit_ablation(sums: list[Problem], study: Sums, circuit: DataFrame) -> DataFrame:
    """Return a row for each problem under `baseline`, `detection`, `target`, `combined` and `random`.

    `random` makes both cuts on other heads of the same layers, and takes its draws by turns. `target_attention` is the
    Target heads' mean weight on the deciding column.
    """
    detection, target = (list(circuit[circuit["role"] == role]["head"]) for role in ("detection", "target"))
    methods: dict[str, list[tuple[list[str], list[str]]]] = {
        "baseline": [([], [])],
        "detection": [(detection, [])],
        "target": [([], target)],
        "combined": [(detection, target)],
        "random": list(zip(study.others(detection, target), study.others(target, detection), strict=True)),
    }
    tables = []
    for method, cuts in methods.items():
        # CC and OC problems alternate, and each draw must meet both kinds.
        draws = [index // 2 % len(cuts) for index in range(len(sums))]
        rows = addition.cut(study.model, sums, [cuts[draw] for draw in draws], target, whole_answers=True)
        tables.append(rows.assign(method=method, draw=draws))
    return pd.concat(tables)


def _deep_effect(heads: TrainedHeads, head: str) -> Estimate:
    return Estimate.change(heads.deep_patches(head)["effect"], 3)


def _following_gained(heads: TrainedHeads, head: str) -> Estimate:
    """Return what tuning added to that head's own score, problem by problem."""
    first, last = (
        stage.run.some("following_history", head=head).eval("deciding - elsewhere") for stage in (heads.before, heads)
    )
    return Estimate.mean(last.to_numpy() - first.to_numpy(), 3)


def _leaders(heads: TrainedHeads) -> dict[int, str]:
    return heads.by_depth(heads.recipe.max_depth)


def _design(heads: TrainedHeads) -> str:
    return _TARGET if heads.targets else _BY_DEPTH if len(set(_leaders(heads).values())) > 1 else _UNCLEAR


@experiment.finding
def design(heads: TrainedHeads, lead: str) -> Iterator[str | Finding]:
    leaders = _leaders(heads)
    depths = {head: [str(depth) for depth, own in leaders.items() if own == head] for head in leaders.values()}
    serving = "; ".join(
        f"{head} at depth{'s' if len(own) > 1 else ''} {', '.join(own)}" for head, own in depths.items()
    )
    if heads.targets:
        follows = heads.following(heads.targets[0])
        needs = "".join(f" It needs head {own} to pair each column's digits first." for own in heads.detectors[:1])
        yield Finding(
            f"After training, head {heads.targets[0]} looks up the column that decides a carry, wherever it is. A "
            f"column that decides gets {follows.points()} more of its attention, in {follows.n} test sums.{needs}",
            follows,
            weight=8,
        )
    elif _design(heads) == _BY_DEPTH:
        weakest = min(heads.effect(head, depth) for depth, head in leaders.items())
        yield Finding(
            f"After training, different heads carry at different depths: {serving}. The weakest of them moves the "
            f"carry by {weakest.points()}, in {weakest.n} test pairs.",
            weakest,
            "design",
            weight=8,
        )
    else:
        effect = heads.effect(lead)
        yield Finding(
            f"After training, head {lead} brings the next column's carry: its patch raises the chance of the higher "
            f"digit by {effect.points()}, in {effect.n} test "
            "pairs. No head was confirmed that finds the deciding column of a deep chain.",
            effect,
            "confirmation",
            weight=8,
        )
    yield f"Its design is: {_design(heads)}. The leading reliable heads are {serving}."


@experiment.finding
def target_heads(heads: TrainedHeads, circuit: DataFrame) -> Iterator[str]:
    figures = "; ".join(
        f"{head} gives a column {heads.following(head).points()} of its attention to digits when that column "
        f"decides, and its patch moves the carry by {_deep_effect(heads, head).points()}"
        for head in heads.targets or heads.candidates("target")[:1]
    )
    if not heads.targets:
        none = "No Target head was found at depth 3 or beyond, and so no Detection head."
        yield f"{none} The best candidate: {figures}." if heads.roles else none
        return
    yield (
        f"Target heads were found: {figures}. Tuning changed the attention figure of {heads.targets[0]} by "
        f"{_following_gained(heads, heads.targets[0]).points()}. The same search in the untuned model finds "
        f"{', '.join(heads.before.targets) or 'none'}."
    )
    if heads.disruption:
        yield (
            f"{'Detection heads were found' if heads.detectors else 'No Detection head was confirmed'}: cutting the "
            f"edges within each column in {', '.join(heads.candidates('detection'))} takes "
            f"{heads.disruption.percent()} "
            "of the Target heads' attention off the deciding column, beyond what a random cut does."
        )


@experiment.figure
def the_search(heads: TrainedHeads, circuit: DataFrame) -> Figure:
    heads.require_able()
    rows = []
    for model, stage in (("tuned", heads), ("untuned", heads.before)):
        for head in stage.candidates("target"):
            figures = stage.following(head).points(), _deep_effect(stage, head).points()
            rows.append((model, "follows the deciding column", head, *figures, "", head in stage.targets))
        if stage.disruption:
            names = ", ".join(stage.candidates("detection"))
            rows.append(
                (model, "pairs a column's digits", names, "", "", stage.disruption.percent(), bool(stage.detectors))
            )
    columns = ["model", "searched for a head that", "best candidates", "follows", "effect", "a cut takes", "confirmed"]
    table = DataFrame(rows, columns=columns).replace({"confirmed": {True: "yes", False: "no"}})
    caption = (
        "The same search in both models, at depth 3 and beyond. A head follows by how much more of its attention to "
        f"digits a column gets when that column decides (N = {heads.following(rows[0][2]).n} problems); a Target head "
        f"needs {heads.FOLLOWS * 100:g} points, and an effect. Detection heads are confirmed if cutting them takes "
        f"{heads.DISRUPTS:.0%} of the Target heads' attention off the deciding column, beyond a random cut."
    )
    return Figure("circuit", "The search for the paper's two kinds of head", caption, table)


@experiment.figure
def leader_of_each_depth(heads: TrainedHeads) -> Iterator[Figure]:
    if _design(heads) == _BY_DEPTH:
        table = DataFrame(
            {"chains": f"depth {depth}", "leader": head, **heads.effect(head, depth)._asdict()}
            for depth, head in _leaders(heads).items()
        )
        caption = (
            "The depth is how many columns away the carry is decided. The effect is the rise in the probability of the "
            "digit with a carry, when that head alone reads a sum that has one. "
            f"{sample_sizes(table, 'fresh test pairs')}."
        )
        chart = dots(table, "chains", "leader", "effect", unit="points", shares=False, rule=0)
        yield Figure("design", "The head that leads at each depth", caption, table, chart)


@experiment.json
def heads_found(heads: TrainedHeads) -> dict[str, Any]:
    return {
        "ablation": heads.ablations("circuit_ablation"),
        "target_heads": heads.targets,
        "detection_heads": heads.detectors,
        "design": _design(heads),
        "depth_heads": {str(depth): head for depth, head in _leaders(heads).items()},
    }


@experiment.claim("targets", "New Target heads look at the deciding column", _IN_THE_PAPER)
def new_targets(heads: TrainedHeads, bar: float = TrainedHeads.FOLLOWS) -> Iterator[Check]:
    """The best candidate has an effect, and follows by over {bar:points}, which is more than any head did before
    training.
    """
    heads.require_able()
    if heads.recipe.max_depth < 3:
        raise DoesNotApply("Training showed no chain of depth 3 or more.")
    head = (heads.targets or heads.candidates("target"))[0]
    follows = heads.following(head)
    yield Check(f"How much more of {head}'s attention a column gets when it decides", follows, bar)
    yield Check(f"Effect of {head} on deep chains", _deep_effect(heads, head), 0)
    yield Check("That attention minus the same head's before tuning", _following_gained(heads, head), 0)
    best_before = max(map(heads.before.following, heads.before.candidates("target")))
    yield Check("That attention minus the untuned model's best", follows.minus(best_before), 0)


@experiment.claim("detection", "Detection heads steer the Target heads", _IN_THE_PAPER)
def detection_steers(heads: TrainedHeads, bar: float = TrainedHeads.DISRUPTS) -> Check:
    """Cutting them takes over {bar:.0%} of the Target heads' attention off the deciding column, beyond a random cut."""
    heads.require_targets()
    if not heads.disruption:
        raise DoesNotApply("No layer lies below the Target heads.")
    what = "Share of the Target heads' attention that goes when the Detection heads are cut, beyond a random cut"
    return Check(what, heads.disruption, bar, is_share=True, no_effect=0)
