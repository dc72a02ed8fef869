"""Serializes functions and their arguments on the driver.

A large buffer is put in Ray's object store once, however often it is sent, for as long as its contents stay the same.
"""

import hashlib
import operator
import os
import sys
import weakref
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from ..backend.objects import store
from ..backend.primitives import fetch, runtime_context
from ..buffers import Array
from ..data.notices import warn_at_users_line
from ..errors import CodedExecError
from . import pickling
from .functions import DIGEST_BYTES, SerializedFunction
from .per_process import PerProcess, get_or_build
from .pickling import OUT_OF_BAND_BYTES, SplitPickle
from .snapshot import driver_environment

_COMPARE_BYTES = 2**20  # Buffers are compared this much at a time, so that a difference ends the work early.
_SAMPLE_BYTES = 1024  # About this many evenly spaced bytes of a buffer are used to look up its stored copy.


class StoredBuffer:
    """A copy of a large buffer, in the object store."""

    def __init__(self, content: Array) -> None:
        self.reference, self.size = store(content), content.size

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(fetch(self.reference)).digest()

    @cached_property
    def _view(self) -> Array:
        """A view keeps Ray from spilling the buffer to disk, so one is made only when the buffer is sent again."""
        return fetch(self.reference)

    def equals(self, content: Array) -> bool:
        """Comparing is several times as fast as hashing, and it notices a change that was made in place."""
        stored, n = self._view, _COMPARE_BYTES
        return all(np.array_equal(stored[i : i + n], content[i : i + n]) for i in range(0, self.size, n))


# The buffers that some `Packer.held` still keeps alive, by Ray session, size and a sample of the contents.
_stored_buffers: weakref.WeakValueDictionary[Hashable, StoredBuffer] = weakref.WeakValueDictionary()
# The last function to be packed that was made only of constants: those constants, the length of `sys.modules` at the
# time, and the result. A solver sends the same function for every step, and this saves pickling it again.
_last_packed: tuple[list[object], int, SerializedFunction] | None = None


def store_once(buffer: bytes | memoryview) -> StoredBuffer:
    content = np.frombuffer(buffer, np.uint8)
    stride = content.size // _SAMPLE_BYTES | 1  # It is odd, so as not to hit the same byte of every number.
    key = runtime_context().get_worker_id(), content.size, content[::stride].tobytes()
    if (stored := _stored_buffers.get(key)) is None or not stored.equals(content):
        stored = _stored_buffers[key] = StoredBuffer(content)
    return stored


class Packer(pickling.Pickler[StoredBuffer]):
    """Serializes one value on the driver, with its large buffers in the object store."""

    what = "the function"  # in an error, when `serialize_function` uses this class

    def __init__(self) -> None:
        super().__init__(store_once)
        self.per_process_keys: list[bytes] = []  # the keys of the `per_process` objects in the value
        self.held: list[object] = []  # buffers and classes, to be kept alive until the replies are in
        self.size = 0  # of the pickle and its buffers, in bytes

    def pack(self, value: object, what: str) -> bytes | SplitPickle:
        """`what` names the value in an error message."""
        try:
            self._data = data = self.dumps(value)
        except (CodedExecError, MemoryError):
            raise
        except Exception as error:
            raise pickling.Unpicklable(
                f"{what} cannot be pickled, so it cannot be sent to workers: {error}"
            ) from error
        self.size = len(data)
        self.held += self.classes
        if self.size < OUT_OF_BAND_BYTES and not (self.buffers or self.references):
            return data
        self.size += sum(stored.size for stored in self.buffers)
        self.held += self.buffers
        buffers = [stored.reference for stored in self.buffers]
        if len(data) < OUT_OF_BAND_BYTES:
            return SplitPickle(data, buffers, self.references)
        self.held.append(stored_pickle := store_once(data))
        return SplitPickle(stored_pickle.reference, buffers, self.references)

    @property
    def imports(self) -> frozenset[str]:
        """The modules that unpickling the value will import."""
        return frozenset(filter(None, self.modules)) - {"__main__"}

    def digest(self, context: bytes) -> bytes:
        """A digest of the value that was packed, together with `context`."""
        parts = [stored.digest for stored in self.buffers]
        parts += [repr(reference).encode() for reference in self.references]
        return hashlib.sha256(b"".join([self._data, *parts, context])).digest()[:DIGEST_BYTES]

    def reduce_instance(self, kind: type, value: Any) -> object:
        if kind is not PerProcess:
            return super().reduce_instance(kind, value)
        # The recipe has a pickle of its own, so that a worker which has built the object need not load it.
        inner = Packer()
        recipe = inner.pack(value.recipe, "an argument of per_process")
        key = inner.digest(_current_directory())  # An argument may be a relative path.
        self.per_process_keys.append(key)
        self.held += inner.held
        self.generators += inner.generators
        return get_or_build, (key, recipe)


def serialize_function(function: object, packer: Packer | None = None) -> SerializedFunction:
    """Serializes a function, with what it captures and the driver's environment as they are now."""
    global _last_packed
    driver, parts = driver_environment(), pickling.constant_parts(function)
    if parts and _last_packed:
        last_parts, module_count, serialized = _last_packed
        # Any import may add a submodule that the function uses, and the pickle must list those.
        same_context = serialized.driver is driver and module_count == len(sys.modules)
        if same_context and len(parts) == len(last_parts) and all(map(operator.is_, parts, last_parts)):
            return serialized
    packer = packer or Packer()
    content = packer.pack(function, packer.what)
    if packer.generators:
        warn_at_users_line(
            f"the function captures a random generator ({packer.generators[0]}). Each process gets a copy, so "
            "all of them draw the same numbers. Pass a seed with each item, and make the generator from that."
        )
    digest = packer.digest(driver.digest)
    serialized = SerializedFunction(
        digest, content, driver, tuple(packer.per_process_keys), packer.imports, packer.held
    )
    if parts and isinstance(content, bytes):
        _last_packed = parts, len(sys.modules), serialized
    return serialized


def _current_directory() -> bytes:
    try:
        return os.getcwdb()
    except OSError:  # It has been removed.
        return b""
