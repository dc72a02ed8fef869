"""The few Ray calls that other packages make directly, on the driver and on workers alike."""

from typing import Any, Protocol

import ray
from ray import ObjectRef, cloudpickle
from ray.actor import ActorHandle

__all__ = [
    "Actor",
    "ActorHandle",
    "ObjectRef",
    "cloudpickle",
    "fetch",
    "is_up",
    "node_address",
    "runtime_context",
]

# These are Ray's own functions and not wrappers, since some of them run for every call of a user's function.
fetch: Any = ray.get
is_up = ray.is_initialized
node_address = ray.util.get_node_ip_address
runtime_context = ray.get_runtime_context


class ActorMethod(Protocol):
    def remote(self, *arguments: object) -> ObjectRef: ...


class Actor(Protocol):
    """The handle of one of our actors, for annotations. Ray's own type for it knows none of the actor's methods."""

    def __getattr__(self, name: str) -> ActorMethod: ...
