"""Is there a circuit of Detection and Target heads? (The paper's section 5.2.)

A Detection head looks from a column's second digit back to its first. A Target head looks from the last token to the
deciding column, wherever that is, and needs the Detection heads to find it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import Prompt, tokens_in
from carrylens.arithmetic.rows import describe, describe_chain
from carrylens.evidence.claims import Check, Claim, NoEvidence
from carrylens.evidence.intervals import Estimate, bootstrap_ratio, difference, mean_change, mean_lead
from carrylens.evidence.record import Record
from carrylens.experiments.behaviour import (
    ablation_summary,
    can_carry,
)
from carrylens.experiments.heads import (
    SHORTLIST,
    found_heads,
    moves_the_carry,
    ranked,
    tracer,
)
from carrylens.experiments.tuning.stages import (
    TARGET_DEPTH,
    TuningSettings,
    after,
    before,
    trained_depth,
    tuned_and_able,
)
from carrylens.heads import Head, other_heads
from carrylens.report.drawing import (
    Figure,
)
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

if TYPE_CHECKING:
    from carrylens.engine.core import Run
    from carrylens.sums.engine import SumEngine


Role = Literal["target", "detection"]
# A Target head gives a column this much more of its attention to digits when that column decides.
FOLLOWS = 0.2
# Cutting the Detection heads takes at least this share of the Target heads' attention off the deciding column.
DISRUPTS = 0.1
# A head stays among the Detection heads if sparing it undoes this share of the harm that cutting them all does.
_NEEDED = 0.05
_PAIRING_SHORTLIST = 8


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    """They read the maps of the deep depths."""
    if not tuning.deep:
        return
    finding, testing, pairs = tuning.twinned("find"), tuning.twinned("test"), tuning.deep_pairs()
    one_pass = len(finding[0]) * tokens_in(finding[0][0])

    def follow(work: Work) -> pd.DataFrame:
        heads = {head for depth in tuning.deep for head in found_heads(work.record, depth)[:SHORTLIST]}
        return measure_following(work.engine, *finding, sorted(heads))

    def confirm_following(work: Work) -> pd.DataFrame:
        return measure_following(work.engine, *testing, candidates(work.record, "target"))

    def confirm_effect(work: Work) -> pd.DataFrame:
        return tracer(work, pairs).each(candidates(work.record, "target"), work.advance)

    yield Unit("following", follow, label="Looking for Target heads", cost=2 * one_pass)
    yield Unit("pairing", partial(_pairing, finding[0]), label="Looking for Detection heads", cost=one_pass)
    yield Unit("circuit", partial(_choose, tuning, finding[0]), label="Choosing the circuit", cost=10 * one_pass)
    yield Unit("following_confirmation", confirm_following, label="Confirming the Target heads", cost=4 * one_pass)
    yield Unit("target_confirmation", confirm_effect, label="Confirming the Target heads", cost=2 * one_pass)
    for depth in sorted({1, tuning.deep[0], tuning.deep[len(tuning.deep) // 2], tuning.deep[-1]}):
        problems = tuning.chains(depth, tuning.problems, "test")
        cost, run = 7 * len(problems) * tokens_in(problems[0]), partial(_cut, problems, tuning.seed)
        yield Unit("circuit_ablation", run, key=str(depth), label=f"Cutting the circuit at depth {depth}", cost=cost)


def measure_following(
    engine: SumEngine, problems: Sequence[Problem], twins: Sequence[Problem], heads: Sequence[Head]
) -> pd.DataFrame:
    """A row for each problem and head: the deciding column's share of the last token's attention to the operands.

    `elsewhere` is the same column's share in the problem's twin, which is as wide and has another depth. A head that
    always looks at one place gets the same for both.
    """
    from carrylens.sums.attention import last_token_by_column

    own, other = (
        [
            (weights / weights.sum(-1, keepdim=True).clamp_min(1e-30))[:, problem.deciding(0)].tolist()
            for weights, problem in zip(
                last_token_by_column(engine, list(map(engine.prompter.prompt, part)), heads), problems, strict=True
            )
        ]
        for part in (problems, twins)
    )
    return pd.DataFrame(
        describe_chain(problem) | {"head": str(head), "deciding": own[i][j], "elsewhere": other[i][j]}
        for i, problem in enumerate(problems)
        for j, head in enumerate(heads)
    )


def _pairing(problems: Sequence[Problem], work: Work) -> pd.DataFrame:
    from carrylens.sums.cuts import weight_within_columns

    return pd.DataFrame(
        describe(problem) | {"layer": layer, "head": head, "weight": weight}
        for problem, weights in zip(problems, weight_within_columns(work.engine, problems), strict=True)
        for layer, by_head in enumerate(weights.tolist())
        for head, weight in enumerate(by_head)
    )


def _choose(tuning: TuningSettings, problems: Sequence[Problem], work: Work) -> pd.DataFrame:
    """Target candidates are the deep maps' leaders that follow the deciding column, or else the nearest to it."""
    record = work.record
    rows, effects = record.rows("following"), record.rows("effects")
    scores = following_scores(rows).groupby(rows["head"]).mean()
    leaders = [head for head in ranked(effects[effects["depth"].isin(tuning.deep)]) if str(head) in scores]
    targets = [head for head in leaders if scores[str(head)] > FOLLOWS][:SHORTLIST] or [Head.parse(scores.idxmax())]
    weights = record.rows("pairing").groupby(["layer", "head"])["weight"].mean().sort_values(ascending=False)
    earlier = [Head(*map(int, at)) for at in weights.index if at[0] < max(targets).layer and at not in targets]
    earlier = [head for head in earlier if head.layer in work.engine.anatomy.kv_heads_in]
    detectors = _needed_heads(work.engine, problems, earlier[:_PAIRING_SHORTLIST], targets)
    chosen = [("target", head) for head in targets] + [("detection", head) for head in detectors]
    return pd.DataFrame({"op": "+", "role": role, "head": str(head), "pairing": weights[head]} for role, head in chosen)


