"""Hypotheses, on models whose weights are set by hand and on a grown adder."""

import random
from dataclasses import replace
from pathlib import Path

import pandas as pd
import planted
import pytest
import slow
import tiny
import torch
from studies import unit_times

import carrylens
from carrylens import CarrylensError, Edit, Hypothesis
from carrylens.methods.variables.masks import pruned
from carrylens.tasks.counterfactuals import Counterfactuals

pytestmark = pytest.mark.xdist_group("hypotheses")
ROOT = Path(__file__).parents[2]
COUNTS = {"find": 60, "tune": 20, "test": 40}


def sample(rng):
    tails = {name: str(rng.randrange(10**4, 10**5)) for name in ("x_rest", "y_rest")}
    return {"x": rng.randint(1, 4), "y": rng.randint(1, 4), **tails}


SUM = Hypothesis(
    sample=sample,
    text=lambda x, y, x_rest, y_rest: f"{x}{x_rest}+{y}{y_rest}=",
    variables={"column": lambda x, y: x + y, "carry": lambda x_rest, y_rest: int(x_rest) + int(y_rest) > 99_999},
    answer=lambda column, carry: str(column + carry),
)


def searched(stock, out, hypothesis=SUM, **how):
    return carrylens.variable(stock, hypothesis=hypothesis, tokenizer=tiny.tokenizer(), out=out, count=64, **how)


@pytest.fixture(scope="module")
def in_heads(tmp_path_factory):
    return searched(planted.with_two_variables(), tmp_path_factory.mktemp("runs") / "heads", within="heads")


def test_planted_heads_are_recovered_alone_and_together(in_heads):
    found = in_heads.to_json()
    assert in_heads.found and in_heads.parts == {"column": ["L1H0", "L1H3"], "carry": ["L1H2"]}
    assert [each["accuracy"] for each in found["variables"].values()] == [1, 1] and found["together"]["accuracy"] == 1
    assert found["variables"]["column"]["controls"]["random heads"] == 0
    alone = in_heads.tables["variables_together"].query("swapped != 'all variables'")
    assert len(alone) and not alone["right"].any()
    assert list(in_heads.charts)[-1] == "hypothesis" and "One real swap" in in_heads.report.read_text()
    with pytest.raises(CarrylensError, match="`parts`"):
        _ = in_heads.subspace


def test_the_reported_heads_give_the_same_answers_through_plain_hooks(in_heads):
    stock, encode = planted.with_two_variables(), tiny.tokenizer().encode
    for row in in_heads.tables["variable_tests"].query("swapped == 'the heads'")[::4].itertuples():
        given = slow.activations(stock, encode(row.source))["head", 1]
        heads = [carrylens.Component.parse(name).head for name in in_heads.parts[row.variable]]

        def swap(site, layer, activation, given=given, heads=heads):
            if (site, layer) == ("head", 1):
                activation[heads, -1] = given[heads, -1]

        assert tiny.VOCABULARY[slow.logits(stock, encode(row.base), swap).argmax()] == row.wrote == row.target


def test_a_stopped_search_measures_only_what_it_lacks_and_refuses_another_hypothesis(in_heads):
    before, folder = unit_times(in_heads.folder), in_heads.folder
    (lost := folder / "units" / "variable_parts" / "carry.parquet").unlink()
    assert searched(planted.with_two_variables(), folder, within="heads").parts == in_heads.parts
    assert {path for path, time in unit_times(folder).items() if time != before[path]} == {lost}
    other = replace(SUM, variables={**SUM.variables, "column": lambda x, y: y + x})
    for hypothesis, within in ((other, "heads"), (SUM, "neurons")):
        with pytest.raises(CarrylensError, match="another --out"):
            searched(planted.with_two_variables(), folder, hypothesis, within=within)


COLUMN_ALONE = replace(
    SUM,
    variables={"column": SUM.variables["column"]},
    answer=lambda column, x_rest, y_rest: str(column + SUM.variables["carry"](x_rest, y_rest)),
)


@pytest.mark.parametrize(
    ("stock", "holds", "verdict"),
    [(planted.with_two_variables, "value", "supported"), (planted.with_the_digits_apart, "inputs", "contradicted")],
)
def test_a_model_that_holds_two_inputs_is_told_from_one_that_holds_their_sum(stock, holds, verdict, tmp_path):
    found = searched(stock(), tmp_path, COLUMN_ALONE, component="L1ATT")
    assert found.found and found.to_json()["holds"] == holds
    assert found.verdicts.set_index("name")["verdict"]["variable-computed"] == verdict
    assert ("holds its inputs, x and y" in found.answer) == (holds == "inputs")


def test_heads_that_each_fetch_one_input_are_said_to_hold_the_inputs(in_heads):
    assert [each["holds"] for each in in_heads.to_json()["variables"].values()] == ["inputs", "value"]


