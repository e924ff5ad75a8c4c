from itertools import product

import pytest
import slow
import tiny
import torch
from studies import patch, traced
from torch.testing import assert_close

import carrylens
from carrylens import CarrylensError, Loading, Problem
from carrylens.addition.arithmetic.problem import Pair
from carrylens.addition.arithmetic.sampling import both_kinds, carry_pairs, uniform_problems
from carrylens.addition.carry_heads import CarryHeads
from carrylens.addition.sums import digits
from carrylens.addition.sums.attention import staircases
from carrylens.addition.sums.digits import as_task
from carrylens.addition.sums.engine import open_sums
from carrylens.engine.edits import Patch
from carrylens.methods.model import Model
from carrylens.sites import Component, Head, as_heads

PAIRS = carry_pairs(1, 3, "find") + carry_pairs(2, 1, "find")
SITES = ("value", "query", "key", "head", "attention", "mlp", "residual")


def test_exact_value_patches_equal_the_slow_ones(engine):
    found = traced(engine, PAIRS)
    assert found.abs().max() > 1e-4
    for (index, pair), layer, head in product(enumerate(PAIRS[1:], 1), range(3), (0, 3)):
        assert found[index, layer, head] == pytest.approx(slow.effect(engine, pair, "value", layer, head), abs=2e-6)


@pytest.mark.parametrize(("site", "at"), list(product(SITES, ("digit", "last"))))
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_every_site_equals_the_slow_patch(family, site, at, engine_for):
    engine = engine_for(tiny.model(family))
    found = traced(engine, PAIRS[:2], site, at)
    assert found.abs().max() > 1e-6
    head = found.shape[2] - 1
    for (index, pair), layer in product(enumerate(PAIRS[:2]), (1, 2)):
        assert found[index, layer, head] == pytest.approx(slow.effect(engine, pair, site, layer, head, at), abs=2e-6)


def test_a_kv_group_equals_overwriting_its_slice_of_the_value_projection(engine_for):
    engine, pair = engine_for(tiny.model()), PAIRS[1]
    base, source = engine.prompter.pair(pair)
    position, projection = base.layout.y[1], engine.model.model.layers[1].self_attn.v_proj

    def overwrite(_module, _inputs, output):
        output[0, position, 8:] = output[1, position, 8:]

    tokens, target = torch.tensor([base.tokens, source.tokens]), engine.prompter.digit_tokens[pair.target]
    before = engine.model(tokens).logits[0, -1].softmax(-1)[target]
    with projection.register_forward_hook(overwrite):
        after = engine.model(tokens).logits[0, -1].softmax(-1)[target]
    assert_close(traced(engine, [pair], "value-group")[0, 1, 1], after - before, atol=1e-6, rtol=0)


def test_the_memory_budget_does_not_change_a_map(engine_for):
    model = tiny.model()
    roomy, tight = (
        traced(engine_for(model, loading=Loading(memory=gib)), PAIRS, method="screen", candidates=5)
        for gib in (1, 1e-9)
    )
    assert_close(roomy, tight, atol=2e-6, rtol=0)


def test_a_screen_is_exact_where_it_says_so_and_ranks_nothing_else(engine):
    exact, screened = patch(engine, PAIRS, method="exact"), patch(engine, PAIRS, candidates=4)
    assert screened["exact"].sum() == len(PAIRS) * len(CarryHeads.ranking(screened)) >= len(PAIRS) * 4
    for column in ("effect", "logit_difference"):
        assert list(screened[screened["exact"]][column]) == pytest.approx(
            list(exact[screened["exact"]][column]), abs=2e-5
        )
    assert screened[~screened["exact"]]["logit_difference"].isna().all()


def test_the_estimate_approaches_the_exact_effect_of_a_small_change(engine_for):
    model = tiny.model()
    with torch.no_grad():
        table = model.get_input_embeddings().weight
        table[3:13] = table[3] + 0.03 * table[3:13]
    engine = engine_for(model)
    exact = traced(engine, PAIRS)
    assert (traced(engine, PAIRS, method="screen", candidates=1) - exact).abs().max() < 0.05 * exact.abs().max()


