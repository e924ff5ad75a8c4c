import json
import shutil
import warnings
from unittest.mock import Mock

import pytest
import tiny
import torch
from studies import traced
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import carrylens
from carrylens import CarrylensError, Loading
from carrylens.addition.arithmetic.sampling import carry_pairs
from carrylens.addition.sums.engine import open_sums
from carrylens.engine import devices, saved
from carrylens.engine.identify import fingerprint


def state_of(model):
    modules = [
        (module.training, list(module._forward_hooks), list(module._forward_pre_hooks), vars(module).get("forward"))
        for module in model.modules()
    ]
    return modules, [(p.requires_grad, p.grad) for p in model.parameters()], model.config._attn_implementation


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_loaded_model_is_handed_back_as_it_was(interrupt):
    model, tokens, calls = tiny.model().train(), torch.tensor([[1, 5, 6, 7]]), []
    model.set_attn_implementation("sdpa")
    model.model.layers[0].eval().requires_grad_(False)

    def users_hook(*_):
        calls.append(1)
        if interrupt and len(calls) == 3:
            raise KeyboardInterrupt

    model.model.layers[2].register_forward_hook(users_hook)
    logits, before = model(tokens).logits, state_of(model)
    try:
        carrylens.trace(model, tokenizer=tiny.tokenizer(), site="mlp", count=4, candidates=2)
    except KeyboardInterrupt:
        assert interrupt
    assert len(calls) == 3 if interrupt else len(calls) > 3
    assert state_of(model) == before
    assert torch.equal(model(tokens).logits, logits)


def test_a_user_s_steering_hook_acts_once_on_a_resumed_pass(engine_for):
    hooked, pairs = tiny.model(), carry_pairs(1, 2, "find")
    hooked.model.layers[0].register_forward_hook(lambda _module, _inputs, output: output + 1)
    hooked.model.layers[1].register_forward_pre_hook(lambda _module, inputs: (inputs[0] + 1, *inputs[1:]))
    same = tiny.model()
    same.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: output + 2)
    first, second = (traced(engine_for(model), pairs) for model in (hooked, same))
    torch.testing.assert_close(first, second, atol=2e-6, rtol=0)


def test_a_model_that_ignores_the_attention_function_is_refused(monkeypatch, engine_for):
    stock = Mock(get_interface=lambda *_: modeling_llama.eager_attention_forward)
    monkeypatch.setattr(modeling_llama, "ALL_ATTENTION_FUNCTIONS", stock)
    with pytest.raises(CarrylensError, match="cannot run a LlamaForCausalLM"):
        engine_for(tiny.model())


def test_a_model_whose_attention_differs_is_refused(monkeypatch, engine_for):
    stock = modeling_llama.eager_attention_forward
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", lambda m, q, *a, **k: stock(m, 2 * q, *a, **k))
    with pytest.raises(CarrylensError, match="differ from those of its stock attention"):
        engine_for(tiny.model())


def test_a_bfloat16_checkpoint_loads_in_float32_with_the_same_fingerprint(tmp_path):
    folder = tiny.save(tiny.model().bfloat16(), tmp_path)
    with open_sums(folder) as auto, open_sums(folder, loading=Loading(dtype="bfloat16", device="cpu")) as half:
        assert (auto.model.dtype, half.model.dtype) == (torch.float32, torch.bfloat16)
        assert auto.fingerprint == half.fingerprint != fingerprint(tiny.model(seed=1))


def test_custom_code_is_never_run(random_model, tmp_path, cli):
    folder = shutil.copytree(random_model, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert "custom code" in cli("trace", folder, status=2)
    assert not (tmp_path / "ran").exists()


def test_pickled_and_damaged_weights_are_refused(random_model, tmp_path, cli):
    folder = shutil.copytree(random_model, tmp_path / "model")
    weights = folder / "model.safetensors"
    torch.save(AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    weights.write_bytes(weights.read_bytes()[:5000])
    assert "Cannot load" in cli("trace", folder, status=2)
    weights.unlink()
    assert "pickled ones are never read" in cli("trace", folder, status=2)


def test_a_loaded_model_needs_its_tokenizer_and_takes_no_loading_options():
    with pytest.raises(CarrylensError, match="needs its tokenizer"):
        carrylens.trace(tiny.model())
    with pytest.raises(CarrylensError, match="used as it is"):
        carrylens.trace(tiny.model(), tokenizer=tiny.tokenizer(), loading=Loading(dtype="bfloat16"))


def test_a_prompt_that_leads_to_no_digit_gets_a_warning(adder):
    with pytest.warns(carrylens.CarrylensWarning, match="closing space"):
        carrylens.behaviour(tiny.model(), tokenizer=tiny.tokenizer(), depths=[1], count=2)
    with warnings.catch_warnings(action="error", category=carrylens.CarrylensWarning):
        carrylens.behaviour(adder, prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE), depths=[1], count=2)


def test_a_screen_works_under_the_caller_s_inference_mode():
    model, options = tiny.model(), {"tokenizer": tiny.tokenizer(), "count": 2, "candidates": 2}
    with torch.inference_mode():
        inside = carrylens.trace(model, **options).frame
    assert inside.equals(carrylens.trace(model, **options).frame)


def test_a_model_with_offloaded_layers_gives_the_same_map_and_fingerprint(random_model, tmp_path, engine_for):
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places |= {"model.layers.1": "disk", "model.layers.2": "disk"}
    spread = AutoModelForCausalLM.from_pretrained(random_model, device_map=places, offload_folder=tmp_path)
    assert spread.model.layers[1].mlp.up_proj.weight.is_meta
    engines = engine_for(spread), engine_for(tiny.digit_writer())
    assert engines[0].fingerprint == engines[1].fingerprint
    maps = (traced(engine, carry_pairs(1, 4, "find"), method="screen", candidates=4) for engine in engines)
    torch.testing.assert_close(*maps, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("free", "dtype", "spread"), [(80, torch.float32, False), (24, torch.bfloat16, False), (12, torch.bfloat16, True)]
)
def test_seven_billion_weights_go_where_they_fit(free, dtype, spread, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "free_bytes", lambda _: free * devices.GIB)
    assert devices.placement(7 * 10**9, Loading()) == (dtype, "auto" if spread else torch.device("cuda"))


def test_a_cache_that_lacks_a_shard_is_not_taken_as_whole(tmp_path):
    for shard in (1, 2):
        assert not saved.holds_all_weights(tmp_path)
        (tmp_path / f"model-0000{shard}-of-00002.safetensors").touch()
    assert saved.holds_all_weights(tmp_path)
