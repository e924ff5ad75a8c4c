"""Edges, neurons and circuits, against plain hooks."""

import json
import re
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import families
import numpy as np
import pandas as pd
import pytest
import slow
import tiny
import torch
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

import carrylens
from carrylens import CarrylensError, CarrylensWarning
from carrylens.methods.circuits.edges import EdgeModel
from carrylens.methods.circuits.graph import Graph, in_order
from carrylens.methods.circuits.search import Search
from carrylens.methods.patching.pairs import TokenPair

NAMES = ("Ann", "Sue", "Tom", "Bob", "Joe", "Kim", "Eve", "Max", "Ida")
PAIRS = [(f"So {a} met us", f"So {b} met us", b[0], a[0]) for a, b in pairwise(NAMES)]
KINDS = ["llama", "gemma2", "qwen3", "gpt2"]
ADDER = Path(__file__).parents[1] / "adders" / "seed-5"


def opened(stock):
    return carrylens.open_model(stock, tokenizer=tiny.tokenizer())


class Plain:
    """One pair, with whole passes of the stock model."""

    def __init__(self, stock, pair):
        self.stock, self.is_gpt2 = stock, stock.config.model_type == "gpt2"
        self.layers = stock.transformer.h if self.is_gpt2 else stock.model.layers
        self.base, self.source = (tiny.tokenizer().encode(text) for text in pair[:2])
        self.target, self.foil = map(tiny.VOCABULARY.index, pair[2:])

    def lead(self, logits):
        return float(logits[self.target] - logits[self.foil])

    @torch.no_grad()
    def written(self, seen, sender):
        if sender == "embed":
            return seen["residual", 0]
        index = int(sender[1])
        layer = self.layers[index]
        if sender.endswith("MLP"):
            return getattr(layer, "post_feedforward_layernorm", lambda same: same)(seen["mlp", index])
        alone = seen["head", index] * (torch.arange(4) == int(sender[3]))[:, None, None]
        share = (layer.attn.c_proj if self.is_gpt2 else layer.self_attn.o_proj)(alone.transpose(0, 1).flatten(1))
        whole = seen["attention", index]
        return (
            share * layer.post_attention_layernorm(whole) / whole
            if hasattr(layer, "pre_feedforward_layernorm")
            else share
        )

    def reading(self, receiver, change):
        """The base's logits and activations when the receiver alone reads so much more."""
        if receiver == "logits":
            norm = self.stock.transformer.ln_f if self.is_gpt2 else self.stock.model.norm
        else:
            names = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2")
            layer, names = self.layers[int(receiver[1])], names if "MLP" in receiver else ("input_layernorm", "ln_1")
            norm = next(getattr(layer, name) for name in names if hasattr(layer, name))
        seen = {}

        def visit(site, index, activation):
            if "." in receiver and (site[0], index) == (receiver[-1], int(receiver[1])):
                activation[int(receiver[3])] = changed[site, index][int(receiver[3])]
            seen[site, index] = activation

        with ExitStack() as stack:
            stack.enter_context(norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + change))
            changed = slow.activations(self.stock, self.base)
            if "." in receiver:
                stack.close()
            return slow.logits(self.stock, self.base, visit), seen

    def effect(self, sender, *receivers):
        old, new = slow.activations(self.stock, self.base), slow.activations(self.stock, self.source)
        for receiver in receivers:
            logits, new = self.reading(receiver, self.written(new, sender) - self.written(old, sender))
            sender = receiver.partition(".")[0]
        return self.lead(logits) - self.lead(slow.logits(self.stock, self.base))


@pytest.mark.parametrize("family", KINDS)
def test_exact_edges_equal_plain_hooks(family):
    stock = tiny.model(family)
    found = carrylens.circuit(opened(stock), PAIRS[:1], candidates=1000, size=5).parts
    assert found["exact"].all()
    assert len(found) == Graph(3, 4, 32, False).every.sum() == 262
    plain, tried = Plain(stock, PAIRS[0]), found[::7]
    assert set(tried["receiver"].str[-1]) >= set("qkvP")
    assert list(tried["effect"]) == pytest.approx(
        [plain.effect(*edge) for edge in tried[["sender", "receiver"]].values], abs=1e-4
    )


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("path", ["L0H1 L1H2.v L2H3.k logits", "embed L0MLP L1H0.q", "L0MLP L1H3.v L2MLP"])
def test_a_named_path_equals_plain_hooks(family, path):
    found = carrylens.patch(opened(stock := tiny.model(family)), PAIRS[:2], path=path).frame["effect"]
    assert list(found) == pytest.approx([Plain(stock, pair).effect(*path.split()) for pair in PAIRS[:2]], abs=2e-5)
    assert found.abs().max() > 2e-4


