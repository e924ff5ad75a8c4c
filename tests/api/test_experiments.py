"""Experiments of one's own, and folders that gain parts."""

import json
import re
import shutil
from dataclasses import make_dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from studies import SMALL, assert_same_tables, unit_times
from test_pinned import CALIBRATION

import carrylens
from carrylens import CarrylensError, Experiment, Unit
from carrylens.addition.lists import CARRY, TRAINING
from carrylens.identity import code_digest

STORED = Path(__file__).parents[1] / "stored"
EXAMPLE = Path(__file__).parents[2] / "examples" / "three_operands.py"
LEAST = {"depths": (1,), "pairs": 2, "problems": 2, "skip": ("circuit", "sites", "states", "repairs", "algorithm")}


@pytest.fixture
def folder(small_study, tmp_path):
    return shutil.copytree(small_study[0], tmp_path / "run")


def least_study(adder, out, *experiments):
    prompting = carrylens.Prompting(template=tiny.ADDER_TEMPLATE)
    return carrylens.run_study(
        adder, out=out, scope=carrylens.Scope(**LEAST), prompting=prompting, experiments=experiments
    )


def test_the_example_is_short_and_uses_public_names_only():
    text = EXAMPLE.read_text()
    assert len(text.splitlines()) <= 80
    assert "from carrylens" not in text
    assert set(re.findall(r"carrylens\.(\w+)", text)) < set(carrylens.__all__)
    assert "._" not in text


def test_a_finished_folder_gains_an_experiment_and_then_opens_without_it(folder, adder, tmp_path, cli):
    file, before = Path(shutil.copy(EXAMPLE, tmp_path)), unit_times(folder)
    file.write_text(file.read_text() + f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    left = cli("study", adder, "--out", folder, *SMALL, "--experiment", file, "--dry-run", "--json")["units"]
    assert [unit["table"] for unit in left] == ["three_search", "three_test"]
    printed = cli("study", adder, "--out", folder, *SMALL, "--experiment", file, "--json")
    assert before.items() < unit_times(folder).items()
    assert len(unit_times(folder)) == len(before) + 2
    tables = carrylens.open_study(folder).tables
    best = tables["three_search"].groupby("component")["effect"].mean().idxmax()
    assert printed["findings"][-1].startswith(f"In sums of three numbers, patching {best} ")
    assert "logits [" in printed["verdicts"][-1]["evidence"][0]
    assert not set(tables["three_search"]["base"]) & set(tables["three_test"]["base"])

    file.unlink()
    (tmp_path / "ran").unlink()
    (folder / "report.html").unlink()
    cli("report", folder, "--export", tmp_path / "figures")
    assert 'data-name="three"' in (folder / "report.html").read_text()
    assert (tmp_path / "figures" / "three.pdf").read_bytes().startswith(b"%PDF")
    assert pd.read_csv(tmp_path / "figures" / "three.csv")["component"][0] == best
    assert "layer" in carrylens.open_study(folder).charts["three"].to_dict()
    assert cli("study", adder, "--out", folder, *SMALL, "--json") == printed
    assert list(carrylens.open_study(folder).tables) == list(tables)
    assert not (tmp_path / "ran").exists()


def test_edited_words_are_written_again_and_an_edited_measurement_is_refused(folder, adder, tmp_path, cli):
    file = Path(shutil.copy(EXAMPLE, tmp_path))
    study = ["study", adder, "--out", folder, *SMALL, "--experiment", file]
    cli(*study)
    before = unit_times(folder)
    file.write_text("# A note.\n" + file.read_text().replace("In sums of three numbers", "With three operands"))
    assert "With three operands" in cli(*study)
    assert unit_times(folder) == before
    for old, new in (("Calculate: ", "Sum: "), ("randrange(10, 30)", "randrange(10, 20)"), ("(24, 64", "(12, 64")):
        file.write_text(EXAMPLE.read_text().replace(old, new))
        assert "To measure it again, delete" in cli(*study, status=2)
    for table in ("three_search", "three_test"):
        shutil.rmtree(folder / "units" / table)
    cli(*study)
    assert carrylens.open_study(folder).tables["three_test"]["pair"].nunique() == 12


def test_parts_added_one_by_one_give_the_tables_of_one_run(adder, tmp_path):
    def study(out, *add, skip=()):
        scope = carrylens.Scope(
            depths=(1,),
            pairs=4,
            problems=2,
            lengths=(2,),
            sums=4,
            add=add,
            skip=("circuit", "states", "algorithm", *skip),
        )
        prompting = carrylens.Prompting(template=tiny.ADDER_TEMPLATE)
        carrylens.run_study(adder, out=tmp_path / out, scope=scope, prompting=prompting, calibration=CALIBRATION)

    study("whole", "subtraction", "last-token", "fits")
    study("grown", "subtraction", skip=("repairs",))
    for part in ("last-token", "fits"):
        before = unit_times(tmp_path / "grown")
        study("grown", part)
        assert before.items() < unit_times(tmp_path / "grown").items()
    assert_same_tables(tmp_path / "whole", tmp_path / "grown")


def test_sizes_are_compared_for_each_experiment_and_a_new_one_stops_nothing(folder, adder, cli):
    assert "experiment ablation has strength = 0.6" in cli(
        "study", adder, "--out", folder, *SMALL, "--strength", 1, status=2
    )
    manifest, before = json.loads((folder / "manifest.json").read_text()), unit_times(folder)
    del manifest["experiments"]["heads"]["sizes"]["candidates"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    cli("study", adder, "--out", folder, *SMALL)
    assert unit_times(folder) == before


def test_a_stored_folder_of_format_2_opens_with_its_own_experiment(tmp_path, cli):
    study = carrylens.open_study(STORED / "run-2")
    assert study.findings[-1].startswith("In sums of three numbers")
    assert list(study.verdicts["name"])[-1] == "three-operands"
    cli("report", STORED / "run-2", "--out", tmp_path / "page.html")
    assert 'data-name="three"' in (tmp_path / "page.html").read_text()


def test_taking_an_experiment_off_the_list_removes_it(adder, tmp_path, monkeypatch):
    sections = [[each for each in section if each.name != "ablation"] for section in CARRY.sections]
    monkeypatch.setitem(vars(CARRY), "sections", sections)
    found = least_study(adder, tmp_path)
    assert "ablation" not in {*found.tables, *found.charts, *found.to_json()}
    assert {"staircase", "modular"} & set(found.verdicts["name"]) == {"staircase"}


def test_a_tuning_takes_an_experiment_too(random_model, tmp_path):
    def largest(work):
        return pd.DataFrame({"logit": [float(work.model.logits("1+1=").max())]})

    options = {"training": carrylens.Training(max_depth=1, max_digits=2, steps=2, batch=2, checkpoints=2)}
    options["analysis"] = carrylens.Analysis(problems=2, pairs=2)
    first = carrylens.finetune(random_model, out=tmp_path, **options)
    own = Experiment(name="own", title="Own", units=lambda *_: [Unit("own", largest)], findings=lambda run: ["Done."])
    before, found = unit_times(tmp_path), carrylens.finetune(random_model, out=tmp_path, experiments=own, **options)
    assert before.items() < unit_times(tmp_path).items()
    assert found.findings == [*first.findings, "Done."] == carrylens.open_study(tmp_path).findings
    models = (carrylens.open_model(folder) for folder in (random_model, tmp_path))
    assert found.tables["own"].to_dict("list") == {
        "logit": [float(model.logits("1+1=").max()) for model in models],
        "step": [0, 2],
    }


def test_every_built_in_table_is_declared(whole_study, whole_tuning):
    for run, experiments in ((whole_study, CARRY.experiments), (whole_tuning, TRAINING.experiments)):
        assert run.tables.keys() <= {table for each in experiments for table in each.tables}


Size = make_dataclass("Size", ["count"], namespace={"read": lambda self: self.count})


@pytest.mark.parametrize("hold", [Size, np.arange, lambda n: cache(lambda: n), lambda n: Size(n).read])
def test_a_value_that_an_experiment_holds_is_part_of_its_code(hold):
    first, same, other = (code_digest(lambda held=held: held) for held in map(hold, (2, 2, 3)))
    assert first == same != other


def rows(_work):
    return pd.DataFrame({"a": [1]})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "heads"}, "Two experiments are called heads"),
        ({"name": "../up"}, "cannot name the experiment"),
        ({"sizes": {"pairs": 3}}, "must be a function"),
        ({"sizes": lambda study: {"rng": object()}}, "cannot be stored"),
        ({"units": lambda *_: [Unit("effects", rows)]}, "writes the table effects"),
        ({"units": lambda *_: [Unit("states", rows)]}, "writes the table states"),
        ({"units": lambda *_: [Unit("a/b", rows)]}, "cannot name the table"),
        ({"units": lambda *_: [Unit("own", rows)] * 2}, "two units of own"),
        ({"units": lambda *_: [rows]}, "must each be a carrylens.Unit"),
        ({"units": lambda *_: [Unit("own", lambda work: [1])]}, "Return a data frame"),
        ({"units": lambda *_: [Unit("own", lambda work: pd.DataFrame({"a": [1, "b"]}))]}, "cannot be stored"),
        ({"units": lambda *_: [Unit("own", lambda work: work.tables["effects"], reads=())]}, "not among its `reads`"),
        ({"findings": lambda run: [3]}, "must each be a str"),
        ({"figures": lambda run: [carrylens.Figure("behaviour", "", "", rows(None))]}, "Two figures are called"),
    ],
)
def test_a_slip_in_an_experiment_gets_its_cause(fields, message, adder, tmp_path):
    with pytest.raises(CarrylensError, match=message):
        least_study(adder, tmp_path, Experiment(**{"name": "own", "title": "Own"} | fields))


