"""Cuts row parts into blocks of equal height, and puts the blocks' products back in the order of the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix
from .code import Code
from .long_sums import real_size, sparse_runs
from .scaling import STRIP
from .shard import Block, SparseBlock
from .survey import Survey


@dataclass(frozen=True)
class BlockPartition:
    """How a matrix is cut into blocks. Each row part is cut on its own, so that it can be encoded where it lies.

    Each part becomes `blocks` blocks, padded with rows of zeros, and a piece stacks one coded block of each part.
    A block is a run of rows or, if `interleaved`, every `blocks`-th row, which evens out a sparse matrix.
    """

    rows: tuple[int, ...]  # The height of each row part.
    columns: int
    blocks: int
    interleaved: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.rows), self.columns

    def height(self, rows: int) -> int:
        """The rows in each block of a part that has this many."""
        return -(-rows // self.blocks)

    def dense_pieces(
        self,
        part: np.ndarray,
        copies: list[int],
        k: int,
        mix: Callable[[np.ndarray, int, list[int]], np.ndarray],
    ) -> Iterator[np.ndarray]:
        """Yields the part's pieces, stripe by stripe, where a stripe has k blocks.

        A piece is a view of block `copies[piece]` or, where that is −1, a mixture. `mix(rows, height, pieces)`
        makes the mixtures from a stripe's rows. The last stripes may have few rows, or none.
        """
        height = self.height(len(part))
        for start in range(0, self.blocks * height, k * height):
            stripe = part[start : start + k * height]
            # Mixing k pieces at once takes one pass over the rows, and no more memory than they do.
            for first in range(0, len(copies), k):
                batch = copies[first : first + k]
                wanted = [piece for piece, copy in enumerate(batch, first) if copy < 0]
                mixtures = iter(mix(stripe, height, wanted) if wanted else ())
                for copy in batch:
                    rows = next(mixtures) if copy < 0 else stripe[copy * height : (copy + 1) * height]
                    yield rows if len(rows) == height else np.pad(rows, [(0, height - len(rows)), (0, 0)])

    def join(self, stripes: list[np.ndarray]) -> np.ndarray:
        """The (rows, c) product, from each stripe's array of shape (blocks, stacked heights, c).

        It is a view where it can be.
        """
        results = stripes[0] if len(stripes) == 1 else np.concatenate(stripes)
        parts, start = [], 0
        for rows in self.rows:
            part = results[:, start : (start := start + self.height(rows))]
            in_order = part.swapaxes(0, 1) if self.interleaved else part
            parts.append(in_order.reshape(-1, part.shape[2])[:rows])
        return np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)

    def stacked(self, blocks: Sequence[Matrix], rows: int) -> Matrix:
        """The row part of so many rows that was cut into these blocks."""
        if isinstance(blocks[0], np.ndarray):
            return np.concatenate(blocks)[:rows]
        place = np.arange(rows)
        order = place % self.blocks * self.height(rows) + place // self.blocks if self.interleaved else place
        return sparse.vstack(blocks, "csr")[order]

    def shard_bytes(self, code: Code, surveys: Sequence[Survey], entry_bytes: int, weight: int) -> int:
        """An estimate of the largest shard. `weight` is the number of blocks in a mixture, which fills in sparse
        rows.
        """
        plain, mixed = (self._piece_bytes(surveys, entry_bytes, blocks) for blocks in (1, weight))
        return (code.chunks - code.most_mixed) * plain + code.most_mixed * mixed

    def _piece_bytes(self, surveys: Sequence[Survey], entry_bytes: int, weight: int) -> int:
        total = 0
        for part in surveys:
            height = self.height(part.shape[0])
            if part.nnz is None:
                total += height * self.columns * entry_bytes
            else:
                entries = min(part.nnz * weight // self.blocks, height * self.columns)
                # CSR has a 4-byte index an entry and a row.
                total += entries * (entry_bytes + 4) + 4 * height
        return total


def sparse_blocks(piece: sparse.csr_array) -> list[Block]:
    """A CSR matrix in strips of about STRIP entries."""
    piece.sort_indices()
    inner = np.searchsorted(piece.indptr, np.arange(STRIP, piece.nnz, STRIP))
    bounds = np.unique([0, *inner, piece.shape[0]]).tolist()
    return [_strip(piece[start:stop]) for start, stop in pairwise(bounds)]


def _strip(rows: sparse.csr_array) -> SparseBlock:
    if (cut := sparse_runs(rows.indptr, real_size(rows.data))) is None:
        return SparseBlock(rows)
    starts, firsts = cut
    count = len(starts) - 1
    runs = sparse.csr_array((rows.data, rows.indices, starts), (count, rows.shape[1]))
    ones = np.ones(count, np.result_type(rows.dtype, float))
    adder = sparse.csr_array((ones, np.arange(count, dtype=firsts.dtype), firsts), (rows.shape[0], count))
    return SparseBlock(runs, adder)


def sparse_rows(strips: Sequence[SparseBlock]) -> sparse.csr_array:
    """The CSR matrix that `sparse_blocks` cut into these strips."""
    rows = []
    for strip in strips:
        runs = strip.rows
        indptr = runs.indptr if strip.adder is None else runs.indptr[strip.adder.indptr]
        rows.append(sparse.csr_array((runs.data, runs.indices, indptr), (len(strip), runs.shape[1])))
    return sparse.vstack(rows, "csr")
