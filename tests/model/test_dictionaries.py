"""Features of sparse dictionaries as parts, and the profiles of parts."""

import sys
from pathlib import Path

import pandas as pd
import planted
import pytest
import tiny
import torch
from pretend import Pretend

import carrylens
from carrylens import CarrylensError, Dictionary, Edit
from carrylens.experiments import features
from carrylens.study.manifest import TASK
from carrylens.study.record import Record

pytestmark = pytest.mark.xdist_group("dictionaries")
ROOT = Path(__file__).parents[2]
PAIRS = [("Tom met Ann so", "Sam met Bob to", "x", "y"), ("A red hat", "A big hat", "q", "r")]
TEXTS = [
    "".join(tiny.VOCABULARY[13 + (7 * row + 3 * at * at + at * row) % 12] for at in range(12)) for row in range(24)
]


def opened(stock, dictionary=None):
    return carrylens.open_model(stock, tokenizer=tiny.tokenizer(), dictionary=dictionary)


def signed(site, size=32, seed=0, writes=None, kept=None, **more):
    """Each of some rotated axes has a feature for either sign, so with all axes nothing is left out."""
    axes = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(seed))).Q[:, :kept]
    both = torch.cat([axes, -axes], 1)
    return Dictionary(site, lambda x: (x @ both.to(x)).relu(), lambda f: f @ both.to(f).T, writes, **more)


def with_hooks(stock, text, module_of, dictionary, change):
    """Return the last logits and the features, with plain hooks that edit the features and keep the error."""
    (read, reads_input), (written, writes_input) = module_of
    found = {}

    def reading(vectors):
        found["features"] = dictionary.encode(vectors[0])

    def writing(vectors):
        own = found["features"]
        return vectors + dictionary.decode(change(own.clone())) - dictionary.decode(own)

    handles = []
    for module, is_input, hook in ((read, reads_input, reading), (written, writes_input, writing)):
        if is_input:
            handles.append(module.register_forward_pre_hook(lambda _, given, hook=hook: hook(given[0])))
        else:
            handles.append(module.register_forward_hook(lambda _, __, made, hook=hook: hook(made)))
    with torch.no_grad():
        logits = stock(torch.tensor([tiny.tokenizer().encode(text)])).logits[0, -1]
    for handle in handles:
        handle.remove()
    return logits, found["features"]


def ends_of(stock, site, writes=None):
    layer = stock.model.layers[1]
    modules = {
        "L1RES": (layer, True),
        "L1OUT": (layer, False),
        "L3RES": (stock.model.layers[2], False),
        "L1H*": (layer.self_attn.o_proj, True),
        "L1MLP.in": (layer.mlp, True),
        "L1MLP": (layer.mlp, False),
        "L1MLP.out": (getattr(layer, "post_feedforward_layernorm", layer.mlp), False),
        "L1ATT.out": (layer.post_attention_layernorm, False),
    }
    return modules[site], modules[writes or site]


def require_plain_effects(stock, dictionary, ends):
    """A screen's leaders, a recording and a steered pass all equal those of plain hooks."""
    model, (base, source, target, foil) = opened(stock, dictionary), PAIRS[0]
    layer = model.dictionary_layers[0]
    target, foil = map(tiny.VOCABULARY.index, (target, foil))
    untouched, _ = with_hooks(stock, base, ends, dictionary, lambda own: own)
    _, given = with_hooks(stock, source, ends, dictionary, lambda own: own)
    torch.testing.assert_close(
        model.record(source, f"L{layer}F*", at="all")[f"L{layer}F*"][0], given, atol=1e-4, rtol=0
    )
    found = carrylens.patch(model, PAIRS[:1], site="feature", candidates=3, quiet=True).frame.query("exact")
    assert f"L{layer}ERR" in set(found["component"]) and found["effect"].abs().max() > 1e-3
    for row in found.query("site == 'feature'").itertuples():
        chosen = torch.arange(given.shape[1]) == row.feature
        moved = with_hooks(stock, base, ends, dictionary, lambda own, chosen=chosen: own.where(~chosen, given))[0]
        assert row.effect == pytest.approx(float((moved - untouched)[target] - (moved - untouched)[foil]), abs=1e-4)
    steered, _ = with_hooks(stock, base, ends, dictionary, lambda own: own + 2 * (torch.arange(own.shape[1]) == 5))
    torch.testing.assert_close(model.logits(base, edits=Edit.add(f"L{layer}F5", 2.0))[-1], steered, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "site", "writes"),
    [
        *(("llama", site, None) for site in ("L1RES", "L1OUT", "L3RES", "L1H*", "L1MLP.out")),
        ("llama", "L1MLP.in", "L1MLP"),
        ("gemma2", "L1MLP.in", "L1MLP.out"),
        ("gemma2", "L1ATT.out", None),
    ],
)
def test_features_at_each_site_equal_plain_hooks(family, site, writes):
    stock = tiny.model(family)
    require_plain_effects(stock, signed(site, writes=writes, kept=20, check=False), ends_of(stock, site, writes))


