import json
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
import tiny

import carrylens
from carrylens.cli.main import app
from carrylens.engine.settings import DEFAULT_MODEL

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def small_model(adder, tmp_path):
    """The tiny adder, with its prompt in its config as a tuned model has it."""
    folder = shutil.copytree(adder, tmp_path / "adder")
    config = json.loads((folder / "config.json").read_text())
    config["carrylens_prompting"] = asdict(carrylens.Prompting(template=tiny.ADDER_TEMPLATE).settled())
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_the_python_example_runs(small_model, tmp_path, monkeypatch, capsys):
    example, *_ = blocks(ROOT / "docs" / "python.md", "python")
    monkeypatch.chdir(tmp_path)
    exec(example.replace(DEFAULT_MODEL, str(small_model)), {})
    assert "With the redirect repair it wrote" in capsys.readouterr().out
    assert (tmp_path / "map.svg").read_text().startswith("<svg")


def test_the_notebook_runs_and_each_step_shows_something(small_model):
    cells = json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"]
    first, *steps = (cell["source"] for cell in cells if cell["cell_type"] == "code")
    exec("".join(first).replace(DEFAULT_MODEL, str(small_model)), names := {})
    shown = []
    for *lines, last in steps:
        exec("".join(lines), names)
        shown.append(eval(last, names)._repr_html_())
    assert ["<svg" in html or "<table" in html for html in shown] == [True] * len(steps)
    assert "With the redirect repair it wrote" in shown[-1]


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch, cli, capsys):
    """With a settings file that makes the long commands small."""
    page, small = (
        ROOT / "docs" / "tutorial.md",
        {
            "grow": "steps = 2\nlayers = 2\ncheckpoints = 1\nanalyse = false",
            "study": "pairs = 2\nproblems = 2\nsums = 4",
        },
    )
    session, experiment = blocks(page, "python")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "swapped.py").write_text(experiment)
    for line in "".join(blocks(page, "sh")).splitlines():
        _, command, *arguments = shlex.split(line)
        (tmp_path / "small.toml").write_text(small.get(command, ""))
        printed = cli(command, *arguments, "--settings", "small.toml")
    assert "Swapping the numbers leaves" in printed
    assert (tmp_path / "figures" / "methods.tex").exists()
    exec(session, names := {})
    assert len(names["heads"]) == 2


def test_the_examples_on_any_texts_run(tmp_path, monkeypatch, capsys):
    _, first, measuring = blocks(ROOT / "docs" / "python.md", "python")
    (second,) = blocks(ROOT / "docs" / "study-your-own-task.md", "python")
    second = (second + measuring).replace("examples/", f"{ROOT}/examples/").replace("range(24)", "range(2)")
    folder = tiny.save(tiny.model(num_hidden_layers=11, num_attention_heads=10, hidden_size=40), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    exec((first + second).replace("openai-community/gpt2", str(folder)), {})
    assert "Name: logits" in capsys.readouterr().out


def test_the_example_of_a_subspace_gives_the_digit_that_the_guide_says(tmp_path, monkeypatch, capsys):
    hypothesis, example = blocks(ROOT / "docs" / "find-a-variable.md", "python")
    assert hypothesis in (ROOT / "examples" / "cities.py").read_text()
    monkeypatch.chdir(tmp_path)
    example = example.replace(DEFAULT_MODEL, str(ROOT / "tests" / "adders" / "eight-digits"))
    exec(example.replace('out="carry"', 'out="carry", steps=20, count=32'), names := {})
    assert capsys.readouterr().out.strip() == "7"
    assert carrylens.open_study("carry").to_json()["found"]
    assert names["model"].generate(names["without"], max_tokens=1) == "6"


def test_the_guide_s_commands_run_on_a_tiny_model(tmp_path, monkeypatch, cli):
    """The tiny model does not do the task, so its study says that."""
    folder = tiny.save(tiny.model(num_hidden_layers=11, num_attention_heads=12, hidden_size=48), tmp_path / "model")
    pd.read_csv(ROOT / "examples" / "indirect_objects.csv")[::4].to_csv(tmp_path / "names.csv", index=False)
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(ROOT / "docs" / "study-your-own-task.md", "sh")).splitlines():
        line = line.replace("openai-community/gpt2", str(folder)).replace("examples/indirect_objects", "names")
        assert cli(*shlex.split(line)[1:])
    assert (tmp_path / "names-figures" / "methods.tex").exists()


def test_the_commands_shown_are_valid():
    shown = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [
        shlex.split(found[1], comments=True) for line in shown if (found := re.search(r"carrylens (\w.*)", line))
    ]
    assert len(commands) > 5
    for command in commands:
        assert app.parse_args(command, exit_on_error=False)[0].__name__ == command[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manual_stays_short():
    words = {page.name: len(re.sub(r"(?s)```.*?```", "", page.read_text()).split()) for page in PAGES}
    assert sum(words.values()) <= 15_000
    assert sum(words.values()) - words["reference.md"] <= 13_000
