import gc
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import studies
import tiny
import torch
from hypothesis import settings
from tqdm import tqdm

import carrylens
from carrylens.addition.sums.engine import open_sums
from carrylens.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# The tiny models' operations are too small to share between threads, which would spin while they wait for a busy core.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# tqdm's own lock is shared with forked processes, and one that a test kills might never release it.
tqdm.set_lock(threading.RLock())


@pytest.fixture
def engine_for():
    with ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(open_sums(model, tiny.tokenizer(), **options))


@pytest.fixture(params=tiny.FAMILIES)
def engine(request, engine_for):
    """An engine on a random model of each family."""
    return engine_for(tiny.model(request.param))


@pytest.fixture(scope="session")
def adder(tmp_path_factory):
    return shutil.copytree(Path(__file__).parent / "adders" / "two-digits", tmp_path_factory.mktemp("models") / "adder")


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return tiny.save(tiny.digit_writer(), tmp_path_factory.mktemp("models") / "random")


@pytest.fixture(scope="session")
def whole_study(adder, tmp_path_factory):
    """Every part of a study, on the tiny adder."""
    return carrylens.run_study(adder, out=tmp_path_factory.mktemp("runs") / "whole", **studies.WHOLE)


@pytest.fixture(scope="session")
def small_study(adder, tmp_path_factory):
    """Its folder, and the JSON that the command printed."""
    folder = tmp_path_factory.mktemp("runs") / "small"
    command = [sys.executable, "-m", "carrylens", "study", adder, "--out", folder, "--json", *studies.SMALL]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return folder, json.loads(done.stdout)


@pytest.fixture(scope="session")
def whole_tuning(tmp_path_factory):
    """A small grown adder."""
    return carrylens.grow(
        out=tmp_path_factory.mktemp("tuned") / "whole",
        growth=carrylens.Growth(layers=2, width=64, max_depth=1, max_digits=4, steps=500, checkpoints=3),
        analysis=carrylens.Analysis(problems=24, pairs=8),
    )


@pytest.fixture
def cli(capsys):
    """Run the command, check its exit status, and return its JSON, its text, or for a refusal its message."""

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        assert "Traceback" not in printed.err
        return printed.err if status else json.loads(printed.out) if "--json" in arguments else printed.out

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each process would make the slow fixtures again, so their tests go to one."""
    for item in items:
        if {"whole_study", "whole_tuning", "small_study"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("whole"))


def pytest_collection_finish():
    """The libraries' million objects would be walked again at every collection of garbage."""
    gc.freeze()
    gc.set_threshold(50_000)