def test_all_features_and_the_error_together_are_the_whole_site():
    model = opened(tiny.model(), signed("L1MLP", kept=8, check=False))
    task = carrylens.read_task(PAIRS)
    patches = {"site": "L1MLP", "both": "L1F* L1ERR", "features": "L1F*"}
    found = model.measure(task, {name: Edit.patch(parts) for name, parts in patches.items()}).summary["value"]
    assert found[1] == pytest.approx(found[2], abs=1e-4) and abs(found[1] - found[3]) > 1e-3
    torch.testing.assert_close(model.logits("A hat", edits=Edit.scale("L1F*", 1)), opened(tiny.model()).logits("A hat"))


def trained(coder, reconstruct, stock, site, writes):
    """Fit a maker's own module to a tiny model's activations."""
    recorded = opened(stock).record(TEXTS + [text for pair in PAIRS for text in pair[:2]], [site, writes], at="all")
    read, written = (recorded[name][:, 1:].flatten(0, 1) for name in (site, writes))
    is_a_token = ~read[:, 0].isnan()
    optimizer = torch.optim.Adam(coder.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        (reconstruct(read[is_a_token]) - written[is_a_token]).square().mean().backward()
        optimizer.step()
    return read[is_a_token]


@pytest.mark.parametrize("is_a_transcoder", [False, True])
def test_a_folder_of_sparsify(is_a_transcoder, tmp_path):
    from sparsify import SparseCoder, SparseCoderConfig

    stock, site = tiny.model(), "L1MLP.in" if is_a_transcoder else "L1MLP"
    coder = SparseCoder(
        32, SparseCoderConfig(num_latents=128, k=24, transcode=is_a_transcoder, skip_connection=is_a_transcoder)
    )
    vectors = trained(coder, lambda x: coder(x).sae_out, stock, site, "L1MLP")
    coder.save_to_disk(tmp_path / "layers.1.mlp")
    dictionary = Dictionary.load(tmp_path / "layers.1.mlp")
    values, indices, _ = coder.encode(vectors)
    features = dictionary.encode(vectors)
    assert dictionary.site == site and torch.equal(features.gather(1, indices), values)
    torch.testing.assert_close(dictionary.decode(features), coder.decode(values, indices), atol=1e-4, rtol=0)
    require_plain_effects(stock, dictionary, ends_of(stock, site, "L1MLP"))


@pytest.mark.parametrize("is_a_transcoder", [False, True])
def test_a_folder_of_sae_lens(is_a_transcoder, tmp_path):
    import sae_lens

    stock = tiny.model()
    if is_a_transcoder:
        sites = "L1MLP.in", "L1MLP.out"
        coder = sae_lens.Transcoder(sae_lens.TranscoderConfig(d_in=32, d_sae=128, d_out=32, apply_b_dec_to_input=False))
        coder.cfg.metadata.hook_name, coder.cfg.metadata.hook_name_out = "blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out"
    else:
        sites = "L1OUT", "L1OUT"
        coder = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=32, d_sae=128))
        coder.cfg.metadata.hook_name = "blocks.1.hook_resid_post"
    vectors = trained(coder, coder, stock, *sites)
    coder.save_model(tmp_path)
    dictionary = Dictionary.load(tmp_path)
    assert dictionary.ends == tuple(map(carrylens.Component.parse, sites))
    assert torch.equal(dictionary.encode(vectors), coder.encode(vectors))
    require_plain_effects(stock, dictionary, ends_of(stock, *sites))


