"""What the engine asks of the data that a worker holds. Products and sums each implement these protocols.

The driver sends each worker a `Recipe`, from which it builds a `Kernel`. For each task the kernel starts a `Work`,
which computes one piece at a time, so that the worker can send early pieces and look for a stop in between.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..buffers import Array, BufferList
from ..channel.frames import RunFrame
from ..channel.hub import Span
from ..scheduling.chain_plan import ValueName

# Waits up to that many seconds for the task to be stopped, and says if it has.
StopCheck = Callable[[float], bool]


class Holdings(dict[int, Any]):
    """All that a worker holds, by key: kernels, and sums' functions."""

    signing_key = b""  # from the handshake. It signs the values that hold pickles.


class KeptReply(NamedTuple):
    """A sum's reply whose large arrays are to stay on the worker, for a chain to add."""

    rest: BufferList  # what goes to the master
    contents: dict[ValueName, Array]  # the bytes that stay, for each segment
    spans: list[Span]
    form: bytes


class Work(Protocol):
    """One task under way."""

    def add(self, place: int) -> bool:
        """Computes the piece at that place in the worker's shard. Returns False if it was stopped on the way."""

    def take(self) -> Array | BufferList | KeptReply:
        """The reply for the pieces added since the last. It is sent before the next is added."""


class Kernel(Protocol):
    def at_once(self, run: RunFrame, argument: Array) -> Array | None:
        """The reply to the whole task, if it is so small that going piece by piece would cost more. Else None."""

    def start(self, run: RunFrame, argument: Array, stopped: StopCheck, held: Holdings) -> Work: ...


class Recipe:
    """What the driver sends through Ray, for a worker to hold."""

    def build(self) -> object:
        raise NotImplementedError

    def receipt(self, built: Any) -> object:
        """Runs on the worker, and gives what the driver should know of what was built."""
        return None

    def accept(self, receipt: Any) -> None:
        """Runs on the driver, with a worker's receipt. A `CodedExecError` counts as that worker's failure to load."""
