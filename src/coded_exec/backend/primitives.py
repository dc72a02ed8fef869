"""The few Ray calls that other packages make directly, on the driver and on workers alike."""

from typing import Any

import ray
from ray import ObjectRef, cloudpickle
from ray.actor import ActorHandle

__all__ = ["ActorHandle", "ObjectRef", "cloudpickle", "fetch", "is_up", "node_address", "runtime_context"]

# These are Ray's own functions and not wrappers, since some of them run for every call of a user's function.
fetch: Any = ray.get
is_up = ray.is_initialized
node_address = ray.util.get_node_ip_address
runtime_context = ray.get_runtime_context
