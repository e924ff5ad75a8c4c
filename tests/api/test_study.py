import json
import multiprocessing
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from studies import HEADS_ONLY, SMALL, assert_same_tables, unit_times
from transformers import LlamaForCausalLM

import carrylens
from carrylens import Problem
from carrylens.addition.arithmetic.sampling import balanced_problems, split_of
from carrylens.addition.experiments.states import states
from carrylens.addition.source import Sums
from carrylens.cli.main import main
from carrylens.study.design import Design
from carrylens.study.folder import claim, read_run
from carrylens.study.manifest import FORMAT
from carrylens.study.source import PRESETS, Scope
from carrylens.study.units import Work, expected_seconds

STORED = Path(__file__).parents[1] / "stored"


def test_the_json_that_scripts_rely_on(small_study):
    folder, printed = small_study
    assert printed["can_add"]
    found = carrylens.open_study(folder).tables["effects"].query("depth == 1")
    assert printed["top_heads"]["1"][0] == "L{}H{}".format(*found.groupby(["layer", "head"])["effect"].mean().idxmax())
    accuracy = {(row["depth"], row["method"], row["kind"]): row["first_digit"] for row in printed["ablation"]}
    assert accuracy[1, "baseline", "CC"] > 0.8
    assert {"zero", "random", "reweight", "mean", "resample"} <= {method for _, method, _ in accuracy}
    assert len({row["claim"] for row in printed["verdicts"]}) == 29
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["study"]["seed"], manifest["model"]["revision"]) == (FORMAT, 0, None)
    assert {"torch", "transformers"} <= manifest["versions"].keys()


def test_heads_are_found_and_measured_on_different_problems(whole_study):
    sets = dict.fromkeys(["effects", "neurons", "sites", "prompts"], "find")
    for name, table in whole_study.tables.items():
        if "base" in table and name != "edges":
            problems = {Problem.parse(text) for text in {*table["base"], *table["source"]}}
        elif "x" in table and name != "pattern":
            rows = table.assign(op=table.get("op", "+"))[["x", "y", "op"]].drop_duplicates()
            problems = {Problem(int(x), int(y), op) for x, y, op in rows.to_numpy()}
        else:
            continue
        assert {split_of(problem) for problem in problems} == {sets.get(name, "test")}, name


def test_depth_2_tests_every_head_that_may_lead_at_depth_1(whole_study):
    record = read_run(whole_study.folder)
    assert all(len(record.heads.tested(head, 2)) for head in record.heads.shortlist())


def test_each_control_changes_one_thing_and_meets_the_same_sums(whole_study):
    plans = carrylens.Plan.in_rows(read_run(whole_study.folder).rows("plans"))
    shapes = {name: (plan.isolate, plan.stacked, len(plan.heads)) for name, plan in plans.items()}
    assert plans["right columns"] == plans["guided"]
    assert shapes["wrong columns"] == shapes["guided"] == (True, True, 5)
    assert (shapes["own positions"], shapes["no isolation"]) == ((True, False, 5), (False, False, 5))
    pointers = [each for role in plans["no pointers"].pointers.values() for each in role.values()]
    assert {weights[1:5] for weights in pointers} == {(0, 0, 0, 0)}
    assert len(plans["no pointers"].heads) > 5
    rows = whole_study.tables["controls"]
    assert set(rows["length"]) == {2, 10}
    assert set(rows.groupby(["x", "y"])["repair"].nunique()) == {8}


def test_each_head_count_is_a_fit_of_its_own(whole_study):
    rows, answers = whole_study.tables["head_counts"], whole_study.tables["answers"]
    assert set(zip(rows["heads"], rows["isolate"], strict=True)) == {(2, False), (5, False), (2, True), (5, True)}
    guided = answers.query("repair == 'guided' and length == 10")
    assert rows.query("heads == 5 and isolate")["output"].tolist() == guided["output"].tolist()
    assert rows.query("heads == 5 and not isolate")["output"].tolist() != guided["output"].tolist()


