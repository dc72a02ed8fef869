"""The messages between the master and a worker, and their format as bytes. Nothing here touches a socket.

A task is identified by its job's number and by `first`, the place in the worker's shard of its first piece. The
master starts it with a `RunFrame`, and may send a `StopFrame`. The worker answers with `PiecesFrame`s until all the
pieces have come, or else ends the task with exactly one of `StoppedFrame`, `FailedFrame` and `MissedFrame`.

A worker's hub has a link of its own, which carries only the last four frames here: see hub.py.

A message has four sections:

    envelope   16 bytes   the job's number, and a time in seconds whose meaning depends on the frame
    lengths    16 bytes   of the frame and of the array
    frame                 as MessagePack, padded to a multiple of `ALIGNMENT`
    array                 raw bytes, if the frame has one. It is padded too, unless it is large.

When a solver multiplies by one matrix again and again, only the envelope and the array's values change from one job
to the next. The bytes between them repeat, so `FrameParser` and fast_path.py can compare them and skip the decoding.
"""

import math
import struct
from collections.abc import Callable

import msgspec
import numpy as np

from ..buffers import MAX_ARRAY_BYTES, Array, BufferList
from ..scheduling.chain_plan import ValueName

Buffer = bytes | memoryview
# Where to find a process's shared memory: a path under /proc, and the name of the file that it must lead to.
SlotsAddress = tuple[str, str]
HubAddress = tuple[str, int]  # the host and port on which a hub listens
NO_SLOT = -1

