"""Writes the example task. Run it from this folder, or change it to write a task of your own."""

import csv
import random
from pathlib import Path

NAMES = [
    "Alice",
    "Anna",
    "Daniel",
    "David",
    "Emma",
    "Frank",
    "Grace",
    "Henry",
    "James",
    "Kate",
    "Laura",
    "Lucy",
    "Mark",
    "Paul",
    "Peter",
    "Ryan",
    "Sarah",
    "Tom",
]
PLACES = ["station", "library", "beach", "market", "school", "garden", "office", "harbour"]
THINGS = ["key", "ring", "letter", "ticket", "drink", "book", "basket", "map"]
TEMPLATES = {
    "when": "When {first} and {second} came back from the {place}, {giver} handed the {thing} to",
    "after": "After {first} and {second} had left the {place}, {giver} passed the {thing} to",
    "while": "While {first} and {second} were waiting at the {place}, {giver} offered a {thing} to",
}


def indirect_object(rng):
    """Each text names one of two people again, as the giver, and should go on with the other."""
    kind = rng.choice(list(TEMPLATES))
    first, second = rng.sample(NAMES, 2)
    receiver, giver = rng.sample([first, second], 2)
    words = {"first": first, "second": second, "place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
    # A name is twice in one of the texts, so a word beside it says which one the span is.
    spans = {first: f"[{first}] and", second: f"and [{second}]"}
    return {
        "base": TEMPLATES[kind].format(giver=receiver, **words),
        "source": TEMPLATES[kind].format(giver=giver, **words),
        "target": f" {receiver}",
        "foil": f" {giver}",
        "receiver": spans[receiver],
        "giver": spans[giver],
        "repeat": f", [{giver}]",
        "template": kind,
    }


def write(name, make, count=300):
    rng = random.Random(0)
    rows = {}
    while len(rows) < count:
        row = make(rng)
        rows.setdefault(frozenset([row["base"], row["source"]]), row)
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())


if __name__ == "__main__":
    write("indirect_objects.csv", indirect_object)
