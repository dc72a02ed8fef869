"""The master's end of the direct transport: one socket to each worker, all polled by the master's thread."""

import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from select import POLLIN, POLLOUT
from typing import Any, NamedTuple

import numpy as np

from ..backend.primitives import Actor, ObjectRef
from ..buffers import Array
from ..errors import CodedExecError
from ..scheduling.broadcast import IN_FRAME, MASTER
from ..scheduling.chain import AskProgress, FreeValues, Route
from ..scheduling.chain_plan import ARGUMENT
from ..scheduling.job import Task
from .frames import (
    DTYPE_CODES,
    NO_SLOT,
    AskFrame,
    Frame,
    FreeFrame,
    HubAddress,
    ProgressFrame,
    RouteFrame,
    SlotsAddress,
    StopFrame,
    pack,
)
from .handshake import HANDSHAKE_TIMEOUT, MAX_STRANGERS, Acceptor, dial
from .hub import Hub
from .link import Link
from .slots import Slots
from .transport import FinishConnecting, Listener, OutgoingJob

# The two pollers have the same interface, except that epoll counts in seconds and poll in milliseconds. Using them
# through the `selectors` module would add a tenth to the time of a small job.
_Poller, _POLL_UNITS_PER_SECOND = (select.epoll, 1) if hasattr(select, "epoll") else (select.poll, 1000)
CHECK_INTERVAL = 0.5  # seconds between two checks for connections that have gone silent


class SocketConnection(NamedTuple):
    link: Link
    # The master's shared memory if the worker can read that, or else the worker's own. None if it has neither.
    address: SlotsAddress | None
    hub: tuple[Link, HubAddress] | None  # the link to the worker's hub, and where that listens


# What a worker answers to its invitations: its shared memory and its hub's address, or why it could not connect.
WorkerAnswer = tuple[SlotsAddress | None, HubAddress | None] | str