@pytest.mark.parametrize("family", KINDS)
def test_one_gradient_is_the_slope_of_the_exact_effect(family):
    stock = tiny.model(family)
    with torch.no_grad():
        # A source this close to the base leaves little but the first order.
        rows = stock.get_input_embeddings().weight
        old, new = (tiny.VOCABULARY.index(letter) for letter in "AB")
        rows[new] = torch.lerp(rows[old], rows[new], 0.02)
    pairs = [("So A met us", "So B met us", "x", "y")] * 8
    leaders = carrylens.circuit(opened(stock), pairs, method="gradient", size=5, steps=0).parts[:20]
    assert leaders["exact"].all()
    assert list(leaders["score"]) == pytest.approx(list(leaders["effect"]), abs=0.1 * leaders["effect"].abs().max())


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_a_circuit_of_all_edges_among_some_nodes_is_the_circuit_of_those_nodes(family):
    """Not in Gemma 2, where the norm after the attention ties a layer's heads together."""
    model, graph = opened(tiny.model(family)), Graph(3, 4, 32, False)
    nodes = ["L0H1", "L0MLP", "L1H0", "L1H3", "L2H2", "L2MLP"]
    ends = ((graph.senders[s], graph.receivers[r]) for r, s in zip(*graph.every.nonzero(), strict=True))
    edges = [f"{s}>{r}" for s, r in ends if {s, r.partition(".")[0]} <= {*nodes, "embed", "logits"}]
    by_edges, by_nodes = (
        carrylens.circuit(model, PAIRS, **named).summary for named in ({"edges": edges}, {"nodes": nodes})
    )
    assert by_edges["metric"] == pytest.approx(by_nodes["metric"], abs=1e-4)
    assert min(abs(by_edges["metric"] - by_edges[end]) for end in ("base", "source")) > 5e-4


def test_all_edges_are_the_model_and_none_is_the_base(engine_for):
    from carrylens.methods.patching.contrast import Setup
    from carrylens.methods.patching.metrics import logit_difference
    from carrylens.methods.patching.pairs import TokenPair

    stock = tiny.model("gemma2")
    plain, model = Plain(stock, PAIRS[0]), EdgeModel(engine_for(stock), Setup((logit_difference,)))
    (batch,) = model.batches([TokenPair(tuple(plain.base), tuple(plain.source), ((plain.target,),), ((plain.foil,),))])
    every = torch.tensor(model.every).float()
    found = [float(model.kept(batch, weights)) for weights in (every, 0 * every)]
    assert found == pytest.approx(
        [plain.lead(slow.logits(stock, text)) for text in (plain.source, plain.base)], abs=1e-4
    )


def test_the_carry_s_circuit_beats_random_ones_resumes_and_goes_through_mib_s_file(tmp_path, cli, monkeypatch):
    flags = [ADDER, "--width", 5, "--count", 16, "--steps", 30, "--json"]
    printed = cli("circuit", *flags, "--out", tmp_path / "out")
    found = printed["circuit"]
    assert found["kept"] > 0.7 and found["size"] < 60 and found["lost"] > 0.5
    assert found["kept"] > found["random_kept"] + 0.5 and found["lost"] > found["random_lost"] + 0.3
    assert all(edge["exact"] for edge in sorted(printed["edges"], key=lambda edge: -abs(edge["effect"]))[:20])
    at_size = [
        next(row["value"] for row in printed[kind] if row["edges"] == found["size"])
        for kind in ("faithfulness", "random")
    ]
    assert at_size[0] > 0.5 > at_size[1]
    assert (printed["faithfulness"][-1]["edges"], printed["faithfulness"][-1]["value"]) == (262, pytest.approx(1))
    stored = json.loads((tmp_path / "out" / "graph.json").read_text())
    assert stored["cfg"] == {"n_layers": 3, "n_heads": 4, "d_model": 96, "parallel_attn_mlp": False}
    assert {"input->a0.h1<v>", "a1.h2->m1", "m2->logits"} < stored["edges"].keys()
    assert cli("circuit", *flags, "--edges", tmp_path / "out" / "graph.json")["circuit"]["kept"] == pytest.approx(
        found["kept"], abs=1e-4
    )
    assert (tmp_path / "out" / "circuit.pdf").read_bytes().startswith(b"%PDF")
    for name in ("scores", "effects"):
        monkeypatch.setattr(EdgeModel, name, lambda *_: pytest.fail("finished work was done again"))
    assert cli("circuit", *flags, "--out", tmp_path / "out") == printed
    stored = carrylens.open_study(tmp_path / "out")
    assert stored.to_json()["circuit"] | {"split": []} == printed["circuit"] and list(stored.charts) == [
        "circuit",
        "faithfulness",
    ]
    assert "not a run's" in cli("circuit", *flags, "--out", tmp_path, status=2)


