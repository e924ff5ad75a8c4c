"""The engine against the stock model and against the slow reference, on each family."""

import pytest
import slow
import tiny
import torch
from torch.testing import assert_close

from carrylens import Loading, Problem, Prompting
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.sums.decoding import decode, prefill
from carrylens.addition.sums.digits import first_digits
from carrylens.engine.cache import Cache
from carrylens.engine.edits import Patch, Rewrite

CLOSE = {"atol": 5e-5, "rtol": 1e-4}


def prompts_of(engine, count=3, width=3):
    return [engine.prompter.prompt(problem) for problem in uniform_problems(width, count, "test")]


def test_no_edit_equals_the_stock_model(engine):
    prompts = prompts_of(engine)
    stock = engine.model(torch.tensor([prompt.tokens for prompt in prompts])).logits[:, -1]
    assert_close(engine.run(prompts).logits[:, 0], stock, **CLOSE)
    assert_close(slow.logits(engine.model, prompts[0].tokens), stock[0], **CLOSE)


def test_a_later_token_leaves_earlier_logits_alone(engine):
    tokens, cache = engine.start(prompts_of(engine, 1))
    changed = torch.cat([tokens[:, :-1], tokens[:, :1]], 1)
    first, second = (engine.forward(each, cache, last_tokens=4).logits for each in (tokens, changed))
    assert_close(first[:, :-1], second[:, :-1], **CLOSE)
    assert not torch.allclose(first[:, -1], second[:, -1], atol=1e-3)


def test_resuming_changes_nothing(engine):
    prompts = prompts_of(engine)
    run = engine.run(prompts, keep=[("residual", layer) for layer in range(engine.layers)])
    for copies in ({0: 3}, {1: 3}, {2: 3}, {0: 1, 2: 2}, {0: 1, 1: 1, 2: 1}):
        resumed = engine.resume(run, copies, prompts[0].layout.y[1], [])
        assert_close(resumed, run.logits.repeat_interleave(3, 0), **CLOSE)


def test_a_mixed_batch_equals_one_at_a_time(engine):
    engine = engine.with_prompting(Prompting(prefix="paper"))
    problems = [Problem.parse(text) for text in ("44+28", "356+247", "12+13", "4512+37", "31+29", "25+16", "41+19")]
    together = first_digits(engine, problems)
    alone = [first_digits(engine, [problem])["p_right"][0] for problem in problems]
    assert list(together["x"]) == [str(problem.x) for problem in problems]
    assert list(together["p_right"]) == pytest.approx(alone, abs=1e-5)


def test_adding_to_a_weight_moves_the_head_by_that_much_of_the_value(engine):
    prompts = prompts_of(engine, 1)
    key, last, keep = prompts[0].layout.y[0], prompts[0].layout.length - 1, [("head", 1), ("value", 1)]
    plain = engine.run(prompts, keep=keep)
    added = torch.zeros(1, 4, 1, last + 1)
    added[0, 3, 0, key] = 0.6
    edited = engine.run(prompts, [Rewrite(1, last, add=added)], keep)
    expected = torch.zeros_like(plain.kept["head", 1])
    expected[0, -1, 3] = 0.6 * plain.kept["value", 1][0, key - plain.start, -1]
    assert_close(edited.kept["head", 1] - plain.kept["head", 1], expected, **CLOSE)


def test_a_patch_never_writes_into_the_recorded_values(engine):
    prompts = prompts_of(engine)
    run = engine.run(prompts, keep=[("residual", 0), ("value", 0)])
    before, last = run.cache.segments[-1].layers[0][1].clone(), prompts[0].layout.length - 1
    patch = Patch("value", 0, last - 4, torch.ones_like(run.kept["value", 0][:, :1]), torch.ones(1, 1, 4))
    assert not torch.allclose(engine.resume(run, {0: 1}, last, [patch]), run.logits, atol=1e-3)
    assert torch.equal(run.cache.segments[-1].layers[0][1], before)


def test_an_edit_that_never_fires_is_an_error(engine_for):
    engine = engine_for(tiny.model())
    with pytest.raises(RuntimeError, match="never fired"):
        engine.run(prompts_of(engine), [Rewrite(7, 20, torch.ones(1, 1, 1, 1))])


def test_kept_activations_hold_no_graph(engine_for):
    engine = engine_for(tiny.model())
    prompts = prompts_of(engine)
    edit = Rewrite(0, prompts[0].layout.length - 1, torch.ones(1, 1, 1, 1, requires_grad=True))
    run = engine.run(prompts, [edit], [("residual", 2), ("pattern", 1)])
    assert run.logits.requires_grad
    assert not any(kept.requires_grad for kept in (*run.kept.values(), *run.cache.segments[-1].layers[2]))


def test_a_batch_does_not_grow_with_the_number_of_problems(engine_for):
    engine = engine_for(tiny.model(), loading=Loading(memory=2**-12))
    samples = [uniform_problems(3, count, "test") for count in (60, 600)]
    sizes = [engine.each(problems, lambda batch: [len(batch)] * len(batch)) for problems in samples]
    assert [len(each) for each in sizes] == [60, 600]
    assert max(sizes[1]) <= max(sizes[0]) + 1 < 30


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_decoding_equals_running_the_text_again(family, engine_for):
    model = tiny.digit_writer(family)
    model.generation_config.repetition_penalty = 5.0
    engine = engine_for(model)
    prompts = prompts_of(engine, 6)
    decoded = decode(engine, prefill(engine, prompts))
    assert max(len(each.text) for each in decoded) > 3
    for prompt, each in zip(prompts, decoded, strict=True):
        assert each.text == slow.write(engine, prompt.problem, len(each.text))


def test_the_last_tokens_are_multiplied_together_and_not_row_by_row(engine_for):
    """Row by row, bfloat16 copies the vocabulary's weights for each, which took most of a pass."""
    engine = engine_for(tiny.model())
    seen = []
    modules = [engine.model.get_output_embeddings(), engine.anatomy.layers[-1].mlp.up_proj]
    for module in modules:
        module.register_forward_hook(lambda _, inputs, _output: seen.append(inputs[0].is_contiguous()))
    for last_tokens in (1, 2):
        engine.forward(torch.ones(3, 5, dtype=torch.long), Cache(), last_tokens=last_tokens)
    assert seen == [True] * 4
