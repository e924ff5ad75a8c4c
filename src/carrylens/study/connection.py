"""Joining a Ray cluster, or starting one that contacts nothing but this machine."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pkgutil import resolve_name
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from carrylens.errors import CarrylensError

_ADDRESSES = "Give a head node's HOST:PORT or ray://HOST:PORT, auto on a node, or local to start a cluster here."
_SECONDS_TO_ANSWER = 5
_PRIVATE_SETTINGS: list[tuple[str, str, object]] = [
    ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
    ("ray._private.node:Node", "start_api_server", lambda *_, **__: None),
]


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make the Ray nodes that are started inside listen on loopback, and send nothing out.

    Ray has no option for all of that. Even without the dashboard and usage statistics, its API server asks the metadata
    addresses of three clouds where it is; nothing here needs that server, so it is not started. A Ray that
    lacks those private names is refused.
    """
    with ExitStack() as stack:
        for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, "0")
        for path, name, value in _PRIVATE_SETTINGS:
            try:
                owner = resolve_name(path)
                stack.callback(setattr, owner, name, getattr(owner, name))
            except (ImportError, AttributeError) as error:
                raise CarrylensError(
                    f"Ray {ray.__version__} has no {name}, so a cluster started here might listen to the network or "
                    "call out. Start one yourself with `ray start --head`, and give --ray auto."
                ) from error
            setattr(owner, name, value)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller has already made is used with `auto`, and left open."""
    with ExitStack() as stack:
        # Ray prints its notices on standard output, which is for results.
        stack.enter_context(redirect_stdout(sys.stderr))
        if ray.is_initialized():
            if address != "auto":
                raise CarrylensError("This process is connected to Ray already. Pass ray='auto' to use that cluster.")
        else:
            own = {"include_dashboard": False} if address == "local" else {}
            if own:
                stack.enter_context(loopback_only())
            elif address != "auto":
                _knock(address)
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)  # type: ignore[arg-type]
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise CarrylensError(f"Cannot use the Ray cluster {address!r}: {error} {_ADDRESSES}") from error
        yield


def worker_places(use_gpus: bool) -> list[dict[str, Any]]:
    """Return the actor options of each worker: one for each GPU, or where there is none, one for each node."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    kind = "GPU" if use_gpus and any(node["Resources"].get("GPU") for node in nodes) else "CPU"
    places = []
    for node in (node for node in nodes if node["Resources"].get(kind, 0) >= 1):
        count = int(node["Resources"]["GPU"]) if kind == "GPU" else 1
        shares = {"num_cpus": int(node["Resources"].get("CPU", 0)) // count, "num_gpus": int(kind == "GPU")}
        places += [shares | {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)}] * count
    if not places:
        raise CarrylensError("No node of the Ray cluster offers a CPU or a GPU. Start its worker nodes first.")
    return places


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_ANSWER).close()
    except (OSError, ValueError, OverflowError) as error:
        raise CarrylensError(f"No Ray cluster answers at {address!r}. {_ADDRESSES}") from error
