"""Tokenizers that merge digits, the spellings that serve them, and what chat models write."""

from importlib.resources import files

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

import carrylens
from carrylens import CarrylensError, CarrylensWarning, Problem, Prompting
from carrylens.addition.arithmetic.mistakes import is_finished, read_output
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.arithmetic.sampling import both_kinds, carry_pairs, single_carries
from carrylens.addition.arithmetic.tasks import digit_hypothesis, problem_of
from carrylens.addition.sums.decoding import decode, prefill
from carrylens.addition.sums.engine import open_sums
from carrylens.addition.training.adder import adder_tokenizer
from carrylens.study.source import PARTS
from carrylens.tasks.counterfactuals import Counterfactuals


@pytest.fixture(scope="module")
def llama_3():
    converted = TikTokenConverter(str(files("llama_models") / "llama3" / "tokenizer.model"), extra_special_tokens=[])
    return PreTrainedTokenizerFast(tokenizer_object=converted.converted(), eos_token="<|end_of_text|>")


def small(tokenizer):
    return tiny.model(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=2
    )


@given(st.integers(2, 3), st.integers(1, 4), st.sampled_from("+-"), st.integers(0, 99))
def test_samples_in_groups_carry_as_whole_numbers_do(group, depth, op, seed):
    (pair,), base = carry_pairs(depth, 1, "find", seed, op=op, group=group), 10**group
    for problem, carry in ((pair.base, 0), (pair.source, 1)):
        x, y = (int(str(each)[:group]) for each in (problem.x, problem.y))
        assert len(problem.answer) == len(str(problem.y)) == 2 * depth * group
        assert int(problem.answer[:group]) == (x + y + carry if op == "+" else x - y - carry)
        assert problem.kind == f"{'CC' if carry else 'OC'}{depth}"
    assert (pair.column, pair.target // base) == (depth, 0)


@pytest.mark.parametrize("place", [None, 2, 3])
def test_a_single_carry_comes_from_its_place(place):
    for problem in single_carries(place, 20, "test", 0, 3):
        sums = [int(x) + int(y) for x, y in zip(str(problem.x), str(problem.y), strict=True)]
        assert [at for at, total in enumerate(sums) if total > 8] == [place] * (place is not None)


def test_groups_from_the_left_and_from_the_right(llama_3):
    left, right = Prompter(llama_3, Prompting()), Prompter(adder_tokenizer(2), Prompting())
    assert (left.group, right.group) == (3, 2)
    assert left.pieces(Problem(123007, 456995)) == ["123", "007", " +", " ", "456", "995", " =", " ", "580", "002"]
    assert [each.has_columns(Problem(99999, 12345)) for each in (left, right)] == [False, True]
    assert Prompter(llama_3, Prompting(spelling="commas")).has_columns(Problem(99999, 12345))
    assert Prompter(llama_3, Prompting(spelling="spaced")).answer_places(Problem(44, 28)) == (0, 2)


@pytest.mark.filterwarnings("ignore::carrylens.CarrylensWarning")
def test_a_whole_study_with_llama_3_s_tokenizer(llama_3, tmp_path):
    sizes = {"depths": (1, 2), "pairs": 2, "problems": 2, "lengths": (3, 5), "sums": 2, "force": True}
    slow = ("confounds", "robustness")
    scope = carrylens.Scope(**sizes, add=tuple(part for part in PARTS if part not in slow))
    own = carrylens.Experiment("own", "Own", findings=lambda run: ["I count each digit."])
    found = carrylens.run_study(small(llama_3), tokenizer=llama_3, out=tmp_path, scope=scope, experiments=own)
    assert "I count each digit." in found.findings
    tables = found.tables
    assert set(tables["behaviour"].query("depth == 2")["x"].str.len()) == {12}
    assert set(tables["answers"]["length"]) == {3, 6}
    assert set(tables["answers"]["repair"]) == {"none", "paper", "redirect"}
    assert {"effects", "staircase", "ablation", "states", "tokens", "neuron_grid"} <= tables.keys()
    page = found.report.read_text()
    assert "a column is a token of 3 digits" in page
    said = " ".join(found.findings)
    assert "its first token is right" in said and "first digit" not in said and "is on digits" in said
    assert "guided and blind repairs need an answer of one token for each digit" in page


def test_a_user_s_pair_need_only_differ_in_one_token(llama_3):
    model = carrylens.open_model(small(llama_3), tokenizer=llama_3)
    found = carrylens.trace(model, pairs=[("123456+111111", "123456+111999")], site="residual", method="exact")
    old, new = (model.logits(model.prompt(text))[-1].softmax(0) for text in ("123456+111111", "123456+111999"))
    assert found.frame["effect"][0] == pytest.approx(float((new - old)[llama_3.encode("235")[0]]), rel=1e-3)
    with pytest.raises(CarrylensError, match="differ in one digit"):
        carrylens.trace(tiny.model(), tokenizer=tiny.tokenizer(), pairs=[("123456+111111", "123456+111999")])


def forced(tokenizer, prompting, problem, text):
    """The output that is read when the model is made to write `text`."""
    model, script = small(tokenizer), []

    def write(_module, _inputs, logits):
        return (
            torch.nn.functional.one_hot(torch.tensor(script.pop(0)), len(tokenizer)).expand_as(logits).float()
            if script
            else logits
        )

    model.lm_head.register_forward_hook(write)
    with open_sums(model, tokenizer, prompting) as engine:
        start = prefill(engine, [engine.prompter.prompt(problem)])
        script += tokenizer.encode(text + "\nNext", add_special_tokens=False)
        return decode(engine, start, patience=0)[0].output


@pytest.mark.parametrize("text", [r"\boxed{9500}", "**9500**", "9{,}500.", r"$\boxed{9{,}500}$", r"\( 9,500 \)"])
def test_what_a_chat_model_writes_is_read(text):
    assert forced(tiny.tokenizer(), Prompting(), Problem(9000, 500), text) == "9500"


def test_spellings_and_signs_are_read():
    assert forced(tiny.tokenizer(), Prompting(spelling="spaced"), Problem(99, 5), "1 0 4 ") == "104"
    assert forced(tiny.tokenizer(), Prompting(), Problem(99, 5), "1 0 4 ") == "1"
    assert read_output("\N{MINUS SIGN}16.") == "-16"
    assert [is_finished(text) for text in ("\\box", "**", "\\n!", "So")] == [False, False, True, True]


@pytest.mark.hub
def test_gpt2_s_digits_are_spelled_apart_and_the_closing_space_is_the_answer_s():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    prompter = Prompter(tokenizer, Prompting())
    assert prompter.pieces(Problem(44, 28)) == [" 4", " 4", " +", " 2", " 8", " =", " 7", " 2"]
    assert prompter.is_plain
    model = carrylens.open_model(small(tokenizer), tokenizer=tokenizer, prompting=Prompting(spelling="written"))
    assert len(carrylens.solve(model, ["1234567+5"]).frame) == 1
    with pytest.warns(CarrylensWarning, match="are not columns"):
        assert carrylens.explain("1234567+5", model).heads == []
    with pytest.raises(CarrylensError, match="--spelling spaced"):
        carrylens.trace(model)


@pytest.mark.hub
def test_a_prompt_does_not_give_away_the_sign_of_a_difference():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-360M")
    prompter, (minus,), (space,) = Prompter(tokenizer, Prompting()), tokenizer.encode(" -"), tokenizer.encode(" ")
    assert {prompter.prompt(Problem(x, y, "-")).tokens[-1] for x, y in ((3, 9), (9, 3))} == {space}
    model, six = small(tokenizer), tokenizer.encode("6")[0]
    for first, written in ((minus, "-6"), (space, "6")):
        # Whatever the problem, it writes this token, then sixes.
        model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
        model.lm_head.bias.data[[first, six]] = torch.tensor([50.0, 100.0])
        outputs = carrylens.solve(model, ["3-9", "9-3"], tokenizer=tokenizer).frame["output"]
        assert outputs.str.startswith(written).all()


@pytest.mark.parametrize("spelling", ["spaced", "commas"])
def test_each_command_works_under_a_chosen_spelling(spelling, random_model, tmp_path, cli):
    flags = ["--steps", 1, "--batch", 2, "--max-depth", 1, "--max-digits", 4, "--no-analyse", "--spelling", spelling]
    cli("finetune", random_model, "--out", tmp_path, *flags)
    model = carrylens.open_model(tmp_path)
    assert (
        model.prompt("1234+5") == {"spaced": "Calculate: 1 2 3 4 + 5 = ", "commas": "Calculate: 1,234 + 5 = "}[spelling]
    )
    columns = cli("explain", "1234+4321", tmp_path, "--heads", "L1H0", "--json")["columns"]
    assert [row["digit"] for row in columns] == ["5"] * 4
    assert carrylens.ablate(model, "L1H0", problems=both_kinds(2, 2, "test")).frame["whole_answer"].dtype == bool


TURNS = "{% for m in messages %}[{{ m.role }}]THOUGHT{{ m.content }}\n{% endfor %}"
TURNS += "{% if add_generation_prompt %}[assistant]OPEN{% endif %}"


@pytest.mark.parametrize(
    ("thought", "opening", "ending"),
    [
        ("", "<think>\n", "[assistant]"),
        ("", "<think>{% if enable_thinking is false %}</think>{% endif %}", "[assistant]<think></think>"),
        ("{% if m.role == 'assistant' %}[final]{% endif %}", "", "[assistant][final]"),
        ("{% if m.role == 'assistant' %}<think>{% endif %}", "<think>", "[assistant]<think></think>\n\n"),
    ],
)
def test_no_prompt_ends_inside_a_thought(thought, opening, ending):
    tokenizer = tiny.tokenizer(chat=TURNS.replace("THOUGHT", thought).replace("OPEN", opening))
    assert Prompter(tokenizer, Prompting(chat=True)).text(Problem(1, 2)).endswith(f"=\n{ending}The answer is ")


def test_a_template_s_date_is_the_same_every_day():
    tokenizer = tiny.tokenizer(chat="{{ strftime_now('%Y') }}" + tiny.CHAT)
    assert Prompter(tokenizer, Prompting(chat=True)).text(Problem(1, 2)).startswith("2025<s>")


def test_with_three_digits_to_a_token_a_later_column_is_swapped_as_one_token(llama_3):
    prompter = Prompter(llama_3, Prompting())
    drawn = Counterfactuals.of(digit_hypothesis(prompter, "+", 3, [2], [1]), {"find": 16, "tune": 16, "test": 16}, 0)
    cases = {case.text: case.values for case in drawn.sets["test"]}
    for pair in drawn.telling("column-sum", "test").pairs:
        base, source = (problem_of(cases[text], "+", 3) for text in (pair.base, pair.source))
        assert pair.base == prompter.text(base) + base.answer[:3]
        assert llama_3.decode(pair.targets.ids) == f"{source.digit(1, base.carries_into(1)):03}"
