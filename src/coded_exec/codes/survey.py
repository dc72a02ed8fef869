"""The few facts about a matrix that decide how it is encoded: its shape, type, sparsity, row norms and symmetry.

Each row part is surveyed where it lies, so the driver can choose a scheme without seeing the matrix.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ..data.inputs import GaloisField, Matrix, field_of
from .scaling import log_norms


class RowSizes(NamedTuple):
    log_norms: np.ndarray  # log₂ of each row's norm.
    terms: np.ndarray | int  # The entries in each row, or one number if all rows have as many.


def row_sizes(matrix: Matrix) -> RowSizes:
    terms = matrix.shape[1] if isinstance(matrix, np.ndarray) else np.diff(matrix.indptr).astype(np.int64)
    return RowSizes(log_norms(matrix), terms)


@dataclass(frozen=True)
class Survey:
    """What choosing a scheme needs to know of one row part."""

    shape: tuple[int, int]
    dtype: np.dtype
    nnz: int | None = None  # The stored entries of a sparse part, or None for a dense one.
    terms: int = 0  # The most entries in a row, which is the length of the longest sum in a product.
    min_log_norm: float = math.inf  # log₂ of the least norm of a row that is not zero.
    max_log_norm: float = -math.inf
    zero_rows: bool = False  # Whether any row is all zeros.
    field: "GaloisField | None" = None  # If there is one, the rows are not measured.

    @property
    def entries(self) -> int:
        return math.prod(self.shape) if self.nnz is None else self.nnz


def survey_of_rows(shape: tuple[int, int], dtype: np.dtype, nnz: int | None, rows: RowSizes) -> Survey:
    filled = rows.log_norms > -np.inf
    least, most = float(rows.log_norms.min(initial=np.inf, where=filled)), float(rows.log_norms.max())
    return Survey(shape, dtype, nnz, int(np.max(rows.terms)), least, most, zero_rows=not filled.all())


def survey(matrix: Matrix) -> Survey:
    """Measures a checked matrix in one pass, and refuses NaN and infinity."""
    if (field := field_of(matrix)) is not None:
        return Survey(matrix.shape, matrix.dtype, field=field)
    nnz = None if isinstance(matrix, np.ndarray) else matrix.nnz
    return survey_of_rows(matrix.shape, matrix.dtype, nnz, row_sizes(matrix))


def stacked(surveys: Sequence[Survey]) -> Survey:
    """The survey of parts of one kind, stacked one above the other."""
    first = surveys[0]
    return replace(
        first,
        shape=(sum(part.shape[0] for part in surveys), first.shape[1]),
        nnz=None if first.nnz is None else sum(part.entries for part in surveys),
        terms=max(part.terms for part in surveys),
        min_log_norm=min(part.min_log_norm for part in surveys),
        max_log_norm=max(part.max_log_norm for part in surveys),
        zero_rows=any(part.zero_rows for part in surveys),
    )


def _equals_transpose(matrix: Matrix, flip: Callable[[Matrix], Matrix]) -> bool:
    """Whether the matrix equals `flip` of its transpose. A small sample, tried first, settles most that do not."""
    if isinstance(matrix, np.ndarray):
        size, tile = len(matrix), 128  # Tiles keep the transposed reads in cache.
        plain = matrix.view(np.ndarray)
        return np.array_equal(plain[-1], flip(plain[:, -1])) and all(
            np.array_equal(plain[i : i + tile, j : j + tile], flip(plain[j : j + tile, i : i + tile].T))
            for i in range(0, size, tile)
            for j in range(i, size, tile)
        )
    if not matrix.nnz:
        return True
    places = np.linspace(0, matrix.nnz - 1, 64).astype(int)
    rows = np.searchsorted(matrix.indptr, places, side="right") - 1
    sample_agrees = np.array_equal(matrix.data[places], flip(matrix[matrix.indices[places], rows]))
    return sample_agrees and not (matrix != flip(matrix.T)).nnz


def symmetry(matrix: Matrix) -> Literal["symmetric", "hermitian"] | None:
    """Whether a checked matrix is exactly its own transpose or, failing that, its conjugate transpose.

    Such a matrix needs no second encoded copy for products with its transpose.
    """
    if matrix.shape[0] != matrix.shape[1]:
        return None
    if _equals_transpose(matrix, lambda same: same):
        return "symmetric"
    hermitian = matrix.dtype.kind == "c" and _equals_transpose(matrix, lambda part: part.conj())
    return "hermitian" if hermitian else None
