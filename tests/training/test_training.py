import json
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import gpu
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file
from studies import HEADS_ONLY
from transformers import AutoModelForCausalLM

import carrylens
from carrylens import CarrylensWarning, Prompting
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.training import job, trainer
from carrylens.addition.training.job import Processes
from carrylens.addition.training.mixture import answer_logits
from carrylens.engine.saved import SavedModel
from carrylens.methods.model import TUNED_PROMPT

SHORT = ["--max-depth", 2, "--steps", 24, "--batch", 5, "--checkpoints", 6, "--trained-layers", 0, "--no-analyse"]
# A thread of gloo's that is still there when Python shuts down aborts the process now and then.
MAIN_THAT_COUNTS_THREADS = """
import sys
from pathlib import Path
from carrylens.cli.main import main
assert main() == 0
threads = [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]
assert not [name for name in threads if "gloo" in name], threads
"""


def weights(folder):
    return load_file(folder / "model.safetensors")


def command(*arguments, program=("-m", "carrylens")):
    return list(map(str, [sys.executable, *program, "finetune", *arguments]))


@pytest.fixture(scope="module")
def unbroken(random_model, tmp_path_factory):
    training = carrylens.Training(max_depth=2, steps=24, batch=5, checkpoints=6, trained_layers=0)
    out = tmp_path_factory.mktemp("tuned") / "short"
    return carrylens.finetune(
        random_model, out=out, training=training, analysis=carrylens.Analysis(analyse=False)
    ).folder


def test_its_template_is_remembered_by_every_command(whole_tuning, tmp_path, cli):
    cli("study", whole_tuning.folder, "--out", tmp_path, *HEADS_ONLY)
    assert carrylens.open_study(tmp_path).manifest["example_prompt"] == "44+28="
    plan = carrylens.calibrate(whole_tuning.folder, "paper", calibration=carrylens.Calibration(pairs=2, depths=(1,)))
    assert plan.prompting.template == tiny.ADDER_TEMPLATE
    with pytest.warns(CarrylensWarning, match="tuned with another prompt"):
        carrylens.solve(whole_tuning.folder, ["1+2"], prompting=Prompting(shots=1))
    assert "no figures in common" in cli("report", whole_tuning.folder, tmp_path, status=2)
    assert "folder of a finetune command" in cli("study", whole_tuning.folder, "--out", whole_tuning.folder, status=2)


def test_one_call_trains_and_analyses_both_models_and_the_checkpoints(whole_tuning):
    tables, printed = whole_tuning.tables, json.loads(json.dumps(whole_tuning.to_json()))
    steps = whole_tuning.manifest["steps"]
    assert tables["loss"]["step"].tolist() == list(range(1, steps + 1))
    assert set(tables["effects"]["step"]) == set(tables["circuit"]["step"]) == {0, steps}
    assert set(tables["history"]["step"]) == {0, *tables["held_out"]["step"]}
    assert set(tables["behaviour"]["width"]) == {4}
    sums = tables["answers"].query("width == 3").groupby("step")["first_digit"].mean()
    assert sums[steps] > sums[0] + 0.25
    assert {(row["depth"], row["kind"]) for row in printed["accuracy"]} == {
        (d, k) for d in (1, 2, 3) for k in ("CC", "OC")
    }
    assert len(printed["verdicts"]) == 9


def test_a_tuned_model_of_format_version_1_still_opens(tmp_path, cli):
    stored = Path(__file__).parents[1] / "stored" / "tuning-1"
    tuning = carrylens.open_study(stored)
    assert tuning.to_json()["accuracy"][0]["n"] == 24
    assert tuning.top_heads[1]
    cli("report", stored, "--out", tmp_path / "page.html")
    assert 'data-name="generalisation"' in (tmp_path / "page.html").read_text()
    sums = tuning.tables["behaviour"].query("step > 0 and depth == 1")
    solved = carrylens.solve(stored, sums["x"] + "+" + sums["y"]).frame
    assert solved["output"].str[0].tolist() == sums["output"].str[0].tolist()


def test_killed_training_resumes_to_the_same_weights(unbroken, random_model, tmp_path, cli):
    out = tmp_path / "run"
    with subprocess.Popen(command(random_model, "--out", out, *SHORT), stderr=subprocess.DEVNULL) as process:
        while not (out / "checkpoints" / "checkpoint-12").exists() and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    first = out / "checkpoints" / "checkpoint-8" / "model.safetensors"
    saved = first.stat().st_mtime_ns
    assert not (out / "config.json").exists()
    cli("finetune", random_model, "--out", out, *SHORT)
    assert first.stat().st_mtime_ns == saved
    torch.testing.assert_close(weights(out), weights(unbroken), atol=1e-6, rtol=0)
    assert (weights(out)["lm_head.weight"] - weights(random_model)["lm_head.weight"]).abs().max() > 1e-3
    assert len(carrylens.open_study(out).tables["loss"]) == 24


