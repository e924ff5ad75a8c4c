"""`patch` on pairs of any texts, against the slow reference."""

import json
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import slow
import tiny
import torch

import carrylens
from carrylens import CarrylensError, CarrylensWarning
from carrylens.sites import USUAL_SITES, Component, Site

PAIRS = [
    ("Tom met Ann so", "Sam met Ann to", "x", "y"),
    ("Tom met Ann so", "Tom met Eve so", "x", "z"),
    ("A red hat", "A big hat", "q", "r"),
]
NAMES = Path(__file__).parents[2] / "examples" / "indirect_objects.csv"


def encode(text):
    return tiny.tokenizer().encode(text)


def patched_logits(stock, base, source, components, where=slice(None), frozen=()):
    from_base, from_source = slow.activations(stock, base), slow.activations(stock, source)

    def visit(site, layer, activation):
        for given, kept, at in ((components, from_source, where), (frozen, from_base, slice(None))):
            for component in given:
                if component[:2] == (site, layer):
                    activation[component.head, at] = kept[site, layer][component.head, at]

    return slow.logits(stock, base, visit)


def expected(stock, pair, components, where=slice(None), frozen=()):
    base, source, target, foil = map(encode, pair)
    change = patched_logits(stock, base, source, components, where, frozen) - slow.logits(stock, base)
    return pytest.approx(float(change[target[1]] - change[foil[1]]), abs=1e-4)


def patch(stock, pairs=PAIRS, **options):
    return carrylens.patch(stock, pairs, tokenizer=tiny.tokenizer(), **{"method": "exact"} | options)


@pytest.mark.parametrize("at", ["all", "last", "changed", [3, -2]])
@pytest.mark.parametrize("site", [site for site in USUAL_SITES if site not in ("value-group", "neuron")])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_every_site_and_place_equals_the_slow_patch(family, site, at):
    rows = patch(stock := tiny.model(family), site=site, at=at).frame
    assert rows["effect"].abs().max() > 1e-3
    for row in rows[rows["head"].fillna(3) == 3].itertuples():
        pair = PAIRS[row.pair]
        changed = [i + 1 for i, (a, b) in enumerate(zip(*pair[:2], strict=True)) if a != b]
        where = at if isinstance(at, list) else {"all": slice(None), "last": [-1], "changed": changed}[at]
        assert row.effect == expected(stock, pair, [Component.parse(row.component)], where)


def test_a_new_site_is_one_row_of_the_table(monkeypatch):
    monkeypatch.setitem(USUAL_SITES, "hidden", Site(("mlp.down_proj",), "input", "mlp_size", 4, "N{}"))
    stock, (base, source, target, foil) = tiny.model(), map(encode, PAIRS[0])
    found = patch(stock, PAIRS[:1], components="L2N5").summary["value"][0]

    def swap(_module, inputs):
        inputs[0][0, :, 5] = inputs[0][1, :, 5]

    before = stock(torch.tensor([base, source])).logits[0, -1]
    with stock.model.layers[2].mlp.down_proj.register_forward_pre_hook(swap):
        change = (stock(torch.tensor([base, source])).logits[0, -1] - before).detach()
    assert abs(found) > 1e-3
    assert found == pytest.approx(float(change[target[1]] - change[foil[1]]), abs=1e-5)


def test_components_together_with_others_frozen():
    stock, names, held = tiny.model(), ["L0H1", "L0MLP", "L1H2.k", "L1H3.v"], ["L1MLP", "L2H0", "L2H1.v"]
    found = patch(stock, components=names, together=True, freeze=held)
    for row in found.frame.itertuples():
        parts, frozen = ([Component.parse(name) for name in each] for each in (names, held))
        assert row.effect == expected(stock, PAIRS[row.pair], parts, frozen=frozen)
    assert list(found.summary["component"]) == [" ".join(names)]
    alone = patch(stock, components=names, freeze=held).frame.query("pair == 1")
    assert list(alone["effect"]) == [expected(stock, PAIRS[1], [part], frozen=frozen) for part in parts]


@pytest.mark.parametrize(("patched", "held"), [("L1MLP", "L1H0"), ("L1H0.v", "L1H1"), ("L2H0", "L0MLP")])
def test_a_freeze_that_cannot_matter_says_so(patched, held):
    with pytest.warns(CarrylensWarning, match=f"Freezing {held} cannot matter"):
        frozen = patch(tiny.model(), components=patched, freeze=held)
    assert list(frozen.frame["effect"]) == pytest.approx(
        list(patch(tiny.model(), components=patched).frame["effect"]), abs=1e-5
    )


