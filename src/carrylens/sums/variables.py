"""Putting subspaces that were found to work on other sums, with no new fit."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from carrylens.arithmetic.interchange import CARRY, COLUMN_SUM, Digit, VariableName, in_words, sources_for, two_sources
from carrylens.arithmetic.problem import Problem
from carrylens.batching import grouped
from carrylens.errors import Unsupported
from carrylens.heads import Head
from carrylens.sums.engine import SumEngine
from carrylens.sums.writing import Coordinates, Writing, describe_digit
from carrylens.variables.subspace import Directions

Variables = Mapping[VariableName, Directions]
# The column's sum goes in first: where the two subspaces overlap, its many directions would undo the carry's few.
_IN_TURN = (COLUMN_SUM, CARRY)


def swaps(engine: SumEngine, digits: Sequence[Digit], variables: Variables, seed: int = 0) -> pd.DataFrame:
    """A row for each digit and what is `swapped`: nothing, each variable, and `both` from two different sources."""
    writing = Writing(engine, digits, [each.part for each in variables.values()])
    places = {digit: row for row, digit in enumerate(digits)}
    rng = random.Random(seed)

    def outcomes(swapped: str, sources: Sequence[Mapping[VariableName, Digit]]) -> list[dict[str, Any]]:
        if not (rows := [row for row, own in enumerate(sources) if own]):
            return []
        given = [
            (variables[name], writing.coordinates(variables[name])[[places[sources[row][name]] for row in rows]])
            for name in _IN_TURN
            if name in sources[rows[0]]
        ]
        found = []
        for row, written in zip(rows, writing.written(given, rows), strict=True):
            base = digits[row]
            predicted = sources[row].get(COLUMN_SUM, base).given(sources[row].get(CARRY, base).carry)
            about = {f"{name} from": str(source.problem) for name, source in sources[row].items()}
            found.append(describe_digit(base) | about | {"swapped": swapped, "right": written == predicted})
        return found

    table = [
        describe_digit(digit) | {"swapped": "nothing", "right": written == digit.right}
        for digit, written in zip(digits, writing.written(), strict=True)
    ]
    for name in variables:
        choices = (sources_for(name, base, digits) for base in digits)
        table += outcomes(name, [{name: rng.choice(own)} if own else {} for own in choices])
    if len(variables) > 1:
        table += outcomes("both", [two_sources(base, digits, rng) for base in digits])
    return pd.DataFrame(table)


def carry_levels(engine: SumEngine, problems: Sequence[Problem], carry: Directions) -> pd.DataFrame:
    """For each sum, the `level` of its carry, and whether a sum of depth 1 that is given it `carries`.

    The level is 0 at the mean of the depth-1 sums among them that have no carry, and 1 at that of those with one.
    """
    digits = list(map(Digit, problems))
    writing = Writing(engine, digits, [carry.part])
    coordinates = writing.coordinates(carry)
    plain = [row for row, problem in enumerate(problems) if problem.deciding(0) == 1]
    without, with_one = (
        coordinates[[row for row in plain if digits[row].carry == has]].mean(0) for has in (False, True)
    )
    axis = with_one - without
    levels = ((coordinates - without) @ axis / axis.square().sum().clamp_min(1e-30)).tolist()
    takers = random.Random(0).choices(plain, k=len(digits))
    written = writing.written([(carry, coordinates)], takers)
    return pd.DataFrame(
        describe_digit(digit) | {"level": level, "carries": wrote == digits[taker].given(True)}
        for digit, level, taker, wrote in zip(digits, levels, takers, written, strict=True)
    )


def true_values(engine: SumEngine, problems: Sequence[Problem], first: Variables, later: Variables) -> pd.DataFrame:
    """Each variable's mean coordinates for each of its values, among `first` digits and among later ones."""
    digits = _every_digit(problems)
    writing = Writing(engine, digits, [each.part for each in (*first.values(), *later.values())])
    rows = [
        {"variable": name, "first": is_first, "value": digit.in_full(name), "axis": axis, "mean": coordinate}
        for is_first, variables in ((True, first), (False, later))
        for name, directions in variables.items()
        for digit, coordinates in zip(digits, writing.coordinates(directions).tolist(), strict=True)
        for axis, coordinate in enumerate(coordinates)
        if digit.is_first == is_first
        # Where the next column comes to 9, the model itself may not know the carry.
        if name != CARRY or digit.problem.deciding(digit.column) in (digit.column + 1, None)
    ]
    return pd.DataFrame(rows).groupby(["variable", "first", "value", "axis"], as_index=False)["mean"].mean()


def mends(
    engine: SumEngine,
    problems: Sequence[Problem],
    first: Variables,
    later: Variables,
    values: pd.DataFrame,
    zeroed: Sequence[Head] = (),
) -> pd.DataFrame:
    """A row for each digit, after the right ones before it: is it `right`, and is it once given the `true_values`?

    The control gives it another digit's values, drawn at random. If it `follows` those, the subspaces steer it.
    """
    digits = _every_digit(problems)
    writing = Writing(engine, digits, [each.part for each in (*first.values(), *later.values())], zeroed)
    found = {}
    for is_first, rows in grouped(digits, lambda digit: digit.is_first).items():
        variables = first if is_first else later
        own = [digits[row] for row in rows]
        means = values[values["first"] == is_first]
        true = {name: _looked_up(means[means["variable"] == name], name, own) for name in _IN_TURN}
        others = random.Random(0).sample(range(len(own)), len(own))
        settings = {
            "right": [],
            "with_carry": [(variables[CARRY], true[CARRY])],
            "with_column_sum": [(variables[COLUMN_SUM], true[COLUMN_SUM])],
            "with_both": [(variables[name], true[name]) for name in _IN_TURN],
            "with_others": [(variables[name], true[name][others]) for name in _IN_TURN],
        }
        written = {name: writing.written(given, rows) for name, given in settings.items()}
        for at, (row, digit) in enumerate(zip(rows, own, strict=True)):
            found[row] = describe_digit(digit) | {name: each[at] == digit.right for name, each in written.items()}
            found[row]["follows"] = written["with_others"][at] == own[others[at]].right
            found[row]["copies"] = (
                not found[row]["right"] and written["right"][at] in digit.problem.columns[digit.column]
            )
    return pd.DataFrame(found[row] for row in range(len(digits)))


def _every_digit(problems: Sequence[Problem]) -> list[Digit]:
    """The overflow digit has no column, and so no column's sum."""
    return [Digit(problem, column) for problem in problems for column in problem.answer_columns if column >= 0]


def _looked_up(values: pd.DataFrame, name: VariableName, digits: Sequence[Digit]) -> Coordinates:
    means = {value: own["mean"].tolist() for value, own in values.groupby("value")}
    if unknown := [digit for digit in digits if digit.in_full(name) not in means]:
        raise Unsupported(f"No tuning sum had the value that {in_words(name)} has in {unknown[0].problem}.")
    return torch.tensor([means[digit.in_full(name)] for digit in digits])
