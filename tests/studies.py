"""The settings of the tests' studies on the tiny adder, and how their folders are compared."""

import tiny
import torch
from pandas.testing import assert_frame_equal

import carrylens
from carrylens.addition.sums.tracing import patch
from carrylens.study.scope import PARTS
from carrylens.study.verdicts import verdict

SMALL = ["--template", tiny.ADDER_TEMPLATE, "--depths", 1, 2, "--pairs", 12, "--problems", 8]
SMALL += ["--lengths", 2, "--sums", 8, "--skip", "circuit", "sites", "states"]
HEADS_ONLY = ["--depths", 1, "--pairs", 4, "--problems", 4]
HEADS_ONLY += ["--skip", "circuit", "sites", "states", "repairs"]
# It has a study of its own.
APART = ("robustness",)
WHOLE = {
    "scope": carrylens.Scope(
        depths=(1, 2, 4),
        pairs=16,
        problems=12,
        lengths=(2, 10),
        sums=12,
        add=tuple(part for part in PARTS if part not in APART),
    ),
    "calibration": carrylens.Calibration(pairs=6, problems=16, steps=8, heads=5),
    "prompting": carrylens.Prompting(template=tiny.ADDER_TEMPLATE),
}


def verdicts_of(experiments, record):
    return {claim.name: verdict(claim, record).verdict for each in experiments for claim in each.claims}


def traced(engine, pairs, site="value", at="digit", frozen=(), method="exact", candidates=12):
    """The effects of a map, as `[pairs layers heads]`."""
    rows = patch(engine, pairs, site=site, at=at, frozen=frozen, method=method, candidates=candidates)
    return torch.tensor(rows["effect"].tolist()).view(len(pairs), engine.layers, -1)


def unit_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("units/*/*.parquet")}


def assert_same_tables(first, second):
    first, second = (carrylens.open_study(folder).tables for folder in (first, second))
    assert list(first) == list(second)
    for name in first:
        assert_frame_equal(first[name], second[name], atol=1e-5)
