"""Telling a decision from a quantity, on planted neurons of each kind."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from carrylens.addition.experiments import neurons
from carrylens.study.record import Record

X, Y = np.array(list(product(range(10), repeat=2))).T
SUMS = X + Y
NEURONS = {
    "a step at 10": (SUMS >= 10, "decision"),
    "a step down": (3.0 - (SUMS >= 10), "decision"),
    "a steep slope at 10": (np.tanh(SUMS - 9.5), "decision"),
    "the plain sum": (SUMS, "quantity"),
    "the sum, falling": (-SUMS, "quantity"),
    "a ramp that starts late": (np.maximum(SUMS - 4, 0), "quantity"),
    "a step at 7": (SUMS >= 7, "unclear"),
    "a step at 11": (SUMS >= 11, "unclear"),
    "one digit": (X >= 5, "unclear"),
    "the units of the sum": (SUMS % 10, "unclear"),
    "a constant": (0 * SUMS, "unclear"),
}


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("neuron", NEURONS)
def test_a_planted_neuron_gets_its_own_kind(neuron, noise):
    values, kind = NEURONS[neuron]
    values = values + noise * np.std(values) * np.random.default_rng(0).normal(size=100)
    assert neurons.shape_of(values, SUMS)[0] == kind


def test_a_step_explains_most_of_a_plain_sum_too():
    assert neurons.shape_of(SUMS, SUMS)[2] == pytest.approx(0.67, abs=0.005)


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
