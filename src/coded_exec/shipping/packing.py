"""How functions and their arguments leave the driver. A large buffer is stored once, however often it is sent."""

import hashlib
import operator
import os
import sys
import warnings
import weakref
from functools import cached_property
from typing import Any

import numpy as np

from ..backend.objects import store
from ..backend.primitives import (
    fetch,
    runtime_context,
)
from ..errors import CodedExecError
from . import pickling
from .functions import SerializedFunction
from .per_process import PerProcess, settle
from .pickling import LARGE, SplitPickle
from .snapshot import driver_environment

_STEP = 2**20
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_latest: tuple[list[Any], int, SerializedFunction | None] = (
    [],
    0,
    None,
)  # of a function that captures only constants


class _Stored:
    def __init__(self, content: np.ndarray) -> None:
        self.reference, self.size = store(content), content.size

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(fetch(self.reference)).digest()

    @cached_property
    def _view(self) -> np.ndarray:
        """It keeps the buffer from being spilled, so it is made only for one that is sent again."""
        return fetch(self.reference)

    def equals(self, content: np.ndarray) -> bool:
        """Comparing is several times as fast as hashing, and sees a change made in place."""
        stored = self._view
        return all(
            np.array_equal(stored[i : i + _STEP], content[i : i + _STEP]) for i in range(0, self.size, _STEP)
        )


_shelf: weakref.WeakValueDictionary[Any, _Stored] = weakref.WeakValueDictionary()


def _shelve(buffer: Any) -> _Stored:
    content = np.frombuffer(buffer, np.uint8)
    sample = content[:: content.size // 1024 | 1].tobytes()
    key = runtime_context().get_worker_id(), content.size, sample
    if (stored := _shelf.get(key)) is None or not stored.equals(content):
        stored = _shelf[key] = _Stored(content)
    return stored


class Packer(pickling.Pickler):
    """Packs one value. Keep its `held` until the replies are in."""

    def __init__(self) -> None:
        super().__init__(_shelve)
        self.residents: list[bytes] = []
        self.held: list[Any] = []
        self.size = 0

    def pack(self, value: Any, what: str) -> bytes | SplitPickle:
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
        if self.size < LARGE and not (self.buffers or self.references):
            return data
        self.size += sum(stored.size for stored in self.buffers)
        whole = [_shelve(data)] if len(data) >= LARGE else []
        self.held += self.buffers + whole
        references = [stored.reference for stored in self.buffers]
        return SplitPickle(whole[0].reference if whole else data, references, self.references)

    def digest(self, more: bytes) -> bytes:
        parts = [stored.digest for stored in self.buffers]
        parts += [repr(reference).encode() for reference in self.references]
        return hashlib.sha256(b"".join([self._data, *parts, more])).digest()[:16]

    def reduce_instance(self, kind: Any, value: Any) -> Any:
        if kind is not PerProcess:
            return super().reduce_instance(kind, value)
        inner = Packer()
        recipe = inner.pack(value.recipe, "an argument of per_process")
        self.residents.append(inner.digest(_folder()))  # an argument may be a relative path
        self.held += inner.held
        self.generators += inner.generators
        return settle, (self.residents[-1], recipe)


def pack(function: Any) -> SerializedFunction:
    """The function with what it captures now, and the driver's state."""
    global _latest
    state, parts, (before, imported, serialized) = driver_environment(), pickling.constants(function), _latest
    if serialized and parts and serialized.driver is state and imported == len(sys.modules):  # noqa: SIM102
        if len(parts) == len(before) and all(map(operator.is_, parts, before)):
            return serialized
    packer = Packer()
    content = packer.pack(function, "the function")
    if packer.generators:
        _warn(
            f"the function captures a random generator ({packer.generators[0]}). Each process gets a copy, so "
            "all of them draw the same numbers. Pass a seed with each item, and make the generator from that."
        )
    serialized = SerializedFunction(
        packer.digest(state.digest), content, state, tuple(packer.residents), packer.held
    )
    if parts and isinstance(content, bytes):
        _latest = parts, len(sys.modules), serialized
    return serialized


def _folder() -> bytes:
    try:
        return os.getcwdb()
    except OSError:  # it has been removed
        return b""


def _warn(message: str) -> None:
    """Points at the user's line, however deep in this package the call is."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
