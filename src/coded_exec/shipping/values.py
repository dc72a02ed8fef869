"""A sum's arguments and results as bytes, for the channel.

A packed value is one array of bytes, each section of which starts at a multiple of 64:

    signed | length | description | array | array | ... | MAC

The description is MessagePack, made by the table in kinds.py. Arrays and numbers, in tuples, lists and dicts, need
nothing more. All other objects in a value share one pickle, which follows the arrays along with its own buffers.

Loading a pickle can run any code, and the channel is not encrypted unless Ray is. So a value with a pickle is *signed*:
it ends in a MAC of all its bytes, under the secret that the workers were given with their handshake. The MAC is checked
before anything is unpickled.
"""

import functools
import hmac
import pickle
import struct
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from ..buffers import MAX_ARRAY_BYTES, Array, BufferList
from ..errors import CodedExecError
from .kinds import BUILDERS, kind_of
from .pickling import Pickler, Unpicklable

_HEADER = struct.Struct("<?7xQ")  # whether the value is signed, and the length of its description
_ALIGNMENT = 64
_PADDING = [bytes(-size % _ALIGNMENT) for size in range(_ALIGNMENT)]  # indexed by `size % _ALIGNMENT`
_MAC_BYTES = 32
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


class ValueWriter:
    """Packs one value. With `reply`, it is going back to the driver, which has the classes that came from there."""

    def __init__(self, secret: bytes, reply: bool) -> None:
        self._secret, self._reply = secret, reply
        self.arrays: list[Array] = []
        self._objects: list[object] = []  # those to be pickled
        self.classes: list[type] = []  # those sent by value, which must live until the replies are in

    def pickled(self, value: object) -> object:
        self._objects.append(value)
        return ["pickled", len(self._objects) - 1]

    def pack(self, value: object) -> BufferList:
        """The buffers are not joined, so the value's contiguous arrays are not copied."""
        try:
            description = _encode(kind_of(type(value)).describe(value, self))
        except (RecursionError, UnicodeEncodeError):  # It holds itself, or text that is not valid Unicode.
            self.arrays, self._objects = [], []
            description = _encode(self.pickled(value))
        if signed := bool(self._objects):
            # The pickle and its buffers go first, so that a reader has the objects when it meets their places.
            pickled = self._pickle()
            description = _encode([[part.nbytes for part in pickled], msgspec.Raw(description)])
            self.arrays[:0] = pickled
        size = _HEADER.size + len(description)
        buffers: list[Any] = [
            _HEADER.pack(signed, len(description)),
            description,
            _PADDING[size % _ALIGNMENT],
        ]
        size += -size % _ALIGNMENT
        for array in self.arrays:
            size += array.nbytes + -array.nbytes % _ALIGNMENT
            if size + _MAC_BYTES > MAX_ARRAY_BYTES:
                raise ValueError("it passes the limit of 4 GiB")
            # Arrays of dates and durations do not export a buffer.
            plain = array.flags.c_contiguous and array.dtype.kind not in "mM"
            buffers += array if plain else array.tobytes(), _PADDING[array.nbytes % _ALIGNMENT]
        if signed:
            mac = hmac.new(self._secret, digestmod="sha256")
            for buffer in buffers:
                mac.update(buffer)
            buffers.append(mac.digest())
        return BufferList(buffers, size + signed * _MAC_BYTES)

    def _pickle(self) -> list[Array]:
        pickler = Pickler(lambda buffer: buffer, self._reply, references=False, smallest=0)
        try:
            data = pickler.dumps(self._objects)
        except Exception as error:
            raise Unpicklable(f"it cannot be pickled: {str(error).rstrip('.')}") from error
        self.classes = pickler.classes
        return [np.frombuffer(buffer, np.uint8) for buffer in (memoryview(data), *pickler.buffers)]


class ValueReader:
    """Checks a packed value, which it can then build any number of times. The value's arrays are views of `packed`."""

    def __init__(self, packed: Array, secret: bytes) -> None:
        data = packed.data
        self.signed, length = _HEADER.unpack_from(data)
        if self.signed:
            mac = hmac.digest(secret, data[:-_MAC_BYTES], "sha256")
            if not (secret and hmac.compare_digest(mac, data[-_MAC_BYTES:])):
                raise CodedExecError(
                    "a value was changed on its way between the driver and a worker, so it was not unpickled. "
                    "Check the network, and turn on Ray's TLS if others can reach it."
                )
        end = _HEADER.size + length
        self._packed, self._description, self._start = packed, _decode(data[_HEADER.size : end]), end

    def value(self, loads: Callable[..., Any] = pickle.loads) -> Any:
        description, self._offset = self._description, self._start + -self._start % _ALIGNMENT
        if self.signed:
            sizes, description = description
            data, *buffers = [self.array("u1", [size]) for size in sizes]
            self._objects = loads(data, buffers=buffers)
        return self.build(description)

    def build(self, description: object) -> object:
        if type(description) is not list:
            return description
        tag, *rest = description
        return self._objects[rest[0]] if tag == "pickled" else BUILDERS[tag](self, rest)

    def array(self, dtype: str, shape: list[int]) -> Array:
        array = np.ndarray(shape, _dtype(dtype), self._packed, self._offset)
        self._offset += array.nbytes + -array.nbytes % _ALIGNMENT
        return array


def pack_reply(value: object, secret: bytes) -> BufferList:
    return ValueWriter(secret, reply=True).pack(value)


def pack_result(value: object, secret: bytes, part: int) -> BufferList:
    try:
        return pack_reply(value, secret)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the result of part {part} cannot return: {error}.") from None


def unpack(packed: Array, secret: bytes) -> Any:
    return ValueReader(packed, secret).value()


def is_signed(packed: Array) -> bool:
    """Whether the value holds a pickle, so that unpacking it may run a user's code."""
    return bool(packed[0])


@functools.lru_cache(64)
def _dtype(name: str) -> np.dtype[np.generic]:
    if (dtype := np.dtype(name)).hasobject:  # The received bytes would be taken for pointers.
        raise ValueError("malformed value")
    return dtype
