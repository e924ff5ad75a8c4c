import os
import subprocess
import sys
from pathlib import Path

import tiny

ROOT = Path(__file__).parent.parent


def test_a_built_wheel_runs_a_study_outside_the_checkout(adder, tmp_path):
    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    offline = ["--no-deps", "--no-index", "--disable-pip-version-check"]
    python("-m", "pip", "wheel", *offline, "--no-build-isolation", ROOT)
    python("-m", "pip", "install", *offline, "--target", "site", *tmp_path.glob("*.whl"))
    where = python("-c", "import carrylens; print(carrylens.__file__, len(carrylens.Analysis().passages()))")
    assert where == f"{tmp_path / 'site' / 'carrylens' / '__init__.py'} 16\n"
    small = ["--depths", 1, "--pairs", 4, "--problems", 4, "--skip", "sites", "states", "repairs"]
    python("site/bin/carrylens", "study", adder, "--out", "run", "--template", tiny.ADDER_TEMPLATE, *small)
    assert 'data-name="maps"' in (tmp_path / "run" / "report.html").read_text()
