import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import carrylens
from carrylens import Analysis, Growth, Training
from carrylens.addition.training import trainer
from carrylens.addition.training.mixture import answer_logits
from carrylens.addition.training.trainer import MuonWithAdamW, muon_matrices, own_passages

SHORT = ["--layers", 2, "--width", 32, "--max-digits", 4, "--max-depth", 1, "--steps", 12, "--checkpoints", 3]


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_a_grown_adder_adds_in_plain_transformers_and_in_other_commands(whole_tuning):
    model, tokenizer = (auto.from_pretrained(whole_tuning.folder) for auto in (AutoModelForCausalLM, AutoTokenizer))
    problems = [f"{x}+{y}" for x, y in zip(range(11, 90, 4), range(40, 20, -1), strict=True)]
    written = [
        tokenizer.decode(model.generate(**tokenizer(f"{text}=", return_tensors="pt"), max_new_tokens=5)[0, 7:])
        for text in problems
    ]
    solved = carrylens.solve(whole_tuning.folder, problems).frame
    assert written == [f"{output}</s>" for output in solved["output"]]
    assert solved["correct"].mean() > 0.7
    assert set(whole_tuning.tables["answers"]["width"]) == {1, 2, 3, 4}
    assert "prose" not in whole_tuning.tables
    assert not (whole_tuning.folder / "checkpoints").exists()


def test_stopped_and_resumed_it_gives_the_same_weights(tmp_path, cli, monkeypatch):
    cli("grow", "--out", tmp_path / "unbroken", *SHORT, "--no-analyse")
    calls = iter(range(1, 100))

    def stopping(*given):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return answer_logits(*given)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "answer_logits", stopping)
        assert "same command again" in cli("grow", "--out", tmp_path / "run", *SHORT, "--no-analyse", status=130)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["checkpoint-4"]
    cli("grow", "--out", tmp_path / "run", *SHORT, "--no-analyse")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    assert "heads = 4" in cli("grow", "--out", tmp_path / "run", *SHORT, "--heads", 2, status=2)


def test_several_seeds_and_depths_get_one_page(tmp_path, cli):
    sizes = ["--problems", 2, "--pairs", 2, "--checkpoints", 1, "--steps", 2, "--layers", 1, "--max-digits", 3]
    printed = cli("grow", "--out", tmp_path, "--seeds", 3, 4, "--depths", 1, 2, "--max-depth", 1, *sizes, "--json")
    folders = [Path(run["folder"]) for run in printed["runs"]]
    assert [folder.name for folder in folders] == [f"depth-{depth}-seed-{seed}" for depth in (1, 2) for seed in (3, 4)]
    assert not torch.equal(*(weights(folder)["lm_head.weight"] for folder in folders[:2]))
    page = Path(printed["report"]).read_text()
    assert "With training to depth 2, Target heads were confirmed in 0 of 2 seeds" in page
    assert "supported in 0 of 2" in page
    assert 'data-name="together"' in page


@pytest.mark.parametrize(
    ("sizes", "cause"), [({"width": 100, "heads": 3}, "multiple of 6"), ({"max_depth": 8}, "needs 9 digits")]
)
def test_sizes_that_cannot_work_get_their_cause(sizes, cause):
    with pytest.raises(carrylens.CarrylensError, match=cause):
        Growth(**sizes)


def test_muon_takes_the_steps_of_torch_s():
    ours, theirs, start = (tiny.model().requires_grad_() for _ in range(3))
    own = MuonWithAdamW(ours, Growth().recipe())
    stock = torch.optim.Muon(muon_matrices(theirs), 3e-3, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for pair in zip(muon_matrices(ours), muon_matrices(theirs), strict=True):
            pair[0].grad = pair[1].grad = torch.randn_like(pair[0])
        own.step(), stock.step()
    for new, expected, old in zip(*map(muon_matrices, (ours, theirs, start)), strict=True):
        assert (new - expected).norm() < 0.05 * (expected - old).norm()


def test_only_the_chosen_layers_move(random_model, tmp_path):
    training = Training(max_depth=1, steps=3, batch=2, trained_layers=1, checkpoints=1)
    carrylens.finetune(random_model, out=tmp_path, preset="gentle", training=training, analysis=Analysis(analyse=False))
    old, new = weights(random_model), weights(tmp_path)
    assert {name for name in old if not torch.equal(old[name], new[name])} == {n for n in old if ".layers.2." in n}


def test_the_passages_are_the_model_s_own():
    model, tokenizer = tiny.digit_writer(), tiny.tokenizer()
    with torch.no_grad():
        model.lm_head.weight *= 50
    said = []
    passages = own_passages(model, tokenizer, 3, 0, said.append)
    assert "0 of 3 passages" in said[0]
    assert passages == own_passages(model, tokenizer, 3, 0, print)
    for tokens, targets in passages:
        assert (tokens[0], tokens[1:]) == (tokenizer.bos_token_id, targets[:-1])
        assert (model(torch.tensor([tokens])).logits[0].argmax(-1) == torch.tensor(targets)).float().mean() > 0.8


def test_a_tuning_of_format_1_still_resumes(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "stored" / "tuning-1", tmp_path / "run")
    model = tiny.model(hidden_size=64, intermediate_size=128, num_hidden_layers=2, initializer_range=0.06)
    stored = json.loads((out / "manifest.json").read_text())["training"]
    found = carrylens.finetune(
        model,
        tokenizer=tiny.tokenizer(),
        out=out,
        training=Training(max_depth=1, max_digits=4, steps=800, learning_rate=4e-3, checkpoints=3),
        analysis=Analysis(analyse=False),
        prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE),
    )
    assert stored.items() < found.manifest["training"].items()
    assert len(found.tables["loss"]) == 800


def test_all_one_digit_sums_are_scored_and_the_methods_name_both_optimizers(whole_tuning):
    rows = whole_tuning.tables["answers"].query("width == 1 and step > 0")
    assert len(rows[["x", "y"]].drop_duplicates()) == 100
    methods = whole_tuning._said.methods
    assert "AdamW for the embeddings" in methods and "weight decay of 0.1" in methods and "rose for 1.5%" in methods