# An array of this size or more is sent from its own memory, and received straight into its own. A smaller one is
# copied, which saves system calls. It is also the most that one ordinary read takes from a socket.
LARGE_BYTES = 2**16
# Sections are padded to a multiple of this many bytes, so that an array can be used where it lies in the received
# bytes. The padding after `size` bytes is `-size % ALIGNMENT`, which the hot paths write out to save a call.
ALIGNMENT = 16
# A frame gives its array's dtype as a position in this list.
DTYPES = [*map(np.dtype, ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8", "c8", "c16"))]
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class Frame(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The base of the frames. Each is encoded as a list of its tag and its fields."""


class RunFrame(Frame, tag=0, frozen=True):
    """Asks a worker to compute its pieces from place `first` up to, but not including, `end`.

    The job's argument either follows the frame, or is in `slot` of the shared memory at `address`. A relay gets the
    argument and a slot but no address: it is to put the argument in that slot of its own memory, for its neighbours.
    The envelope's time is the task's hold: how long the worker may keep finished pieces, to send them together.
    """

    first: int
    end: int
    key: int  # under which the worker holds the data
    dtype: int  # of the argument, as is the shape
    shape: tuple[int, ...]
    delays: tuple[float, ...] = ()  # injected: the seconds from the task's start to the end of each piece
    slot: int = NO_SLOT
    address: SlotsAddress | None = None
    function: int = 0  # the key under which the worker holds the function, for a sum
    pulled: bool = False  # whether a relay is to take the argument from its hub, so that none follows
    keep_from: int = 0  # the size from which a sum's results stay in the worker's hub, or 0 if none do


class StopFrame(Frame, tag=1, frozen=True):
    """Asks a worker to give up a task, whether it is running or queued."""

    first: int


class PiecesFrame(Frame, tag=2, frozen=True):
    """Says that `count` pieces from place `first` on are done. Their result follows as the array.

    The envelope's time is how long the worker took, since the task's start or its previous reply.
    """

    first: int
    count: int
    dtype: int
    shape: tuple[int, ...]


class StoppedFrame(Frame, tag=3, frozen=True):
    """Says that a task has been given up, as a `StopFrame` asked."""

    first: int


class FailedFrame(Frame, tag=4, frozen=True):
    """Says that a task raised an exception. The exception itself can be fetched through Ray."""

    first: int
    text: str


class MissedFrame(Frame, tag=5, frozen=True):
    """Says that a task did not run, because the shared memory with its argument could not be opened."""

    first: int


class RelayedFrame(Frame, tag=6, frozen=True):
    """Says that the job's argument is now in this worker's slot, where its neighbours can read it."""


class KeptFrame(Frame, tag=7, frozen=True):
    """As `PiecesFrame`, where the results' arrays stay in the worker's hub. What follows is the rest of the results."""

    first: int
    count: int
    dtype: int
    shape: tuple[int, ...]
    form: bytes  # Results with an equal form can be added as bytes: see sums/splitting.py.
    size: int  # of what is kept of each


class RouteFrame(Frame, tag=8, frozen=True):
    """Tells a hub from where to pull the job's argument. Or else it replaces all that the hub does for the total."""

    size: int  # of each value
    offset: int  # before which no byte is needed
    pulls: list[tuple[ValueName, HubAddress]]
    adds: list[tuple[ValueName, list[ValueName]]]


class AskFrame(Frame, tag=9, frozen=True):
    """Asks a hub for a `ProgressFrame`."""


class FreeFrame(Frame, tag=10, frozen=True):
    """Tells a hub that the job has ended."""


class ProgressFrame(Frame, tag=11, frozen=True):
    """Says how many bytes a hub has of each of the job's values. It also comes unasked, when a pull is complete."""

    ready: list[tuple[ValueName, int]]
    failed: bool  # whether two of them could not be added


ArrayFrame = RunFrame | PiecesFrame | KeptFrame  # those that an array may follow
Payload = Array | BufferList | None  # what can be sent after a frame
Message = tuple[int, float, Frame, Array | None]  # the envelope's job and time, the frame, and its array

ENVELOPE = struct.Struct("<Qd")
_HEADER = struct.Struct("<QdQQ")  # the envelope and the two lengths
ENVELOPE_BYTES, _HEADER_BYTES = ENVELOPE.size, _HEADER.size
_MAX_FRAME_BYTES = 2**24  # A greater length is taken for corruption, so the parser does not wait for it.
_PADDING = [bytes(-size % ALIGNMENT) for size in range(ALIGNMENT)]  # indexed by `size % ALIGNMENT`
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(
    (ArrayFrame | StopFrame | StoppedFrame | FailedFrame | MissedFrame | RelayedFrame)
    | (RouteFrame | AskFrame | FreeFrame | ProgressFrame)
).decode
# What bad bytes cause, as when a frame has an unknown dtype, an impossible shape, or an array that it should not have.
_PARSE_ERRORS = msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError, MemoryError


def pack(job: int, seconds: float, frame: Frame, array: Payload = None) -> tuple[Buffer, ...]:
    """Returns the buffers to send, in order. There is only one, unless the array is large."""
    fields = _encode(frame)
    size = 0 if array is None else array.nbytes
    head = _HEADER.pack(job, seconds, len(fields), size) + fields + _PADDING[len(fields) % ALIGNMENT]
    if array is None:
        return (head,)
    if size < LARGE_BYTES:
        return (head + array.tobytes() + _PADDING[size % ALIGNMENT],)
    buffers = array.buffers if isinstance(array, BufferList) else [array]
    return head, *(b if isinstance(b, bytes) else b.reshape(-1).view(np.uint8).data for b in buffers)


class FrameParser:
    """Turns a stream of bytes into messages.

    Pass it what the socket gives, through `feed`. When a large array has begun, `gap` is the part of that array's
    memory that is still to come. While it is set, receive straight into it, and call `filled` instead of `feed`.
    """

    def __init__(self, find_slot: Callable[[RunFrame], Array | None] | None = None) -> None:
        """`find_slot` gives the shared memory into which a relay should receive a large argument."""
        self.gap: memoryview | None = None
        self._find_slot = find_slot
        self._unparsed = b""  # the start of a message whose rest has not come
        self._filling: list[Message] = []  # the message that `gap` belongs to, if there is one
        # Of the last message with a small array: its bytes between envelope and array, its size, and its frame.
        self._previous: tuple[bytes, int, ArrayFrame] = b"", -1, PiecesFrame(0, 0, 0, ())

    @property
    def is_between_frames(self) -> bool:
        return self.gap is None and not self._unparsed

    def feed(self, data: bytes) -> list[Message]:
        """Returns the messages that `data` completes. Anything malformed raises ConnectionError."""
        signature, message_size, frame = self._previous
        if self._unparsed:
            data = self._unparsed + data
        elif len(data) == message_size and data.startswith(signature, ENVELOPE_BYTES):
            # It has the same frame as the message before, as a solver's replies do, so that need not be decoded.
            job, seconds = ENVELOPE.unpack_from(data)
            start = ENVELOPE_BYTES + len(signature)
            return [(job, seconds, frame, np.ndarray(frame.shape, DTYPES[frame.dtype], data, start))]
        messages: list[Message] = []
        offset, available = 0, len(data)
        try:
            while (frame_start := offset + _HEADER_BYTES) <= available:
                job, seconds, frame_size, size = _HEADER.unpack_from(data, offset)
                if frame_size > _MAX_FRAME_BYTES or size > MAX_ARRAY_BYTES:
                    raise ConnectionError("oversized frame")
                # The array lies from `start` to `end`. A large one need not have arrived, so it counts as empty.
                start = frame_start + frame_size + -frame_size % ALIGNMENT
                end = start + (size + -size % ALIGNMENT if size < LARGE_BYTES else 0)
                if end > available:
                    break
                frame, array = _decode(data[frame_start : frame_start + frame_size]), None
                if size >= LARGE_BYTES:
                    end += self._begin_large(job, seconds, frame, size, memoryview(data)[start:])
                    messages += self.filled(0)  # All of it may be here already.
                else:
                    if size:
                        array = np.ndarray(frame.shape, DTYPES[frame.dtype], data, start)
                        if array.nbytes != size:
                            raise ValueError
                        self._previous = data[offset + ENVELOPE_BYTES : start], end - offset, frame
                    messages.append((job, seconds, frame, array))
                offset = end
        except _PARSE_ERRORS as error:
            raise ConnectionError("malformed frame") from error
        self._unparsed = data[offset:] if offset < available else b""
        return messages

    def filled(self, count: int) -> list[Message]:
        """Notes that `count` bytes were written at the start of `gap`. Returns the message, if that completes it."""
        if self.gap is not None and count < len(self.gap):
            self.gap = self.gap[count:]
            return []
        complete, self._filling, self.gap = self._filling, [], None
        return complete

    def _begin_large(self, job: int, seconds: float, frame: ArrayFrame, size: int, data: memoryview) -> int:
        """Makes room for a large array, copies in as much of it as `data` has, and returns that many bytes."""
        if math.prod(frame.shape) * DTYPES[frame.dtype].itemsize != size:
            raise ValueError
        array = self._find_slot(frame) if self._find_slot and isinstance(frame, RunFrame) else None
        if array is None:
            array = np.empty(frame.shape, DTYPES[frame.dtype])
        memory, count = array.reshape(-1).view(np.uint8).data, min(len(data), size)
        memory[:count] = data[:count]
        self._filling, self.gap = [(job, seconds, frame, array)], memory[count:]
        return count
