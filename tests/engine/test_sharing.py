"""What texts start with is run once, a pass stops where it can, and a run records a batch once."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from pandas.testing import assert_frame_equal
from studies import patch
from torch.testing import assert_close

from carrylens.addition.arithmetic.sampling import both_kinds, carry_pairs, digit_grid
from carrylens.addition.opening import SumOpening
from carrylens.addition.sums.decoding import decode, prefill, rest_is_right
from carrylens.addition.sums.digits import first_digits
from carrylens.addition.sums.engine import open_sums
from carrylens.engine.attention import Pass
from carrylens.engine.cache import Cache
from carrylens.engine.devices import Recordings


@pytest.fixture
def tokens_through(monkeypatch):
    """From now on, the tokens that pass through that layer's attention."""

    def watch(layer):
        seen, visit = [], Pass.visit

        def counted(current, site, at, activation):
            if (site, at) == ("query", layer):
                seen.append(activation.shape[:2].numel())
            return visit(current, site, at, activation)

        monkeypatch.setattr(Pass, "visit", counted)
        return seen

    return watch


def test_a_tree_of_prefixes_gives_the_logits_of_whole_texts(engine):
    prompts = [
        engine.prompter.prompt(problem) for problem in [*digit_grid().values(), *list(digit_grid().values())[:9]]
    ]
    whole = engine.forward(torch.tensor([prompt.tokens for prompt in prompts]), Cache()).logits
    assert_close(engine.at_the_end(prompts).logits, whole, atol=1e-4, rtol=0)


def test_a_grid_takes_well_under_two_thirds_of_its_tokens(engine_for, tokens_through):
    engine = engine_for(tiny.model("llama"))
    prompts = [engine.prompter.prompt(problem) for problem in digit_grid().values()]
    seen = tokens_through(0)
    engine.at_the_end(prompts)
    layout = prompts[0].layout
    assert sum(seen) < 0.6 * len(prompts) * (layout.length - layout.start)


def test_reading_the_embeddings_runs_no_later_layer(engine_for, tokens_through):
    engine = engine_for(tiny.model("llama"))
    prompts = [engine.prompter.prompt(problem) for problem in both_kinds(1, 2, "test")]
    whole = engine.run(prompts, keep=[("residual", 0)])
    seen = tokens_through(1)
    assert torch.equal(engine.read(prompts, [("residual", 0)]).residual(0), whole.residual(0))
    assert not seen


def test_a_run_records_its_pairs_once_and_gets_the_same_tables(tokens_through):
    stock, pairs, problems = tiny.model("llama"), carry_pairs(1, 6, "test"), both_kinds(1, 40, "test")
    opening, found, counts = SumOpening(stock, tiny.tokenizer()), [], []
    for shares in (False, True):
        with replace(opening, shares=shares).open() as (model, _):
            patches = [(site, at) for site in ("value", "key", "head", "mlp") for at in ("digit", "last")]
            for site, at in patches:
                patch(model, pairs[:2], ["L2MLP" if site == "mlp" else "L2H0"], site=site, at=at)
            seen = tokens_through(0)
            found.append(
                [patch(model, pairs, ["L2MLP" if site == "mlp" else "L2H0"], site=site, at=at) for site, at in patches]
            )
            counts.append(sum(seen))
            found[-1] += [first_digits(model, problems) for _ in range(2)]
    assert counts[0] == len(patches) * counts[1]
    for alone, shared in zip(*found, strict=True):
        assert_frame_equal(alone, shared, atol=1e-5)
    assert_frame_equal(*found[1][-2:], check_exact=True)


def test_recordings_stay_within_their_room():
    recordings, tensor = Recordings(), torch.zeros(10)
    for key in "abc":
        recordings.put(key, key, [tensor, tensor.view(2, 5)], room=80)
        recordings.get("a")
    recordings.put("d", "d", [torch.zeros(21)], room=80)
    assert [recordings.get(key) for key in "abcd"] == ["a", None, "c", None]


def test_checking_an_answer_in_one_pass_agrees_with_decoding_it():
    with open_sums(Path(__file__).parents[1] / "adders" / "eight-digits") as engine:
        outcomes = []
        for width in (4, 9, 10):
            prompts = [engine.prompter.prompt(problem) for problem in both_kinds(1, 12, "test", width=width)]
            first = [engine.prompter.answer_tokens(prompt.problem)[:1] for prompt in prompts]
            run = engine.run(prompts)
            start = replace(prefill(engine, prompts), cache=run.cache, last=torch.tensor(first))
            written = decode(engine, start, begun=first)
            expected = [each.output == prompt.problem.answer for each, prompt in zip(written, prompts, strict=True)]
            assert rest_is_right(engine, prompts, run) == expected
            outcomes += expected
    assert any(outcomes) and not all(outcomes)
