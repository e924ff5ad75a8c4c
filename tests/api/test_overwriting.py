"""Only a run's own files, and the one that the user names as the output, are ever written over."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from filelock import FileLock

import carrylens
from carrylens import CarrylensError
from carrylens.storage import PARTIAL, locked, write_atomically

STORED, ADDER = Path(__file__).parents[1] / "stored", Path(__file__).parents[1] / "adders" / "seed-5"
PAIRS = "base,source,target,foil\n" + "".join(f"{n}+2=,{n}+5=,{n + 5},{n + 2}\n" for n in range(4))
TINY_GROWTH = ["--layers", 1, "--width", 16, "--max-depth", 1, "--max-digits", 3, "--steps", 2, "--no-analyse"]
OWN_NAMES = [
    *("references.bib", "methods.tex", "figures.tex", "verdicts.csv", "report.html", "comparison.html"),
    *("circuit.txt", "circuit.csv", "graph.json", "manifest.json", "config.json", "plan.json", ".lock"),
    *("map.svg.partial", "new.json.work/README.txt", "1-run-1/methods.tex"),
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_command_changes_a_user_s_files_of_the_same_names(random_model, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("carrylens.report.write_up.RunReport.figures", [])
    monkeypatch.chdir(tmp_path)
    for name in OWN_NAMES:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"My own {name}")
    Path("pairs.csv").write_text(PAIRS)
    Path("sums.csv").write_text("base,source\n44+23,44+28\n")
    Path("link.csv").symlink_to("pairs.csv")
    model = shutil.copytree(random_model, tmp_path / "model")
    carrylens.circuit(model, "pairs.csv", size=5, steps=0).save("edges.json")
    before = contents(tmp_path)
    refused = [
        ["report", STORED / "run-1", "--out", "new.html", "--export", "."],
        ["report", STORED / "run-1", STORED / "run-2", "--out", "new.html", "--export", "."],
        ["report", STORED / "run-1", STORED / "run-2"],
        ["patch", model, "--pairs", "pairs.csv", "--save", "pairs.csv"],
        ["patch", model, "--pairs", "link.csv", "--save", tmp_path / "pairs.csv"],
        ["trace", model, "--pairs", "sums.csv", "--save", "sums.csv"],
        ["circuit", model, "--pairs", "pairs.csv", "--save", "pairs.csv"],
        ["circuit", model, "--pairs", "pairs.csv", "--edges", "edges.json", "--save", "edges.json"],
        ["circuit", model, "--pairs", "pairs.csv", "--save", model / "config.json"],
        ["circuit", model, "--pairs", "pairs.csv", "--out", "."],
        ["study", model, "--out", "."],
        ["study", model, "--out", model],
        ["variable", model, "--out", "."],
        ["finetune", model, "--out", "."],
        ["grow", "--out", ".", *TINY_GROWTH],
        ["grow", "--out", ".", "--seeds", 0, 1, *TINY_GROWTH],
        ["calibrate", ADDER, "--repair", "paper", "--out", "plan.json"],
    ]
    for command in refused:
        assert "Error" in cli(*command, status=2)
    cli("patch", model, "--pairs", "pairs.csv", "--save", "map.svg")
    cli("explain", "44+28", model, "--heads", "L1H0", "--save", "map.svg")
    cli("calibrate", STORED / "tuning-1", "--repair", "guided", "--out", "new.json", "--steps", 1, "--problems", 4)
    after = contents(tmp_path)
    assert {path: after.get(path) for path in before} == before
    assert {path.name for path in after.keys() - before.keys()} == {"map.svg", "new.json"}


def test_a_result_is_not_saved_over_the_file_that_it_came_from(random_model, tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text(PAIRS)
    (sums := tmp_path / "sums.csv").write_text("44+28\n")
    results = [
        (carrylens.patch(random_model, pairs), pairs),
        (carrylens.circuit(random_model, pairs, size=5, steps=0), pairs),
        (carrylens.patch(random_model, carrylens.read_task(pairs).select([0, 1])), pairs),
        (carrylens.solve(random_model, sums), sums),
        (carrylens.solve(random_model, carrylens.read_problems(sums)), sums),
        (carrylens.ablate(random_model, "L1H0", problems=sums), sums),
    ]
    for result, read_from in results:
        with pytest.raises(CarrylensError, match="is an input"):
            result.save(read_from)
    assert (pairs.read_text(), sums.read_text()) == (PAIRS, "44+28\n")


def test_an_export_replaces_its_own_files_but_no_edited_one_nor_another_run_s(tmp_path, monkeypatch):
    monkeypatch.setattr("carrylens.report.write_up.RunReport.figures", [])
    first, other = (carrylens.open_study(STORED / name) for name in ("run-1", "run-2"))
    (tmp_path / "paper.tex").write_text("Mine")
    first.export(tmp_path)
    first.export(tmp_path, column_width=84)
    with pytest.raises(CarrylensError, match="another run's"):
        other.export(tmp_path)
    (tmp_path / "verdicts.csv").unlink()
    (tmp_path / "methods.tex").write_text("Reworded")
    with pytest.raises(CarrylensError, match=r"methods\.tex would be replaced"):
        first.export(tmp_path)
    assert not (tmp_path / "verdicts.csv").exists()


def test_a_circuit_s_folder_is_locked_and_is_one_search_s(tmp_path):
    model = carrylens.open_model(tiny.model(), tokenizer=tiny.tokenizer())
    pairs, out = [line.split(",") for line in PAIRS.splitlines()[1:]], tmp_path / "out"
    with pytest.raises(CarrylensError, match="no node"):
        carrylens.circuit(model, pairs, nodes="L9H9", out=out)
    carrylens.circuit(model, pairs, size=5, steps=0, out=out)
    before = contents(out)
    with pytest.raises(CarrylensError, match="a run with other pairs"):
        carrylens.circuit(model, pairs[1:], size=5, steps=0, out=out)
    assert contents(out) == before
    with FileLock(out / ".lock"), pytest.raises(CarrylensError, match="Another run is at work"):
        carrylens.circuit(model, pairs, size=5, steps=0, out=out)
    carrylens.circuit(model, pairs[::-1], size=5, steps=0, out=out)


def test_a_refused_export_leaves_the_page_alone_and_so_does_a_report_if_it_was_edited(tmp_path, monkeypatch):
    monkeypatch.setattr("carrylens.report.write_up.RunReport.figures", [])
    monkeypatch.setattr("carrylens.api.stored.page_of", lambda *_: "The page")
    folder = shutil.copytree(STORED / "run-3", tmp_path / "run")
    (tmp_path / "methods.tex").write_text("Mine")
    with pytest.raises(CarrylensError, match="Nothing was written"):
        carrylens.write_report(folder, export=tmp_path)
    assert not (folder / "report.html").exists()
    carrylens.write_report(folder).write_text("Edited")
    with pytest.raises(CarrylensError, match=r"report\.html would be replaced"):
        carrylens.write_report(folder)


def test_what_a_killed_writer_left_is_removed_and_a_live_one_s_file_is_not(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        ended.wait()
    dead, live = (tmp_path / f"map.svg.{writer}{PARTIAL}" for writer in (ended.pid, os.getppid()))
    for path in (dead, live):
        path.write_text("Half")
    write_atomically(tmp_path / "map.svg", "Whole")
    assert (dead.exists(), live.exists()) == (False, True)
    with locked(tmp_path):
        assert not live.exists()
