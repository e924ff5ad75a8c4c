"""What has changed is never taken for what was measured."""

import runpy
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import carrylens
from carrylens import CarrylensError
from carrylens.engine.identify import identify
from carrylens.identity import code_digest

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_negating_any_one_tensor_changes_the_identity(dtype):
    model, tokenizer = tiny.model().to(dtype).requires_grad_(False), tiny.tokenizer()
    before = identify(model, tokenizer)
    for weight in model.parameters():
        weight.neg_()
        assert all(identify(model, tokenizer).weights[name] != own for name, own in before.weights.items())
        weight.neg_()
    assert before.difference(identify(model, tokenizer)) is None


@pytest.mark.parametrize("change", ["none", "negated", "one weight"])
def test_a_stored_plan_still_knows_its_model(change):
    plan = carrylens.Plan.load(STORED / "run-2" / "plans" / "paper.json")
    model, tokenizer = (auto.from_pretrained(STORED / "tuning-1") for auto in (AutoModelForCausalLM, AutoTokenizer))
    weight = model.model.layers[0].mlp.up_proj.weight.data
    if change == "none":
        assert len(carrylens.solve(model, ["44+28"], plan=plan, tokenizer=tokenizer).frame) == 1
        return
    if change == "negated":
        weight.neg_()
    else:
        weight[0, 1] += 1
    with pytest.raises(CarrylensError, match="calibrated for"):
        carrylens.solve(model, ["44+28"], plan=plan, tokenizer=tokenizer)


FILES = {
    "a path": "from pathlib import Path\nUSED = Path('data-{}.csv')",
    "a path's file": "from pathlib import Path\nUSED = Path(__file__).with_name('data')\nUSED.write_text('{}')",
    "a pattern": "import re\nUSED = re.compile('a{}')",
    "a data frame": "import pandas\nUSED = pandas.DataFrame(dict(word=['a', 'b{}'], n=[1, 2]))",
    "a column's name": "import pandas\nUSED = pandas.Series([1], name='a{}')",
    "a large tensor": "import torch\nUSED = torch.zeros(200, 200).bfloat16()\nUSED[7, 7] = {}",
    "a layer": "import torch\nUSED = torch.nn.Linear(1, 1, bias=False)\nUSED.weight.data.fill_({})",
    "a decorated helper": "import torch\n@torch.no_grad()\ndef USED(): return {}",
    "a context manager": "import contextlib\n@contextlib.contextmanager\ndef USED(): yield {}",
    "a method": "class Own:\n    def size(self): return {}\nUSED = Own()",
    "a static method": "class USED:\n    @staticmethod\n    def size(): return {}",
    "a property": "class USED:\n    @property\n    def size(self): return {}",
    "an attribute": "import types\nUSED = types.SimpleNamespace(size={})",
    "a library's function": "import numpy\nUSED = [0, numpy.mean, numpy.median][{}]",
    "a library's class": "USED = [0, int, float][{}]",
    "a nesting": "n = {}\nUSED = [[1, 2, 3][:n], [1, 2, 3][n:]]",
    "a stream beside a number": "from sys import __stderr__\nUSED = __stderr__, {}",
    "a fraction": "import fractions\nUSED = fractions.Fraction({}, 7)",
    "a prompt": "import carrylens\nUSED = carrylens.Prompting(shots={})",
}


@pytest.mark.parametrize("used", FILES)
def test_a_change_in_anything_that_code_uses_changes_its_digest(used, tmp_path):
    def digest(number, comment=""):
        (tmp_path / "own.py").write_text(f"{comment}{FILES[used].format(number)}\ndef units(): return USED")
        return code_digest(runpy.run_path(str(tmp_path / "own.py"), run_name="own")["units"])

    assert digest(1) == digest(1, "# A comment\n\n") != digest(2)


def test_a_change_in_the_user_s_other_file_changes_the_digest(tmp_path, monkeypatch):
    found = []
    for number in (1, 2):
        (folder := tmp_path / str(number)).mkdir()
        (folder / f"helpers_{number}.py").write_text(f"def size(): return {number}")
        (folder / "own.py").write_text(f"from helpers_{number} import size\ndef units(): return size()")
        monkeypatch.syspath_prepend(folder)
        found.append(code_digest(runpy.run_path(str(folder / "own.py"))["units"]))
        shutil.rmtree(folder)
    assert found[0] != found[1]


def test_a_study_is_not_resumed_under_another_hook(tmp_path):
    model, scope = tiny.model(), carrylens.Scope(depths=(1,), problems=2)
    carrylens.run_study(model, tokenizer=tiny.tokenizer(), out=tmp_path, scope=scope)
    model.model.layers[1].mlp.register_forward_hook(lambda _module, _inputs, output: 0 * output)
    with pytest.raises(CarrylensError, match="hooks or dictionaries are not those"):
        carrylens.run_study(model, tokenizer=tiny.tokenizer(), out=tmp_path, scope=scope)
