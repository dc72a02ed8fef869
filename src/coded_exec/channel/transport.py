"""The master's end of the channel: the interface that direct.py and ray_transport.py both implement."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from ..backend.primitives import Actor, ObjectRef
from ..buffers import Array
from ..scheduling.job import Task
from .frames import DTYPE_CODES, Buffer, Message, RunFrame, SlotsAddress

ConnectionT = TypeVar("ConnectionT")
# Completes a connection. It is given a function that returns the worker's answer to the invitation, or raises.
FinishConnecting = Callable[[Callable[[], Any]], ConnectionT]


@dataclass(eq=False, slots=True)
class OutgoingJob:
    """What all the tasks of a job have in common, and what the transport has prepared for them so far."""

    job: int  # the job's number
    key: int  # under which the workers hold the data
    function: int  # the key under which they hold the function, for a sum
    argument: Array
    slot: int  # of shared memory that is reserved for the argument, or NO_SLOT
    keep_from: int  # as in `RunFrame`
    # The direct transport's: packed frames by what the task asks for, and whether the master has filled its slot.
    packed: dict[Hashable, Sequence[Buffer]] = field(default_factory=dict)
    slot_filled: bool = False
    stored: ObjectRef | None = None  # The Ray transport puts a large argument in the object store.

    def frame(self, task: Task, delays: Sequence[float], slot: int, address: SlotsAddress | None) -> RunFrame:
        """The frame that starts one of the job's tasks."""
        dtype, shape, function = DTYPE_CODES[self.argument.dtype], self.argument.shape, self.function
        return RunFrame(
            task.first,
            task.end,
            self.key,
            dtype,
            shape,
            (*delays,),
            slot,
            address,
            function,
            task.carries and task.pulled,
            self.keep_from,
        )


class Listener(Protocol):
    """The master, as a transport sees it. The methods are called on the master's own thread."""

    def on_messages(self, worker: int, messages: Sequence[Message]) -> None: ...

    def on_disconnected(self, worker: int) -> None:
        """The connection to that worker has broken, and has been dropped."""

    def has_open_task(self, worker: int) -> bool:
        """Whether that worker has a task that it has not yet answered."""


class Transport(Protocol[ConnectionT]):
    """Any thread may call `invite` and `post`. The rest are for the master's thread, where only `poll` waits."""

    name: str
    listener: Listener
    signing_key: bytes  # Each worker gets it as it connects. It signs the values that hold pickles.

    def invite(self, actor: Actor, near: bool) -> tuple[ObjectRef, FinishConnecting[ConnectionT]]:
        """Asks a worker to connect. `near` says that it is on the master's node.

        Returns the actor call, and a function to run when that has ended. The function returns the connection to
        pass to `attach`, or raises ConnectionError.
        """

    def attach(self, worker: int, connection: ConnectionT) -> int:
        """Starts to use a connection. Returns the source from which the worker can read a large argument.

        That is `IN_FRAME`, `MASTER` or the worker's own number: see scheduling/broadcast.py.
        """

    def drop(self, worker: int) -> None:
        """Forgets that worker's connection, if it has one. The listener is not told."""

    def post(self, action: Callable[[], object]) -> None:
        """Has the master's thread run `action`, inside `poll`. It takes no lock, so a finalizer may call it."""

    def run(self, outgoing: OutgoingJob, task: Task, delays: Sequence[float]) -> None:
        """Sends a task, by the next `flush` at the latest. `delays` are the injected times, if there are any."""

    def stop(self, worker: int, job: int, first: int) -> None:
        """Tells a worker to stop a task, by the next `flush` at the latest."""

    def flush(self) -> None:
        """Sends what `run` and `stop` have queued."""

    def poll(self, seconds: float) -> None:
        """Waits up to that long for replies, which it hands to the listener, or for posted actions."""

    def close(self) -> None: ...
