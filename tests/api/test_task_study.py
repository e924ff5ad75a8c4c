"""The study of any task, on a model whose heads are known: L1H0 fetches x's first digit, and L1H3 fetches y's."""

import re
from dataclasses import replace

import pandas as pd
import planted
import pytest
import tiny
import torch
from planted import pairs
from studies import unit_times

import carrylens
from carrylens import CarrylensError
from carrylens.experiments.lists import TASK

pytestmark = pytest.mark.xdist_group("tasks")
FEW = carrylens.Scope(pairs=32, skip=("circuit",))


@pytest.fixture(scope="module")
def model():
    return carrylens.open_model(planted.circuit(), tokenizer=tiny.tokenizer())


@pytest.fixture(scope="module")
def by_side(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "sides"
    return carrylens.run_study(model, task=pairs(), by="side", out=out, scope=replace(FEW, skip=()))


def verdicts(study):
    return dict(zip(study.verdicts["name"], study.verdicts["verdict"], strict=True))


def test_each_group_s_own_head_is_found_and_they_are_not_called_shared(by_side):
    assert (by_side.top_heads["x"], by_side.top_heads["y"]) == (["L1H0"], ["L1H3"])
    assert sorted(by_side.top_heads["all"]) == ["L1H0", "L1H3"] == sorted(by_side.to_json()["writing_heads"]["for"])
    assert verdicts(by_side)["task-shared"] == "contradicted"
    assert {verdicts(by_side)[name] for name in ("task-few-heads", "task-needed", "task-circuit")} == {"supported"}
    looks = by_side.tables["task_attention"].query("head == 'L1H0' and group == 'x'")
    assert set(looks["from"]) == {"last"} and looks.query("place == 'the change'")["weight"].min() > 0.99


def test_no_text_is_found_on_and_tested_on(by_side):
    finding, testing = (
        {*by_side.tables[name]["base"], *by_side.tables[name]["source"]} for name in ("task_effects", "task_tests")
    )
    assert finding and testing and not finding & testing


def test_the_page_opens_with_a_pair_and_says_nothing_of_sums(by_side):
    words = re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", by_side.report.read_text())
    assert not re.search(r"(?i)\b(digits?|sums?|carries in|addition)\b", words)
    assert words.replace("\xa0", " ").index(by_side.answer.replace("'", "&#39;")) < words.index(
        by_side.tables["task_behaviour"]["source"][0]
    )


@pytest.mark.parametrize(
    ("table", "change", "claim"),
    [
        ("task_together", lambda rows: rows.assign(effect=rows["effect"] / 10), "task-few-heads"),
        (
            "task_together",
            lambda rows: rows.assign(effect=rows["whole"] * (1 + (rows["kind"] == "random"))),
            "task-few-heads",
        ),
        (
            "task_ablation",
            lambda rows: rows.assign(lost=rows["lost"].where(rows["method"] == "zero", 0)),
            "task-needed",
        ),
        ("task_circuit", lambda rows: rows.assign(metric=rows["base"]), "task-circuit"),
    ],
)
def test_each_claim_is_contradicted_by_its_rival(by_side, table, change, claim):
    record = replace(by_side._record, tables=by_side.tables | {table: change(by_side.tables[table])})
    (found,) = (each for experiment in TASK.experiments for each in experiment.claims if each.name == claim)
    assert found.verdict(record).verdict == "contradicted"


@pytest.mark.parametrize(
    ("table", "column", "claim"),
    [
        ("task_together", "effect", "task-few-heads"),
        ("task_ablation", "lost", "task-needed"),
        ("task_circuit", "metric", "task-circuit"),
        ("task_sharing", "effect", "task-shared"),
    ],
)
def test_each_claim_stays_open_if_half_of_the_pairs_bear_it_out(by_side, table, column, claim):
    rows = by_side.tables[table]
    is_odd = rows["pair"].rank(method="dense") % 2
    if table == "task_sharing":
        halved = is_odd.where(rows["kind"] != "its own heads", 1)
    else:
        none = rows["base"] if table == "task_circuit" else 0
        halved = rows[column].where(is_odd > 0, none)
    record = replace(by_side._record, tables=by_side.tables | {table: rows.assign(**{column: halved})})
    (found,) = (each for experiment in TASK.experiments for each in experiment.claims if each.name == claim)
    assert {check.outcome for check in found.verdict(record).checks} - {"supported"} == {"not enough data"}


def test_it_resumes_whatever_the_order_compares_and_refuses_other_pairs(model, by_side, tmp_path):
    out, rows = tmp_path / "run", pairs("x")
    how = {
        "by": "half",
        "out": out,
        "scope": FEW,
        "metric": lambda logits, own: (
            logits[range(len(own)), 3 + own["answer_digit"].to_numpy()] - logits[:, 3:13].amax(1)
        ),
    }
    study = carrylens.run_study(model, task=rows, **how)
    assert study.top_heads["all"] == ["L1H0"] and verdicts(study)["task-shared"] == "supported"
    tables, before = study.tables, unit_times(out)
    (lost := out / "units" / "task_tests" / "head-noise-0.parquet").unlink()
    again = carrylens.run_study(model, task=pd.concat([rows[::-1], rows[:5]]), **how)
    assert {path for path, time in unit_times(out).items() if time != before[path]} == {lost}
    pd.testing.assert_frame_equal(again.tables["task_tests"], tables["task_tests"])
    with pytest.raises(CarrylensError, match="other pairs"):
        carrylens.run_study(model, task=rows[1:], **how)
    page = carrylens.write_report([out, by_side.folder], out=tmp_path / "both.html").read_text()
    assert re.search(r"(?s)When each part appears.*<td>L1H0</td>.*2 of 2.*<td>L1H3</td>.*1 of 2", page)


@pytest.mark.parametrize("case", ["random weights", "shuffled answers"])
def test_a_task_that_the_model_does_not_do_is_not_judged(case, model, tmp_path):
    rows = pairs()
    if case == "shuffled answers":
        rows[["target", "foil"]] = rows[["target", "foil"]].sample(frac=1, random_state=0).to_numpy()
    else:
        model = carrylens.open_model(tiny.model(), tokenizer=tiny.tokenizer())
    study = carrylens.run_study(model, task=rows, out=tmp_path, scope=FEW)
    assert set(verdicts(study).values()) == {"does not apply", "not measured"}
    assert list(study.tables) == ["task_behaviour"] and study.top_heads == {"all": []}
    assert study.answer.startswith("The model does not clearly do this task")


def test_a_group_that_cannot_be_split_is_refused(model, tmp_path):
    rows = pairs()
    rows.loc[rows["side"] == "y", "base"] = "411111+411111="
    with pytest.raises(CarrylensError, match="group 'y' make sets of"):
        carrylens.run_study(model, task=rows, by="side", out=tmp_path)


@pytest.mark.filterwarnings("ignore:A part is left out")
def test_a_metric_without_a_gradient_is_patched_exactly(model, tmp_path):
    def is_right(logits, own):
        return (logits.argmax(1) == torch.tensor(3 + own["answer_digit"].to_numpy())).float()

    study = carrylens.run_study(model, task=pairs("x"), metric=is_right, out=tmp_path, scope=carrylens.Scope(pairs=8))
    assert study.answer.startswith("Of the model's 8 heads, L1H0 alone moves 100%")
    assert "no gradient" in study.manifest["left_out"][0]


OWN = """
import carrylens

def units(sizes, study):
    yield carrylens.Unit("own", lambda work: carrylens.patch(work.model, study.sample(work, "test", 4),
    components="L0MLP").frame)

EXPERIMENT = carrylens.Experiment(name="own", title="Own", units=units)
"""


def test_the_command_takes_a_file_a_metric_and_an_experiment(adder, cli, tmp_path):
    rows = [(f"{x}{units}+22=", f"{x + 1}{units}+22=", x + 3, x + 2) for x in (1, 3, 5) for units in range(7)]
    pd.DataFrame(rows, columns=[*"abcd"]).to_csv(tmp_path / "tens.csv", index=False)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "metric.py").write_text(
        "def metric(logits, pairs):\n    return logits[range(len(pairs)), 3 + pairs['c'].astype(int).to_numpy()]"
    )
    study = ["study", adder, "--task", tmp_path / "tens.csv", "--columns", *"abcd", "--skip", "circuit"]
    study += ["--metric", tmp_path / "metric.py", "--experiment", tmp_path / "own.py", "--out", tmp_path / "run"]
    assert cli(*study, "--dry-run", "--json")["units"]
    printed = cli(*study, "--json")
    assert {"answer", "findings", "verdicts", "report"} < set(printed) and printed["top_heads"]["all"]
    assert len(carrylens.open_study(tmp_path / "run").tables["own"]) == 4
    assert "is for the carry's study" in cli(*study, "--depths", 2, status=2)
    assert "is for pairs of your own" in cli("study", adder, "--by", "a", status=2)
    assert "study --task command" in cli("study", adder, "--out", tmp_path / "run", status=2)
