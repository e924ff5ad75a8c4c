import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
from transformers import PreTrainedModel

import carrylens
from carrylens import progress
from carrylens.cli.show import printable

TEMPLATE = ["--template", tiny.ADDER_TEMPLATE]


@pytest.mark.parametrize(("site", "heads"), [("value", [0, 1, 2, 3]), ("value-group", [0, 1]), ("mlp", [None])])
def test_trace_prints_an_effect_for_each_head(site, heads, adder, tmp_path, cli):
    (tmp_path / "pairs.csv").write_text("base,source\n44+23,44+28\n31+35,38+35\n")
    arguments = ["trace", adder, "--pairs", tmp_path / "pairs.csv", *TEMPLATE, "--site", site, "--method", "exact"]
    effects = cli(*arguments, "--json")["effects"]
    assert [(row["layer"], row["head"], row["exact"]) for row in effects] == [
        (i, h, True) for i in (0, 1) for h in heads
    ]
    assert f"{max((row['effect'] for row in effects), key=abs):+.4f}" in cli(*arguments).splitlines()[2]


def test_a_screen_marks_its_exact_values(adder, cli):
    effects = cli("trace", adder, *TEMPLATE, "--op", "-", "--count", 8, "--candidates", 2, "--json")["effects"]
    assert 2 <= sum(row["exact"] for row in effects) < len(effects)
    assert all((row["logit_difference"] is None) != row["exact"] for row in effects)


