"""The search for a variable's site, when the gradient puts the wrong one first."""

from pathlib import Path

import pandas as pd
import pytest

import carrylens
from carrylens.experiments import variable
from carrylens.methods.variables.interchanges import Interchanges

ADDER = Path(__file__).parents[1] / "adders" / "eight-digits"


@pytest.mark.parametrize(
    ("gains", "tried"),
    [
        ({"L0ATT": 9, "L2ATT": 8, "L1ATT": 7, "L0MLP": 1}, ["L0ATT", "L0MLP", "L2ATT"]),
        ({"L2ATT": 9, "L0ATT": 8, "L1ATT": 7, "L0MLP": 1}, ["L2ATT", "L0MLP"]),
    ],
)
def test_runners_up_are_tried_only_until_a_site_holds_the_variable(gains, tried, tmp_path, monkeypatch):
    monkeypatch.setattr(Interchanges, "nominate", lambda *_: pd.Series(gains))
    monkeypatch.setattr(variable.experiment, "_measurements", variable.experiment._measurements[:1])
    found = carrylens.variable(ADDER, name="carry", rank=4, steps=40, count=32, out=tmp_path)
    assert list(found.tables["variable_sites"]["component"].unique()) == tried
    assert found.to_json()["found"] and found.to_json()["component"] == "L2ATT"