def test_a_planted_neuron_is_recovered(tmp_path):
    carry_alone = replace(
        SUM, variables={"carry": SUM.variables["carry"]}, answer=lambda x, y, carry: str(x + y + carry)
    )
    found = searched(planted.with_two_variables(), tmp_path, carry_alone, within="neurons", steps=20)
    assert found.found and found.parts == {"carry": ["L1N0"]}


def near(rng):
    """The second column decides the carry."""
    inputs = sample(rng)
    return near(rng) if int(inputs["x_rest"][0]) + int(inputs["y_rest"][0]) == 9 else inputs


def test_a_variable_at_a_span_changes_every_token_of_an_answer_and_joins_one_at_the_end(tmp_path):
    at = {"carry": lambda y, y_rest: f"+{y}[{y_rest[0]}]"}
    twice = replace(SUM, sample=near, at=at, answer=lambda column, carry: 2 * str(column + carry))
    found = searched(planted.with_two_variables(), tmp_path / "twice", twice, component="L1RES", rank=1)
    figures = found.to_json()["variables"]
    assert figures["carry"]["found"] and figures["carry"]["accuracy"] == 1 and figures["column"]["accuracy"] == 0
    assert {path.name for path in found.folder.glob("*.safetensors")} == {"carry.safetensors", "column.safetensors"}

    model = carrylens.open_model(planted.with_two_variables(), tokenizer=tiny.tokenizer())
    column, carry = Counterfactuals.of(replace(SUM, sample=near, at=at), COUNTS, 0).together(["column", "carry"])
    at_the_end = carrylens.Interchanges(model, column, components=["L1ATT", "L1RES"])
    at_the_span = carrylens.Interchanges(model, carry, ("the variable",), ["L1ATT", "L1RES"], at_the_end)
    total = model.subspace("L1ATT", torch.eye(64)[planted.TOTAL])
    assert at_the_end.test([total], [(at_the_span, found.parts["carry"])])["right"].all()


