"""Measuring under conditions, places by name and edits of attention, each beside plain hooks."""

import pandas as pd
import pytest
import slow
import tiny
import torch
from torch.testing import assert_close

import carrylens
from carrylens import CarrylensError, Edit
from carrylens.engine.core import Engine

ROWS = [
    ("The [cat] near us", "The [guinea pig] near us", "x", "y"),
    ("So [Al] met me", "So [Bo] met me", "ab", "ac"),
    ("[Monks] pray, and", "[Nun] pray, and", "q", "r"),
    ("We saw [it] go by", "We saw [a dog] go by", "e", "f"),
]
TASK = carrylens.read_task(ROWS, spans="subject")
CLOSE = {"atol": 1e-4, "rtol": 0}
encode = tiny.tokenizer().encode


@pytest.fixture(scope="module", params=["llama", "gemma2", "gpt2"])
def both(request):
    stock = tiny.model(request.param)
    return stock, carrylens.open_model(stock, tokenizer=tiny.tokenizer())


@pytest.fixture(scope="module")
def model():
    return carrylens.open_model(tiny.model(), tokenizer=tiny.tokenizer())


def subject(marked):
    """The tokenizer has a token for each character, after a start token."""
    return list(range(marked.index("[") + 1, marked.index("]")))


def bare(marked):
    return marked.replace("[", "").replace("]", "")


def by_hand(stock, row, visit):
    _, source, target, foil = row
    text = encode(bare(source))

    def chance(answer):
        tokens = encode(bare(source) + answer)
        steps = range(len(text), len(tokens))
        return sum(slow.logits(stock, tokens[:at], visit).log_softmax(0)[tokens[at]] for at in steps)

    return float(chance(target) - chance(foil))


def on_patterns(change):
    def make(stock, row):
        def visit(site, layer, activation):
            if (site, layer) == ("pattern", 1):
                change(activation[2], len(encode(bare(row[1]))) - 1, subject(row[1]))

        return visit

    return make


def hide(pattern, last, span):
    pattern[last, span] = 0


def hide_everywhere(pattern, last, span):
    pattern[:, span] = 0
    pattern /= pattern.sum(1, keepdim=True)


def boost(pattern, last, span):
    pattern[last, span] += 0.5


def point(pattern, last, span):
    for query in range(span[0], len(pattern)):
        seen = [key for key in span if key <= query]
        pattern[query] = 0
        pattern[query, seen] = 1 / len(seen)


def on_mlp(positions, new):
    def make(stock, row):
        value = new(stock, row)

        def visit(site, layer, activation):
            if (site, layer) == ("mlp", 0):
                activation[0, positions(row, activation.shape[1])] = value

        return visit

    return make


def in_the_base(stock, row):
    return slow.activations(stock, encode(bare(row[0])))["mlp", 0][0, -1]


def mean_subject(stock, *_):
    own = [slow.activations(stock, encode(bare(row[1])))["mlp", 0][0, subject(row[1])] for row in ROWS]
    return torch.cat(own).mean(0)


CASES = {
    "hidden": (Edit.attention("L1H2", to="subject", scale=0), on_patterns(hide)),
    "everywhere": (Edit.attention("L1H2", "subject", at="all", renormalise=True), on_patterns(hide_everywhere)),
    "boosted": (Edit.attention("L1H2", to="subject", add=0.5), on_patterns(boost)),
    "pointed": (Edit.attention("L1H2", to="subject", at="all", only=True), on_patterns(point)),
    "span": (Edit.zero("L0MLP", at="subject"), on_mlp(lambda row, _: subject(row[1]), lambda *_: 0)),
    "by text": (
        Edit.zero("L0MLP", at=[subject(row[1]) for row in ROWS]),
        on_mlp(lambda row, _: subject(row[1]), lambda *_: 0),
    ),
    "slice": (Edit.zero("L0MLP", at=slice(4, None)), on_mlp(lambda _, n: slice(4, n), lambda *_: 0)),
    "other text": (Edit.patch("L0MLP", at="last"), on_mlp(lambda row, _: len(bare(row[1])), in_the_base)),
    "mean": (Edit.mean("L0MLP", TASK, at="subject"), on_mlp(lambda row, _: subject(row[1]), mean_subject)),
}


def test_each_condition_equals_plain_hooks_in_texts_of_unequal_length(both):
    stock, model = both
    found = model.measure(TASK, {name: edit for name, (edit, _) in CASES.items()})
    table = found.frame.pivot_table("metric", "pair", "condition")
    assert list(table["untouched"]) == pytest.approx([by_hand(stock, row, lambda *_: None) for row in ROWS], abs=1e-4)
    for name, (_, make) in CASES.items():
        assert list(table[name]) == pytest.approx([by_hand(stock, row, make(stock, row)) for row in ROWS], abs=1e-4), (
            name
        )
        assert (table[name] - table["untouched"]).abs().max() > 2e-4, name
    summary = found.summary.set_index("condition")
    assert list(summary.index) == ["untouched", *CASES]
    assert summary.loc["span", "change"] == pytest.approx((table["span"] - table["untouched"]).mean())


