"""How far does the model add, untouched and repaired, and how does it fail? (Section 4: Figures 7 and 18, Table 2.)

Each repair is calibrated, and then the same test problems are decoded under all of them.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from math import ceil
from typing import Any

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Heads,
    NoEvidence,
    NotMeasured,
    Plan,
    Problem,
    Record,
    addition,
    curves,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

_FITTED = ("guided", "blind")
_SHORT = 5
_LONG = 10
_LONGEST_REPAIRED = 20
_VERY_LONG = 40
_OF_A_CARRY = ("missing carry", "extra carry")
_DEEPEST_SHOWN = 4


def _repairs(study: Sums) -> list[str]:
    fitted = [name for name in _FITTED if name in study.plans or "fits" in study.parts]
    return ["paper", "redirect", *fitted] if study.op == "+" else ["paper"]


def _calibrations(study: Sums) -> dict[str, Any]:
    """Return what the plans depend on. A study brings its own operation and depths."""
    settings = {name: value for name, value in asdict(study.fitting).items() if name not in ("op", "depths")}
    digests = {
        name: hashlib.sha256(json.dumps(plan.to_json()).encode()).hexdigest()[:16] for name, plan in study.plans.items()
    }
    return {"calibration": settings} | {f"{name} plan": digests.get(name) for name in _repairs(study)}


experiment = Experiment(
    "repairs",
    "Repair",
    "Can long sums be repaired?",
    needs_skill=True,
    is_core=True,
    parts={
        "repairs": "accuracy by length, the kinds of mistake, and the paper and redirect repairs",
        "fits": "fitting the guided and blind repairs",
    },
    sizes=_calibrations,
)


def _among(*names: str) -> Callable[[Sums], list[tuple[str, str]]]:
    return lambda study: [(f"{study.operation}-{name}", name) for name in _repairs(study) if name in names]


@experiment.table("plans", each=_among("guided"), cost=45)
@experiment.table("plans", each=_among("paper", "redirect"), cost=0.5)
def calibrated(name: Any, study: Sums, heads: Heads) -> DataFrame:
    """Return the user's plan for that repair, or else calibrate one."""
    given = study.plans.get(name)
    return (given if given and given.op == study.op else study.calibrator(heads).plan(name, study.advance)).as_row(name)


@experiment.table("plans", each=_among("blind"), cost=9)
def with_questions(name: str, study: Sums, heads: Heads, plans: DataFrame) -> DataFrame:
    if not (guided := Plan.in_rows(plans).get("guided")):
        raise NoEvidence("The guided repair could not be calibrated on this model.")
    return (study.plans.get(name) or study.calibrator(heads).blind(guided, study.advance)).as_row(name)


def _each_length(study: Sums, lengths: dict[Any, int]) -> Iterator[tuple[Any, ...]]:
    repairs = _repairs(study)
    for width, count in {ceil(int(digits) / study.group): count for digits, count in lengths.items()}.items():
        sums = study.uniform(width * study.group, count)
        # The fitted repairs have units of their own, so that a folder can gain them.
        for key, names in {"": ["none", *repairs[:2]], **{f"-{name}": [name] for name in repairs[2:]}}.items():
            yield from ((*case, names) for case in study.in_units(f"{study.operation}{key}-{width}", sums))


def _deep_chains(study: Sums, side_problems: int) -> Iterator[tuple[Any, ...]]:
    if study.op == "+":
        yield from study.in_units("add", study.problems(4, side_problems, width=5))


def _plans(run: Record, names: Sequence[str]) -> dict[str, Plan | None]:
    plans = {"none": None, **Plan.in_rows(run.rows("plans"))}
    return {name: plans[name] for name in names if name in plans}


@experiment.table(
    each=_each_length,
    cost=2.5,
    method="Whole answers were decoded greedily on uniform sums. A repair's interval leaves out the choice of heads.",
)
def answers(sums: list[Problem], names: list[str], study: Sums, run: Record) -> DataFrame:
    return study.answers(sums, _plans(run, names), with_mistakes=True)


