"""Starts and kills Ray actors, for a cluster's workers and an executor's processes alike."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

import ray
from ray.exceptions import ActorUnavailableError, ObjectLostError, RayActorError, RayError, RayTaskError

from .nodes import actors_that_fit, capacities, claimed_resources, place_actor
from .primitives import Actor, ActorHandle, ObjectRef
from .session import require_ray

__all__ = ["ActorUnavailableError", "ObjectLostError", "RayActorError", "RayError", "RayTaskError"]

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


def kill_actor(actor: Actor) -> None:
    """Never raises: the actor may be dead already, or Ray may be shutting down."""
    if ray.is_initialized():
        with contextlib.suppress(Exception):
            ray.kill(cast(ActorHandle, actor))


def room_for_actors(options: Mapping[str, Any], running: int) -> tuple[int, float]:
    """How many nodes take work, and how many actors with these options fit on them, of which `running` are there."""
    nodes, asked = capacities(), claimed_resources(options)
    if not asked:
        return len(nodes), math.inf
    fit = functools.partial(actors_that_fit, asked)
    return len(nodes), min(sum(map(fit, nodes.values())), running + fit(ray.available_resources()))
