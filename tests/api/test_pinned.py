"""What the first release drew, measured and said. A change that moves any of it must be meant."""

import json
import re
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

import carrylens
from carrylens.addition.arithmetic import sampling
from carrylens.addition.training.mixture import mixed_problem

STORED, PINNED = Path(__file__).parents[1] / "stored", Path(__file__).parents[1] / "pinned"
# Every part, on the stored tuned model. It has eight heads, so a screen of eight candidates patches them all.
SCOPE = {"depths": (1, 4), "pairs": 8, "problems": 4, "lengths": (2, 4), "sums": 6}
CALIBRATION = carrylens.Calibration(pairs=4, problems=8, steps=4, heads=3)


def drawn():
    samples = {
        "chain": sampling.chain_problems(2, True, 3, "find"),
        "chain, wide": sampling.chain_problems(3, False, 3, "tune", 5, 7, "-"),
        "both kinds": sampling.both_kinds(1, 2, "test"),
        "balanced": sampling.balanced_problems(4, "tune"),
        "pairs": sampling.carry_pairs(2, 3, "find"),
        "pairs, control": sampling.carry_pairs(1, 3, "test", 1, 4, "-", control=True),
        "fetch": sampling.fetch_pairs("y", 3, "find"),
        "uniform": sampling.uniform_problems(5, 3, "test"),
        "uniform, differences": sampling.uniform_problems(3, 3, "test", 2, op="-"),
        "close": sampling.close_calls(4, 2, 3, "tune"),
        "mixture": [
            mixed_problem(carrylens.Training(close_calls=False).recipe("laptop"), number) for number in range(4)
        ],
    }
    return {
        name: [f"{item.base},{item.source}" if hasattr(item, "source") else str(item) for item in items]
        for name, items in samples.items()
    }


def assert_says_all(findings, earlier):
    """Sentences are reworded between releases, but each head and each estimate that one gave is still given."""
    figures = re.findall(r"L\d+H\d+|[-+\d.%]+(?: points)? \[[^]]+]", " ".join(earlier))
    assert figures and [figure for figure in figures if figure not in " ".join(findings)] == []


def pinned(name):
    return json.loads((PINNED / f"{name}.json").read_text())


def test_each_sampler_draws_what_it_drew():
    assert drawn() == pinned("samples")


@pytest.mark.parametrize("name", ["run-1", "run-1-with-units", "tuning-1"])
def test_a_stored_run_finds_what_it_found(name):
    study, earlier = carrylens.open_study(STORED / name), pinned(name)
    # The first release named and drew a Target candidate even where that was noise.
    assert_says_all(study.findings, [each.partition(" The nearest:")[0] for each in earlier["findings"]])
    assert set(study.charts) >= {chart for chart in earlier["charts"] if not chart.startswith("circuit-")}
    assert set(study.verdicts["name"]) >= {claim for claim, _ in earlier["verdicts"]}


def test_a_small_study_gives_the_first_release_s_tables(tmp_path):
    scope = carrylens.Scope(
        **SCOPE,
        add=("sites", "probes", "chains", "last-token", "subtraction", "confounds"),
        skip=("circuit", "algorithm"),
        method="exact",
        force=True,
    )
    found = carrylens.run_study(STORED / "tuning-1", out=tmp_path, scope=scope, calibration=CALIBRATION)
    expected = carrylens.open_study(PINNED / "study").tables
    assert found.findings[0].endswith("Those sums have 8 columns, so their width may be at fault as well.")
    # A plan names its model's path, t-SNE makes much of rounding, and the search under each prompt is a screen.
    # The probes' controls had one shuffle for all problems, which could score far from chance.
    changed = ["u", "v", "carry_shuffled", "column_sum_shuffled"]
    # The first release edited the two best heads, whether or not they were reliable.
    of_other_heads = {"ablation", "mediation", "answers", "chains"}
    # Fewer heads are now patched together, beside random ones.
    ours, theirs = (tables["together"].query("count == 1")["effect"] for tables in (found.tables, expected))
    assert list(ours) == pytest.approx(list(theirs), abs=1e-4)
    # The leaders of depth 1 are now tried at every depth too.
    keys = list(expected["confirmation"].select_dtypes(exclude=float))
    tried = expected["confirmation"].merge(found.tables["confirmation"], on=keys, validate="1:1")
    assert len(tried) == len(expected["confirmation"])
    assert list(tried["effect_x"]) == pytest.approx(list(tried["effect_y"]), abs=1e-4)
    for name in expected.keys() - {"plans", "prompts", "together", "confirmation"} - of_other_heads:
        theirs = expected[name].drop(columns=changed, errors="ignore")
        assert_frame_equal(found.tables[name][theirs.columns], theirs, atol=1e-4, obj=name)
    for name, untouched in (("ablation", "method == 'baseline'"), ("answers", "repair == 'none'")):
        ours, theirs = (tables[name].query(untouched).reset_index(drop=True) for tables in (found.tables, expected))
        # The first release had no rule for copying.
        theirs = theirs.drop(columns=["mistake", "shuffled_mistake"], errors="ignore")
        assert_frame_equal(ours[theirs.columns], theirs, atol=1e-4, obj=name)
