"""Cutting row parts into blocks of equal height, and putting the blocks' results back in order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from .inputs import Survey
from .scaling import STRIP
from .shard import Block, Shard


@dataclass(frozen=True)
class Cut:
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
        self, part: np.ndarray, copies: list[int], mix: Callable[[list[int]], np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Each piece in turn: a view of block `copies[piece]` or, where that is −1, what `mix` makes."""
        height = self.height(len(part))
        # Mixing k pieces at once takes one pass over the part, and no more memory than the part.
        for first in range(0, len(copies), self.blocks):
            batch = copies[first : first + self.blocks]
            wanted = [piece for piece, copy in enumerate(batch, first) if copy < 0]
            mixtures = iter(mix(wanted) if wanted else ())
            for copy in batch:
                rows = next(mixtures) if copy < 0 else part[copy * height : (copy + 1) * height]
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

    def piece_bytes(self, surveys: Sequence[Survey], entry_bytes: int, weight: int) -> int:
        """About the size of a piece that mixes `weight` blocks."""
        total = 0
        for part in surveys:
            height = self.height(part.shape[0])
            if part.stored is None:
                total += height * self.columns * entry_bytes
            else:
                entries = min(part.stored * weight // self.blocks, height * self.columns)
                total += entries * (entry_bytes + 4) + 4 * height
        return total


def strip_bounds(indptr: np.ndarray) -> Iterable[tuple[int, int]]:
    """Runs of a CSR matrix's rows with about STRIP entries each."""
    inner = np.searchsorted(indptr, np.arange(STRIP, indptr[-1], STRIP))
    return pairwise(np.unique([0, *inner, len(indptr) - 1]).tolist())


def shards(pieces: Iterator[Sequence[Block]], chunks: int) -> Iterator[Shard]:
    """Deals the pieces, in order, to the workers."""
    while dealt := list(islice(pieces, chunks)):
        yield Shard(dealt)
