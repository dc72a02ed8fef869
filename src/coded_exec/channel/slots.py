"""Shared memory through which the workers of one node read a single copy of a job's argument (Linux only).

The memory is divided into numbered slots, one for each job that is using it. scheduling/broadcast.py decides who
fills a slot, and when it may be used again.
"""

import contextlib
import ctypes
import math
import mmap
import os
import secrets

import numpy as np

from ..buffers import MAX_ARRAY_BYTES, Array
from .frames import DTYPES, SlotsAddress

MAX_SLOTS = 2048  # Each has room for the largest argument, but takes no memory until it is written.
_MFD_CLOEXEC = 1  # Linux's flag that keeps a descriptor from being inherited by other programs


def _memfd_create(name: str) -> int:
    """Calls libc, since `os.memfd_create` is missing from a Python that was built for old systems, as conda's is."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), "no shared memory")
    return descriptor


class Slots:
    """One process's view of a set of slots. Their creator writes them, and other processes open them through /proc.

    The slots are one sparse file in memory that is in no folder. So it takes only the pages that are written, and is
    freed when the last process that uses it ends, even if that was killed.
    """

    def __init__(self, descriptor: int, access: int, address: SlotsAddress) -> None:
        self.address = address
        self._file = os.fdopen(descriptor, "rb", buffering=0)
        self._access = access  # `mmap.ACCESS_WRITE` for the creator, and `mmap.ACCESS_READ` for others
        self._maps: dict[int, mmap.mmap] = {}  # by slot, each as long as the largest array that it has held
        # The dtype, shape and array that each slot was last used with, since a solver's vectors all have one form.
        self._views: dict[int, tuple[int, tuple[int, ...], Array]] = {}

    @classmethod
    def create(cls) -> "Slots | None":
        """Makes slots for this process to write. Returns None on a system that cannot."""
        with contextlib.suppress(AttributeError, OSError):
            name = f"coded-exec-{secrets.token_hex(16)}"
            descriptor = _memfd_create(name)
            slots = cls(descriptor, mmap.ACCESS_WRITE, (f"/proc/{os.getpid()}/fd/{descriptor}", name))
            os.ftruncate(descriptor, MAX_SLOTS * MAX_ARRAY_BYTES)
            return slots
        return None

    @classmethod
    def find(cls, address: SlotsAddress) -> "Slots | None":
        """Opens another process's slots for reading. Returns None if that process is on another host, or has gone."""
        path, name = address
        with contextlib.suppress(OSError):
            if name in os.readlink(path):
                slots = cls(descriptor := os.open(path, os.O_RDONLY), mmap.ACCESS_READ, address)
                # Between the check and the opening, the path may have come to mean another file.
                if name in os.readlink(f"/proc/self/fd/{descriptor}"):
                    return slots
        return None

    def array(self, slot: int, dtype: int, shape: tuple[int, ...]) -> Array:
        """A view of the start of that slot. `dtype` is a position in `DTYPES`."""
        last = self._views.get(slot)
        if last and last[0] == dtype and last[1] == shape:
            return last[2]
        size = math.prod(shape) * DTYPES[dtype].itemsize
        if len(self._maps.get(slot, b"")) < size:
            offset = slot * MAX_ARRAY_BYTES
            self._maps[slot] = mmap.mmap(self._file.fileno(), size, access=self._access, offset=offset)
        view = np.ndarray(shape, DTYPES[dtype], self._maps[slot])
        self._views[slot] = dtype, shape, view
        return view

    def close(self) -> None:
        self._views.clear()
        self._maps.clear()
        self._file.close()

    __del__ = close
