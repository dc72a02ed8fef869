"""The worker: a Ray actor that keeps shards, and answers tasks from either transport."""

import contextlib
import select
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from ..channel.handshake import Invitation, dial
from ..channel.messages import LAST, PIECE, STOPPED, TASK, Reply, answer
from ..channel.shared_vector import Place, SharedVector
from ..channel.wire import Array, Frame, Link, pack
from ..codes.shard import Shard, assemble

THREADS = 7  # watch, a load, and two tasks in flight with their stops


class Worker:
    def __init__(self) -> None:
        self._shards: dict[int, Shard] = {}
        self._stale = threading.Condition()
        self._stale_below = 0
        self._answers: dict[int, Iterator[Reply]] = {}

    def call(self, function: Any) -> Any:
        return function()

    def watch(self) -> None:
        """Never returns, so the call fails as soon as Ray knows that this actor is dead."""
        threading.Event().wait()

    def load(self, matrix: int, parts: "list[ray.ObjectRef[Any]]") -> None:
        self._shards[matrix] = assemble(ray.get(parts))

    def unload(self, matrix: int) -> None:
        self._shards.pop(matrix, None)

    def connect(self, invitation: Invitation, place: Place | None) -> bool:
        """Opens the direct channel, and says whether the master's shared memory is within reach."""
        link, shared = Link(dial(invitation)), SharedVector.find(place)
        threading.Thread(target=_serve, args=(link, self._shards, shared), daemon=True).start()
        return shared is not None

    def start(self, job: int, matrix: int, x: Array, chunks: int, delays: Sequence[float]) -> Reply:
        """A task on the Ray transport. Calls may overtake each other, so the job's number decides."""

        def stopped(seconds: float) -> bool:
            with self._stale:
                return self._stale.wait_for(lambda: job < self._stale_below, seconds)

        self.stop(job - 1)
        if stopped(0):
            return STOPPED, 0, None
        self._answers[job] = answer(self._shards, matrix, x, chunks, delays, time.monotonic(), stopped)
        return self.resume(job)

    def resume(self, job: int) -> Reply:
        replies = self._answers.pop(job)
        reply = next(replies)
        if reply[0] == PIECE:
            self._answers[job] = replies
        return reply

    def stop(self, job: int) -> None:
        with self._stale:
            self._stale_below = max(self._stale_below, job + 1)
            self._stale.notify_all()


def _serve(link: Link, shards: dict[int, Shard], shared: SharedVector | None) -> None:
    """Answers tasks from the direct channel until it closes."""
    inbox: deque[Frame] = deque()
    sockets, readable = [link.socket], select.poll()
    readable.register(link.socket, select.POLLIN)

    def stopped(seconds: float) -> bool:
        # Whatever follows a task on the channel is its stop or a newer task.
        return bool(inbox or select.select(sockets, (), (), seconds)[0])

    def reply(job: int, kind: int, chunk: int, value: Array | None) -> None:
        sent = link.send(pack(kind, job, chunk, value))
        while not sent:
            select.select((), sockets, ())
            sent = link.send()

    with contextlib.suppress(OSError), link.socket:
        while True:
            while not inbox:
                readable.poll()
                arrived = time.monotonic()
                inbox += link.receive()
            kind, job, matrix, chunks, delays, x = inbox.popleft()
            if kind != TASK:
                continue
            if isinstance(x, tuple):
                x = shared.array(*x) if shared else None
            if x is None or inbox:
                reply(job, STOPPED, 0, None)
            elif not delays and (shard := shards.get(matrix)) and (value := shard.at_once(x)) is not None:
                reply(job, LAST, 0, value)  # a worker wakes with cold caches, so every line here counts
            else:
                for answered in answer(shards, matrix, x, chunks, delays, arrived, stopped):
                    reply(job, *answered)
