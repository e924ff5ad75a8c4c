"""Is there a circuit of Detection and Target heads? (The paper's section 5.2.)

A Detection head looks from a column's second digit back to its first. A Target head looks from the last token to the
deciding column, wherever that is, and needs the Detection heads to find it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from carrylens.addition.analysis import TuningSettings
from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.arithmetic.rows import describe
from carrylens.addition.evidence.carry import CONFIRMED, SHORTLIST, ablation_summary, found_heads, ranked
from carrylens.addition.evidence.training import (
    CIRCUIT,
    DISRUPTS,
    FOLLOWS,
    TARGET_DEPTH,
    after,
    before,
    candidates,
    deep_effect,
    detection_heads,
    disruption,
    following,
    following_gained,
    following_scores,
    roles,
    target_heads,
    trained_depth,
    tuned_and_able,
    was_searched,
    with_targets,
)
from carrylens.report.drawing import Figure
from carrylens.sites import Head, other_heads
from carrylens.study.claims import Check, Claim, DoesNotApply
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import difference
from carrylens.study.record import Record

# A head stays among the Detection heads if sparing it undoes this share of the harm that cutting them all does.
_NEEDED = 0.05
_PAIRING_SHORTLIST = 8
_IN_THE_PAPER = "Section 5.2 and Figure 9: one example, without a score"


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    """List the search's units. They read the maps of the deep depths."""
    if not tuning.deep:
        return
    finding = tuning.twinned("find")
    testing = tuning.twinned("test")
    pairs = tuning.deep_pairs()
    one_pass = len(finding[0]) * tokens_in(finding[0][0])

    def follow(work: Work) -> pd.DataFrame:
        heads = {head for depth in tuning.deep for head in found_heads(work.record, depth)[:SHORTLIST]}
        return work.model.sums.following(*finding, sorted(heads))

    def confirm_following(work: Work) -> pd.DataFrame:
        return work.model.sums.following(*testing, candidates(work.record, "target"))

    def confirm_effect(work: Work) -> pd.DataFrame:
        return work.model.sums.patch(pairs, sorted(candidates(work.record, "target")), advance=work.advance)

    yield Unit("following", follow, label="Looking for Target heads", cost=2 * one_pass)
    yield Unit("pairing", partial(_pairing, finding[0]), label="Looking for Detection heads", cost=one_pass)
    yield Unit("circuit", partial(_choose, tuning, finding[0]), label="Choosing the circuit", cost=10 * one_pass)
    yield Unit("following_confirmation", confirm_following, label="Confirming the Target heads", cost=4 * one_pass)
    yield Unit("target_confirmation", confirm_effect, label="Confirming the Target heads", cost=2 * one_pass)
    for depth in sorted({1, tuning.deep[0], tuning.deep[len(tuning.deep) // 2], tuning.deep[-1]}):
        problems = tuning.chains(depth, tuning.problems, "test")
        cost = 7 * len(problems) * tokens_in(problems[0])
        run = partial(_cut, problems, tuning.seed)
        yield Unit("circuit_ablation", run, key=str(depth), label=f"Cutting the circuit at depth {depth}", cost=cost)


def _pairing(problems: Sequence[Problem], work: Work) -> pd.DataFrame:
    return pd.DataFrame(
        describe(problem) | {"layer": layer, "head": head, "weight": weight}
        for problem, weights in zip(problems, work.model.sums.within_columns(problems), strict=True)
        for layer, by_head in enumerate(weights.tolist())
        for head, weight in enumerate(by_head)
    )


def _choose(tuning: TuningSettings, problems: Sequence[Problem], work: Work) -> pd.DataFrame:
    """Target candidates are the deep maps' leaders that follow the deciding column, or else the best of them."""
    record = work.record
    rows = record.rows("following")
    effects = record.rows("effects")
    scores = following_scores(rows).groupby(rows["head"]).mean()
    leaders = [head for head in ranked(effects[effects["depth"].isin(tuning.deep)]) if str(head) in scores]
    targets = [head for head in leaders if scores[str(head)] > FOLLOWS][:SHORTLIST] or leaders[:1]
    weights = record.rows("pairing").groupby(["layer", "head"])["weight"].mean().sort_values(ascending=False)
    earlier = [Head(*map(int, at)) for at in weights.index if at[0] < max(targets).layer and at not in targets]
    earlier = [head for head in earlier if work.model.sums.width("head", head.layer)]
    detectors = _needed_heads(work, problems, earlier[:_PAIRING_SHORTLIST], targets)
    chosen = [("target", head) for head in targets] + [("detection", head) for head in detectors]
    return pd.DataFrame({"op": "+", "role": role, "head": str(head), "pairing": weights[head]} for role, head in chosen)


def _needed_heads(
    work: Work, problems: Sequence[Problem], tried: Sequence[Head], targets: Sequence[Head]
) -> list[Head]:
    """Cut all `tried`, then spare each, from the last on, that adds nothing to the harm done to the `targets`.

    Cutting them one at a time would miss heads that stand in for each other.
    """

    def focus(heads: Sequence[Head]) -> float:
        return work.model.sums.cut(problems, [(heads, ())] * len(problems), targets)["target_attention"].mean()

    kept = list(tried)
    now = focus(tried)
    harm = abs(focus(()) - now)
    for head in reversed(tried):
        rest = [other for other in kept if other != head]
        if rest and (spared := focus(rest)) - now <= _NEEDED * harm:
            kept = rest
            now = spared
    return kept


def _cut(problems: Sequence[Problem], seed: int, work: Work) -> pd.DataFrame:
    """Return a row for each problem under `baseline`, `detection`, `target`, `combined` and `random`.

    `random` makes both cuts on other heads of the same layers, and takes its draws by turns. `target_attention` is the
    Target heads' mean weight on the deciding column.
    """
    detection = candidates(work.record, "detection")
    target = candidates(work.record, "target")
    drawn = [other_heads(part, work.model.heads, seed, spare=detection + target) for part in (detection, target)]
    methods: dict[str, list[tuple[list[Head], list[Head]]]] = {
        "baseline": [([], [])],
        "detection": [(detection, [])],
        "target": [([], target)],
        "combined": [(detection, target)],
        "random": list(zip(*drawn, strict=True)),
    }
    tables = []
    for method, cuts in methods.items():
        # CC and OC problems alternate, and each draw must meet both kinds.
        draws = [index // 2 % len(cuts) for index in range(len(problems))]
        rows = work.model.sums.cut(problems, [cuts[draw] for draw in draws], target, whole_answers=True)
        tables.append(rows.assign(method=method, draw=draws))
    return pd.concat(tables, ignore_index=True)


def figures(record: Record) -> Iterator[Figure]:
    if was_searched(after(record)):
        yield _search(record)


def _search(record: Record) -> Figure:
    rows: list[tuple[str, str, str, str, str, str, bool]] = []
    for model, stage in (("tuned", after(record)), ("untuned", before(record))):
        for head in candidates(stage, "target"):
            follows = following(stage, head).points()
            effect = deep_effect(stage, head).points()
            rows.append(
                (model, "follows the deciding column", str(head), follows, effect, "", head in target_heads(stage))
            )
        if (share := disruption(stage)) is not None:
            heads = names(candidates(stage, "detection"))
            found = bool(detection_heads(stage))
            rows.append((model, "pairs a column's digits", heads, "", "", share.percent(), found))
    columns = ["model", "searched for a head that", "best candidates", "follows", "effect", "a cut takes", "confirmed"]
    table = pd.DataFrame(rows, columns=columns)
    sample = following(after(record), candidates(after(record), "target")[0]).n
    caption = (
        f"The same search in both models, at depth {TARGET_DEPTH} and beyond. A head follows by how much more of "
        "its attention to "
        f"digits a column gets when that column decides (N = {sample} problems); a Target head needs "
        f"{FOLLOWS * 100:g} points, and an effect. Detection heads are confirmed if cutting them takes {DISRUPTS:.0%} "
        "of the Target heads' attention off the deciding column, beyond a random cut."
    )
    table["confirmed"] = table["confirmed"].map({True: "yes", False: "no"})
    return Figure("circuit", "The search for the paper's two kinds of head", caption, table)


def names(heads: Sequence[Head]) -> str:
    return ", ".join(map(str, heads))


def findings(record: Record) -> Iterator[str]:
    stage = after(record)
    if not (tried := candidates(stage, "target")):
        return
    targets = target_heads(stage)
    figures = "; ".join(
        f"{head} gives a column {following(stage, head).points()} of its attention to digits when that column "
        f"decides, and its patch moves the carry by {deep_effect(stage, head).points()}"
        for head in targets or tried[:1]
    )
    if not targets:
        none = f"No Target head was found at depth {TARGET_DEPTH} or beyond, and so no Detection head."
        yield f"{none} The best candidate: {figures}." if roles(stage) else none
        return
    untuned = target_heads(before(record))
    yield (
        f"Target heads were found: {figures}. Tuning changed the attention figure of {targets[0]} by "
        f"{following_gained(record, targets[0]).points()}. The same search in the untuned model finds "
        f"{names(untuned) or 'none'}."
    )
    if (share := disruption(stage)) is not None:
        found = "Detection heads were found" if detection_heads(stage) else "No Detection head was confirmed"
        yield (
            f"{found}: cutting the edges within each column in {names(candidates(stage, 'detection'))} takes "
            f"{share.percent()} of the Target heads' attention off the deciding column, beyond what a random cut does."
        )


def summary(record: Record) -> dict[str, Any]:
    stage = after(record)
    found = {"target_heads": target_heads(stage), "detection_heads": detection_heads(stage)}
    return ablation_summary(stage.rows("circuit_ablation")) | {role: list(map(str, own)) for role, own in found.items()}


def _targets(record: Record) -> list[Check]:
    stage = tuned_and_able(record)
    if trained_depth(record) < TARGET_DEPTH:
        raise DoesNotApply(f"Training showed no chain of depth {TARGET_DEPTH} or more.")
    head = (target_heads(stage) or candidates(stage, "target"))[0]
    follows = following(stage, head)
    untuned = [following(before(record), other) for other in candidates(before(record), "target")]
    return [
        Check(f"How much more of {head}'s attention a column gets when it decides", follows, FOLLOWS),
        Check(f"Effect of {head} on deep chains", deep_effect(stage, head), 0.0),
        Check("That attention minus the same head's before tuning", following_gained(record, head), 0.0),
        Check("That attention minus the untuned model's best", difference(follows, max(untuned)), 0.0),
    ]


def _detection(record: Record) -> list[Check]:
    if (found := disruption(with_targets(record))) is None:
        raise DoesNotApply("No layer lies below the Target heads.")
    what = "Share of the Target heads' attention that goes when the Detection heads are cut, beyond a random cut"
    return [Check(what, found, DISRUPTS, is_share=True, no_effect=0)]


EXPERIMENT = Experiment(
    name="circuit",
    title="Circuit",
    question="Are there Target and Detection heads?",
    tables=CIRCUIT,
    needs=CONFIRMED,
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "targets",
            "New Target heads look at the deciding column",
            _targets,
            _IN_THE_PAPER,
            rule="The best candidate has an effect, and follows by over 20 points, which is more than any head did "
            "before training.",
        ),
        Claim(
            "detection",
            "Detection heads steer the Target heads",
            _detection,
            _IN_THE_PAPER,
            rule="Cutting them takes over 10% of the Target heads' attention off the deciding column, beyond a random "
            "cut.",
        ),
    ),
    summary=summary,
)