def test_a_false_hypothesis_and_random_weights_get_not_found(tmp_path):
    """It gives every real text its right answer, but the model never works out either half."""
    variables = {
        "half": lambda x, y, x_rest, y_rest: (x + y + SUM.variables["carry"](x_rest, y_rest)) // 2,
        "odd": lambda x, y, x_rest, y_rest: (x + y + SUM.variables["carry"](x_rest, y_rest)) % 2,
    }
    false = replace(SUM, variables=variables, answer=lambda half, odd: str(2 * half + odd))
    for name, stock, hypothesis, how in (
        ("false", planted.with_two_variables(), false, {"within": "heads"}),
        ("random", tiny.digit_writer(), COLUMN_ALONE, {"force": True, "component": "L2RES", "rank": 8}),
    ):
        found = searched(stock, tmp_path / name, hypothesis, steps=20, **how)
        assert not any(each["found"] for each in found.to_json()["variables"].values())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"answer": lambda column: str(column)}, "column from copying the source"),
        ({"answer": lambda x, y, carry: str(x + y + carry)}, "column from doing nothing"),
        (
            {
                "variables": {**SUM.variables, "again": lambda column: column},
                "answer": lambda again, carry: str(again + carry),
            },
            "column from the variable again",
        ),
        ({"answer": lambda column, cary: "1"}, "reads cary, which is no input"),
        ({"answer": lambda column, carry: str(column // carry)}, "answer failed with ZeroDivisionError"),
        ({"answer": lambda column, carry: column + carry}, "Return a text"),
        ({"sample": lambda rng: [1]}, "Return a dictionary"),
        ({"sample": lambda rng: sample(random.Random(rng.randrange(9)))}, "9 different texts"),
        ({"text": lambda x, y: f"{x}+{y}="}, "no model could know"),
        ({"variables": {"x": lambda y: y}}, "both an input and a variable"),
        ({"variables": {"a": lambda b: b, "b": lambda a: a}}, "reads itself"),
        ({"at": {"carry": lambda: "?"}}, "which is in no part of"),
        ({"same": ["digit"]}, "no input"),
        ({"answer": lambda column, carry: str(column - carry - 1)}, "cannot do this task"),
    ],
)
def test_a_hypothesis_that_could_show_nothing_is_refused_before_any_fit(changes, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("carrylens.methods.variables.swaps.Swaps.margins", lambda *_: pytest.fail("it fitted"))
    with pytest.raises(CarrylensError, match=cause):
        searched(planted.with_two_variables(), tmp_path, replace(SUM, **changes))


def test_swaps_tell_a_variable_from_each_rival_and_test_sources_have_new_inputs():
    drawn = Counterfactuals.of(SUM, COUNTS, 0)
    cases = {case.text: case.values for own in drawn.sets.values() for case in own}
    assert len(cases) == sum(COUNTS.values())
    for pair in drawn.telling("column", "test").pairs:
        base, source = cases[pair.base], cases[pair.source]
        rivals = [one["column"] + other["carry"] for one, other in ((base, base), (source, source), (base, source))]
        assert int(pair.targets.texts[0]) == source["column"] + base["carry"] not in rivals
    seen = {(case.values["x"], case.values["y"]) for split in ("find", "tune") for case in drawn.sets[split]}
    tested = {(cases[pair.source]["x"], cases[pair.source]["y"]) for pair in drawn.telling("column", "test").pairs}
    assert len(tested) == 3 and not tested & seen
    for pair in drawn.idle("carry").pairs:
        base, source = cases[pair.base], cases[pair.source]
        assert base["carry"] == source["carry"] and base["column"] != source["column"]


def test_pruning_leaves_no_part_that_can_go():
    """Parts 3 and 40 are needed, and so is either of 7 and 60."""
    kept = pruned(range(64), lambda parts: float({3, 40} <= set(parts) and bool({7, 60} & set(parts))))
    assert kept == [3, 7, 40]


def test_the_example_of_a_third_digit_is_found_in_a_grown_adder(tmp_path, cli):
    file = ROOT / "examples" / "third_digit.py"
    assert len(file.read_text().splitlines()) <= 25
    flags = ["--hypothesis", file, "--in", "heads", "--count", 100, "--out", tmp_path, "--json"]
    printed = cli("variable", ROOT / "tests" / "adders" / "eight-digits", *flags)
    assert printed["found"] and printed["together"]["accuracy"] > 0.9
    assert "--hypothesis third_digit.py --in heads" in carrylens.open_study(tmp_path).manifest["commands"][0]


def test_a_later_digit_of_addition_s_own_hypothesis_is_swapped(tmp_path):
    adder = ROOT / "tests" / "adders" / "eight-digits"
    found = carrylens.variable(adder, name="column-sum", digit=3, width=5, within="heads", count=48, out=tmp_path)
    rows = found.tables["variable_tests"].query("swapped == 'the heads'")
    for row in rows.itertuples():
        (base, written), (source, _) = (text.split("=") for text in (row.base, row.source))
        base, source = carrylens.Problem.parse(base), carrylens.Problem.parse(source)
        assert (written, row.target) == (base.answer[:2], str(source.digit(2, base.carries_into(2))))
    assert found.found


def test_subspaces_of_one_s_own_stand_beside_heads_in_edits_recordings_and_patches():
    stock, tokenizer = tiny.model(), tiny.tokenizer()
    model = carrylens.open_model(stock, tokenizer=tokenizer)
    vectors = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    one, other = model.subspace("L1RES", vectors[0]), model.subspace("L1RES", list(vectors[1:]))
    in_a_head = model.subspace("L2H1", [1.0] * 8)
    parts, span = [one, other, in_a_head, "L2H3"], torch.linalg.qr(vectors.T).Q
    base, source = "Some text", "More text"
    given = slow.activations(stock, tokenizer.encode(source))

    def swap(site, layer, activation):
        if (site, layer) == ("residual", 1):
            activation += (given[site, layer] - activation) @ span @ span.T
        if (site, layer) == ("head", 2):
            activation[1] += (given[site, layer][1] - activation[1]).mean(-1, keepdim=True)
            activation[3] = given[site, layer][3]

    expected = slow.logits(stock, tokenizer.encode(base), swap)
    torch.testing.assert_close(
        model.logits(base, edits=Edit.resample(parts, [source]))[-1], expected, atol=1e-4, rtol=0
    )
    change = expected - slow.logits(stock, tokenizer.encode(base))
    pair = [(base, source, "a", "b")]
    (effect,) = carrylens.patch(model, pair, components=parts, together=True).frame["effect"]
    assert effect == pytest.approx(
        float(change[tiny.VOCABULARY.index("a")] - change[tiny.VOCABULARY.index("b")]), abs=1e-4
    )
    each = carrylens.patch(model, pair, components=parts).frame.set_index("component")["effect"]
    alone = pd.concat(carrylens.patch(model, pair, components=[part]).frame for part in parts)
    assert (
        each.to_dict() == pytest.approx(alone.set_index("component")["effect"].to_dict(), abs=1e-5) and len(each) == 4
    )
    recorded = model.record(base, [*parts, one, "L1RES"])
    assert set(recorded) == {"L1RES", "L1RES[1]", "L1RES[1] (2)", "L1RES[2]", "L2H1[1]", "L2H3"}
    torch.testing.assert_close(recorded["L1RES[1]"][:, 0], recorded["L1RES"] @ vectors[0] / vectors[0].norm())


def test_vectors_that_make_no_subspace_are_refused():
    model = carrylens.open_model(tiny.model(), tokenizer=tiny.tokenizer())
    for vectors in (torch.zeros(32), torch.ones(32, 2), torch.full((32,), torch.nan), "L1RES"):
        with pytest.raises(CarrylensError, match="Give"):
            model.subspace("L1RES", vectors)
    made = model.subspace("L1RES", torch.ones(2, 32))
    assert made.rank == 1
    with pytest.raises(CarrylensError, match="orthonormal"):
        replace(made, basis=2 * made.basis)
