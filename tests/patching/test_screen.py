"""The screen on trained models that are sure of their answers, where one gradient at the base misleads."""

from pathlib import Path

import pytest
import tiny
from torch.testing import assert_close

import carrylens
from carrylens.methods.patching import sweep as screen
from carrylens.methods.patching.contrast import Setup
from carrylens.methods.patching.metrics import logit_difference
from carrylens.methods.patching.pairs import TokenPair
from carrylens.methods.patching.recording import contrasts
from carrylens.sites import Component

ADDERS = Path(__file__).parents[1] / "adders"
WIDTHS = {"seed-5": 5, "seed-6": 8, "seed-8": 5}


def leaders(name, depth, count, **options):
    found = carrylens.trace(ADDERS / name, depth=depth, width=WIDTHS[name], count=48, seed=2, **options).summary
    return {(row.layer, row.head) for row in found[:count].itertuples()}


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("name", WIDTHS)
def test_the_exact_top_three_are_among_four_candidates(name, depth, request):
    if (name, depth) == ("seed-8", 1):
        request.applymarker(pytest.mark.xfail(reason="its third head, of 2 points, is missed", strict=True))
    assert leaders(name, depth, 3, method="exact") < leaders(name, depth, 4, candidates=4)


def test_one_gradient_at_the_base_would_miss_some(monkeypatch):
    monkeypatch.setattr(screen, "_FAR", float("inf"))
    assert not all(leaders(name, 1, 3, method="exact") < leaders(name, 1, 4, candidates=4) for name in WIDTHS)


@pytest.mark.parametrize("site", ["value", "neuron"])
def test_a_screen_that_missed_most_of_the_change_patches_more(site, monkeypatch):
    def screened():
        at = "digit" if site == "value" else "last"
        table = carrylens.trace(ADDERS / "seed-5", width=5, count=16, site=site, at=at, candidates=2).summary
        return table[table["exact"]]

    usual, estimates = screened(), screen.estimates
    monkeypatch.setattr("carrylens.methods.patching.sweep.estimates", lambda *given: 1 / (1 + estimates(*given).abs()))
    misled = screened()
    if site == "value":
        assert len(misled) > len(usual)
        assert misled.iloc[0][["layer", "head"]].tolist() == usual.iloc[0][["layer", "head"]].tolist()
    else:
        assert len(misled) == 16


def test_the_carry_s_screen_patches_a_head_that_works_against_it(monkeypatch):
    def against(contrast, components):
        found = estimates(contrast, components)
        found[:, 0] = -5
        return found

    estimates = screen.estimates
    monkeypatch.setattr("carrylens.methods.patching.sweep.estimates", against)
    table = carrylens.trace(ADDERS / "seed-5", width=5, count=16, candidates=3).summary
    assert table.query("layer == 0 and head == 0")["exact"].item()
    assert table["exact"].sum() == 4


@pytest.mark.parametrize("site", ["query", "key"])
def test_a_saturated_softmax_hides_no_head(site, engine_for, monkeypatch):
    """In the last layer little that is not linear follows a head, so its estimate should be near its exact effect."""
    stock = tiny.model(initializer_range=0.05)
    stock.model.layers[2].self_attn.q_proj.weight.data *= 100
    stock.model.layers[2].self_attn.o_proj.weight.data *= 0.1
    pair = TokenPair((1, 20, 21, 22, 23), (1, 30, 31, 32, 33), ((5,),), ((6,),))
    heads, setup = [Component(site, 2, head) for head in range(4)], Setup((logit_difference,))
    (contrast,) = contrasts(engine_for(stock), [pair], setup, [(head,) for head in heads], for_slopes=True)
    truth = contrast.changes([(head,) for head in heads])[0][0]
    assert truth.abs().max() > 0.001
    assert_close(screen.estimates(contrast, heads), truth, atol=0.2 * float(truth.abs().max()), rtol=0)
    monkeypatch.setattr(screen, "BEFORE_THE_SOFTMAX", ())
    assert (screen.estimates(contrast, heads) - truth).abs().max() > 0.5 * truth.abs().max()
