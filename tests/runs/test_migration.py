"""What earlier releases stored opens whole, is judged by today's rules, and goes on."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import tiny
from pandas.testing import assert_frame_equal
from studies import unit_times

import carrylens
from carrylens import CarrylensError
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import FORMAT, carry_over

STORED = Path(__file__).parents[1] / "stored"
MODEL = STORED / "tuning-1"
# The starts of the names of tables that no earlier release had.
NEW = ("role_", "pointer_", "lower_rungs", "ladder", "adding_", "profiles")
RUNS = sorted(path.parent.name for path in STORED.glob("*/manifest.json"))
SIZES = {"depths": (1,), "pairs": 4, "problems": 2, "lengths": (2,)}


@pytest.mark.parametrize("name", RUNS)
def test_every_stored_table_opens_whole(name):
    study = carrylens.open_study(STORED / name)
    files = {path.stem: path for path in (STORED / name / "tables").iterdir()}
    assert study.tables.keys() == files.keys()
    for table, path in files.items():
        assert_frame_equal(study.tables[table], pd.read_parquet(path))
    assert study.findings and study.charts


def test_a_claim_that_the_tables_cannot_decide_says_what_is_missing():
    evidence = carrylens.open_study(STORED / "run-1").verdicts.set_index("name")["evidence"].map(" ".join)
    assert "no rows of the table steps" in evidence["sudden"]
    assert "which is not reliable" in evidence["modular"]
    assert "the claim needs" in evidence["staircase"]


def test_the_page_and_the_verdicts_that_a_folder_was_stored_with_are_kept(tmp_path):
    folder = shutil.copytree(STORED / "run-2", tmp_path / "run")
    (folder / "report.html").write_text("The earlier page")
    for _ in range(2):
        carrylens.write_report(folder)
    assert "today" in (folder / "report.html").read_text()
    assert (folder / "as-stored" / "report.html").read_text() == "The earlier page"
    for path in (STORED / "run-2" / "experiments").iterdir():
        assert (folder / "as-stored" / "experiments" / path.name).read_bytes() == path.read_bytes()
    assert (folder / "manifest.json").read_bytes() == (STORED / "run-2" / "manifest.json").read_bytes()


def measured_again(folder, before):
    return {(path.parent.name, path.stem) for path, at in unit_times(folder).items() if at > max(before.values())}


def test_a_folder_of_format_1_keeps_what_is_still_valid_and_measures_the_rest(adder, tmp_path):
    out, fresh = shutil.copytree(STORED / "run-1-with-units", tmp_path / "run"), tmp_path / "fresh"
    sizes = SIZES | {"sums": 4, "skip": ("circuit", "states"), "add": ("sites", "last-token", "fits")}
    before, scope = unit_times(out), carrylens.Scope(**sizes)
    with pytest.raises(CarrylensError, match="heads has pairs = 4"):
        carrylens.run_study(MODEL, out=out, scope=carrylens.Scope(**sizes | {"pairs": 6}))
    with pytest.raises(CarrylensError, match="model"):
        carrylens.run_study(adder, out=out, scope=scope, prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE))
    assert unit_times(out) == before and not (out / "as-stored").exists()
    study = carrylens.run_study(MODEL, out=out, scope=scope)
    again = measured_again(out, before)
    assert not {table for table, _ in again} & {"behaviour", "effects", "confirmation", "staircase"}
    assert ("plans", "add-guided") not in again and ("sites", "key-digit-0") in again
    calibration = carrylens.Calibration(**study.manifest["study"]["calibration"])
    expected = carrylens.run_study(MODEL, out=fresh, scope=scope, calibration=calibration)
    assert list(study.verdicts["verdict"]) == list(expected.verdicts["verdict"])
    for table in {"ablation", "mediation"} & expected.tables.keys():
        assert_frame_equal(study.tables[table], expected.tables[table], atol=1e-5)
    for table in carrylens.open_study(STORED / "run-1-with-units").tables:
        kept, stored = (
            folder / "tables" / f"{table}.parquet" for folder in (out / "as-stored", STORED / "run-1-with-units")
        )
        assert kept.read_bytes() == stored.read_bytes()


def test_a_folder_of_format_2_sets_its_further_looks_aside_and_keeps_its_ablation(tmp_path):
    out = shutil.copytree(STORED / "run-2-with-looks", tmp_path / "run")
    before = unit_times(out)
    scope = carrylens.Scope(depths=(1, 4), pairs=8, problems=8, lengths=(2,), sums=4, skip=("states", "repairs"))
    assert carrylens.run_study(MODEL, out=out, scope=scope).manifest["format"] == FORMAT
    assert {table for table, _ in measured_again(out, before) if not table.startswith(NEW)} == {
        "sites",
        "sites_confirmation",
        "together",
    }
    assert list(out.glob("as-stored/units/further_*/*")) and not list(out.glob("units/further_*/*"))


def test_a_folder_of_format_3_goes_on_and_keeps_its_page_and_its_subspaces(tmp_path):
    stored = STORED / "run-3-with-variables"
    out = shutil.copytree(stored, tmp_path / "run")
    (out / "report.html").write_text("The earlier page")
    before = unit_times(out)
    scope = carrylens.Scope(depths=(1, 2), pairs=8, problems=4, lengths=(3,), sums=8, skip=("algorithm", "states"))
    carrylens.run_study(STORED.parent / "adders" / "eight-digits", out=out, scope=scope)
    assert {unit for unit in measured_again(out, before) if not unit[0].startswith(NEW)} == {("together", "all")}
    assert (out / "as-stored" / "report.html").read_text() == "The earlier page"
    assert carrylens.open_study(out / "as-stored").tables.keys() == carrylens.open_study(stored).tables.keys()
    assert carrylens.Subspace.load(out / "variables" / "carry.safetensors").rank == 1


def test_a_search_of_format_3_is_measured_again_beside_its_earlier_subspace(tmp_path):
    stored = STORED / "variable-3-with-units"
    out = shutil.copytree(stored, tmp_path / "run")
    found = carrylens.variable(MODEL, out=out, steps=4, count=24, component="L1RES", rank=1)
    assert "top" in found.tables["variable_tests"]
    assert (out / "as-stored" / "subspace.safetensors").read_bytes() == (stored / "subspace.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["run-1-with-units", "run-2", "variable-3-with-units"])
def test_killed_before_any_rename_a_migration_ends_as_it_does_without_a_kill(name, tmp_path, monkeypatch):
    rename = os.replace

    def migrated(kill_before):
        folder = shutil.copytree(STORED / name, tmp_path / str(kill_before))
        renames = itertools.count()

        def fatal(*paths):
            if next(renames) == kill_before:
                raise KeyboardInterrupt
            rename(*paths)

        with monkeypatch.context() as patched, suppress(KeyboardInterrupt):
            patched.setattr(os, "replace", fatal)
            patched.setattr(os, "rename", fatal)
            carry_over(RunFolder(folder))
        count = next(renames)
        carry_over(RunFolder(folder))
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in files}, count

    expected, count = migrated(None)
    assert count > 2
    for moment in range(count):
        assert migrated(moment)[0] == expected, moment


def test_a_stored_circuit_can_be_tested_again_and_is_not_written_over(tmp_path):
    out = shutil.copytree(STORED / "circuit-2", tmp_path / "circuit")
    found = carrylens.circuit(MODEL, count=8, edges=out / "graph.json")
    assert f"keeps {found.summary['kept']:.0%}" in (out / "circuit.txt").read_text()
    with pytest.raises(CarrylensError, match="new or empty"):
        carrylens.circuit(MODEL, count=8, out=out)
    assert json.loads((out / "graph.json").read_text())["cfg"]["n_layers"] == 2


def test_a_stored_subspace_gives_what_it_gave():
    stored, model = carrylens.open_study(STORED / "variable-3"), carrylens.open_model(MODEL)
    rows = stored.tables["variable_tests"].query("swapped == 'the subspace'")
    (values,) = model.record(rows["source"], stored.subspace).values()
    written = model.generate(
        rows["base"], edits=carrylens.Edit.replace(stored.subspace, values, at="last"), max_tokens=1
    )
    sums = [[carrylens.Problem.parse(text) for text in rows[role]] for role in ("base", "source")]
    predicted = [str(base.digit(0, source.carries_into(0))) for base, source in zip(*sums, strict=True)]
    assert [one == other for one, other in zip(written, predicted, strict=True)] == list(rows["right"])
    assert rows["right"].any()
