"""Does tuning teach the depths that it shows, and no others? (The paper's Figure 8.)"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import pandas as pd

from carrylens.addition.analysis import GROW, TuningSettings
from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.arithmetic.rows import describe_chain
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.evidence.carry import can_carry, found_heads, held_out, traced_depths
from carrylens.addition.evidence.training import (
    after,
    before,
    both_stages,
    trained_depth,
    tuned_and_able,
    untrained_rows,
)
from carrylens.addition.figures.first_digits import KIND_COLOURS, STAGE_COLOURS
from carrylens.report.drawing import GREEN, GREY, Figure, about, curves, dots, sample_sizes, side_by_side
from carrylens.study.claims import Check, Claim, measured
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import difference, mean_change, proportion, summarise
from carrylens.study.record import Record

_SHORT_SUMS = 3
_EFFECT = "largest head effect"
_UNTUNED = "untuned, CC and OC"
_SHADES = KIND_COLOURS | {_EFFECT: GREEN, _UNTUNED: GREY}


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    for depth in tuning.depths:
        yield _decoding_unit(
            "behaviour", depth, f"Scoring depth {depth}", tuning.chains(depth, tuning.problems, "test")
        )
    lengths = range(1, tuning.width + 1) if tuning.preset == GROW else {min(_SHORT_SUMS, tuning.width), tuning.width}
    for length in sorted(lengths):
        if length * tuning.group == 1:
            problems = [Problem(x, y) for x, y in product(range(10), repeat=2)]
        else:
            problems = uniform_problems(length, 2 * tuning.problems, "test", tuning.seed, group=tuning.group)
        yield _decoding_unit("answers", length, f"Scoring {problems[0].digits}-digit sums", problems)


def _decoding_unit(table: str, key: int, label: str, problems: Sequence[Problem]) -> Unit:
    def run(work: Work) -> pd.DataFrame:
        rows = work.model.sums.answers(problems, {"none": None}, stop_early=True, advance=work.advance)
        judged = rows[["output", "cut", "first_digit", "correct"]].rename(columns={"correct": "whole_answer"})
        return pd.DataFrame(map(describe_chain, problems)).join(judged)

    cost = len(problems) * (tokens_in(problems[0]) + problems[0].width)
    return Unit(table, run, key=str(key), label=label, cost=cost, longest=problems[0])


def figures(record: Record) -> Iterator[Figure]:
    stage = after(record)
    rows = pd.concat([stage.rows("behaviour"), before(record).rows("behaviour").assign(kind=_UNTUNED)])
    best = pd.concat(held_out(stage, depth, found_heads(stage, depth)[0]) for depth in traced_depths(stage))
    effect = summarise(best.assign(kind=_EFFECT), ["kind", "depth"], "effect", mean_change)
    first = pd.concat([summarise(rows, ["kind", "depth"], "first_digit"), effect])
    whole = summarise(rows, ["kind", "depth"], "whole_answer")
    edge = trained_depth(record) + 0.5
    panels = [
        curves(table, "depth", "kind", title, width=340, fixed=_SHADES, edge=edge)
        for table, title in ((first, "first digit right, and effect"), (whole, "whole answer right"))
    ]
    caption = (
        f"Every problem has {len(rows['x'].iloc[0])} digits, so its length says nothing of its depth. Depths to the "
        "right of the dashed line were never trained. The effect is that of each depth's best head, on "
        f"{effect['n'].max()} fresh pairs. {sample_sizes(whole[whole['kind'] != _UNTUNED], 'test problems')} of each "
        "kind "
        "at each depth. The later columns are random, so a whole answer may need a deeper chain than the first digit "
        "does. The paper's Figure 8."
    )
    table = pd.concat([first.assign(measure="first digit"), whole.assign(measure="whole answer")])
    yield Figure("generalisation", "Accuracy by depth", caption, table, side_by_side(*panels))
    sums = both_stages(record, "answers")
    table = summarise(
        sums.assign(sums=sums["x"].str.len().astype(str) + "-digit sums"), ["sums", "model"], "whole_answer"
    )
    caption = (
        f"Free greedy decoding on uniform sums, whose chains may be of any depth. {sample_sizes(table, 'test sums')}."
    )
    if (one_digit := table[table["sums"] == "1-digit sums"]["n"]).any():
        which = "all 100, trained ones included" if one_digit.max() == 100 else "only a sample, in which none has a 0"
        caption += f" The one-digit sums are {which}."
    chart = dots(table, "sums", "model", "whole answers right", fixed=STAGE_COLOURS)
    yield Figure("sums", "Whole answers, before and after", caption, table, chart)


def findings(record: Record) -> list[str]:
    return [*_lengths(record), *_depths(record)]


def _lengths(record: Record) -> Iterator[str]:
    tuned, untuned = (stage.rows("answers") for stage in (after(record), before(record)))
    widths, earlier = (dict(list(rows.groupby(rows["x"].str.len()))) for rows in (tuned, untuned))
    if len(widths) > 2:
        worst = min(widths, key=lambda width: widths[width]["whole_answer"].mean())
        yield about(
            "sums",
            f"On uniform sums of {min(widths)} to {max(widths)} digits, whose chains may be deeper, "
            f"{proportion(tuned['whole_answer']).percent()} of whole answers are right. The "
            f"lowest is {proportion(widths[worst]['whole_answer']).percent()}, on {worst}-digit sums.",
        )
        return
    changes = [
        f"at {width} digits from {earlier[width]['whole_answer'].mean():.0%} to "
        f"{proportion(rows['whole_answer']).percent()}"
        for width, rows in widths.items()
    ]
    yield about("sums", f"On uniform sums, whose chains may be deeper, whole answers go {', and '.join(changes)}.")


def _depths(record: Record) -> Iterator[str]:
    rows = after(record).rows("behaviour")
    depth = trained_depth(record)
    seen = rows[rows["depth"] <= depth]
    unseen = rows[rows["depth"] > depth]
    cells = {f"{kind}{at}": proportion(part) for (kind, at), part in seen.groupby(["kind", "depth"])["first_digit"]}
    worst = min(cells, key=cells.__getitem__)
    sentence = (
        f"At {len(rows['x'].iloc[0])} digits the first digit is right in {proportion(seen['first_digit']).percent()} "
        f"of problems of the trained depths; the lowest is {worst}, at {cells[worst].percent()}."
    )
    if not unseen.empty:
        sentence += f" Beyond them it is {proportion(unseen['first_digit']).percent()}, where a guess gets 50%."
    yield sentence


def summary(record: Record) -> dict[str, Any]:
    rows = after(record).rows("behaviour")
    accuracy = [
        {"depth": int(depth), "kind": kind, "n": len(part)}
        | {name: float(part[name].mean()) for name in ("first_digit", "whole_answer")}
        for (depth, kind), part in (() if rows.empty else rows.groupby(["depth", "kind"]))
    ]
    return {"can_add": can_carry(after(record)), "accuracy": accuracy}


def _learns(record: Record) -> list[Check]:
    depth = trained_depth(record)
    rows = measured(after(record).rows("behaviour", depth=depth), f"analysis at depth {depth}")
    return [
        Check(
            f"First-digit accuracy on {kind}{depth}", proportion(part["first_digit"]), 0.8, is_share=True, no_effect=0.5
        )
        for kind, part in rows.groupby("kind")
    ]


def _stops(record: Record) -> list[Check]:
    rows = tuned_and_able(record).rows("behaviour")
    unseen = untrained_rows(rows, record)
    drop = difference(proportion(rows.drop(unseen.index)["first_digit"]), proportion(unseen["first_digit"]))
    return [Check("First-digit accuracy at the trained depths minus that beyond them", drop, 0.1, no_effect=0)]


EXPERIMENT = Experiment(
    name="generalisation",
    title="Generalisation",
    question="Which depths did it learn?",
    tables=("behaviour", "answers"),
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "learns",
            "Fine-tuning teaches the trained depths",
            _learns,
            "Section 5.1 and Table 3. Gemma2-2B: 91.72% on CC10, trained to depth 10",
            rule="At the deepest trained depth, CC and OC first digits are each over 80% right.",
        ),
        Claim(
            "stops",
            "Accuracy drops beyond the trained depth",
            _stops,
            "Section 5.1 and Figure 8: a chart, and no figure",
            rule="First digits are over 10 points more often right at the trained depths than beyond.",
        ),
    ),
    summary=summary,
)
