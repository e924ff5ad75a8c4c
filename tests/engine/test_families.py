"""Each family against plain hooks, and the slow way of running against the fast one."""

import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import families
import pandas as pd
import pytest
import tiny
import torch
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

import carrylens
from carrylens import CarrylensError, CarrylensWarning, Edit
from carrylens.engine.cache import Cache
from carrylens.engine.edits import Rewrite
from carrylens.methods.model import Model
from carrylens.methods.patching.agreement import agreement
from carrylens.sites import PATTERN, USUAL_SITES

TEXTS = ("When Tom met Ann, he gave", "When Tom met Sue, he save")
MANUAL = Path(__file__).parents[2] / "docs" / "run-a-large-model.md"
COLUMNS = {
    "heads": ("query", "key", "value", "value-group", "head"),
    "attention": ("attention",),
    "neuron": ("neuron",),
    "mlp": ("mlp",),
    "residual": ("residual",),
}
LEAST = {"depths": (1,), "pairs": 2, "problems": 2, "lengths": (2,), "sums": 2, "force": True}


def opened(name):
    return carrylens.open_model(families.model(name), tokenizer=tiny.tokenizer())


def has_edges(model):
    try:
        carrylens.patch(model, [(*TEXTS, "a", "b")], path="embed logits")
    except CarrylensError as error:
        assert "cannot be separated" in str(error)
        return False
    return True


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_site_equals_plain_hooks_or_is_refused_as_the_manual_says(name, engine_for):
    engine = engine_for(families.model(name))
    rows = {site: agreement(engine, site) for site in USUAL_SITES}
    for row in (row for row in rows.values() if "gap" in row):
        assert row["gap"] < 1e-4 < row["effect"], row
    cells = [all("gap" in rows[site] for site in sites) for sites in COLUMNS.values()]
    cells += [has_edges(engine.source), not engine.anatomy.runs_whole_because]
    lacking = [what for what, has in zip([*COLUMNS, "edges", "shortcuts"], cells, strict=True) if not has]
    assert lacking_by_family()[name] == (", ".join(lacking) or "nothing")


def lacking_by_family():
    rows = MANUAL.read_text().partition("| families | lack |\n|---|---|\n")[2].partition("\n\n")[0]
    return {name: lack for names, lack in re.findall(r"\| (.*) \| (.*) \|", rows) for name in names.split(", ")}


def test_the_manual_lists_no_family_that_is_not_tested():
    assert lacking_by_family().keys() == families.FAMILIES.keys()


def test_the_slow_way_gives_a_whole_study_s_tables_of_the_fast_way(adder, tmp_path, monkeypatch):
    # A mask weighs the tokens that are likely after the texts that were run, and the slow way runs more texts.
    monkeypatch.setattr("carrylens.addition.algorithm.steps.only_logits_of", lambda *_: nullcontext())
    fast = carrylens.open_model(adder, prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE))
    slow = Model(replace(fast._source, anatomy=replace(fast._source.anatomy, whole_from=2)), fast._prompting)
    scope = carrylens.Scope(**LEAST | {"pairs": 4, "sums": 6, "lengths": (2, 4)}, skip=("circuit", "states"))
    ours, theirs = (
        carrylens.run_study(model, out=tmp_path / str(id(model)), scope=scope).tables for model in (slow, fast)
    )
    assert list(ours) == list(theirs)
    for name in ours:
        # A ladder's plan has its means as text, to the last digit.
        own, other = (each[name].drop(columns=["plan"] * (name == "lower_rungs")) for each in (ours, theirs))
        assert_frame_equal(own, other, atol=1e-4, obj=name)


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 4", "Phi-3 with LongRoPE"])
def test_edited_decoding_equals_running_the_whole_text_again(name):
    model, edits, text = opened(name), [Edit.scale("L1H0.v", -3, at=[2, 3]), Edit.zero("L1H1")], "Tom met Ann, and"
    for _ in range(6):
        text += model.tokenizer.decode(model.logits(text, edits=edits)[-1].argmax())
    assert (
        "Tom met Ann, and" + model.generate("Tom met Ann, and", edits=edits, max_tokens=6) == text.partition("</s>")[0]
    )


def test_a_hybrid_has_heads_only_where_a_layer_has_them_and_says_what_it_leaves_out(tmp_path):
    model, scope = opened("LFM2"), carrylens.Scope(**LEAST, add=("fits", "sites"))
    with pytest.warns(CarrylensWarning, match="left out") as caught:
        found = carrylens.run_study(model, out=tmp_path, scope=scope)
    assert set(found.tables["effects"]["layer"]) == {1}
    assert set(found.tables["sites"].query("site == 'attention'")["layer"]) == {0, 1, 2}
    assert set(found.tables["answers"]["repair"]) == {"none", "paper", "redirect"}
    assert "pass a state from token to token" in " ".join(str(each.message) for each in caught)
    assert "Not possible" in found.report.read_text()
    with pytest.raises(CarrylensError, match="patch it whole, as L0ATT"):
        model.activations("Hi", "L0H0")


def test_a_sink_counts_when_a_row_is_renormalised(engine_for):
    engine, tokens = engine_for(families.model("gpt-oss")), torch.tensor([[1, 20, 30, 40]])
    same = Rewrite(1, 3, torch.ones(1, 1, 1, 1), renormalise=True)
    plain, again = (engine.forward(tokens, Cache(), edits, [(PATTERN, 1)]).kept[PATTERN, 1] for edits in ([], [same]))
    assert plain.sum(-1).min() < 0.9
    assert_close(again, plain)


def test_gemma_4_s_mlp_site_holds_its_experts_too():
    stock = families.model("Gemma 4 with experts")
    model = carrylens.open_model(stock, tokenizer=tiny.tokenizer())
    before = model.logits("Hello", edits=Edit.zero("L1MLP"))
    with torch.no_grad():
        stock.model.layers[1].experts.down_proj.neg_()
    assert_close(model.logits("Hello", edits=Edit.zero("L1MLP")), before)


def test_mistral_3_opens_from_a_folder(tmp_path):
    stock = families.model("Mistral 3")
    expected = stock(input_ids=torch.tensor([tiny.tokenizer().encode("Hello")])).logits[0]
    assert_close(carrylens.open_model(tiny.save(stock, tmp_path)).logits("Hello"), expected, atol=1e-4, rtol=0)


def test_check_tells_what_works(adder, cli, monkeypatch):
    flags = [adder, "--template", tiny.ADDER_TEMPLATE]
    printed = cli("check", *flags, "--json")
    assert (printed["can_add"], printed["noise_floor"], printed["spelling"]["name"]) == (True, 0, "written")
    assert set(pd.DataFrame(printed["sites"])["status"]) == {"agrees"}
    assert cli("check", *flags, "--dtype", "bfloat16", "--json")["model"]["dtype"] == "bfloat16"
    monkeypatch.setattr(
        "carrylens.methods.patching.contrast.Contrast.unpatched",
        property(lambda self: 0 * self.measure(self.base.logits)),
    )
    assert "DIFFERS" in cli("check", *flags)