@pytest.mark.parametrize("site", ["residual", "head"])
def test_a_map_of_layer_by_position(site):
    stock = tiny.model()
    rows = patch(stock, site=site, by_position=True).frame
    assert sorted(rows["position"].unique()) == list(range(-15, 0))
    for row in rows.query("layer == 1 and position in (-1, -6, -13)").itertuples():
        layer = [Component(site, 1, head) for head in range(4 if site == "head" else 1)]
        assert row.effect == expected(stock, PAIRS[row.pair], layer, [row.position])
        assert row.token == PAIRS[row.pair][0][row.position]
    assert patch(stock, PAIRS[:2], site=site, by_position=True).frame["position"].min() == 0


def test_probability_kl_and_a_metric_of_one_s_own():
    stock, part = tiny.model(), [Component("head", 1, 2)]
    pairs = [dict(zip(("base", "source", "target"), pair, strict=False), token=7 + i) for i, pair in enumerate(PAIRS)]

    def own(logits, pairs):
        return logits[range(len(pairs)), pairs["token"].tolist()] ** 2

    found = {name: patch(stock, pairs, components="L1H2", metric=name).frame for name in ("probability", "kl", own)}
    for index, pair in enumerate(PAIRS):
        base, source, target, _ = map(encode, pair)
        passes = torch.stack(
            [slow.logits(stock, base), patched_logits(stock, base, source, part), slow.logits(stock, source)]
        )
        log_p = passes.log_softmax(1)
        figures = {"probability": log_p[:, target[1]].exp(), own: passes[:, 7 + index] ** 2}
        figures["kl"] = (log_p[2].exp() * (log_p[2] - log_p)).sum(1)
        for metric, (before, after, whole) in figures.items():
            row = found[metric].iloc[index]
            assert [row["effect"], row["whole"]] == pytest.approx(
                [float(after - before), float(whole - before)], abs=1e-4
            )


