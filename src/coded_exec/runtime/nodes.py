"""Ray's nodes: which there are, what fits on them, and where the next actor goes."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import CodedExecError, NotEnoughWorkers
from .session import require_ray

WORKER_BYTES = 55e6  # what an idle worker process does not share with the others
_OURS = {"max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime", "get_if_exists"}


@dataclass(frozen=True)
class Identity:
    """Where an actor runs. `node` is the node's address, made unique where several nodes share one."""

    pid: int
    node: str
    node_id: str


def whereabouts() -> tuple[int, str, str]:
    """Runs on a worker. The version is looked up there, since a pickled value would be the driver's."""
    import coded_exec

    return os.getpid(), ray.get_runtime_context().get_node_id(), coded_exec.__version__


def identify(pid: int, node_id: str, version: str) -> Identity:
    from .. import __version__

    require_ray()
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    address = addresses.get(node_id, "")
    name = address if list(addresses.values()).count(address) == 1 else f"{address}#{node_id[:6]}"
    if version != __version__:
        raise CodedExecError(
            f"node {name} has coded-exec {version}, but this driver has {__version__}. "
            "Install the same version on every node."
        )
    return Identity(pid, name, node_id)


def capacities() -> dict[str, dict[str, float]]:
    """The resources of each node that takes work. A head started with no CPUs takes none."""
    require_ray()
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {node: has for node, has in nodes.items() if has.get("CPU")} or nodes


@contextlib.contextmanager
def enough_nodes(count: int, seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while (alive := sum(node["Alive"] for node in ray.nodes())) < count:
        if time.monotonic() > deadline:
            raise NotEnoughWorkers(
                f"only {alive} of {count} nodes had joined Ray after {seconds:g} s. "
                "See `ray status`, and lower nodes= or raise start_timeout=."
            )
        time.sleep(0.25)
    yield


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's actor options. By default a worker claims no CPU, so that twelve start on two cores."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"ray_options must be a dict such as {{'num_cpus': 1}}, not {options!r}")
    if taken := _OURS.intersection(options or ()):
        raise ValueError(
            f"ray_options cannot set {', '.join(sorted(taken))}: the cluster manages its actors' lives"
        )
    checked = {"num_cpus": 0, **(options or {})}
    ray._common.ray_option_utils.validate_actor_options(checked, in_options=True)
    return checked


def demands(options: Mapping[str, Any]) -> dict[str, float]:
    asked = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    return {name: amount for name, amount in (asked | (options.get("resources") or {})).items() if amount}


def check_room(options: Mapping[str, Any], count: int) -> None:
    """Ray leaves an actor that fits nowhere pending for ever."""
    if not (asked := demands(options)):
        return
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(int(min(has.get(name, 0) / amount for name, amount in asked.items()) + 1e-9) for has in nodes)
    if room < count:
        raise NotEnoughWorkers(
            f"Ray has room for {room} workers that each need {asked}, not for {count}. Ask for less in "
            "ray_options, add nodes, or give Cluster a start_timeout= to wait for an autoscaler."
        )


def check_processes_fit(count: int) -> None:
    free = psutil.virtual_memory().available
    if count * WORKER_BYTES > free:
        raise NotEnoughWorkers(
            f"{count:,} workers need about {count * WORKER_BYTES / 1e9:.1f} GB, and this machine has "
            f"{free / 1e9:.1f} GB free. Use fewer workers, a cluster (address=), or ce.simulate."
        )


def shard_room(node_ids: Iterable[str], held: float) -> float:
    """How many more bytes each worker can hold, given their nodes and the bytes that each holds now."""
    nodes, here = capacities(), ray.get_runtime_context().get_node_id()
    room = float("inf")
    for node, workers in Counter(node_ids).items():
        free = nodes.get(node, {}).get("object_store_memory", room) - workers * held
        if node == here:
            free = min(free, psutil.virtual_memory().available)
        room = min(room, free / workers)
    return room


def candidates(options: Mapping[str, Any]) -> list[str]:
    """The nodes among which we place actors with these options. None, if the choice must be left to Ray."""
    if demands(options) or {"scheduling_strategy", "fallback_strategy", "accelerator_type"} & set(options):
        return []
    selector, working = options.get("label_selector") or {}, capacities()
    return [
        n["NodeID"] for n in ray.nodes() if n["NodeID"] in working and selector.items() <= n["Labels"].items()
    ]


def placed(
    options: Mapping[str, Any], taken: Iterable[str], avoid: Collection[str] = ()
) -> tuple[dict[str, Any], str]:
    """Options that put an actor on the node with the fewest of `taken`, and that node if it is known."""
    # Ray puts an actor that asks for nothing on a random node, whatever its strategy. So it asks for a byte.
    full = {**options, "memory": options.get("memory") or 1}
    selector = options.get("label_selector") or {}
    if not (nodes := candidates(options)):
        if avoid and demands(options) and not selector:
            full["label_selector"] = {"ray.io/node-id": f"!in({','.join(avoid)})"}
        return {"scheduling_strategy": "SPREAD", **full}, ""
    load = Counter(taken)
    node = min(nodes, key=lambda node: (node in avoid, load[node], node))
    if selector:
        pinned = {**selector, "ray.io/node-id": node}
        return {**full, "label_selector": pinned, "fallback_strategy": [{"label_selector": selector}]}, node
    return {**full, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}, node
