"""What a worker computes with: the seam, and the kernel of a coded matrix."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ..buffers import Array, BufferList
from ..channel.frames import RunFrame

# Waits up to that many seconds for the task to be stopped, and says if it has.
StopCheck = Callable[[float], bool]


class Work(Protocol):
    """One task under way."""

    def add(self, place: int) -> bool:
        """Computes the piece at that place, unless it is stopped on the way."""

    def take(self) -> Array | BufferList:
        """The reply for the pieces added since the last. It is sent before the next is added."""


class Kernel(Protocol):
    def at_once(self, run: RunFrame, argument: Array) -> Array | None:
        """The reply to a whole task, if that takes less than planning it would."""

    def start(self, run: RunFrame, argument: Array, stopped: StopCheck, held: Mapping[int, Any]) -> Work:
        """`held` is all that the worker holds, by key."""


class Recipe(Protocol):
    """What the driver sends through Ray, for a worker to hold."""

    def build(self) -> Any: ...
