"""Run `carrylens study` from any checkout, and measure its processor time, its memory and when its page appears.

Flags that this script does not know go to the study. Its measurements are stored as OUT.json, and --beside compares
them with another run's, both as a whole and on the units that the two have in common. A run that was stopped goes on
from its last stored unit, and the time that it spent on an unfinished one is not counted. Loading the model is
counted again at each start.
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
    """Return when each unit's file and the page appeared, the study's whole time, and its peak memory in GiB.

    Times are in processor seconds.
    """
    log = Path(f"{out}.seen.json")
    seen, peak = json.loads(log.read_text()) if out.exists() else ({}, 0)
    earlier = max(seen.values(), default=0)
    log.write_text(json.dumps([seen, peak]))
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as running:
        process = psutil.Process(running.pid)
        while running.poll() is None:
            spent = earlier + sum(process.cpu_times()[:2])
            peak = max(peak, process.memory_info().rss / 2**30)
            for path in sorted([*out.glob("units/*/*.parquet"), *out.glob("report.html")], key=os.path.getmtime):
                name = str(path.relative_to(out))
                if name not in seen:
                    seen[name] = spent
                    log.write_text(json.dumps([seen, peak], indent=1))
            time.sleep(0.5)
    if running.returncode:
        raise SystemExit(running.returncode)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seen, earlier + usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss / 2**20)


def measure(out, source, flags):
    environment = os.environ | {"PYTHONPATH": str(source / "src")}
    command = [sys.executable, "-m", "carrylens", "study", "--out", str(out), *flags]
    seen, seconds, gib = watch(command, out, environment)
    page = seen.pop("report.html", seconds)
    # The first unit's time includes the loading.
    units = pd.Series(seen).diff().dropna()
    write_ups = (json.loads(path.read_text()) for path in out.glob("experiments/*.json"))
    verdicts = [each for write_up in write_ups for each in write_up["verdicts"]]
    return {
        "processor seconds": seconds,
        "GiB": gib,
        "processor seconds to the first page": page,
        "decided": sorted(each["name"] for each in verdicts if each["verdict"] not in UNDECIDED),
        "units": {f"{name}, {len(pd.read_parquet(out / name))} rows": own for name, own in units.items()},
    }


def compare(ours, theirs):
    whole = theirs["processor seconds"]
    print(f"Processor time: {ours['processor seconds'] / whole:.2f} of the other run's")
    own, other = (run["processor seconds to the first page"] for run in (ours, theirs))
    print(f"First page: after {own:.0f} s against {other:.0f} s")
    common = ours["units"].keys() & theirs["units"].keys()
    own, other = (sum(run["units"][unit] for unit in common) for run in (ours, theirs))
    print(f"The {len(common)} units in common: {own:.0f} s against {other:.0f} s, which is {own / other:.2f}")
    print("Decided only in the other run:", *sorted(set(theirs["decided"]) - set(ours["decided"])) or ["none"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True, help="the run folder")
    parser.add_argument("--source", type=Path, default=Path(__file__).parents[1], help="the checkout to run")
    parser.add_argument("--beside", type=Path, help="the OUT.json of another run")
    asked, flags = parser.parse_known_args()
    if asked.out.exists() and not Path(f"{asked.out}.seen.json").exists():
        parser.error(f"{asked.out} was not begun by this script, so it cannot be timed. Choose another --out.")
    found = measure(asked.out, asked.source, flags)
    Path(f"{asked.out}.json").write_text(json.dumps(found, indent=1))
    for name, value in found.items():
        print(f"{name}: {round(value, 2) if isinstance(value, float) else len(value)}")
    if asked.beside:
        compare(found, json.loads(asked.beside.read_text()))


if __name__ == "__main__":
    main()
