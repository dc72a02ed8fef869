"""A worker's end of each transport."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Mapping
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from ..buffers import Array, BufferList
from .fast_path import FastPath
from .frames import DTYPES, Frame, FrameParser, Message, RelayedFrame, RunFrame, SlotsAddress, pack
from .link import Link
from .slots import Slots

MAX_NEIGHBOURS = 4  # whose memory stays mapped. A dead one's would otherwise never be freed.


class Port(Protocol):
    """All but `close` are for the serving thread, and raise OSError once the connection has gone."""

    woke: float  # when the latest messages came
    polite: bool  # times are being injected, so other workers should get to start their clocks first

    def receive(self, seconds: float | None) -> list[Message]:
        """What comes within that time. A `RunFrame` has no array if its argument could not be found."""

    def send(
        self, job: int, seconds: float, frame: Frame, array: Array | BufferList | None = None
    ) -> None: ...

    def flush(self) -> None: ...

    def learn(self, run: RunFrame, argument: Array, reply: Frame, value: Array) -> None:
        """This task was answered at once. The port may answer its like by itself."""

    def close(self) -> None: ...


class SocketPort:
    woke, polite = 0.0, False

    def __init__(
        self, connected: socket.socket, masters: SlotsAddress | None, held: Mapping[int, Any]
    ) -> None:
        found = Slots.find(masters)
        self._own = None if found else Slots.create()  # to relay from
        self._others = {found.place: found} if found else {}
        self.place = masters if found else self._own.place if self._own else None
        self._link = Link(connected, FrameParser(self._allocate))
        self._sockets, self._held, self._repeats = [connected], held, FastPath(self._link)

    def receive(self, seconds: float | None) -> list[Message]:
        data = b""
        if seconds is None:
            data = self._repeats.answer(self._held)
        elif not select.select(self._sockets, (), (), seconds)[0]:  # poll would round up to milliseconds
            return []
        self.woke = perf_counter()
        if self.polite:
            os.sched_yield()
        messages = self._link.parser.feed(data) if data else self._link.receive()
        for index, (job, hold, frame, array) in enumerate(messages):
            if type(frame) is RunFrame and frame.slot >= 0:
                if frame.place:
                    messages[index] = job, hold, frame, self._find(frame.place, frame)
                elif array is self._slot(frame):
                    self.send(job, 0.0, RelayedFrame())
                    self.flush()
        return messages

    def send(self, job: int, seconds: float, frame: Frame, array: Array | BufferList | None = None) -> None:
        self._link.queue(pack(job, seconds, frame, array))

    def flush(self) -> None:
        while not self._link.flush():
            select.select((), self._sockets, ())

    def learn(self, run: RunFrame, argument: Array, reply: Frame, value: Array) -> None:
        self._repeats.learn(run, argument, reply, value)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)

    def _allocate(self, frame: RunFrame) -> Array:
        slot = self._slot(frame) if frame.slot >= 0 else None
        return np.empty(frame.shape, DTYPES[frame.dtype]) if slot is None else slot

    def _slot(self, frame: RunFrame) -> Array | None:
        with contextlib.suppress(OSError):
            return self._own.array(frame.slot, frame.dtype, frame.shape) if self._own else None
        return None

    def _find(self, place: SlotsAddress, frame: RunFrame) -> Array | None:
        if (slots := self._others.get(place)) is None:
            if (slots := Slots.find(place)) is None:
                return None
            self._others = dict([*self._others.items(), (place, slots)][-MAX_NEIGHBOURS:])
        try:
            return slots.array(frame.slot, frame.dtype, frame.shape)
        except OSError:
            return None


class CallPort:
    """Ray's threads hand frames in through `exchange`, in any order, and take the replies out."""

    woke, polite = 0.0, False

    def __init__(self, number: int) -> None:
        self.number = number
        self._calls: SimpleQueue[tuple[int, list[Message], Any] | None] = SimpleQueue()
        self._replies: SimpleQueue[list[Message]] = SimpleQueue()
        self._early: dict[int, list[Message]] = {}
        self._next = 0
        self._unflushed: list[Message] = []
        self._closed = threading.Event()

    def exchange(self, call: int, frames: list[Message], x: Any, listen: bool) -> list[Message] | None:
        self._calls.put((call, frames, x))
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
                self._early[entry[0]] = [(*message[:3], entry[2]) for message in entry[1]]
                while self._next in self._early:
                    messages += self._early.pop(self._next)
                    self._next += 1
                seconds = 0
        self.woke = perf_counter()
        if self._closed.is_set():
            raise ConnectionError("the master has connected again")
        return messages

    def send(self, job: int, seconds: float, frame: Frame, array: Array | BufferList | None = None) -> None:
        self._unflushed.append(
            (job, seconds, frame, array.joined() if isinstance(array, BufferList) else array)
        )

    def flush(self) -> None:
        if self._unflushed:
            self._replies.put(self._unflushed)
            self._unflushed = []

    def learn(self, run: RunFrame, argument: Array, reply: Frame, value: Array) -> None:
        pass

    def close(self) -> None:
        self._closed.set()
        self._calls.put(None)
        self._replies.put([])
