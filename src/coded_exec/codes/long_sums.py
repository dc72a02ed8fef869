"""Products whose long sums keep their error bound. Workers import this, so it imports NumPy alone.

The bound in `real.py` takes rounding errors to be independent, so that they mostly cancel. But in a long sum of
like terms they all fall the same way, and the error grows with the length. So a long sum is made in short runs,
and the runs are then added in double precision.
"""

import math

import numpy as np

# The longest rows that are summed in one go, keyed by the bytes in a real number.
MAX_DENSE_TERMS = {4: 16, 8: 16_384}
MAX_SPARSE_TERMS = {4: 16, 8: 256}
RUN = 4096  # The columns in one run of a dense matrix.
DOT = 256  # The terms in one single-precision dot product. BLAS adds them in many lanes, each a short sum.
TILE = 1 << 17  # The entries that are widened to double precision at a time, so as to stay in cache.


def real_size(array: np.ndarray) -> int:
    """The bytes in one real number of the array: 4 in single precision and 8 in double."""
    return array.itemsize // (2 if array.dtype.kind == "c" else 1)


def dense_product(rows: np.ndarray, x: np.ndarray) -> np.ndarray:
    """rows @ x, for rows longer than MAX_DENSE_TERMS."""
    height, width = rows.shape
    if real_size(rows) == 8:
        whole = width - width % RUN
        by_run = rows[:, :whole].reshape(height, -1, RUN).swapaxes(0, 1)
        runs = by_run @ x[:whole].reshape(-1, RUN, x.shape[1])
        return runs.sum(axis=0) + rows[:, whole:] @ x[whole:]
    wide = np.result_type(rows.dtype, float)
    if x.shape[1] == 1 and rows.dtype.kind == "f":  # Widening the rows would take twice as long.
        whole = width - width % DOT
        total = np.vecdot(rows[:, whole:], x[whole:, 0])
        if whole:
            runs = np.vecdot(rows[:, :whole].reshape(height, -1, DOT), x[:whole].reshape(-1, DOT))
            total += runs.sum(axis=1, dtype=wide)
        return total[:, None]
    # Otherwise the whole product is made in double precision, one tile at a time.
    total = np.zeros((height, x.shape[1]), wide)
    across = min(width, max(RUN, TILE // height))
    down = max(TILE // across, min(2 * x.shape[1], 128))  # BLAS packs x again on every call.
    for left in range(0, width, across):
        part = x[left : left + across].astype(wide)
        for top in range(0, height, down):
            total[top : top + down] += rows[top : top + down, left : left + across].astype(wide).dot(part)
    return total.astype(rows.dtype)


def sparse_runs(indptr: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Cuts a CSR matrix's rows into short runs, or gives None if all the rows are short already.

    It returns two index pointers: from each run to its first entry, and from each row to its first run. `size` is
    the matrix's `real_size`.
    """
    lengths = np.diff(indptr)
    if (longest := int(lengths.max())) <= MAX_SPARSE_TERMS[size]:
        return None
    run = MAX_SPARSE_TERMS[size] if size == 4 else max(MAX_SPARSE_TERMS[size], math.isqrt(longest))
    counts = -(-lengths // run)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    starts = np.repeat(indptr[:-1] - run * firsts[:-1], counts) + run * np.arange(firsts[-1])
    return np.append(starts, indptr[-1]).astype(indptr.dtype), firsts.astype(indptr.dtype)
