import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
from ray import cloudpickle
from studies import SMALL, assert_same_tables

import carrylens
from carrylens.addition.source import Sums
from carrylens.progress import meter
from carrylens.study.design import Design
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import STUDY
from carrylens.study.source import PARTS
from carrylens.study.units import Agenda, Unit

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def python_on_loopback(home, *arguments):
    """In a network namespace of its own, where that is allowed."""
    allowed = shutil.which("unshare") and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
    command = [*(ISOLATED if allowed else []), sys.executable, *map(str, arguments)]
    # Ray keeps a token under HOME.
    environment = os.environ | {"HOME": str(home), "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done


def test_two_nodes_give_the_tables_of_a_local_run_though_a_worker_is_killed(small_study, adder, tmp_path):
    said = python_on_loopback(tmp_path, Path(__file__).with_name("two_nodes.py"), adder, tmp_path / "run").stderr
    assert len(re.findall("Worker [12] was lost", said)) == 1
    assert re.search(r"Units done by each worker: [1-9]\d*, [1-9]\d*\.", said)
    ours, theirs = (carrylens.open_study(folder).tables for folder in (small_study[0], tmp_path / "run"))
    assert list(ours) == list(theirs)
    # A plan names its model, which this run was given by a shorter path.
    ours["plans"] = ours["plans"].assign(plan=ours["plans"]["plan"].str.replace(str(adder), adder.name))
    for name in ours:
        pd.testing.assert_frame_equal(ours[name], theirs[name], atol=1e-5)


def test_local_starts_a_cluster_and_prints_only_the_result(adder, tmp_path, cli):
    rows = "".join(f"{x}{units}+22=,{x + 1}{units}+22=,{x + 3},{x + 2}\n" for x in (1, 3, 5) for units in range(7))
    (tmp_path / "tens.csv").write_text(f"base,source,target,foil\n{rows}")
    study = ["study", adder, "--task", tmp_path / "tens.csv", "--skip", "circuit", "--json", "--out"]
    printed = python_on_loopback(tmp_path, "-m", "carrylens", *study, tmp_path / "run", "--ray", "local").stdout
    assert json.loads(printed)["top_heads"] == cli(*study, tmp_path / "here")["top_heads"] != {"all": []}
    assert_same_tables(tmp_path / "run", tmp_path / "here")


def test_every_unit_of_a_study_can_be_sent_to_a_worker():
    settings = Sums.for_a_study(
        "quick", carrylens.Scope(pairs=2, problems=2, sums=2, depths=(1, 4), add=PARTS), None, []
    )
    units = Design(settings).units()
    assert list(map(str, cloudpickle.loads(cloudpickle.dumps(units)))) == list(map(str, units))


def test_what_cannot_go_to_a_cluster_is_refused(adder, tmp_path, cli, monkeypatch):
    study = ["study", adder, "--out", tmp_path / "run", *SMALL, "--ray"]
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unanswered.getsockname()[1]}", "somewhere"):
            assert "No Ray cluster answers" in cli(*study, address, status=2)
    assert "Leave out --ray" in cli(*study, "local", "--dry-run", status=2)
    assert "cannot be chosen" in cli(*study, "local", "--device", "cuda:1", status=2)
    with pytest.raises(carrylens.CarrylensError, match="save_pretrained"):
        carrylens.run_study(tiny.model(), tokenizer=tiny.tokenizer(), out=tmp_path / "run", ray="local")
    monkeypatch.setattr("carrylens.study.running.find_spec", lambda name: None)
    assert "carrylens[ray]" in cli(*study, "local", status=2)
    assert not (tmp_path / "run").exists()


def test_a_unit_waits_for_the_tables_that_it_reads_and_for_no_others(tmp_path):
    listed = [("a", ()), ("a", ()), ("b", ("a",)), ("c", ()), ("a", ()), ("d", None)]
    units = [Unit(table, print, key=str(key), reads=reads) for key, (table, reads) in enumerate(listed)]
    folder = RunFolder(tmp_path, STUDY)
    folder.store(RunFolder(Path(__file__).parents[1] / "stored" / "run-2").manifest)
    with meter("", quiet=True) as progress:
        agenda = Agenda(units, folder, progress)
    assert [unit.key for unit, _ in iter(agenda.take, None)] == ["0", "1", "3", "4"]
    agenda.put_back(units[3])
    assert agenda.take()[0].key == "3"
    for key in (4, 3, 1, 0):
        assert agenda.take() is None
        agenda.finish(units[key], pd.DataFrame({"key": [key]}), 0)
    unit, record = agenda.take()
    assert (unit.key, list(record.tables["a"]["key"]), agenda.take()) == ("2", [0, 1], None)
    with pytest.raises(carrylens.CarrylensError, match="not among its `reads`"):
        record.rows("c")
