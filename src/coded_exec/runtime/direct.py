"""The direct transport: one socket to each worker, beside Ray, whose calls cost about a millisecond each."""

import contextlib
import select
import socket
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from select import POLLIN, POLLOUT
from typing import Any

import ray

from ..channel.handshake import PATIENCE, Door
from ..channel.messages import STOP, TASK
from ..channel.shared_vector import WORTHWHILE, SharedVector
from ..channel.wire import Buffer, Link, pack
from ..errors import CodedExecError
from .transport import Listener, Task

# Both have one interface, but for the unit of time. `selectors` would add a tenth to a small job.
_Poller, _POLL_UNIT = (select.epoll, 1) if hasattr(select, "epoll") else (select.poll, 1000)


class DirectTransport:
    name = "direct"
    listener: Listener
    _task: Task

    def __init__(self, workers: int, port: int) -> None:
        host = ray.util.get_node_ip_address()
        try:
            self._door = Door(host, port, room=workers + 64)
        except OSError as error:
            raise CodedExecError(
                f"the direct channel cannot listen on {host}:{port}: {error.strerror}. "
                'Choose another port=, or use transport="ray".'
            ) from None
        self._shared = SharedVector.create()
        self._in_shared = False
        self._frames: dict[bool, Sequence[Buffer]] = {}
        self._sharing: set[int] = set()
        self._links: dict[int, Link] = {}
        self._posted: deque[Callable[[], None]] = deque()
        self._bell, self._ring = socket.socketpair()
        self._ring.setblocking(False)
        self._by_descriptor: dict[int, tuple[int, Link]] = {}
        self._poller: Any = _Poller()
        self._poller.register(self._bell, POLLIN)

    def connect(self, worker: int, actor: Any, result: Callable[[Any], Any]) -> None:
        admitted: SimpleQueue[socket.socket] = SimpleQueue()
        invitation = self._door.invite(admitted.put)
        try:
            sharing = result(actor.connect.remote(invitation, self._shared and self._shared.place))
            link = Link(admitted.get(timeout=PATIENCE))
        except (ray.exceptions.RayTaskError, Empty) as error:
            raise CodedExecError(
                f"it cannot reach the master at {invitation.host}:{invitation.port} "
                f"({getattr(error, 'cause', 'no answer')}). Open that port to the workers, choose an open one "
                'with port=, or use transport="ray".'
            ) from None
        finally:
            self._door.withdraw(invitation)
        self.post(partial(self._attach, worker, link, sharing))

    def disconnect(self, worker: int) -> None:
        self.post(partial(self._drop, worker))

    def post(self, action: Callable[[], None]) -> None:
        self._posted.append(action)
        with contextlib.suppress(OSError):  # it is ringing already, or the cluster is closed
            self._ring.send(b"!")

    def stage(self, task: Task) -> None:
        self._task, self._frames = task, {}
        self._in_shared = False
        if task.x.nbytes >= WORTHWHILE and self._shared and self._sharing:
            with contextlib.suppress(OSError):  # the sockets can still carry it
                self._shared.array(task.x.shape, task.x.dtype)[...] = task.x
                self._in_shared = True

    def send(self, worker: int, delays: Sequence[float]) -> None:
        body, task = not (self._in_shared and worker in self._sharing), self._task
        if delays or body not in self._frames:  # without injection, all workers get the same bytes
            self._frames[body] = pack(TASK, task.job, task.chunks, task.x, task.matrix, delays, body)
        self._write(worker, self._frames[body])

    def stop(self, worker: int, job: int) -> None:
        self._write(worker, pack(STOP, job))

    def poll(self, seconds: float) -> None:
        rung = False
        for descriptor, events in self._poller.poll(seconds * _POLL_UNIT):
            if descriptor not in self._by_descriptor:
                rung = True
                continue
            worker, link = self._by_descriptor[descriptor]
            try:
                if events & POLLOUT and link.send():
                    self._poller.modify(descriptor, POLLIN)
                frames = link.receive() if events != POLLOUT else ()
            except OSError:
                self._drop(worker)
                continue
            for kind, job, _, chunk, _, value in frames:
                self.listener.on_reply(worker, job, kind, chunk, None if isinstance(value, tuple) else value)
        if rung:
            self._bell.recv(4096)
            while self._posted:
                self._posted.popleft()()

    def close(self) -> None:
        self._door.close()
        for link in self._links.values():
            link.socket.close()
        for resource in (self._poller, self._bell, self._ring, self._shared):
            if resource is not None and hasattr(resource, "close"):
                resource.close()

    def _write(self, worker: int, buffers: Sequence[Buffer]) -> None:
        link = self._links[worker]
        try:
            if not link.send(buffers):
                self._poller.modify(link.socket, POLLIN | POLLOUT)
        except OSError:
            pass  # a broken socket is also readable, so `poll` finds it and drops it

    def _attach(self, worker: int, link: Link, sharing: bool) -> None:
        self._drop(worker)
        self._links[worker] = link
        if sharing:
            self._sharing.add(worker)
        self._by_descriptor[link.socket.fileno()] = worker, link
        self._poller.register(link.socket, POLLIN)
        self.listener.on_link(worker, True)

    def _drop(self, worker: int) -> None:
        if link := self._links.pop(worker, None):
            self._sharing.discard(worker)
            del self._by_descriptor[link.socket.fileno()]
            self._poller.unregister(link.socket)
            link.socket.close()
            self.listener.on_link(worker, False)
