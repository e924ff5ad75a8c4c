"""The units of the paper's section 4: calibrate each repair, then decode the same test problems under all of them."""

import json
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import cast

import pandas as pd

from carrylens.arithmetic.problem import Op, Problem
from carrylens.arithmetic.sampling import both_kinds, uniform_problems
from carrylens.experiments.lengths import answers
from carrylens.progress import Advance
from carrylens.repair.apply import Treatment
from carrylens.repair.plan import Plan
from carrylens.repair.settings import CONTROLS, TOLD, Calibration, Control, Repair
from carrylens.study.settings import Sizes
from carrylens.study.units import MAPS, Bench, Unit, name_of, numbered_chunks, tokens_in

_CHAIN_DEPTH, _CHAIN_WIDTH = 4, 5
# Short enough for the paper's repair to show a gain that its control could lose.
_CONTROL_LENGTH = 5
_UNIT_TOKENS = 6000
# The fitted controls, after the same fit with its pointers where they belong.
_SHORT_FITS = ("right columns", *CONTROLS[1:])


def repair_units(sizes: Sizes, seed: int, op: Op, calibration: Calibration, given: Collection[str]) -> Iterator[Unit]:
    repairs, controls = ["paper"], list[str]()
    if op == "+":
        repairs += ["redirect", *(name for name in ("guided", "blind") if name in given or "fits" in sizes.parts)]
        controls = [CONTROLS[0], *_SHORT_FITS] * ("controls" in sizes.parts)
    recording, steps = calibration.problems * 35, calibration.steps * 170
    costs = {"redirect": 1500, "guided": recording + steps, "blind": steps / 4}
    costs |= dict.fromkeys(_SHORT_FITS, sizes.control_share * (recording + steps))
    for name in repairs + controls:
        cost = 1 if name in given and op == "+" else costs.get(name, 1)
        key = f"{name_of(op)}-{name.replace(' ', '-')}"
        reads = ("plans", *MAPS) if name in ("blind", "shuffled carries") else MAPS
        run = partial(_calibrate, name, op, sizes.control_share)
        yield Unit("plans", key, f"Calibrating {name}", cost, run, op, reads=reads)
    for length, count in sizes.lengths.items():
        problems = uniform_problems(length, count, "test", seed, op=op)
        yield from _answer_units("answers", f"{name_of(op)}-{length}", problems, ["none", *repairs])
    if op == "+":
        problems = both_kinds(_CHAIN_DEPTH, sizes.side_problems, "test", seed, _CHAIN_WIDTH)
        yield from _answer_units("chains", "add", problems, ["none", "paper", "redirect"])
    if controls:
        problems = uniform_problems(_CONTROL_LENGTH, 2 * sizes.side_problems, "test", seed)
        yield from _answer_units("controls", "add", problems, ["none", "paper", *controls])


def stored_plans(table: pd.DataFrame) -> dict[str, Plan]:
    return {row.repair: Plan.from_json(json.loads(row.plan)) for row in table.itertuples()}


def _control(name: str) -> Control | None:
    return name if name in CONTROLS else None


def _calibrate(name: str, op: Op, control_share: float, bench: Bench, advance: Advance) -> pd.DataFrame:
    if name in bench.given and bench.given[name].op == op:
        plan = bench.given[name]
    elif name == "shuffled carries":
        plan = stored_plans(bench.record.rows("plans", op))["paper"]
    elif name == "blind":
        plan = bench.calibrator().blind(stored_plans(bench.record.rows("plans", op))["guided"], advance)
    elif name in _SHORT_FITS:
        plan = bench.calibrator(share=control_share).guided(advance, _control(name))
    else:
        plan = bench.calibrator(op).plan(cast(Repair, name), advance)
    row = {"op": op, "repair": name, "told": TOLD[name], "fitted": plan.fitted, "heads": len(plan.heads)}
    return pd.DataFrame([row | {"isolate": plan.isolate, "plan": json.dumps(plan.to_json())}])


def _answer_units(table: str, key: str, problems: Sequence[Problem], names: Sequence[str]) -> Iterator[Unit]:
    op, width = problems[0].op, problems[0].width

    def run(chunk: Sequence[Problem], bench: Bench, advance: Advance) -> pd.DataFrame:
        plans = stored_plans(bench.record.rows("plans", op))
        treatments = {name: Treatment(plans.get(name), _control(name)) for name in names}
        return answers(bench.engine, chunk, treatments, stop_early=True, advance=advance)

    # An unfitted repair soon goes wrong on a long sum, and is stopped.
    fitted = sum(name in ("guided", "blind") for name in names)
    cost = (
        tokens_in(problems[0]) * (1 + (fitted > 0)) + 2 * width * fitted + 2.5 * min(width, 6) * (len(names) - fitted)
    )
    for number, chunk in numbered_chunks(problems, max(1, _UNIT_TOKENS // tokens_in(problems[0]))):
        label, work = f"Decoding {width}-digit problems", partial(run, chunk)
        yield Unit(table, f"{key}-{number}", label, len(chunk) * cost, work, op, problems[0], reads=("plans",))
