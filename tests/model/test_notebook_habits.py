"""Recording, steering, and edits under every call, against the slow reference."""

import pytest
import slow
import tiny
import torch
from torch.testing import assert_close

import carrylens
from carrylens import CarrylensError, Edit
from carrylens.sites import Component

TEXTS = ["A red hat", "Go", "Tom met Ann so"]
PAIRS = [("A cat ran", "A dog ran", "x", "y"), ("A red hat", "A big hat", "x", "y"), ("Go on", "So on", "x", "y")]
X, Y = (tiny.VOCABULARY.index(token) for token in "xy")
VECTORS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))


def encode(text):
    return tiny.tokenizer().encode(text)


def opened(family="llama"):
    stock = tiny.model(family)
    return stock, carrylens.open_model(stock, tokenizer=tiny.tokenizer())


def close(found, expected):
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_one_call_records_many_sites_of_unequal_texts(family):
    stock, model = opened(family)
    last = model.record(TEXTS, ["L*RES", "L2N*", "L1H3", "L1H*.v"])
    whole = model.record(TEXTS, "L2MLP", at="all")["L2MLP"]
    chosen = model.record(TEXTS, "L2MLP", at=[[1, -1], [0, 2], [5, 6]])["L2MLP"]
    assert list(last) == ["L0RES", "L1RES", "L2RES", "L2N*", "L1H3", "L1H*.v"]
    for row, text in enumerate(TEXTS):
        plain, length = slow.activations(stock, encode(text)), len(encode(text))
        close(last["L2RES"][row], plain["residual", 2][0, -1])
        close(last["L1H3"][row], plain["head", 1][3, -1])
        close(last["L1H*.v"][row], plain["value", 1][:, -1].flatten())
        close(last["L2N*"][row, 5], model.activations(text, "L2N5")[-1, 0])
        close(whole[row, :length], plain["mlp", 2][0])
        assert whole[row, length:].isnan().all()
    close(chosen[2], whole[2, 5:7])


def test_recorded_gradients_equal_autograd_s():
    stock, model = opened()
    answers = torch.tensor([X, Y, 20])
    found = model.record(TEXTS, "L1RES L2N*", gradient=lambda logits: logits.log_softmax(1)[range(3), answers])
    for row, text in enumerate(TEXTS):
        seen = []
        modules = stock.model.layers[1], stock.model.layers[2].mlp.down_proj
        hooks = [each.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0])) for each in modules]
        value = stock(torch.tensor([encode(text)])).logits[0, -1].log_softmax(0)[answers[row]]
        for hook in hooks:
            hook.remove()
        for name, slope in zip(found, torch.autograd.grad(value, seen), strict=True):
            close(found.gradients[name][row], slope[0, -1])
    with pytest.raises(CarrylensError, match="depends on the logits"):
        model.record(TEXTS, "L1RES", gradient=lambda logits: 1.0)


def steered(vector, where=slice(None)):
    def visit(site, layer, activation):
        if (site, layer) == ("residual", 1):
            activation[0, where] += vector

    return visit


def test_each_text_is_steered_by_its_own_row_also_while_it_generates():
    stock, model = opened()
    written = model.generate(TEXTS, edits=Edit.add("L1RES", 3 * VECTORS), max_tokens=4)
    recorded = model.record(TEXTS, "L2RES", edits=Edit.add("L1RES", VECTORS, at=-2))["L2RES"]
    assert written != model.generate(TEXTS, max_tokens=4)
    for row, text in enumerate(TEXTS):
        tokens = encode(text)
        for _ in range(4):
            tokens.append(int(slow.logits(stock, tokens, steered(3 * VECTORS[row])).argmax()))
        assert tiny.tokenizer().decode(tokens[1:]).startswith(text + written[row])
        close(recorded[row], model.activations(text, "L2RES", edits=Edit.add("L1RES", VECTORS[row], at=-2))[-1])
        edit = Edit.add("L1RES", VECTORS[row], at="last")
        close(model.logits(text, edits=edit)[-1], slow.logits(stock, encode(text), steered(VECTORS[row], -1)))


def test_rows_that_could_be_texts_or_positions_are_refused():
    _, model = opened()
    with pytest.raises(CarrylensError, match="each text, or for each position"):
        model.logits(TEXTS, edits=Edit.add("L1RES", VECTORS, at=[0, 1, 2]))
    with pytest.raises(CarrylensError, match="does not fit L1H0"):
        model.logits(TEXTS, edits=Edit.add("L1H0", VECTORS[0]))


def test_any_function_can_be_applied():
    stock, model = opened()

    def visit(site, layer, activation):
        if site == "mlp" or (site, layer) == ("value", 1):
            activation[0 if site == "mlp" else 2].relu_()

    edits = Edit.apply("L*MLP L1H2.v", torch.relu_)
    close(model.logits(TEXTS[0], edits=edits)[-1], slow.logits(stock, encode(TEXTS[0]), visit))
    close(model.logits("Go", edits=Edit.apply("L1N*", lambda x: 0 * x)), model.logits("Go", edits=Edit.zero("L1MLP")))
    with pytest.raises(CarrylensError, match="Return a tensor of shape"):
        model.logits("Go", edits=Edit.apply("L1MLP", lambda x: x.sum(-1)))


