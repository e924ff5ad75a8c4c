"""The headline figures of the algorithm and of the copying heads, for a model that is too slow for the whole study.

It leaves out the study's search and its controls. Both variables are fitted in the first residual that a gradient gives
75% of the best one's gain for the carry, at ranks 1 and 8.
"""

import argparse

from harness import LARGE

import carrylens
from carrylens.arithmetic.interchange import CARRY, COLUMN_SUM, Digit
from carrylens.arithmetic.sampling import both_kinds, uniform_problems
from carrylens.evidence.intervals import paired, proportion
from carrylens.experiments.variable_settings import FITTED_WIDTH, STEPS, from_sums
from carrylens.repair.settings import COPIED, SPARED
from carrylens.variables.subspace import Directions

RANKS = {CARRY: 1, COLUMN_SUM: 8}


def variables(model, count, seed):
    found, finding, site = {}, None, None
    for name, rank in RANKS.items():
        pairs = from_sums(name, [1], FITTED_WIDTH, [], count, seed, 1)(model, "find")
        finding = model.interchanges(pairs, components=[f"L{at}RES" for at in range(model.layers)], like=finding)
        if site is None:
            gains = finding.nominate(8)
            site = min(gains.index[gains >= 0.75 * gains.max()], key=lambda each: int(each[1:-3]))
        found[name] = Directions(site, finding.fit(site, rank, STEPS, seed))
    sets = {"fitted width": both_kinds(1, count, "test", seed, FITTED_WIDTH)}
    sets["widths 3 to 8"] = [each for width in range(3, 9) for each in both_kinds(1, count // 8, "test", seed, width)]
    for setting, sums in sets.items():
        for swapped, right in model.sums.swaps(list(map(Digit, sums)), found, seed).groupby("swapped")["right"]:
            print(f"{site}, {setting}, {swapped}: {proportion(right).percent()} of {len(right)}", flush=True)


def copying(model, count, seed):
    plan = carrylens.calibrate(model, "uncopy", calibration=carrylens.Calibration(pairs=count, seed=seed), quiet=True)
    print("Zeroed:", *plan.zeroed)
    for width, sums in ((COPIED, 2 * count), (SPARED, 4 * count)):
        problems = uniform_problems(width, sums, "test", seed)
        rows = model.sums.answers(problems, {"none": None, "uncopy": plan}, stop_early=True)
        for column in ("first_digit", "correct"):
            before, after = (rows[rows["repair"] == name][column] for name in ("none", "uncopy"))
            change = f"{proportion(after).percent()}, {paired(after, before).points()}"
            print(f"{width} digits, {column}: from {before.sum()} to {after.sum()} of {sums}; {change}", flush=True)


def main():
    parts = {"variables": variables, "copying": copying}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    model = carrylens.open_model(asked.model)
    for name in asked.parts:
        parts[name](model, asked.count, asked.seed)


if __name__ == "__main__":
    main()
