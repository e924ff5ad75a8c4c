"""A GPT-2 whose weights are set by hand to add a first digit through one Detection head and one Target head.

It reads `{x}+{y}=` at one width. In layer 0, L0H1 brings each x digit to its y digit, where the MLP marks the column as
one that kills or generates; L0H0 looks at the same digits and writes nothing. In layer 1, L1H2 looks at the first
marked column and reads its carry, while L1H0 and L1H3 fetch the first column.
"""

import math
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


X_DIGIT, Y_DIGIT, NEXT, START = 2, 3, 4, 6
STEP, ONE_HOT, COPIED = range(30, 31 + WIDTH), range(40, 50), range(50, 60)


def adder(fault=""):
    """A model that writes every digit of a sum without an overflow, and looks one column ahead.

    L0H0 and L0H1 fetch the column's digits, and L0H2 the next column's sum. The MLP of layer 1 turns that into a carry
    and adds all three, and that of layer 2 drops the ten. It may have the fault `pointer`, `carry` or `copying`.
    With `shares`, its pointer slips too, and L0H0 weighs a column's digits unequally.
    """
    shape = {"hidden_size": 4 * SIZE, "num_hidden_layers": 3, "n_inner": 4, "activation_function": "relu"}
    model = tiny.model("gpt2", **shape, scale_attn_weights=False, tie_word_embeddings=False).requires_grad_(False)
    body, (low, middle, high) = model.transformer, model.transformer.h
    body.ln_f = torch.nn.Identity()
    for layer in body.h:
        layer.ln_1, layer.ln_2 = torch.nn.Identity(), torch.nn.Identity()
    for parameter in model.parameters():
        parameter.zero_()
    body.wte.weight[:, ONE] = body.wpe.weight[0, START] = 1
    model.lm_head.weight[:, ONE] = -1000
    model.lm_head.weight[tiny.VOCABULARY.index("\n"), STEP[WIDTH]] = 5000
    for digit in range(10):
        token = tiny.VOCABULARY.index(str(digit))
        body.wte.weight[token, [DIGIT, ONE_HOT[digit]]] = torch.tensor([digit, 1.0])
        model.lm_head.weight[token, [ONE, TOTAL, COPIED[digit]]] = torch.tensor([-4.0 * digit**2, 8.0 * digit, 400])
    for column in range(WIDTH + 1):
        body.wpe.weight[2 + 2 * WIDTH + column, STEP[column]] = 1
    for column in range(WIDTH):
        body.wpe.weight[1 + column, X[column]] = body.wpe.weight[2 + WIDTH + column, Y[column]] = 1
        has_slipped = fault in ("pointer", "shares") and column == WIDTH - 1
        following = [X[column + 1], Y[column + 1]] if column + 1 < WIDTH else [START]
        for head, keys in enumerate([[X[column]], [Y[column - has_slipped]], following]):
            looks(low, head, STEP[column], dict.fromkeys(keys, 30), slot=column)
        if fault == "shares":
            looks(low, 0, STEP[column], {X[column]: 30, Y[column]: 30 + math.log(2 / 3)}, slot=column)
    for head, target in enumerate((X_DIGIT, Y_DIGIT, NEXT)):
        copies(low, head, DIGIT, target)
    low.attn.c_proj.weight[2 * SIZE] *= 2
    if fault == "shares":
        low.attn.c_proj.weight[[0, SIZE]] *= torch.tensor([[5 / 3], [1 / 3]])

    def step(mlp, feature, threshold, height):
        mlp.c_fc.weight[feature, :2] = 1
        mlp.c_fc.bias[:2] = torch.tensor([1.0 - threshold, -threshold])
        mlp.c_proj.weight[:2, TOTAL] = torch.tensor([height, -height], dtype=torch.float)

    step(middle.mlp, NEXT, 11 if fault == "carry" else 10, 1)
    middle.mlp.c_fc.weight[[X_DIGIT, Y_DIGIT], 2] = middle.mlp.c_proj.weight[2, TOTAL] = 1
    step(high.mlp, TOTAL, 10, -10)
    if fault == "copying":
        looks(high, 1, ONE, {START: 30})
        looks(high, 1, STEP[0], {X[0]: 60}, slot=1)
        high.attn.c_attn.weight[ONE_HOT, range(9 * SIZE, 9 * SIZE + 10)] = 1
        # Small digits are not copied, so that the model still passes for one that can add.
        high.attn.c_proj.weight[range(SIZE + 4, SIZE + 10), COPIED[4:]] = 1
    return model
