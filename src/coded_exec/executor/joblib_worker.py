"""What joblib's batches need on a worker."""

from collections.abc import Callable
from typing import Any

import numpy as np


def run_batch(_example: Any, batch: Callable[[], list[Any]]) -> list[Any]:
    return batch()


def mapped(
    span: tuple[str, bool, int, int], as_map: bool, shape: Any, dtype: Any, start: int, strides: Any
) -> Any:
    """A view of part of a file."""
    file, writable, offset, size = span
    whole = np.memmap(file, np.uint8, "r+" if writable else "r", offset, size)
    view = np.ndarray.__new__(np.memmap if as_map else np.ndarray, shape, dtype, whole, start, strides)
    if as_map:
        view.__array_finalize__(whole)  # so that it can be flushed
    return view