def test_a_learnt_mask_keeps_more_than_the_ranking_at_a_small_size():
    found = carrylens.circuit(ADDER, width=5, count=32, size=10)
    ranked = found.faithfulness.query("kind == 'largest' and size == 10")["value"].item()
    assert found.summary["how"] == "refined"
    assert abs(1 - found.summary["kept"]) < abs(1 - ranked)


def test_sizes_that_are_clearly_short_are_dropped_on_few_pairs_and_the_circuit_is_the_same(monkeypatch):
    rows = []
    kept = EdgeModel.kept
    monkeypatch.setattr(EdgeModel, "kept", lambda *given: rows.append(len(given[1].rows)) or kept(*given))
    with_dropping = carrylens.circuit(ADDER, width=5, count=64, steps=0)
    spent = sum(rows)
    rows.clear()
    monkeypatch.setattr(Search, "_is_clearly_short", lambda *_: False)
    assert carrylens.circuit(ADDER, width=5, count=64, steps=0).summary == with_dropping.summary
    assert spent < sum(rows)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_size_that_is_just_enough_is_rarely_dropped_and_one_far_short_always(sign):
    generator = torch.Generator().manual_seed(0)
    ends = torch.tensor([[1.0, 1.0 + 2 * sign]] * 8)
    batch = SimpleNamespace(rows=[SimpleNamespace(index=at) for at in range(8)], indices=torch.arange(8), ends=ends)

    def dropped(share):
        model = SimpleNamespace(kept=lambda *_: 1 + 2 * sign * (share + 0.1 * torch.randn(8, generator=generator)))
        search = Search(model, [TokenPair((1,), (2,))] * 8, [])
        vars(search)["_among"] = lambda _: [batch]
        return np.mean([search._is_clearly_short(list(range(8)), None, 0.8) for _ in range(1000)])

    assert dropped(0.8) < 0.02 and dropped(0.3) == 1


def test_a_small_budget_gives_the_same_circuit():
    whole, parts = (
        carrylens.circuit(ADDER, width=5, count=8, size=20, steps=0, loading=carrylens.Loading(memory=gib))
        for gib in (None, 1e-4)
    )
    assert_frame_equal(whole.faithfulness, parts.faithfulness, atol=1e-3)


def test_a_metric_of_one_s_own_finds_its_pair_in_either_half():
    def lead(logits, pairs):
        target, foil = (
            torch.tensor([tiny.VOCABULARY.index(each) for each in pairs[name]]) for name in ("target", "foil")
        )
        return (
            logits.gather(1, target[:, None].to(logits.device)) - logits.gather(1, foil[:, None].to(logits.device))
        )[:, 0]

    model = opened(tiny.model())
    own, usual = (
        carrylens.circuit(model, PAIRS, metric=metric, size=9, steps=0) for metric in (lead, "logit-difference")
    )
    assert_frame_equal(own.faithfulness, usual.faithfulness, atol=1e-3)


def test_a_metric_that_reads_what_has_changed_is_not_resumed(tmp_path):
    def lead(logits, _pairs):
        return logits[:, 5] * float((tmp_path / "scale").read_text())

    model = opened(tiny.model())
    (tmp_path / "scale").write_text("1")
    carrylens.circuit(model, PAIRS, metric=lead, size=9, steps=0, out=tmp_path / "out")
    (tmp_path / "scale").write_text("3")
    with pytest.raises(CarrylensError, match="metric_scores"):
        carrylens.circuit(model, PAIRS, metric=lead, size=9, steps=0, out=tmp_path / "out")


