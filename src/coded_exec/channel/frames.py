"""What the master and a worker say to each other, and its bytes. Nothing here touches a socket or unpickles.

A task is named by its job and its `first` place. A worker answers it with `PiecesFrame` until all have come, or else
ends it with exactly one of `StoppedFrame`, `FailedFrame` and `MissedFrame`.

The job's number and a time are all that change from one job to the next, so they travel in an envelope, and the
frame's own bytes repeat. After the envelope come two lengths, the frame as MessagePack, and one array's raw bytes.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from ..buffers import MAX_ARRAY_BYTES, Array, BufferList

Buffer = bytes | memoryview
SlotsAddress = tuple[
    str, str
]  # of a process's shared memory: a path under /proc, and the name that it must lead to

LARGE = 1 << 16  # bytes from which an array is read straight into its own memory
DTYPES = [
    np.dtype(code) for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8", "c8", "c16")
]
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class Frame(msgspec.Struct, array_like=True, frozen=True, gc=False):
    pass


class RunFrame(Frame, tag=0, frozen=True):
    """Compute the pieces of `key` from place `first` to just before `end`.

    The argument follows, or lies in `slot` of the memory at `place`. A relay gets both a slot and the argument.
    The envelope's time is the task's hold.
    """

    first: int
    end: int
    key: int
    dtype: int
    shape: tuple[int, ...]
    delays: tuple[float, ...] = ()  # when each piece is to end, from the task's start
    slot: int = -1
    place: SlotsAddress | None = None
    function: int = 0  # its key, for a sum


class StopFrame(Frame, tag=1, frozen=True):
    first: int


class PiecesFrame(Frame, tag=2, frozen=True):
    """The envelope's time is the worker's own, since the task's start or its last reply."""

    first: int
    count: int
    dtype: int
    shape: tuple[int, ...]


class StoppedFrame(Frame, tag=3, frozen=True):
    first: int


class FailedFrame(Frame, tag=4, frozen=True):
    first: int
    text: str


class MissedFrame(Frame, tag=5, frozen=True):
    """The shared memory could not be opened."""

    first: int


class RelayedFrame(Frame, tag=6, frozen=True):
    """The argument is in this worker's slot."""


Message = tuple[int, float, Frame, Array | None]  # the job and the time come first

ENVELOPE = struct.Struct("<Qd")
_HEADER = struct.Struct("<QdQQ")
_MAX_FIELDS = 1 << 24  # bytes
_PADDING = [bytes(-length % 16) for length in range(16)]  # so that every array is aligned
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(
    RunFrame | StopFrame | PiecesFrame | StoppedFrame | FailedFrame | MissedFrame | RelayedFrame
).decode


def pack(
    job: int, seconds: float, frame: Frame, array: Array | BufferList | None = None
) -> tuple[Buffer, ...]:
    fields = _encode(frame)
    size = 0 if array is None else array.nbytes
    head = _HEADER.pack(job, seconds, len(fields), size) + fields + _PADDING[len(fields) & 15]
    if array is None:
        return (head,)
    if size < LARGE:
        return (head + array.tobytes() + _PADDING[size & 15],)
    runs = array.buffers if isinstance(array, BufferList) else [array]
    return head, *(run if type(run) is bytes else run.reshape(-1).view(np.uint8).data for run in runs)


def _fresh(frame: Any) -> Array:
    return np.empty(frame.shape, DTYPES[frame.dtype])


class FrameParser:
    """Bytes in, messages out. While `gap` is set, the next bytes belong there: write them, and call `filled`."""

    def __init__(self, allocate: Callable[[Any], Array] = _fresh) -> None:
        self.gap: memoryview | None = None
        self._allocate = allocate
        self._unread = b""
        self._last: tuple[bytes, int, Any] = b"", -1, None
        self._large: list[Message] = []

    @property
    def is_between_frames(self) -> bool:
        return self.gap is None and not self._unread

    def feed(self, data: bytes) -> list[Message]:
        """The messages that are now whole. Anything malformed raises ConnectionError."""
        label, whole, frame = self._last
        if self._unread:
            data = self._unread + data
        elif len(data) == whole and data.startswith(label, 16):  # like the last, as a solver's replies are
            job, seconds = ENVELOPE.unpack_from(data)
            return [
                (job, seconds, frame, np.ndarray(frame.shape, DTYPES[frame.dtype], data, 16 + len(label)))
            ]
        messages: list[Message] = []
        at, have = 0, len(data)
        try:
            while have - at >= 32:
                job, seconds, length, size = _HEADER.unpack_from(data, at)
                if length > _MAX_FIELDS or size > MAX_ARRAY_BYTES:
                    raise ConnectionError("oversized frame")
                start = at + 32 + (length + 15 & -16)
                end = start + (size + 15 & -16 if size < LARGE else 0)
                if end > have:
                    break
                frame, array = _decode(data[at + 32 : at + 32 + length]), None
                if size >= LARGE:
                    end = self._begin(job, seconds, frame, size, memoryview(data)[start:]) + start
                    messages += self.filled(0)
                else:
                    if size:
                        array = np.ndarray(frame.shape, DTYPES[frame.dtype], data, start)
                        if array.nbytes != size:
                            raise ValueError
                        self._last = data[at + 16 : start], end - at, frame
                    messages.append((job, seconds, frame, array))
                at = end
        except (
            msgspec.DecodeError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            MemoryError,
        ) as error:
            raise ConnectionError("malformed frame") from error
        self._unread = data[at:] if at < have else b""
        return messages

    def filled(self, count: int) -> list[Message]:
        if self.gap is not None and count < len(self.gap):
            self.gap = self.gap[count:]
            return []
        self.gap, whole, self._large = None, self._large, []
        return whole

    def _begin(self, job: int, seconds: float, frame: Any, size: int, start: memoryview) -> int:
        if math.prod(frame.shape) * DTYPES[frame.dtype].itemsize != size:
            raise ValueError
        array = self._allocate(frame)
        view, have = array.reshape(-1).view(np.uint8).data, min(len(start), size)
        view[:have] = start[:have]
        self._large, self.gap = [(job, seconds, frame, array)], view[have:]
        return have