def test_solve_and_explain(adder, tmp_path, cli):
    (tmp_path / "sums.txt").write_text("44+28\n31-12\n")
    lines = cli("solve", adder, "--problems", tmp_path / "sums.txt", *TEMPLATE).splitlines()
    assert [line[:11] for line in lines[:2]] == ["44 + 28 = 7", "31 - 12 = 1"]
    assert lines[2] == f"{sum('it is' not in line for line in lines[:2])} of 2 right."
    found = cli("explain", "633331+266667", adder, *TEMPLATE, "--json")
    assert (found["kind"], found["answer"], found["correct"], bool(found["heads"])) == ("OC5", "899998", False, True)
    assert [row["state"] for row in found["columns"]] == ["kills", *["passes"] * 4, "kills"]
    assert [row["deciding_column"] for row in found["columns"]] == [6, 6, 6, 6, 6, None]
    assert "decided in column 6" in " ".join(
        cli("explain", "633331+266667", adder, *TEMPLATE, "--heads", "L1H0").split()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trace", "--depth", 16], "Choose depths from 1 to 15"),
        (["trace", "--template", "{x} + y"], "exactly once"),
        (["trace", "--site", "nose"], "--site"),
        (["trace", "--device", "abacus"], "not available"),
        (["trace", "--revision", "v2"], "no revisions"),
        (["trace", "--pairs", "missing.csv"], "Cannot read missing.csv"),
        (["study", "--depths", 0], "Depth 0"),
        (["study", "--problems", 2000], "Ask for fewer"),
        (["study", "--lengths", 200], "context holds 256"),
        (["study", "--chat", "--shots", 101], "shots"),
        (["calibrate", "--repair", "blind", "--op", "-", "--out", "plan.json"], "is for addition"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(arguments, message, random_model, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("the weights were loaded"))
    assert message in cli(arguments[0], random_model, *arguments[1:], status=2)


def test_commands_without_a_model_do_not_import_torch(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "run-1"
    commands = [
        ["--help"],
        ["study", "--help"],
        ["problems", "-"],
        ["report", str(stored), "--out", str(tmp_path / "a.html")],
    ]
    script = (
        f"import sys; from carrylens.cli.main import main; print([main(c) for c in {commands}], 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], input="356+247\n", capture_output=True, text=True, check=True)
    assert "356 + 247 = 603  CC2" in done.stdout
    assert done.stdout.endswith("[0, 0, 0, 0] False\n")


def test_every_public_name_exists():
    assert [getattr(carrylens, name).__name__ for name in carrylens.__all__] == carrylens.__all__


def test_control_characters_do_not_reach_the_terminal():
    assert printable("a\x1b[2Jb") == r"a\x1b[2Jb"


def test_flags_come_from_a_settings_file_and_the_command_line_wins(adder, tmp_path, cli):
    file = tmp_path / "trace.toml"
    file.write_text(f'template = "{tiny.ADDER_TEMPLATE}"\ncount = 3\nsite = "mlp"\nfreeze = ["L1H0"]\nop = "-"\n')
    flags = [*TEMPLATE, "--count", 2, "--site", "mlp", "--freeze", "L1H0", "--op", "-"]
    assert cli("trace", adder, "--settings", file, "--count", 2, "--json") == cli("trace", adder, *flags, "--json")
    assert cli("trace", adder, *TEMPLATE, "--count", 2, "--json")["site"] == "value"


@pytest.mark.parametrize("flag", [["--pairs", "2.5"], ["--depths", "1", "1.5"], ["--shots=0.1"]])
def test_a_fraction_is_not_rounded_to_a_count(flag, tmp_path, cli):
    assert "Give a whole number" in cli("study", tmp_path, *flag, status=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("problems = 1", "problems is 1"),
        ("max_dept = 3", "Did you mean 'max-depth'?"),
        ("max_depth = 30", "Depth 30 is out of range"),
        ("steps = 'many'", "for steps from"),
        ("steps = 2.5", "whole number"),
        ("[training]\nsteps = 3", "without sections"),
        ("steps: 3", "not TOML"),
    ],
)
def test_a_wrong_settings_file_is_refused(text, message, tmp_path, cli):
    (tmp_path / "it.toml").write_text(text)
    arguments = ["finetune", tmp_path, "--out", tmp_path / "out", f"--settings={tmp_path / 'it.toml'}"]
    assert message in cli(*arguments, status=2)


def test_slips_are_refused_before_any_work(whole_study, tmp_path, cli):
    (tmp_path / "mine.txt").write_text("44+28")
    assert "End the name with .html" in cli("report", whole_study.folder, "--out", tmp_path / "mine.txt", status=2)
    assert (tmp_path / "mine.txt").read_text() == "44+28"
    assert ".csv or .tex" in cli("trace", tmp_path, "--save", "map.jpg", status=2)
    assert "problem first" in cli("explain", tmp_path, "44+28", status=2)
    assert "up to 4096" in cli("trace", tmp_path, "--memory", "inf", status=2)
    assert "finite" in cli("calibrate", "--repair", "blind", "--out", tmp_path / "p.json", "--spread", "inf", status=2)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("trace", {"prompting": "{x}+{y}="}, "no Prompting"),
        ("trace", {"op": "*"}, "operator"),
        ("behaviour", {"op": "*", "depths": 1}, "operator"),
        ("ablate", {"heads": [(0, 1)]}, "such as L24H0"),
        ("ablate", {"heads": "L0H1", "strength": -1}, "strength"),
    ],
)
def test_a_slip_in_python_gets_a_clear_error(call, options, message, adder):
    with pytest.raises(carrylens.CarrylensError, match=message):
        getattr(carrylens, call)(adder, **options)


@pytest.mark.filterwarnings("error::carrylens.CarrylensWarning")
@pytest.mark.parametrize(("call", "options"), [("trace", {}), ("ablate", {"heads": "L0H1"})])
def test_a_model_that_is_lost_in_its_prompt_gets_a_warning(call, options, adder):
    getattr(carrylens, call)(adder, count=8, prompting=carrylens.Prompting(template=tiny.ADDER_TEMPLATE), **options)
    with pytest.warns(carrylens.CarrylensWarning, match="may be noise"):
        getattr(carrylens, call)(adder, count=8, **options)


def test_finished_work_has_no_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
    with progress.meter("Working") as meter:
        for share in (0.01, 0.01, 0.98):
            time.sleep(0.02)
            meter.advance(share)
    assert capsys.readouterr().err.splitlines()[-1] == "100%  Working  about 0:00:00 left"


SWALLOWING = """
import contextlib, signal
from carrylens.cli import main
from carrylens.progress import meter

@main.app.command
def work():
    with meter("work") as progress:
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        progress.advance(1)

signal.signal(signal.SIGINT, signal.%s)
raise SystemExit(main.run())
"""


@pytest.mark.parametrize(
    ("handler", "status", "said"), [("default_int_handler", 130, "Stopped.\n"), ("SIG_IGN", 0, "")]
)
def test_a_ctrl_c_that_a_library_drops_still_stops_the_command_unless_its_shell_ignores_it(handler, status, said):
    done = subprocess.run([sys.executable, "-c", SWALLOWING % handler, "work"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, said)
