"""Run `carrylens study` from any checkout, and measure its processor time, its memory and when its page appears.

Flags that this script does not know go to the study. Its measurements are stored as OUT.json, and --beside compares
them with another run's, both as a whole and on the units that the two have in common.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil

UNDECIDED = ("not enough data", "does not apply")


def watch(command, out, environment):
    """The processor seconds at which each unit's file, and the page, was first seen."""
    seen = {}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as running:
        process = psutil.Process(running.pid)
        while running.poll() is None:
            spent = sum(process.cpu_times()[:2])
            for path in sorted([*out.glob("units/*/*.parquet"), *out.glob("report.html")], key=os.path.getmtime):
                seen.setdefault(path, spent)
            time.sleep(0.5)
    if running.returncode:
        raise SystemExit(running.returncode)
    return seen


def measure(out, source, flags):
    environment = os.environ | {"PYTHONPATH": str(source / "src")}
    started = time.monotonic()
    seen = watch([sys.executable, "-m", "carrylens", "study", "--out", str(out), *flags], out, environment)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = usage.ru_utime + usage.ru_stime
    page = seen.pop(out / "report.html", seconds)
    # The first unit's time includes the loading.
    units = pd.Series(seen).diff().dropna()
    write_ups = (json.loads(path.read_text()) for path in out.glob("experiments/*.json"))
    verdicts = [each for write_up in write_ups for each in write_up["verdicts"]]
    return {
        "processor seconds": seconds,
        "seconds on the clock": time.monotonic() - started,
        "GiB": usage.ru_maxrss / 2**20,
        "processor seconds to the first page": page,
        "decided": sorted(each["name"] for each in verdicts if each["verdict"] not in UNDECIDED),
        "units": {f"{at.parent.name}/{at.stem}, {len(pd.read_parquet(at))} rows": own for at, own in units.items()},
    }


def compare(ours, theirs):
    whole = theirs["processor seconds"]
    print(f"Processor time: {ours['processor seconds'] / whole:.2f} of the other run's")
    print(f"First page: after {ours['processor seconds to the first page'] / whole:.2f} of the other run's time")
    common = ours["units"].keys() & theirs["units"].keys()
    own, other = (sum(run["units"][unit] for unit in common) for run in (ours, theirs))
    print(f"The {len(common)} units in common: {own:.0f} s against {other:.0f} s, which is {own / other:.2f}")
    print("Decided only in the other run:", *sorted(set(theirs["decided"]) - set(ours["decided"])) or ["none"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True, help="a new run folder")
    parser.add_argument("--source", type=Path, default=Path(__file__).parents[1], help="the checkout to run")
    parser.add_argument("--beside", type=Path, help="the OUT.json of another run")
    asked, flags = parser.parse_known_args()
    if asked.out.exists():
        parser.error(f"{asked.out} exists, and a study that goes on cannot be timed. Choose another --out.")
    found = measure(asked.out, asked.source, flags)
    Path(f"{asked.out}.json").write_text(json.dumps(found, indent=1))
    for name, value in found.items():
        print(f"{name}: {round(value, 2) if isinstance(value, float) else len(value)}")
    if asked.beside:
        compare(found, json.loads(asked.beside.read_text()))


if __name__ == "__main__":
    main()