def test_subtraction_goes_through_every_experiment(whole_study):
    tables = whole_study.tables
    for name in ("behaviour", "effects", "confirmation", "staircase", "ablation", "answers"):
        assert set(tables[name]["op"]) == {"+", "-"}
    assert carrylens.Plan.load(whole_study.folder / "plans" / "paper-subtraction.json").op == "-"


def test_probes_find_the_carry_and_their_controls_do_not(adder):
    train, test = (balanced_problems(96, split, width=2) for split in ("tune", "test"))
    model = carrylens.open_model(adder, prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE))
    accuracy = states(train, test, Sums(work=Work(model))).query("layer == 1").mean(numeric_only=True)
    assert accuracy["carry"] > 0.85 > 0.7 > accuracy["carry_shuffled"]
    assert accuracy["column_sum"] > 0.5 > accuracy["column_sum_shuffled"]


def test_ctrl_c_says_how_to_go_on(small_study, adder, tmp_path, cli):
    out = tmp_path / "run"
    command = list(map(str, [sys.executable, "-m", "carrylens", "study", adder, "--out", out, *SMALL]))
    # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while len(unit_times(out)) < 4 and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        message = process.communicate()[1]
    assert process.returncode == 130
    assert "run the same command again" in message
    assert "not finished" in cli("report", out, status=2)
    before = unit_times(out)
    cli("study", adder, "--out", out, *SMALL)
    assert before.items() < unit_times(out).items()
    assert_same_tables(out, small_study[0])


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_study_killed_at_20_random_moments_gives_the_same_tables(small_study, adder, tmp_path, cli):
    """Forked, since starting Python again takes longer than the whole study."""
    arguments, rng = list(map(str, ["study", adder, "--out", tmp_path / "run", *SMALL, "--quiet"])), random.Random(0)
    units, done = len(unit_times(small_study[0])), {}
    for kill in range(20):
        process = multiprocessing.get_context("fork").Process(target=main, args=[arguments])
        process.start()
        while len(unit_times(tmp_path / "run")) < kill * units // 20 and process.is_alive():
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert done.items() <= (done := unit_times(tmp_path / "run")).items()
    cli(*arguments)
    assert done.items() <= unit_times(tmp_path / "run").items()
    assert_same_tables(tmp_path / "run", small_study[0])


def test_running_out_of_memory_halves_the_batches_and_goes_on(small_study, adder, tmp_path, cli, monkeypatch):
    forward, limit = LlamaForCausalLM.forward, [40]

    def scarce(self, input_ids, **options):
        if len(input_ids) > limit[0]:
            raise torch.OutOfMemoryError
        return forward(self, input_ids, **options)

    monkeypatch.setattr(LlamaForCausalLM, "forward", scarce)
    cli("study", adder, "--out", tmp_path / "run", *SMALL)
    assert_same_tables(tmp_path / "run", small_study[0])
    limit[0] = 0
    assert "even the smallest batch" in cli("trace", adder, status=2)


def test_a_dry_run_lists_the_units_that_are_left_and_writes_nothing(small_study, adder, tmp_path, cli):
    printed = cli("study", adder, "--out", tmp_path / "new", *SMALL, "--dry-run", "--json")
    # Only the run itself finds that depth 2 has no reliable head to measure.
    stored = {(path.parent.name, path.stem) for path in unit_times(small_study[0])}
    assert {(unit["table"], unit["key"]) for unit in printed["units"]} == stored | {
        ("confirmation", "add-1-rivals"),
    }
    assert printed["seconds"] == pytest.approx(sum(unit["seconds"] for unit in printed["units"]))
    assert not (tmp_path / "new").exists()
    other = ["--dtype", "bfloat16", "--dry-run"]
    assert "dtype = 'float32'" in cli("study", adder, "--out", small_study[0], *SMALL, *other, status=2)
    assert "0 units are left" in cli("study", adder, "--out", small_study[0], *SMALL, "--dry-run")


