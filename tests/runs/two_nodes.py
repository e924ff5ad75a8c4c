"""Start a Ray cluster of two nodes, run a study on it, and kill a worker midway: two_nodes.py MODEL OUT."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster
from studies import SMALL, unit_times

from carrylens.cli.main import main as command
from carrylens.study.cluster import loopback_only


def busy_worker(among):
    while True:
        for process in among():
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith("ray::Worker.do"):
                    return process
        time.sleep(0.02)


def kill_a_busy_worker(out):
    """The one that started first, since the other may still be at its first unit."""
    first = busy_worker(lambda: psutil.Process().children(recursive=True))
    while len(unit_times(out)) < 4:
        time.sleep(0.05)
    busy_worker(lambda: [first]).kill()


def main(model, out):
    with loopback_only():
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, object_store_memory=2**27, include_dashboard=False)
            threading.Thread(target=kill_a_busy_worker, args=[out], daemon=True).start()
            # The nodes have another working directory, so this name leads them to no folder.
            os.chdir(model.parent)
            assert command(list(map(str, ["study", model.name, "--out", out, "--ray", cluster.address, *SMALL]))) == 0
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