def test_without_its_package_a_dictionary_says_what_to_install(tmp_path, monkeypatch, cli, adder):
    (tmp_path / "cfg.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "sae_lens", None)
    monkeypatch.setitem(sys.modules, "sparsify", None)
    assert "carrylens[saelens]" in cli("profile", adder, "L0F1", "--dictionary", tmp_path, status=2)
    (tmp_path / "sae.safetensors").touch()
    assert "carrylens[sparsify]" in cli("profile", adder, "L0F1", "--dictionary", tmp_path, status=2)
    assert "--dictionary" in cli("profile", adder, "L0F1", "--template", tiny.ADDER_TEMPLATE, status=2)


def of_the_leading_directions(stock, fitted_at, site, centre=False):
    vectors = opened(stock).record(TEXTS, fitted_at, at="all")[fitted_at][:, 1:].flatten(0, 1)
    vectors = vectors - centre * vectors.mean(1, keepdim=True)
    mean = vectors.mean(0)
    axes = torch.linalg.svd(vectors - mean).Vh[:14].T
    return Dictionary(site, lambda x: (x - mean) @ axes, lambda features: features @ axes.T + mean)


def test_a_dictionary_that_does_not_fit_is_refused_with_the_likely_cause():
    stock, own = tiny.model(), signed("L1RES")
    order = torch.randperm(64, generator=torch.Generator().manual_seed(0))
    shifted = tiny.model("gpt2")
    shifted.transformer.wpe.weight.data += 5
    refused = [
        (stock, Dictionary("L1RES", own.encode, lambda features: own.decode(features[:, order])), "another model"),
        (stock, of_the_leading_directions(stock, "L2MLP", "L1MLP"), "it is for L2MLP"),
        (shifted, of_the_leading_directions(shifted, "L0RES", "L0RES", centre=True), "centred"),
        (stock, signed("L1RES", size=16), "has 32 numbers"),
    ]
    for model, dictionary, cause in refused:
        with pytest.raises(CarrylensError, match=cause):
            opened(model, dictionary).record(TEXTS, "L*F*")
    assert (
        opened(stock, of_the_leading_directions(stock, "L2MLP", "L2MLP")).record(TEXTS, "L2F*")["L2F*"].shape[1] == 14
    )
    with pytest.raises(CarrylensError, match="cross-layer"):
        signed("L1MLP.in", writes="L2MLP")


def with_a_planted_feature():
    """Feature 7 of the attention's output is the carry, and all others are the other axes."""
    order = torch.arange(64).roll(7 - planted.CARRY)
    return Dictionary("L1ATT", lambda x: x[:, order], lambda features: features[:, order.argsort()])


def test_a_planted_feature_is_found_by_a_study_and_by_a_hypothesis(tmp_path):
    model = opened(planted.with_two_variables(), with_a_planted_feature())
    pairs = [
        (f"{base}=", f"{source}=", source.answer[0], base.answer[0])
        for base, source in carrylens.sample_pairs(60, width=6)
    ]
    scope = carrylens.Scope(pairs=16, skip=("circuit",))
    study = carrylens.run_study(model, task=pairs, scope=scope, out=tmp_path / "study", quiet=True)
    assert study.to_json()["top_features"] == ["L1F7"] and any("L1F7 (100%" in each for each in study.findings)
    shares = study.tables["feature_tests"].groupby(["of", "kind"])["effect"].mean()["feature"]
    assert shares[["random", "error"]].abs().max() < 1e-4 and "profile-l1f7" in study.charts
    with pytest.raises(CarrylensError, match="dictionaries are not"):
        carrylens.run_study(
            model, task=pairs, scope=scope, out=study.folder, dictionary=signed("L1ATT", 64), quiet=True
        )

    from variables.test_hypotheses import SUM

    carry = carrylens.Hypothesis(
        sample=SUM.sample, text=SUM.text, variables={"carry": SUM.variables["carry"]},
        answer=lambda x, y, carry: str(x + y + carry),
    )  # fmt: skip
    found = carrylens.variable(model, hypothesis=carry, within="features", steps=15, count=48, out=tmp_path / "carry")
    assert found.found and found.parts == {"carry": ["L1F7"]}


@pytest.mark.parametrize(("neurons_move", "features_lead"), [(0.2, True), (0.8, False)])
def test_features_lead_a_page_only_if_they_beat_the_neurons(neurons_move, features_lead):
    shares = {("feature", "together"): 0.8, ("neuron", "together"): neurons_move, ("feature", "error"): 0.1}
    tests = pd.DataFrame(
        {"of": site, "kind": kind, "component": kind, "pair": pair, "effect": share + pair % 2 / 20, "whole": 1.0}
        for (site, kind), share in shares.items()
        for pair in range(20)
    )
    effects = pd.DataFrame([{"site": "feature", "layer": 1, "head": 7, "effect": 0.8, "exact": True}])
    run = Record(None, {"feature_tests": tests, "feature_effects": effects}, TASK)
    _, together = features.experiment.results("findings", run)
    assert together.estimate.value == pytest.approx(0.825)
    assert (together.weight > 2) == features_lead


def test_the_carry_s_study_and_trace_take_a_dictionary(adder, tmp_path):
    model = carrylens.open_model(adder, prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE))
    dictionary = signed("L1RES", 64)
    assert carrylens.trace(model, site=dictionary, at="last", count=8, quiet=True).summary["feature"].notna().any()
    scope = carrylens.Scope(depths=(1,), pairs=12, problems=2, skip=("algorithm", "states", "repairs"))
    study = carrylens.run_study(model, dictionary=dictionary, scope=scope, out=tmp_path, quiet=True)
    assert set(study.tables["feature_tests"]["kind"]) == {"alone", "together", "random", "error"}
    assert "features" in study.charts