@pytest.mark.parametrize("method", ["exact", "screen"])
def test_a_planted_head_is_found_and_no_other(method):
    """Only L1H2 writes to the residual stream: it copies a digit's size into a direction that raises the logit of 7."""
    model = tiny.model(tie_word_embeddings=False)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.get_input_embeddings().weight[:, 0] = 0
        model.get_input_embeddings().weight[3:13, 0] = torch.arange(10) / 10
        attention = model.model.layers[1].self_attn
        attention.q_proj.weight.zero_()
        attention.v_proj.weight[8] = torch.eye(32)[0]
        attention.o_proj.weight[1, 2 * 8] = 1.0
        model.lm_head.weight[:, 1] = 0
        model.lm_head.weight[tiny.VOCABULARY.index("7")] = 3 * torch.eye(32)[1]
    pairs = [("44+23", "44+28"), ("31+35", "38+35"), ("12+54", "12+59")]
    found = carrylens.trace(model, tokenizer=tiny.tokenizer(), pairs=pairs, method=method, candidates=3).summary
    assert tuple(found.loc[0, ["layer", "head", "exact"]]) == (1, 2, True)
    assert found["value"][0] > 1e-3
    assert found["value"][1:].abs().max() < 1e-7


@pytest.mark.parametrize("site", SITES)
def test_patching_a_run_with_itself_gives_zero(site, engine_for):
    engine = engine_for(tiny.model("gemma2"))
    prompts = [engine.prompter.prompt(problem) for problem in uniform_problems(3, 2, "test")]
    run, position = engine.run(prompts, keep=[(site, 1), ("residual", 1)]), prompts[0].layout.y[1]
    patch = Patch(
        site,
        1,
        position,
        run.kept[site, 1][:, position - run.start, None],
        torch.ones(1, 1, engine.anatomy.width(site, 0)),
    )
    assert_close(engine.resume(run, {1: 1}, position, [patch]), run.logits, atol=2e-5, rtol=0)


def test_patching_the_embedding_gives_the_source_s_logits(engine):
    found = patch(engine, PAIRS, ["L0RES"], site="residual")
    assert found["whole_logit_difference"].abs().max() > 1e-2
    for effect, whole in (("effect", "whole"), ("logit_difference", "whole_logit_difference")):
        assert list(found[effect]) == pytest.approx(list(found[whole]), abs=5e-5)


def test_with_everything_downstream_frozen_only_the_direct_effect_is_left(engine_for):
    engine, pair = engine_for(tiny.model()), PAIRS[0]
    downstream = tuple(Component(site, layer) for site in ("attention", "mlp") for layer in (1, 2))
    found = traced(engine, [pair], "mlp", "last", downstream)[0, 0, 0]
    base, source = (slow.activations(engine.model, prompt.tokens) for prompt in engine.prompter.pair(pair))
    final = (base["residual", 2] + base["attention", 2] + base["mlp", 2])[0, -1]
    before, after = (
        engine.model.lm_head(engine.model.model.norm(state)).softmax(-1)[engine.prompter.digit_tokens[pair.target]]
        for state in (final, final + (source["mlp", 0] - base["mlp", 0])[0, -1])
    )
    assert_close(found, after - before, atol=1e-6, rtol=0)
    assert abs(found - traced(engine, [pair], "mlp", "last")[0, 0, 0]) > 1e-5


def test_frozen_heads_equal_the_slow_freeze(engine_for):
    engine, frozen = engine_for(tiny.model()), [Head(1, 2), Head(2, 0)]
    found = traced(engine, PAIRS, "mlp", frozen=[Component("head", *head) for head in frozen])
    for (index, pair), layer in product(enumerate(PAIRS), (0, 1)):
        assert found[index, layer, 0] == pytest.approx(
            slow.effect(engine, pair, "mlp", layer, 0, frozen=frozen), abs=2e-6
        )


def test_all_heads_together_move_the_whole_change(engine_for):
    """In a model whose attention ignores content, values are the only way from a digit to the answer."""
    model = tiny.model()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight.zero_()
    engine = engine_for(model)
    heads = [Head(*at) for at in product(range(3), range(4))]
    table = patch(engine, PAIRS, [heads[:2], heads])
    assert list(table["effect"][1::2]) == pytest.approx(list(table["whole"][::2]), abs=2e-6)
    assert table["effect"][0] == pytest.approx(slow.effect(engine, PAIRS[0], "value", 0, [0, 1]), abs=2e-6)


def test_half_precision_subtracts_an_unpatched_row(engine_for):
    model = tiny.model().bfloat16()
    with torch.no_grad():
        model.model.layers[1].self_attn.o_proj.weight[:, :8] = 0
    found = traced(engine_for(model), PAIRS)
    assert not found[:, 1, 0].any()
    assert found[:, 1, 1].any()


