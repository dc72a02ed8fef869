"""What the master and a worker say to each other, on either transport, and how a worker answers a task."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from ..codes.shard import Shard

# Every task is answered by exactly one of LAST, STOPPED and FAILED, after a PIECE for each earlier chunk.
TASK, STOP, PIECE, LAST, STOPPED, FAILED, KINDS = range(7)
LARGEST_ARRAY = 2**32  # bytes in a vector or a reply
_OVERSLEEP = 0.0003  # a sleep ends about this late, so the last of an injected time is spent polling

Reply = tuple[int, int, NDArray[Any] | None]  # kind, chunk, and the result or the text of an error


def answer(
    shards: Mapping[int, "Shard"],
    matrix: int,
    x: NDArray[Any],
    chunks: int,
    delays: Sequence[float],
    arrived: float,
    stopped: Callable[[float], bool],
) -> Iterator[Reply]:
    """Computes each chunk, then waits out the rest of its injected time, counted from `arrived`.

    `stopped(seconds)` waits up to that long for the task to become stale, and says whether it has.
    """
    try:
        shard = shards[matrix]
        for chunk in range(chunks):
            value = None if chunk and stopped(0) else shard.multiply(chunk, x, lambda: stopped(0))
            while delays and value is not None and (left := arrived + delays[chunk] - time.monotonic()) > 0:
                if stopped(min(max(left - _OVERSLEEP, 0), 3600)):
                    value = None
            if value is None:
                yield STOPPED, chunk, None
                return
            if value.nbytes > LARGEST_ARRAY:
                raise ValueError(
                    "a worker's result passes the limit of 4 GiB. Multiply fewer columns at a time."
                )
            yield LAST if chunk == chunks - 1 else PIECE, chunk, value
    except Exception as error:
        yield FAILED, 0, np.frombuffer(f"{type(error).__name__}: {error}".encode()[:2000], np.uint8)
