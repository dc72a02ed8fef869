"""The functions that `Gram` runs on each part. Workers import this, so it does without SciPy."""

from typing import Any

import numpy as np

from ..buffers import Array

# Bytes of rows that are multiplied twice in a row, while they are still in the CPU's cache.
GRAM_BLOCK = 1 << 18


def describe(part: Any) -> tuple[int, bool, list[object] | None]:
    """A part's number of columns, whether it is complex, and a frame's labels."""
    rows = _rows(part)
    return rows.shape[1], rows.dtype.kind == "c", part.columns.tolist() if hasattr(part, "columns") else None


def _rows(part: Any) -> Any:
    """The part as a dense or sparse matrix of numbers."""
    rows = part
    if hasattr(part, "iloc"):
        rows = part.to_numpy()
        if rows.dtype == object:  # as with booleans beside numbers
            from ..data.inputs import check_matrix

            rows = check_matrix(part) if len(part) else np.empty(part.shape)
    plain = type(rows) in (np.ndarray, np.memmap) or hasattr(rows, "tocsr")
    if not plain or rows.ndim != 2 or rows.dtype.kind not in "biufc":
        found = (
            f"{type(part).__name__} of shape {part.shape}" if hasattr(part, "shape") else type(part).__name__
        )
        raise TypeError(
            f"gram needs parts that are matrices of numbers, not a {found}. Scatter the matrix alone."
        )
    return rows


def gram(part: object, x: Array) -> Array:
    """AᴴA·x, as the conjugate of Aᵀ·conj(A·x), so that A is neither conjugated nor transposed in memory."""
    rows = _rows(part)
    if not isinstance(rows, np.ndarray):
        return (rows.T @ (rows @ x).conj()).conj()
    total = np.zeros(x.shape, np.result_type(rows.dtype, x.dtype))
    # With many columns in x the blocks are taller, so that adding each block's result stays a small part of the work.
    step = max(GRAM_BLOCK // max(rows[:1].nbytes, 1), min(2 * x[:1].size, 128))
    for start in range(0, len(rows), step):
        block = rows[start : start + step].astype(total.dtype, copy=False)
        total += block.T.dot(block.dot(x).conj())
    return total.conj()
