"""Learned subspaces, on models whose weights are set by hand."""

import random

import planted
import pytest
import slow
import tiny
import torch
from safetensors.torch import load_file
from studies import unit_times

import carrylens
from carrylens import CarrylensError, Edit
from carrylens.variables.fitting import where_texts_vary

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
    assert set(carry.verdicts["verdict"]) == {"supported"}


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
    (lost := carry.folder / "units" / "subspace" / "all.parquet").unlink()
    again = carrylens.variable(model, out=carry.folder, **HOW)
    assert {path for path, time in unit_times(carry.folder).items() if time != before[path]} == {lost}
    assert again.subspace.basis == pytest.approx(basis, abs=1e-4)


def test_a_model_that_lacks_the_variable_gets_not_found(tmp_path):
    stock = planted.with_two_variables()
    stock.transformer.h[1].attn.c_proj.weight[2 * planted.SIZE] = 0
    model = carrylens.open_model(stock, tokenizer=tiny.tokenizer(), prompting=PROMPTING)
    found = carrylens.variable(model, out=tmp_path, **HOW | {"component": None, "steps": 12})
    assert not found.found and found.answer.startswith("The carry was not found")


def pairs(target, count=160):
    rng, rows = random.Random(0), []
    sums = carrylens.sample_pairs(2 * count, depth=1, width=planted.WIDTH)
    for number in range(count):
        base, source = sums[2 * number][number % 2], sums[2 * number + 1][1 - number % 2]
        rows.append((f"{base}=", f"{source}=", str(target(base, source, rng))))
    return rows


def mixed(base, source, _):
    return base.digit(0, source.carries_into(0))


@pytest.mark.parametrize(("target", "is_there"), [(mixed, True), (lambda _, __, rng: rng.randrange(2, 10), False)])
def test_a_file_s_variable_is_found_unless_its_targets_are_shuffled(model, target, is_there, tmp_path):
    found = carrylens.variable(model, pairs(target), out=tmp_path, rank=1, steps=30)
    assert found.found == is_there
    assert found.subspace.component in ("L1ATT", "L1MLP") or not is_there


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (pairs(lambda base, *_: base.answer[0], 60), {}, "without any swap"),
        (pairs(lambda _, source, __: source.answer[0], 60), {}, "after the source itself"),
        (pairs(lambda *_: 7, 60), {}, "one and the same"),
        (pairs(mixed, 20), {}, "too few"),
        (pairs(mixed, 60), {"rank": 65}, "only 64 wide"),
    ],
)
def test_what_could_show_nothing_is_refused_before_any_fit(model, rows, options, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("carrylens.variables.fitting.fitted", lambda *_: pytest.fail("it fitted"))
    with pytest.raises(CarrylensError, match=cause):
        carrylens.variable(model, rows, out=tmp_path, **options)


def test_a_direction_that_only_wakes_a_dormant_one_does_nothing_where_texts_vary():
    """Coordinate 0 follows the variable and is never read, 1 is read and never varies, and 2 is both."""
    value = torch.tensor([1.0, -1.0] * 20)
    differences = torch.stack([value, 0 * value, torch.randn(40, generator=torch.Generator().manual_seed(0))], 1)

    def moved(basis):
        return (differences @ basis @ basis.T).abs().mean(0)

    illusion, real = torch.tensor([[1.0], [1.0], [0.0]]) / 2**0.5, torch.eye(3)[:, 2:]
    assert moved(illusion)[1] > 0.4 > 1e-5 > moved(where_texts_vary(differences, illusion))[1]
    assert abs(moved(where_texts_vary(differences, real))[2] - moved(real)[2]) < 1e-4


def test_the_command_finds_a_column_s_sum_and_a_borrow(adder, cli, tmp_path):
    for name in ("column-sum", "borrow"):
        flags = [
            "--name",
            name,
            "--template",
            tiny.ADDER_TEMPLATE,
            "--steps",
            30,
            "--count",
            64,
            "--out",
            tmp_path / name,
        ]
        printed = cli("variable", adder, *flags, "--json")
        basis = load_file(tmp_path / name / "subspace.safetensors")["basis"]
        torch.testing.assert_close(basis.T @ basis, torch.eye(printed["rank"]), atol=1e-4, rtol=0)
        assert printed["low"] < printed["accuracy"] > printed["controls"]["no swap"] + 0.3
