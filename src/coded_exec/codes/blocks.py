"""Cutting row parts into blocks of equal height, and putting the blocks' results back in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix
from .code import Code
from .long_sums import real_size, sparse_runs
from .scaling import STRIP
from .shard import Block, Shard, SparseBlock
from .survey import Survey


@dataclass(frozen=True)
class BlockPartition:
    """Each part becomes `blocks` blocks, padded with rows of zeros. A piece stacks one block of each part.

    A block is a run of rows or, if `interleaved`, every `blocks`-th row, which evens out a sparse matrix.
    """

    rows: tuple[int, ...]
    columns: int
    blocks: int
    interleaved: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.rows), self.columns

    def height(self, rows: int) -> int:
        return -(-rows // self.blocks)

    def dense_pieces(
        self,
        part: np.ndarray,
        copies: list[int],
        k: int,
        mix: Callable[[np.ndarray, int, list[int]], np.ndarray],
    ) -> Iterator[np.ndarray]:
        """Each piece of each stripe of k blocks: a view of block `copies[piece]` or, where that is −1, a mixture.

        `mix(rows, height, pieces)` makes those from a stripe's rows, of which the last stripes may have few or none.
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

    def join(self, results: np.ndarray) -> np.ndarray:
        """From shape (blocks, stacked heights, c) to the matrix's (rows, c); a view where it can be."""
        parts, start = [], 0
        for rows in self.rows:
            part = results[:, start : (start := start + self.height(rows))]
            parts.append(
                (part.swapaxes(0, 1) if self.interleaved else part).reshape(-1, part.shape[2])[:rows]
            )
        return np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)

    def shard_bytes(self, code: Code, surveys: Sequence[Survey], entry_bytes: int, weight: int) -> int:
        """About the size of the largest shard, where a mixture is of `weight` blocks."""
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
                total += entries * (entry_bytes + 4) + 4 * height
        return total


def sparse_blocks(piece: Matrix) -> list[Block]:
    """A CSR matrix in strips of about STRIP entries."""
    piece.sort_indices()
    inner = np.searchsorted(piece.indptr, np.arange(STRIP, piece.nnz, STRIP))
    bounds = np.unique([0, *inner, piece.shape[0]]).tolist()
    return [_strip(piece[start:stop]) for start, stop in pairwise(bounds)]


def _strip(rows: Matrix) -> SparseBlock:
    if (cut := sparse_runs(rows.indptr, real_size(rows.data))) is None:
        return SparseBlock(rows)
    starts, firsts = cut
    count = len(starts) - 1
    runs = sparse.csr_array((rows.data, rows.indices, starts), (count, rows.shape[1]))
    ones = np.ones(count, np.result_type(rows.dtype, float))
    return SparseBlock(
        runs, sparse.csr_array((ones, np.arange(count, dtype=firsts.dtype), firsts), (rows.shape[0], count))
    )


def strip_rows(strip: SparseBlock) -> Matrix:
    """The rows that the strip was made from."""
    runs, adder = strip.rows, strip.adder
    if adder is None:
        return runs
    return sparse.csr_array((runs.data, runs.indices, runs.indptr[adder.indptr]), (len(strip), runs.shape[1]))


def shards(pieces: Iterator[Sequence[Block]], code: Code) -> Iterator[Shard]:
    """Deals the pieces to their workers. Each shard is made as soon as its last piece is."""
    made: dict[int, Sequence[Block]] = {}
    numbered = enumerate(pieces)
    for held in code.held:
        for piece in held:
            while piece not in made:
                made.update([next(numbered)])
        yield Shard([made.pop(piece) for piece in held])
