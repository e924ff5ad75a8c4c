"""Rank, prune, save and read again the 1.6 million edges of a model of Mistral-7B's shape. It needs no model."""

import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from carrylens.methods.circuits.graph import Graph, Ranking, packed, read_mib, to_mib

SIZES = [2**power for power in range(4, 20)] * 3


def main():
    graph = Graph(layers=32, heads=32, hidden_size=4096, parallel=False)
    scores = np.random.default_rng(0).standard_normal(graph.every.shape) * graph.every
    marks = {"": time.perf_counter()}
    ranking = Ranking(np.abs(scores), graph.every)
    circuits = [ranking.leaders(size) for size in SIZES]
    marks[f"ranking {len(SIZES)} times"] = time.perf_counter()
    circuit = graph.connected(circuits[10])
    marks["pruning"] = time.perf_counter()
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "graph.json").write_bytes(to_mib(packed(graph, scores, circuit)))
        marks["saving"] = time.perf_counter()
        file = read_mib(path)
        assert np.array_equal(file.ranking(graph), scores) and np.array_equal(graph.named(file.edges), circuit)
        marks["reading"] = time.perf_counter()
    for name, seconds in zip(list(marks)[1:], np.diff(list(marks.values())), strict=True):
        print(f"{name}: {seconds:.1f} s")
    print(f"{graph.every.sum():,} edges, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
