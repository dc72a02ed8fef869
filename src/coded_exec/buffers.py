"""Arrays as they travel between processes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MAX_ARRAY_BYTES = 2**32  # bytes in an argument or a reply


class BufferList(NamedTuple):
    """An array of bytes that still lies in several places, so that a large one is sent without being joined."""

    buffers: list[Any]
    nbytes: int
    dtype: np.dtype[Any] = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int]:
        return (self.nbytes,)

    def tobytes(self) -> bytes:
        return b"".join(self.buffers)

    def joined(self) -> Array:
        return np.frombuffer(self.tobytes(), np.uint8)