@pytest.fixture
def half_trained(unbroken, random_model, tmp_path, cli, monkeypatch):
    calls = iter(range(1, 100))
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "answer_logits", lambda *given: answer_logits(*given) / (next(calls) != 10))
        cli("finetune", random_model, "--out", tmp_path / "run", *SHORT, status=2)
    return tmp_path / "run"


@pytest.mark.parametrize("name", ["optimizer.pt", "trainer_state.json", "held_out.json", "model.safetensors"])
def test_a_damaged_checkpoint_is_never_trained_on(name, half_trained, unbroken, random_model, cli):
    file = half_trained / "checkpoints" / "checkpoint-8" / name
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    assert "checkpoint-8" in cli("finetune", random_model, "--out", half_trained, *SHORT, status=2)
    file.write_bytes(whole)
    cli("finetune", random_model, "--out", half_trained, *SHORT)
    torch.testing.assert_close(weights(half_trained), weights(unbroken), atol=1e-6, rtol=0)


def test_an_earlier_checkpoint_without_its_optimizer_is_refused(half_trained, random_model, cli):
    shutil.rmtree(half_trained / "checkpoints" / "checkpoint-8")
    assert "optimizer.pt is missing" in cli("finetune", random_model, "--out", half_trained, *SHORT, status=2)


def test_running_a_finished_tuning_again_loses_nothing(random_model, tmp_path, cli):
    flags = [random_model, "--out", tmp_path, "--max-depth", 1, "--max-digits", 2, "--steps", 2, "--batch", 2]
    flags += ["--problems", 2, "--pairs", 2]
    cli("finetune", *flags, "--keep-checkpoints", "--no-analyse")
    cli("finetune", *flags)
    before = carrylens.open_study(tmp_path).tables
    cli("finetune", *flags)
    assert (tmp_path / "checkpoints" / "checkpoint-1").exists()
    for folder in ("checkpoints", "units/history"):
        shutil.rmtree(tmp_path / folder)
    assert "'float32', and this one has 'bfloat16'" in cli("finetune", *flags, "--dtype", "bfloat16", status=2)
    cli("finetune", *flags)
    for name, table in before.items():
        pd.testing.assert_frame_equal(carrylens.open_study(tmp_path).tables[name], table)
    assert "needs no new training" in cli("finetune", *flags[:-1], 4, status=2)


