"""Learned subspaces, on models whose weights are set by hand."""

import random
import shutil
from pathlib import Path

import pandas as pd
import planted
import pytest
import slow
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from studies import unit_times

import carrylens
from carrylens import CarrylensError, Edit
from carrylens.methods.variables.fits import where_texts_vary

pytestmark = pytest.mark.xdist_group("variables")
PROMPTING = carrylens.Prompting(template="{x}+{y}=")


HOW = {"width": planted.WIDTH, "depths": (1, 3), "count": 48, "steps": 40, "component": "L1ATT"}


@pytest.fixture(scope="module")
def model():
    return carrylens.open_model(planted.with_two_variables(), tokenizer=tiny.tokenizer(), prompting=PROMPTING)


@pytest.fixture(scope="module")
def carry(model, tmp_path_factory):
    return carrylens.variable(model, out=tmp_path_factory.mktemp("runs") / "carry", **HOW)


def test_a_planted_direction_is_found_and_no_control_reaches_it(carry):
    found = carry.to_json()
    assert (found["found"], found["rank"], found["accuracy"]) == (True, 1, 1)
    assert abs(carry.subspace.basis[planted.CARRY, 0]) > 0.8
    controls = found["controls"]
    assert (
        max(controls[name] for name in ("no swap", "the whole state", "a random subspace", "a fit to shuffled targets"))
        < 0.5
    )
    assert controls["swaps that should change nothing"] > 0.9
    assert carry._said.tally == {"supported": 4}


def test_the_stored_basis_gives_the_same_answers_through_plain_hooks(carry):
    stock, basis = planted.with_two_variables(), load_file(carry.folder / "subspace.safetensors")["basis"]
    for row in carry.tables["variable_tests"].query("swapped == 'the subspace'")[:12].itertuples():
        base, source = (carrylens.Problem.parse(text) for text in (row.base, row.source))
        given = slow.activations(stock, tiny.tokenizer().encode(row.source))["attention", 1][0, -1]

        def swap(site, layer, activation, given=given):
            if (site, layer) == ("attention", 1):
                activation[0, -1] += (given - activation[0, -1]) @ basis @ basis.T

        written = tiny.VOCABULARY[slow.logits(stock, tiny.tokenizer().encode(row.base), swap).argmax()]
        assert written == str(base.digit(0, source.carries_into(0))) not in (base.answer[0], source.answer[0])


def test_a_subspace_is_patched_ablated_read_and_steered_and_another_model_refuses_it(model, carry):
    subspace, without, with_it = carry.subspace, "311111+211111=", "181111+161111="
    low, high = model.record([without, with_it], subspace)["L1ATT[1]"]
    steered = [Edit.add(subspace, high - low, at="last"), Edit.replace(subspace, high, at="last")]
    steered += [
        Edit.resample(subspace, [with_it], at="last"),
        Edit.apply(subspace, lambda x: x + high - low, at="last"),
    ]
    assert [model.generate(without, edits=edit, max_tokens=1) for edit in ([], *steered)] == list("56666")
    assert model.record(with_it, subspace, edits=Edit.zero(subspace))["L1ATT[1]"].abs().max() < 1e-5
    found = carrylens.patch(
        model,
        [(without, with_it, "6", "5")],
        components=str(carry.folder / "subspace.safetensors"),
        at="last",
        metric="probability",
    )
    assert found.summary["value"][0] > 0.8
    other = carrylens.open_model(planted.circuit(), tokenizer=tiny.tokenizer())
    for call in (
        lambda: other.record(without, subspace),
        lambda: other.logits(without, edits=Edit.zero(subspace)),
        lambda: carrylens.patch(other, [(without, with_it, "6", "5")], components=subspace),
    ):
        with pytest.raises(CarrylensError, match="another model"):
            call()


def test_a_stopped_search_goes_on_to_the_same_subspace(model, carry):
    basis, before = carry.subspace.basis, unit_times(carry.folder)
    (lost := carry.folder / "units" / "subspace" / "carry.parquet").unlink()
    again = carrylens.variable(model, out=carry.folder, **HOW)
    assert {path for path, time in unit_times(carry.folder).items() if time != before[path]} == {lost}
    assert again.subspace.basis == pytest.approx(basis, abs=1e-4)


