"""Moves a job's large values between processes, on the orders of scheduling/chain.py. It decides nothing itself.

The master and each worker have a `Hub`, which holds named values for each job. A value is one of these:

- kept: a result of this worker's, or the argument on the master;
- pulled: it is filled from another hub's value of that name, starting at any offset;
- added: the sum of other values here. It takes no memory, since each chunk is added as it is sent.

Any prefix of a value can be sent on while the rest is still coming. Each connection has a thread, so values keep
moving while the worker computes. A request is a `_REQUEST`, and its answer is the value's bytes and nothing else.
"""

import contextlib
import select
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..buffers import Array
from ..scheduling.chain import OFFSET_STEP
from ..scheduling.chain_plan import ARGUMENT, ValueName
from .frames import AskFrame, Frame, FreeFrame, HubAddress, ProgressFrame, RouteFrame
from .handshake import hang_up, receive_exactly

# A chunk is at least this large, since each costs two threads a turn. A larger one would delay every later hop.
MIN_CHUNK, MAX_CHUNK = 2**15, 2**20
MAX_IDLE = 8  # connections that are kept open for later pulls
# Seconds before a failed pull is tried again. The master decides when to pull from elsewhere.
RETRY_DELAY = 0.05
_REQUEST = struct.Struct("<4Q")  # the job, the value's name, and the offset

Adder = Callable[[Array, Array], Array]  # It may change its first argument.
# Gives the master a job's progress. The array is the job's total, if this hub has pulled the whole of a sum's value.
Reporter = Callable[[int, ProgressFrame, Array | None], None]


class Span(NamedTuple):
    """A run of a value's bytes that holds numbers of one dtype. Bytes outside any span are alike in all the terms."""

    start: int
    end: int
    dtype: np.dtype[np.generic]


@dataclass(eq=False)
class _Pull:
    address: HubAddress
    peer: socket.socket | None = None


@dataclass(eq=False)
class _Value:
    """Its bytes from `start` to before `ready` are valid."""

    content: Array
    start: int
    ready: int
    kept: bool = False
    pull: _Pull | None = None

    def stop(self) -> None:
        if self.pull and self.pull.peer:
            hang_up(self.pull.peer)
        self.pull = None


@dataclass
class _JobValues:
    values: dict[ValueName, _Value] = field(default_factory=dict)
    added: dict[ValueName, Sequence[ValueName]] = field(default_factory=dict)
    spans: Sequence[Span] = ()
    readers: set[socket.socket] = field(default_factory=set)  # the connections that are being sent something
    failed: bool = False  # whether an addition has raised

    def terms(self, name: ValueName) -> list[_Value | None]:
        """The kept and pulled values that this one is made of."""
        if name in self.added and name not in self.values:
            return [term for each in self.added[name] for term in self.terms(each)]
        return [self.values.get(name)]

    def ready(self, name: ValueName) -> int:
        terms = self.terms(name)
        ready = min(term.ready if term else 0 for term in terms)
        return ready if terms[0] and ready == terms[0].content.size else ready - ready % OFFSET_STEP

    def chunks(self, name: ValueName, start: int, end: int) -> "_Chunks":
        if name in self.values:
            return self.values[name].content[start:end]
        return [self.chunks(each, start, end) for each in self.added[name]]


_Chunks = Array | list["_Chunks"]  # some bytes, or the terms that add up to them


