"""The fitted repairs on long sums, beside the same fit on models that have no addition to repair.

Plans are kept in a folder, so an interrupted run goes on. The sums are test problems, which no calibration sees.
"""

import argparse
import time
from pathlib import Path

import torch
from harness import GPT2, MEDIUM
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import carrylens
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.repair.apply import answers
from carrylens.addition.sums.engine import open_sums
from carrylens.study.intervals import Estimate

SUMS = {20: 200, 60: 100}
# The repair, and the changes to its calibration.
FITS = {
    "isolated": ("blind", {}),
    "few-heads": ("guided", {"heads": 16, "isolate": False}),
    "cannot-add": ("guided", {}),
    "random-weights": ("guided", {}),
}


def random_twin(name, folder):
    if not folder.exists():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def measure(label, model, loading, seed, folder):
    (repair, changes), path = FITS[label], folder / f"{label}-{seed}.json"
    if not path.exists():
        started, settings = time.process_time(), carrylens.Calibration(seed=seed, **changes)
        carrylens.calibrate(model, repair, out=path, calibration=settings, loading=loading)
        print(f"{label}: calibrated in {(time.process_time() - started) / 60:.1f} minutes of processor time")
    plan = carrylens.Plan.load(path)
    plans = {each.repair: each for each in (plan.without_questions(), plan)}
    with open_sums(model, loading=loading) as engine:
        for length, count in SUMS.items():
            rows = answers(engine, uniform_problems(length, count, "test", seed), plans, stop_early=True)
            for name, part in rows.groupby("repair"):
                mistakes = part.loc[~part["correct"], "mistake"].value_counts().to_dict()
                right, fitted = Estimate.proportion(part["correct"]).percent(), plans[name].fitted
                print(f"{label}, {name} ({fitted} numbers), {length} digits: {right}; {mistakes}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fits", nargs="*", default=list(FITS), help=f"any of {', '.join(FITS)}")
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/repairs"))
    arguments = parser.parse_args()
    for label in arguments.fits:
        model = GPT2 if label == "cannot-add" else arguments.model
        if label == "random-weights":
            model = random_twin(model, arguments.out / "random-weights")
        measure(label, model, carrylens.Loading(dtype=arguments.dtype), arguments.seed, arguments.out)


if __name__ == "__main__":
    main()
