"""The public model against the slow reference."""

import pytest
import slow
import tiny
import torch
from torch.testing import assert_close

import carrylens
from carrylens import CarrylensError, Edit
from carrylens.engine.saved import SavedModel

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
TEXTS = ["The cat sat", "A dog barks", "Hi"]


@pytest.fixture(params=["llama", "gemma2", "gpt2"])
def both(request):
    stock = tiny.model(request.param)
    return stock, carrylens.open_model(stock, tokenizer=tiny.tokenizer())


def encode(text):
    return tiny.tokenizer().encode(text)


def test_logits_activations_and_attention_are_the_stock_model_s(both):
    stock, model = both
    for text, logits in zip(TEXTS, model.logits(TEXTS), strict=True):
        assert_close(logits, stock(torch.tensor([encode(text)])).logits[0].detach(), **CLOSE)
    kept = slow.activations(stock, encode(TEXTS[0]))
    expected = {"L1H3": kept["head", 1][3], "L2MLP": kept["mlp", 2][0], "L1RES": kept["residual", 1][0]}
    expected |= {"L1H3.v": kept["value", 1][3], "L0H1.k": kept["key", 0][1], "L2ATT": kept["attention", 2][0]}
    for name, activation in expected.items():
        assert_close(model.activations(TEXTS[0], name), activation, **CLOSE)
    assert_close(model.attention(TEXTS, "L2H1")[0], kept["pattern", 2][1], **CLOSE)
    assert model.tokens("Hi") == ["<s>", "H", "i"]


@pytest.mark.parametrize(("at", "where"), [("all", slice(None)), ("last", [-1]), ([2, -3], [2, -3])])
@pytest.mark.parametrize(("name", "site", "head"), [("L1H3", "head", 3), ("L1MLP", "mlp", 0), ("L1H2.v", "value", 2)])
def test_each_edit_equals_the_slow_one(both, name, site, head, at, where):
    stock, model = both
    others = [slow.activations(stock, encode(text))[site, 1][head] for text in ("A dog barks", "It is green")]
    average = torch.stack(others).mean(0)[where]
    if at == "all":
        later = torch.cat([each[1:] for each in others]).mean(0)
        average = torch.cat([average[:1], later.expand_as(average[1:])])
    cases = [
        (Edit.zero(name, at=at), lambda old: 0),
        (Edit.scale(name, -1.5, at=at), lambda old: -1.5 * old),
        (Edit.mean(name, ["A dog barks", "It is green"], at=at), lambda old: average),
        (Edit.resample(name, ["A dog barks"], at=at), lambda old: others[0][where]),
        (Edit.replace(name, others[1][where], at=at), lambda old: others[1][where]),
        (Edit.replace(name, others[1][0], at=at), lambda old: others[1][0]),
    ]
    for edit, new in cases:

        def visit(seen, layer, activation, new=new):
            if (seen, layer) == (site, 1):
                activation[head, where] = new(activation[head, where])

        edited = model.logits(TEXTS[0], edits=edit)[-1]
        assert_close(edited, slow.logits(stock, encode(TEXTS[0]), visit), **CLOSE)
        assert not torch.allclose(edited, model.logits(TEXTS[0])[-1], atol=1e-4)


def test_decoding_under_edits_equals_running_the_text_again(both):
    stock, model = both
    edits = [Edit.scale("L0H1 L2MLP", 3), Edit.zero("L1H0", at=-2), Edit.scale("L1H2.k L1H3.v", -2, at=[1, 2])]
    written = model.generate(TEXTS, edits=edits, max_tokens=6)
    for text, ours in zip(TEXTS, written, strict=True):
        tokens, length = encode(text), len(encode(text))

        def visit(site, layer, activation, length=length):
            if (site, layer) in (("head", 0), ("mlp", 2)):
                activation[int(site == "head")] *= 3
            if (site, layer) == ("head", 1):
                activation[0, length - 2] = 0
            if (site, layer) in (("key", 1), ("value", 1)):
                activation[2 + (site == "value"), 1:3] *= -2

        while len(tokens) < length + 6 and (token := int(slow.logits(stock, tokens, visit).argmax())) != 2:
            tokens.append(token)
        assert ours == tiny.tokenizer().decode(tokens[length:])
    assert written != model.generate(TEXTS, max_tokens=6)


