"""Do the carry's heads change with the depth of its chain, and what does each look at? (The paper's section 3.2.)"""

import json
from collections.abc import Iterator

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import Check, Component, Estimate, Experiment, Figure, Finding, NoEvidence, Record, addition
from carrylens.addition import CarryHeads, Sums

experiment = Experiment("depths", "Depths", "Do the heads change with depth?", needs_skill=True, is_core=True)
worked = Experiment("worked", "Examples", needs_skill=True)
_DEPTH_2 = "--depths 1 2, with a new --out"
_LEADERS = 12
_READING = "A digit with more blue gets more of the head's attention while the model writes the red digit."


@experiment.table("confirmation", key="{study.operation}-1-rivals", cost=2)
def rivals(study: Sums, heads: CarryHeads, pairs: int) -> DataFrame:
    """Patch, at depth 1, the heads that its own are compared with: those of depth 2, and those of addition."""
    compared = heads.best(2) + heads.run.of(op="+").heads.shortlist()[:2]
    if not (untried := {head for head in compared if heads.tested(head).empty}):
        raise NoEvidence("No further head had to be tried on fresh pairs.")
    return study.patch(study.draw("test", pairs), sorted(untried, key=Component.parse))


@worked.finding
def leading_head(heads: CarryHeads) -> Finding:
    effect = heads.effect(heads.lead())
    return Finding(
        f"Head {heads.lead()} does most to bring the carry from the next column to the first digit. Patching it from "
        "a sum with a carry "
        f"into one without raises the chance of the higher digit by {effect.points()}, in {effect.n} test pairs.",
        effect,
        "confirmation",
        weight=4,
    )


@experiment.claim(
    "late-heads",
    "The carry's heads are in the middle or late layers",
    "Section 3.2. Mistral-7B: layers 15 to 20 of 32",
    "maps",
)
def is_late(run: Record, lead: str, bar: float = 1 / 3) -> Check:
    """The lead head is above the lowest {bar:.0%} of the layers."""
    height = (Component.parse(lead).layer + 0.5) / run.manifest.model.layers
    return Check(f"How far up the model {lead} sits", Estimate(height, height, height, 1), bar, is_share=True)


@experiment.claim(
    "different-heads",
    "Different heads serve different depths",
    "Section 3.3 and Figure 5. Mistral-7B: L17H25 at depth 1, L20H15 beyond",
    "confirmation",
)
def differ(heads: CarryHeads) -> Iterator[Check]:
    """The lead head beats depth 2's best other head at depth 1, and loses to it at depth 2."""
    heads.run.some("confirmation", _DEPTH_2, depth=2)
    first = heads.lead()
    heads.lead(2)
    rival = next(head for head in heads.best(2) if head != first)
    for depth, own, other in ((1, first, rival), (2, rival, first)):
        ahead, behind = (heads.tested(head, depth)["effect"].to_numpy() for head in (own, other))
        if len(ahead) != len(behind):
            raise NoEvidence(f"This run has no test of both {own} and {other} at depth {depth}.")
        lead = Estimate.mean(ahead - behind)
        yield Check(f"Lead of {own} over {other} at depth {depth}", lead, 0)
    # A rival that is not reliable can only lose to the depth-1 leader, where that serves depth 2 as well.
    if rival not in heads.reliable(2) and lead.value > 0:
        raise NoEvidence(f"{rival} is ahead at depth 2, but did not hold up on fresh pairs.")


@experiment.claim(
    "fading",
    "The heads' effect fades with depth",
    "Section 3.2. Mistral-7B: 50 points at depth 1, 2 at depth 2",
    "confirmation",
)
def fades(heads: CarryHeads) -> Check:
    """The best head's effect at depth 1 exceeds the best head's at depth 2.

    The finding pairs alone chose both, so that the test pairs flatter neither.
    """
    heads.run.some("confirmation", _DEPTH_2, depth=2)
    heads.lead()
    what = f"{heads.best(1)[0]}'s effect at depth 1, minus {heads.best(2)[0]}'s at depth 2"
    return Check(what, heads.effect().minus(heads.effect(depth=2)), 0)


@worked.table("worked", each=lambda groups: zip(groups, groups, strict=True), cost=0.1)
def one_pair(depth: int, study: Sums, heads: CarryHeads) -> DataFrame:
    """Return what each leading head looks at, on one sum with a carry and on its twin without."""
    (pair,) = study.pairs("test", 1, depth)
    return pd.concat(
        addition.on_the_digits(study.model, problem, heads.ranked(depth)[:_LEADERS]).assign(panel=panel, depth=depth)
        for panel, problem in (("with a carry", pair.source), ("with no carry", pair.base))
    )


@worked.figure
def where_the_lead_looks(run: Record, lead: str) -> Figure:
    rows = run.some("worked", depth=1, head=lead).reset_index(drop=True)
    return Figure(
        "worked-sum", f"Where {lead} looks", f"{_READING} These are single test sums.", rows, addition.sum_picture(rows)
    )


@worked.figure
def one_head_at_a_time(heads: CarryHeads, worked: DataFrame) -> Figure:
    def effect(head: str, depth: int) -> str:
        rows = heads.tested(head, depth)
        note = "test" if head in heads.reliable(depth) else "test, not reliable"
        if rows.empty:
            rows = heads.searched(depth).query("part == @head")
            note = "finding"
        return f"Effect: {heads.size(rows)}, N = {len(rows)} ({note})"

    heads.require_able()
    rows = worked.assign(choice=worked["head"] + " at depth " + worked["depth"].astype(str)).reset_index(drop=True)
    headings = {row.choice: effect(row.head, row.depth) for row in rows.drop_duplicates("choice").itertuples()}
    chosen = alt.param("chosen", rows["choice"][0], alt.binding_select(options=list(headings), name="Head "))
    title = alt.TitleParams(
        alt.ExprRef(f"{json.dumps(headings)}[chosen]"), anchor="start", fontSize=12, fontWeight="normal"
    )
    chart = (
        addition.sum_picture(rows)
        .transform_filter("datum.choice == chosen")
        .properties(title=title, params=[chosen.param])
    )
    caption = f"Click a boxed cell of the map, or choose a head here. {_READING} One test pair for each depth."
    return Figure("maps-detail", "One head at a time", caption, rows, chart)
