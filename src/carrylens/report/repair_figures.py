"""The figures of the paper's section 4: accuracy by length, the ladder of repairs, controls, and mistakes."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from carrylens.arithmetic.mistakes import KINDS
from carrylens.repair.settings import CONTROLS, REPAIRS, TOLD
from carrylens.report.carry_figures import by_kind
from carrylens.report.drawing import BLUE, GREEN, GREY, ORANGE, PINK, RED, Figure, curves, dots, sample_sizes
from carrylens.study.folder import Record
from carrylens.study.intervals import paired, proportion, summarise

IDEAL, UNTOUCHED = "ideal one-column adder", "untouched"
_SHADES = {UNTOUCHED: "#222222", "paper": ORANGE, "redirect": PINK, "guided": BLUE, "blind": GREEN, IDEAL: GREY}
_DEEPEST_SHOWN = 4


def repair_figures(record: Record, op: str) -> Iterator[Figure]:
    if (rows := record.rows("answers", op)).empty:
        return
    yield lengths_figure(rows)
    yield _ladder(_with_ideal(rows), record.rows("plans", op))
    yield _by_chain(_with_ideal(rows))
    if not (chains := record.rows("chains", op)).empty:
        yield _deep_chains(chains)
    if not (controls := record.rows("controls", op)).empty:
        yield _controls(controls, record.manifest["sizes"]["control_share"])
    if not (wrong := record.rows("answers", op, repair="none", correct=False)).empty:
        yield _mistakes(wrong)


def _with_ideal(rows: pd.DataFrame) -> pd.DataFrame:
    """An adder that looks one column ahead is right exactly when no carry travels farther."""
    once = rows[rows["repair"] == rows["repair"].iloc[0]]
    ideal = once.assign(repair=IDEAL, correct=once["deepest_chain"] < 2, fallbacks=0)
    return pd.concat([rows, ideal]).replace({"repair": {"none": UNTOUCHED}})


def lengths_figure(rows: pd.DataFrame, problems: str = "uniform problems that no calibration saw") -> Figure:
    table = summarise(_with_ideal(rows).rename(columns={"length": "digits"}), ["repair", "digits"], "correct")
    caption = (
        f"Free greedy decoding, exact match with the answer's end, on {problems}. "
        f"{sample_sizes(table, 'problems')} at each length, the same for every line. The paper's Figure 7."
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
    paper, isolating = rows[rows["repair"] == "paper"], plans[plans["isolate"] & plans["repair"].isin(REPAIRS)]
    caption = (
        f"In {(paper['fallbacks'] > 0).sum()} of {len(paper)} problems the paper's repair met a depth that was not "
        "traced, and used the heads of the nearest shallower one."
        + f" Beside their pointed heads, {' and '.join(isolating['repair'])} hide every digit from all other tokens in "
        "every head, so that digits travel by the pointers alone."
        * (not isolating.empty)
        + " blind first asks the model, with one extra token for each column and one more, which columns sum to 9 and "
        "whether the sum overflows; outside the model it only skips over those columns." * ("blind" in about)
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
        f"{sample_sizes(table[table['length'].isin(lengths)], 'problems')} at each point."
    )
    return Figure("chains", "Accuracy by deepest chain", caption, table, alt.hconcat(*panels, spacing=30))


def _deep_chains(rows: pd.DataFrame) -> Figure:
    name, width = rows["kind"].iloc[0][2:], rows["length"].iloc[0]
    rows = rows.assign(kind=rows["kind"].str[:2]).replace({"repair": {"none": UNTOUCHED}})
    table, chart = by_kind(rows, "repair", rule=0.5)
    gain = paired(*(rows[rows["repair"] == repair]["first_digit"] for repair in ("redirect", UNTOUCHED)))
    caption = (
        f"CC{name} and OC{name} problems of {width} digits. Pointing the depth-1 heads at the deciding column, without "
        f"telling them whether it carries, changes the mean by {gain.points()}, N = {gain.n}."
    )
    return Figure("redirect", "A deep chain's first digit", caption, table, chart)


def _controls(rows: pd.DataFrame, share: float) -> Figure:
    names = {"none": UNTOUCHED, CONTROLS[0]: "paper with shuffled carries"}
    names |= {"right columns": "a guided fit", CONTROLS[1]: "the same fit at wrong columns"}
    names |= {CONTROLS[2]: "the same fit with no pointers"}
    rows = rows.assign(role=rows["repair"].map(lambda name: "control" if name in CONTROLS else "repair, or none"))
    table = summarise(rows.replace({"repair": names}), ["repair", "role"], "correct")
    caption = (
        f"Sums of {rows['length'].iloc[0]} digits; {sample_sizes(table, 'problems')}. Wrong pointers go to random "
        "other columns. The fit without pointers may rescale the heads' own attention, and sees every digit. "
        f"Each of these fits had {share:.0%} of a calibration's problems and steps."
    )
    chart = dots(table, "repair", "role", "whole answers right", fixed={"control": RED, "repair, or none": BLUE})
    return Figure("controls", "Controls", caption, table, chart)


def _mistakes(rows: pd.DataFrame) -> Figure:
    null = "misalignment after shuffling"
    parts = [rows.assign(mistake=kind, it=rows["mistake"] == kind) for kind in KINDS]
    parts.append(rows.assign(mistake=null, it=rows["shuffled_mistake"] == "misalignment"))
    table = summarise(pd.concat(parts).rename(columns={"length": "digits"}), ["mistake", "digits"], "it")
    caption = (
        "The untouched model's mistakes, judged at the first wrong digit. Grey is how often a shifted operand seems "
        f"to explain another problem's wrong digits. {sample_sizes(table, 'wrong answers')} at each length. The "
        "paper's Figure 18."
    )
    chart = curves(table, "digits", "mistake", "share of mistakes", log_x=True, fixed={null: GREY})
    return Figure("mistakes", "Kinds of mistake", caption, table, chart)
