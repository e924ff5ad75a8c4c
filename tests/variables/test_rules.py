"""When a variable counts as found, on made-up tables."""

import numpy as np
import pandas as pd
import pytest
from studies import made_up_manifest, verdicts_of

from carrylens.experiments import variable as variables
from carrylens.experiments.lists import VARIABLE
from carrylens.study.record import Record

ITSELF = variables.ITSELF[0]
CONTROLS = [name for name in variables.CONTROLS if name not in (variables.RIVAL, *variables.RANDOM[1:])]
CONVINCING = dict.fromkeys(CONTROLS, 0.1) | dict.fromkeys(
    [ITSELF, variables.IDLE, variables.BEFORE_IDLE, variables.REAL], 0.9
)


def verdicts(changes, top=1.0):
    """`changes` are the shares of right answers that differ from a convincing run's. Of those, `top` are on top."""
    pairs = np.arange(200) / 200
    rows = pd.concat(
        pd.DataFrame({"swapped": name, "right": pairs < share, "top": pairs < share * (top if at == 0 else 1)})
        for at, (name, share) in enumerate(({ITSELF: 0.9} | CONVINCING | changes).items())
    )
    found = verdicts_of(VARIABLE.experiments, Record(made_up_manifest("carrylens variable"), {"variable_tests": rows}))
    return {name: found[name] for name in ("variable", "variable-learnt", "variable-alone")}


def test_a_convincing_run_supports_every_claim():
    assert set(verdicts({}).values()) == {"supported"}


@pytest.mark.parametrize("control", [*CONTROLS, variables.RIVAL])
def test_any_control_that_comes_close_denies_it(control):
    assert verdicts({control: 0.75})["variable"] != "supported"


@pytest.mark.parametrize(
    ("changes", "claim"),
    [
        ({variables.UNTRAINED: 0.98}, "variable-learnt"),
        ({variables.NATURAL: 0.2}, "variable"),
        ({variables.IDLE: 0.3}, "variable-alone"),
    ],
)
def test_random_weights_a_dormant_direction_and_harm_to_idle_swaps_each_deny_it(changes, claim):
    assert {name for name, found in verdicts(changes).items() if found == "contradicted"} == {"variable", claim}


def test_a_target_that_only_beats_the_foil_where_real_texts_put_theirs_on_top_denies_it():
    assert verdicts({}, top=0.2)["variable"] == "contradicted"


def test_a_swap_that_does_not_work_leaves_nothing_else_to_judge():
    assert list(verdicts({ITSELF: 0.3}).values()) == ["contradicted", *["does not apply"] * 2]
