"""The direct transport: one socket to each worker, beside Ray, whose calls cost about a millisecond each."""

import contextlib
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from select import POLLIN, POLLOUT
from typing import Any, NamedTuple

from ..errors import CodedExecError
from ..scheduling.broadcast import IN_FRAME, MASTER
from ..scheduling.job import Task
from .frames import DTYPE_CODES, Buffer, RunFrame, SlotsAddress, StopFrame, pack
from .handshake import PATIENCE, Acceptor
from .link import Link
from .slots import Slots
from .transport import Listener, OutgoingJob

# Both have one interface, but for the unit of time. `selectors` would add a tenth to a small job.
_Poller, _POLL_UNIT = (select.epoll, 1) if hasattr(select, "epoll") else (select.poll, 1000)


class SocketConnection(NamedTuple):
    link: Link
    place: SlotsAddress | None  # the master's memory if the worker can read it, or else the worker's own


class DirectTransport:
    name = "direct"
    listener: Listener

    def __init__(self, workers: int, host: str, port: int, silence: float) -> None:
        """A connection that has been silent for `silence` seconds is dropped, and so made again."""
        try:
            self._acceptor = Acceptor(host, port, room=workers + 64, silence=silence)
        except OSError as error:
            raise CodedExecError(
                f"the direct channel cannot listen on {host}:{port}: {error.strerror}. "
                'Choose another port=, or use transport="ray".'
            ) from None
        self._slots = Slots.create()
        self._links: dict[int, Link] = {}
        self._places: dict[int, SlotsAddress | None] = {}
        self._unflushed: dict[int, Link] = {}
        self._posted: deque[Callable[[], None]] = deque()
        self._bell, self._ring = socket.socketpair()
        self._ring.setblocking(False)
        self._by_descriptor: dict[int, tuple[int, Link]] = {}
        self._poller: Any = _Poller()
        self._poller.register(self._bell, POLLIN)
        self._silence, self._look_at = silence, 0.0

    def invite(self, actor: Any, near: bool) -> tuple[Any, Callable[[Callable[[], Any]], SocketConnection]]:
        admitted: SimpleQueue[socket.socket] = SimpleQueue()
        invitation = self._acceptor.invite(admitted.put, near)

        def connection(result: Callable[[], SlotsAddress | str | None]) -> SocketConnection:
            try:
                if not isinstance(answer := result(), str):
                    return SocketConnection(Link(admitted.get(timeout=PATIENCE)), answer)
            except Empty:
                answer = "no answer"
            finally:
                self._acceptor.withdraw(invitation)
            raise ConnectionError(
                f"it cannot reach the master at {invitation.host}:{invitation.port} ({answer}). Open that port "
                'to the workers, choose an open one with port=, or use transport="ray".'
            )

        return actor.connect.remote(
            invitation, self._slots.place if near and self._slots else None
        ), connection

    def attach(self, worker: int, connection: SocketConnection) -> int:
        self.drop(worker)
        link, place = self._links[worker], self._places[worker] = connection
        self._by_descriptor[link.socket.fileno()] = worker, link
        self._poller.register(link.socket, POLLIN)
        return IN_FRAME if place is None else MASTER if self._slots and place == self._slots.place else worker

    def drop(self, worker: int) -> None:
        if link := self._links.pop(worker, None):
            self._unflushed.pop(worker, None)
            del self._by_descriptor[link.socket.fileno()]
            self._poller.unregister(link.socket)
            link.socket.close()

    def post(self, action: Callable[[], None]) -> None:
        self._posted.append(action)
        try:  # noqa: SIM105
            self._ring.send(b"!")
        except OSError:
            pass  # it is ringing already, or the cluster is closed

    def run(self, order: OutgoingJob, task: Task, delays: Sequence[float]) -> None:
        # Without injection, most workers get the same bytes.
        kind = task.first, task.end, task.hold, task.source, task.carries
        if delays or (buffers := order.staged.get(kind)) is None:
            buffers = order.staged[kind] = self._pack(order, task, delays)
        if link := self._links.get(task.worker):
            link.queue(buffers)
            self._unflushed[task.worker] = link

    def stop(self, worker: int, job: int, first: int) -> None:
        if link := self._links.get(worker):
            link.queue(pack(job, 0.0, StopFrame(first)))
            self._unflushed[worker] = link

    def flush(self) -> None:
        for link in self._unflushed.values():
            try:
                if not link.flush():
                    self._poller.modify(link.socket, POLLIN | POLLOUT)
            except OSError:
                pass  # a broken socket is also readable, so `poll` finds it and drops it
        self._unflushed.clear()

    def poll(self, seconds: float) -> None:
        rung, on_messages = False, self.listener.on_messages
        for descriptor, events in self._poller.poll(seconds * _POLL_UNIT):
            if descriptor not in self._by_descriptor:
                rung = True
                continue
            worker, link = self._by_descriptor[descriptor]
            try:
                if events & POLLOUT and link.flush():
                    self._poller.modify(descriptor, POLLIN)
                messages = link.receive() if events != POLLOUT else ()
            except OSError:
                self._lose(worker)
                continue
            on_messages(worker, messages)
        if rung:
            self._bell.recv(4096)
        while self._posted:  # rung or not, since a Ctrl-C may land between posting and ringing
            self._posted.popleft()()
        if (now := time.monotonic()) >= self._look_at:
            self._look_at = now + 0.5
            for worker in [worker for worker, link in self._links.items() if link.is_cut(self._silence)]:
                self._lose(worker)

    def close(self) -> None:
        self._acceptor.close()
        for link in self._links.values():
            link.socket.close()
        for resource in (self._poller, self._bell, self._ring, self._slots):
            if resource is not None and hasattr(resource, "close"):
                resource.close()

    def _pack(self, order: OutgoingJob, task: Task, delays: Sequence[float]) -> Sequence[Buffer]:
        x, source = order.argument, task.source
        dtype, slot, place = DTYPE_CODES[x.dtype], order.slot if task.carries else -1, None
        if source == MASTER and self._slots:
            with contextlib.suppress(OSError):  # the socket can still carry it
                if MASTER not in order.staged:
                    self._slots.array(order.slot, dtype, x.shape)[...] = x
                    order.staged[MASTER] = True
                slot, place = order.slot, self._slots.place
        elif source != IN_FRAME and not task.carries:
            slot, place = order.slot, self._places[source]
        frame = RunFrame(
            task.first, task.end, order.key, dtype, x.shape, (*delays,), slot, place, order.function
        )
        return pack(order.job, task.hold, frame, None if place else x)

    def _lose(self, worker: int) -> None:
        self.drop(worker)
        self.listener.on_unlinked(worker)
