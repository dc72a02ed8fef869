"""The direct channel's frames: a fixed header, a task's injected times, and one array's raw bytes."""

import math
import socket
import ssl
import struct
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .messages import KINDS, LARGEST_ARRAY

Array = NDArray[Any]
Buffer = bytes | memoryview
Form = tuple[tuple[int, ...], np.dtype[Any]]  # an array's shape and dtype
# kind, job, matrix, chunk, delays, and the array. `chunk` counts a task's chunks, and numbers a reply's.
# An array that was left in shared memory is given by its form.
Frame = tuple[int, int, int, int, tuple[float, ...], Array | Form | None]

_DTYPES = [
    np.dtype(code) for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8", "c8", "c16")
]
# Only the job's number changes from frame to frame, so the rest of a header is packed and checked once.
_LABEL = struct.Struct("<BBB?HHQ4Q")  # kind, dtype, dimensions, has body, chunk, delays, matrix, shape
_HEADER = struct.Struct(f"<Q{_LABEL.size}s")
_SMALL = 1 << 16
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def pack(
    kind: int,
    job: int,
    chunk: int = 0,
    array: Array | None = None,
    matrix: int = 0,
    delays: Sequence[float] = (),
    body: bool = True,
) -> tuple[Buffer, ...]:
    """With `body=False` the array is only described, for a worker that finds it in shared memory."""
    if array is None:
        return (_HEADER.pack(job, _label(kind, chunk, matrix, 0, (), _DTYPES[0], False)),)
    head = _HEADER.pack(job, _label(kind, chunk, matrix, len(delays), array.shape, array.dtype, body))
    if delays:
        head += struct.pack(f"<{len(delays)}d", *delays)
    if not body:
        return (head,)
    return (
        (head + array.tobytes(),) if array.nbytes < _SMALL else (head, array.reshape(-1).view(np.uint8).data)
    )


@lru_cache(1024)
def _label(
    kind: int, chunk: int, matrix: int, delays: int, shape: tuple[int, ...], dtype: Any, body: bool
) -> bytes:
    return _LABEL.pack(
        kind, _DTYPES.index(dtype), len(shape), body, chunk, delays, matrix, *(*shape, 0, 0, 0, 0)[:4]
    )


@lru_cache(1024)
def _read_label(label: bytes) -> tuple[int, int, int, int, Form, bool, int, int]:
    """The kind, matrix, chunk, number of delays, form, whether there is a body, and where it starts and ends."""
    kind, code, ndim, body, chunk, delays, matrix, *sides = _LABEL.unpack(label)
    if kind >= KINDS or code >= len(_DTYPES) or ndim > 4 or max(sides) > LARGEST_ARRAY:
        raise ConnectionError("malformed frame")
    shape, dtype, start = tuple(sides[:ndim]), _DTYPES[code], _HEADER.size + 8 * delays
    if (size := math.prod(shape) * dtype.itemsize) > LARGEST_ARRAY:
        raise ConnectionError("oversized frame")
    return kind, matrix, chunk, delays, (shape, dtype), body, start, start + size * body


class Link:
    """One end of an authenticated connection. No call blocks. A dead or garbled peer raises OSError."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.socket = connected
        self.unsent: deque[Buffer] = deque()
        self._tls = connected if isinstance(connected, ssl.SSLSocket) else None
        self._unread = b""
        self._large: tuple[Frame, memoryview] | None = None  # a frame, and the part of it still to come

    def send(self, buffers: Sequence[Buffer] = ()) -> bool:
        """Queues the buffers and writes what the socket takes. Says whether nothing is left."""
        unsent = self.unsent
        unsent.extend(buffers)
        try:
            while unsent:
                sent = self.socket.send(unsent[0])
                if sent == len(unsent[0]):
                    unsent.popleft()
                else:
                    unsent[0] = memoryview(unsent[0])[sent:]
        except _WOULD_BLOCK:
            return False
        return True

    def receive(self) -> list[Frame]:
        """The frames that are now whole."""
        frames: list[Frame] = []
        try:
            while True:
                if self._large is not None:
                    self._continue(*self._large, frames)
                elif data := self.socket.recv(_SMALL):
                    self._parse(self._unread + data, frames)
                else:
                    raise ConnectionError("the peer closed the channel")
                if self._tls is None or not self._tls.pending():  # decrypted bytes do not make it readable
                    return frames
        except _WOULD_BLOCK:
            return frames
        except (MemoryError, ValueError) as error:
            raise ConnectionError("a frame does not fit in memory") from error

    def _continue(self, frame: Frame, rest: memoryview, frames: list[Frame]) -> None:
        count = self.socket.recv_into(rest)
        if not count:
            raise ConnectionError("the peer closed the channel")
        self._large = (frame, rest[count:]) if count < len(rest) else None
        if self._large is None:
            frames.append(frame)

    def _parse(self, data: bytes, frames: list[Frame]) -> None:
        while len(data) >= _HEADER.size:
            job, label = _HEADER.unpack_from(data)
            kind, matrix, chunk, count, form, body, start, end = _read_label(label)
            if len(data) < (end if end < _SMALL else start):
                break
            delays = struct.unpack_from(f"<{count}d", data, _HEADER.size) if count else ()
            if len(data) >= end:
                array = np.ndarray(*form, data, start) if body else form if form[0] else None
                frames.append((kind, job, matrix, chunk, delays, array))
            else:  # the rest is read straight into its array
                large = np.empty(*form)
                view, have = large.reshape(-1).view(np.uint8).data, len(data) - start
                view[:have] = data[start:]
                self._large = (kind, job, matrix, chunk, delays, large), view[have:]
            data = data[end:]
        self._unread = data