@experiment.table(each=_deep_chains, cost=2.5, part="chains")
def chains(sums: list[Problem], study: Sums, run: Record) -> DataFrame:
    return study.answers(sums, _plans(run, ["none", "paper", "redirect"]))


@experiment.file
def plan_files(run: Record) -> dict[str, str]:
    return {
        f"plans/{name}{suffix}.json": plan.to_text()
        for op, suffix in (("+", ""), ("-", "-subtraction"))
        for name, plan in Plan.in_rows(run.of(op=op).rows("plans")).items()
        if name == plan.repair
    }


def _nearest(answers: DataFrame, digits: int) -> int:
    return min(sorted(answers["length"].unique()), key=lambda length: abs(length - digits))


@experiment.finding
def gains(answers: DataFrame) -> Iterator[str]:
    correct = dict(list(answers.groupby(["repair", "length"])["correct"]))
    short = _nearest(answers, _SHORT)
    untouched = correct["none", short]
    gain = {
        name: Estimate.paired(after, untouched).points() for (name, length), after in correct.items() if length == short
    }
    sentence = f"Untouched, the model gets {Estimate.proportion(untouched).percent()} of {short}-digit sums right."
    if {"paper", "redirect"} <= gain.keys():
        sentence += (
            f" The paper's repair, told every carry, changes that by {gain['paper']}; redirect, told only where to "
            f"look, by {gain['redirect']}. A repair's interval is of this run's sums, and leaves out the choice "
            "of heads."
        )
    yield sentence
    if fitted := [name for name in _FITTED if name in gain]:
        for length in sorted({_nearest(answers, _LONGEST_REPAIRED), answers["length"].max()}):
            scores = " and ".join(f"{name} {Estimate.proportion(correct[name, length]).percent()}" for name in fitted)
            yield f"At {length} digits the untouched model scores {correct['none', length].mean():.0%}, {scores}."


@experiment.figure
def by_length(answers: DataFrame) -> Figure:
    return addition.lengths_figure(answers)


@experiment.figure
def what_each_is_told(answers: DataFrame, plans: DataFrame) -> Figure:
    scores = addition.lengths_figure(answers).table
    scores = scores.assign(cell=[Estimate(*row[-4:]).percent() for row in scores.itertuples()])
    table = (
        scores.pivot(index="repair", columns="digits", values="cell")
        .add_suffix(" digits")
        .loc[scores["repair"].unique()]
    )
    about = plans.set_index("repair")[["told", "heads", "fitted"]].reindex(table.index)
    caption = "The ideal adder is no model: it adds perfectly, but sees only one column ahead."
    if len(paper := answers.query("repair == 'paper'")):
        caption += (
            f" In {(paper['fallbacks'] > 0).sum()} of {len(paper)} problems the paper's repair met a depth that has no "
            "heads of its own, and used those of the nearest shallower one."
        )
    if isolating := {name: plan for name, plan in Plan.in_rows(plans).items() if plan.isolate and name in _FITTED}:
        caption += (
            f" Beside their pointed heads, {' and '.join(isolating)} hide every digit from all other tokens "
            "in every head, so that digits travel by the pointers alone."
        )
    if any(plan.stacked for plan in isolating.values()):
        caption += " They also give all digits of a number one position, so that length cannot matter."
    if "blind" in about.index:
        caption += (
            " blind first asks the model, with one extra token for each column and one more, which columns sum to 9 "
            "and whether the sum overflows; code outside the model lines up the columns, counts the position, skips "
            "over those columns and picks each step's role."
        )
    table = (
        about.fillna({"told": "nothing"})
        .fillna(0)
        .convert_dtypes()
        .rename(columns={"fitted": "numbers fitted"})
        .join(table)
    )
    return Figure("told", "What each repair is told", caption, table.reset_index())


