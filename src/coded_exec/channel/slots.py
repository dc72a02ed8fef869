"""Numbered slots of memory that the processes of one node share (Linux only)."""

import contextlib
import ctypes
import math
import mmap
import os
import secrets

import numpy as np

from ..buffers import MAX_ARRAY_BYTES, Array
from .frames import DTYPES, SlotsAddress

MAX_SLOTS = 2048
_CLOSE_ON_EXEC = 1


def _memory_file(name: str) -> int:
    """`os.memfd_create`, which is left out of a Python that was built for old systems, as conda's is."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), "no shared memory")
    return descriptor


class Slots:
    """One sparse file with no name, so it takes only the pages that are written, and goes with its last process."""

    def __init__(self, descriptor: int, access: int, place: SlotsAddress) -> None:
        self.place = place
        self._file = os.fdopen(descriptor, "rb", buffering=0)
        self._access = access
        self._maps: dict[int, mmap.mmap] = {}
        self._views: dict[int, tuple[int, tuple[int, ...], Array]] = {}  # a solver's x keeps its form

    @classmethod
    def create(cls) -> "Slots | None":
        with contextlib.suppress(AttributeError, OSError):
            name = f"coded-exec-{secrets.token_hex(16)}"
            descriptor = _memory_file(name)
            slots = cls(descriptor, mmap.ACCESS_WRITE, (f"/proc/{os.getpid()}/fd/{descriptor}", name))
            os.ftruncate(descriptor, MAX_SLOTS * MAX_ARRAY_BYTES)
            return slots
        return None

    @classmethod
    def find(cls, place: SlotsAddress | None) -> "Slots | None":
        """Another process's, to read. None if it is on another host, or has gone."""
        with contextlib.suppress(OSError):
            if place and place[1] in os.readlink(place[0]):
                slots = cls(descriptor := os.open(place[0], os.O_RDONLY), mmap.ACCESS_READ, place)
                # The number may just have been reused.
                if place[1] in os.readlink(f"/proc/self/fd/{descriptor}"):
                    return slots
        return None

    def array(self, slot: int, dtype: int, shape: tuple[int, ...]) -> Array:
        known = self._views.get(slot)
        if known and known[0] == dtype and known[1] == shape:
            return known[2]
        size = math.prod(shape) * DTYPES[dtype].itemsize
        if len(self._maps.get(slot, b"")) < size:
            self._maps[slot] = mmap.mmap(
                self._file.fileno(), size, access=self._access, offset=slot * MAX_ARRAY_BYTES
            )
        view = np.ndarray(shape, DTYPES[dtype], self._maps[slot])
        self._views[slot] = dtype, shape, view
        return view

    def close(self) -> None:
        self._views.clear()
        self._maps.clear()
        self._file.close()

    __del__ = close
