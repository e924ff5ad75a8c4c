"""The screen on trained models that are sure of their answers, where one gradient at the base misleads."""

import warnings
from pathlib import Path

import pytest

import carrylens
from carrylens import CarrylensWarning
from carrylens.patching import screen

ADDERS = Path(__file__).parent / "adders"
WIDTHS = {"seed-5": 5, "seed-6": 8, "seed-8": 5}


def leaders(name, depth, count, **options):
    found = carrylens.trace(ADDERS / name, depth=depth, width=WIDTHS[name], count=48, seed=2, **options).summary
    return {(row.layer, row.head) for row in found[:count].itertuples()}


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("name", WIDTHS)
def test_the_exact_top_three_are_among_four_candidates(name, depth, request):
    if (name, depth) == ("seed-8", 1):
        request.applymarker(pytest.mark.xfail(reason="its third head, of 2 points, is missed", strict=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unexplained")
        assert leaders(name, depth, 3, method="exact") < leaders(name, depth, 4, candidates=4)


def test_one_gradient_at_the_base_would_miss_some(monkeypatch):
    monkeypatch.setattr(screen, "_FAR", float("inf"))
    assert not all(leaders(name, 1, 3, method="exact") < leaders(name, 1, 4, candidates=4) for name in WIDTHS)


def test_candidates_that_leave_most_of_the_change_unexplained_get_a_warning(monkeypatch):
    estimates = screen.estimates
    monkeypatch.setattr("carrylens.patching.sweep.estimates", lambda *given: -estimates(*given))
    with pytest.warns(CarrylensWarning, match="leave most of the change unexplained"):
        leaders("seed-5", 1, 4, candidates=4)
