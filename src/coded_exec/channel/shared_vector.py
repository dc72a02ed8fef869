"""x is written once to shared memory for the workers on the master's own host (Linux only).

One buffer is enough. Jobs run one at a time, so a worker that reads while it is being overwritten is
working on a stale task, whose reply is never used. So no kernel may use a value of x as an unchecked index.
"""

import contextlib
import math
import mmap
import os
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

WORTHWHILE = 2048  # bytes. Below this, a copy in each socket is as fast.

Place = tuple[str, str]  # a path under /proc, and the random name that it must lead to


class SharedVector:
    def __init__(self, descriptor: int, access: int, place: Place) -> None:
        self.place = place
        self._file = os.fdopen(descriptor, "rb", buffering=0)
        self._access = access
        self._memory: mmap.mmap | None = None
        self._view: NDArray[Any] = np.empty(0)  # a solver's x keeps its form, so the latest view is kept

    @classmethod
    def create(cls) -> "SharedVector | None":
        """The master's side. The memory has no file, so it goes when its last process does."""
        with contextlib.suppress(AttributeError, OSError):
            name = f"coded-exec-{secrets.token_hex(16)}"
            descriptor = os.memfd_create(name)
            return cls(descriptor, mmap.ACCESS_WRITE, (f"/proc/{os.getpid()}/fd/{descriptor}", name))
        return None

    @classmethod
    def find(cls, place: Place | None) -> "SharedVector | None":
        """The worker's side. None on another host."""
        with contextlib.suppress(OSError):
            if place and place[1] in os.readlink(place[0]):
                return cls(os.open(place[0], os.O_RDONLY), mmap.ACCESS_READ, place)
        return None

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        if self._view.shape == shape and self._view.dtype == dtype:
            return self._view
        size = math.prod(shape) * dtype.itemsize
        if self._memory is None or len(self._memory) < size:
            if self._access == mmap.ACCESS_WRITE:
                os.ftruncate(self._file.fileno(), size)
            self._memory = mmap.mmap(self._file.fileno(), size, access=self._access)
        self._view = np.ndarray(shape, dtype, self._memory)
        return self._view

    def close(self) -> None:
        self._memory, self._view = None, np.empty(0)
        self._file.close()
