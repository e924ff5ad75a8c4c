"""The figures of the repairs: accuracy by length and by chain, what each repair is told, and the kinds of mistake."""

from __future__ import annotations

import json
from collections.abc import Iterator

import pandas as pd

from carrylens.addition.arithmetic.mistakes import KINDS
from carrylens.addition.evidence.digits import kinds_after_shuffling, kinds_of
from carrylens.addition.figures.first_digits import by_kind
from carrylens.addition.repair.settings import REPAIRS, TOLD
from carrylens.report.drawing import BLUE, GREEN, GREY, ORANGE, PINK, Figure, curves, sample_sizes, side_by_side
from carrylens.study.intervals import paired, proportion, summarise
from carrylens.study.record import Record

IDEAL = "ideal one-column adder"
UNTOUCHED = "untouched"
_SHADES = {UNTOUCHED: "#222222", "paper": ORANGE, "redirect": PINK, "guided": BLUE, "blind": GREEN, IDEAL: GREY}
_DEEPEST_SHOWN = 4


def repair_figures(record: Record) -> Iterator[Figure]:
    if (rows := record.rows("answers")).empty:
        return
    yield lengths_figure(rows)
    if not (plans := record.rows("plans")).empty:
        yield _ladder(_with_ideal(rows), plans)
    yield _by_chain(_with_ideal(rows))
    if not record.rows("chains", repair="redirect").empty:
        yield _deep_chains(record.rows("chains"))
    if not (wrong := record.rows("answers", repair="none", correct=False)).empty:
        yield _mistakes_figure(wrong)


def _with_ideal(rows: pd.DataFrame) -> pd.DataFrame:
    """An adder that looks one column ahead is right exactly when no carry travels farther."""
    once = rows[rows["repair"] == rows["repair"].iloc[0]]
    ideal = once.assign(repair=IDEAL, correct=once["deepest_chain"] < 2, fallbacks=0)
    return pd.concat([rows, ideal]).replace({"repair": {"none": UNTOUCHED}})


def lengths_figure(rows: pd.DataFrame, problems: str = "uniform problems that no calibration saw") -> Figure:
    table = summarise(_with_ideal(rows).rename(columns={"length": "digits"}), ["repair", "digits"], "correct")
    caption = (
        f"Free greedy decoding, exact match with the answer's end, on {problems}. "
        f"{sample_sizes(table, 'test problems')} at each length, the same for every line. The paper's Figure 7."
    )
    chart = curves(table, "digits", "repair", "whole answers right", log_x=True, fixed=_SHADES)
    return Figure("lengths", "Accuracy by length", caption, table, chart)


def _ladder(rows: pd.DataFrame, plans: pd.DataFrame) -> Figure:
    about = {row.repair: (row.told, row.heads, row.fitted) for row in plans.itertuples()}
    about |= {UNTOUCHED: (TOLD["none"], 0, 0), IDEAL: ("no model: it adds perfectly, but sees one column ahead", 0, 0)}
    table = pd.DataFrame(
        {"repair": name, **dict(zip(("told", "heads", "numbers fitted"), about[name], strict=True))}
        | {f"{n} digits": proportion(correct).percent() for n, correct in part.groupby("length")["correct"]}
        for name, part in rows.groupby("repair", sort=False)
    )
    paper = rows[rows["repair"] == "paper"]
    isolating = plans[plans["isolate"] & plans["repair"].isin(REPAIRS)]
    caption = ""
    if not paper.empty:
        caption += (
            f"In {(paper['fallbacks'] > 0).sum()} of {len(paper)} problems the paper's repair met a depth that has no "
            "heads of its own, and used those of the nearest shallower one."
        )
    if not isolating.empty:
        caption += (
            f" Beside their pointed heads, {' and '.join(isolating['repair'])} hide every digit from all other tokens "
            "in every head, so that digits travel by the pointers alone."
        )
    if any(json.loads(plan).get("stacked") for plan in isolating["plan"]):
        caption += " They also give all digits of a number one position, so that length cannot matter."
    if "blind" in about:
        caption += (
            " blind first asks the model, with one extra token for each column and one more, which columns sum to 9 "
            "and whether the sum overflows; code outside the model lines up the columns, counts the position, skips "
            "over those columns and picks each step's role."
        )
    return Figure("ladder", "The ladder: what each repair is told", caption, table)


def _by_chain(rows: pd.DataFrame) -> Figure:
    rows = rows.assign(deepest_chain=rows["deepest_chain"].clip(1, _DEEPEST_SHOWN))
    lengths = sorted({min(rows["length"].unique(), key=lambda n: abs(n - wanted)) for wanted in (5, 20)})
    table = summarise(
        rows.sort_values("deepest_chain", kind="stable"), ["length", "repair", "deepest_chain"], "correct"
    )
    panels = [
        curves(table[table["length"] == n], "deepest_chain", "repair", f"right at {n} digits", width=340, fixed=_SHADES)
        for n in lengths
    ]
    caption = (
        f"By the farthest that a problem's carries travel: 1 includes no carry, and {_DEEPEST_SHOWN} anything deeper. "
        f"{sample_sizes(table[table['length'].isin(lengths)], 'test problems')} at each point."
    )
    return Figure("chains", "Accuracy by deepest chain", caption, table, side_by_side(*panels))


def _deep_chains(rows: pd.DataFrame) -> Figure:
    name = rows["kind"].iloc[0][2:]
    width = rows["length"].iloc[0]
    rows = rows.assign(kind=rows["kind"].str[:2]).replace({"repair": {"none": UNTOUCHED}})
    table, chart = by_kind(rows, "repair", rule=0.5)
    gain = paired(*(rows[rows["repair"] == repair]["first_digit"] for repair in ("redirect", UNTOUCHED)))
    caption = (
        f"CC{name} and OC{name} problems of {width} digits. Pointing the depth-1 heads at the deciding column, without "
        f"telling them whether it carries, changes the mean by {gain.points()}, N = {gain.n}."
    )
    return Figure("redirect", "A deep chain's first digit", caption, table, chart)


def _mistakes_figure(rows: pd.DataFrame) -> Figure:
    rows = rows.assign(mistake=kinds_of(rows), shuffled_mistake=kinds_after_shuffling(rows))
    nulls = {f"{kind} after shuffling": kind for kind in ("misalignment", "copying")}
    parts = [rows.assign(mistake=kind, it=rows["mistake"] == kind) for kind in KINDS]
    parts += [rows.assign(mistake=null, it=rows["shuffled_mistake"] == kind) for null, kind in nulls.items()]
    table = summarise(pd.concat(parts).rename(columns={"length": "digits"}), ["mistake", "digits"], "it")
    caption = (
        "The untouched model's mistakes, judged from their text at the first wrong digit. A missing or an extra carry "
        "is the digit with its carry the other way. Copying is three digits in a row of an operand itself, and a "
        "misalignment three that a shifted operand would give, so a slip of one column goes unseen. A wrong length "
        "stops early or runs on, and no number is other text. Grey is how often a rule seems to explain another "
        f"problem's wrong digits. {sample_sizes(table, 'wrong answers to test problems')} at each length. The paper's "
        "Figure 18."
    )
    shades = dict(zip(nulls, (GREY, "#c3c9d0"), strict=True))
    chart = curves(table, "digits", "mistake", "share of mistakes", log_x=True, fixed=shades)
    return Figure("mistakes", "Kinds of mistake", caption, table, chart)
