"""Encoding a matrix that comes in bands of columns, as the transpose of row parts does.

A code mixes rows, so each band can be encoded alone, once the norms of the whole rows are known. A worker's
shards of the bands, put side by side, are then the shard that the whole matrix would have given.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix
from .blocks import sparse_blocks, sparse_rows
from .shard import Block, Shard, SparseBlock
from .survey import RowSizes, Survey, survey_of_rows


def column_band(part: Matrix, whole: Survey | None = None) -> Matrix:
    """A row part as a band of the transpose. A dense part is made sparse if the `whole` transpose is sparse."""
    if not isinstance(part, np.ndarray):
        return part.T.tocsr()
    if whole is None or whole.nnz is None:
        return part.T
    # SciPy takes neither half precision nor the other byte order.
    dtype = np.float32 if part.dtype.char == "e" else part.dtype.newbyteorder("=")
    return sparse.csr_array(part.T.astype(dtype, copy=False))


def joined_row_sizes(bands: Iterable[RowSizes]) -> RowSizes:
    """The sizes of whole rows, from their sizes in each band. Squared norms are added as logarithms."""

    def join(left: RowSizes, right: RowSizes) -> RowSizes:
        return RowSizes(np.logaddexp2(2 * left.log_norms, 2 * right.log_norms) / 2, left.terms + right.terms)

    return reduce(join, bands)


def transposed_survey(parts: Sequence[Survey], rows: RowSizes | None) -> Survey:
    """The survey of these row parts' transpose, which is sparse if any part is. `rows` is None in a finite field."""
    shape = parts[0].shape[1], sum(part.shape[0] for part in parts)
    if rows is None:
        return replace(parts[0], shape=shape)
    dtypes = {part.dtype for part in parts}
    # NumPy would promote a mix of int64 and uint64 to floats.
    dtype = np.dtype(np.int64) if all(each.kind in "biu" for each in dtypes) else np.result_type(*dtypes)
    dense = all(part.nnz is None for part in parts)
    return survey_of_rows(shape, dtype, None if dense else sum(part.entries for part in parts), rows)


def side_by_side(whole: Survey, widths: Sequence[int], shards: Sequence[Shard]) -> Shard:
    """Joins one worker's shards of bands that have these numbers of columns."""
    if len(shards) == 1:
        return shards[0]
    # Among residues, a complex entry takes two columns.
    reals = [width * (2 if whole.dtype.kind == "c" else 1) for width in widths]
    return Shard([_piece(bands, reals) for bands in zip(*(shard.chunks for shard in shards), strict=True)])


def _piece(bands: Sequence[Sequence[Block]], widths: Sequence[int]) -> Sequence[Block]:
    # Each sparse band was cut into strips at rows of its own, so those are undone and cut afresh.
    strips = [[block for block in band if isinstance(block, SparseBlock)] for band in bands]
    if strips[0]:
        return sparse_blocks(sparse.hstack([sparse_rows(band) for band in strips], "csr"))
    return [blocks[0].beside(blocks, widths) for blocks in zip(*bands, strict=True)]
