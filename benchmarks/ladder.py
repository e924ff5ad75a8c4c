"""Time the roles' swaps and the ladder, beside the same in nnsight that is tuned by hand.

The heads are those of a finished study, and reading the texts is part of each time. Both tools use the same matrix
library, and must write the same digits.
"""

import argparse
from contextlib import ExitStack

import nnsight
import torch
from harness import load, measure
from with_nnsight import LastTokens

import carrylens
from carrylens.addition.algorithm.ladder import FIRST
from carrylens.addition.algorithm.roles import Roles
from carrylens.addition.algorithm.steps import Steps
from carrylens.addition.opening import SumOpening
from carrylens.engine.linear import quick_linears
from carrylens.sites import Head

# Rounding may turn a close call.
AGREEMENT = 0.99


def swaps_by_hand(model, encode, roles, tables):
    heads = {role: list(map(Head.parse, roles.heads(role))) for role in tables}
    texts = {text: encode(text) for rows in tables.values() for text in (*rows["base"], *rows["source"])}
    tool = LastTokens(model, texts.values(), {head.layer for own in heads.values() for head in own})
    return tool.written(
        [
            (texts[row.base], {head: tool.output(texts[row.source], head) for head in heads[role]})
            for role, rows in tables.items()
            for row in rows.itertuples()
        ]
    )


def ladder_by_hand(model, ladder, texts):
    edited = [*ladder.pointers, *ladder.carries, *ladder.copying, *ladder.decoys]
    tool = LastTokens(model, [text.tokens for text in texts], {Head.parse(name).layer for name in edited})

    def outputs(text, remedy):
        if remedy == "carry":
            return {name: torch.tensor(means[bool(text.places["carry"])]) for name, means in ladder.carries.items()}
        if remedy == "uncopy":
            return {name: torch.zeros(tool.size) for name in ladder.copying}
        places = ladder.decoys if remedy == "decoys" else ladder.pointers
        keys = {name: text.places["wrong " * (remedy == "wrong pointer") + place] for name, place in places.items()}
        return {name: tool.pointed(text.tokens, Head.parse(name), own) for name, own in keys.items() if own}

    def acting(condition, text):
        """Uncopying acts only on the first digit, so elsewhere two conditions are one."""
        idle = ("nothing",) if text.places[FIRST] else ("nothing", "uncopy")
        return text.number, tuple(remedy for remedy in condition.split(" + ") if remedy not in idle)

    wanted = [acting(condition, text) for condition in ladder.conditions for text in texts]
    cases = {
        (at, remedies): (
            texts[at].tokens,
            {Head.parse(name): own for remedy in remedies for name, own in outputs(texts[at], remedy).items()},
        )
        for at, remedies in dict.fromkeys(wanted)
    }
    written = dict(zip(cases, tool.written(list(cases.values())), strict=True))
    return [written[each] for each in wanted]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder of a study of the carry")
    parser.add_argument("--digits", type=int, default=12)
    parser.add_argument("--sums", type=int, default=16)
    asked = parser.parse_args()
    study = carrylens.open_study(asked.run)
    ladder = carrylens.Plan.in_rows(study.tables["lower_rungs"])["ladder"].ladder
    stock, tokenizer = load(study.manifest["model"]["name"])
    with SumOpening(stock, tokenizer).open() as (model, engine):
        roles = Roles.of(model, 2 * asked.sums, 0).with_rows(study.tables["role_parts"])
        swaps, swapping = measure(
            lambda: {role: roles.swaps(role, "test", own).test(own) for role, own in roles.parts.items()}, 1
        )
        steps = Steps.of(engine, roles.sums("test", asked.digits, asked.sums))
        rungs, climbing = measure(lambda: steps.climb(ladder), 1)

    with ExitStack() as stack:
        # Before nnsight wraps each module's forward, or the products would stay with the default library.
        stack.enter_context(quick_linears(stock))
        theirs = nnsight.TransformersModel(stock, tokenizer=tokenizer)
        work = {
            "swaps": (
                [word for rows in swaps.values() for word in rows["wrote"]],
                swapping,
                lambda: swaps_by_hand(theirs, lambda text: tuple(tokenizer.encode(text)), roles, swaps),
            ),
            "ladder": (list(rungs["wrote"]), climbing, lambda: ladder_by_hand(theirs, ladder, steps._texts)),
        }
        for name, (expected, ours, by_hand) in work.items():
            tokens, timing = measure(by_hand, 1)
            same = sum(tokenizer.decode(a).strip() == b.strip() for a, b in zip(tokens, expected, strict=True))
            if same < AGREEMENT * len(tokens):
                raise RuntimeError(f"The tools write the same token in only {same} of {len(tokens)} cases.")
            ratio = timing.median / ours.median
            print(f"{name}, {len(tokens)} cases: carrylens {ours}; nnsight {timing}; {ratio:.1f} times as long")


if __name__ == "__main__":
    main()
