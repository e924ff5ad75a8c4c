"""Is it the carry, or something that comes with it: the width, the changed digit, or the prompt?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from carrylens.addition.arithmetic.problem import Pair
from carrylens.addition.arithmetic.sampling import both_kinds, carry_pairs
from carrylens.addition.evidence.carry import (
    CONFIRMED,
    SHORTLIST,
    able_rows,
    can_carry,
    found_heads,
    held_out,
    lead_head,
    marked,
    ranked,
    required_lead,
    with_head_names,
)
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import behaviour_unit
from carrylens.prompting import PAPER_PREFIXES, Prompting
from carrylens.report.drawing import POINTS, Figure, curves, dots, sample_sizes
from carrylens.sites import Head
from carrylens.study.claims import Check, Claim, share_of
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import mean_change, resamples, summarise
from carrylens.study.record import Record

_GRID_DEPTHS = (1, 2, 3, 4)
_GRID_WIDTHS = (5, 8, 12)
_PROMPT_CANDIDATES = 3
_ALIKE = 0.2


def sizes(study: StudySettings) -> dict[str, Any]:
    pairs = study.pairs
    return {
        "behaviour": study.problems,
        "pairs": pairs,
        "prompt_pairs": min(pairs, max(8, min(pairs, study.by_preset(12, 24, 100)) // 3)),
    }


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    for depth in _GRID_DEPTHS:
        for width in _GRID_WIDTHS:
            yield behaviour_unit(
                "grid",
                f"{depth}-{width}",
                both_kinds(depth, sizes.behaviour, "test", study.seed, width, group=study.group),
            )
    testing, controls = (
        carry_pairs(1, sizes.pairs, "test", study.seed, control=control, group=study.group) for control in (False, True)
    )

    def control(work: Work) -> pd.DataFrame:
        return work.model.sums.patch(controls, sorted(found_heads(work.record, 1)[:SHORTLIST]), advance=work.advance)

    def attend(work: Work) -> pd.DataFrame:
        return work.model.sums.attention_by_carry(testing, found_heads(work.record, 1)[:SHORTLIST])

    cost = sizes.pairs * 16
    yield Unit("control_patch", control, label="Patching a digit that keeps the carry", cost=cost)
    yield Unit("looks", attend, label="Attention with and without a carry", cost=cost)
    pairs = carry_pairs(1, sizes.prompt_pairs, "find", study.seed, group=study.group)
    label = "Searching under each of the 18 prompts"
    for number, prefix in enumerate(PAPER_PREFIXES):
        yield Unit(
            "prompts",
            partial(_with_prefix, prefix, pairs),
            key=str(number),
            label=label,
            cost=len(pairs) * 70,
        )


def _with_prefix(prefix: str, pairs: Sequence[Pair], work: Work) -> pd.DataFrame:
    own = work.model.prompting.template
    model = work.model.with_prompting(template=own if "{prefix}" in own else Prompting().template, prefix=prefix)
    table = model.sums.patch(pairs, candidates=_PROMPT_CANDIDATES, advance=work.advance)
    return table[table["exact"]].assign(prefix=prefix)


def stability(effects: pd.DataFrame) -> pd.DataFrame:
    """Return, for each exact head, the share of resamples of the pairs in which it ranks first, and in the top two."""
    table = effects[effects["exact"]].pivot_table("effect", ["base", "source"], ["layer", "head"])
    places = (-table.to_numpy()[resamples(len(table))].mean(1)).argsort(1).argsort(1)
    names = [str(Head(*head)) for head in table.columns]
    shares = pd.DataFrame({"head": names, "first": np.mean(places == 0, 0), "top_two": np.mean(places < 2, 0)})
    return shares.sort_values(["top_two", "first"], ascending=False).assign(n=len(table))


def figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("grid")
    table = summarise(rows.assign(width=rows["x"].str.len().astype(str) + " digits"), ["width", "depth"], "first_digit")
    caption = (
        "The paper's problems grow longer as they grow deeper. Here each line keeps its width. "
        f"{sample_sizes(table, 'test problems')} at each point, half of them CC."
    )
    chart = curves(table, "depth", "width", "first-digit accuracy", rule=0.5)
    yield Figure("grid", "Depth against width", caption, table, chart)
    if lead_head(record) is None:
        return

    leaders = found_heads(record, 1)[:SHORTLIST]
    real = pd.concat(held_out(record, 1, head) for head in leaders).assign(patch="the carry changes")
    rows = with_head_names(pd.concat([real, record.rows("control_patch").assign(patch="only the digit changes")]))
    names = {str(head): marked(record, 1, head) for head in leaders}
    table = summarise(rows.replace({"head": names}), ["head", "patch"], "effect", mean_change)
    caption = f"The rise in the probability of the digit with a carry. {sample_sizes(table, 'fresh test pairs')}."
    chart = dots(table, "head", "patch", "effect", unit=POINTS, shares=False, rule=0)
    yield Figure("control-patch", "A patch that changes the digit but not the carry", caption, table, chart)

    rows = record.rows("looks").replace({"head": names}).eval("difference = with_carry - without_carry")
    long = rows.melt("head", ["without_carry", "with_carry", "difference"], "problem", "weight")
    long["problem"] = long["problem"].str.replace("_", " ")
    table = summarise(long, ["head", "problem"], "weight", mean_change)
    table["low"] = table["low"].where(table["problem"] == "difference", table["low"].clip(lower=0))
    caption = (
        "The last token's attention to the deciding column; the difference is paired. "
        f"{sample_sizes(table, 'fresh test pairs')}."
    )
    chart = dots(table, "head", "problem", "attention", shares=False, rule=0)
    yield Figure("looks", "Does the pattern depend on there being a carry?", caption, table, chart)
    yield _stability(record)


def _stability(record: Record) -> Figure:
    leaders = [str(ranked(rows)[0]) for _, rows in record.rows("prompts").groupby("prefix")]
    table = pd.DataFrame(
        {
            "depth": depth,
            "head": marked(record, depth, Head.parse(row.head)),
            "N": row.n,
            "first in resamples": f"{row.first:.0%}",
        }
        | {"in the top two": f"{row.top_two:.0%}"}
        | {"first under the prompts": f"{leaders.count(row.head)} of {len(leaders)}" if depth == 1 else ""}
        for depth, rows in record.rows("effects").groupby("depth")
        for row in stability(rows).head(SHORTLIST).itertuples()
    )
    pairs = len(record.rows("prompts")[["base", "source"]].drop_duplicates())
    caption = (
        "How often a head keeps its rank when the finding pairs are resampled, and how often it leads when depth 1 is "
        f"searched again, with {pairs} pairs, under each of the paper's prompts (in the default "
        "template, if the study's has no place for one)."
    )
    return Figure("stability", "How stable the ranking is", caption, table)


def _looks_alike(record: Record) -> list[Check]:
    head = required_lead(record)
    rows = able_rows(record, "looks", "attention with and without a carry", head=str(head))
    share = share_of(rows["with_carry"], rows["without_carry"], "Its attention to the deciding column")
    what = f"{head}'s attention to the deciding column with a carry, as a share of that without"
    return [Check(what, share, 1 - _ALIKE, is_share=True), Check("The same", share, 1 + _ALIKE, False, True)]


EXPERIMENT = Experiment(
    name="confounds",
    title="Confounds",
    question="Is it really the carry?",
    tables=("grid", "control_patch", "looks", "prompts"),
    needs=CONFIRMED,
    only_if=can_carry,
    parts={
        "confounds": "depth against width, the control patch, attention with and without a carry, and the 18 prompts"
    },
    sizes=sizes,
    units=units,
    figures=figures,
    claims=(
        Claim(
            "same-attention",
            "Attention is the same with and without a carry",
            _looks_alike,
            "Section 3.3: a statement, without a figure",
            "looks",
            rule="With a carry, the lead head gives the deciding column 80% to 120% of its attention without one.",
        ),
    ),
)
