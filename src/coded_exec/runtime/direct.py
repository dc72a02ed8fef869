"""The direct transport: one socket to each worker, beside Ray, whose calls cost about a millisecond each."""

import contextlib
import selectors
import socket
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import ray

from ..errors import CodedExecError
from .handshake import PATIENCE, Door
from .messages import STOP, TASK
from .shared_vector import WORTHWHILE, SharedVector
from .transport import Listener, Task
from .wire import Buffer, Link, pack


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
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)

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
        for key, events in self._selector.select(seconds):
            worker = key.data
            if worker is None:
                rung = True
                continue
            link = self._links[worker]
            try:
                if events & selectors.EVENT_WRITE and link.send():
                    self._selector.modify(link.socket, selectors.EVENT_READ, worker)
                frames = link.receive() if events & selectors.EVENT_READ else ()
            except OSError:
                self._drop(worker)
                continue
            for frame in frames:
                self.listener.on_reply(worker, frame.job, frame.kind, frame.chunk, frame.array)
        if rung:
            self._bell.recv(4096)
            while self._posted:
                self._posted.popleft()()

    def close(self) -> None:
        self._door.close()
        for link in self._links.values():
            link.socket.close()
        for resource in (self._selector, self._bell, self._ring, self._shared):
            if resource:
                resource.close()

    def _write(self, worker: int, buffers: Sequence[Buffer]) -> None:
        link = self._links[worker]
        # A broken socket is also readable, so `poll` finds it and drops it.
        with contextlib.suppress(OSError):
            if not link.send(buffers):
                self._selector.modify(link.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, worker)

    def _attach(self, worker: int, link: Link, sharing: bool) -> None:
        self._drop(worker)
        self._links[worker] = link
        if sharing:
            self._sharing.add(worker)
        self._selector.register(link.socket, selectors.EVENT_READ, worker)
        self.listener.on_link(worker, True)

    def _drop(self, worker: int) -> None:
        if link := self._links.pop(worker, None):
            self._sharing.discard(worker)
            self._selector.unregister(link.socket)
            link.socket.close()
            self.listener.on_link(worker, False)
