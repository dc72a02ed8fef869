"""What choosing a scheme needs to know of a matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix, field_of
from .scaling import log_norms


@dataclass(frozen=True)
class Survey:
    """What choosing a scheme needs to know of one row part."""

    shape: tuple[int, int]
    dtype: np.dtype
    nnz: int | None = None  # the entries of a sparse part; None for a dense one
    terms: int = 0  # the most entries in a row
    min_log_norm: float = math.inf  # log₂ of the norms of the rows that are not zero
    max_log_norm: float = -math.inf
    zero_rows: bool = False
    field: Any = None

    def with_norms(self, logs: np.ndarray) -> "Survey":
        filled = logs > -np.inf
        min_log_norm = float(logs.min(initial=np.inf, where=filled))
        return replace(
            self, min_log_norm=min_log_norm, max_log_norm=float(logs.max()), zero_rows=not filled.all()
        )


def survey(matrix: Matrix) -> Survey:
    """Measures a checked matrix in one pass, and refuses NaN and infinity."""
    if (field := field_of(matrix)) is not None:
        return Survey(matrix.shape, matrix.dtype, terms=matrix.shape[1], field=field)
    thin = sparse.issparse(matrix)
    terms = int(np.diff(matrix.indptr).max()) if thin else matrix.shape[1]
    return Survey(matrix.shape, matrix.dtype, matrix.nnz if thin else None, terms).with_norms(
        log_norms(matrix)
    )


def stacked(surveys: Sequence[Survey]) -> Survey:
    """The survey of parts of one kind, one above the other."""
    first = surveys[0]
    return replace(
        first,
        shape=(sum(part.shape[0] for part in surveys), first.shape[1]),
        nnz=None if first.nnz is None else sum(part.nnz or 0 for part in surveys),
        terms=max(part.terms for part in surveys),
        min_log_norm=min(part.min_log_norm for part in surveys),
        max_log_norm=max(part.max_log_norm for part in surveys),
        zero_rows=any(part.zero_rows for part in surveys),
    )


def _equals_transpose(matrix: Matrix, flip: Any) -> bool:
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
    if _equals_transpose(matrix, lambda same: same):
        return "symmetric"
    return (
        "hermitian"
        if matrix.dtype.kind == "c" and _equals_transpose(matrix, lambda part: part.conj())
        else None
    )
