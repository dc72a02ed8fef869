"""Ray's nodes: which there are, what fits on them, and where the next actor goes."""

import contextlib
import logging
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ..errors import CodedExecError, NotEnoughWorkers
from ..memory import free_memory
from .session import require_ray
from .worker_setup import settle, with_chosen_threads

WORKER_BYTES = 55e6  # what an idle worker process does not share with the others
_OURS = {"max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime", "get_if_exists"}
_NODE_ID = "ray.io/node-id"  # a label that Ray gives every node
_NO_CPUS = (
    "no node of this Ray has a CPU, so the workers run on a head that was meant to take no work. "
    "Add a node. On an autoscaling cluster, Cluster(nodes=2) asks for one and waits for it."
)
_warned_of: set[str] = set()  # nodes with no CPUs
Node = dict[str, Any]  # an entry of ray.nodes()


@dataclass(frozen=True)
class Identity:
    """Where an actor runs. `node` is the node's address, made unique where several nodes share one."""

    pid: int
    node: str
    node_id: str


def whereabouts() -> tuple[int, str, str]:
    """Runs first on a worker. The version is looked up there, since a pickled value would be the driver's."""
    import coded_exec

    settle()
    return os.getpid(), ray.get_runtime_context().get_node_id(), coded_exec.__version__


def identify(pid: int, node_id: str, version: str) -> Identity:
    from .. import __version__

    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in _alive()}
    address = addresses.get(node_id, "")
    name = address if list(addresses.values()).count(address) == 1 else f"{address}#{node_id[:6]}"
    if version != __version__:
        raise CodedExecError(
            f"node {name} has coded-exec {version}, but this driver has {__version__}. "
            "Install the same version on every node."
        )
    return Identity(pid, name, node_id)


def _alive() -> list[Node]:
    require_ray()
    return [node for node in ray.nodes() if node["Alive"]]


def _with_cpus(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node["Resources"].get("CPU")]


def capacities() -> dict[str, dict[str, float]]:
    """The resources of each node that takes work. A head started with no CPUs takes none, unless it is alone."""
    nodes = _alive()
    return {node["NodeID"]: node["Resources"] for node in _with_cpus(nodes) or nodes}


@contextlib.contextmanager
def enough_nodes(count: int, seconds: float) -> Iterator[None]:
    """Asks an autoscaler for `count` nodes, waits for them, and keeps asking until the block ends."""
    deadline = time.monotonic() + seconds
    if len(nodes := _alive()) < count:
        # CPUs are all that every autoscaler knows of a node that it has yet to start.
        with _demand({"CPU": 0.001}, count - len(nodes) + len(_with_cpus(nodes))):
            while len(nodes := _alive()) < count:
                if time.monotonic() > deadline:
                    raise NotEnoughWorkers(
                        f"only {len(nodes)} of {count} nodes had joined Ray after {seconds:g} s. "
                        "See `ray status`, and lower nodes= or raise start_timeout=."
                    )
                time.sleep(0.25)
    if not _with_cpus(nodes):
        _warned_of.update(node["NodeID"] for node in nodes)
        warnings.warn(_NO_CPUS, stacklevel=1)
    # From here on a byte, since a sliver of a CPU would keep out a worker that claims a whole one.
    with _demand({"memory": 1}, count) if count > 1 else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _demand(bundle: dict[str, float], nodes: int) -> Iterator[None]:
    """Unlike `request_resources`, a placement group replaces nobody else's request, and dies with its driver."""
    group = ray.util.placement_group([bundle] * nodes, strategy="STRICT_SPREAD")
    try:
        yield
    finally:
        if ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.util.remove_placement_group(group)


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's actor options. By default a worker claims no CPU, so that twelve start on two cores."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"ray_options must be a dict such as {{'num_cpus': 1}}, not {options!r}")
    if taken := _OURS.intersection(options or ()):
        raise ValueError(
            f"ray_options cannot set {', '.join(sorted(taken))}: the cluster manages its actors' lives"
        )
    checked = {"num_cpus": 0, **(options or {})}
    ray.remote(type("Checked", (), {})).options(**checked)  # Ray checks them, and starts nothing
    if checked.get("placement_group", "default") not in (None, "default"):  # Ray's older spelling
        checked["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
            checked.pop("placement_group"),
            checked.pop("placement_group_bundle_index", -1),
            checked.pop("placement_group_capture_child_tasks", None),
        )
    return checked


def demands(options: Mapping[str, Any]) -> dict[str, float]:
    asked = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    return {name: amount for name, amount in (asked | (options.get("resources") or {})).items() if amount}


def fitting(asked: Mapping[str, float], has: Mapping[str, float]) -> int:
    """How many actors that each ask for this much fit in these resources."""
    return int(min(has.get(name, 0) / amount for name, amount in asked.items()) + 1e-9)


def _group(options: Mapping[str, Any]) -> Any:
    """The strategy, if it puts the actor in a placement group."""
    strategy = options.get("scheduling_strategy")
    return strategy if getattr(strategy, "placement_group", None) else None


def _users_choice(options: Mapping[str, Any]) -> bool:
    """Whether the options choose nodes in a way that we do not follow."""
    return not isinstance(options.get("scheduling_strategy") or "", str) or any(
        options.get(name) for name in ("fallback_strategy", "accelerator_type")
    )


