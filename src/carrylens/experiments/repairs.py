"""How far does the model add, untouched and repaired, and how does it fail? (Section 4: Figures 7 and 18, Table 2.)

Each repair is calibrated, and then the same test problems are decoded under all of them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from math import ceil
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from carrylens.arithmetic.mistakes import KINDS
from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import tokens_in
from carrylens.arithmetic.sampling import (
    both_kinds,
    uniform_problems,
)
from carrylens.batching import even_chunks
from carrylens.evidence.claims import Check, Claim, some
from carrylens.evidence.intervals import paired, proportion, summarise
from carrylens.evidence.record import Record
from carrylens.experiments.behaviour import (
    able_rows,
    by_kind,
    can_carry,
    needs_carrying,
)
from carrylens.experiments.heads import (
    CONFIRMED,
    found_heads,
    required_lead,
    top_heads,
    traced_depths,
)
from carrylens.experiments.settings import StudySettings
from carrylens.repair.plan import Plan, plan_text
from carrylens.repair.settings import CONTROLS, REPAIRS, TOLD, Control, Repair
from carrylens.report.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    Figure,
    curves,
    dots,
    sample_sizes,
    side_by_side,
)
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

if TYPE_CHECKING:
    from carrylens.repair.calibration import Calibrator

_CHAIN_DEPTH, _CHAIN_WIDTH = 4, 5
# Short enough for the paper's repair to show a gain that its control could lose.
_CONTROL_LENGTH = 5
_UNIT_TOKENS = 6000
# The fitted controls, after the same fit with its pointers where they belong.
_SHORT_FITS = ("right columns", *CONTROLS[1:])
_FITTED = ("guided", "blind")
_SHORT, _LONG = 5, 10
IDEAL, UNTOUCHED = "ideal one-column adder", "untouched"
_SHADES = {UNTOUCHED: "#222222", "paper": ORANGE, "redirect": PINK, "guided": BLUE, "blind": GREEN, IDEAL: GREY}
_DEEPEST_SHOWN = 4


def sizes(study: StudySettings) -> dict[str, Any]:
    """`lengths` maps digits to a number of sums. A control's fit gets `control_share` of the problems and steps."""
    usual = study.by_preset(
        {3: 48, 5: 48, 10: 32},
        {3: 200, 5: 200, 10: 200, 20: 200, 30: 100, 60: 100},
        dict.fromkeys((*range(3, 21), 30, 40, 50, 60), 9000),
    )
    scope, calibration = study.scope, asdict(study.calibration)
    return {
        "lengths": {n: scope.sums or usual.get(n, max(usual.values())) for n in sorted(scope.lengths or usual)},
        "side_problems": scope.problems or study.by_preset(24, 100, 1000),
        "control_share": study.by_preset(0.15, 0.15, 1.0),
        # A study brings its own operation and depths.
        "calibration": {name: value for name, value in calibration.items() if name not in ("op", "depths")},
    } | {f"{name} plan": _digest(study.plans.get(name)) for name in _repairs(study)}


def _repairs(study: StudySettings) -> list[str]:
    fitted = [name for name in _FITTED if name in study.plans or "fits" in study.parts]
    return ["paper", "redirect", *fitted] if study.op == "+" else ["paper"]


def _digest(plan: Plan | None) -> str | None:
    return None if plan is None else hashlib.sha256(json.dumps(plan.to_json()).encode()).hexdigest()[:16]