def test_a_model_that_lacks_the_variable_gets_not_found(tmp_path):
    stock = planted.with_two_variables()
    stock.transformer.h[1].attn.c_proj.weight[2 * planted.SIZE] = 0
    model = carrylens.open_model(stock, tokenizer=tiny.tokenizer(), prompting=PROMPTING)
    found = carrylens.variable(model, out=tmp_path, **HOW | {"component": None, "steps": 12})
    assert not found.found and found.answer.startswith("The variable carry was not found")


def pairs(target, count=240):
    rng, rows = random.Random(0), []
    sums = carrylens.sample_pairs(2 * count, depth=1, width=planted.WIDTH)
    for number in range(count):
        base, source = sums[2 * number][number % 2], sums[2 * number + 1][1 - number % 2]
        answer = str(target(base, source, rng))
        rows.append((f"{base}=", f"{source}=", answer, base.answer[0] if answer != base.answer[0] else "0"))
    return rows


def mixed(base, source, _):
    return base.digit(0, source.carries_into(0))


@pytest.mark.parametrize(("target", "is_there"), [(mixed, True), (lambda _, __, rng: rng.randrange(2, 10), False)])
def test_a_file_s_variable_is_swapped_unless_its_targets_are_shuffled(model, target, is_there, tmp_path):
    found = carrylens.variable(model, pairs(target), out=tmp_path, rank=1, steps=30)
    assert (found.to_json()["accuracy"] > 0.9) == is_there
    # The planted MLP writes nothing but the carry, so no subspace of it can beat its whole state.
    assert not found.found and ("the whole state gives the target in 100%" in found.answer) == is_there


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (pairs(lambda base, *_: base.answer[0], 60), {}, "without any swap"),
        (pairs(lambda *_: 7, 60), {}, "one and the same"),
        (pairs(mixed, 20), {}, "too few"),
        (pairs(mixed, 60), {"rank": 65}, "only 64 wide"),
    ],
)
def test_what_could_show_nothing_is_refused_before_any_fit(model, rows, options, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("carrylens.methods.variables.fits.fitted", lambda *_: pytest.fail("it fitted"))
    with pytest.raises(CarrylensError, match=cause):
        carrylens.variable(model, rows, out=tmp_path, **options)


def test_a_fit_may_not_use_a_direction_in_which_texts_never_vary():
    """Coordinate 0 follows the variable, 1 never varies, and 2 is noise."""
    value = torch.tensor([1.0, -1.0] * 20)
    differences = torch.stack([value, 0 * value, torch.randn(40, generator=torch.Generator().manual_seed(0))], 1)
    assert where_texts_vary(differences).square().sum(1).tolist() == pytest.approx([1, 0, 1], abs=1e-5)


def test_the_command_finds_a_column_s_sum_and_a_borrow(adder, cli, tmp_path):
    eight_digits = Path(__file__).parents[1] / "adders" / "eight-digits"
    for name, model, site in (
        ("column-sum", eight_digits, ["--component", "L2ATT", "--width", 6]),
        ("borrow", adder, []),
    ):
        flags = ["--name", name, "--template", tiny.ADDER_TEMPLATE, "--steps", 30, "--count", 64, *site]
        printed = cli("variable", model, *flags, "--out", tmp_path / name, "--json")
        basis = load_file(tmp_path / name / "subspace.safetensors")["basis"]
        torch.testing.assert_close(basis.T @ basis, torch.eye(printed["rank"]), atol=1e-4, rtol=0)
        assert printed["low"] < printed["accuracy"] > printed["controls"]["no swap"] + 0.2


SHORT = {"component": "L1ATT", "rank": 1, "steps": 20}


def test_pairs_whose_target_is_the_source_s_own_answer_are_said_to_show_nothing(model, tmp_path):
    found = carrylens.variable(model, pairs(lambda _, source, __: source.answer[0], 80), out=tmp_path, **SHORT)
    assert not found.found and "These pairs cannot show a variable: the source itself" in found.answer
    assert found._said.tally.keys() == {"does not apply"}


def pairs_of_near_totals():
    """Each source's first column adds up to one more or one less than its base's, so its own answer is no target."""
    rng, rows = random.Random(0), []
    for _ in range(240):
        x, y, carry = rng.randint(2, 3), rng.randint(1, 4), rng.randrange(2)
        texts = []
        for first, carries in ((x, carry), (x + rng.choice([-1, 1]), 1 - carry)):
            tails = [f"{rng.randint(6, 9) if carries else rng.randint(1, 3)}{rng.randrange(1111, 4000)}" for _ in "xy"]
            texts.append(f"{first}{tails[0]}+{y}{tails[1]}=")
        rows.append((*texts, str(x + y + 1 - carry), str(x + y + carry)))
    return rows


def test_a_file_s_variable_is_found_beside_other_things_in_its_site(model, tmp_path):
    found = carrylens.variable(model, pairs_of_near_totals(), out=tmp_path, **SHORT | {"steps": 80})
    assert found.found and abs(found.subspace.basis[planted.CARRY, 0]) > 0.8


def test_pairs_without_idle_swaps_are_said_not_to_show_the_variable(model, tmp_path):
    found = carrylens.variable(
        model, [row[:3] for row in pairs_of_near_totals()], out=tmp_path, **SHORT | {"steps": 80}
    )
    assert found.to_json()["accuracy"] > 0.9
    assert not found.found and "cannot show that a swap between equal values" in found.answer


def test_neither_a_file_s_other_columns_nor_the_memory_change_a_fit(tmp_path):
    rows = pd.DataFrame(pairs(mixed, 64), columns=["base", "source", "target", "foil"])
    stock, how = planted.with_two_variables(), SHORT | {"tokenizer": tiny.tokenizer(), "steps": 6}
    plain = carrylens.variable(stock, rows, out=tmp_path / "plain", **how)
    small = carrylens.Loading(memory=0.0002)
    other = carrylens.variable(stock, rows.assign(value=rows.index % 3), out=tmp_path / "other", loading=small, **how)
    assert other.subspace.basis == pytest.approx(plain.subspace.basis, abs=1e-3)


def test_a_rank_beyond_what_few_pairs_span_is_still_the_rank_that_is_fitted(model, tmp_path):
    found = carrylens.variable(model, pairs(mixed, 48), out=tmp_path, component="L1ATT", rank=60, steps=1)
    assert found.subspace.basis.shape == (64, 60)


def test_whole_answers_are_judged_as_a_plain_pass_judges_them():
    stock, tokenizer = tiny.model(), tiny.tokenizer()
    model = carrylens.open_model(stock, tokenizer=tokenizer)
    bases = [f"Text {number}" for number in range(24)]
    greedy = model.generate(bases, max_tokens=3)
    targets = [own if number % 2 and len(own) == 3 else own[:1] + "xy" for number, own in enumerate(greedy)]
    rows = [(base, "Other", target, target[0] + "zq") for base, target in zip(bases, targets, strict=True)]
    found = carrylens.Interchanges(model, carrylens.read_task(rows), components=["L1RES"]).test()

    def chance(base, answer):
        tokens, start = tokenizer.encode(base + answer), len(tokenizer.encode(base))
        return sum(slow.logits(stock, tokens[:at]).log_softmax(0)[tokens[at]] for at in range(start, len(tokens)))

    assert list(found["right"]) == [chance(base, target) > chance(base, foil) for base, _, target, foil in rows]
    assert list(found["top"]) == [target == own for target, own in zip(targets, greedy, strict=True)]
    assert found["top"].any() and (found["right"] & ~found["top"]).any() and not found["right"].all()


@pytest.mark.parametrize(
    "change", [lambda basis: basis[:-1], lambda basis: basis.bfloat16(), lambda basis: basis[:, :0]]
)
def test_a_subspace_s_file_of_another_width_or_type_is_refused(change, model, carry, tmp_path):
    with safe_open(carry.folder / "subspace.safetensors", "pt") as file:
        about = file.metadata()
    save_file({"basis": change(torch.eye(64)[:, :1]).contiguous()}, path := tmp_path / "own.safetensors", about)
    with pytest.raises(CarrylensError, match="Give the"):
        model.logits("1+2=", edits=Edit.zero(str(path)))


@pytest.mark.parametrize("name", ["subspace.safetensors", "report.html"])
def test_running_again_replaces_no_file_that_the_user_has_changed(name, model, carry, tmp_path):
    folder = shutil.copytree(carry.folder, tmp_path / "run")
    (folder / name).write_text("Mine")
    with pytest.raises(CarrylensError, match=f"{name} would be replaced"):
        carrylens.variable(model, out=folder, **HOW)
    assert (folder / name).read_text() == "Mine"
