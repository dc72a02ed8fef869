"""What `encode` takes, and the choice of how to read it."""

import mmap
import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from ..backend.objects import Nodes, is_dataset, is_reference, store
from ..codes.encoding import Scheme
from ..codes.survey import Survey, survey, symmetry
from ..data.dataframes import Labels, check_columns, column_labels, is_frame, row_labels, select_columns
from ..data.inputs import Matrix, check_matrix
from ..data.sources import PartSource, is_path, names_parquet, origins_of, require_order
from .batches import StoredShards
from .row_parts import RowParts

PARQUET_CELLS = 8_000_000  # of a large file, that one task reads
MAPPED_CELLS = 1_000_000  # of a memory-mapped array, that are converted at a time
MAX_MAPPED_PARTS = 256
ROUND = 360  # rows. Most numbers of blocks divide it, so that such parts need no padding.


class MatrixSource(Protocol):
    """A matrix that can be encoded. Those from `source_of` also have `symmetry()` and `transposed()`."""

    @property
    def surveys(self) -> Sequence[Survey]: ...

    @property
    def labels(self) -> Labels:
        """Of the columns, for `check_labels`."""

    def encode(self, scheme: Scheme, n: int, nodes: Nodes | None = None) -> StoredShards:
        """`nodes` has the node of each worker, whose object store gets its shards."""


class InMemoryMatrix:
    def __init__(self, matrix: Matrix, labels: Labels = None, index: Labels = None) -> None:
        self._matrix, self.labels, self._index = matrix, labels, index
        self.surveys = [survey(matrix)]

    def symmetry(self) -> str | None:
        return symmetry(self._matrix)

    def transposed(self) -> "InMemoryMatrix":
        return InMemoryMatrix(check_matrix(self._matrix.T), self._index, self.labels)

    def encode(self, scheme: Scheme, n: int, nodes: Nodes | None = None) -> StoredShards:
        notes, shards = scheme.encode(self._matrix)
        return [notes], [[store(*pair)] for pair in zip(shards, nodes or [None] * n, strict=True)]


class MappedMatrix(RowParts):
    """A memory-mapped array, which is never converted whole."""

    def __init__(self, array: Matrix, columns: list[Any] | None, timeout: float, show: bool | None) -> None:
        rows = max(MAPPED_CELLS // array.shape[1], len(array) // MAX_MAPPED_PARTS) // ROUND * ROUND or ROUND
        starts = range(0, len(array), rows)
        sources = [PartSource(f"the rows from {start:,}", array[start : start + rows]) for start in starts]
        super().__init__(sources, columns, timeout, show)
        self._whole = array if columns is None else None

    def symmetry(self) -> str | None:
        return None if self._whole is None else symmetry(self._whole)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _is_part(item: Any) -> bool:
    """As against a row of numbers."""
    whole = is_frame(item) or sparse.issparse(item) or (isinstance(item, np.ndarray) and item.ndim > 1)
    return whole or is_path(item) or is_reference(item) or is_dataset(item)


def source_of(
    matrix: Any, timeout: float, show: bool | None, columns: Any = None
) -> InMemoryMatrix | RowParts:
    columns = check_columns(columns)
    require_order(matrix)
    if is_path(matrix) and not (names_parquet(matrix) or os.path.isdir(os.path.expanduser(matrix))):
        raise TypeError(
            "encode reads a lone path only if it is Parquet. Give it a matrix, such as read_matrix(path), "
            "or a list of .npy or .npz row parts."
        )
    if is_path(matrix) or is_reference(matrix) or is_dataset(matrix):
        matrix = [matrix]
    if isinstance(matrix, list | tuple):
        if not matrix:
            raise ValueError(
                "the list of rows or row parts is empty. If it came from a pattern, no file matched."
            )
        if any(map(_is_part, matrix)):
            return RowParts(origins_of(matrix, timeout, PARQUET_CELLS), columns, timeout, show)
    if _is_mapped(matrix) and matrix.size > MAPPED_CELLS:
        return MappedMatrix(check_matrix(matrix), columns, timeout, show)
    if is_frame(matrix):
        frame = select_columns(matrix, columns)
        return InMemoryMatrix(check_matrix(frame), column_labels(frame), row_labels(frame))
    in_rows = isinstance(matrix, list | tuple) and columns is None
    return InMemoryMatrix(check_matrix(matrix, columns), row_labels(matrix[0]) if in_rows else None)