@needs_carrying
def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    repairs, seed, op, group = _repairs(study), study.seed, study.op, study.group
    controls = [CONTROLS[0], *_SHORT_FITS] * ("controls" in study.parts and op == "+")
    recording, steps = study.calibration.problems * 35, study.calibration.steps * 170
    costs = {"redirect": 1500, "guided": recording + steps, "blind": steps / 4}
    costs |= dict.fromkeys(_SHORT_FITS, sizes.control_share * (recording + steps))
    for name in repairs + controls:
        cost = 1 if name in study.plans and op == "+" else costs.get(name, 1)
        reads = ("plans", *CONFIRMED) if name in ("blind", "shuffled carries") else CONFIRMED
        run, key = partial(_calibrate, name, study, sizes.control_share), study.unit_key(name.replace(" ", "-"))
        yield Unit("plans", run, key=key, label=f"Calibrating {name}", cost=cost, reads=reads)
    # Lengths are in digits, and are rounded up to whole columns.
    for length, count in {-(-digits // group): count for digits, count in sizes.lengths.items()}.items():
        problems = uniform_problems(length, count, "test", seed, op, group)
        yield from _answer_units("answers", study.unit_key(length), problems, ["none", *repairs[:2]])
        # In units of their own, so that a folder can gain them.
        for name in repairs[2:]:
            yield from _answer_units("answers", study.unit_key(name, length), problems, [name])
    if op == "+":
        problems = both_kinds(_CHAIN_DEPTH, sizes.side_problems, "test", seed, _CHAIN_WIDTH, group=group)
        yield from _answer_units("chains", "add", problems, ["none", "paper", "redirect"])
    if controls:
        problems = uniform_problems(_CONTROL_LENGTH, 2 * sizes.side_problems, "test", seed, group=group)
        yield from _answer_units("controls", "add", problems, ["none", "paper", *controls])


def _stored_plans(record: Record) -> dict[str, Plan]:
    return {row.repair: Plan.from_json(json.loads(row.plan)) for row in record.rows("plans").itertuples()}


def _control(name: str) -> Control | None:
    return name if name in CONTROLS else None


def _calibrate(name: str, study: StudySettings, control_share: float, work: Work) -> pd.DataFrame:
    if name in (*_FITTED, *_SHORT_FITS):
        work.engine.require_fitting()
    if name in study.plans and study.plans[name].op == study.op:
        plan = study.plans[name]
    elif name == "shuffled carries":
        plan = _stored_plans(work.record).get("paper") or _calibrator(work, study).plan("paper")
    elif name == "blind":
        plan = _calibrator(work, study).blind(_stored_plans(work.record)["guided"], work.advance)
    elif name in _SHORT_FITS:
        plan = _calibrator(work, study, control_share).guided(work.advance, _control(name))
    else:
        plan = _calibrator(work, study).plan(cast(Repair, name), work.advance)
    row = {"op": study.op, "repair": name, "told": TOLD[name], "fitted": plan.fitted, "heads": len(plan.heads)}
    return pd.DataFrame([row | {"isolate": plan.isolate, "plan": json.dumps(plan.to_json())}])


def _calibrator(work: Work, study: StudySettings, share: float = 1.0) -> Calibrator:
    """It starts from the heads that the study has found, and takes a `share` of the usual problems and steps."""
    from carrylens.repair.calibration import Calibrator

    heads, usual = {depth: found_heads(work.record, depth) for depth in traced_depths(work.record)}, study.calibration
    problems, steps = ceil(share * usual.problems), ceil(share * usual.steps)
    settings = replace(usual, op=study.op, depths=tuple(heads), problems=problems, steps=steps)
    # A calibrator holds its recordings, so only the latest is kept.
    if work.memo.get("calibration") != settings:
        reliable = top_heads(work.record)
        if study.rules == 1 or (study.force and not reliable[1]):
            reliable = heads
        calibrator = Calibrator(work.engine, settings, work.scratch, heads, reliable)
        work.memo.update(calibration=settings, calibrator=calibrator)
    return work.memo["calibrator"]


def _answer_units(table: str, key: str, problems: Sequence[Problem], names: Sequence[str]) -> Iterator[Unit]:
    def run(chunk: Sequence[Problem], work: Work) -> pd.DataFrame:
        from carrylens.repair.answers import answers
        from carrylens.repair.apply import Treatment

        if {*_FITTED, *_SHORT_FITS}.intersection(names):
            work.engine.require_fitting()
        plans = _stored_plans(work.record)
        treatments = {name: Treatment(plans.get(name), _control(name)) for name in names if name in (*plans, "none")}
        return answers(work.engine, chunk, treatments, stop_early=True, advance=work.advance)

    # An unfitted repair soon goes wrong on a long sum, and is stopped.
    width, tokens = problems[0].width, tokens_in(problems[0])
    cost = tokens + sum(2 * width if name in _FITTED else 2.5 * min(width, 6) for name in names)
    for number, chunk in enumerate(even_chunks(problems, max(1, _UNIT_TOKENS // tokens))):
        yield Unit(
            table,
            partial(run, chunk),
            key=f"{key}-{number}",
            label=f"Decoding {problems[0].digits}-digit problems",
            cost=len(chunk) * cost,
            longest=problems[0],
            reads=("plans",),
        )


def plan_files(record: Record) -> dict[str, str]:
    return {
        f"plans/{name}{suffix}.json": plan_text(plan)
        for op, suffix in (("+", ""), ("-", "-subtraction"))
        for name, plan in _stored_plans(record.of(op=op)).items()
        if name in REPAIRS
    }


def figures(record: Record) -> Iterator[Figure]:
    if (rows := record.rows("answers")).empty:
        return
    yield lengths_figure(rows)
    if not (plans := record.rows("plans")).empty:
        yield _ladder(_with_ideal(rows), plans)
    yield _by_chain(_with_ideal(rows))
    if not record.rows("chains", repair="redirect").empty:
        yield _deep_chains(record.rows("chains"))
    if not (controls := record.rows("controls")).empty:
        yield _controls(controls, record.manifest["sizes"]["control_share"])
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
    paper, isolating = rows[rows["repair"] == "paper"], plans[plans["isolate"] & plans["repair"].isin(REPAIRS)]
    caption = (
        f"In {(paper['fallbacks'] > 0).sum()} of {len(paper)} problems the paper's repair met a depth that has no "
        "heads of its own, and used those of the nearest shallower one."
        * (not paper.empty)
        + f" Beside their pointed heads, {' and '.join(isolating['repair'])} hide every digit from all other tokens in "
        "every head, so that digits travel by the pointers alone."
        * (not isolating.empty)
        + " blind first asks the model, with one extra token for each column and one more, which columns sum to 9 and "
        "whether the sum overflows; code outside the model lines up the columns, counts the position, skips over those "
        "columns and picks each step's role." * ("blind" in about)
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
        f"Sums of {rows['length'].iloc[0]} digits; {sample_sizes(table, 'test problems')}. Wrong pointers go to random "
        "other columns. The fit without pointers may rescale the heads' own attention, and sees every digit. "
        f"Each of these fits had {share:.0%} of a calibration's problems and steps."
    )
    chart = dots(table, "repair", "role", "whole answers right", fixed={"control": RED, "repair, or none": BLUE})
    return Figure("controls", "Controls", caption, table, chart)


def _mistakes_figure(rows: pd.DataFrame) -> Figure:
    null = "misalignment after shuffling"
    parts = [rows.assign(mistake=kind, it=rows["mistake"] == kind) for kind in KINDS]
    parts.append(rows.assign(mistake=null, it=rows["shuffled_mistake"] == "misalignment"))
    table = summarise(pd.concat(parts).rename(columns={"length": "digits"}), ["mistake", "digits"], "it")
    caption = (
        "The untouched model's mistakes, judged at the first wrong digit. A missing or an extra carry is the digit "
        "with its carry the other way. A misalignment is three digits in a row that a shifted operand would give. A "
        "wrong length stops early or runs on, no number is other text, and a column sum is any other wrong digit. "
        "Grey is how often a shifted operand seems "
        f"to explain another problem's wrong digits. {sample_sizes(table, 'wrong answers to test problems')} at each "
        "length. The paper's Figure 18."
    )
    chart = curves(table, "digits", "mistake", "share of mistakes", log_x=True, fixed={null: GREY})
    return Figure("mistakes", "Kinds of mistake", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    rows = record.rows("answers")
    if rows.empty or not can_carry(record):
        return
    correct = dict(list(rows.groupby(["repair", "length"])["correct"]))
    lengths = sorted(rows["length"].unique())
    near = {target: min(lengths, key=lambda length: abs(length - target)) for target in (5, 20)}
    short, untouched = near[5], correct["none", near[5]]
    gains = {name: paired(after, untouched).points() for (name, length), after in correct.items() if length == short}
    sentence = f"Untouched, the model gets {proportion(untouched).percent()} of {short}-digit sums right."
    if {"paper", "redirect"} <= gains.keys():
        sentence += (
            f" The paper's repair, told every carry, changes that by {gains['paper']}; redirect, told only where to "
            f"look, by {gains['redirect']}."
        )
    yield sentence
    fitted = [name for name in ("guided", "blind") if (name, short) in correct]
    for length in sorted({near[20], lengths[-1]}) if fitted else ():
        scores = " and ".join(f"{name} {proportion(correct[name, length]).percent()}" for name in fitted)
        yield f"At {length} digits the untouched model scores {correct['none', length].mean():.0%}, {scores}."


def _repair_helps(record: Record) -> list[Check]:
    able_rows(record, "answers", "repairs")
    required_lead(record)
    return gain_on_long_sums(record)


def gain_on_long_sums(record: Record) -> list[Check]:
    rows = able_rows(record, "answers", "repairs")
    rows = some(rows[rows["length"].between(_LONG, 20)], f"sums of {_LONG} to 20 digits")
    after, before = (
        some(rows[rows["repair"] == name], "repair of the paper's")["correct"] for name in ("paper", "none")
    )
    return [
        Check(
            f"Gain from the paper's repair on sums of {_LONG} to 20 digits", paired(after, before, record.looks), 0.02
        )
    ]


def _mistakes(record: Record) -> list[Check]:
    rows = able_rows(record, "answers", "kinds of mistake", repair="none", correct=False)
    checks = []
    for kind, part, sums in (
        ("missing carry", rows[rows["length"] <= _SHORT], f"sums of up to {_SHORT} digits"),
        ("misalignment", rows[rows["length"] >= _LONG], f"sums of {_LONG} digits or more"),
    ):
        mistakes = some(part, f"mistakes on {sums}")["mistake"]
        rival = max((other for other in KINDS if other != kind), key=list(mistakes).count)
        lead = paired(mistakes == kind, mistakes == rival, record.looks)
        checks.append(Check(f"Share of {kind} minus that of {rival}, among mistakes on {sums}", lead, 0.0))
    return checks


EXPERIMENT = Experiment(
    name="repairs",
    title="Repair",
    question="Can long sums be repaired?",
    parts={
        "repairs": "accuracy by length, the kinds of mistake, and the paper and redirect repairs",
        "fits": "fitting the guided and blind repairs",
        "controls": "the repairs' controls",
    },
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "repair",
            "The paper's repair helps long sums",
            _repair_helps,
            "Mistral-7B: from 2.98% to 38.21% at 20 digits",
            rests_on=("answers/add-1?-*", "answers/add-20-*"),
        ),
        Claim(
            "mistakes",
            "Missing carries dominate short sums, and misalignment long ones",
            _mistakes,
            "Mistral-7B: a chart, and no figure",
            "mistakes",
            rests_on=("answers/add-[0-9]*",),
        ),
    ),
    files=plan_files,
)