def test_a_control_circuit_is_as_connected_as_its_model_and_has_other_heads():
    graph = Graph(3, 4, 32, False)
    path = graph.named([("embed", "L0H1.v"), ("L0H1", "L1MLP"), ("L1MLP", "L2H3.k"), ("L2H3", "logits")])
    for seed in range(5):
        other = graph.with_other_heads(path, seed)
        assert graph.connected(other).sum() == other.sum() == 4
        assert not (other & path).any()


def test_a_cut_does_not_just_cut_the_embedding_off():
    edges = [f"embed>{receiver}" for receiver in ("L0MLP", "L1MLP", "L2MLP", "logits")]
    found = carrylens.circuit(opened(tiny.model()), PAIRS, edges=[*edges, "L0MLP>L1MLP", "L1MLP>L2MLP", "L2MLP>logits"])
    assert found.summary["lost"] == pytest.approx(0, abs=1e-3)


def test_a_graph_file_is_judged_by_its_own_scores_and_only_on_its_own_model(tmp_path):
    model, path = opened(tiny.model()), tmp_path / "graph.json"
    found = carrylens.circuit(model, PAIRS, size=30, steps=0)
    found.save(path)
    stored = json.loads(path.read_text())

    def judged(**changes):
        path.write_text(json.dumps(stored | changes))
        summary = carrylens.circuit(model, PAIRS, edges=path).summary
        return summary["cpr"], summary["cmd"]

    assert judged() == pytest.approx((found.summary["cpr"], found.summary["cmd"]), abs=1e-4)
    upside_down = {name: edge | {"score": -1 / (edge["score"] or 1)} for name, edge in stored["edges"].items()}
    assert all(abs(ours - theirs) > 0.01 for ours, theirs in zip(judged(), judged(edges=upside_down), strict=True))
    idle = min(stored["edges"], key=lambda name: abs(stored["edges"][name]["score"]))
    ruled_out = stored["edges"] | {idle: {"score": float("-inf"), "in_graph": False}}
    assert judged(edges=ruled_out)[1] == pytest.approx(found.summary["cmd"], abs=1e-3)
    assert judged(nodes={"m0": {"neurons": [1.0, True]}}) == judged()
    with pytest.raises(CarrylensError, match="switches off single neurons"):
        judged(nodes={"m0": {"neurons": [1.0, 0.0]}})
    with pytest.raises(CarrylensError, match="its d_model is 64, and this model's is 32"):
        judged(cfg=stored["cfg"] | {"d_model": 64})


def test_named_edges_that_lead_nowhere_get_a_warning_and_one_pair_gets_its_share():
    with pytest.warns(CarrylensWarning) as caught:
        found = carrylens.circuit(opened(tiny.model()), PAIRS[:1], edges=["L1H0>logits"])
    assert any("1 lie on no path" in str(each.message) for each in caught)
    assert re.search("keeps -?0% .* on the one pair", str(found))


def test_attribution_is_refused_where_the_parts_do_not_add_up():
    with pytest.raises(CarrylensError, match="cannot be shared out"):
        opened(families.model("GLM-4")).attribution("So Ann met", "x", "y")


@pytest.mark.parametrize(("name", "reason"), [("OLMo 2", "one norm"), ("LFM2", "pass a state")])
def test_a_family_without_edges_is_told_why_and_gets_nodes(name, reason):
    model = opened(families.model(name))
    with pytest.raises(CarrylensError, match=reason):
        carrylens.circuit(model, PAIRS)
    assert carrylens.circuit(model, PAIRS, level="nodes").summary["pairs"] == 2
    found = carrylens.circuit(model, PAIRS[:1], level="nodes")
    leader = found.parts.iloc[0]
    assert leader["effect"] == pytest.approx(
        carrylens.patch(model, PAIRS[:1], components=leader["node"]).summary["value"][0], abs=1e-4
    )


