"""Products whose long sums keep their error bound. Workers import this, so it imports NumPy alone.

The bound takes rounding errors to be independent, but a long run of like terms rounds all one way. So a long sum
is made in short runs, which are then added in double precision.
"""

import math

import numpy as np

# By the bytes in a real number: the most terms that are added in one go.
MAX_DENSE_TERMS = {4: 16, 8: 16_384}
MAX_SPARSE_TERMS = {4: 16, 8: 256}
RUN = 4096  # columns of a dense matrix
DOT = 256  # terms of one dot product in single precision, which BLAS adds in many lanes
TILE = 1 << 17  # entries widened at a time, to stay in cache


def real_size(array: np.ndarray) -> int:
    return array.itemsize // (2 if array.dtype.kind == "c" else 1)


def dense_product(rows: np.ndarray, x: np.ndarray) -> np.ndarray:
    height, width = rows.shape
    if real_size(rows) == 8:
        whole = width - width % RUN
        runs = rows[:, :whole].reshape(height, -1, RUN).swapaxes(0, 1) @ x[:whole].reshape(
            -1, RUN, x.shape[1]
        )
        return runs.sum(axis=0) + rows[:, whole:] @ x[whole:]
    wide = np.result_type(rows.dtype, float)
    if x.shape[1] == 1 and rows.dtype.kind == "f":  # widening the rows would take twice as long
        whole = width - width % DOT
        total = np.vecdot(rows[:, whole:], x[whole:, 0])
        if whole:
            runs = np.vecdot(rows[:, :whole].reshape(height, -1, DOT), x[:whole].reshape(-1, DOT))
            total += runs.sum(axis=1, dtype=wide)
        return total[:, None]
    total = np.zeros((height, x.shape[1]), wide)
    across = min(width, max(RUN, TILE // height))
    down = max(TILE // across, min(2 * x.shape[1], 128))  # BLAS packs x again on every call
    for left in range(0, width, across):
        part = x[left : left + across].astype(wide)
        for top in range(0, height, down):
            total[top : top + down] += rows[top : top + down, left : left + across].astype(wide).dot(part)
    return total.astype(rows.dtype)


def sparse_runs(indptr: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    """A CSR matrix's rows cut into runs: each run's first entry, and each row's first run. None if all are short."""
    lengths = np.diff(indptr)
    if (longest := int(lengths.max())) <= MAX_SPARSE_TERMS[size]:
        return None
    run = MAX_SPARSE_TERMS[size] if size == 4 else max(MAX_SPARSE_TERMS[size], math.isqrt(longest))
    counts = -(-lengths // run)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    starts = np.repeat(indptr[:-1] - run * firsts[:-1], counts) + run * np.arange(firsts[-1])
    return np.append(starts, indptr[-1]).astype(indptr.dtype), firsts.astype(indptr.dtype)