def test_every_call_takes_an_opened_model_and_loads_nothing_again(adder, tmp_path, monkeypatch):
    model = carrylens.open_model(adder, prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE))
    expected = carrylens.trace(adder, count=4, prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE)).frame
    monkeypatch.setattr(SavedModel, "load", lambda *_: pytest.fail("the weights were loaded again"))
    assert carrylens.trace(model, count=4).frame.equals(expected)
    assert carrylens.behaviour(model, depths=1, count=8).frame["first_digit"].mean() > 0.8
    assert set(carrylens.ablate(model, "L0H1", count=2).frame["kind"]) == {"CC", "OC"}
    assert set(carrylens.attention(model, "L0H1", count=2).frame["head"]) == {"L0H1"}
    plan = carrylens.calibrate(model, "paper", calibration=carrylens.Calibration(pairs=2, depths=(1,)))
    assert (plan.model, plan.prompting.template) == (str(adder), tiny.ADDER_TEMPLATE)
    assert carrylens.solve(model, ["44+28"], plan=plan).frame["output"][0][0] == "7"
    assert carrylens.explain("44+28", model).output == model.generate(model.prompt("44+28"), max_tokens=2)
    scope = carrylens.Scope(depths=(1,), pairs=2, problems=2, skip=("sites", "states", "repairs", "algorithm"))
    assert carrylens.run_study(model, out=tmp_path / "run", scope=scope).manifest["example_prompt"] == "44+28="
    assert carrylens.forecast_study(model, out=tmp_path / "run", scope=scope).units.empty
    training = carrylens.Training(max_depth=1, max_digits=2, steps=1, batch=2)
    tuned = carrylens.finetune(
        model, out=tmp_path / "tuned", training=training, analysis=carrylens.Analysis(analyse=False)
    )
    assert tuned.manifest["example_prompt"] == "44+28="


def test_samples_and_the_positions_of_their_digits(both):
    _, model = both
    ((base, source),) = carrylens.sample_pairs(1, depth=2)
    assert (base.kind, source.kind) == ("OC2", "CC2")
    assert [each.kind for each in carrylens.sample_problems(3, depth=1)] == ["CC1", "OC1", "CC1"]
    assert {each.kind for each in carrylens.sample_problems(3, depth=3, carry=False)} == {"OC3"}
    for problem in carrylens.sample_problems(2, width=5):
        tokens, positions = model.tokens(model.prompt(problem)), model.digit_positions(problem)
        assert [int("".join(tokens[at] for at in positions[side])) for side in "xy"] == [problem.x, problem.y]


def test_digit_positions_count_the_start_token_of_a_chat_prompt():
    model = carrylens.open_model(tiny.model(), tokenizer=tiny.tokenizer(), prompting=carrylens.Prompting(chat=True))
    tokens, positions = model.tokens(model.prompt("356+47")), model.digit_positions("356+47")
    assert ["".join(tokens[at] for at in positions[side]) for side in "xy"] == ["356", "47"]


def test_samples_can_fill_columns_of_several_digits():
    for problem in carrylens.sample_problems(4, depth=1, carry=True, width=2, group=3):
        assert len(str(problem.x)) == 6 and problem.x % 1000 + problem.y % 1000 > 999
    for base, source in carrylens.sample_pairs(4, width=2, group=3):
        assert (source.x + source.y) // 1000 == (base.x + base.y) // 1000 + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits("Hi", edits=Edit.zero("L7H0")), "has no L7H0. Its last is L2H3"),
        (lambda model: model.logits("Hi", edits=Edit.zero("L1H0", at=5)), "3 tokens has no position 5"),
        (lambda model: model.logits("Hi", edits=Edit.replace("L1H0", torch.ones(5))), r"shape \[8\], \[3, 8\]"),
        (lambda model: model.logits("Hi", edits=Edit.resample("L1H0", ["Hello"])), "No text to resample from has 3"),
        (lambda model: model.logits("Hi", edits="L1H0"), "must be a carrylens.Edit"),
        (lambda model: model.logits("Hi" * 200), "context holds 256"),
        (lambda model: model.logits([]), "at least one"),
        (lambda model: model.activations("Hi", "mlp 3"), "L8MLP"),
        (lambda model: Edit.zero("L1H0", at=1.5), "as positions"),
        (lambda model: carrylens.trace(model, loading=carrylens.Loading(dtype="bfloat16")), "used as it is"),
    ],
)
def test_a_slip_gets_its_cause(call, message):
    with pytest.raises(CarrylensError, match=message):
        call(carrylens.open_model(tiny.model(), tokenizer=tiny.tokenizer()))