def _needed_heads(
    engine: SumEngine, problems: Sequence[Problem], tried: Sequence[Head], targets: Sequence[Head]
) -> list[Head]:
    """Cut all `tried`, then spare each, from the last on, that adds nothing to the harm done to the `targets`.

    Cutting them one at a time would miss heads that stand in for each other.
    """
    from carrylens.sums.cuts import Cut, with_cuts

    def focus(heads: Sequence[Head]) -> float:
        cases = [(problem, Cut(detection=heads)) for problem in problems]
        return sum(with_cuts(engine, cases, targets, lambda _prompts, _run, weights: weights)) / len(problems)

    kept, now = list(tried), focus(tried)
    harm = abs(focus(()) - now)
    for head in reversed(tried):
        rest = [other for other in kept if other != head]
        if rest and (spared := focus(rest)) - now <= _NEEDED * harm:
            kept, now = rest, spared
    return kept


def _cut(problems: Sequence[Problem], seed: int, work: Work) -> pd.DataFrame:
    """A row for each problem under `baseline`, `detection`, `target`, `combined` and `random`.

    `random` makes both cuts on other heads of the same layers, and takes its draws by turns. `target_attention` is the
    Target heads' mean weight on the deciding column.
    """
    from carrylens.sums.cuts import Cut, with_cuts
    from carrylens.sums.decoding import rest_is_right

    engine, detection, target = work.engine, candidates(work.record, "detection"), candidates(work.record, "target")
    drawn = [other_heads(part, engine.heads, seed, spare=detection + target) for part in (detection, target)]
    methods = {
        "baseline": [Cut()],
        "detection": [Cut(detection=detection)],
        "target": [Cut(target=target)],
        "combined": [Cut(detection, target)],
        "random": [Cut(*both) for both in zip(*drawn, strict=True)],
    }

    def judged(prompts: list[Prompt], run: Run, weights: list[float]) -> Iterator[dict[str, Any]]:
        rest = rest_is_right(engine, prompts, run)
        firsts = engine.judge_first_digits(prompts, run.logits[:, 0])
        for first, finishes, weight in zip(firsts, rest, weights, strict=True):
            yield first | {"whole_answer": first["first_digit"] and finishes, "target_attention": weight}

    rows = []
    for method, cuts in methods.items():
        # CC and OC problems alternate, and each draw must meet both kinds.
        draws = [index // 2 % len(cuts) for index in range(len(problems))]
        found = with_cuts(
            engine, [(problem, cuts[draw]) for problem, draw in zip(problems, draws, strict=True)], target, judged
        )
        for problem, draw, outcome in zip(problems, draws, found, strict=True):
            rows.append(describe_chain(problem) | {"method": method, "draw": draw} | outcome)
    return pd.DataFrame(rows)


def candidates(stage: Record, role: Role) -> list[Head]:
    """The best that the finding set gave, not yet confirmed."""
    rows = stage.rows("circuit", role=role)
    return [] if rows.empty else [Head.parse(name) for name in rows["head"]]


def following_scores(rows: pd.DataFrame) -> pd.Series:
    return rows["deciding"] - rows["elsewhere"]


def following(stage: Record, head: Head) -> Estimate:
    """On test problems, widened for the number of candidates."""
    return mean_change(following_scores(stage.rows("following_confirmation", head=str(head))), SHORTLIST)


def following_gained(record: Record, head: Head) -> Estimate:
    """What tuning added to that head's own score, problem by problem."""
    first, last = (
        following_scores(stage.rows("following_history", head=str(head))).to_numpy()
        for stage in (before(record), after(record))
    )
    return mean_lead(last - first, SHORTLIST)


def deep_effect(stage: Record, head: Head) -> Estimate:
    return mean_change(_deep_patches(stage, head)["effect"], SHORTLIST)


def _deep_patches(stage: Record, head: Head) -> pd.DataFrame:
    return stage.rows("target_confirmation", layer=head.layer, head=head.head)


def target_heads(stage: Record) -> list[Head]:
    """The candidates that, on test problems, both move deep carries and follow the deciding column."""

    def is_target(head: Head) -> bool:
        return moves_the_carry(_deep_patches(stage, head)) and following(stage, head).low > FOLLOWS

    return [head for head in candidates(stage, "target") if can_carry(stage) and is_target(head)]


def disruption(stage: Record) -> Estimate | None:
    """The share of the Target heads' weight on the deciding column that goes with the Detection heads, and not with
    random ones."""
    rows = stage.rows("circuit_ablation")
    if rows.empty or not candidates(stage, "detection"):
        return None
    rows = rows[rows["depth"] >= TARGET_DEPTH]
    weight = {method: part["target_attention"].to_numpy() for method, part in rows.groupby("method")}
    return bootstrap_ratio(weight["random"] - weight["detection"], weight["baseline"])


def detection_heads(stage: Record) -> list[Head]:
    """They are confirmed together, and only if there are Target heads to watch."""
    found = disruption(stage)
    return candidates(stage, "detection") if target_heads(stage) and found and found.low > DISRUPTS else []


def figures(record: Record) -> Iterator[Figure]:
    if was_searched(after(record)):
        yield _search(record)


def was_searched(stage: Record) -> bool:
    return can_carry(stage) and bool(candidates(stage, "target"))


def _search(record: Record) -> Figure:
    rows: list[tuple[str, str, str, str, str, str, bool]] = []
    for model, stage in (("tuned", after(record)), ("untuned", before(record))):
        for head in candidates(stage, "target"):
            follows, effect = following(stage, head).points(), deep_effect(stage, head).points()
            rows.append((model, "Target", str(head), follows, effect, "", head in target_heads(stage)))
        if (share := disruption(stage)) is not None:
            heads, found = names(candidates(stage, "detection")), bool(detection_heads(stage))
            rows.append((model, "Detection", heads, "", "", share.percent(), found))
    columns = ["model", "role", "best candidates", "follows", "effect", "a cut takes", "confirmed"]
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
    return Figure("circuit", "Target and Detection heads", caption, table)


def doubt(stage: Record) -> str:
    if detection_heads(stage):
        return ""
    role = "Detection" if target_heads(stage) else "Target and Detection"
    return f" The {role} heads here are the best candidates, and were not confirmed."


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
        yield f"{none} The nearest: {figures}."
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
    answer = "No head was confirmed that finds the deciding column of a deep chain."
    if targets := found["target_heads"]:
        answer = f"After training, head {targets[0]} looks up the column that decides a carry, wherever it is"
        detectors = found["detection_heads"]
        answer += f", and it needs head {detectors[0]} to pair the digits of each column first." if detectors else "."
    said = {"answer": answer} if candidates(stage, "target") and can_carry(stage) else {}
    return (
        said
        | ablation_summary(stage.rows("circuit_ablation"))
        | {role: list(map(str, heads)) for role, heads in found.items()}
    )


def with_targets(record: Record) -> Record:
    if not target_heads(stage := tuned_and_able(record)):
        raise NoEvidence("No Target head was found.")
    return stage


def _targets(record: Record) -> list[Check]:
    stage = tuned_and_able(record)
    if trained_depth(record) < TARGET_DEPTH:
        raise NoEvidence(f"Training showed no chain of depth {TARGET_DEPTH} or more.")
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
        raise NoEvidence("No layer lies below the Target heads.")
    what = "Share of the Target heads' attention that goes when the Detection heads are cut, beyond a random cut"
    return [Check(what, found, DISRUPTS, is_share=True)]


EXPERIMENT = Experiment(
    name="circuit",
    title="Circuit",
    question="Are there Target and Detection heads?",
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim("targets", "New Target heads look at the deciding column", _targets, "One example, without a score"),
        Claim("detection", "Detection heads steer the Target heads", _detection, "One example, without a score"),
    ),
    summary=summary,
)
