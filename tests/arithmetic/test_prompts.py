import shutil
from importlib.resources import files

import pytest
import tiny
from transformers import AutoTokenizer, LlamaTokenizer

from carrylens import CarrylensError, Problem, Prompting
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.arithmetic.sampling import carry_pairs


def check_digits(prompter, problem):
    prompt = prompter.prompt(problem)
    for operand, positions in ((problem.x, prompt.layout.x), (problem.y, prompt.layout.y)):
        assert [prompt.tokens[at] for at in positions] == [prompter.digit_tokens[int(d)] for d in str(operand)]
    return prompt


@pytest.mark.parametrize(
    ("prompting", "text"),
    [
        (Prompting(), "<s>Calculate: 356 + 47 = "),
        (Prompting(prefix=""), "<s>356 + 47 = "),
        (Prompting(template="<s>Q1 {{y}}: {y} plus {x} is "), "<s>Q1 {y}: 47 plus 356 is "),
        (Prompting(chat=True), "<s>[user]Calculate: 356 + 47 =\n[assistant]The answer is "),
    ],
)
@pytest.mark.parametrize("after", ["", "</s>"])
def test_golden_prompts(prompting, text, after):
    prompter = Prompter(tiny.tokenizer(after), prompting)
    assert prompter.tokenizer.decode(check_digits(prompter, Problem(356, 47)).tokens) == text


@pytest.mark.parametrize("chat", [False, True])
def test_the_columns_are_the_question_s_and_not_an_example_s(chat):
    prompter = Prompter(tiny.tokenizer(), Prompting(shots=3, chat=chat))
    example = prompter._examples["+"][0]
    text = prompter.text(example)
    assert text.count("Calculate") == 4
    assert example.answer in text
    assert check_digits(prompter, example).layout.start > text.rindex("Calculate") - len("<s>")


def test_operands_are_right_aligned():
    layout = Prompter(tiny.tokenizer(), Prompting(template="{x}+{y}=")).prompt(Problem(356, 47)).layout
    assert [layout.column(column) for column in (-1, 0, 1, 2, 3)] == [[], [1], [2, 5], [3, 6], []]


def test_all_18_prefixes_are_used_and_a_pair_shares_one():
    prompter = Prompter(tiny.tokenizer(), Prompting(prefix="paper"))
    prompts = [prompter.pair(pair) for pair in carry_pairs(2, 200, "find")]
    assert len({base.tokens[: base.layout.start] for base, _ in prompts}) == 18
    assert all(sum(a != b for a, b in zip(base.tokens, source.tokens, strict=True)) == 1 for base, source in prompts)


@pytest.mark.parametrize(
    "template", ["{x} + 2 = ", "{x} - {y} = ", "{x}+{y}={z}", "{x}+{y", "{x}{y}=", "{x}+{y}", "{x:5}+{y}=", "{}+{}="]
)
def test_a_bad_template_is_refused(template):
    with pytest.raises(CarrylensError, match="A good one is"):
        Prompting(template=template)


def test_a_difference_is_never_asked_for_as_a_sum():
    prompter = Prompter(tiny.tokenizer(), Prompting(prefix="paper", shots=2))
    texts = "".join(prompter.text(pair.base) for pair in carry_pairs(2, 100, "find", op="-"))
    assert not any(word in texts for word in ("+", "sum", "addition"))


def test_what_cannot_be_asked_is_refused():
    with pytest.raises(CarrylensError, match="no chat template"):
        Prompter(tiny.tokenizer(chat=None), Prompting(chat=True))
    with pytest.raises(CarrylensError, match="context holds 64"):
        Prompter(tiny.tokenizer(), Prompting(), 64).prompt(Problem(10**20, 10**20))
    with pytest.raises(CarrylensError, match="cannot show the subtraction"):
        Prompter(tiny.tokenizer(), Prompting(template="Add-up {x} + {y} = ")).prompt(Problem(5, 3, "-"))


def test_mistral_s_real_tokenizer(tmp_path):
    shutil.copy(files("mistral_common") / "data" / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    tokenizer = LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True)
    assert len(tokenizer.encode("5", add_special_tokens=False)) == 2
    prompter = Prompter(tokenizer, Prompting())
    pieces = tokenizer.convert_ids_to_tokens(list(check_digits(prompter, Problem(44, 28)).tokens))
    assert pieces[0] == "<s>"
    assert pieces[-9:] == ["▁", "4", "4", "▁+", "▁", "2", "8", "▁=", "▁"]
    assert prompter.decode([prompter.digit_tokens[7], *tokenizer.convert_tokens_to_ids(["▁", "2"])]) == "7 2"
    check_digits(Prompter(tokenizer, Prompting(template="{x}+{y}=")), Problem(44, 28))


@pytest.mark.hub
def test_smollm_s_chat_template():
    prompter = Prompter(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), Prompting(chat=True))
    text = prompter.tokenizer.decode(check_digits(prompter, Problem(44, 28)).tokens)
    assert text.startswith("<|im_start|>system")
    assert text.endswith("user\nCalculate: 44 + 28 =<|im_end|>\n<|im_start|>assistant\nThe answer is ")