@pytest.mark.parametrize(
    ("text", "message"), [(None, "Cannot read"), ("def (", "not valid Python"), ("", "no experiment")]
)
def test_a_wrong_file_is_refused_before_any_work(text, message, adder, tmp_path, cli):
    if text is not None:
        (tmp_path / "own.py").write_text(text)
    assert message in cli("study", adder, "--out", tmp_path / "run", "--experiment", tmp_path / "own.py", status=2)
    assert not (tmp_path / "run").exists()


def test_a_user_s_links_and_methods_are_the_same_once_they_are_stored(adder, tmp_path):
    experiment = carrylens.Experiment("linked", "Linked")

    @experiment.table(method=r"We used \emph{our} {pairs} pairs.")
    def own_rows(pairs):
        return pd.DataFrame({"kind": "one", "score": [0.2, 0.5, 0.9]})

    @experiment.finding
    def said(own_rows):
        yield carrylens.Finding("It is in the chart.", carrylens.Estimate.mean(own_rows["score"]))
        yield carrylens.Finding("It is in no chart.", carrylens.Estimate.proportion([True] * 9), "own")

    @experiment.figure
    def drawn(own_rows):
        return carrylens.Figure.of_means("own", "Own", "", own_rows, by="kind", column="score")

    study = least_study(adder, tmp_path / "run", experiment)
    for page in (study.report, carrylens.write_report(study.folder, out=tmp_path / "again.html")):
        assert re.findall(r'(It is in \w+ chart)\.\s*<a href="#figure-own">', page.read_text()) == [
            "It is in the chart"
        ]
    assert r"We used \emph{our} 2 pairs." in carrylens.open_study(study.folder)._said.methods
