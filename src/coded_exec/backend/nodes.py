"""Ray's nodes: which there are, how many workers fit on them, and where the next actor should go.

`options` always means the user's `ray_options`, as `checked_options` returns them.
"""

import contextlib
import logging
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ..errors import CodedExecError, NotEnoughWorkers
from ..memory import free_memory
from .exits import record_exit
from .output import redirect_output
from .private_ray import draining_nodes
from .session import missing_variables, require_ray
from .worker_setup import prepare_process, with_variables

WORKER_BYTES = 55e6  # the memory that an idle worker process does not share with the others
NODE_POLL_INTERVAL = 0.25  # seconds between looks at the list of nodes, while waiting for more to join
# The user may not set these actor options.
_RESERVED = {"max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime", "get_if_exists"}
_NODE_ID_LABEL = "ray.io/node-id"  # Ray gives this label to every node.
_NO_CPUS = (
    "no node of this Ray has a CPU, so the workers run on a head that was meant to take no work. "
    "Add a node. On an autoscaling cluster, Cluster(nodes=2) asks for one and waits for it."
)
_warned_nodes: set[str] = set()  # the IDs of those for which that warning has been given


class RayNode(NamedTuple):
    address: str
    resources: dict[str, float]  # its totals, whether or not they are in use
    labels: dict[str, str]


class ActorLocation(NamedTuple):
    pid: int
    node: str  # the node's address, with part of its ID added if several nodes share that address
    node_id: str


def report_location() -> tuple[int, str, str]:
    """The first call on a new actor. It prepares the process, and returns the arguments for `locate_actor`."""
    import coded_exec  # The version is looked up on the worker, since a pickled global would be the driver's.

    prepare_process()
    redirect_output()
    record_exit()
    return os.getpid(), current_node(), coded_exec.__version__


def locate_actor(pid: int, node_id: str, version: str) -> ActorLocation:
    """Names a new actor's node, and checks that it has the driver's version of coded-exec."""
    from .. import __version__

    name = node_names().get(node_id, f"#{node_id[:6]}")
    if version != __version__:
        raise CodedExecError(
            f"node {name} has coded-exec {version}, but this driver has {__version__}. "
            "Install the same version on every node."
        )
    return ActorLocation(pid, name, node_id)


def node_names() -> dict[str, str]:
    """By ID, each live node's address, with part of its ID added if several nodes share that address."""
    nodes = live_nodes()
    counts = Counter(node.address for node in nodes.values())
    return {key: node.address + f"#{key[:6]}" * (counts[node.address] > 1) for key, node in nodes.items()}


def current_node() -> str:
    """The ID of the node that this process runs on."""
    require_ray()
    return ray.get_runtime_context().get_node_id()


def live_nodes() -> dict[str, RayNode]:
    """The nodes that are alive, by ID."""
    require_ray()
    return {
        node["NodeID"]: RayNode(node["NodeManagerAddress"], node["Resources"], node["Labels"])
        for node in ray.nodes()
        if node["Alive"]
    }


def lasting_nodes() -> dict[str, RayNode]:
    """The live nodes that are not draining, or all of them if every one is."""
    nodes, draining = live_nodes(), draining_nodes()
    return {node_id: node for node_id, node in nodes.items() if node_id not in draining} or nodes


def _with_cpus(nodes: dict[str, RayNode]) -> dict[str, RayNode]:
    return {node_id: node for node_id, node in nodes.items() if node.resources.get("CPU")}


def capacities() -> dict[str, dict[str, float]]:
    """The resources of each node that takes work, by ID. A node with no CPUs takes none, unless no node has any."""
    nodes = lasting_nodes()
    return {node_id: node.resources for node_id, node in (_with_cpus(nodes) or nodes).items()}