class Hub:
    """Any thread may call its methods."""

    def __init__(self, dial: Callable[[HubAddress], socket.socket], add: Adder, report: Reporter) -> None:
        self._dial, self._add, self._report = dial, add, report
        self._changed = threading.Condition()  # guards all that follows
        self._jobs: defaultdict[int, _JobValues] = defaultdict(_JobValues)
        self._idle: list[tuple[HubAddress, socket.socket]] = []
        self._served: set[socket.socket] = set()
        self._closed = False

    def keep(self, job: int, name: ValueName, content: Array, spans: Sequence[Span] = ()) -> None:
        """Of the results that begin with one part, only the longest is kept."""
        with self._changed:
            held = self._jobs[job]
            others = [each for each, value in held.values.items() if value.kept and each[0] == name[0]]
            if self._closed or any(other[1] >= name[1] for other in others):
                return
            for other in {*others, name} & held.values.keys():
                held.values.pop(other).stop()
            held.values[name], held.spans = _Value(content, 0, content.size, kept=True), spans
            self._changed.notify_all()

    def argument(self, job: int) -> Array | None:
        """The job's argument as bytes, if all of it is here."""
        with self._changed:
            value = self._jobs[job].values.get(ARGUMENT) if job in self._jobs else None
            return value.content if value and value.ready == value.content.size else None

    def obey(self, job: int, frame: Frame) -> None:
        with self._changed:
            if type(frame) is RouteFrame and not self._closed:
                self._route(job, frame)
            elif type(frame) is FreeFrame:
                self._free(job)
            self._changed.notify_all()
        if type(frame) is AskFrame:
            self._tell(job)

    def serve(self, peer: socket.socket) -> None:
        """Answers another hub's requests, until it hangs up."""
        with peer, contextlib.suppress(OSError):
            peer.settimeout(None)
            self._served.add(peer)
            while not self._closed:
                job, start, end, offset = _REQUEST.unpack(receive_exactly(peer, _REQUEST.size))
                self._send(peer, job, (start, end), offset)
        self._served.discard(peer)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in list(self._jobs):
                self._free(job)
            for peer in self._served.copy():
                hang_up(peer)
            while self._idle:
                self._idle.pop()[1].close()
            self._changed.notify_all()

    def _free(self, job: int) -> None:
        if held := self._jobs.pop(job, None):
            for value in held.values.values():
                value.stop()
            for peer in held.readers:
                hang_up(peer)
            held.values.clear()

    def _route(self, job: int, frame: RouteFrame) -> None:
        held, pulls = self._jobs[job], dict(frame.pulls)
        if ARGUMENT not in pulls:
            held.added = dict(frame.adds)
            for name, value in list(held.values.items()):
                if not value.kept and name != ARGUMENT and name not in pulls:
                    held.values.pop(name).stop()
        for name, address in pulls.items():
            if name not in held.values:
                held.values[name] = _Value(np.empty(frame.size, np.uint8), 0, 0)
            value = held.values[name]
            if value.ready < frame.offset:
                value.stop()
                value.start = value.ready = frame.offset
            if value.ready < frame.size and not (value.pull and value.pull.address == address):
                value.stop()
                value.pull = _Pull(address)
                arguments = job, name, value, value.pull
                threading.Thread(
                    target=self._pull, args=arguments, name="coded-exec pull", daemon=True
                ).start()

    def _tell(self, job: int) -> None:
        with self._changed:
            held = self._jobs.get(job) or _JobValues()
            ready = [(name, held.ready(name)) for name in {*held.values, *held.added}]
            whole = (
                value.content
                for name, value in held.values.items()
                if not value.kept
                and name != ARGUMENT
                and (value.start, value.ready) == (0, value.content.size)
            )
            total = next(whole, None)
        self._report(job, ProgressFrame(ready, held.failed), total)

    def _pull(self, job: int, name: ValueName, value: _Value, pull: _Pull) -> None:
        while value.pull is pull:
            peer = None
            try:
                peer = self._connection(pull.address)
                with self._changed:
                    if value.pull is not pull:
                        raise ConnectionError
                    pull.peer, offset = peer, value.ready
                peer.sendall(_REQUEST.pack(job, *name, offset))
                self._receive(peer, value, pull)
            except OSError:
                with self._changed:  # Once it is closed, its descriptor may be another socket's.
                    pull.peer = None
                if peer:
                    peer.close()
                time.sleep(RETRY_DELAY)
            else:
                self._tell(job)

    def _connection(self, address: HubAddress) -> socket.socket:
        with self._changed:
            for place, (its, _) in enumerate(self._idle):
                if its == address:
                    return self._idle.pop(place)[1]
        (peer := self._dial(address)).settimeout(None)
        return peer

    def _receive(self, peer: socket.socket, value: _Value, pull: _Pull) -> None:
        """Bytes are copied in under the lock, so that a pull which has been replaced can write nothing."""
        chunk, size = np.empty(MAX_CHUNK, np.uint8), value.content.size
        while left := size - value.ready:
            count = 0
            while count < min(left, MIN_CHUNK):
                if not (more := peer.recv_into(chunk[count:left].data)):
                    raise ConnectionError
                count += more
            with self._changed:
                if value.pull is not pull:
                    raise ConnectionError
                value.content[value.ready : value.ready + count] = chunk[:count]
                value.ready += count
                self._changed.notify_all()
                if value.ready == size:
                    value.pull = None
                    self._idle.append((pull.address, peer))
                    if len(self._idle) > MAX_IDLE:
                        self._idle.pop(0)[1].close()
                    return
        raise ConnectionError  # Another pull has finished the value.

    def _send(self, peer: socket.socket, job: int, name: ValueName, offset: int) -> None:
        held, size = None, -1
        try:
            while offset != size:
                with self._changed:
                    # The request may have come before this hub's own order, or after its job has ended.
                    while not ((held := self._jobs.get(job)) and held.ready(name) > offset):
                        if self._closed or (
                            not self._changed.wait(1) and select.select([peer], [], [], 0)[0]
                        ):
                            raise ConnectionError
                    # A request may begin within an entry, and only whole entries can be added.
                    start, end = offset - offset % OFFSET_STEP, min(held.ready(name), offset + MAX_CHUNK)
                    terms = [term for term in held.terms(name) if term]
                    if any(term.start > start for term in terms):  # The request is of an earlier plan.
                        raise ConnectionError
                    size = terms[0].content.size
                    end -= end % OFFSET_STEP * (end < size)
                    chunks = held.chunks(name, start, end)
                    held.readers.add(peer)
                    del terms
                try:
                    content = self._added(chunks, start, held.spans)
                except OverflowError:
                    held.failed = True
                    self._tell(job)
                    raise ConnectionError from None
                peer.sendall(content[offset - start :].data)
                offset = end
                del chunks, content  # They would keep the job's memory while this waits.
        finally:
            with self._changed:
                if held := self._jobs.get(job):
                    held.readers.discard(peer)

    def _added(self, chunks: _Chunks, offset: int, spans: Sequence[Span]) -> Array:
        if not isinstance(chunks, list):
            return chunks
        first, *others = (self._added(each, offset, spans) for each in chunks)
        total = first.copy()
        for start, end, dtype in spans:
            within = slice(max(start - offset, 0), max(end - offset, 0))
            ours = total[within].view(dtype)
            for other in others if ours.size else ():
                if (added := self._add(ours, other[within].view(dtype))) is not ours:
                    ours[:] = added
        return total