def test_two_processes_train_as_one_and_leave_no_thread(unbroken, random_model, tmp_path, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    (tmp_path / "main.py").write_text(MAIN_THAT_COUNTS_THREADS)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
        tmp_path / "main.py",
    ]
    arguments = [random_model, "--out", tmp_path / "run", *SHORT, "--device", "cpu", "--json"]
    done = subprocess.run(command(*arguments, program=torchrun), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["folder"] == str(tmp_path / "run")
    assert len(list((tmp_path / "run" / "checkpoints" / "checkpoint-24").glob("rng_state_*"))) == 2
    torch.testing.assert_close(weights(tmp_path / "run"), weights(unbroken), atol=2e-5, rtol=0)


def test_a_loss_that_is_not_finite_stops_and_leaves_the_last_good_checkpoint(random_model, tmp_path, cli, monkeypatch):
    calls = iter(range(1, 100))
    monkeypatch.setattr(trainer, "answer_logits", lambda *given: answer_logits(*given) / (next(calls) != 12))
    message = cli("finetune", random_model, "--out", tmp_path, *SHORT, status=2)
    assert "not finite at step 12" in message
    assert str(last := tmp_path / "checkpoints" / "checkpoint-8") in message
    assert all(weight.isfinite().all() for weight in AutoModelForCausalLM.from_pretrained(last).parameters())
    assert not (tmp_path / "checkpoints" / "checkpoint-12").exists()


def test_a_folder_that_holds_something_else_is_never_overwritten(unbroken, random_model, tmp_path, cli):
    model = shutil.copytree(random_model, tmp_path / "model")
    for out, changes, message in ((model, [], "not a run's"), (unbroken, ["--seed", 1], "seed = 0")):
        before = (out / "model.safetensors").read_bytes()
        assert message in cli("finetune", model, "--out", out, *SHORT, *changes, status=2)
        assert (out / "model.safetensors").read_bytes() == before


def test_what_cannot_fit_is_refused_before_the_weights_load(random_model, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(SavedModel, "load", lambda *_: pytest.fail("the weights were loaded"))
    assert "context holds 256" in cli("finetune", random_model, "--out", tmp_path / "a", "--max-digits", 90, status=2)
    monkeypatch.setattr(job, "free_bytes", lambda _: 2**28)
    assert "0.2 GiB is free" in cli("finetune", random_model, "--out", tmp_path / "a", status=2)
    assert not (tmp_path / "a").exists()


def test_a_loaded_model_is_left_as_it_was_and_the_analysis_can_follow_later(tmp_path):
    model = tiny.digit_writer().to(torch.bfloat16)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    options = {"tokenizer": tiny.tokenizer(), "out": tmp_path, "preset": "paper"}
    options["training"] = carrylens.Training(max_depth=1, max_digits=2, steps=2, batch=2)
    assert len(carrylens.finetune(model, analysis=carrylens.Analysis(analyse=False), **options).findings) == 1
    saved = (tmp_path / "model.safetensors").stat().st_mtime_ns
    assert len(carrylens.finetune(model, analysis=carrylens.Analysis(problems=2, pairs=2), **options).findings) > 3
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == saved
    assert weights(tmp_path)["lm_head.weight"].dtype == torch.float32
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not hasattr(model.config, TUNED_PROMPT)


def test_a_tuning_of_the_first_release_goes_on_with_the_recipe_that_it_began_with(random_model, tmp_path, cli):
    flags = [random_model, "--out", tmp_path, "--max-depth", 1, "--steps", 2, "--no-analyse"]
    cli("finetune", *flags, "--learning-rate", 2e-4, "--held", 0, "--no-close-calls", "--trained-layers", 0)
    cli("finetune", *flags)
    assert "held = 0.0" in cli("finetune", *flags, "--held", 0.5, status=2)


def test_the_memory_estimate_follows_the_recipe():
    config = tiny.model().config
    config.update({"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 8192})
    prompter = Prompter(tiny.tokenizer(), Prompting())

    def memory(preset="laptop", **changes):
        recipe = carrylens.Training(**changes).recipe(preset)
        return job.Needs.of(config, prompter, recipe, Processes.launched()).memory

    assert memory(trained_layers=6) < memory(optimizer="muon") < memory() < memory("gentle") < memory(batch=64)
    assert memory() < memory(trained_layers=0)
    assert memory(trained_layers=0) > 4 * 4 * 24 * 3 * 2048 * 8192


def test_a_capped_attention_is_trained_with_its_cap(tmp_path, monkeypatch):
    # As in the versions of transformers that let Gemma 2 use the fused attention.
    monkeypatch.setattr("transformers.Gemma2PreTrainedModel._supports_sdpa", True)
    losses = []
    for implementation in ("eager", "sdpa"):
        model = tiny.model("gemma2", sliding_window=256)
        model.config._attn_implementation = implementation
        training = carrylens.Training(steps=1, batch=4, max_depth=1, max_digits=3)
        how = {"tokenizer": tiny.tokenizer(), "training": training, "analysis": carrylens.Analysis(analyse=False)}
        losses.append(carrylens.finetune(model, out=tmp_path / implementation, **how).tables["loss"]["loss"][0])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_the_paper_s_recipe_fits_gemma_2_on_one_large_gpu():
    config, prompter = gpu.config_of("Gemma2-2B"), Prompter(tiny.tokenizer(), Prompting(prefix="paper"))
    of_gemma = partial(job.Needs.of, config, prompter, carrylens.Training().recipe("paper"), Processes.launched())
    assert of_gemma().memory > 78 * 2**30 > of_gemma(78 * 2**30).memory
    assert (of_gemma().passes, of_gemma(78 * 2**30).recomputes, of_gemma(2**30).recomputes) == (1, False, True)


def test_a_step_in_several_passes_trains_the_same_model(unbroken, random_model, tmp_path, cli, monkeypatch):
    whole, passes = job.Needs.of, []
    monkeypatch.setattr(job.Needs, "of", lambda *given: replace(whole(*given), passes=3, recomputes=True))
    monkeypatch.setattr(
        trainer,
        "answer_logits",
        lambda *given: passes.append(given[0].is_gradient_checkpointing) or answer_logits(*given),
    )
    cli("finetune", random_model, "--out", tmp_path, *SHORT)
    assert passes == [True] * 3 * 24
    torch.testing.assert_close(weights(tmp_path), weights(unbroken), atol=2e-5, rtol=0)
    losses = (carrylens.open_study(folder).tables["loss"] for folder in (tmp_path, unbroken))
    pd.testing.assert_frame_equal(*losses, atol=1e-4)
