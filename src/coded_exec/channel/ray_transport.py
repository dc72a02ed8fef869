"""The master's end of the Ray transport. Frames travel in actor calls, so it needs no port of its own.

A worker cannot call the master, so its replies come back as the result of a call. For each worker that owes a reply,
the master keeps one call of `exchange` waiting, as in HTTP's long polling. Further calls only deliver frames, and
return at once. Since only one call waits at a time, the replies keep their order.
"""

import itertools
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from ..backend.objects import INLINE_BYTES
from ..backend.primitives import Actor, ObjectRef
from ..buffers import Array
from ..scheduling.broadcast import IN_FRAME
from ..scheduling.job import Task
from .frames import NO_SLOT, Message, StopFrame
from .transport import FinishConnecting, Listener, OutgoingJob


@dataclass(eq=False)
class ActorConnection:
    actor: Actor
    number: int  # It lets the worker ignore calls that were made on an earlier connection.
    calls: int = 0  # made so far. Calls may overtake each other, so each one carries its number.
    listening: bool = False  # whether a call is waiting for replies
    stops: list[Message] = field(default_factory=list)  # to go with the next call


class RayTransport:
    """Implements `Transport`, where the methods are described."""

    name = "ray"
    listener: Listener

    def __init__(self, store: Callable[[Array], ObjectRef], is_up: Callable[[], bool]) -> None:
        """`store` puts an array in the object store, and `is_up` says whether Ray is still running."""
        self._store, self._is_up = store, is_up
        self._peers: dict[int, ActorConnection] = {}  # by worker
        self._unflushed: set[int] = set()  # workers that may need a call, for stops or to wait for replies
        self._posted: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.signing_key = secrets.token_bytes(32)
        self._numbers = itertools.count()  # for connections

    def invite(self, actor: Actor, near: bool) -> tuple[ObjectRef, FinishConnecting[ActorConnection]]:
        return actor.open.remote(next(self._numbers), self.signing_key), lambda result: ActorConnection(
            actor, result()
        )

    def attach(self, worker: int, connection: ActorConnection) -> int:
        self._peers[worker] = connection
        return IN_FRAME

    def drop(self, worker: int) -> None:
        self._peers.pop(worker, None)

    def post(self, action: Callable[[], object]) -> None:
        self._posted.put(action)

    def run(self, outgoing: OutgoingJob, task: Task, delays: Sequence[float]) -> None:
        # Left to itself, Ray would store a copy of a large argument for every call.
        if outgoing.stored is None and outgoing.argument.nbytes > INLINE_BYTES:
            outgoing.stored = self._store(outgoing.argument)
        message = outgoing.job, task.hold, outgoing.frame(task, delays, NO_SLOT, None), None
        self._call(task.worker, [message], outgoing.argument if outgoing.stored is None else outgoing.stored)

    def stop(self, worker: int, job: int, first: int) -> None:
        if peer := self._peers.get(worker):
            peer.stops.append((job, 0.0, StopFrame(first), None))
            self._unflushed.add(worker)

    def flush(self) -> None:
        while self._unflushed:
            peer = self._peers.get(worker := self._unflushed.pop())
            if peer and self.listener.has_open_task(worker) and (peer.stops or not peer.listening):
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
        self._peers.clear()

    def _call(self, worker: int, messages: list[Message], argument: Array | ObjectRef | None) -> None:
        """The argument is kept out of the messages, since Ray resolves only references at the top level of a call."""
        # A call to an actor after Ray has shut down would end the whole process.
        if (peer := self._peers.get(worker)) and self._is_up():
            messages, listen = peer.stops + messages, not peer.listening
            call = peer.actor.exchange.remote(peer.number, peer.calls, messages, argument, listen)
            peer.calls, peer.listening, peer.stops = peer.calls + 1, True, []
            # `ray.wait` would not do here, since it can block while it fetches one large reply over a slow link.
            on_return = partial(self._on_return, worker, peer)
            call.future().add_done_callback(lambda done: self.post(partial(on_return, done)))

    def _on_return(self, worker: int, peer: ActorConnection, done: Future[list[Message] | None]) -> None:
        if self._peers.get(worker) is not peer:
            return
        if done.exception():
            self.drop(worker)
            self.listener.on_disconnected(worker)
        elif (messages := done.result()) is not None:  # This was the call that waited for replies.
            peer.listening = False
            self._unflushed.add(worker)
            self.listener.on_messages(worker, messages)