@pytest.mark.parametrize("family", KINDS)
def test_the_leading_neurons_are_exact_and_alone_are_kept(family):
    stock = tiny.model(family)
    found, plain = carrylens.patch(opened(stock), PAIRS[:1], site="neuron", candidates=6), Plain(stock, PAIRS[0])
    assert len(found.frame) in (6, 12, 24, 48) and found.frame["exact"].all()
    for row in found.summary.itertuples():
        mlp, seen = plain.layers[row.layer].mlp, []

        def swap(_, inputs, row=row, seen=seen):
            seen.append(inputs[0].clone())
            inputs[0][..., row.neuron] = seen[0][..., row.neuron]

        with (mlp.c_proj if plain.is_gpt2 else mlp.down_proj).register_forward_pre_hook(swap):
            patched = [slow.logits(stock, text) for text in (plain.source, plain.base)][1]
        assert row.value == pytest.approx(plain.lead(patched) - plain.lead(slow.logits(stock, plain.base)), abs=1e-4)


def test_trace_names_neurons(cli):
    rows = pd.DataFrame(cli("trace", ADDER, "--width", 5, "--site", "neuron", "--at", "last", "--json")["effects"])
    assert (12 <= len(rows) < 200, rows["exact"].all(), "head" in rows) == (True, True, False)
    best = rows.loc[rows["effect"].idxmax()]
    again = carrylens.trace(ADDER, width=5, site="neuron", at="last", heads=f"L{best['layer']}N{best['neuron']}")
    assert again.summary["value"][0] == pytest.approx(best["effect"], abs=1e-5)
    assert "too many" in cli("trace", ADDER, "--site", "neuron", "--method", "exact", status=2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_the_lens_and_direct_attribution(family):
    stock = tiny.model(family)
    model, plain = opened(stock), Plain(stock, PAIRS[0])
    norm, seen = stock.transformer.ln_f if plain.is_gpt2 else stock.model.norm, slow.activations(stock, plain.base)
    lens = model.logit_lens(PAIRS[0][0])
    assert_close(
        lens[:3],
        torch.stack([stock.lm_head(norm(seen["residual", layer][0, -1])) for layer in range(3)]).detach(),
        atol=1e-4,
        rtol=0,
    )
    parts = model.attribution(PAIRS[0][0], *PAIRS[0][2:])
    assert parts.sum() == pytest.approx(plain.lead(lens[-1]), abs=1e-4)
    assert abs(parts["biases"]) < 1e-4
    last = seen["residual", 2] + sum(plain.written(seen, part) for part in ("L2H0", "L2H1", "L2H2", "L2H3", "L2MLP"))
    head, spread = plain.written(seen, "L1H2")[..., -1, :].flatten(), torch.std if plain.is_gpt2 else torch.norm
    expected = plain.lead(stock.lm_head(norm(1e3 * head)).detach()) * spread(head) / spread(last[0, -1])
    assert parts["L1H2"] == pytest.approx(float(expected), abs=1e-4)


def test_the_study_s_neurons_hold_up_on_fresh_pairs(whole_study):
    tests, grid = whole_study.tables["neuron_tests"], whole_study.tables["neuron_grid"]
    assert set(tests["pairs"]) == {"carry", "borrow", "second digit"}
    assert tests.query("pairs == 'carry'").groupby(["layer", "head"])["logit_difference"].mean().max() > 0.1
    assert grid.groupby("neuron").size().tolist() == [100] * 3
    assert any(sentence.startswith(f"Head {whole_study.top_heads[1][0]} ") for sentence in whole_study.findings)
    assert {"circuit", "faithfulness", "neuron-grid"} < whole_study.charts.keys()


def test_a_large_graph_s_scores_keep_their_tokens():
    """Six tokens of a 7B model's graph."""
    every = np.ones((3105, 1057), bool)
    found = torch.zeros(6, *every.shape)
    found[2, 5, 1] = 1
    model = SimpleNamespace(every=every, scores=lambda *_, **__: found, batches=lambda *_: [SimpleNamespace(rows=[0])])
    scores = Search(model, [TokenPair((1,), (2,), ((1,),), ((2,),))], []).scores("gradient")
    assert scores[:, 5, 1].tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("count", [0, 1, 7, 50, 80])
def test_the_largest_come_in_the_order_of_a_whole_stable_sort(count):
    values = np.random.default_rng(0).integers(9, size=50).astype(float)
    values[3] = -np.inf
    assert in_order(values, count).tolist() == np.argsort(-values, kind="stable")[:count].tolist()
