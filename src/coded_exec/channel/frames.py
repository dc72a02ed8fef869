"""What the master and a worker say to each other, and its bytes. Nothing here touches a socket or unpickles.

A task is named by its job and its `first` place. A worker answers it with `Pieces` until all have come, or else
ends it with exactly one of `Stopped`, `Failed` and `Missed`.

On the wire a frame is two lengths, its fields as MessagePack, and then one array's raw bytes.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Buffer = bytes | memoryview
Place = tuple[str, str]  # of a process's shared memory: a path under /proc, and the name that it must lead to

LARGEST_ARRAY = 2**32  # bytes in an argument or a reply
LARGE = 1 << 16  # bytes from which an array is read straight into its own memory
DTYPES = [
    np.dtype(code) for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8", "c8", "c16")
]
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class Frame(msgspec.Struct, array_like=True, frozen=True, gc=False):
    job: int


class Run(Frame, tag=0, frozen=True):
    """Compute the pieces of `key` from place `first` to just before `end`.

    The argument follows, or lies in `slot` of the memory at `place`. A relay gets both a slot and the argument.
    """

    first: int
    end: int
    key: int
    dtype: int
    shape: tuple[int, ...]
    hold: float = 0.0
    delays: tuple[float, ...] = ()  # when each piece is to end, from the task's start
    slot: int = -1
    place: Place | None = None
    function: int = 0  # its key, for a sum


class Stop(Frame, tag=1, frozen=True):
    first: int


class Pieces(Frame, tag=2, frozen=True):
    first: int
    count: int
    duration: float  # by the worker's clock, since the task's start or its last reply
    dtype: int
    shape: tuple[int, ...]


class Stopped(Frame, tag=3, frozen=True):
    first: int


class Failed(Frame, tag=4, frozen=True):
    first: int
    text: str


class Missed(Frame, tag=5, frozen=True):
    """The shared memory could not be opened."""

    first: int


class Relayed(Frame, tag=6, frozen=True):
    """The argument is in this worker's slot."""


Message = tuple[Frame, Array | None]

_LENGTHS = struct.Struct("<QQ")
_MOST_FIELDS = 1 << 24  # bytes
_PADDING = [bytes(-length % 16) for length in range(16)]  # so that every array is aligned
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Run | Stop | Pieces | Stopped | Failed | Missed | Relayed).decode


def pack(frame: Frame, array: Array | None = None) -> tuple[Buffer, ...]:
    fields = _encode(frame)
    size = 0 if array is None else array.nbytes
    head = _LENGTHS.pack(len(fields), size) + fields + _PADDING[len(fields) & 15]
    if array is None:
        return (head,)
    if size < LARGE:
        return (head + array.tobytes() + _PADDING[size & 15],)
    return head, array.reshape(-1).view(np.uint8).data


def _fresh(frame: Any) -> Array:
    return np.empty(frame.shape, DTYPES[frame.dtype])


class Parser:
    """Bytes in, messages out. While `gap` is set, the next bytes belong there: write them, and call `filled`."""

    def __init__(self, allocate: Callable[[Any], Array] = _fresh) -> None:
        self.gap: memoryview | None = None
        self._allocate = allocate
        self._unread = b""
        self._large: list[Message] = []

    def feed(self, data: bytes) -> list[Message]:
        """The messages that are now whole. Anything malformed raises ConnectionError."""
        if self._unread:
            data = self._unread + data
        messages: list[Message] = []
        at, have = 0, len(data)
        try:
            while have - at >= 16:
                length, size = _LENGTHS.unpack_from(data, at)
                if length > _MOST_FIELDS or size > LARGEST_ARRAY:
                    raise ConnectionError("oversized frame")
                start = at + 16 + (length + 15 & -16)
                end = start + (size + 15 & -16 if size < LARGE else 0)
                if end > have:
                    break
                frame, array = _decode(data[at + 16 : at + 16 + length]), None
                if size >= LARGE:
                    end = self._begin(frame, size, memoryview(data)[start:]) + start
                    messages += self.filled(0)
                else:
                    if size:
                        array = np.ndarray(frame.shape, DTYPES[frame.dtype], data, start)
                        if array.nbytes != size:
                            raise ValueError
                    messages.append((frame, array))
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

    def _begin(self, frame: Any, size: int, start: memoryview) -> int:
        if math.prod(frame.shape) * DTYPES[frame.dtype].itemsize != size:
            raise ValueError
        array = self._allocate(frame)
        view, have = array.reshape(-1).view(np.uint8).data, min(len(start), size)
        view[:have] = start[:have]
        self._large, self.gap = [(frame, array)], view[have:]
        return have
