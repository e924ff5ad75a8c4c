"""The tests of the layout that import-linter cannot make."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from pandas.testing import assert_frame_equal

import carrylens
from carrylens.experiments import lists
from carrylens.experiments.addition import robustness, subtraction
from carrylens.report.write_up import WriteUp
from carrylens.runs.experiment import usable

FOLDER = Path(lists.__file__).parent
REPEATING = ("subtraction", "robustness")


def test_only_the_list_names_an_experiment_s_file():
    naming = re.compile(r"carrylens\.experiments\.(any_task|addition|training)")
    assert [path.name for path in FOLDER.parent.rglob("*.py") if naming.search(path.read_text())] == ["lists.py"]


@pytest.mark.parametrize(
    ("run", "removed"),
    [
        *(("whole_study", each.name) for each in lists.STUDY_EXPERIMENTS if each.name not in REPEATING),
        *(("whole_tuning", each.name) for each in lists.TUNING_EXPERIMENTS),
    ],
)
def test_removing_an_experiment_breaks_no_other(run, removed, whole_study, whole_tuning):
    if run == "whole_study":
        rest = usable(each for each in lists.STUDY_EXPERIMENTS if each.name not in (removed, *REPEATING))
        rest = usable([*rest, subtraction.repeating(rest), robustness.repeating(rest)])
    else:
        rest = usable(each for each in lists.TUNING_EXPERIMENTS if each.name != removed)
    record = (whole_study if run == "whole_study" else whole_tuning)._record
    written = {table for each in rest for table in each.tables}
    record = replace(record, tables={name: rows for name, rows in record.tables.items() if name in written})
    said = [WriteUp.of(each, record) for each in rest]
    assert removed not in {each.name for each in rest}
    assert any(each.findings for each in said) or removed == "behaviour"


def test_a_built_in_experiment_runs_as_a_user_s_file(adder, tmp_path):
    source = (FOLDER / "addition" / "column_loop.py").read_text()
    source = source.replace("column_loop", "own_loop").replace("column-loop", "own-loop")
    (tmp_path / "own.py").write_text(source)
    scope = carrylens.Scope(depths=(1,), pairs=4, problems=2, lengths=(2,), sums=2, add=("chains",), skip=("states",))
    prompting = carrylens.Prompting(template=tiny.ADDER_TEMPLATE)
    study = carrylens.run_study(
        adder, out=tmp_path / "run", scope=scope, prompting=prompting, experiments=tmp_path / "own.py"
    )
    assert_frame_equal(study.tables["own_loop"], study.tables["column_loop"])
