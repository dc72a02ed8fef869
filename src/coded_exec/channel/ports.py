"""A worker's end of the channel: `SocketPort` for the direct transport, and `CallPort` for the Ray transport."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Mapping
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Protocol

import numpy as np

from ..buffers import Array, BufferList
from .fast_path import FastPath
from .frames import (
    DTYPES,
    NO_SLOT,
    Frame,
    FrameParser,
    Message,
    Payload,
    RelayedFrame,
    RunFrame,
    SlotsAddress,
    pack,
)
from .handshake import hang_up
from .hub import Hub
from .link import Link
from .slots import Slots

# How many other processes' shared memory a worker keeps open. Without a limit, a dead relay's would never be freed.
MAX_NEIGHBOURS = 4


class Port(Protocol):
    """Any thread may call `close`. The rest is for the worker's loop, and raises OSError on a lost connection."""

    received_at: float = 0.0  # the `perf_counter` at which the latest messages came
    # The worker's loop sets this while times are being injected. The port should then give up the CPU after noting
    # when a message came, so that other workers on the same core can start their clocks too.
    yield_cpu: bool = False
    hub: Hub | None = None  # where large values wait for a chain, if the cluster has chains

    def receive(self, seconds: float | None) -> list[Message]:
        """Returns the messages that come within that time, or without a limit if it is None. There may be none.

        A `RunFrame` comes with its argument as the array, or with None if the argument could not be found.
        """

    def send(self, job: int, seconds: float, frame: Frame, array: Payload = None) -> None:
        """Queues a message for the next `flush`."""

    def flush(self) -> None: ...

    def learn(self, run: RunFrame, argument: Array, reply: Frame, value: Array) -> None:
        """Says that a kernel's `at_once` answered this task. The port may answer repeats of it by itself."""

    def close(self) -> None: ...


class SocketPort(Port):
    def __init__(
        self,
        peer: socket.socket,
        master_slots: SlotsAddress | None,
        held: Mapping[int, object],
        hub: Hub | None,
    ) -> None:
        """`master_slots` is the master's shared memory, if it is on this node. `held` has the kernels, by key."""
        self.hub = hub
        found = Slots.find(master_slots) if master_slots else None
        # A worker that cannot read the master's memory has its own, so that it can be its node's relay.
        self._own = None if found else Slots.create()
        self._others = {found.address: found} if found else {}  # other processes' open slots, oldest first
        # To be reported to the master.
        self.address = slots.address if (slots := found or self._own) else None
        self._link = Link(peer, FrameParser(partial(_slot_of, self._own)))
        self._sockets, self._held, self._fast_path = [peer], held, FastPath(self._link)

    def receive(self, seconds: float | None) -> list[Message]:
        data = b""
        if seconds is None:  # The worker is idle, so tasks may be answered without its loop.
            data = self._fast_path.answer(self._held)
        elif not select.select(self._sockets, (), (), seconds)[0]:  # `poll` would round up to milliseconds.
            return []
        self.received_at = perf_counter()
        if self.yield_cpu:
            os.sched_yield()
        messages = self._link.parser.feed(data) if data else self._link.receive()
        for index, (job, hold, frame, array) in enumerate(messages):
            if type(frame) is RunFrame and frame.slot != NO_SLOT:
                if frame.pulled:
                    array = self._from_hub(job, frame)
                    messages[index] = job, hold, frame, array
                if frame.address:
                    slots = self._others.get(frame.address) or self._open(frame.address)
                    messages[index] = job, hold, frame, _slot_of(slots, frame)
                elif array is not None and array is _slot_of(self._own, frame):
                    # This worker is the relay, and has filled it.
                    self.send(job, 0.0, RelayedFrame())
                    self.flush()
        return messages

    def send(self, job: int, seconds: float, frame: Frame, array: Payload = None) -> None:
        self._link.queue(pack(job, seconds, frame, array))

    def flush(self) -> None:
        while not self._link.flush():
            select.select((), self._sockets, ())

    def learn(self, run: RunFrame, argument: Array, reply: Frame, value: Array) -> None:
        self._fast_path.learn(run, argument, reply, value)

    def close(self) -> None:
        hang_up(self._link.socket)
        if self.hub:
            self.hub.close()

    def _from_hub(self, job: int, frame: RunFrame) -> Array | None:
        """Copies the argument that a chain has brought into the relay's slot. It is gone if the job has ended."""
        if (content := self.hub.argument(job) if self.hub else None) is None:
            return None
        argument = np.ndarray(frame.shape, DTYPES[frame.dtype], content)
        if (slot := _slot_of(self._own, frame)) is None:
            return argument
        slot[...] = argument
        return slot

    def _open(self, address: SlotsAddress) -> Slots | None:
        if slots := Slots.find(address):
            self._others = dict([*self._others.items(), (address, slots)][-MAX_NEIGHBOURS:])
        return slots


def _slot_of(slots: Slots | None, frame: RunFrame) -> Array | None:
    """The frame's slot, viewed as its argument. Returns None if there is no slot, or it cannot be mapped."""
    try:
        return slots.array(frame.slot, frame.dtype, frame.shape) if slots and frame.slot != NO_SLOT else None
    except OSError:
        return None


class CallPort(Port):
    """Passes messages between the worker's loop and Ray's threads, which run the master's calls of `exchange`.

    ray_transport.py describes those calls.
    """

    def __init__(self, number: int) -> None:
        self.number = number  # of the connection
        # Each call's number, messages and argument, in order of arrival. None only wakes `receive`.
        self._calls: SimpleQueue[tuple[int, list[Message], Array | None] | None] = SimpleQueue()
        self._early: dict[int, list[Message]] = {}  # the messages of calls that overtook another, by number
        self._next_call = 0  # the number of the call whose messages are to be delivered next
        self._unflushed: list[Message] = []
        self._replies: SimpleQueue[list[Message]] = SimpleQueue()  # flushed, for the call that waits for them
        self._closed = threading.Event()

    def exchange(self, call: int, sent: list[Message], x: Array | None, listen: bool) -> list[Message] | None:
        """Hands over messages, where `x` is the argument of the task among them. With `listen`, waits for replies."""
        self._calls.put((call, sent, x))
        if not listen:
            return None
        replies = self._replies.get()
        for _ in range(self._replies.qsize()):
            replies += self._replies.get()
        return replies

    def receive(self, seconds: float | None) -> list[Message]:
        messages: list[Message] = []
        with contextlib.suppress(Empty):
            while entry := self._calls.get(timeout=seconds):
                call, sent, argument = entry
                self._early[call] = [(job, hold, frame, argument) for job, hold, frame, _ in sent]
                while self._next_call in self._early:
                    messages += self._early.pop(self._next_call)
                    self._next_call += 1
                seconds = 0  # Take the calls that are here already, but wait for no more.
        self.received_at = perf_counter()
        if self._closed.is_set():
            raise ConnectionError("the master has connected again")
        return messages

    def send(self, job: int, seconds: float, frame: Frame, array: Payload = None) -> None:
        whole = array.joined() if isinstance(array, BufferList) else array
        self._unflushed.append((job, seconds, frame, whole))

    def flush(self) -> None:
        if self._unflushed:
            self._replies.put(self._unflushed)
            self._unflushed = []

    def learn(self, run: RunFrame, argument: Array, reply: Frame, value: Array) -> None:
        """A shortcut would gain nothing next to the cost of an actor call."""

    def close(self) -> None:
        self._closed.set()
        self._calls.put(None)
        self._replies.put([])
