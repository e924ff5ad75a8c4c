"""Is it the carry, or something that comes with it: the width, the changed digit, or the prompt?"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Component,
    Estimate,
    Experiment,
    Figure,
    Heads,
    Problem,
    Prompting,
    Record,
    addition,
    curves,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

experiment = Experiment(
    "confounds",
    "Confounds",
    "Is it really the carry?",
    needs_skill=True,
    parts={
        "confounds": "depth against width, the control patch, attention with and without a carry, and the 18 prompts"
    },
    sizes=lambda study: {"prompt_pairs": min(study.sizes["pairs"], max(8, study.sizes["site_pairs"] // 3))},
)
_RESAMPLES = 2000


def _depths_and_widths(study: Sums, problems: int) -> Iterator[tuple[Any, ...]]:
    for depth, width in product((1, 2, 3, 4), (5, 8, 12)):
        yield f"{depth}-{width}", study.problems(depth, problems, width=width)


@experiment.table(each=_depths_and_widths)
def grid(sums: list[Problem], study: Sums) -> DataFrame:
    return addition.first_digits(study.model, sums)


@experiment.table(
    method="As a control, the leaders were patched from a sum whose digit changes and whose carry does not."
)
def control_patch(study: Sums, heads: Heads, pairs: int) -> DataFrame:
    return study.patch(study.draw("test", pairs, control=True), sorted(heads.shortlist(), key=Component.parse))


@experiment.table()
def looks(study: Sums, heads: Heads, pairs: int) -> DataFrame:
    """Return, for each pair and head, the last token's attention to the deciding column with a carry and without."""
    task = study.draw("test", pairs)
    watched = heads.shortlist()
    columns = [places["deciding column"] for places in study.model.places(task)]
    rows = task.columns.merge(DataFrame({"head": watched}), "cross")
    for name, texts in (("without_carry", task.exchanged()), ("with_carry", task)):
        patterns = zip(study.model.attention(texts, watched), columns, strict=True)
        rows[name] = np.concatenate([own[:, -1, column].sum(1).double() for own, column in patterns])
    return rows


@experiment.table(each=lambda study: enumerate(study.PREFIXES), cost=0.4)
def prompts(prefix: str, study: Sums, prompt_pairs: int) -> DataFrame:
    """Search again under one of the paper's prompts, in the default template if the study's has no place for it."""
    own = study.model.prompting.template
    asked = study.prompted(template=own if "{prefix}" in own else Prompting().template, prefix=prefix)
    return asked.patch(asked.draw("find", prompt_pairs), candidates=3).query("exact").assign(prefix=prefix)


@experiment.figure
def depth_against_width(grid: DataFrame) -> Figure:
    table = summarise(grid.assign(width=grid["x"].str.len().map("{} digits".format)), ["width", "depth"], "first_digit")
    caption = (
        "The paper's problems grow longer as they grow deeper. Here each line keeps its width. "
        f"{sample_sizes(table, 'test problems')} at each point, half of them CC."
    )
    return Figure(
        "grid", "Depth against width", caption, table, curves(table, "depth", "width", "first-digit accuracy", rule=0.5)
    )


@experiment.figure
def digit_against_carry(heads: Heads, lead: str, control_patch: DataFrame) -> Figure:
    real = pd.concat(map(heads.tested, heads.shortlist())).assign(patch="the carry changes")
    rows = pd.concat([real, Heads.named(control_patch).assign(patch="only the digit changes")])
    table = summarise(rows.assign(head=rows["part"].map(heads.marked)), ["head", "patch"], "effect", Estimate.change)
    caption = f"The rise in the probability of the digit with a carry. {sample_sizes(table, 'fresh test pairs')}."
    chart = dots(table, "head", "patch", "effect", unit="points", shares=False, rule=0)
    return Figure("control-patch", "A patch that changes the digit but not the carry", caption, table, chart)


@experiment.figure
def with_and_without(heads: Heads, lead: str, looks: DataFrame) -> Figure:
    rows = looks.assign(head=looks["head"].map(heads.marked)).eval("difference = with_carry - without_carry")
    rows = rows.melt("head", ["without_carry", "with_carry", "difference"], "problem", "weight")
    table = summarise(rows.replace({"problem": {"_": " "}}, regex=True), ["head", "problem"], "weight", Estimate.change)
    table["low"] = table["low"].where(table["problem"] == "difference", table["low"].clip(lower=0))
    caption = (
        "The last token's attention to the deciding column; the difference is paired. "
        f"{sample_sizes(table, 'fresh test pairs')}."
    )
    chart = dots(table, "head", "problem", "attention", shares=False, rule=0)
    return Figure("looks", "Does the pattern depend on there being a carry?", caption, table, chart)


def stability(effects: DataFrame) -> DataFrame:
    """Return, for each exact head, the share of resamples of the pairs in which it ranks first, and in the top two."""
    table = Heads.named(effects.query("exact")).pivot_table("effect", ["base", "source"], "part")
    # The resamples are the same each time, so that a report never changes by itself.
    picks = np.random.default_rng(0).integers(len(table), size=(_RESAMPLES, len(table)))
    places = (-table.to_numpy()[picks].mean(1)).argsort(1).argsort(1)
    shares = DataFrame({"head": table.columns, "first": np.mean(places == 0, 0), "top_two": np.mean(places < 2, 0)})
    return shares.sort_values(["top_two", "first"], ascending=False).assign(n=len(table))


@experiment.figure
def how_stable(heads: Heads, lead: str, effects: DataFrame, prompts: DataFrame) -> Figure:
    leaders = [Heads.ranking(rows)[0] for _, rows in prompts.groupby("prefix")]
    table = DataFrame(
        {"depth": depth, "head": heads.marked(row.head, depth), "N": row.n}
        | {"first in resamples": f"{row.first:.0%}", "in the top two": f"{row.top_two:.0%}"}
        | {"first under the prompts": f"{leaders.count(row.head)} of {len(leaders)}" if depth == 1 else ""}
        for depth, rows in effects.groupby("depth")
        for row in stability(rows).head(3).itertuples()
    )
    caption = (
        "How often a head keeps its rank when the finding pairs are resampled, and how often it leads when depth 1 is "
        f"searched again, with {prompts.groupby(['base', 'source']).ngroups} pairs, under each of the paper's prompts "
        "(in the default template, if the study's has no place for one)."
    )
    return Figure("stability", "How stable the ranking is", caption, table)


@experiment.claim(
    "same-attention",
    "Attention is the same with and without a carry",
    "Section 3.3: a statement, without a figure",
    "looks",
)
def looks_alike(run: Record, lead: str, least: float = 0.8, most: float = 1.2) -> Iterator[Check]:
    """With a carry, the lead head gives the deciding column {least:.0%} to {most:.0%} of its attention without one."""
    rows = run.some("looks", head=lead)
    share = Estimate.ratio(rows["with_carry"], rows["without_carry"], "Its attention to the deciding column")
    yield Check(
        f"{lead}'s attention to the deciding column with a carry, as a share of that without",
        share,
        least,
        is_share=True,
    )
    yield Check("The same", share, most, above=False, is_share=True)