class DirectTransport:
    """Implements `Transport`, where the methods are described."""

    name = "direct"
    listener: Listener

    def __init__(self, workers: int, host: str, port: int, silence: float, hubs: bool) -> None:
        """A connection whose other end has acknowledged nothing for `silence` seconds is reported as broken.

        With `hubs`, the master and each worker get one, so that large values can take a chain.
        """
        try:
            self._acceptor = Acceptor(host, port, room=workers + MAX_STRANGERS, silence=silence)
        except OSError as error:
            raise CodedExecError(
                f"the direct channel cannot listen on {host}:{port}: {error.strerror}. "
                'Choose another port=, or use transport="ray".'
            ) from None
        self.signing_key = self._acceptor.signing_key
        self._slots = Slots.create()  # for arguments, if this system can share memory
        self._hub: Hub | None = None
        self._hub_addresses: dict[int, HubAddress] = {MASTER: (host, self._acceptor.port)}
        if hubs:
            # The master's hub only gives the argument and takes the total, so it is never asked to add.
            self._hub = Hub(lambda address: dial(own.for_hub(*address)), np.add, self._post_progress)
            own = self._acceptor.admit_hubs(self._hub.serve)
        # These three are keyed by worker. The link to a worker's hub has the key `~worker`.
        self._links: dict[int, Link] = {}
        self._addresses: dict[int, SlotsAddress | None] = {}  # as in `SocketConnection`
        self._unflushed: dict[int, Link] = {}  # those with frames queued since the last `flush`
        self._by_descriptor: dict[int, tuple[int, Link]] = {}  # the worker and link of each polled socket
        self._posted: deque[Callable[[], object]] = deque()
        # Another thread wakes the master's from `poll` by writing a byte to this pair of sockets.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._poller: Any = _Poller()
        self._poller.register(self._wakeup_reader, POLLIN)
        self._silence, self._next_check = silence, 0.0  # The second is a time on the monotonic clock.

    def invite(self, actor: Actor, near: bool) -> tuple[ObjectRef, FinishConnecting[SocketConnection]]:
        admitted: list[SimpleQueue[socket.socket]] = [SimpleQueue() for _ in range(2 if self._hub else 1)]
        invitations = [self._acceptor.invite(queue.put, near) for queue in admitted]

        def finish(result: Callable[[], WorkerAnswer]) -> SocketConnection:
            try:
                if not isinstance(answer := result(), str):
                    link, *others = (Link(queue.get(timeout=HANDSHAKE_TIMEOUT)) for queue in admitted)
                    return SocketConnection(link, answer[0], (others[0], answer[1]) if answer[1] else None)
            except Empty:
                answer = "no answer"
            finally:
                for invitation in invitations:
                    self._acceptor.withdraw(invitation)
            raise ConnectionError(
                f"it cannot reach the master at {self._acceptor.host}:{self._acceptor.port} ({answer}). Open that "
                'port to the workers, choose an open one with port=, or use transport="ray".'
            )

        address = self._slots.address if near and self._slots else None
        return actor.connect.remote(address, *invitations), finish

    def attach(self, worker: int, connection: SocketConnection) -> int:
        self.drop(worker)
        links = {worker: connection.link}
        if connection.hub:
            links[~worker], self._hub_addresses[worker] = connection.hub
        self._links.update(links)
        for link in links.values():
            self._by_descriptor[link.socket.fileno()] = worker, link
            self._poller.register(link.socket, POLLIN)
        address = self._addresses[worker] = connection.address
        if address is None:
            return IN_FRAME
        return MASTER if self._slots and address == self._slots.address else worker

    def drop(self, worker: int) -> None:
        for key in worker, ~worker:
            if link := self._links.pop(key, None):
                self._unflushed.pop(key, None)
                del self._by_descriptor[link.socket.fileno()]
                self._poller.unregister(link.socket)
                link.socket.close()

    def post(self, action: Callable[[], object]) -> None:
        self._posted.append(action)
        try:  # noqa: SIM105 (`contextlib.suppress` is slower, and this runs for every job)
            self._wakeup_writer.send(b"!")
        except OSError:
            pass  # Either the socket is full of wake-ups already, or the cluster is closed.

    def run(self, outgoing: OutgoingJob, task: Task, delays: Sequence[float]) -> None:
        # Unless times are injected, most workers of a job get the same bytes, so those are packed only once.
        request = task.first, task.end, task.hold, task.source, task.carries, task.pulled
        if delays or (buffers := outgoing.packed.get(request)) is None:
            address = None if task.source == IN_FRAME else self._share_argument(outgoing, task)
            slot = outgoing.slot if address or task.carries else NO_SLOT
            frame = outgoing.frame(task, delays, slot, address)
            argument = None if address or frame.pulled else outgoing.argument
            buffers = outgoing.packed[request] = pack(outgoing.job, task.hold, frame, argument)
        if link := self._links.get(task.worker):
            link.queue(buffers)
            self._unflushed[task.worker] = link

    def stop(self, worker: int, job: int, first: int) -> None:
        if link := self._links.get(worker):
            link.queue(pack(job, 0.0, StopFrame(first)))
            self._unflushed[worker] = link

    def route(self, outgoing: OutgoingJob, route: Route) -> None:
        """Passes on a chain's order for this job."""
        assert self._hub
        if route.origins.get(ARGUMENT) == MASTER:
            self._hub.keep(outgoing.job, ARGUMENT, outgoing.argument.reshape(-1).view(np.uint8))
        origins = route.origins.items()
        pulls = [(name, self._hub_addresses[origin]) for name, origin in origins if isinstance(origin, int)]
        adds = [(name, origin) for name, origin in origins if not isinstance(origin, int)]
        self._tell_hub(route.worker, outgoing.job, RouteFrame(route.size, route.offset, pulls, adds))

    def order(self, order: AskProgress | FreeValues) -> None:
        self._tell_hub(order.worker, order.job_id, AskFrame() if type(order) is AskProgress else FreeFrame())

    def flush(self) -> None:
        for link in self._unflushed.values():
            try:
                if not link.flush():  # `poll` sends the rest when the socket has room.
                    self._poller.modify(link.socket, POLLIN | POLLOUT)
            except OSError:
                pass  # A broken socket is also readable, so `poll` will find it and drop it.
        self._unflushed.clear()

    def poll(self, seconds: float) -> None:
        woken, on_messages = False, self.listener.on_messages
        for descriptor, events in self._poller.poll(seconds * _POLL_UNITS_PER_SECOND):
            if descriptor not in self._by_descriptor:
                woken = woken or descriptor == self._wakeup_reader.fileno()  # or else it was dropped just now
                continue
            worker, link = self._by_descriptor[descriptor]
            try:
                if events & POLLOUT and link.flush():
                    self._poller.modify(descriptor, POLLIN)
                messages = link.receive() if events != POLLOUT else ()
            except OSError:
                self._report_broken(worker)
                continue
            on_messages(worker, messages)
        if woken:
            self._wakeup_reader.recv(4096)
        # This does not depend on the wake-up, since a Ctrl-C may interrupt `post` before it has sent one.
        while self._posted:
            self._posted.popleft()()
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + CHECK_INTERVAL
            for worker, link in list(self._by_descriptor.values()):
                if worker in self._links and link.is_unresponsive(self._silence):
                    self._report_broken(worker)

    def close(self) -> None:
        self._acceptor.close()
        if self._hub:
            self._hub.close()
        for link in self._links.values():
            link.socket.close()
        for resource in (self._poller, self._wakeup_reader, self._wakeup_writer, self._slots):
            if resource is not None and hasattr(resource, "close"):  # `select.poll` has nothing to close.
                resource.close()

    def _tell_hub(self, worker: int, job: int, frame: Frame) -> None:
        if worker == MASTER and self._hub:
            self._hub.obey(job, frame)
        elif link := self._links.get(~worker):
            link.queue(pack(job, 0.0, frame))
            self._unflushed[~worker] = link

    def _post_progress(self, job: int, frame: ProgressFrame, total: Array | None) -> None:
        self.post(lambda: self.listener.on_messages(MASTER, [(job, 0.0, frame, total)]))

    def _share_argument(self, outgoing: OutgoingJob, task: Task) -> SlotsAddress | None:
        """Returns the shared memory in which the task will find its argument, or None if the socket must carry it."""
        if task.source != MASTER or not self._slots:
            return None if task.carries else self._addresses[task.source]
        if not outgoing.slot_filled:
            argument = outgoing.argument
            try:
                self._slots.array(outgoing.slot, DTYPE_CODES[argument.dtype], argument.shape)[...] = argument
            except OSError:
                return None
            outgoing.slot_filled = True
        return self._slots.address

    def _report_broken(self, worker: int) -> None:
        self.drop(worker)
        self.listener.on_disconnected(worker)
