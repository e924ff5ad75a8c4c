"""The tests of the layout that import-linter cannot make."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import studies

import carrylens
from carrylens.addition.lists import CARRY, TRAINING
from carrylens.addition.source import Sums
from carrylens.addition.tuning_source import TrainedSums
from carrylens.experiments.lists import TASK, VARIABLE
from carrylens.study.experiment import PROVIDED, as_experiments
from carrylens.study.variable_source import variable_sizes
from carrylens.user_code import needed_by

PACKAGE = Path(carrylens.__file__).parent
FILES = [path for path in PACKAGE.rglob("*.py") if "experiments" in path.relative_to(PACKAGE).parts]
EXPERIMENTS = [path for path in FILES if path.stem not in ("__init__", "lists")]
WITHOUT_ADDITION = """
import sys
import carrylens
from carrylens.cli.main import main

assert carrylens.__file__.startswith(sys.argv[1])
assert not main(["patch", "model", "--pairs", "pairs.csv", "--save", "patch.svg", "--quiet"])
assert not main(["study", "model", "--task", "pairs.csv", "--pairs", "12", "--out", "run", "--quiet"])
assert not main(["report", "run", "--out", "page.html"])
"""


def imported(path):
    """Yield each module that a file imports from, with the name that it takes."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, each.name) for each in node.names)
        elif isinstance(node, ast.Import):
            yield from ((each.name, "") for each in node.names)


def carry_pairs_as_texts():
    pairs = carrylens.sample_pairs(80, width=5)
    rows = [(f"{base}=", f"{source}=", source.answer[0], base.answer[0]) for base, source in pairs]
    return pd.DataFrame(rows, columns=["base", "source", "target", "foil"])


def test_with_addition_deleted_a_task_is_still_patched_studied_and_reported(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "src" / "carrylens", ignore=shutil.ignore_patterns("addition"))
    shutil.copytree(Path(__file__).parent / "adders" / "seed-5", tmp_path / "model")
    carry_pairs_as_texts().to_csv(tmp_path / "pairs.csv", index=False)
    command = [sys.executable, "-c", WITHOUT_ADDITION, str(tmp_path)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "src")}, check=True)
    study = carrylens.open_study(tmp_path / "run")
    (head, *_) = study.top_heads["all"]
    assert head in (tmp_path / "patch.svg").read_text() and head in (tmp_path / "page.html").read_text()


def test_only_the_lists_import_an_experiment():
    naming = {path for path in PACKAGE.rglob("*.py") for module, _ in imported(path) if ".experiments" in module}
    assert {path.name for path in naming} == {"lists.py"}