@experiment.figure
def by_deepest_chain(answers: DataFrame) -> Figure:
    rows = answers.assign(deepest_chain=answers["deepest_chain"].clip(1, _DEEPEST_SHOWN)).sort_values(
        "deepest_chain", kind="stable"
    )
    lengths = sorted({_nearest(answers, digits) for digits in (_SHORT, _LONGEST_REPAIRED)})
    drawn = [addition.lengths_figure(rows[rows["length"] == length], by="deepest_chain") for length in lengths]
    table = pd.concat(each.table.assign(length=length) for each, length in zip(drawn, lengths, strict=True))
    panels = [
        each.chart.properties(width=280, title=f"{length} digits") for each, length in zip(drawn, lengths, strict=True)
    ]
    caption = (
        f"By the farthest that a problem's carries travel: 1 includes no carry, and {_DEEPEST_SHOWN} anything deeper. "
        f"{sample_sizes(table, 'test problems')} at each point."
    )
    return Figure("chains", "Accuracy by deepest chain", caption, table, alt.hconcat(*panels, spacing=30))


@experiment.figure
def on_a_deep_chain(run: Record, chains: DataFrame) -> Figure:
    gain = Estimate.paired(*(run.some("chains", repair=repair)["first_digit"] for repair in ("redirect", "none")))
    caption = (
        f"Problems of depth {chains['kind'].iloc[0][2:]} and {chains['length'].iloc[0]} digits. Pointing the depth-1 "
        f"heads at the deciding column, without telling them whether it carries, changes the mean by {gain.points()}."
    )
    rows = chains.assign(kind=chains["kind"].str[:2]).replace({"repair": {"none": "untouched"}})
    return addition.by_kind("redirect", "A deep chain's first digit", caption, rows, "repair", rule=0.5)


@experiment.figure
def kinds_of_mistake(run: Record) -> Figure:
    rows = addition.with_mistakes(run.some("answers", repair="none", correct=False)).eval("digits = length")
    nulls = {f"{kind} after shuffling": kind for kind in ("misalignment", "copying")}
    kinds = [rows.assign(mistake=kind, it=rows["mistake"] == kind) for kind in sorted(set(rows["mistake"]))]
    kinds += [rows.assign(mistake=null, it=rows["shuffled_mistake"] == kind) for null, kind in nulls.items()]
    table = summarise(pd.concat(kinds), ["mistake", "digits"], "it")
    caption = (
        "The untouched model's mistakes, judged from their text at the first wrong numeral. A missing or an extra "
        "carry is the numeral with its carry the other way. Copying is three numerals in a row of an operand itself, "
        "and a misalignment three that a shifted operand would give, so a slip of one column goes unseen. A wrong "
        "length stops early or runs on, and no number is other text. Grey is how often a rule seems to explain another "
        f"problem's wrong answer. {sample_sizes(table, 'wrong answers to test problems')} at each length. The paper's "
        "Figure 18."
    )
    chart = curves(
        table,
        "digits",
        "mistake",
        "share of mistakes",
        log_x=True,
        fixed=dict(zip(nulls, ("grey", "#c3c9d0"), strict=True)),
    )
    return Figure("mistakes", "Kinds of mistake", caption, table, chart)


def _between(run: Record, shortest: int, longest: int, repair: str = "none") -> DataFrame:
    if (rows := run.some("answers").query("@shortest <= length <= @longest")).empty:
        raise NotMeasured(
            f"This run has no sums of {shortest} to {longest} digits. To measure that, give --lengths with "
            f"{max(_SHORT, shortest)} among them, and a new --out."
        )
    if repair == "paper":
        heads: Any = run.heads
        heads.lead()
        if (plan := Plan.in_rows(run.rows("plans")).get("paper")) and not run.manifest.sizes.get("paper plan"):
            heads.require_reliable(map(str, plan.heads), "repair")
        run.some("answers", repair=repair)
    return rows[rows["repair"] == repair]


