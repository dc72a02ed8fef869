"""The seam between the master and the two ways of reaching its workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..channel.wire import Array


@dataclass(frozen=True)
class Task:
    """What is the same for all workers in a job."""

    job: int
    matrix: int
    x: Array
    chunks: int


class Listener(Protocol):
    """Called on the master's thread, from inside `poll`."""

    def on_link(self, worker: int, up: bool) -> None: ...

    def on_reply(self, worker: int, job: int, kind: int, chunk: int, value: Array | None) -> None: ...


class Transport(Protocol):
    """`connect`, `disconnect` and `post` are for any thread. The rest are the master's, and never block."""

    name: str
    listener: Listener

    def connect(self, worker: int, actor: Any, result: Callable[[Any], Any]) -> None:
        """Links a worker, or raises CodedExecError. `result(ref)` waits for a call to the actor."""

    def disconnect(self, worker: int) -> None: ...

    def post(self, action: Callable[[], None]) -> None:
        """Has the master's thread run `action`. It takes no lock, so a finalizer may call it."""

    def stage(self, task: Task) -> None:
        """Makes this the task that `send` sends, or raises CodedExecError."""

    def send(self, worker: int, delays: Sequence[float]) -> None: ...

    def stop(self, worker: int, job: int) -> None: ...

    def poll(self, seconds: float) -> None:
        """Waits up to that long for something to happen, and hands it to the listener."""

    def close(self) -> None: ...
