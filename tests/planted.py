"""A GPT-2 whose weights are set by hand to add a first digit through one Detection head and one Target head.

It reads `{x}+{y}=` at one width. In layer 0, L0H1 brings each x digit to its y digit, where the MLP marks the column as
one that kills or generates; L0H0 looks at the same digits and writes nothing. In layer 1, L1H2 looks at the first
marked column and reads its carry, while L1H0 and L1H3 fetch the first column.
"""

import random

import pandas as pd
import tiny
import torch

WIDTH, SIZE = 6, 16
ONE, DIGIT, PARTNER, DECIDES, GENERATES, TOTAL = range(6)
CARRY = 40
X, Y = range(10, 10 + WIDTH), range(20, 20 + WIDTH)


def circuit():
    shape = {"hidden_size": 4 * SIZE, "num_hidden_layers": 2, "n_inner": 4, "activation_function": "relu"}
    model = tiny.model("gpt2", **shape, scale_attn_weights=False, tie_word_embeddings=False).requires_grad_(False)
    body, (low, high) = model.transformer, model.transformer.h
    body.ln_f, low.ln_1, low.ln_2, high.ln_1, high.ln_2 = (torch.nn.Identity() for _ in range(5))
    for parameter in model.parameters():
        parameter.zero_()
    body.wte.weight[:, ONE] = 1
    model.lm_head.weight[:, ONE] = -1000
    for digit in range(10):
        token = tiny.VOCABULARY.index(str(digit))
        body.wte.weight[token, DIGIT] = digit
        model.lm_head.weight[token, [ONE, TOTAL]] = torch.tensor([-4.0 * digit**2, 8.0 * digit])
    for column in range(WIDTH):
        body.wpe.weight[1 + column, X[column]] = body.wpe.weight[2 + WIDTH + column, Y[column]] = 1

    for head in (0, 1):
        for column in range(WIDTH):
            looks(low, head, Y[column], {X[column]: 30}, slot=column)
    copies(low, 1, DIGIT, PARTNER)
    # A difference of two ramps is a step: sum >= 10 for the first couple, and sum <= 8 for the second.
    for unit, (sign, bias) in enumerate([(1, -9), (1, -10), (-1, 9), (-1, 8)]):
        low.mlp.c_fc.weight[[DIGIT, PARTNER], unit] = sign
        low.mlp.c_fc.weight[list(Y[1:]), unit] = 100
        low.mlp.c_fc.bias[unit] = bias - 100
        low.mlp.c_proj.weight[unit, [DECIDES, GENERATES] if unit < 2 else [DECIDES]] = (-1) ** unit

    looks(high, 2, ONE, {DECIDES: 100} | {Y[column]: -10 * column for column in range(WIDTH)})
    copies(high, 2, GENERATES, TOTAL)
    for head, first in ((0, X[0]), (3, Y[0])):
        looks(high, head, ONE, {first: 30})
        copies(high, head, DIGIT, TOTAL)
    return model


def with_two_variables():
    """Its last MLP finds the carry alone in one coordinate, and adds it to the column's total."""
    model = circuit()
    high = model.transformer.h[1]
    high.attn.c_proj.weight[2 * SIZE] = torch.eye(4 * SIZE)[CARRY]
    high.mlp.c_fc.weight[CARRY, 0] = high.mlp.c_proj.weight[0, TOTAL] = 1
    return model


def with_the_digits_apart():
    """As `with_two_variables`, but y's digit has a coordinate of its own, and only the logits add it to x's."""
    model = with_two_variables()
    model.transformer.h[1].attn.c_proj.weight[3 * SIZE] = torch.eye(4 * SIZE)[CARRY + 1]
    model.lm_head.weight[:, CARRY + 1] = model.lm_head.weight[:, TOTAL]
    return model


def looks(layer, head, query, keys, slot=0):
    layer.attn.c_attn.weight[query, head * SIZE + slot] = 1
    for feature, score in keys.items():
        layer.attn.c_attn.weight[feature, (4 + head) * SIZE + slot] = score


def copies(layer, head, source, target):
    layer.attn.c_attn.weight[source, (8 + head) * SIZE] = 1
    layer.attn.c_proj.weight[head * SIZE, target] = 1


def pairs(sides="xy", count=72):
    """A task for it, whose texts differ in the first digit of one operand."""
    rng, rows = random.Random(0), []
    for number in range(count):
        side, (old, new), other = sides[number % len(sides)], rng.sample(range(1, 5), 2), rng.randint(1, 4)
        tails = [str(rng.randrange(10**4, 4 * 10**4)) for _ in "xy"]
        numbers = [[f"{digit}{tails[0]}", f"{other}{tails[1]}"][:: 1 if side == "x" else -1] for digit in (old, new)]
        base, source = (f"{x}+{y}=" for x, y in numbers)
        known = {"side": side, "half": f"half {number // 2 % 2}", "answer_digit": new + other}
        rows.append({"base": base, "source": source, "target": str(new + other), "foil": str(old + other)} | known)
    return pd.DataFrame(rows)
