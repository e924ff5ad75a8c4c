"""Models as people keep them: with adapters, quantised, set up for training, offloaded, or in half precision."""

import weakref

import families
import peft
import pytest
import tiny
import torch
from pandas.testing import assert_frame_equal
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import carrylens
from carrylens import Analysis, CarrylensError, Training
from carrylens.addition.training.mixture import answer_logits, pack
from carrylens.addition.training.trainer import choose_trained
from carrylens.engine import devices, saved

TEXT = torch.tensor([tiny.tokenizer().encode("Hello")])


def adapted(folder):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()


def traced(model):
    return carrylens.trace(model, tokenizer=tiny.tokenizer(), count=4, candidates=3).frame


def test_a_lora_folder_opens_with_its_adapter_on(random_model, tmp_path, monkeypatch):
    (model := adapted(random_model)).save_pretrained(tmp_path)
    found = carrylens.open_model(tmp_path).logits("Hello")
    assert_close(found, model(TEXT).logits[0], atol=1e-4, rtol=0)
    assert (found - carrylens.open_model(random_model).logits("Hello")).abs().max() > 0.01
    monkeypatch.setattr(saved, "find_spec", lambda _: None)
    with pytest.raises(CarrylensError, match=r"carrylens\[lora\]"):
        carrylens.open_model(tmp_path)


def test_a_tuned_peft_model_reopens(random_model, tmp_path):
    model, training = adapted(random_model), Training(max_depth=1, steps=1, batch=2, learning_rate=1e-9)
    carrylens.finetune(
        model, tokenizer=tiny.tokenizer(), out=tmp_path, training=training, analysis=Analysis(analyse=False)
    )
    assert_close(carrylens.open_model(tmp_path).logits("Hello"), model(TEXT).logits[0], atol=1e-4, rtol=0)


def test_gradient_checkpointing_and_autocast_change_nothing():
    model = tiny.model()
    expected = traced(model)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    with torch.autocast("cpu", torch.bfloat16):
        assert_frame_equal(traced(model.train()), expected)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_gemma_opens_in_half_precision(family):
    for seed in range(5):
        assert carrylens.open_model(tiny.model(family, seed).bfloat16(), tokenizer=tiny.tokenizer()).layers == 3


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_reports_its_noise_floor():
    model = torch.ao.quantization.quantize_dynamic(tiny.model(initializer_range=0.05), {torch.nn.Linear})
    rows = carrylens.trace(model, tokenizer=tiny.tokenizer(), count=4, method="exact").frame
    assert rows["noise"].max() > 0 == traced(tiny.model())["noise"].max()


def test_packed_weights_are_sized_by_their_bytes(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    save_file({"packed": torch.zeros(1000, dtype=torch.int32), "norm": torch.zeros(10).half()}, file := tmp_path / "m")
    floats, packed = saved.SavedModel("", tmp_path, None)._sizes([file], torch.device("cpu"))
    monkeypatch.setattr(devices, "free_bytes", lambda _: 5000)
    assert (floats, packed, devices.placement(floats, carrylens.Loading(), packed)[0]) == (10, 4000, torch.float32)


def test_every_trained_weight_of_a_model_with_vision_gets_a_gradient():
    """DDP waits for each."""
    model = families.model("Gemma 3 with vision")
    choose_trained(model, Training(trained_layers=0).recipe("laptop"))
    answer_logits(model, pack([([1, 5, 6], [6, 2])])).sum().backward()
    assert {weight.grad is not None for weight in model.parameters() if weight.requires_grad} == {True}
    assert not any(weight.requires_grad for weight in model.model.vision_tower.parameters())


def test_a_screen_does_not_keep_offloaded_weights(random_model, tmp_path, monkeypatch):
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places |= {"model.layers.1": "disk", "model.layers.2": "disk"}
    model = AutoModelForCausalLM.from_pretrained(random_model, device_map=places, offload_folder=tmp_path)
    linear, grad, seen, alive = torch.nn.functional.linear, torch.autograd.grad, [], []

    def noting(x, weight, bias=None):
        if weight.shape == (48, 32) and x.requires_grad and weight is not model.model.layers[0].mlp.up_proj.weight:
            seen.append(weakref.ref(weight))
        return linear(x, weight, bias)

    def counting(*given):
        alive.append(sum(each() is not None and not each().is_meta for each in seen))
        return grad(*given)

    monkeypatch.setattr(torch.nn.functional, "linear", noting)
    monkeypatch.setattr(torch.autograd, "grad", counting)
    traced(model)
    assert len(seen) > 4
    assert max(alive) <= 2


def test_without_onednn_s_private_product_the_plain_one_serves(monkeypatch):
    expected = traced(tiny.model())
    monkeypatch.setattr(torch.ops, "mkldnn", object(), raising=False)
    assert_frame_equal(traced(tiny.model()), expected, atol=1e-5)


def test_a_fit_that_runs_out_of_memory_splits_its_batch(adder, monkeypatch):
    def fitted():
        calibration = carrylens.Calibration(pairs=2, problems=8, steps=3, heads=8)
        prompting = carrylens.Prompting(template=tiny.ADDER_TEMPLATE)
        plan = carrylens.calibrate(adder, "guided", calibration=calibration, prompting=prompting)
        return torch.tensor(list(plan.pointers["digit"].values()))

    expected, forward = fitted(), carrylens.engine.core.Engine._call

    def scarce(self, tokens, current, enter, last_tokens, last_layer, position_ids):
        if enter and position_ids is not None and len(tokens) > 3:
            raise torch.OutOfMemoryError
        return forward(self, tokens, current, enter, last_tokens, last_layer, position_ids)

    monkeypatch.setattr(carrylens.engine.core.Engine, "_call", scarce)
    with pytest.warns(carrylens.CarrylensWarning, match="halved"):
        assert_close(fitted(), expected, atol=2e-3, rtol=0)
