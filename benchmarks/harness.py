"""Loading, timing and memory, the same for every tool. Memory is read from /proc, so it needs Linux and glibc."""

import ctypes
import gc
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from carrylens.addition.variable_source import SumVariable
from carrylens.study.units import Work
from carrylens.study.variable_source import variable_sizes

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M", "1.7B"))
GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Timing:
    """The seconds of each repeat, and the peak of the whole process, weights included."""

    seconds: list[float]
    gib: float

    @property
    def median(self):
        return median(self.seconds)

    def times(self, factor):
        return replace(self, seconds=[factor * each for each in self.seconds])

    def __str__(self):
        spread = f" ({min(self.seconds):.1f} to {max(self.seconds):.1f})" if len(self.seconds) > 1 else ""
        return f"{self.median:.1f} s{spread}, {self.gib:.2f} GiB"


def load(name, **options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options).eval().requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(name)


def measure(work, repeats):
    """The last result of `work`, and its timing."""
    # What loading or earlier work has left behind is handed back, and the peak is reset.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return result, Timing(seconds, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20)


def apart(function, *arguments):
    """Call it in a fresh process, so that one tool's imports and memory are not counted as another's."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def matrix_rate(size=2048, repeats=8):
    """Operations a second of a large float32 product: the best of all repeats, by the default route and by oneDNN."""
    x, weight = torch.randn(2, size, size)
    inputs = [x, x.to_mkldnn()] if torch.backends.mkldnn.is_available() else [x]
    timings = [measure(lambda x=x: torch.nn.functional.linear(x, weight), repeats)[1] for x in inputs]
    return 2 * size**3 / min(seconds for timing in timings for seconds in timing.seconds)


def carry_source(model, *recorded, width=2, digit=1):
    """The source of the carry's pairs, at work on an opened model."""
    sizes = variable_sizes(64) | {"variables": ["carry"], "digits": [digit], "groups": [1], "recorded": recorded}
    return SumVariable(width=width, fixed=sizes, work=Work(model))
