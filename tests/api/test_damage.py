"""A changed model or a damaged folder gets its cause, and never a mixed or a wrong result."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import tiny
import torch
from studies import SMALL, assert_same_tables, unit_times

import carrylens
from carrylens import CarrylensError, Plan

STORED = Path(__file__).parents[1] / "stored"
LEAST = carrylens.Scope(depths=(1,), pairs=2, problems=2, skip=("circuit", "sites", "states", "repairs", "algorithm"))


@pytest.fixture
def folder(small_study, tmp_path):
    return shutil.copytree(small_study[0], tmp_path / "run")


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny.model(), config)


def one_weight(model, _tokenizer):
    with torch.no_grad():
        model.get_decoder().layers[1].mlp.up_proj.weight[0, 1] += 1e-4


def rope(model, _tokenizer):
    model.config.rope_parameters["rope_theta"] = 500.0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (one_weight, "its weights differ"),
        (rope, "rope_theta is 500.0, not 10000.0"),
        (lambda _, tokenizer: tokenizer.add_tokens(["zz"]), "its tokenizer differs"),
        (lambda model, _: model.base_model.disable_adapter_layers(), "adapters"),
    ],
)
def test_another_model_neither_resumes_a_study_nor_takes_a_plan(change, cause, tmp_path):
    model, tokenizer = with_lora(), tiny.tokenizer()
    calibration = carrylens.Calibration(pairs=2, problems=4, steps=1, heads=3)
    plan = carrylens.calibrate(model, "guided", tokenizer=tokenizer, calibration=calibration)
    for _ in range(2):
        carrylens.run_study(model, tokenizer=tokenizer, out=tmp_path, scope=LEAST)
    change(model, tokenizer)
    with pytest.raises(CarrylensError, match=cause):
        carrylens.run_study(model, tokenizer=tokenizer, out=tmp_path, scope=LEAST)
    with pytest.raises(CarrylensError, match=cause):
        carrylens.solve(model, ["1+2"], tokenizer=tokenizer, plan=plan)


def test_stored_plans_of_each_format_still_repair():
    for run in ("run-1-with-units", "run-2"):
        stored = STORED / run / "plans" / "redirect.json"
        assert Plan.load(stored).to_json() == json.loads(stored.read_text())
        assert list(carrylens.solve(STORED / "tuning-1", ["44+28"], plan=stored).frame["repair"]) == ["redirect"]


def test_swapped_files_count_as_damaged(folder, small_study, adder, cli):
    shutil.copy(folder / "units" / "behaviour" / "add-2.parquet", folder / "units" / "behaviour" / "add-1.parquet")
    shutil.copy(folder / "tables" / "effects.parquet", folder / "tables" / "confirmation.parquet")
    assert "confirmation" in cli("report", folder, status=2)
    before = unit_times(folder)
    cli("study", adder, "--out", folder, *SMALL)
    assert [path.name for path, when in unit_times(folder).items() if before[path] != when] == ["add-1.parquet"]
    assert_same_tables(folder, small_study[0])


@pytest.mark.parametrize("stored", ["run-1", "run-2", "tuning-1"])
def test_any_missing_or_mistyped_key_of_a_manifest_is_harmless_or_named(stored, tmp_path):
    folder = shutil.copytree(STORED / stored, tmp_path / "run")
    whole, refused = (folder / "manifest.json").read_text(), set()
    for key, value in json.loads(whole).items():
        for changed in ({}, {key: [1.5] if isinstance(value, dict) else {"a": 1.5}}):
            rest = {name: kept for name, kept in json.loads(whole).items() if name != key}
            (folder / "manifest.json").write_text(json.dumps(rest | changed))
            try:
                assert carrylens.open_study(folder).findings
            except CarrylensError:
                refused.add(key)
    assert {"model", "seconds", "tables", "prompting", "versions"} <= refused


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: plan["prompting"].update(shots=1.5),
        lambda plan: plan.update(strength=-1),
        lambda plan: plan.update(strength=1e9),
        lambda plan: plan["pointers"].update(digit={}),
    ],
)
def test_a_plan_with_an_impossible_value_is_refused(change):
    plan = json.loads((STORED / "run-1" / "plans" / "guided.json").read_text())
    change(plan)
    with pytest.raises(CarrylensError, match="is damaged"):
        Plan.from_json(plan)


def test_weights_that_are_not_finite_are_named():
    model = tiny.model()
    with torch.no_grad():
        model.model.norm.weight[0] = torch.nan
    with pytest.raises(CarrylensError, match=r"weight model\.norm\.weight is not finite"):
        carrylens.trace(model, tokenizer=tiny.tokenizer())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_on_standard_output_is_named():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "carrylens", "problems", "-"]
        done = subprocess.run(command, input="1+2", stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.partition(".")[0]) == (
        2,
        "Error: Cannot write the output: No space left on device",
    )


def test_limits_and_other_slips_are_refused_before_torch_is_imported(tmp_path):
    slips = [
        "study --sums 100001",
        "study --problems 100001",
        "study --memory 5000",
        "study --experiment missing.py",
        "trace --count 100001",
        "trace --heads 9.9",
        "patch --pairs missing.csv",
        "solve --problems missing.csv",
        "calibrate --repair guided --out plan.json --steps 10000001",
        "finetune some/model --out tuned --checkpoints 1001",
        "grow --out grown --width 100 --heads 3",
        "grow --out grown --max-depth 8",
    ]
    script = "import sys; from carrylens.cli.main import main\n"
    script += f"print({{main(slip.split()) for slip in {slips}}}, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "{2} False\n", done.stderr
    assert not list(tmp_path.glob("**/*.*"))
