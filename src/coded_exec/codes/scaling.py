"""Row norms, and the scaling of rows by powers of two.

Multiplying by a power of two changes only a float's exponent, so it rounds nothing. Norms are kept as base-2
logarithms, which neither overflow nor underflow.
"""

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix
from ..errors import AccuracyError

STRIP = 1 << 17  # The entries that are converted at a time, so that temporaries stay in cache.
MIN_FLOAT32_EXPONENT = -132  # Below 2 to this power, float32 has too few digits left.
ZERO_ROW = -30_000  # The exponent of a row of zeros. Scaling back by it turns any rounding noise into 0.
_BREAKDOWN = (
    "If a solver sent this x, the solver has broken down. Check that its right-hand side is finite, that its "
    "steps are not too long, and that the matrix suits it: cg needs a symmetric positive definite one."
)


def strips(array: np.ndarray) -> list[slice]:
    """Slices that cut the array's rows into runs of about STRIP entries."""
    step = max(1, STRIP // array.shape[1])
    return [slice(start, start + step) for start in range(0, len(array), step)]


def as_real(array: np.ndarray) -> np.ndarray:
    """A view with each complex number as two reals, side by side."""
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


def doubles(array: np.ndarray) -> np.ndarray:
    """The array in double precision and C order, complex numbers as pairs. Copied only if need be."""
    return as_real(np.ascontiguousarray(array, complex if array.dtype.kind == "c" else float))


def _dense_log_norms(rows: np.ndarray, name: str) -> np.ndarray:
    squares = np.vecdot(rows, rows)
    logs = np.log2(squares) / 2
    # Squares overflow and underflow long before the entries do, so extreme rows are scaled and measured again.
    # Rows of zeros and rows with NaN come this way too.
    if (odd := ~(np.abs(logs) < 450)).any():
        rows = rows[odd]
        largest = np.abs(rows).max(axis=1)
        _require_finite(largest, name)
        exponents = np.frexp(largest)[1]
        rows = np.ldexp(rows, -exponents[:, None])
        logs[odd] = np.log2(np.vecdot(rows, rows)) / 2 + exponents
    return logs


def _sparse_log_norms(matrix: sparse.csr_array, name: str) -> np.ndarray:
    values = doubles(matrix.data)
    _require_finite(values, name)
    bounds = matrix.indptr.astype(np.intp) * (2 if matrix.dtype.kind == "c" else 1)
    lengths = np.diff(bounds)
    filled = lengths > 0
    starts = bounds[:-1][filled]
    exponents = np.frexp(np.maximum.reduceat(np.abs(values), starts))[1]
    values = np.ldexp(values, np.repeat(-exponents, lengths[filled]))
    logs = np.full(len(lengths), -np.inf)
    logs[filled] = np.log2(np.add.reduceat(np.square(values, out=values), starts)) / 2 + exponents
    return logs


def _require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        remedy = _BREAKDOWN if name == "x" else "Replace those entries, or drop their rows."
        raise ValueError(
            f"{name} holds NaN or infinity, which a code would spread to other results. {remedy}"
        )


def log_norms(matrix: Matrix, name: str = "the matrix") -> np.ndarray:
    """log₂ of each row's Euclidean norm, or −∞ for a row of zeros. NaN and infinity are refused under `name`."""
    with np.errstate(all="ignore"):
        if sparse.issparse(matrix):
            return _sparse_log_norms(matrix, name)
        return np.concatenate([_dense_log_norms(doubles(matrix[rows]), name) for rows in strips(matrix)])


def row_exponents(matrix: Matrix, name: str = "the matrix", norms: np.ndarray | None = None) -> np.ndarray:
    """For each row, the e that puts its norm in (2ᵉ⁻¹, 2ᵉ]. `norms` are their logarithms, if those are known."""
    logs = log_norms(matrix, name) if norms is None else norms
    return np.where(logs > -np.inf, np.ceil(logs), ZERO_ROW).astype(np.int16)


def scaled(rows: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Each dense row divided by 2 to its exponent, in the form that `doubles` gives."""
    with np.errstate(under="ignore"):
        return np.ldexp(doubles(rows), -exponents[:, None].astype(np.intc))


def scale_back(value: np.ndarray, *exponents: np.ndarray | int | None) -> None:
    """Undoes the scaling of the matrix and of x, by multiplying in place by 2 to the sum of the exponents.

    The exponents are added first, so that nothing overflows on the way unless the result itself does.
    """
    total = np.asarray(sum(np.asarray(part, np.intc) for part in exponents if part is not None))
    with np.errstate(over="ignore", under="ignore"):
        np.ldexp(value, total, out=value)
    if not np.isfinite(value).all():
        raise AccuracyError(f"the product is too large for {value.dtype}. Scale the matrix or x down.")
    if value.dtype == np.float32 and ((total > ZERO_ROW // 2) & (total < MIN_FLOAT32_EXPONENT)).any():
        raise AccuracyError("the product is too small for float32. Leave dtype= out for double precision.")