def test_non_finite_logits_raise(engine_for):
    engine = engine_for(tiny.model())
    engine.model.get_input_embeddings().weight[engine.prompter.digit_tokens[9]] = torch.nan
    with pytest.raises(CarrylensError, match="non-finite"):
        traced(engine, [Pair(Problem(44, 23), Problem(44, 29))])


@pytest.mark.parametrize("renormalise", [False, True])
def test_ablation_equals_the_slow_edits(renormalise, engine_for, monkeypatch):
    engine, heads = engine_for(tiny.model()), [Head(2, 1), Head(1, 3)]
    problems, donors = both_kinds(2, 2, "test"), both_kinds(2, 1, "tune")[:1]
    monkeypatch.setattr(digits, "both_kinds", lambda *_: donors)
    table = digits.ablations(engine, problems, heads, renormalise=renormalise)
    given = slow.activations(engine.model, engine.prompter.prompt(donors[0]).tokens)
    for row in table[table["draw"] < 2].itertuples():
        prompt = engine.prompter.prompt(Problem(int(row.x), int(row.y)))
        keys, seen = [prompt.layout.x[2], prompt.layout.y[2]], {}

        def visit(site, layer, activation, row=row, keys=keys, seen=seen):
            seen[site] = activation
            for head in [head for at, head in map(Head.parse, row.heads.split()) if at == layer]:
                if site == "head" and row.method in ("mean", "resample"):
                    change = (given["value", layer] - seen["value"])[head, keys]
                    activation[head, -1] += seen["pattern"][head, -1, keys] @ change
                elif site == "pattern" and row.method not in ("mean", "resample"):
                    activation[head, -1, keys] = activation[head, -1, keys] + 0.6 if row.method == "reweight" else 0.0
                    activation[head, -1] /= activation[head, -1].sum() if renormalise else 1

        right = engine.prompter.answer_tokens(prompt.problem)[0]
        assert row.p_right == pytest.approx(
            float(slow.logits(engine.model, prompt.tokens, visit).softmax(-1)[right]), abs=2e-6
        )
    drawn = [set(map(Head.parse, names.split())) for names in table[table["method"] == "random"]["heads"]]
    assert len(drawn) == 20 * len(problems)
    assert all({head.layer for head in each} == {1, 2} and not each & set(heads) for each in drawn)


def test_attention_scores_read_the_right_cells(engine_for):
    engine, problem = engine_for(tiny.model()), Problem(756, 547)
    prompt = engine.prompter.prompt(problem)
    layout, answer = prompt.layout, engine.prompter.answer_tokens(problem)
    pattern = slow.activations(engine.model, [*prompt.tokens, *answer])["pattern", 1][2]
    # The prompt's last token writes the overflow digit, so the token after it writes the first column's.
    following = [pattern[layout.length + i, [layout.x[i + 1], layout.y[i + 1]]].sum() for i in range(2)]
    table = staircases(engine, [problem], [Head(1, 2)])
    assert table["weight"][1] == pytest.approx(float(sum(following) / 2), abs=1e-6)
    source = engine.prompter.pair(PAIRS[0])[1]
    expected = slow.activations(engine.model, source.tokens)["pattern", 1][2, -1, source.layout.column(1)].sum()
    model = Model(engine.source, engine.prompter.prompting)
    task = as_task(model, PAIRS[:1])
    ((places,), (patterns,)) = model.places(task), model.attention(task, ["L0H0", "L1H2"])
    assert patterns[1, -1, places["deciding column"]].sum() == pytest.approx(float(expected), abs=1e-6)


@pytest.mark.hub
def test_a_real_model_s_patches_equal_the_slow_ones():
    with open_sums("HuggingFaceTB/SmolLM2-360M") as engine:
        leaders = as_heads(CarryHeads.ranking(patch(engine, PAIRS[:2], candidates=2))[:2])
        found = patch(engine, PAIRS[:2], leaders)["effect"].to_numpy().reshape(2, 2)
        for (index, pair), (place, head) in product(enumerate(PAIRS[:2]), enumerate(leaders)):
            # After 32 layers in float32, each side can be 7e-6 from the effect in float64.
            assert found[index, place] == pytest.approx(slow.effect(engine, pair, "value", *head), abs=5e-5)
        assert found[:, 0].mean() > 0.01
