"""Starts and kills Ray actors, for a cluster's workers and an executor's processes alike."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

import ray
from ray.exceptions import ActorUnavailableError, ObjectLostError, RayActorError, RayError, RayTaskError

from .exits import rays_reason, recorded_reason
from .nodes import actors_that_fit, capacities, claimed_resources, current_node, live_nodes, place_actor
from .objects import run_each
from .output import ignore_later_errors
from .primitives import Actor, ActorHandle, ObjectRef
from .private_ray import draining_nodes
from .ray_errors import summarize_error
from .session import require_ray

__all__ = ["ActorUnavailableError", "ObjectLostError", "RayActorError", "RayError", "RayTaskError"]

EXPLAIN_TIMEOUT = 2.0  # seconds for a node to say why an actor died. Its replacement waits for that.

_remote_class: Any = functools.cache(ray.remote)


def default_start_timeout(actors: int) -> float:
    """Seconds to wait for this many to start. Ray starts only a few processes at a time."""
    return 60.0 + 2 * actors


def start_actor(
    kind: type, options: Mapping[str, Any], taken: Iterable[str], avoid: Collection[str]
) -> tuple[Actor, str]:
    """Starts an actor on the node that occurs least in `taken`, and not in `avoid` if there is a choice.

    Returns its handle and that node's id, which is empty if the options leave the choice to Ray.
    """
    require_ray()
    full, node_id = place_actor(options, taken, avoid)
    return _remote_class(kind).options(**full).remote(), node_id


def call_for_two(method: Any, *arguments: object) -> list[ObjectRef]:
    """Calls an actor's method that returns a pair, with a reference for each."""
    return method.options(num_returns=2).remote(*arguments)


def kill_actor(actor: Actor, pid: int) -> None:
    """Never raises: the actor may be dead already, or Ray may be shutting down. `pid` is 0 if it is not known."""
    ignore_later_errors(pid)
    if ray.is_initialized():
        with contextlib.suppress(Exception):
            ray.kill(cast(ActorHandle, actor))


def explain_death(error: BaseException, pid: int, node_id: str, then: Callable[[str], object]) -> None:
    """Gives `then` the cause of an actor's death. That is at once, unless another node must be asked on a thread."""

    def ask() -> None:
        cause = "its process or its node died"
        with contextlib.suppress(Exception):
            if node_id not in live_nodes():
                cause = "its node died"
            else:
                cause = next(run_each(recorded_reason, [(pid,)], EXPLAIN_TIMEOUT, on=[node_id]))[1]
        then(cause)

    if (reason := rays_reason(error)) or not pid or not ray.is_initialized():
        then(reason or summarize_error(error))
    elif node_id == current_node():
        then(recorded_reason(pid))
    else:
        threading.Thread(target=ask, name="coded-exec inquest", daemon=True).start()


def room_for_actors(options: Mapping[str, Any], running: int) -> tuple[int, float]:
    """How many nodes take work, and how many actors with these options fit on them, of which `running` are there.

    A node that is draining takes none.
    """
    nodes, asked = capacities(), claimed_resources(options)
    if nodes.keys() <= draining_nodes():
        return len(nodes), 0
    if not asked:
        return len(nodes), math.inf
    fit = functools.partial(actors_that_fit, asked)
    return len(nodes), min(sum(map(fit, nodes.values())), running + fit(ray.available_resources()))