def public_names_used(path):
    """Yield each name that a file takes from the package, with the module that it takes it from."""
    yield from ((module, name) for module, name in imported(path) if module.startswith("carrylens") and name)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("carrylens", "addition"):
            yield {"addition": "carrylens.addition"}.get(node.value.id, "carrylens"), node.attr


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_an_experiment_uses_only_public_names(path):
    public = {("carrylens", name) for name in (*carrylens.__all__, "addition")}
    public |= {("carrylens.addition", name) for name in carrylens.addition.__all__}
    assert set(public_names_used(path)) <= public
    assert not [module for module, name in imported(path) if module.startswith("carrylens.") and not name]
    attributes = [node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
    assert not [name for name in attributes if re.match("_[a-z]", name) and name not in ("_asdict", "_replace")]


def test_the_public_names_are_few_and_all_in_the_reference():
    names = [*carrylens.__all__, *(f"addition.{name}" for name in carrylens.addition.__all__)]
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    assert len(names) <= 90
    assert not [name for name in names if not re.search(rf"^{name}[(:]", reference, re.MULTILINE)]


def copies(folder, kind, tmp_path):
    """Copy out the files of that folder whose experiments are all of this kind of run."""
    titles = {(each.title, each.tables) for each in kind.experiments}
    paths = [path for path in EXPERIMENTS if path.parent == PACKAGE / folder]
    copied = [Path(shutil.copy(path, tmp_path)) for path in paths]
    return [path for path in copied if {(each.title, each.tables) for each in as_experiments(path)} <= titles]


def test_every_file_is_among_the_copies_that_the_tests_below_run(tmp_path):
    kinds = {"experiments": (TASK, VARIABLE), "addition/experiments": (CARRY, TRAINING)}
    found = {
        (folder, path.name) for folder, own in kinds.items() for kind in own for path in copies(folder, kind, tmp_path)
    }
    assert len(found) == len(EXPERIMENTS)


def test_the_carry_s_experiments_run_as_a_user_s_files(whole_study, adder, tmp_path):
    """The fits are kept from the first run, since they take most of its time."""
    folder = shutil.copytree(whole_study.folder, tmp_path / "run")
    forget_who_measured(folder, but=("plans", "fits", "head_counts", "edges"))
    files = copies("addition/experiments", CARRY, tmp_path)
    again = carrylens.run_study(adder, out=folder, experiments=files, **studies.WHOLE)
    assert again.manifest["experiments"]["ablation"]["code"]
    studies.assert_same_tables(whole_study.folder, folder)
    assert again.findings == whole_study.findings


def test_a_tuning_s_experiments_run_as_a_user_s_files(tmp_path):
    settings = {
        "growth": carrylens.Growth(layers=2, width=32, max_depth=3, max_digits=4, steps=4, checkpoints=1),
        "analysis": carrylens.Analysis(problems=4, pairs=2),
    }
    grown = carrylens.grow(
        out=tmp_path / "run", experiments=copies("addition/experiments", TRAINING, tmp_path), **settings
    )
    assert {"behaviour", "circuit_ablation", "cut_controls", "history", "staircase"} <= grown.tables.keys()
    assert all(
        grown.manifest["experiments"][name]["code"] for name in ("generalisation", "circuit", "controls", "history")
    )


def test_a_task_s_experiments_run_as_a_user_s_files(tmp_path):
    model = Path(__file__).parent / "adders" / "seed-5"
    settings = {"task": carry_pairs_as_texts(), "scope": carrylens.Scope(pairs=12)}
    built_in = carrylens.run_study(model, out=tmp_path / "built-in", **settings)
    carrylens.run_study(model, out=tmp_path / "copied", experiments=copies("experiments", TASK, tmp_path), **settings)
    studies.assert_same_tables(built_in.folder, tmp_path / "copied")
    files = copies("experiments", VARIABLE, tmp_path)
    found = carrylens.variable(model, out=tmp_path / "variable", experiments=files, width=5, count=16, steps=2, rank=1)
    assert found.manifest["experiments"]["variable"]["code"] and found.subspace.rank == 1


def forget_who_measured(folder, but):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"experiments": {}}))
    for units in (folder / "units").iterdir():
        if units.name not in but:
            shutil.rmtree(units)


def test_the_carry_and_a_task_are_judged_on_a_few_heads_by_one_function():
    carry, task = (
        next(claim for each in kind.experiments for claim in each.claims if claim.name.endswith("few-heads"))
        for kind in (CARRY, TASK)
    )
    assert carry.checks is task.checks


@pytest.mark.parametrize("kind", [CARRY, TRAINING, TASK, VARIABLE])
def test_every_parameter_of_a_built_in_function_names_something(kind):
    """A mistyped name would pass for a table that the run lacks, and its function would be passed over."""
    sizes = {*Sums.for_a_study("quick", carrylens.Scope(), None, []).sizes, *variable_sizes(16), *TrainedSums.ALWAYS}
    sizes |= {"copied", "copying_lengths", "reads", "variables"}
    tables = {prefix + table for each in kind.experiments for table in each.tables for prefix in ("", "varied_")}
    named = {name for each in kind.experiments for _, function in each._declared for name in needed_by(function)}
    assert named <= {*PROVIDED, *sizes, *tables}