EDITS = {
    "heads": ([Edit.zero("L1H0 L2H1")], {("head", 1, 0): 0, ("head", 2, 1): 0}),
    "values and an MLP": (
        [Edit.scale("L1H2.v", 2), Edit.scale("L0MLP", 0.5)],
        {("value", 1, 2): 2, ("mlp", 0, 0): 0.5},
    ),
    "the residual": ([Edit.scale("L1RES", 1.5)], {("residual", 1, 0): 1.5}),
}


def scaled(factors):
    def visit(site, layer, activation):
        for head in range(len(activation)):
            activation[head] *= factors.get((site, layer, head), 1)

    return visit


def plain_effect(stock, row, part, edit):
    given = {}

    def record(site, layer, activation):
        edit(site, layer, activation)
        given[site, layer] = activation

    def visit(site, layer, activation):
        edit(site, layer, activation)
        if (site, layer) == part[:2]:
            activation[part.head] = given[site, layer][part.head]

    slow.logits(stock, encode(row.source), record)
    change = slow.logits(stock, encode(row.base), visit) - slow.logits(stock, encode(row.base), edit)
    return pytest.approx(float(change[X] - change[Y]), abs=1e-4)


@pytest.mark.parametrize("name", EDITS)
def test_patches_under_edits_equal_plain_hooks(name):
    (stock, model), (edits, factors) = opened(), EDITS[name]
    rows = carrylens.patch(model, PAIRS, components="L0H1 L1H0 L1H2.v L1RES L2RES L2H3 L0MLP", edits=edits).frame
    screened = carrylens.patch(model, PAIRS, site="key", candidates=2, edits=edits).frame.query("exact")
    for row in [*rows.itertuples(), *screened.itertuples()]:
        assert row.effect == plain_effect(stock, row, Component.parse(row.component), scaled(factors))


def test_a_pair_s_row_of_a_value_serves_both_of_its_texts():
    stock, model = opened()
    rows = carrylens.patch(model, PAIRS, components="L0H1 L2H3", edits=Edit.add("L1RES", VECTORS, at="last")).frame
    for row in rows.itertuples():
        assert row.effect == plain_effect(stock, row, Component.parse(row.component), steered(VECTORS[row.pair], -1))


@pytest.mark.parametrize("name", ["heads", "values and an MLP"])
def test_a_circuit_under_edits_is_that_of_the_edited_model(name, tmp_path):
    (stock, model), (edits, factors) = opened(), EDITS[name]
    found = carrylens.circuit(model, PAIRS[:1], size=9, steps=0, candidates=200, edits=edits, out=tmp_path)
    logits = slow.logits(stock, encode(PAIRS[0][1]), scaled(factors))
    assert found.summary["source"] == pytest.approx(float(logits[X] - logits[Y]), abs=1e-4)
    (edge,) = found.parts.query("sender == 'L2MLP' and receiver == 'logits'")["effect"]
    (row,) = carrylens.patch(model, PAIRS[:1], components="L2MLP").frame.itertuples()
    assert edge == plain_effect(stock, row, Component("mlp", 2), scaled(factors))
    with pytest.raises(CarrylensError, match="a run with other pairs"):
        carrylens.circuit(model, PAIRS[:1], size=9, steps=0, candidates=200, out=tmp_path)


def test_attribution_and_the_lens_take_edits():
    _, model = opened()
    edits = [Edit.zero("L1H0"), Edit.add("L1RES", VECTORS[0])]
    logits = model.logits(TEXTS[0], edits=edits)[-1]
    found = model.attribution(TEXTS[0], "x", "y", edits=edits)
    assert found.sum() == pytest.approx(float(logits[X] - logits[Y]), abs=1e-4)
    assert abs(found["L1H0"]) < 1e-6 and abs(found["biases"]) < 1e-4 < abs(found["edits"])
    close(model.logit_lens(TEXTS[0], edits=edits)[-1], logits)


@pytest.mark.parametrize("name", EDITS)
def test_the_calls_on_sums_take_edits(name):
    stock, (edits, factors) = tiny.digit_writer(), EDITS[name]
    model, edit = carrylens.open_model(stock, tokenizer=tiny.tokenizer()), scaled(factors)
    tokens = encode(model.prompt("44+23"))
    for _ in range(2):
        tokens.append(int(slow.logits(stock, tokens, edit).argmax()))
    (wrote,) = carrylens.solve(model, ["44+23"], edits=edits).frame["wrote"]
    assert wrote[:2] == tiny.tokenizer().decode(tokens[-2:])[: len(wrote)] != ""
    rows = carrylens.trace(model, pairs=[("44+23", "44+28")], method="exact", site="head", at="last", edits=edits).frame
    (effect,) = rows.query("layer == 2 and head == 3")["logit_difference"]
    pair = (model.prompt("44+23"), model.prompt("44+28"), "7", "6")
    (expected,) = carrylens.patch(model, [pair], components="L2H3", at="last", edits=edits).frame["effect"]
    assert effect == pytest.approx(expected, abs=1e-4)
    assert effect != pytest.approx(
        carrylens.patch(model, [pair], components="L2H3", at="last").frame["effect"][0], abs=1e-4
    )
    with pytest.raises(CarrylensError, match="alike in every text"):
        carrylens.behaviour(model, edits=Edit.zero("L1H0", at="last"))