def test_the_top_answer_is_the_whole_one_that_greedy_decoding_writes(model, tmp_path):
    texts = [f"Text {number}" for number in range(8)]
    texts = [text for text in texts if len(model.generate(text, max_tokens=2)) == 2][:4]
    greedy = model.generate(texts, max_tokens=2)
    targets = [own if number % 2 else own[0] + "~" for number, own in enumerate(greedy)]
    task = carrylens.read_task([("Other", *row, "zq") for row in zip(texts, targets, strict=True)])
    found = model.measure(task, {})
    assert list(found.frame["top"]) == [False, True] * 2
    assert list(found.frame["next_token"]) == [own[0] for own in greedy]
    found.save(tmp_path / "conditions.svg")
    assert "untouched" in (tmp_path / "conditions.svg").read_text()


def test_a_task_is_recorded_at_its_span_and_the_recording_can_be_put_back(both):
    _, model = both
    found = model.record(TASK, "L1RES", at="subject")["L1RES"]
    for own, (_, source, *_) in zip(found, ROWS, strict=True):
        count = len(subject(source))
        assert_close(own[:count], model.activations(bare(source), "L1RES")[subject(source)], **CLOSE)
        assert own[count:].isnan().all()
    restored = [Edit.zero("L1RES", at="subject"), Edit.replace("L1RES", found, at="subject")]
    assert model.measure(TASK, {"restored": restored}).summary["change"].abs().max() < 1e-4


def test_an_edit_of_attention_holds_while_decoding_patching_and_finding_a_circuit(both):
    stock, model = both
    edit, make = CASES["pointed"]
    for row, written in zip(ROWS, model.generate(TASK, edits=edit, max_tokens=3), strict=True):
        tokens = encode(bare(row[1]))
        for _ in written:
            tokens.append(int(slow.logits(stock, tokens, make(stock, row)).argmax()))
        assert tiny.tokenizer().decode(tokens[1:]) == bare(row[1]) + written
    ends = [[by_hand(stock, own, make(stock, own)) for own in (row, (row[1], row[0], *row[2:]))] for row in ROWS]
    wholes = [source - base for source, base in ends]
    patched = carrylens.patch(model, TASK, components="L2H0 L1H2", edits=edit).frame
    assert list(patched.groupby("pair")["whole"].first()) == pytest.approx(wholes, abs=1e-4)
    circuit = carrylens.circuit(model, TASK.select([0]), edits=edit, steps=0)
    assert circuit.faithfulness["value"].iloc[-1] == pytest.approx(1, abs=1e-3)


def test_patching_from_the_other_text_at_a_span_is_the_noising_of_patch(both):
    _, model = both
    task = TASK.select([0, 2, 3])
    measured = model.measure(task, {part: Edit.patch(part, at="subject") for part in ("L1RES", "L0H1.v")})
    patched = carrylens.patch(model, task, components=["L1RES", "L0H1.v"], at="subject", direction="noise")
    changes = measured.summary.set_index("condition")["change"].drop("untouched")
    assert dict(changes) == pytest.approx(dict(patched.summary.set_index("component")["value"]), abs=1e-4)


def test_a_text_that_lacks_the_span_is_left_as_it_is(model):
    rows = pd.DataFrame(
        {"base": ["a, b", "c, d"], "source": ["a b", "c; d"], "target": "x", "foil": "y"}
        | {"base_mark": ",", "source_mark": ["", ";"]}
    )
    conditions = {"zero": Edit.zero("L0MLP", at="mark"), "point": Edit.attention("L0H*", "mark", only=True)}
    table = model.measure(carrylens.read_task(rows, spans="mark"), conditions).frame.pivot_table(
        "metric", "pair", "condition"
    )
    is_changed = (table[list(conditions)].sub(table["untouched"], axis=0).abs() > 1e-5).to_numpy().tolist()
    assert is_changed == [[False, False], [True, True]]


