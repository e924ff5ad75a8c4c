"""Count a study's passes and its waits for the host, on a pretend GPU with a budget of 80 GB.

On a GPU a pass over one token costs about as much as one over hundreds, so these counts decide the time. The model is a
grown adder, since it adds and is quick. Flags that this script does not know go to the study. To count another
checkout's study, put its `src` on PYTHONPATH.
"""

import argparse
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pandas as pd
from transformers import LlamaForCausalLM

from carrylens.cli.main import main as command
from carrylens.engine import core

TESTS = Path(__file__).parents[1] / "tests"
BUDGET = 80 * 10**9
FULL = 512
# The forecast is for Mistral-7B in bfloat16. An H100's data sheet gives 989 TFLOPS, of which real work reaches about
# 40%. A pass of 32 layers with hooks is taken to keep the host busy for 30 ms, however few its tokens are.
SECONDS_FOR_A_TOKEN = 2 * 7.2e9 / (0.4 * 989e12)
SECONDS_FOR_A_PASS = 0.03
SECONDS_FOR_A_WAIT = 50e-6
HEADS = 1024
DECODED = ("answers", "controls", "head_counts", "ladder_answers")
REPAIRS = 5


def running_unit():
    """The table and key of the unit that is being measured, which is found on the stack in any checkout."""
    frame = sys._getframe()
    while frame and not (frame.f_code.co_name == "do" and "unit" in frame.f_locals):
        frame = frame.f_back
    return frame.f_locals["unit"].name.split("/") if frame else ("opening the model", "")


def count(model, flags, with_waits):
    """A row for each pass, with its `tokens`, and the `waits` for the host since the pass before."""
    sys.path.insert(0, str(TESTS))
    from pretend import Pretend, placed

    device, passes = Pretend(), []
    call, load = core.Engine._call, LlamaForCausalLM.from_pretrained

    def counted(engine, tokens, current, enter, *others):
        rows = sum(len(given) * given.shape[1] for given in enter.values()) or len(tokens)
        passes.append((*running_unit(), rows * tokens.shape[1], device.transfers))
        device.transfers = 0
        return call(engine, tokens, current, enter, *others)

    def on_the_gpu(*arguments, **options):
        loaded = load(*arguments, **options)
        stock = loaded[0] if isinstance(loaded, tuple) else loaded
        placed([*stock.parameters(), *stock.buffers()], core.torch.device("cuda:0"))
        return loaded

    with (
        TemporaryDirectory() as folder,
        patch.object(core.Engine, "_call", counted),
        patch.object(core.Budget, "of", lambda *_: core.Budget(BUDGET)),
        patch.object(LlamaForCausalLM, "from_pretrained", on_the_gpu) if with_waits else nullcontext(),
        device if with_waits else nullcontext(),
    ):
        if status := command(["study", str(model), "--out", f"{folder}/run", "--quiet", *flags]):
            raise SystemExit(status)
    return pd.DataFrame(passes, columns=["table", "key", "tokens", "waits"])


def by_table(passes):
    rows = passes.assign(passes=1, full=passes["tokens"].where(passes["tokens"] >= FULL, 0)).groupby("table")
    return rows[["passes", "waits", "tokens", "full"]].sum().assign(units=rows["key"].nunique()).sort_values("passes")


def paper_s_hours(tables):
    """Each unit has the tokens that `--dry-run` expects, and the passes and waits that its table's units had here.

    The adder's long answers go wrong at once, so a unit of answers is given a pass for every digit under every repair.
    """
    from carrylens import Scope
    from carrylens.addition.source import Sums
    from carrylens.study.design import Design
    from carrylens.study.units import USUAL_HEADS

    each = tables[["passes", "waits"]].div(tables["units"], axis=0)
    seconds = 0
    for unit in Design(Sums.for_a_study("paper", Scope(), None, [])).units():
        passes, waits = each.loc[unit.table] if unit.table in each.index else each.mean()
        if unit.table in DECODED and unit.longest:
            steps = REPAIRS * unit.longest.width
            passes, waits = max(passes, steps), waits * max(1, steps / passes)
        tokens = unit.cost * (HEADS / USUAL_HEADS if unit.every_head else 1)
        seconds += max(tokens * SECONDS_FOR_A_TOKEN, passes * SECONDS_FOR_A_PASS) + waits * SECONDS_FOR_A_WAIT
    return seconds / 3600


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", type=Path, default=TESTS / "adders" / "eight-digits")
    parser.add_argument("--waits", action="store_true", help="count the waits too, which takes several times as long")
    parser.add_argument("--forecast", action="store_true", help="forecast the paper's preset from these counts")
    parser.add_argument("--out", type=Path, help="a JSON file for the counts")
    parser.add_argument("--beside", type=Path, help="such a file of another run")
    asked, flags = parser.parse_known_args()
    tables = by_table(count(asked.model, flags, asked.waits))
    if asked.out:
        asked.out.write_text(tables.to_json(indent=1))
    total = tables.sum()
    print(tables.to_string())
    print(f"{total['passes']:,.0f} passes and {total['waits']:,.0f} waits, for {total['tokens']:,.0f} tokens")
    print(f"{total['full'] / total['tokens']:.0%} of the tokens are in passes of {FULL} or more")
    if asked.forecast:
        print(f"Forecast of the paper's preset, for Mistral-7B on an H100: {paper_s_hours(tables):.1f} hours")
    if asked.beside:
        theirs = pd.DataFrame(json.loads(asked.beside.read_text()))
        common = tables.index.intersection(theirs.index)
        own, other = (each.loc[common, "passes"].sum() for each in (tables, theirs))
        print(f"The {len(common)} tables in common: {own:,} passes against {other:,}, which is {own / other:.2f}")


if __name__ == "__main__":
    main()