@contextlib.contextmanager
def enough_nodes(count: int, seconds: float) -> Iterator[None]:
    """Asks an autoscaler for `count` nodes, waits up to `seconds` for them, and keeps them until the block ends."""
    deadline = time.monotonic() + seconds
    if len(nodes := live_nodes()) < count:
        # Ask for a sliver of a CPU on each node, since CPUs are the one resource that every autoscaler knows a node
        # will have before it has started. Nodes that are here and have no CPUs count towards the total all the same.
        with _reserve({"CPU": 0.001}, count - len(nodes) + len(_with_cpus(nodes))):
            while len(nodes := live_nodes()) < count:
                if time.monotonic() > deadline:
                    raise NotEnoughWorkers(
                        f"only {len(nodes)} of {count} nodes had joined Ray after {seconds:g} s. "
                        "See `ray status`, and lower nodes= or raise start_timeout=."
                    )
                time.sleep(NODE_POLL_INTERVAL)
    if not _with_cpus(nodes):
        _warned_nodes.update(nodes)
        warnings.warn(_NO_CPUS, stacklevel=1)
    # Keep the nodes with a byte of memory each. A sliver of a CPU would keep out a worker that claims a whole one.
    with _reserve({"memory": 1}, count) if count > 1 else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _reserve(bundle: dict[str, float], nodes: int) -> Iterator[None]:
    """Asks for these resources on each of that many nodes, until the block ends.

    Unlike `request_resources`, a placement group replaces nobody else's request, and ends with its driver.
    """
    group = ray.util.placement_group([bundle] * nodes, strategy="STRICT_SPREAD")
    try:
        yield
    finally:
        if ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.util.remove_placement_group(group)


def checked_options(options: Mapping[str, object] | None) -> dict[str, Any]:
    """Checks the user's `ray_options`. By default a worker claims no CPU, so that twelve can start on two cores."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"ray_options must be a dict such as {{'num_cpus': 1}}, not {options!r}")
    if reserved := _RESERVED.intersection(options or ()):
        raise ValueError(
            f"ray_options cannot set {', '.join(sorted(reserved))}: the cluster manages its actors' lives"
        )
    checked: dict[str, Any] = {"num_cpus": 0, **(options or {})}
    ray.remote(type("Checked", (), {})).options(**checked)  # This makes Ray check them, and starts nothing.
    if checked.get("placement_group", "default") not in (None, "default"):  # Translate Ray's older spelling.
        checked["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
            checked.pop("placement_group"),
            checked.pop("placement_group_bundle_index", -1),
            checked.pop("placement_group_capture_child_tasks", None),
        )
    return checked


def claimed_resources(options: Mapping[str, Any]) -> dict[str, float]:
    """The resources that each actor claims, under Ray's names for them. It is empty by default."""
    asked = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    return {name: amount for name, amount in (asked | (options.get("resources") or {})).items() if amount}


def actors_that_fit(asked: Mapping[str, float], has: Mapping[str, float]) -> int:
    """How many actors that each ask for this much fit in these resources, allowing for rounding in the division."""
    return int(min(has.get(name, 0) / amount for name, amount in asked.items()) + 1e-9)


class _Constraints:
    """What actor options say about where the actor may run."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.demands = claimed_resources(options)
        self.selector: dict[str, str] = options.get("label_selector") or {}
        self.strategy: Any = options.get("scheduling_strategy") or ""  # a name, or an object of Ray's
        self.group = getattr(self.strategy, "placement_group", None)
        # Whether the options choose nodes by rules that only Ray can evaluate.
        has_rules = options.get("fallback_strategy") or options.get("accelerator_type")
        self.opaque = bool(has_rules) or not isinstance(self.strategy, str)

    def suitable(self, nodes: dict[str, RayNode]) -> dict[str, RayNode]:
        """The nodes that could hold the actor. Those without CPUs are left out, unless there are no others."""
        suitable = {
            node_id: node
            for node_id, node in nodes.items()
            if all(_selects(term, node.labels.get(key)) for key, term in self.selector.items())
            and (not self.demands or actors_that_fit(self.demands, node.resources))
        }
        return _with_cpus(suitable) or suitable

    def choices(self, nodes: dict[str, RayNode]) -> list[str]:
        """The nodes to choose among. There are none if the actor claims resources or has a strategy of its own."""
        return [] if self.demands or self.strategy or self.opaque else list(self.suitable(nodes))


def _selects(term: str, label: str | None) -> bool:
    """Whether a label's value satisfies a term of a Ray selector, which is `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    negated, term = term.startswith("!"), term.removeprefix("!")
    values = term[len("in(") : -1].split(",") if term.startswith("in(") else [term]
    return (label in [value.strip() for value in values]) != negated


