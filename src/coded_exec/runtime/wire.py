"""The direct channel's frames: a fixed header, a task's injected times, and one array's raw bytes."""

import math
import socket
import ssl
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .messages import KINDS, LARGEST_ARRAY

Array = NDArray[Any]
Buffer = bytes | memoryview

_DTYPES = [
    np.dtype(code) for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8", "c8", "c16")
]
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_HEADER = struct.Struct("<BBB?HHQQ4Q")  # kind, dtype, dimensions, has body, chunk, delays, job, matrix, shape
_SMALL = 1 << 16
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Frame(NamedTuple):
    """`chunk` counts the chunks of a task, and numbers that of a reply. With no body, `array` is None."""

    kind: int
    job: int
    matrix: int
    chunk: int
    delays: tuple[float, ...]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    array: Array | None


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
        return (_HEADER.pack(kind, 0, 0, False, chunk, 0, job, matrix, 0, 0, 0, 0),)
    shape = (*array.shape, 0, 0, 0, 0)[:4]
    head = _HEADER.pack(kind, _CODES[array.dtype], array.ndim, body, chunk, len(delays), job, matrix, *shape)
    if delays:
        head += struct.pack(f"<{len(delays)}d", *delays)
    if not body:
        return (head,)
    return (
        (head + array.tobytes(),) if array.nbytes < _SMALL else (head, array.reshape(-1).view(np.uint8).data)
    )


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
            self._read(frames)
            while self._tls and self._tls.pending():  # decrypted bytes do not make the socket readable
                self._read(frames)
        except _WOULD_BLOCK:
            pass
        return frames

    def _read(self, frames: list[Frame]) -> None:
        if self._large is None:
            data = self.socket.recv(_SMALL)
            if not data:
                raise ConnectionError("the peer closed the channel")
            self._parse(self._unread + data, frames)
            return
        frame, rest = self._large
        count = self.socket.recv_into(rest)
        if not count:
            raise ConnectionError("the peer closed the channel")
        self._large = (frame, rest[count:]) if count < len(rest) else None
        if self._large is None:
            frames.append(frame)

    def _parse(self, data: bytes, frames: list[Frame]) -> None:
        while len(data) >= _HEADER.size:
            kind, code, ndim, body, chunk, count, job, matrix, *sides = _HEADER.unpack_from(data)
            if kind >= KINDS or code >= len(_DTYPES) or ndim > 4 or max(sides) > LARGEST_ARRAY:
                raise ConnectionError("malformed frame")
            dtype, shape = _DTYPES[code], tuple(sides[:ndim])
            size = math.prod(shape) * dtype.itemsize if body else 0
            if size > LARGEST_ARRAY:
                raise ConnectionError("oversized frame")
            start = _HEADER.size + 8 * count
            end = start + size
            if len(data) < (end if size < _SMALL else start):
                break
            delays = struct.unpack_from(f"<{count}d", data, _HEADER.size) if count else ()
            try:
                if len(data) < end:  # the rest is read straight into its array
                    large = np.empty(shape, dtype)
                    view, have = large.reshape(-1).view(np.uint8).data, len(data) - start
                    view[:have] = data[start:]
                    self._large = Frame(kind, job, matrix, chunk, delays, dtype, shape, large), view[have:]
                else:
                    array = np.ndarray(shape, dtype, data[start:end]) if body else None
                    frames.append(Frame(kind, job, matrix, chunk, delays, dtype, shape, array))
            except (MemoryError, ValueError) as error:
                raise ConnectionError("a frame does not fit in memory") from error
            data = data[end:]
        self._unread = data
