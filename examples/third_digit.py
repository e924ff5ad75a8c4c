"""A hypothesis for the third digit of a sum, as the adder that `carrylens grow` trains is asked for it."""

import carrylens


def sample(rng):
    x, y = (str(rng.randrange(100_000, 450_000)) for _ in "xy")
    return {"x_start": x[:2], "x": x[2], "x_rest": x[3:], "y_start": y[:2], "y": y[2], "y_rest": y[3:]}


def text(x_start, x, x_rest, y_start, y, y_rest):
    first, second = int(x_start + x + x_rest), int(y_start + y + y_rest)
    return f"{first}+{second}={str(first + second)[:2]}"


HYPOTHESIS = carrylens.Hypothesis(
    sample=sample,
    text=text,
    variables={
        "column": lambda x, y: int(x) + int(y),
        "carry": lambda x_rest, y_rest: int(x_rest) + int(y_rest) > 999,
    },
    answer=lambda column, carry: str((column + carry) % 10),
)
