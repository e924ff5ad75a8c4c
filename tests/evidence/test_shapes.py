"""Telling a decision from a quantity, on planted neurons of each kind."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from carrylens import Profile
from carrylens.addition.experiments import neurons
from carrylens.study.record import Record

X, Y = np.array(list(product(range(10), repeat=2))).T
SUMS = X + Y
NEURONS = {
    "a step at 10": (SUMS >= 10, "step at 10", "has a step at 10"),
    "a step down": (3.0 - (SUMS >= 10), "step at 10", "has a step"),
    "a steep slope at 10": (np.tanh(SUMS - 9.5), "step at 10", "has a step"),
    "the plain sum": (SUMS, "ramp", "is a ramp"),
    "the sum, falling": (-SUMS, "ramp", "is a ramp"),
    "a ramp that starts late": (np.maximum(SUMS - 4, 0), "ramp", "is a ramp"),
    "a step at 7": (SUMS >= 7, "step at 7", "has a step at 7"),
    "a step at 11": (SUMS >= 11, "step at 11", "has a step at 11"),
    "one digit": (X >= 5, "x", "follows x alone"),
    "the other digit": (np.cos(Y), "y", "follows y alone"),
    "the units of the sum": (SUMS % 10, "period 10", "has a period of 10"),
    "a wave": (np.cos(2 * np.pi * SUMS / 5), "period 5", "has a period of 5"),
    "both ends": (abs(SUMS - 9) > 4, "sum", "follows their sum"),
    "the difference": (abs(X - Y), None, "has no simple shape"),
    "a constant": (0 * SUMS, None, "has no simple shape"),
}


def profile_of(values):
    rows = pd.DataFrame({"part": "L0N0", "text": "", "token": "", "x": X, "y": Y, "activity": 1.0 * values})
    return Profile(rows, ["x", "y"])


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("neuron", NEURONS)
def test_a_planted_neuron_gets_its_own_description(neuron, noise):
    values, shape, said = NEURONS[neuron]
    profile = profile_of(values + noise * np.std(values) * np.random.default_rng(0).normal(size=100))
    assert profile.shape == shape and profile.sentences[0].startswith(f"L0N0 {said}")


def test_a_step_explains_most_of_a_plain_sum_too_and_noise_explains_nothing():
    assert profile_of(SUMS).explained["step at 10"] == pytest.approx(0.67, abs=0.01)
    assert profile_of(np.random.default_rng(0).normal(size=100)).explained["sum"] < 0.1


@pytest.mark.parametrize(
    ("neuron", "said"),
    [("a step at 10", "turns them into the carry"), ("the plain sum", "a ramp"), ("one digit", "reads the digits")],
)
def test_the_opening_sentence_says_only_what_the_shape_shows(neuron, said, whole_study):
    tables = whole_study.tables
    grid = tables["neuron_grid"]
    planted = grid.assign(activation=NEURONS[neuron][0][10 * grid["x_digit"] + grid["y_digit"]].astype(float))
    held = tables["neuron_mediation"]
    through_the_neurons = held.assign(logit_difference=(held["frozen"] == "").astype(float))
    late = {name: pd.DataFrame(tables[name]).eval("layer = 1") for name in ("neurons", "neuron_tests")}
    planted["neuron"] = planted["neuron"].str.replace("L0", "L1")
    record = Record(None, tables | late | {"neuron_grid": planted, "neuron_mediation": through_the_neurons})
    assert said in neurons.experiment.results("findings", record)[0].sentence


@pytest.mark.parametrize("total", [8, 9, 10])
def test_a_lookup_for_one_total_has_no_period(total):
    rows = pd.DataFrame([(x, y) for x in range(10) for y in range(10)], columns=["x", "y"])
    assert Profile(rows.assign(activity=1.0 * (rows["x"] + rows["y"] == total)), ["x", "y"]).shape == "sum"


def test_a_ramp_in_the_first_column_s_few_sums_has_no_period():
    rows = pd.DataFrame([(x, y) for x in range(1, 9) for y in range(1, 10 - x)], columns=["x", "y"])
    assert Profile(rows.assign(activity=1.0 * rows["x"] + rows["y"]), ["x", "y"]).shape == "ramp"
