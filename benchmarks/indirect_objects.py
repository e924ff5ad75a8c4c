"""GPT-2's circuit for the example's indirect-object sentences, each repeated with other names."""

import argparse
import re

import pandas as pd
from harness import GPT2
from texts import NAMES

import carrylens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=4)
    pairs = pd.read_csv(NAMES)
    names = sorted({name.strip() for name in (*pairs["target"], *pairs["foil"])})

    def renamed(text, shift):
        return re.sub("|".join(names), lambda name: names[(names.index(name[0]) + shift) % len(names)], text)

    copies = pd.concat(pairs.map(renamed, shift=shift) for shift in range(parser.parse_args().copies))
    found = carrylens.circuit(GPT2, copies.reset_index(drop=True))
    senders = found.parts.query("in_circuit")["sender"].unique()
    print(found, found.summary, f"Its senders, from the strongest edge on: {' '.join(senders)}", sep="\n")


if __name__ == "__main__":
    main()
