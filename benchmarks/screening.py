"""Compare the heads that `screen` finds with those of the exact map, depth by depth.

A head is clear of noise if, on these pairs, it passes the rule by which a study calls a head reliable.
"""

import argparse
from functools import partial

import pandas as pd
from carrylens.engine.sweep import sweep
from harness import MEDIUM, SMALL, load, measure

from carrylens.arithmetic.sampling import carry_pairs
from carrylens.evidence.intervals import mean
from carrylens.experiments.heads import moves_the_carry
from carrylens.sums.opening import open_sums


def describe(found, head):
    rows = pd.DataFrame({name: getattr(found, name)[:, *head] for name in ("effect", "logit_difference")})
    clear = moves_the_carry(rows.assign(noise=found.noise.numpy()))
    return f"{head} {mean(rows['effect']).points()}, {'clear of' if clear else 'within'} noise"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL, MEDIUM])
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2, 3, 4])
    arguments = parser.parse_args()
    for name in arguments.models:
        with open_sums(*load(name)) as engine:
            for depth in arguments.depths:
                pairs, ranked = carry_pairs(depth, arguments.pairs, "find"), {}
                print(f"{name}, depth {depth}, {len(pairs)} pairs")
                for method in ("exact", "screen"):
                    found, timing = measure(partial(sweep, engine, pairs, method=method), 1)
                    ranked[method] = found.ranked()
                    top = "; ".join(describe(found, head) for head in ranked[method][:2])
                    print(f"  {method}: {timing}; {top}")
                recall = len(set(ranked["exact"][:10]) & set(ranked["screen"][:10]))
                print(f"  screen finds {recall} of the top ten", flush=True)


if __name__ == "__main__":
    main()
