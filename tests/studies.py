"""The settings of the tests' studies on the tiny adder, and how their folders are compared."""

from types import SimpleNamespace

import tiny
import torch
from pandas.testing import assert_frame_equal

import carrylens
from carrylens.addition.sums.digits import as_task, carry_patches
from carrylens.report.write_up import verdict_on
from carrylens.study.manifest import STUDY
from carrylens.study.source import PARTS

SMALL = ["--template", tiny.ADDER_TEMPLATE, "--depths", 1, 2, "--pairs", 12, "--problems", 8]
SMALL += ["--lengths", 2, "--sums", 8, "--skip", "circuit", "sites", "states", "algorithm"]
HEADS_ONLY = ["--depths", 1, "--pairs", 4, "--problems", 4]
HEADS_ONLY += ["--skip", "circuit", "sites", "states", "repairs", "algorithm"]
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


def judged(experiments, record):
    """Return each claim's verdict, in a run that has every part."""
    return {claim.name: verdict_on(each, claim, record) for each in experiments for claim in each.claims}


def verdicts_of(experiments, record):
    return {name: found.verdict for name, found in judged(experiments, record).items()}


def made_up_manifest(kind=STUDY, **sections):
    asked = SimpleNamespace(parts=PARTS)
    return SimpleNamespace(
        **{"kind": kind, "asked": asked, "sizes": {}, "passed_over": {}, "training": None} | sections
    )


def patch(engine, pairs, parts=(), frozen=(), **how):
    """Patch pairs of sums. A part is a name, a component, or a head at the site that is patched."""
    names = [[str(each) for each in (part if isinstance(part, list) else [part])] for part in parts]
    return carry_patches(engine, as_task(engine, pairs), names, frozen=list(map(str, frozen)), **how)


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
