"""What joblib's batches need on a worker. It is apart from the back end, which imports the driver's half."""

from collections.abc import Callable

import numpy as np


def run_batch(_example: object, batch: Callable[[], list[object]]) -> list[object]:
    """`_example` is one of the batch's functions. It is here only so that unpickling this imports its modules."""
    return batch()


def mapped(
    span: tuple[str, bool, int, int],
    as_map: bool,
    shape: tuple[int, ...],
    dtype: np.dtype,
    start: int,
    strides: tuple[int, ...],
) -> np.ndarray:
    """Rebuilds a view of a memory map. `span` is the whole map, and `start` the view's offset in it, in bytes."""
    file, writable, offset, size = span
    whole = np.memmap(file, np.uint8, "r+" if writable else "r", offset, size)
    view = np.ndarray.__new__(np.memmap if as_map else np.ndarray, shape, dtype, whole, start, strides)
    if as_map:
        view.__array_finalize__(whole)  # so that it can be flushed
    return view


def masked(data: np.ndarray, mask: np.ndarray | None, fill_value: np.generic, hard: bool) -> np.ndarray:
    """Rebuilds a masked array without copying its data, which is a view of a memory map."""
    return np.ma.MaskedArray(
        data, np.ma.nomask if mask is None else mask, fill_value=fill_value, hard_mask=hard
    )


def subclass_view(plain: np.ndarray, kind: type[np.ndarray], attributes: dict[str, object]) -> np.ndarray:
    """Gives a view of a memory map its class and its attributes again."""
    view = plain.view(kind)
    if attributes:
        vars(view).update(attributes)
    return view
