"""Texts of unequal length, spans, both directions and mean ablation, against the slow reference."""

import pytest
import slow
import tiny
import torch

import carrylens
from carrylens import CarrylensError
from carrylens.methods.tasks import ablation_rows
from carrylens.progress import ignore
from carrylens.sites import Component

# Each with the source's position for each of the base's. Position 0 is the start token.
LINED = {
    ("A cat ran", "A zebra ran", "x", "y"): [0, 1, 2, 5, 6, 7, 8, 9, 10, 11],
    ("A zebra ran", "A cat ran", "x", "y"): [0, 1, 2, None, None, 3, 4, 5, 6, 7, 8, 9],
    ("Go", "Go on", "x", "y"): [0, 1, 5],
    ("Go on", "Go", "x", "y"): [0, 1, None, None, None, 2],
    ("A cat ran", "A dog ran", "x", "y"): list(range(10)),
}
PAIRS = list(LINED)


def encode(text):
    return tiny.tokenizer().encode(text)


def lead(logits):
    return float(logits[encode("x")[1]] - logits[encode("y")[1]])


def plainly(stock, base, source, part, lined):
    given = slow.activations(stock, encode(source))[part[:2]]

    def visit(site, layer, activation):
        for at, its in lined.items() if (site, layer) == part[:2] else ():
            activation[part.head, at] = given[part.head, its]

    change = lead(slow.logits(stock, encode(base), visit)) - lead(slow.logits(stock, encode(base)))
    return pytest.approx(change, abs=1e-4)


def patch(stock, pairs=PAIRS, **options):
    return carrylens.patch(stock, pairs, tokenizer=tiny.tokenizer(), **options)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_effects_equal_plain_hooks(family, direction):
    parts = "L0RES L1RES L1H2 L0H1.v L1MLP L0ATT" + (" L1H2.k L1H2.q" if family == "gpt2" else "")
    rows = patch(stock := tiny.model(family), components=parts, direction=direction).frame
    assert rows["pair"].nunique() == len(PAIRS) and rows["effect"].abs().max() > 0.1
    for row in rows.itertuples():
        lined = {at: its for at, its in enumerate(LINED[PAIRS[row.pair]]) if its is not None}
        texts = (row.base, row.source)
        if direction == "noise":
            texts, lined = texts[::-1], {its: at for at, its in lined.items()}
        assert row.effect == plainly(stock, *texts, Component.parse(row.component), lined)


@pytest.mark.parametrize("name", ["q", "k"])
def test_a_rotary_query_or_key_is_turned_for_its_new_position(name):
    stock = tiny.model(num_key_value_heads=4)
    projection = getattr(stock.model.layers[1].self_attn, f"{name}_proj")
    for row in patch(stock, components=f"L1H0.{name}").frame.itertuples():
        seen = []
        with projection.register_forward_hook(lambda _, __, output, seen=seen: seen.append(output)):
            slow.logits(stock, encode(row.source))

        def swap(_module, _args, output, row=row, seen=seen):
            for at, its in enumerate(LINED[PAIRS[row.pair]]):
                if its is not None:
                    output[0, at, :8] = seen[0][0, its, :8]

        before = lead(slow.logits(stock, encode(row.base)))
        with projection.register_forward_hook(swap):
            assert row.effect == pytest.approx(lead(slow.logits(stock, encode(row.base))) - before, abs=1e-4)


SPANNED = [
    {"base": "ab by cde so", "source": "fgh by ij so", "target": "x", "foil": "y", "who": "fgh", "what": "cde"},
    {"base": "a by so", "source": "a by cd so", "target": "x", "foil": "y", "who": "a", "what": "cd"},
]


def test_spans_line_texts_up_and_a_pair_that_lacks_one_is_counted(cli, tmp_path):
    stock, first = tiny.model(), SPANNED[0]
    found = patch(stock, SPANNED, spans=["who", "what"], at="what", components="L1RES")
    assert list(found.frame["effect"]) == [
        plainly(stock, first["base"], first["source"], Component("residual", 1), {8: 8, 9: 9})
    ]
    assert list(found.summary["left_out"]) == [1]
    rows = patch(stock, SPANNED, spans=["who", "what"], site="residual", by_position=True).frame
    assert list(rows["place"].unique()) == ["start", "who", "after who", "what", "after what", "last"]
    (effect,) = rows.query("place == 'who' and component == 'L1' and pair == 0")["effect"]
    assert effect == plainly(stock, first["base"], first["source"], Component("residual", 1), {1: 2, 2: 3})
    with pytest.raises(CarrylensError, match="No pair has the place whom"):
        patch(stock, SPANNED, spans=["who"], at="whom")
    (file := tmp_path / "pairs.csv").write_text("b,s,t,f,who\nab so,cde so,x,y,cde\n")
    named = ["--columns", *"bstf", "--spans", "who", "--at", "who", "--direction", "noise"]
    printed = cli(
        "patch", tiny.save(stock, tmp_path / "model"), "--pairs", file, *named, "--components", "L1RES", "--json"
    )
    assert printed["effects"][0]["effect"] == plainly(stock, "cde so", "ab so", Component("residual", 1), {2: 1, 3: 2})


