"""The types and the size limit of arrays that travel between processes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MAX_ARRAY_BYTES = 2**32  # the largest argument of a job, and the largest reply of a worker


class BufferList(NamedTuple):
    """An array of bytes that is kept as a list of buffers, so that a large one can be sent without being copied.

    It has those attributes of a NumPy array that the channel uses.
    """

    buffers: list[Any]  # Each is `bytes` or a C-contiguous array.
    nbytes: int  # of all the buffers together
    dtype: np.dtype[np.uint8] = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int]:
        return (self.nbytes,)

    def tobytes(self) -> bytes:
        return b"".join(self.buffers)

    def joined(self) -> Array:
        return np.frombuffer(self.tobytes(), np.uint8)