def test_a_damaged_table_is_made_again(small_study, adder, tmp_path, cli):
    out = shutil.copytree(small_study[0], tmp_path / "run")
    for path in (out / "tables" / "ablation.parquet", out / "units" / "effects" / "add-1-0.parquet"):
        path.write_bytes(path.read_bytes()[:-40])
    assert "ablation" in cli("report", out, status=2)
    before = unit_times(out)
    cli("study", adder, "--out", out, *SMALL)
    assert [path.name for path, when in unit_times(out).items() if before[path] != when] == ["add-1-0.parquet"]
    assert_same_tables(out, small_study[0])


def test_a_full_disk_loses_nothing(small_study, adder, tmp_path, cli, monkeypatch):
    writes = iter(range(100))

    def fsync(_descriptor):
        if next(writes) > 8:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync)
        assert "No space left on device" in cli("study", adder, "--out", tmp_path, *SMALL, status=2)
    assert unit_times(tmp_path)
    assert not list(tmp_path.rglob("*.partial"))
    cli("study", adder, "--out", tmp_path, *SMALL)
    assert_same_tables(tmp_path, small_study[0])


def test_results_are_never_mixed(small_study, adder, random_model, tmp_path, cli):
    out = small_study[0]
    before = unit_times(out)
    assert "seed = 0" in cli("study", adder, "--out", out, *SMALL, "--seed", 1, status=2)
    assert "fingerprint" in cli("study", random_model, "--out", out, *SMALL, status=2)
    with claim(out):
        assert "Another run" in cli("study", adder, "--out", out, *SMALL, status=2)
    assert unit_times(out) == before
    (tmp_path / "thesis.tex").write_text("mine")
    assert "not a run's" in cli("study", adder, "--out", tmp_path, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_a_model_that_cannot_add_gets_no_heads_and_no_support(force, random_model, tmp_path, cli):
    printed = cli("study", random_model, "--out", tmp_path, *SMALL, *force, "--json")
    assert "cannot add" in printed["findings"][0]
    assert not any(printed["top_heads"].values())
    assert {row["verdict"] for row in printed["verdicts"]} == {"does not apply", "not measured"}
    assert bool(printed["ablation"]) == bool(force)
    page = (tmp_path / "report.html").read_text()
    assert "cannot add" in page
    assert ('data-name="maps"' in page) == ("this map may be noise" in page) == bool(force)
    assert (tmp_path / "plans").exists() == bool(force)


def test_a_given_blind_plan_brings_its_model_and_guided_with_it(whole_study, tmp_path, cli):
    cli("study", "--out", tmp_path, *SMALL, "--plan", whole_study.folder / "plans" / "blind.json")
    assert list(carrylens.open_study(tmp_path).tables["answers"]["repair"].unique()) == [
        "none",
        "paper",
        "redirect",
        "guided",
        "blind",
    ]
    assert (tmp_path / "plans" / "guided.json").read_text() == (
        whole_study.folder / "plans" / "guided.json"
    ).read_text()


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_s_samples_exist_and_its_units_are_distinct(preset):
    design = Design(Sums.for_a_study(preset, Scope(sums=20), None, []))
    keys = [(unit.table, unit.key) for unit in design.units()]
    assert len(set(keys)) == len(keys) > 15


def test_what_format_version_1_stored_still_opens(tmp_path, cli):
    study = carrylens.open_study(STORED / "run-1")
    assert study.top_heads == {1: ["L0H1"]}
    cli("report", STORED / "run-1", "--out", tmp_path / "page.html")
    assert study.findings[0][:30] in (tmp_path / "page.html").read_text()
    for path in (STORED / "run-1" / "plans").iterdir():
        assert carrylens.Plan.load(path).to_json() == json.loads(path.read_text())
    newer = shutil.copytree(STORED / "run-1", tmp_path / "newer")
    (newer / "manifest.json").write_text(json.dumps(study.manifest | {"format": FORMAT + 1}))
    assert "Upgrade carrylens" in cli("report", newer, status=2)


def test_the_leading_head_is_on_the_screen_and_a_true_page_before_the_rest(
    small_study, adder, tmp_path, cli, monkeypatch
):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("carrylens.api.jobs._WORK_FOR_A_PAGE", 0)
    monkeypatch.setattr(carrylens.addition, "ablations", stop)
    said = cli("study", adder, "--out", tmp_path, *SMALL, status=130)
    head, page = small_study[1]["top_heads"]["1"][0], (tmp_path / "report.html").read_text()
    assert f"on fresh pairs, each with its effect: {head}" in said
    assert {path.stem for path in unit_times(tmp_path)} == {"add-1", "add-1-0", "1"}
    assert f"Head {head} does most" in page and "not finished" in page
    assert re.search("Still to come: behaviour, heads, .*attention, ablation, .*repair", page)
    assert 'id="claims"' not in page and "at depth 2" not in page
    assert "not finished" not in (small_study[0] / "report.html").read_text()


def test_findings_are_told_even_while_the_next_page_is_not_due(adder, tmp_path, cli, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("carrylens.api.jobs._WORK_FOR_A_PAGE", 10**6)
    monkeypatch.setattr(Sums, "calibrator", stop)
    assert "Found: When the next column is hidden" in cli("study", adder, "--out", tmp_path, *SMALL, status=130)
    assert "When the next column is hidden" not in (tmp_path / "report.html").read_text()


def test_each_unit_s_seconds_are_kept_and_shown(small_study):
    timed = json.loads((small_study[0] / "manifest.json").read_text())["unit_seconds"]
    assert timed.keys() == {f"{path.parent.name}/{path.stem}" for path in unit_times(small_study[0])}
    assert f"staircase {timed['staircase/add']:.1f}" in (small_study[0] / "report.html").read_text()


def test_the_time_left_follows_the_finished_units_and_not_a_pause():
    units = [carrylens.Unit(table, print, key=str(key), cost=100) for table in "ab" for key in range(4)]
    seconds = {"a/0": 10, "a/1": 10, "a/2": 5000, "b/0": 10}
    assert expected_seconds(units[3:4], units, {}) is None
    assert expected_seconds([units[3], units[7]], units, seconds) == [10, 10]
    assert expected_seconds([units[3], units[7]], units, seconds | {"b/1": 1, "b/2": 1}) == [10, 1]
    assert expected_seconds([units[7]], units, seconds | {"b/1": 0.001, "b/2": 0.001}) == [10]


def test_a_folder_keeps_its_sizes_when_its_preset_changes(adder, tmp_path, cli, monkeypatch):
    flags = [adder, "--out", tmp_path, "--template", tiny.ADDER_TEMPLATE, *HEADS_ONLY]
    with monkeypatch.context() as earlier:
        earlier.setattr(Sums, "by_preset", lambda _, *sizes: 5 if sizes == (24, 64, 200) else sizes[0])
        cli("study", *flags)
    before = unit_times(tmp_path)
    cli("study", *flags)
    assert unit_times(tmp_path) == before
    assert carrylens.open_study(tmp_path).manifest["experiments"]["attention"]["sizes"] == {"staircase_sums": 5}


def test_a_large_sample_is_cut_into_few_units_that_no_smaller_unit_passes_for():
    study = Sums.for_a_study("paper", carrylens.Scope(), None, [])
    small, large = (dict(study.in_units("add", study.uniform(20, count))) for count in (200, 2000))
    assert len(small) < len(large) == 8 and not small.keys() & large.keys()
    assert [each for own in large.values() for each in own] == study.uniform(20, 2000)