def test_conditions_share_one_pass_over_the_texts_and_one_over_their_donors(model, monkeypatch):
    from carrylens.engine.core import Engine

    task, fed, forward = TASK.select([0]), [], Engine.forward
    conditions = {
        f"L{layer}H{head}": Edit.mean(f"L{layer}H{head}", ["So"], at="last") for layer in (1, 2) for head in range(4)
    }
    model.measure(task, conditions)
    monkeypatch.setattr(
        Engine, "forward", lambda self, tokens, *a, **k: fed.append(tokens.numel()) or forward(self, tokens, *a, **k)
    )
    model.measure(task, {})
    checks = sum(fed)
    model.measure(task, conditions)
    assert sum(fed) - 2 * checks == len(conditions) + len(encode("So"))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.measure(TASK, {"a": Edit.zero("L0MLP", at="verb")}), "no place 'verb'.*subject"),
        (lambda model: model.logits("Hi", edits=Edit.zero("L0MLP", at="subject")), "Give a task"),
        (lambda model: model.logits("Hi", edits=Edit.patch("L0MLP")), "other text"),
        (lambda model: model.measure(TASK, [Edit.zero("L0MLP")]), "by name"),
        (lambda model: model.measure(TASK, {"untouched": Edit.zero("L0MLP")}), "another name"),
        (lambda model: model.measure(["Hi"], {}), "needs answers"),
        (lambda model: model.measure(TASK, {"a": Edit.zero("L0MLP", at=[[1], [2]])}), "each of the 4 texts"),
        (lambda model: model.measure(TASK, {"a": Edit.patch("L1H0.k", at="last")}), "turns"),
        (lambda model: model.measure(TASK, {"a": Edit.zero("L0MLP", at=slice(50, None))}), "reaches no token"),
        (lambda model: model.measure(TASK, {"a": Edit.attention("L0H0", "last", at="subject")}), "reaches no token"),
        (lambda model: model.measure(TASK, {"a": Edit.resample("L0MLP", TASK, at="subject")}), "that text itself"),
        (lambda model: model.measure(TASK, {"a": Edit.mean("L0MLP", TASK.select([]))}), "no pairs"),
        (lambda model: model.generate(TASK, edits=Edit.patch("L0MLP")), "tokens that follow"),
        (lambda model: model.tokens(TASK), "one text"),
        (lambda model: Edit.attention(3, to=1), "as a part"),
        (lambda model: Edit.attention("L0H0", to=1, scale=torch.ones(3)), "finite number"),
        (lambda model: Edit.attention("L0MLP", to=1), "Only heads"),
        (lambda model: Edit.attention("L0H0", to=1, only=True, add=1), "Leave out"),
        (lambda model: Edit.zero("L0MLP", at=slice(None, None, -1)), "forward slice"),
        (lambda model: Edit.zero("L0MLP").for_last_token(), "Only keys and values"),
    ],
)
def test_a_mistake_gets_its_cause(model, call, cause):
    with pytest.raises(CarrylensError, match=cause):
        call(model)


def test_renormalising_one_head_leaves_another_s_edit_as_it_is(model):
    hidden, other = Edit.attention("L1H0", to=slice(0, 8)), Edit.attention("L1H1", to=3, renormalise=True)
    alone, both = (model.attention("A longer text", "L1H0", edits=edits) for edits in (hidden, [hidden, other]))
    assert_close(both, alone)
    assert alone[-1].sum() < 0.9


def test_a_patch_of_everything_gives_the_base_s_metric_for_a_long_answer(model):
    task = carrylens.read_task([("The cat is", "The cow is", "123", "45")])
    patched = model.measure(task, {"patched": Edit.patch("L2RES")}).frame["metric"].iloc[1]
    in_the_base = model.measure(carrylens.read_task([("The cow is", "The cat is", "123", "45")]), {}).frame["metric"]
    assert patched == pytest.approx(in_the_base.iloc[0], abs=1e-4)


def test_a_repeated_pair_keeps_its_row_and_counts_again_only_if_its_edit_differs(model):
    found = model.measure(TASK.select([0, 0, 0]), {"zero": Edit.zero("L1RES", at=[[3], [-1], [3]])})
    first, second, third = found.frame.query("condition == 'zero'")["metric"]
    assert first == pytest.approx(third, abs=1e-5) != second and list(found.summary["n"]) == [2, 2]


@pytest.mark.parametrize("at", [{1, 2}, iter([1, 2]), torch.tensor([1, 2]), slice(1, 3)])
def test_any_collection_of_positions_is_recorded_whole(model, at):
    assert model.record("Text", "L1RES", at=at)["L1RES"].shape[:2] == (1, 2)


def test_conditions_share_a_pass_and_each_gives_what_it_gives_alone(model, monkeypatch):
    conditions = {
        "hidden": Edit.attention("L1H0", to="subject", renormalise=True),
        "pointed": Edit.attention("L1H2", to="subject", only=True),
        "read": Edit.zero("L1H1.v", at="subject").for_last_token(),
        "centred": Edit.apply("L1MLP", lambda x: x - x.mean(0), at="last"),
    }
    alone = pd.concat(model.measure(TASK, {name: edit}).frame for name, edit in conditions.items())
    resumed, resume = [], Engine.resume
    monkeypatch.setattr(Engine, "resume", lambda *given: resumed.append(given[2]) or resume(*given))
    together = model.measure(TASK, conditions).frame
    own, expected = (rows.groupby(["condition", "pair"])["metric"].mean() for rows in (together, alone))
    assert own.tolist() == pytest.approx(expected.tolist(), abs=1e-5) and own.groupby("condition").sum().nunique() == 5
    assert resumed and all(copies == {1: 4} for copies in resumed)
