"""A cluster's `map` processes: started on demand, kept warm between calls, and killed when they lose."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import ray

from .function_actor import Runner
from .nodes import Identity, placed
from .session import require_ray


@dataclass(eq=False)
class Process:
    slot: int
    actor: Any
    options: dict[str, Any]
    node_id: str  # where it was sent, until `identity` says where it is
    identity: Identity | None = None
    state: Literal["starting", "idle", "busy"] = "starting"
    extra: bool = False  # started on top of the usual supply, to put a copy on another node


class Runners:
    def __init__(self) -> None:
        self.by_slot: dict[int, Process] = {}
        self._actor = ray.remote(Runner)

    def spawn(self, options: dict[str, Any], avoid: str = "") -> Process:
        require_ray()
        full, node_id = placed(
            options, [process.node_id for process in self.by_slot.values()], [avoid] if avoid else []
        )
        slot = next(slot for slot in itertools.count() if slot not in self.by_slot)
        self.by_slot[slot] = Process(
            slot, self._actor.options(**full).remote(), options, node_id, extra=bool(avoid)
        )
        return self.by_slot[slot]

    def has(self, process: Process) -> bool:
        return self.by_slot.get(process.slot) is process

    def kill(self, process: Process) -> None:
        if self.has(process) and ray.is_initialized():
            with contextlib.suppress(Exception):
                ray.kill(process.actor)
            self.by_slot.pop(process.slot, None)

    def close(self) -> None:
        for process in list(self.by_slot.values()):
            self.kill(process)
