"""Users' matrices and vectors, checked and measured. Nothing here writes to them."""

import math
import sys
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from scipy import sparse

from .scaling import log_norms

# A 2-D ndarray, a galois array, or a CSR array with sorted indices and no duplicates.
Matrix: TypeAlias = Any


def field_of(array: Any) -> Any:
    """The class of a galois array, else None. Whoever has such an array has imported galois already."""
    galois = sys.modules.get("galois")
    return type(array) if galois and isinstance(array, galois.FieldArray) else None


def _numbers(name: str, value: Any) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Say what they stand for, as with .filled(0).")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"the rows of {name} must all have the same length") from error
    if array.dtype.kind not in "biufc":
        found = f"dtype {array.dtype}" if array.ndim else type(value).__name__
        raise TypeError(f"{name} must be an array of floats, complex numbers or 64-bit integers, not {found}")
    return array


def check_matrix(matrix: Any) -> Matrix:
    """The matrix in one of the forms that the codes take. It may share memory with the source."""
    if not sparse.issparse(matrix) and field_of(matrix) is None:
        matrix = _numbers("the matrix", matrix)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"the matrix must be 2-D and not empty; this has shape {matrix.shape}")
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix)
        matrix.check_format()  # SciPy's kernels trust the indices
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
    return matrix


def check_vector(x: Any, length: int, field: Any = None) -> np.ndarray:
    """x as a plain array of shape (length,) or (length, c), which may be the caller's own memory."""
    if type(x) is np.ndarray and field is None and x.dtype.kind in "biufc":
        array = x
    elif (own := field_of(x)) is not None:
        if own is not field:
            home = "the ordinary numbers" if field is None else f"another field, {field.name}"
            raise TypeError(f"x is over {own.name}, but the matrix is over {home}. Convert x first.")
        array = x.view(np.ndarray)
    elif field is not None:
        array = field(x).view(np.ndarray)  # galois refuses what is not an element
    else:
        array = _numbers("x", x.toarray() if sparse.issparse(x) else x)
    if array.ndim not in (1, 2) or len(array) != length or not array.size:
        raise ValueError(
            f"x must have shape ({length},) or ({length}, c), since the matrix has {length} columns; "
            f"this has shape {array.shape}"
        )
    return array


@dataclass(frozen=True)
class Survey:
    """What choosing a scheme needs to know of one row part."""

    shape: tuple[int, int]
    dtype: np.dtype
    stored: int | None = None  # the entries of a sparse part; None for a dense one
    terms: int = 0  # the most entries in a row
    smallest: float = math.inf  # log₂ of the norms of the rows that are not zero
    largest: float = -math.inf
    zero_rows: bool = False
    field: Any = None


def survey(matrix: Matrix) -> Survey:
    """Measures a checked matrix in one pass, and refuses NaN and infinity."""
    if (field := field_of(matrix)) is not None:
        return Survey(matrix.shape, matrix.dtype, terms=matrix.shape[1], field=field)
    logs = log_norms(matrix)
    filled = logs > -np.inf
    thin = sparse.issparse(matrix)
    return Survey(
        matrix.shape,
        matrix.dtype,
        stored=matrix.nnz if thin else None,
        terms=int(np.diff(matrix.indptr).max()) if thin else matrix.shape[1],
        smallest=float(logs.min(initial=np.inf, where=filled)),
        largest=float(logs.max()),
        zero_rows=not filled.all(),
    )


def _mirrors(matrix: Matrix, flip: Any) -> bool:
    """Whether the matrix equals `flip` of its transpose. A small sample settles most that do not."""
    if sparse.issparse(matrix):
        if not matrix.nnz:
            return True
        places = np.linspace(0, matrix.nnz - 1, 64).astype(int)
        rows = np.searchsorted(matrix.indptr, places, side="right") - 1
        if not np.array_equal(matrix.data[places], flip(matrix[matrix.indices[places], rows])):
            return False
        return not (matrix != flip(matrix.T)).nnz
    size, tile = len(matrix), 128
    plain = matrix.view(np.ndarray)
    return np.array_equal(plain[-1], flip(plain[:, -1])) and all(
        np.array_equal(plain[i : i + tile, j : j + tile], flip(plain[j : j + tile, i : i + tile].T))
        for i in range(0, size, tile)
        for j in range(i, size, tile)
    )


def symmetry(matrix: Matrix) -> Literal["symmetric", "hermitian"] | None:
    """Whether a checked matrix is exactly its own transpose or, failing that, its conjugate transpose."""
    if matrix.shape[0] != matrix.shape[1]:
        return None
    if _mirrors(matrix, lambda same: same):
        return "symmetric"
    return "hermitian" if matrix.dtype.kind == "c" and _mirrors(matrix, lambda part: part.conj()) else None