def test_features_and_profiles_mix_no_devices(monkeypatch):
    from engine.test_devices import on_gpus

    monkeypatch.setattr("carrylens.engine.devices.free_bytes", lambda _: 2**32)

    def effects(stock):
        model = opened(stock, signed("L1RES"))
        patched = carrylens.patch(model, PAIRS, site="feature", candidates=2, quiet=True).frame["effect"]
        return [*patched, *carrylens.profile(model, "L1H0", PAIRS).tokens["logit"]]

    expected, stock = effects(tiny.model()), on_gpus(tiny.model(), 2)
    with Pretend():
        assert effects(stock) == pytest.approx(expected, abs=1e-3)


def test_a_profile_on_sums_follows_any_digit_and_column(tmp_path, cli):
    model = carrylens.open_model(
        planted.adder(), tokenizer=tiny.tokenizer(), prompting=carrylens.Prompting(template="{x}+{y}=")
    )
    shapes = {("L0H0", 3): "x_digit", ("L0H1", 3): "y_digit", ("L0H2", 4): "ramp", ("L1N2", 3): "ramp"}
    for (part, column), shape in shapes.items():
        assert carrylens.profile(model, part, digit=3, column=column, width=6).shape == shape
    total = carrylens.profile(model, model.subspace("L2OUT", torch.eye(64)[planted.TOTAL]), digit=3, width=6)
    assert total.shape == "period 10" and total.sentences[-1] == "This is a description, and no test."
    total.save(tmp_path / "total.svg")
    assert "x digit" in (tmp_path / "total.svg").read_text()


def test_what_a_part_promotes_is_its_direct_effect():
    stock = tiny.model()
    profile = carrylens.profile(opened(stock), "L1N3", PAIRS[:1], at="last")
    later, tokens = stock.model.layers[2], torch.tensor([tiny.tokenizer().encode(PAIRS[0][1])])
    kept = {}
    for module in (later.self_attn, later.mlp):
        module.register_forward_hook(lambda own, _, made: kept.setdefault(own, made))
    with torch.no_grad():
        untouched = stock(tokens).logits[0, -1]
        stock.model.layers[1].mlp.down_proj.weight[:, 3] = 0
        effects = untouched - stock(tokens).logits[0, -1]
    assert list(profile.tokens["logit"][:8]) == pytest.approx(
        (effects - effects.mean()).topk(8).values.tolist(), abs=1e-4
    )


@pytest.mark.hub
def test_a_name_mover_promotes_the_name_that_it_looks_at_and_a_negative_one_suppresses_it(cli):
    model = carrylens.open_model("openai-community/gpt2")
    task = carrylens.read_task(ROOT / "examples" / "indirect_objects.csv").select(range(12))
    for head, does in (("L9H9", "promotes"), ("L10H7", "suppresses")):
        profile = carrylens.profile(model, head, task, by="template")
        assert f"It {does} the token that it looks at" in repr(profile)
        assert (profile.frame["looks_at"] == [pair.targets.texts[0] for pair in task.pairs]).mean() > 0.7


@pytest.mark.parametrize("name", ["token", "part", "weight", "value", "n", "sum"])
def test_a_profile_keeps_a_user_s_column_of_any_name(name, adder, tmp_path):
    rows = [(f"{x}1+22=", f"{x}8+2{y}=", "3", "4", x) for x in range(1, 7) for y in range(3, 9)]
    profiles = [
        carrylens.profile(adder, "L1H1", pd.DataFrame(rows, columns=["base", "source", "target", "foil", own]), by=own)
        for own in (name, "plain")
    ]
    assert list(profiles[0].explained.values()) == list(profiles[1].explained.values()) != [0]
    profiles[0].save(tmp_path / "profile.csv")
