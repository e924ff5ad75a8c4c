"""Are a few heads enough, and do a task's groups share them? The carry and a user's task are asked this in one way.

The heads are those of the finding pairs, confirmed or not, so that the test pairs have no say in their choice. Any
heads of the right layers might do as well, so random ones stand beside them.
"""

from collections.abc import Iterator

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    NoEvidence,
    NotMeasured,
    Record,
    Source,
    dots,
    sample_sizes,
    summarise,
)

experiment = Experiment("together", "Together", "Are a few heads enough?", needs_skill=True, is_core=True)
sharing = Experiment("task-sharing", "Sharing", "Do the groups share their heads?", needs_skill=True)
_COUNTS = (1, 2, 4)
_SHARE = "share of the whole change"
_OWN = "its own heads"
_OTHERS = "the other groups' heads"


@experiment.table(
    cost=10, method="The leading heads were patched together, beside 20 draws of other heads of their layers."
)
def together(study: Source, heads: Heads, pairs: int) -> DataFrame:
    leaders = heads.few()
    task = study.draw("test", pairs)
    counts = sorted({min(count, len(leaders)) for count in (*_COUNTS, len(leaders))})
    rows = study.patch(task, [leaders[:count] for count in counts]).assign(kind="leading")
    rows["count"] = rows["component"].str.split().str.len()
    if draws := list(filter(None, study.others(leaders))):
        return pd.concat([rows, study.patch(task, draws).assign(kind="random", count=len(leaders))])
    return rows


def _all_leaders(run: Record) -> DataFrame:
    """Return the patches of all the leaders. An earlier release had no random heads beside them, and so no `kind`."""
    rows = run.some("together", "the study's command again", kind="leading")
    return rows[rows["count"] == rows["count"].max()]


@experiment.claim("few-heads", "A few heads carry it")
def few_heads(run: Record, bar: float = 0.5) -> Iterator[Check]:
    """The leading heads together move over {bar:.0%} of the change, and more than random heads. They are a tenth of
    the model's heads, but at least two and at most ten.
    """
    run.heads.lead()
    rows = _all_leaders(run)
    what = f"Share of the whole change that the {rows['count'].max()} leading heads move together"
    yield Check(what, Estimate.of_whole(rows), bar, is_share=True, no_effect=0)
    lead = Estimate.of_whole(rows, minus=run.rows("together", kind="random"))
    yield Check("Their lead over random heads of the same layers", lead, 0)


@experiment.finding
def leaders_together(run: Record, heads: Heads) -> Finding:
    if not heads.reliable():
        return Finding("The model does this task, but no one head does it reliably.", weight=2)
    moved = Estimate.of_whole(_all_leaders(run))
    patched = heads.few()
    named = " and ".join([head for head in heads.reliable() if head in patched][:2])
    who = f"{named} alone moves" if len(patched) == 1 else f"{len(patched)} together move"
    led = f", led by {named}" if named and len(patched) > 1 else ""
    model = run.manifest.model
    sentence = f"Of the model's {model.layers * model.heads} heads, {who} {moved.percent()} of {heads.moved}, in "
    sentence += f"{moved.n} test pairs{led}."
    if len(random := run.rows("together", kind="random")):
        sentence += f" In their place, random heads of the same layers move {Estimate.of_whole(random).value:z.0%}."
    return Finding(sentence, moved, weight=2)


@experiment.figure
def by_count(together: DataFrame) -> Figure:
    table = summarise(
        together.assign(kind=together.get("kind", "leading")), ["count", "kind"], "effect", Estimate.of_whole
    )
    table["heads"] = [f"{count} head{'' if count == 1 else 's'}" for count in table.pop("count")]
    caption = (
        "The leading heads are patched together, and random ones are 20 draws from the same layers. A share passes "
        f"100% if heads that work against the answer are left out. {sample_sizes(table, 'test pairs')}."
    )
    chart = dots(table, "heads", "kind", _SHARE, shares=False, rule=1)
    return Figure("together", "How many heads it takes", caption, table, chart)


@sharing.table(cost=3, method="Each group was patched with the heads that only the other groups had found.")
def task_sharing(study: Source, heads: Heads, pairs: int) -> DataFrame:
    """Try each group with the others' heads. A list for all would hold each one's own even if none was shared."""
    able = [group for group in heads.groups[1:] if heads.can_do(group)]
    tables = []
    for group in able:
        others = pd.concat([DataFrame(), *(heads.searched(other) for other in able if other != group)])
        if (own := heads.shortlist(group)) and (theirs := heads.leaders(others)):
            task = study.draw("test", pairs, [group])
            for kind, ranked in ((_OWN, own), (_OTHERS, theirs)):
                tables.append(study.patch(task, [heads.few(ranked)]).assign(kind=kind))
    if not tables:
        raise NoEvidence("This run has no two groups in which the model does the task.")
    return pd.concat(tables)


@sharing.claim("task-shared", "The groups share those heads")
def shared(run: Record, bar: float = 0.5) -> Iterator[Check]:
    """In each group, the other groups' heads move over {bar:.0%} of what its own do."""
    if len(run.heads.groups) < 3:
        raise NotMeasured("This run has no groups. To measure that, give --by with a column that sorts the pairs.")
    for group, rows in run.some("task_sharing").groupby("group"):
        by_pair = rows.pivot_table("effect", "pair", "kind")
        kept = Estimate.ratio(by_pair[_OTHERS], by_pair[_OWN], f"The effect in {group}")
        yield Check(
            f"What the other groups' heads move in {group}, beside its own", kept, bar, is_share=True, no_effect=0
        )


@sharing.figure
def by_group(task_sharing: DataFrame) -> Figure:
    table = summarise(task_sharing, ["group", "kind"], "effect", Estimate.of_whole)
    caption = (
        "Each group is patched with the heads that its own pairs found, and with those that only the other groups "
        f"found. {sample_sizes(table, 'test pairs')}."
    )
    chart = dots(table, "group", "kind", _SHARE, shares=False, rule=0)
    return Figure("task-sharing", "Whether the groups share their heads", caption, table, chart)
