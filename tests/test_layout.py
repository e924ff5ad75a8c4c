"""The tests of the layout that import-linter cannot make."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import tiny
from pandas.testing import assert_frame_equal

import carrylens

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


def test_with_addition_deleted_a_task_is_still_patched_studied_and_reported(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "src" / "carrylens", ignore=shutil.ignore_patterns("addition"))
    shutil.copytree(Path(__file__).parent / "adders" / "seed-5", tmp_path / "model")
    rows = [
        (f"{base}=", f"{source}=", source.answer[0], base.answer[0])
        for base, source in carrylens.sample_pairs(80, width=5)
    ]
    pd.DataFrame(rows, columns=["base", "source", "target", "foil"]).to_csv(tmp_path / "pairs.csv", index=False)
    command = [sys.executable, "-c", WITHOUT_ADDITION, str(tmp_path)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "src")}, check=True)
    study = carrylens.open_study(tmp_path / "run")
    (head, *_) = study.top_heads["all"]
    assert head in (tmp_path / "patch.svg").read_text() and head in (tmp_path / "page.html").read_text()


def test_only_the_lists_import_an_experiment():
    naming = {path for path in PACKAGE.rglob("*.py") for module, _ in imported(path) if ".experiments" in module}
    through_the_lists = {path for path in naming if ("carrylens.experiments.lists") in dict(imported(path))}
    assert {path.name for path in naming - through_the_lists} == {"lists.py"}
    assert not naming & set(EXPERIMENTS)


def test_a_built_in_experiment_runs_as_a_user_s_file(adder, tmp_path):
    source = (PACKAGE / "addition" / "experiments" / "column_loop.py").read_text()
    source = source.replace("column_loop", "own_loop").replace("column-loop", "own-loop")
    (tmp_path / "own.py").write_text(source)
    scope = carrylens.Scope(depths=(1,), pairs=4, problems=2, lengths=(2,), sums=2, add=("chains",), skip=("states",))
    prompting = carrylens.Prompting(template=tiny.ADDER_TEMPLATE)
    study = carrylens.run_study(
        adder, out=tmp_path / "run", scope=scope, prompting=prompting, experiments=tmp_path / "own.py"
    )
    assert_frame_equal(study.tables["own_loop"], study.tables["column_loop"])
