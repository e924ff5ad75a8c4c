import pytest
import tiny
import torch

import carrylens
from carrylens import Problem, Prompting
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.training.mixture import answer_logits, check_packing, pack_problems
from carrylens.engine.linear import quick_linears, quickens_training


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_packed_problems_get_the_logits_that_each_gets_alone(family):
    model, prompter = tiny.model(family), Prompter(tiny.tokenizer(), Prompting())
    problems = [Problem(999, 1), Problem(44, 28), Problem(3, 4)] * 4
    texts = [prompter.tokenizer.encode(prompter.text(problem) + problem.answer) for problem in problems]
    alone = [model(torch.tensor([t])).logits[0, -len(p.answer) - 1 :] for t, p in zip(texts, problems, strict=True)]
    packed = pack_problems(prompter, problems)
    torch.testing.assert_close(answer_logits(model, packed), torch.cat(alone), atol=1e-4, rtol=0)
    assert prompter.tokenizer.decode(packed["targets"]) == "1000</s>72</s>7</s>" * 4
    assert len(packed["input_ids"]) == 2
    assert packed["input_ids"].numel() < 1.05 * sum(map(len, texts))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_quick_matrix_products_give_every_weight_its_stock_gradient(family, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC"}, raising=False)
    model = tiny.model(family).requires_grad_()
    packed = pack_problems(Prompter(tiny.tokenizer(), Prompting()), [Problem(999, 1), Problem(44, 28)])

    def gradients():
        loss = torch.nn.functional.cross_entropy(answer_logits(model, packed), packed["targets"])
        return torch.autograd.grad(loss, list(model.parameters()))

    with quick_linears(model):
        quick = gradients()
    torch.testing.assert_close(quick, gradients(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "avx512", "quicker"), [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon", True, False)]
)
def test_training_leaves_the_default_products_only_where_they_are_slower(monkeypatch, name, avx512, quicker):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512}, raising=False)
    assert quickens_training() is quicker
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    assert not quickens_training()


def test_a_model_that_lets_packed_texts_mix_is_refused():
    model = tiny.model()
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True)
    with pytest.raises(carrylens.CarrylensError, match="keep packed texts apart"):
        check_packing(model, Prompter(tiny.tokenizer(), Prompting()))
