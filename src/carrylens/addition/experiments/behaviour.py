"""Does the model get the first digit's carry right, at each depth? (The paper's Figure 2.)

Its table decides whether a study goes on.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    NoEvidence,
    Problem,
    Record,
    addition,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import CarryHeads, Sums

experiment = Experiment("behaviour", "Behaviour", "How well does it carry?", is_core=True)
tokens = Experiment("tokens", "Tokens", "Are carries inside a token easier?")
# Depth 1 decides whether the study goes on, and is cheap.
_LEAST_AT_DEPTH_1 = 64
_DEEP = 4
# The fewest columns that hold a deep chain, and so the width that a model is likeliest to align.
_WIDTH = _DEEP + 1
_DEEP_FLAGS = f"--depths 1 2 {_DEEP}, with a new --out"
# A digit that is right but for the carry shows that the model read the right column.
_ALIGNED = "first_digit or flipped"
_INSIDE = "inside the first token"
_ACROSS = "from the second token"


def _at_each_depth(study: Sums, behaviour_depths: list[int], problems: int) -> Iterator[tuple[Any, ...]]:
    for depth in behaviour_depths:
        yield f"{study.operation}-{depth}", study.problems(depth, max(problems, _LEAST_AT_DEPTH_1 if depth == 1 else 0))


def _at_one_width(study: Sums, fixed_problems: int) -> Iterator[tuple[Any, ...]]:
    if fixed_problems and study.op == "+":
        for depth in (1, _DEEP):
            yield depth, study.problems(depth, fixed_problems, width=_WIDTH)


@experiment.table("fixed_width", each=_at_one_width)
@experiment.table(
    "behaviour",
    each=_at_each_depth,
    method="No result was measured on a problem that had played a part in a search or a fit. "
    "First digits were scored at depths {behaviour_depths}, on as many sums with a carry as without.",
)
def first_digits(sums: list[Problem], study: Sums) -> DataFrame:
    return addition.first_digits(study.model, sums)


@experiment.finding
def accuracy(run: Record, heads: CarryHeads, behaviour: DataFrame) -> Iterator[str | Finding]:
    if not heads.is_able:
        yield Finding("This model cannot add reliably with this prompt, so there is no carry to trace.", weight=9)
        yield (
            "On the easiest problems, where the carry comes from the next column, its first digit is right in "
            f"{heads.skill.percent()} of {heads.skill.n}; ignoring the carry would give 50%. No carry heads are "
            "reported, since the best of hundreds of heads would be noise. Try --shots 3, or another model."
        )
    for sentence in run.manifest.prompting.doubts(behaviour.query("depth == 1")["p_digits"].mean()):
        yield Finding(sentence, doubt=3)
    heads.require_able()
    right = {depth: Estimate.proportion(own) for depth, own in behaviour.groupby("depth")["first_digit"]}
    sentence = f"The first digit is right in {right[1].percent()} of sums whose carry is decided in the next column"
    if depth := next((depth for depth, found in right.items() if found.low <= 0.5), None):
        columns = behaviour.loc[behaviour["depth"] == depth, "width"].max()
        sentence += f". At depth {depth} that is {right[depth].percent()}, not clearly above the 50% of a guess. "
        sentence += f"Those sums have {columns} columns, so their width may be at fault as well"
    elif len(right) > 1:
        sentence += f", and in {right[max(right)].percent()} at depth {max(right)}, the deepest tried"
    yield Finding(sentence + ".", right[1])


@experiment.figure
def by_depth(behaviour: DataFrame) -> Figure:
    return addition.behaviour_figure(behaviour)


@experiment.figure
def by_depth_alone(fixed_width: DataFrame) -> Figure:
    digits = {"right": "first_digit", "a carry mistake": "flipped", "another mistake": f"not ({_ALIGNED})"}
    rows = pd.concat(fixed_width.assign(digit=name, it=fixed_width.eval(test)) for name, test in digits.items())
    table = summarise(rows.assign(depth=rows["depth"].map("depth {}".format)), ["depth", "digit"], "it")
    caption = (
        f"Longer sums go wrong for other reasons than the carry, so these all have {_WIDTH} columns. A carry "
        f"mistake is the digit with its carry the other way. {sample_sizes(table, 'test problems')}, half of them CC."
    )
    chart = dots(table, "depth", "digit", "share of first digits", fixed={"another mistake": "grey"})
    return Figure("fixed-width", "Depth alone, at one width", caption, table, chart)


@experiment.claim(
    "depth",
    "Carrying fails with depth",
    "Section 3.1 and Table 1. Mistral-7B: 99.21% on CC1, 29.99% on CC4",
    "fixed-width",
)
def fails_with_depth(run: Record, bar: float = 0.1) -> Check:
    """At five columns, carry mistakes are over {bar:points} commoner at depth 4 than at depth 1, among first digits
    that are right but for the carry. It applies if most are.
    """
    run.heads.require_able()
    mistakes = {}
    for depth, rows in run.some("fixed_width", _DEEP_FLAGS).groupby("depth"):
        if rows.eval(_ALIGNED).mean() <= 0.5:
            raise DoesNotApply(f"At {_WIDTH} columns, most first digits are wrong by more than a carry.")
        mistakes[depth] = Estimate.proportion(rows.query(_ALIGNED)["flipped"])
    what = f"Carry mistakes at depth {_DEEP} minus those at depth 1, at {_WIDTH} columns, among digits that are right "
    return Check(what + "but for the carry", mistakes[_DEEP].minus(mistakes[1]), bar)


@experiment.claim(
    "lean",
    "When unsure, the model leans to CC or to OC",
    "Section 3.3. Mistral-7B: 29.99% on CC4, 80.24% on OC4",
    "fixed-width",
)
def leans(run: Record, bar: float = 0.1, sure: float = 0.8) -> Check:
    """At five columns and depth 4, CC and OC accuracy differ by over {bar:points}, either way. It does not apply if
    both exceed {sure:.0%}.

    On a sum too long for it a model writes neither digit, which would pass for having no lean. So only digits that are
    right but for the carry count.
    """
    run.heads.require_able()
    torn = run.some("fixed_width", _DEEP_FLAGS, depth=_DEEP).query(_ALIGNED)
    right = {kind: Estimate.proportion(own) for kind, own in torn.groupby("kind")["first_digit"]}
    if len(right) < 2:
        raise NoEvidence("This run has no deep problems of each kind whose digit is right but for the carry.")
    if min(each.low for each in right.values()) > sure:
        raise DoesNotApply(f"The model is not unsure: over {sure:.0%} of both kinds are right at depth {_DEEP}.")
    worse, better = sorted(right, key=right.__getitem__)
    gap = right[better].minus(right[worse])
    what = (
        f"{better} minus {worse} accuracy at depth {_DEEP} and {_WIDTH} columns, among digits that are right but for "
        "the carry"
    )
    # Either direction would do, so the claim fails only if the gap is small both ways.
    return Check(what, gap._replace(high=max(gap.high, -gap.low)), bar)


@experiment.json
def can_add(heads: Heads) -> dict[str, bool]:
    return {"can_add": heads.is_able}


def _by_place_of_the_carry(study: Sums, problems: int) -> Iterator[tuple[Any, ...]]:
    """Where a token holds several digits, a carry may stay inside it, or cross to the next token."""
    if study.group > 1:
        for carry, place in {"none": None, _INSIDE: study.group - 1, _ACROSS: study.group}.items():
            yield place or 0, carry, study.single_carries(place, 4 * problems)


@tokens.table("tokens", each=_by_place_of_the_carry)
def first_tokens(carry: str, sums: list[Problem], study: Sums) -> DataFrame:
    return addition.first_digits(study.model, sums).assign(carry=carry)


@tokens.finding
def inside_and_across(tokens: DataFrame) -> str:
    right = {carry: Estimate.proportion(own).percent() for carry, own in tokens.groupby("carry")["first_digit"]}
    return (
        f"A column here is a token of {len(tokens['x'].iloc[0]) // 2} digits. The answer's first token "
        f"is right in {right[_INSIDE]} of sums with a carry inside it, {right[_ACROSS]} with one from the next "
        f"token, and {right['none']} with none. No sampled sum overflows, since that could shift every token."
    )


@tokens.figure
def by_carry(tokens: DataFrame) -> Figure:
    table = summarise(tokens, ["carry"], "first_digit")
    caption = (
        "Sums of two tokens with one carry or none, by where that carry comes from. "
        f"{sample_sizes(table, 'test problems')} of each kind."
    )
    return Figure(
        "tokens",
        "Carries inside a token and across tokens",
        caption,
        table,
        dots(table, "carry", None, "first token right"),
    )