def _gains_and_carry_mistakes(run: Record, lengths: Sequence[int]) -> DataFrame:
    """Return what the paper's repair gains on each sum. A seed that found no head to edit gains nothing."""
    rows = run.some("answers").query("length in @lengths")
    before, after = (rows[rows["repair"] == name] for name in ("none", "paper"))
    gain = 0 if after.empty else after["correct"].to_numpy(float) - before["correct"].to_numpy(float)
    return DataFrame({"gain": gain, "carry_mistake": addition.with_mistakes(before)["mistake"].isin(_OF_A_CARRY)})


@experiment.claim(
    "repair",
    "The paper's repair helps where carries are what fails",
    "Section 4.2. Mistral-7B: from 2.98% to 38.21% at 20 digits, which is 36% of its mistakes",
)
def repair_helps(run: Record, bar: float = 1 / 3, of_the_sums: float = 0.1, of_the_mistakes: float = 1 / 3) -> Check:
    """It gains more answers than {bar:.0%} of the sums with a carry mistake, at the lengths from 5 to 20 digits where
    those are {of_the_sums:.0%} of the sums and {of_the_mistakes:.0%} of the mistakes. With other seeds, the interval is
    over their choices of heads.
    """
    run.heads.lead()
    lengths = [
        length
        for length, own in addition.with_mistakes(_between(run, _SHORT, _LONGEST_REPAIRED)).groupby("length")
        if own["mistake"].isin(_OF_A_CARRY).mean() >= max(of_the_sums, (~own["correct"]).mean() * of_the_mistakes)
    ]
    if not lengths:
        raise DoesNotApply(
            f"The repair mends only carries, and at no length of {_SHORT} to {_LONGEST_REPAIRED} digits are those "
            "what fails."
        )
    _between(run, _SHORT, _LONGEST_REPAIRED, "paper")
    runs = [
        each for each in (run, *run.variants().values()) if set(each.rows("answers").get("length", ())) & set(lengths)
    ]
    seeds = [_gains_and_carry_mistakes(each, lengths) for each in runs]
    pooled = pd.concat(seeds)
    share = Estimate.ratio(pooled["gain"], pooled["carry_mistake"], "The share of sums with a carry mistake")
    heads = "the interval leaves out the choice of heads, which --add robustness would put in"
    if len(seeds) > 1:
        share = share.over_seeds([own["gain"].mean() / pooled["carry_mistake"].mean() for own in seeds])
        heads = "N counts seeds, each of which chose its own heads"
    what = (
        f"Whole answers gained at {' and '.join(map(str, lengths))} digits, as a share of the sums that had a carry "
        f"mistake ({heads})"
    )
    return Check(what, share, bar, is_share=True, no_effect=0)


@experiment.claim(
    "repair-limit",
    "The paper's repair does not mend very long sums",
    "Section 4.2 and Table 2. Mistral-7B: 4.63% at 40 digits, and 0.22% at 60",
)
def has_a_limit(run: Record, bar: float = 0.1) -> Check:
    """Under {bar:.0%} of repaired sums of 40 digits or more are right. It applies only if more than that are right at
    some length from 10 digits on.

    A repair that mends no long sum at all is at floor, where it has no limit to reach.
    """
    longest = Estimate.proportion(_between(run, _VERY_LONG, 1000, "paper")["correct"])
    shorter = _between(run, _LONG, _VERY_LONG - 1, "paper")
    if not any(Estimate.proportion(own).low > bar for _, own in shorter.groupby("length")["correct"]):
        raise DoesNotApply(
            f"Even at {shorter['length'].min()} digits, the repaired model does not clearly get over {bar:.0%} right."
        )
    what = f"Repaired sums of {_VERY_LONG} digits or more that are right"
    return Check(what, longest, bar, above=False, is_share=True, no_effect=max(bar, shorter["correct"].mean()))
