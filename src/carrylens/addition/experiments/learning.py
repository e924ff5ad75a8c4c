"""What did a training teach, and what did it cost? (The paper's section 5.1, and Figures 8, 19 and 20.)

Each table of a tuning has rows for the model of each `step`, and `heads` are those of the last.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import ceil, inf
from typing import Any

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Estimate,
    Experiment,
    Figure,
    Finding,
    NoEvidence,
    Problem,
    Record,
    curves,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums, TrainedHeads, TrainedSums

training = Experiment("training", "Training", "How did the training go?", tables=("loss", "held_out"))
experiment = Experiment("generalisation", "Generalisation", "Which depths did it learn?")
before = Experiment("before", "Before", "What was there before training?")
cost = Experiment(
    "prose",
    "Cost",
    "What did tuning cost on ordinary text?",
    sizes=lambda study: {"text": hashlib.sha256(repr(list(study.passages)).encode()).hexdigest()[:16]},
)
_LOSS_POINTS = 40
_SHORT_SUMS = 3
_MOST_TOKENS = 256
_EFFECT = "largest head effect"
_UNTUNED = "untuned, CC and OC"
_STAGES = {"untuned": "grey", "tuned": "blue"}
_FIGURE_8 = "Section 5.1 and Figure 8: a chart, and no figure"


@training.finding
def at_the_end(run: Record, heads: TrainedHeads) -> str:
    right = Estimate.proportion(heads.run.some("held_out")["whole_answer"])
    return (
        f"After {run.manifest.steps:,} steps on sums of up to {heads.recipe.max_digits} digits and depth "
        f"{heads.recipe.max_depth}, {right.percent()} of held-out sums of that kind are right."
    )


@training.figure
def over_the_steps(loss: DataFrame, held_out: DataFrame) -> Figure:
    size = ceil(len(loss) / _LOSS_POINTS)
    loss = loss.assign(step=loss.groupby((loss["step"] - 1) // size)["step"].transform("max"), curve="loss")
    loss = summarise(loss, ["curve", "step"], "loss", lambda values: Estimate.mean(values).within(0, inf))
    scores = held_out.melt("step", ["first_digit", "whole_answer"], "curve").replace({"curve": {"_": " "}}, regex=True)
    scores = summarise(scores, ["curve", "step"], "value")
    left = curves(loss, "step", "curve", "loss", shares=False, unit=".2~f", width=340)
    chart = alt.hconcat(left, curves(scores, "step", "curve", "held-out accuracy", width=340)).resolve_scale(
        color="independent"
    )
    caption = (
        f"The loss on answer tokens, in nats, averaged over {size} steps, and each checkpoint's accuracy on held-out "
        f"problems of the kind that it is trained on. {sample_sizes(scores, 'problems')}."
    )
    return Figure("training", "Loss and held-out accuracy", caption, pd.concat([loss, scores]), chart)


def _each_length(study: TrainedSums, problems: int) -> Iterator[tuple[Any, ...]]:
    for length in range(1, study.width + 1):
        if length * study.group == 1 and (study.preset == "grow" or study.width == 1):
            yield length, [Problem(x, y) for x, y in product(range(10), repeat=2)]
        elif study.preset == "grow" or length in (_SHORT_SUMS, study.width):
            yield length, study.uniform(length * study.group, 2 * problems)


@experiment.table("answers", each=_each_length, cost=1.5)
@experiment.table(
    "behaviour",
    each=lambda study, groups, problems: [(depth, study.problems(depth, problems)) for depth in groups],
    cost=1.5,
    method="Heads were found, the model was trained and results were measured on three disjoint sets of problems. Each "
    "depth was scored on {problems} sums with a carry and as many without.",
)
def decoded(sums: list[Problem], study: Sums) -> DataFrame:
    rows = study.answers(sums, {"none": None}, with_mistakes=True).rename(columns={"correct": "whole_answer"})
    return DataFrame(each.described_with_chain() for each in sums).join(
        rows[["output", "cut", "first_digit", "whole_answer"]]
    )


@experiment.finding
def whole_answers(heads: TrainedHeads) -> Finding:
    tuned, untuned = (stage.run.some("answers") for stage in (heads, heads.before))
    right, earlier = (
        {n: Estimate.proportion(own) for n, own in rows.groupby(rows["x"].str.len())["whole_answer"]}
        for rows in (tuned, untuned)
    )
    overall = Estimate.proportion(tuned["whole_answer"])
    if len(right) > 2:
        worst = min(right, key=right.__getitem__)
        sentence = (
            f"On uniform sums of {min(right)} to {max(right)} digits, whose chains may be deeper, "
            f"{overall.percent()} of "
            f"whole answers are right. The lowest is {right[worst].percent()}, on {worst}-digit sums."
        )
    else:
        changes = (f"at {n} digits from {earlier[n].value:.0%} to {own.percent()}" for n, own in right.items())
        sentence = f"On uniform sums, whose chains may be deeper, whole answers go {', and '.join(changes)}."
    return Finding(sentence, overall, "sums", weight=3)


def _seen_and_unseen(heads: TrainedHeads) -> tuple[DataFrame, DataFrame]:
    rows = heads.run.some("behaviour", "--analyse")
    is_seen = rows["depth"] <= heads.recipe.max_depth
    return rows[is_seen], rows[~is_seen]


@experiment.finding
def first_digits(heads: TrainedHeads) -> str | Finding:
    seen, unseen = _seen_and_unseen(heads)
    cells = {
        f"{kind}{at}": Estimate.proportion(own) for (kind, at), own in seen.groupby(["kind", "depth"])["first_digit"]
    }
    worst = min(cells, key=cells.__getitem__)
    sentence = (
        f"At {len(seen['x'].iloc[0])} digits the first digit is right in "
        f"{Estimate.proportion(seen['first_digit']).percent()} "
        "of problems of the trained depths."
    )
    if cells[worst].value < 1:
        sentence += f" The lowest is {worst}, at {cells[worst].percent()}."
    if unseen.empty:
        return sentence
    beyond = Estimate.proportion(unseen["first_digit"])
    return Finding(f"{sentence} At greater depths it is {beyond.percent()}, where a guess gets 50%.", beyond, weight=4)


@experiment.figure
def by_depth(heads: TrainedHeads) -> Figure:
    rows = pd.concat([heads.run.some("behaviour"), heads.before.run.some("behaviour").assign(kind=_UNTUNED)])
    effect = DataFrame(
        {"kind": _EFFECT, "depth": depth, **heads.effect(depth=depth)._asdict()} for depth in heads.groups
    )
    first = pd.concat([summarise(rows, ["kind", "depth"], "first_digit"), effect])
    whole = summarise(rows, ["kind", "depth"], "whole_answer")
    shades = {"CC": "red", "OC": "blue", _EFFECT: "green", _UNTUNED: "grey"}
    panels = [
        curves(table, "depth", "kind", title, width=340, fixed=shades, edge=heads.recipe.max_depth + 0.5)
        for table, title in ((first, "first digit right, and effect"), (whole, "whole answer right"))
    ]
    caption = (
        f"Every problem has {len(rows['x'].iloc[0])} digits, so its length says nothing of its depth. Depths to the "
        "right of the dashed line were never trained. The effect is that of each depth's best head, on "
        f"{effect['n'].max()} fresh pairs. {sample_sizes(whole[whole['kind'] != _UNTUNED], 'test problems')} of each "
        "kind at each depth. The later columns are random, so a whole answer may need a deeper chain than the first "
        "digit does. The paper's Figure 8."
    )
    table = pd.concat([first.assign(measure="first digit"), whole.assign(measure="whole answer")])
    return Figure(
        "generalisation", "Accuracy by depth", caption, table, alt.hconcat(*panels).resolve_scale(color="independent")
    )


@experiment.figure
def by_length(heads: TrainedHeads) -> Figure:
    rows = heads.both_stages("answers")
    table = summarise(
        rows.assign(sums=rows["x"].str.len().map("{}-digit sums".format)), ["sums", "model"], "whole_answer"
    )
    caption = (
        f"Free greedy decoding on uniform sums, whose chains may be of any depth. {sample_sizes(table, 'test sums')}."
    )
    if (one_digit := table[table["sums"] == "1-digit sums"]["n"]).any():
        which = "all 100, trained ones included" if one_digit.max() == 100 else "only a sample, in which none has a 0"
        caption += f" The one-digit sums are {which}."
    return Figure(
        "sums",
        "Whole answers, before and after",
        caption,
        table,
        dots(table, "sums", "model", "whole answers right", fixed=_STAGES),
    )


@experiment.json
def accuracy(heads: TrainedHeads) -> dict[str, Any]:
    rows = heads.run.rows("behaviour")
    cells = rows.groupby(["depth", "kind"])[["first_digit", "whole_answer"]] if len(rows) else ()
    scores = [
        {"depth": int(depth), "kind": kind, "n": len(own), **own.mean().to_dict()} for (depth, kind), own in cells
    ]
    return {"can_add": heads.is_able, "accuracy": scores}


@experiment.claim(
    "learns",
    "Fine-tuning teaches the trained depths",
    "Section 5.1 and Table 3. Gemma2-2B: 91.72% on CC10, trained to depth 10",
)
def learns(heads: TrainedHeads, bar: float = 0.8) -> Iterator[Check]:
    """At the deepest trained depth, CC and OC first digits are each over {bar:.0%} right."""
    depth = heads.recipe.max_depth
    for kind, right in heads.run.some("behaviour", "--analyse", depth=depth).groupby("kind")["first_digit"]:
        yield Check(
            f"First-digit accuracy on {kind}{depth}", Estimate.proportion(right), bar, is_share=True, no_effect=0.5
        )


def _beyond_training(heads: TrainedHeads) -> tuple[DataFrame, DataFrame]:
    seen, unseen = _seen_and_unseen(heads)
    heads.require_able()
    if unseen.empty:
        raise NoEvidence("This run has no depth beyond the trained ones.")
    return seen, unseen


@experiment.claim("stops", "Accuracy drops beyond the trained depth", _FIGURE_8)
def stops(heads: TrainedHeads, bar: float = 0.1) -> Check:
    """First digits are over {bar:points} more often right at the trained depths than beyond."""
    seen, unseen = (Estimate.proportion(rows["first_digit"]) for rows in _beyond_training(heads))
    return Check(
        "First-digit accuracy at the trained depths minus that beyond them", seen.minus(unseen), bar, no_effect=0
    )


@experiment.claim("effect-falls", "The largest head effect falls beyond the trained depth", _FIGURE_8)
def effect_falls(heads: TrainedHeads) -> Check:
    """It is larger at the deepest trained depth than at the deepest tested."""
    trained, tested = (int(rows["depth"].max()) for rows in _beyond_training(heads))
    gap = heads.effect(depth=trained).minus(heads.effect(depth=tested))
    return Check(f"The best head's effect at depth {trained} minus that at depth {tested}", gap, 0)


@before.claim(
    "staircase-stays",
    "After training, the depth-1 head shows a staircase",
    "Appendix D and Figure 20: one example, without a score",
    "staircase",
)
def staircase_stays(heads: TrainedHeads) -> Check:
    """As `staircase`."""
    return heads.staircase()


@before.finding
def staircase_before(heads: TrainedHeads) -> Iterator[str]:
    heads.before.run.some("staircase")
    earlier = heads.before.staircase() if heads.before.reliable() else None
    if earlier is None:
        yield "Before tuning, no head at depth 1 is reliable."
    else:
        yield (
            f"Before tuning, {heads.before.lead()} leads at depth 1, with {earlier.estimate.percent()} of its "
            "attention to digits on the next column."
        )
    if heads.staircase().outcome == "supported":
        yield (
            f"So a staircase {'remains after' if earlier and earlier.outcome == 'supported' else 'forms in'} training."
        )


@before.figure
def maps_before(run: Record, heads: TrainedHeads) -> Iterator[Figure]:
    search = next(each for each in run.kind.experiments if "effects" in each.tables)
    for figure in search.results("figures", heads.before.run)[:1]:
        yield replace(figure, name="untuned-maps", title="The same maps before tuning")


@cost.table(each=lambda study: [("all",)] if study.passages else [], cost=5)
def prose(study: TrainedSums) -> DataFrame:
    """Return each passage's mean loss in nats a token, over its first 256 tokens or the model's context."""
    model = study.model
    # A cut inside a character may add a few tokens to the text.
    most = min(_MOST_TOKENS, (model.context or inf) - 4)
    rows = []
    for number, passage in enumerate(study.passages):
        if len(tokens := model.tokenizer.encode(passage)) > most:
            passage = model.tokenizer.decode(tokens[:most], skip_special_tokens=True)
        if later := model.tokenizer.encode(passage)[1:]:
            losses = -model.logits(passage).log_softmax(1)[range(len(later)), later]
            rows.append(("+", number, len(later), float(losses.mean())))
    return DataFrame(rows, columns=["op", "passage", "tokens", "loss"])


@cost.finding
def loss_on_prose(heads: TrainedHeads) -> Finding:
    first, last = (stage.run.some("prose")["loss"].to_numpy() for stage in (heads.before, heads))
    rise = Estimate.mean(last - first)
    return Finding(
        f"On {rise.n} passages of ordinary text the loss goes from {first.mean():.2f} to {last.mean():.2f} nats a "
        f"token, a change of {rise.value:+.2f} [{rise.low:+.2f}, {rise.high:+.2f}].",
        rise,
    )


@cost.figure
def before_and_after(heads: TrainedHeads) -> Figure:
    table = summarise(
        heads.both_stages("prose"), ["model"], "loss", lambda values: Estimate.mean(values).within(0, inf)
    )
    shown = (
        "sums, and text that the untuned model wrote, which is not this text"
        if heads.recipe.passages
        else "nothing but sums"
    )
    caption = f"Tuning shows the model {shown}. {sample_sizes(table, 'passages')}."
    chart = dots(table, "model", None, "loss in nats a token", shares=False, unit=".2~f")
    return Figure("prose", "Loss on ordinary text", caption, table, chart)
