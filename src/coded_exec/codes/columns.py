"""A matrix that comes a few columns at a time, as the transpose of row parts does.

A code mixes rows, so each band of columns can be encoded alone, once its rows' whole norms are known. A worker's
shards of the bands, side by side, are then the shard that the whole matrix would have given.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix
from .blocks import sparse_blocks, strip_rows
from .scaling import log_norms
from .shard import Block, ResidueStack, Shard, SparseBlock
from .survey import Survey


class RowNorms(NamedTuple):
    """For each row of some bands: log₂ of its norm, and how many entries it has."""

    norms: np.ndarray
    terms: np.ndarray | int


def column_band(part: Matrix, whole: Survey | None = None) -> Matrix:
    """A row part as columns of the transpose, and sparse if that is."""
    if sparse.issparse(part):
        return part.T.tocsr()
    if whole is None or whole.nnz is None:
        return part.T
    # SciPy takes neither half precision nor the other byte order.
    held = np.float32 if part.dtype.char == "e" else part.dtype.newbyteorder("=")
    return sparse.csr_array(part.T.astype(held, copy=False))


def measure(band: Matrix) -> RowNorms:
    return RowNorms(
        log_norms(band), np.diff(band.indptr).astype(np.int64) if sparse.issparse(band) else band.shape[1]
    )


def combined(bands: Iterable[RowNorms]) -> RowNorms:
    squares: Any = -np.inf
    terms: Any = 0
    for band in bands:
        squares, terms = np.logaddexp2(squares, 2 * band.norms), terms + band.terms
    return RowNorms(squares / 2, terms)


def transposed_survey(parts: Sequence[Survey], rows: RowNorms | None) -> Survey:
    """Of the transpose of these row parts, which is sparse if any is. `rows` is None over a finite field."""
    shape = parts[0].shape[1], sum(part.shape[0] for part in parts)
    if rows is None:
        return replace(parts[0], shape=shape, terms=shape[1])
    types = [part.dtype for part in parts]
    whole = all(dtype.kind in "biu" for dtype in types)  # NumPy would promote int64 and uint64 to floats
    thin = any(part.nnz is not None for part in parts)
    nnz = sum(math.prod(part.shape) if part.nnz is None else part.nnz for part in parts)
    return Survey(
        shape,
        np.dtype(np.int64) if whole else np.result_type(*set(types)),
        nnz=nnz if thin else None,
        terms=int(np.max(rows.terms)),
    ).with_norms(rows.norms)


def side_by_side(whole: Survey, widths: Sequence[int], shards: Sequence[Shard]) -> Shard:
    """Joins one worker's shards of bands that have these numbers of columns."""
    if len(shards) == 1:
        return shards[0]
    reals = [width * (2 if whole.dtype.kind == "c" else 1) for width in widths]  # as residues count them
    return Shard([_piece(bands, reals) for bands in zip(*(shard.chunks for shard in shards), strict=True)])


def _piece(bands: Sequence[Sequence[Any]], widths: Sequence[int]) -> Sequence[Block]:
    if isinstance(bands[0][0], SparseBlock):  # each band has strips of its own
        whole = [sparse.vstack([strip_rows(strip) for strip in band], "csr") for band in bands]
        return sparse_blocks(sparse.hstack(whole, "csr"))
    return [_block(blocks, widths) for blocks in zip(*bands, strict=True)]


def _block(blocks: Sequence[Any], widths: Sequence[int]) -> Block:
    first = blocks[0]
    if isinstance(first, ResidueStack):
        return ResidueStack(
            [_block(layer, widths) for layer in zip(*(each.layers for each in blocks), strict=True)]
        )
    if hasattr(first, "bounds"):  # sparse residues
        bands = [
            sparse.csr_array((each.values, each.indices, each.bounds), (len(each), width))
            for each, width in zip(blocks, widths, strict=True)
        ]
        whole = sparse.hstack(bands, "csr")
        bounds, indices = whole.indptr.astype(np.int64), whole.indices.astype(np.uint32)
        return replace(first, bounds=bounds, indices=indices, values=whole.data)
    if hasattr(first, "dtype"):  # elements of that type, packed into words with padding at the end
        rows = [each.rows.view(first.dtype)[:, :width] for each, width in zip(blocks, widths, strict=True)]
        rows.append(np.zeros((len(first), -sum(widths) % (8 // first.dtype.itemsize)), first.dtype))
        return replace(first, rows=np.hstack(rows).view(first.rows.dtype))
    return replace(first, rows=np.hstack([each.rows for each in blocks]))
