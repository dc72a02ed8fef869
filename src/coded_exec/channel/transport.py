"""The seam between the master and the two ways of reaching its workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..buffers import Array
from ..scheduling.job import Task
from .frames import Message


@dataclass(eq=False, slots=True)
class OutgoingJob:
    """What all the tasks of a job have in common."""

    job: int
    key: int
    function: int
    argument: Array
    slot: int  # -1 for none
    staged: dict[Any, Any] = field(default_factory=dict)  # the transport's


class Listener(Protocol):
    """Called on the master's thread, from inside `poll`."""

    def on_messages(self, worker: int, messages: Sequence[Message]) -> None: ...

    def on_unlinked(self, worker: int) -> None: ...

    def is_owed(self, worker: int) -> bool:
        """Whether that worker has a task unanswered."""


class Transport(Protocol):
    """`invite` and `post` are for any thread. The rest are the master's, and never block."""

    name: str
    listener: Listener

    def invite(self, actor: Any, near: bool) -> tuple[Any, Callable[[Callable[[], Any]], Any]]:
        """Asks a worker to connect. `near` says that it is on the master's node.

        Returns the call, and a function that takes the call's `result` and gives a connection or a ConnectionError.
        """

    def attach(self, worker: int, connection: Any) -> int:
        """Returns the source from which the worker can read an argument: see scheduling/broadcast.py."""

    def drop(self, worker: int) -> None: ...

    def post(self, action: Callable[[], None]) -> None:
        """Has the master's thread run `action`. It takes no lock, so a finalizer may call it."""

    def run(self, order: OutgoingJob, task: Task, delays: Sequence[float]) -> None: ...

    def stop(self, worker: int, job: int, first: int) -> None: ...

    def flush(self) -> None:
        """Sends what `run` and `stop` have gathered."""

    def poll(self, seconds: float) -> None:
        """Waits up to that long for something to happen, and hands it to the listener."""

    def close(self) -> None: ...
