"""Chooses how to read the matrix that `encode` was given: whole in the driver, or one row part at a time."""

import mmap
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..backend.objects import NodeIds, store
from ..codes.scheme import Scheme
from ..codes.survey import Survey, survey, symmetry
from ..data.dataframes import Columns, Labels, check_columns, row_labels
from ..data.inputs import Matrix, check_matrix, labelled_matrix
from ..data.sources import PartSource, locate_parts
from .batches import StoredShards
from .row_parts import RowParts

PARQUET_CELLS = 8_000_000  # The cells of a large Parquet file that one task reads.
MAPPED_CELLS = 1_000_000  # The cells of a memory-mapped array that are converted at a time.
MAX_MAPPED_PARTS = 256  # A huge memory-mapped array gets larger parts, so that there are about this many.
# A mapped array's parts have a multiple of this many rows. Most numbers of blocks divide it, so few need padding.
ROUND_ROWS = 360


class MatrixSource(Protocol):
    """A surveyed matrix that can be encoded. Those from `source_of` also have `symmetry()` and `transposed()`."""

    labels: Labels  # The columns' labels, which an x with labels must match.

    @property
    def surveys(self) -> Sequence[Survey]:
        """One survey for each part that is encoded on its own."""

    def encode(self, scheme: Scheme, n: int, nodes: NodeIds | None = None) -> StoredShards:
        """Encodes the matrix for n workers. `nodes` has the node of each, whose object store gets its shards."""


class InMemoryMatrix:
    """A `MatrixSource` that the driver encodes in one go. `index` holds the labels of its rows."""

    def __init__(self, matrix: Matrix, labels: Labels, index: Labels) -> None:
        self._matrix, self.labels, self._index = matrix, labels, index
        self.surveys = [survey(matrix)]

    def symmetry(self) -> str | None:
        return symmetry(self._matrix)

    def transposed(self) -> "InMemoryMatrix":
        return InMemoryMatrix(check_matrix(self._matrix.T), self._index, self.labels)

    def encode(self, scheme: Scheme, n: int, nodes: NodeIds | None = None) -> StoredShards:
        exponents, shards = scheme.encode(self._matrix)
        return [exponents], [[store(*pair)] for pair in zip(shards, nodes or [None] * n, strict=True)], [1]


def _mapped_parts(array: Matrix, columns: Columns, timeout: float, show: bool | None) -> RowParts:
    """A memory-mapped array as row parts, so that it is never converted whole."""
    wanted = max(MAPPED_CELLS // array.shape[1], len(array) // MAX_MAPPED_PARTS)
    rows = max(1, wanted // ROUND_ROWS) * ROUND_ROWS
    sources = [PartSource(f"the rows from {i:,}", array[i : i + rows]) for i in range(0, len(array), rows)]
    parts = RowParts(sources, columns, timeout, show)
    parts.whole = array if columns is None else None
    return parts


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def source_of(
    matrix: object, timeout: float, show: bool | None, columns: object = None
) -> InMemoryMatrix | RowParts:
    """Checks and surveys the user's matrix. `show` is the user's `progress=`."""
    chosen = check_columns(columns)
    if (sources := locate_parts(matrix, timeout, matrix=True, cells=PARQUET_CELLS)) is not None:
        return RowParts(sources, chosen, timeout, show)
    if isinstance(matrix, np.ndarray) and _is_mapped(matrix) and matrix.size > MAPPED_CELLS:
        return _mapped_parts(check_matrix(matrix), chosen, timeout, show)
    checked, labels = labelled_matrix(matrix, chosen)
    if isinstance(matrix, list | tuple) and chosen is None:
        labels = row_labels(matrix[0])  # If the rows are pandas Series, their index names the columns.
    return InMemoryMatrix(checked, labels, row_labels(matrix))