@pytest.mark.parametrize("metric", ["logit-difference", "probability", "kl"])
def test_the_embedding_s_share_of_the_change_is_all_of_it(metric):
    summary = patch(tiny.model(), [("A red hat", "A big hat", "abc", "d")], components="L0RES", metric=metric).summary
    assert summary["share"][0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("at", ["all", "last"])
def test_answers_of_several_tokens_and_several_answers(at):
    stock, (base, source, *_) = tiny.model(), PAIRS[2]
    pair = {"corrupt": base, "clean": source, "answers": ["abc", "abd", "e"], "wrong_answers": ["fg"]}

    def log_p(answer, parts):
        total, where = 0, slice(None) if at == "all" else [len(base)]
        for count, token in enumerate(encode(answer)[1:]):
            texts = (encode(text + answer[:count]) for text in (base, source))
            total += patched_logits(stock, *texts, parts, where).log_softmax(0)[token]
        return total

    before, after = (
        torch.stack([log_p(answer, parts) for answer in ("abc", "abd", "e", "fg")])
        for parts in ([], [Component("head", 1, 2)])
    )
    lead, likely = (
        patch(stock, [pair], components="L1H2", at=at, metric=m).frame["effect"][0]
        for m in ("logit-difference", "probability")
    )
    assert lead == pytest.approx(float((after - before)[:3].mean() - (after - before)[3]), abs=1e-4)
    assert likely == pytest.approx(float((after.exp() - before.exp())[:3].sum()), abs=1e-6)


@pytest.mark.parametrize("metric", ["logit-difference", "probability", "kl"])
def test_a_screen_s_leaders_are_exact_and_may_have_either_sign(metric):
    stock, pairs = tiny.model(initializer_range=0.08), [(*pair[:2], "xy", pair[3]) for pair in PAIRS]
    exact, screened = (
        patch(stock, pairs, method=method, metric=metric, candidates=5).summary for method in ("exact", "screen")
    )
    assert list(screened["exact"]) == [True] * 5 + [False] * 7
    assert list(screened["component"][:2]) == list(exact["component"][:2])
    truth = exact.set_index("component")["value"][screened["component"][:5]]
    assert list(screened["value"][:5]) == pytest.approx(list(truth), abs=1e-5)
    assert truth.min() < 0
    assert truth.max() > 0 or metric == "kl"


def test_the_field_s_files_are_read_as_they_are(tmp_path, cli):
    folder = tiny.save(tiny.model(), tmp_path / "model")
    table = pd.DataFrame(
        [(" a, b ", " a, c ", " ", "x"), ('say "1"\n', 'say "2"\n', "y", " ")],
        columns=["base", "source", "target", "foil"],
    )
    theirs = table.set_axis(["corrupted", "clean", "answers", "wrong_answers"], axis=1)
    listed = theirs.assign(**{name: theirs[name].map(lambda answer: [answer]) for name in ("answers", "wrong_answers")})
    ids = {
        name: table[own].map(tiny.VOCABULARY.index)
        for name, own in (("correct_idx", "target"), ("incorrect_idx", "foil"))
    }
    prompts = listed.rename(columns={"corrupted": "corrupt"}).to_dict("records")
    writers = [
        lambda path: table.to_csv(path, index=False),
        lambda path: table.to_csv(path, sep=";", encoding="utf-16", lineterminator="\r\n"),
        lambda path: theirs.to_json(path, orient="records", lines=True),
        lambda path: listed.to_csv(path),
        listed.to_parquet,
        lambda path: theirs[["clean", "corrupted"]].assign(**ids).to_csv(path),
        lambda path: path.write_text(json.dumps({"seq_labels": ["a"], "word_idxs": {"end": 3}, "prompts": prompts})),
    ]
    wanted = patch(tiny.model(), table).summary.sort_values(["layer", "head"])
    for write in writers:
        write(tmp_path / "pairs")
        effects = cli("patch", folder, "--pairs", tmp_path / "pairs", "--method", "exact", "--json")["effects"]
        assert [(row["layer"], row["head"], row["exact"]) for row in effects] == [
            (*at, True) for at in product(range(3), range(4))
        ]
        assert [row["effect"] for row in effects] == pytest.approx(list(wanted["value"]), abs=1e-6)


@pytest.mark.parametrize(
    "flags",
    [
        ["--site", "mlp", "--at", 2, -1],
        ["--by-position"],
        ["--components", "L0H1", "L1MLP", "--together"],
        ["--candidates", 2],
    ],
)
def test_the_command_prints_and_draws(flags, random_model, tmp_path, cli):
    (tmp_path / "pairs.csv").write_text("base,source,target,foil\n1+2=,1+5=,6,3\n2+2=,4+2=,6,4\n")
    arguments = ["patch", random_model, "--pairs", tmp_path / "pairs.csv", *flags]
    largest = max(
        (row for row in cli(*arguments, "--json")["effects"] if row["exact"]), key=lambda row: abs(row["effect"])
    )
    assert f"{largest['effect']:+.4f}" in cli(*arguments, "--save", tmp_path / "it.svg").splitlines()[2]
    assert "role-mark" in (tmp_path / "it.svg").read_text()


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ([("A cat", "A cat", "x", "y")], {}, "same tokens"),
        ([("A cat", "A dog", "x", "x")], {}, "target and the foil are the same"),
        ([("A cat", "A dog", "x")], {}, "has no foil"),
        ([("A cat", "A dog")], {"metric": "probability"}, "has no target"),
        ([{"text": "A cat"}], {}, "does not say which text is the base"),
        ([{"base": "a", "source": "b", "correct_idx": 999, "incorrect_idx": 1}], {}, "a token that"),
        ([], {}, "No pairs"),
        (PAIRS, {"at": 30}, "15 tokens has no position 30"),
        (PAIRS, {"at": "middle"}, "No pair has the place middle"),
        (PAIRS, {"together": True}, "nothing to patch together"),
        (PAIRS, {"components": "L1H9"}, "has no L1H9"),
        (PAIRS, {"metric": lambda logits: logits[:, 0]}, "two arguments"),
        (PAIRS, {"metric": lambda logits, pairs: logits.mean()}, "one number for each row"),
        (PAIRS, {"metric": lambda logits, pairs: logits[:, 0] / 0}, "not finite"),
        (
            PAIRS,
            {"metric": lambda logits, pairs: logits.argmax(1), "method": "screen", "site": "neuron"},
            "no gradient",
        ),
    ],
)
def test_a_slip_gets_its_cause(pairs, options, message):
    with pytest.raises(CarrylensError, match=message):
        patch(tiny.model(), pairs, **options)


@pytest.mark.hub
def test_gpt2_s_name_movers_lead_and_equal_plain_hooks():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    stock, tokenizer = (auto.from_pretrained("openai-community/gpt2") for auto in (AutoModelForCausalLM, AutoTokenizer))
    pairs = pd.read_csv(NAMES).iloc[:6, :4]
    found = carrylens.patch(stock, pairs, tokenizer=tokenizer, candidates=8)
    assert {"L9H9", "L10H7", "L8H6", "L8H10"} <= set(found.summary["component"][:8])
    base, source, (target,), (foil,) = (tokenizer.encode(text) for text in pairs.iloc[0])
    for row in found.frame.query("exact and pair == 0").itertuples():
        change = patched_logits(stock, base, source, [Component.parse(row.component)]) - slow.logits(stock, base)
        assert row.effect == pytest.approx(float(change[target] - change[foil]), abs=1e-3)