def _selects(term: str, label: str | None) -> bool:
    """Ray's selectors are `a`, `!a`, `in(a,b)` and `!in(a,b)`."""
    plain = term.removeprefix("!")
    values = plain[3:-1].split(",") if plain.startswith("in(") else [plain]
    return (label in [value.strip() for value in values]) == (plain == term)


def _suitable(options: Mapping[str, Any], nodes: list[Node]) -> list[Node]:
    """The nodes that could hold such an actor, without those that have no CPUs if there are others."""
    asked, selector = demands(options), options.get("label_selector") or {}
    suitable = [
        node
        for node in nodes
        if all(_selects(term, node["Labels"].get(key)) for key, term in selector.items())
        and (not asked or fitting(asked, node["Resources"]))
    ]
    return _with_cpus(suitable) or suitable


def check_room(options: Mapping[str, Any], count: int) -> None:
    """Ray leaves an actor that fits nowhere pending for ever."""
    if not (asked := demands(options)):
        return
    if strategy := _group(options):
        places, index = strategy.placement_group.bundle_specs, strategy.placement_group_bundle_index
        places = places if index < 0 else places[index : index + 1]
        holder, remedy = "the placement group", "or give the group more bundles"
    else:
        nodes = _alive()
        places = [
            node["Resources"] for node in (nodes if _users_choice(options) else _suitable(options, nodes))
        ]
        holder, remedy = "Ray", "add nodes, or give Cluster a start_timeout= to wait for an autoscaler"
    if (room := sum(fitting(asked, has) for has in places)) < count:
        raise NotEnoughWorkers(
            f"{holder} has room for {room} workers that each need {asked}, not for {count}. Ask for less in "
            f"ray_options, {remedy}."
        )


def check_processes_fit(count: int) -> None:
    if count * WORKER_BYTES > (free := free_memory()):
        raise NotEnoughWorkers(
            f"{count:,} workers need about {count * WORKER_BYTES / 1e9:.1f} GB, and this machine has "
            f"{free / 1e9:.1f} GB free. Use fewer workers, a cluster (address=), or ce.simulate."
        )


def shard_room(node_ids: Iterable[str], held: float) -> float:
    """How many more bytes each worker can hold, given their nodes and the bytes that each holds now.

    A node's object store holds the shards of its own workers, and no others.
    """
    stores = {node["NodeID"]: node["Resources"].get("object_store_memory", math.inf) for node in _alive()}
    here, room = ray.get_runtime_context().get_node_id(), math.inf
    for node, workers in Counter(node_ids).items():
        free = stores.get(node, math.inf) - workers * held
        room = min(room, (min(free, free_memory()) if node == here else free) / workers)
    return room


def candidates(options: Mapping[str, Any]) -> list[str]:
    """The nodes among which we place actors with these options. None, if the choice must be left to Ray."""
    return _candidates(options, _alive())


def _candidates(options: Mapping[str, Any], nodes: list[Node]) -> list[str]:
    if demands(options) or options.get("scheduling_strategy") or _users_choice(options):
        return []
    return [node["NodeID"] for node in _suitable(options, nodes)]


def placed(
    options: Mapping[str, Any], taken: Iterable[str], avoid: Collection[str] = ()
) -> tuple[dict[str, Any], str]:
    """Options that put an actor on the node with the fewest of `taken`, and that node if it is known."""
    full, nodes, load = with_chosen_threads(options), _alive(), Counter(taken)

    def crowding(node: str) -> tuple[bool, int, str]:
        return node in avoid, load[node], node

    if strategy := _group(options):
        group = strategy.placement_group
        if demands(options) or strategy.placement_group_bundle_index >= 0:
            return full, ""
        # Nothing fills a bundle, so Ray might put every actor in the same one.
        homes = ray.util.placement_group_table(group).get("bundles_to_node_id", {})
        if not homes or not all(homes.values()):
            return full, ""
        index = min(homes, key=lambda index: crowding(homes[index]))
        chosen = PlacementGroupSchedulingStrategy(group, index, strategy.placement_group_capture_child_tasks)
        return full | {"scheduling_strategy": chosen}, homes[index]
    # Ray puts an actor that asks for nothing on a random node, whatever its strategy.
    if not demands(options):
        full["memory"] = 1
    if not _with_cpus(nodes) and (unheard := {node["NodeID"] for node in nodes} - _warned_of):
        _warned_of.update(unheard)
        logging.getLogger("coded_exec").warning(_NO_CPUS)  # this may be no thread of the user's
    selector = options.get("label_selector") or {}
    if choice := _candidates(options, nodes):
        node = min(choice, key=crowding)
        if not selector:
            return full | {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}, node
        pinned = {**selector, _NODE_ID: node}
        return full | {"label_selector": pinned, "fallback_strategy": [{"label_selector": selector}]}, node
    if not _users_choice(options) and _NODE_ID not in selector:
        suitable = {node["NodeID"] for node in _suitable(options, nodes)}
        shunned = {node["NodeID"] for node in nodes if not node["Resources"].get("CPU")} - suitable
        if shunned := shunned.union(avoid if demands(options) and not selector else ()):
            full["label_selector"] = {**selector, _NODE_ID: f"!in({','.join(sorted(shunned))})"}
    return full | {"scheduling_strategy": options.get("scheduling_strategy") or "SPREAD"}, ""
