import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from studies import HEADS_ONLY

ROOT = Path(__file__).parent.parent
PIP_OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]


def committed_copy(folder):
    """A repository of the working tree as it is now, which the checkout's last commit may not be."""
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=tests", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_study_outside_the_checkout(source, adder, tmp_path):
    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    if source == "wheel":
        python("-m", "pip", "wheel", *PIP_OFFLINE, ROOT)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{committed_copy(tmp_path / 'repository').as_uri()}"
    python("-m", "pip", "install", *PIP_OFFLINE, "--target", "site", package)
    where = python("-c", "import carrylens; print(carrylens.__file__, len(carrylens.Analysis().passages()))")
    assert where == f"{tmp_path / 'site' / 'carrylens' / '__init__.py'} 16\n"
    if source == "git":
        installed = {path.name for path in (tmp_path / "site" / "carrylens").rglob("*")}
        assert {path.name for path in (ROOT / "src" / "carrylens" / "report" / "assets").iterdir()} < installed
        return
    python("site/bin/carrylens", "study", adder, "--out", "run", "--template", tiny.ADDER_TEMPLATE, *HEADS_ONLY)
    assert 'data-name="maps"' in (tmp_path / "run" / "report.html").read_text()
