"""Compare the heads that `screen` finds with those of the exact map, depth by depth.

A head is clear of noise if, on these pairs, it passes the rule by which a study calls a head reliable.
"""

import argparse

from harness import MEDIUM, SMALL

from carrylens.addition.arithmetic.sampling import carry_pairs
from carrylens.addition.carry_heads import CarryHeads
from carrylens.addition.sums.digits import as_task, carry_patches
from carrylens.addition.sums.engine import open_sums


def compare(engine, pairs, candidates):
    exact, screened = (
        carry_patches(engine, as_task(engine, pairs), method=method, candidates=candidates)
        for method in ("exact", "screen")
    )
    truth, chosen = CarryHeads.ranking(exact), CarryHeads.ranking(screened)
    leaders = []
    for head in truth[:3]:
        rows = CarryHeads.named(exact).query("part == @head")
        note = (
            "clear"
            if CarryHeads.holds_up(rows)
            else "unclear"
            if rows["effect"].mean() > CarryHeads.least_effect
            else "tiny"
        )
        leaders.append(f"{head} {rows['effect'].mean():+.1%} {note}, {'found' if head in chosen else 'MISSED'}")
    top = min(10, candidates)
    return f"{len(set(truth[:top]) & set(chosen))} of the top {top}; {'; '.join(leaders)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL, MEDIUM])
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--width", type=int, help="the digits of a model that adds only one length")
    parser.add_argument("--candidates", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.models:
        with open_sums(name) as engine:
            for depth in arguments.depths:
                pairs = carry_pairs(depth, arguments.pairs, "find", arguments.seed, arguments.width)
                print(f"{name}, depth {depth}: {compare(engine, pairs, arguments.candidates)}", flush=True)


if __name__ == "__main__":
    main()
