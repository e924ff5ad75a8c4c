"""Edits and inputs that could give a wrong result, or a traceback, without a word."""

import planted
import pytest
import tiny
import torch
from pandas.testing import assert_frame_equal
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.testing import assert_close
from transformers import PreTrainedTokenizerFast

import carrylens
from carrylens import CarrylensError, Edit
from carrylens.engine.texts import Encoder
from carrylens.identity import code_digest
from carrylens.methods.tasks import ablation_rows
from carrylens.progress import ignore

PAIRS = [(f"Tom {n} met", f"Sam {n} met", "x", "y") for n in range(0, 120, 7)]


@pytest.fixture(scope="module")
def model():
    return carrylens.open_model(tiny.model(), tokenizer=tiny.tokenizer())


def test_a_mean_keeps_first_tokens_apart_from_later_ones(model):
    others = model.activations(["One", "Three"], "L1MLP")
    edited = model.activations("Hello", "L1MLP", edits=Edit.mean("L1MLP", ["One", "Three"]))
    assert_close(edited[0], others[0][0])
    assert_close(edited[1:], torch.cat([own[1:] for own in others]).mean(0).expand(5, -1))


def test_a_function_without_a_gradient_blinds_no_search(model):
    blind = Edit.apply("L2RES", torch.no_grad()(torch.clone))
    exact = carrylens.patch(model, PAIRS, method="exact").frame
    assert_frame_equal(carrylens.patch(model, PAIRS, candidates=2, edits=blind).frame, exact, atol=1e-4)
    with pytest.raises(CarrylensError, match="passes no gradient"):
        carrylens.circuit(model, PAIRS, edits=blind)


def test_a_parameter_is_added_like_any_vector(model):
    vector = torch.ones(model.activations("A", "L1RES").shape[1])
    found, expected = (
        carrylens.patch(model, PAIRS, candidates=2, edits=Edit.add("L1RES", each)).frame
        for each in (torch.nn.Parameter(vector), vector)
    )
    assert_frame_equal(found, expected)


def test_the_memory_changes_neither_the_donors_nor_a_circuit():
    def results(memory):
        loading = carrylens.Loading(memory=memory)
        own = carrylens.open_model(tiny.model(), tokenizer=tiny.tokenizer(), loading=loading)
        task = carrylens.read_task(PAIRS)
        return ablation_rows(own, task, task, ["L1H0"], 0, ignore), carrylens.circuit(
            own, PAIRS, size=12, steps=6
        ).parts

    for small, large in zip(results(0.0002), results(1), strict=True):
        assert_frame_equal(small, large, atol=1e-4)


def test_a_digest_tells_which_value_comes_again_and_how_lists_are_nested():
    one, other = Edit.zero("L1H0"), Edit.zero("L1H1")
    assert code_digest([one, other, one]) != code_digest([one, other, other])
    assert code_digest([1, [2], 3]) != code_digest([1, [2, 3]])


def test_an_answer_that_would_merge_with_its_text_gains_no_space():
    pieces = ["<unk>", "▁", *"acst", "▁c", "▁ca", "▁cat", "▁cats", "▁s"]
    merges = [("▁", "c"), ("▁c", "a"), ("▁ca", "t"), ("▁cat", "s"), ("▁", "s")]
    inner = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="first")
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>"), None)
    assert [encoder.answer("a cat", answer) for answer in ("s", " s")] == [(pieces.index("s"),), (pieces.index("▁s"),)]


@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        (lambda model: Edit.scale("L1H0", "2"), "Cannot scale by '2'"),
        (lambda model: Edit.zero("L1H0", at=range(10**9)), "give all"),
        (lambda model: model.record("A", "L1RES", at=range(10**9)), "give all"),
        (lambda model: carrylens.patch(model, PAIRS, at=range(10**9)), "give all"),
        (lambda model: carrylens.patch(model, PAIRS, metric=lambda logits, pairs: pairs["year"]), r"KeyError\('year'"),
        (lambda model: carrylens.circuit(model, PAIRS, metric=lambda logits, pairs: 1 / 0), "ZeroDivision.* at line"),
    ],
)
def test_a_slip_gets_its_cause(slip, cause, model):
    with pytest.raises(CarrylensError, match=cause):
        slip(model)


def test_a_task_s_behaviour_says_whether_the_whole_target_is_the_top_answer(model):
    sources = ["Sam met", "Ann met", "Bob met"]
    written = model.generate(sources, max_tokens=2)
    targets = [written[0], written[1][0] + "?", "??"]
    task = carrylens.read_task([("Tom met", source, own, "!") for source, own in zip(sources, targets, strict=True)])
    assert list(model.measure(task, {}).frame["top"]) == [True, False, False]


def test_a_circuit_is_tested_on_no_text_that_it_was_found_on():
    rows = planted.pairs("x", 30)
    rows["source"] = [*rows["base"][1:], rows["base"][0]]
    found = carrylens.circuit(planted.circuit(), rows, tokenizer=tiny.tokenizer(), level="nodes", size=2, candidates=1)
    assert "They share no text" in found.summary["split"][0] and "left out" in found.summary["split"][1]
    assert found.summary["pairs"] < 15