def check_room(options: Mapping[str, object], count: int) -> None:
    """Raises unless `count` actors fit, since Ray would leave one that fits nowhere pending for ever."""
    wanted = _Constraints(options)
    if not wanted.demands:
        return
    if wanted.group:
        bundles, index = wanted.group.bundle_specs, wanted.strategy.placement_group_bundle_index
        pools = bundles if index < 0 else bundles[index : index + 1]
        holder, remedy = "the placement group", "or give the group more bundles"
    else:
        nodes = lasting_nodes() if wanted.opaque else wanted.suitable(lasting_nodes())
        pools = [node.resources for node in nodes.values()]
        holder, remedy = "Ray", "add nodes, or give Cluster a start_timeout= to wait for an autoscaler"
    if (room := sum(actors_that_fit(wanted.demands, resources) for resources in pools)) < count:
        raise NotEnoughWorkers(
            f"{holder} has room for {room} workers that each need {wanted.demands}, not for {count}. Ask for less in "
            f"ray_options, {remedy}."
        )


def check_processes_fit(count: int) -> None:
    """Raises unless this machine has the memory for that many idle workers."""
    if count * WORKER_BYTES > (free := free_memory()):
        raise NotEnoughWorkers(
            f"{count:,} workers need about {count * WORKER_BYTES / 1e9:.1f} GB, and this machine has "
            f"{free / 1e9:.1f} GB free. Use fewer workers, a cluster (address=), or ce.simulate."
        )


def shard_room(node_ids: Iterable[str], held: float) -> float:
    """How many more bytes every worker can hold, given the node of each and the bytes that each holds now.

    A node's object store holds the shards of its own workers, and no others.
    """
    nodes, here, room = live_nodes(), current_node(), math.inf
    for node, workers in Counter(node_ids).items():
        resources = nodes[node].resources if node in nodes else {}
        free = resources.get("object_store_memory", math.inf) - workers * held
        room = min(room, (min(free, free_memory()) if node == here else free) / workers)
    return room


def candidate_nodes(options: Mapping[str, object]) -> list[str]:
    """The IDs of the nodes among which `place_actor` chooses. The list is empty if the choice must be left to Ray."""
    return _Constraints(options).choices(lasting_nodes())


def place_actor(
    options: Mapping[str, object], taken: Iterable[str], avoid: Collection[str] = ()
) -> tuple[dict[str, Any], str]:
    """Chooses a node for a new actor, so that actors are spread evenly and one lost node takes as few as possible.

    Args:
        taken: The node of each of the other actors.
        avoid: Nodes to use only if there is no other.

    Returns the options to start it with, and its node's ID, which is empty if Ray is left to choose.
    """
    wanted, nodes, load = _Constraints(options), lasting_nodes(), Counter(taken)
    full, selector = with_variables(options, missing_variables), wanted.selector

    def crowding(node: str) -> tuple[bool, int, str]:
        return node in avoid, load[node], node

    if wanted.group:
        if wanted.demands or wanted.strategy.placement_group_bundle_index >= 0:
            return full, ""
        # Actors that claim nothing never fill a bundle, so Ray might put them all in the same one.
        bundle_nodes = ray.util.placement_group_table(wanted.group).get("bundles_to_node_id", {})
        if not bundle_nodes or not all(bundle_nodes.values()):  # The group is not placed yet.
            return full, ""
        index = min(bundle_nodes, key=lambda index: crowding(bundle_nodes[index]))
        capture = wanted.strategy.placement_group_capture_child_tasks
        full["scheduling_strategy"] = PlacementGroupSchedulingStrategy(wanted.group, index, capture)
        return full, bundle_nodes[index]
    # Ray puts an actor that claims nothing on a random node, whatever its strategy. So claim one byte.
    if not wanted.demands:
        full["memory"] = 1
    if not _with_cpus(nodes) and not _warned_nodes.issuperset(nodes):
        _warned_nodes.update(nodes)
        # This may be a background thread, so log it where `enough_nodes` would warn.
        logging.getLogger("coded_exec").warning(_NO_CPUS)
    # The chosen node is only a preference, so that the actor still starts if that node has just gone.
    if choices := wanted.choices(nodes):
        node = min(choices, key=crowding)
        if not selector:
            return full | {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}, node
        pinned = {**selector, _NODE_ID_LABEL: node}
        return full | {"label_selector": pinned, "fallback_strategy": [{"label_selector": selector}]}, node
    # Ray chooses the node, but can be kept off those that have no CPUs or are to be avoided.
    if not wanted.opaque and _NODE_ID_LABEL not in selector:
        excluded = nodes.keys() - _with_cpus(nodes).keys() - wanted.suitable(nodes).keys()
        if excluded := excluded.union(avoid if wanted.demands and not selector else ()):
            full["label_selector"] = {**selector, _NODE_ID_LABEL: f"!in({','.join(sorted(excluded))})"}
    return full | {"scheduling_strategy": wanted.strategy or "SPREAD"}, ""