@pytest.mark.parametrize("metric", ["logit-difference", "kl"])
def test_the_screen_follows_the_exact_effects_when_it_noises(metric):
    stock, how = tiny.model(initializer_range=0.1), {"direction": "noise", "metric": metric}
    exact = patch(stock, method="exact", **how).summary["component"]
    assert exact[0] in set(patch(stock, candidates=3, **how).summary.query("exact")["component"])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_circuit_runs_the_source_itself(family):
    stock, (base, source, *_) = tiny.model(family), PAIRS[0]
    how = {"tokenizer": tiny.tokenizer(), "steps": 0}
    summary = carrylens.circuit(stock, PAIRS[:1], size=3, **how).summary
    assert summary["source"] == pytest.approx(lead(slow.logits(stock, encode(source))), abs=1e-4)
    assert summary["base"] == pytest.approx(lead(slow.logits(stock, encode(base))), abs=1e-4)
    nearly_all = carrylens.circuit(stock, PAIRS[:1], size=summary["total"] - 1, **how).summary
    assert nearly_all["kept"] == pytest.approx(1, abs=0.1)
    in_the_base = slow.activations(stock, encode(base))

    def visit(site, layer, activation):
        if site in ("head", "mlp") and (site, layer) != ("mlp", 2):
            activation[:, LINED[PAIRS[0]]] = in_the_base[site, layer]

    nodes = carrylens.circuit(stock, PAIRS[:1], nodes="L2MLP", **how).summary
    assert nodes["metric"] == pytest.approx(lead(slow.logits(stock, encode(source), visit)), abs=1e-4)


def test_a_circuit_of_nodes_with_mean_ablation_equals_plain_hooks():
    stock, (base, source, *_) = tiny.model(), PAIRS[-1]
    recorded = [slow.activations(stock, encode(text)) for text in (base, source)]
    kept = [Component.parse(name) for name in ("L0MLP", "L1H2", "L2MLP")]

    def visit(site, layer, activation):
        for head in range(len(activation)) if site in ("head", "mlp") else ():
            if (site, layer, head) not in kept:
                activation[head] = torch.stack([each[site, layer][head] for each in recorded]).mean(0)

    found = carrylens.circuit(stock, PAIRS[-1:], tokenizer=tiny.tokenizer(), nodes=map(str, kept), ablation="mean")
    assert found.summary["metric"] == pytest.approx(lead(slow.logits(stock, encode(source), visit)), abs=1e-4)
    assert "from mean activations to the source" in repr(found)


def test_an_edge_s_mean_effect_equals_plain_hooks():
    stock, (base, source, *_) = tiny.model(), PAIRS[-1]
    mean = torch.stack([slow.activations(stock, encode(text))["mlp", 2] for text in (base, source)]).mean(0)
    ablated = slow.logits(stock, encode(source), lambda *seen: seen[:2] == ("mlp", 2) and seen[2].copy_(mean))
    found = carrylens.circuit(stock, PAIRS[-1:], tokenizer=tiny.tokenizer(), ablation="mean", size=9, candidates=200)
    (effect,) = found.parts.query("sender == 'L2MLP' and receiver == 'logits'")["effect"]
    assert effect == pytest.approx(lead(slow.logits(stock, encode(source))) - lead(ablated), abs=1e-4)


def test_the_ablation_of_heads_equals_plain_hooks():
    stock, (base, source, *_) = tiny.model(), PAIRS[-1]
    task = carrylens.read_task(PAIRS[-1:])
    rows = ablation_rows(carrylens.open_model(stock, tokenizer=tiny.tokenizer()), task, task, ["L1H2"], 0, ignore)
    donors = [slow.activations(stock, encode(text))["head", 1][2] for text in (base, source)]

    def left(value):
        def visit(site, layer, activation):
            if (site, layer) == ("head", 1):
                activation[2] = value

        found = lead(slow.logits(stock, encode(source), visit)) - lead(slow.logits(stock, encode(base), visit))
        return pytest.approx(found, abs=1e-4)

    found = rows.set_index(["kind", "method"])["left"]
    assert (found["leading", "zero"], found["leading", "mean"]) == (left(0), left(torch.stack(donors).mean(0)))
    assert found["leading", "resample"] in [left(donor) for donor in donors]
    assert found["random", "zero"] != left(0)
