"""The Ray transport: frames travel as actor calls, so it needs no port of its own."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ..scheduling.broadcast import IN_FRAME
from ..scheduling.job import Task
from .frames import DTYPE_CODES, Message, RunFrame, StopFrame
from .transport import Listener, OutgoingJob

_INLINE = 100_000  # bytes. Above this, Ray would put a copy of x in the object store for every call.


@dataclass(eq=False)
class ActorConnection:
    """Calls may overtake each other, so they are numbered. One at a time waits for replies, which keeps their order."""

    actor: Any
    number: int
    calls: int = 0
    listening: bool = False
    stops: list[Message] = field(default_factory=list)


class RayTransport:
    name = "ray"
    listener: Listener

    def __init__(self, store: Callable[[Any], Any], is_up: Callable[[], bool]) -> None:
        """A call to an actor after Ray has shut down would end the whole process, hence `is_up`."""
        self._store, self._is_up = store, is_up
        self._links: dict[int, ActorConnection] = {}
        self._unflushed: set[int] = set()
        self._posted: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._numbers = itertools.count()

    def invite(self, actor: Any, near: bool) -> tuple[Any, Callable[[Callable[[], Any]], ActorConnection]]:
        return actor.open.remote(next(self._numbers)), lambda result: ActorConnection(actor, result())

    def attach(self, worker: int, connection: ActorConnection) -> int:
        self._links[worker] = connection
        return IN_FRAME

    def drop(self, worker: int) -> None:
        self._links.pop(worker, None)

    def post(self, action: Callable[[], None]) -> None:
        self._posted.put(action)

    def run(self, order: OutgoingJob, task: Task, delays: Sequence[float]) -> None:
        x = order.argument
        if not order.staged:
            order.staged[IN_FRAME] = self._store(x) if x.nbytes > _INLINE else x
        run = RunFrame(
            task.first,
            task.end,
            order.key,
            DTYPE_CODES[x.dtype],
            x.shape,
            (*delays,),
            function=order.function,
        )
        self._call(task.worker, [(order.job, task.hold, run, None)], order.staged[IN_FRAME])

    def stop(self, worker: int, job: int, first: int) -> None:
        if link := self._links.get(worker):
            link.stops.append((job, 0.0, StopFrame(first), None))
            self._unflushed.add(worker)

    def flush(self) -> None:
        while self._unflushed:
            link = self._links.get(worker := self._unflushed.pop())
            if link and self.listener.is_owed(worker) and (link.stops or not link.listening):
                self._call(worker, [], None)

    def poll(self, seconds: float) -> None:
        try:
            action = self._posted.get(timeout=seconds)
        except Empty:
            return
        action()
        for _ in range(self._posted.qsize()):
            self._posted.get()()

    def close(self) -> None:
        self._links.clear()

    def _call(self, worker: int, frames: list[Message], x: Any) -> None:
        if (link := self._links.get(worker)) and self._is_up():
            listen = not link.listening
            call = link.actor.exchange.remote(link.number, link.calls, link.stops + frames, x, listen)
            link.calls, link.listening, link.stops = link.calls + 1, True, []
            # Not ray.wait, which can block on fetching one large reply over a slow link.
            call.future().add_done_callback(
                lambda done: self.post(partial(self._returned, worker, link, done))
            )

    def _returned(self, worker: int, link: ActorConnection, done: Future[list[Message] | None]) -> None:
        if self._links.get(worker) is not link:
            return
        if done.exception():
            self.drop(worker)
            self.listener.on_unlinked(worker)
        elif (messages := done.result()) is not None:
            link.listening = False
            self._unflushed.add(worker)
            self.listener.on_messages(worker, messages)
