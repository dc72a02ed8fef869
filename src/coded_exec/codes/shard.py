"""A worker's coded rows, and their product with x. Workers import this, so it imports NumPy alone.

A task must stop soon after it is told to, so a large product is computed in strips of about a millisecond.
Strips are sized from an estimate of their *cost*, whose unit is one dense float64 entry times one column of x.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from .long_sums import MAX_DENSE_TERMS, dense_product, real_size

if TYPE_CHECKING:
    from scipy import sparse

COST_PER_MILLISECOND = 2_000_000
SHORT_COST = COST_PER_MILLISECOND // 2  # This much work may be done without looking for a stop.


class Block:
    """The coded rows that one row part gives to one piece, in the form that their kernel wants.

    The `payload` that the methods take is x, as `Codec.prepare` laid it out for this kind of block.
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def cost(self, payload: np.ndarray) -> int:
        """An estimate of the work in the whole product."""
        raise NotImplementedError

    def min_rows(self, payload: np.ndarray) -> int:
        """The fewest rows that are worth a call of `multiply`."""
        return 1

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        """The product of those rows: a new C-contiguous array, with rows along its first axis."""
        raise NotImplementedError

    def beside(self, blocks: Sequence[Self], widths: Sequence[int]) -> Self:
        """Joins blocks of this kind, which have these numbers of columns, from left to right."""
        raise NotImplementedError


@dataclass(frozen=True)
class ArrayBlock(Block):
    """A block whose rows are those of a NumPy array."""

    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def beside(self, blocks: Sequence[Self], widths: Sequence[int]) -> Self:
        return replace(self, rows=np.hstack([block.rows for block in blocks]))


class DenseBlock(ArrayBlock):
    """Dense rows in floating point."""

    def cost(self, payload: np.ndarray) -> int:
        # Reading the rows is the main cost, so six more columns are counted as only one more reading.
        return self.rows.nbytes // real_size(self.rows) * (1 + payload.shape[1] // 6)

    def min_rows(self, payload: np.ndarray) -> int:
        return min(2 * payload.shape[1], 128)  # BLAS packs x again on every call.

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        return (dense_product if self.long else np.dot)(self.rows[start:stop], payload)

    @cached_property
    def long(self) -> bool:
        """Whether the rows are too long for one BLAS call to keep the error bound."""
        return self.rows.shape[1] > MAX_DENSE_TERMS[real_size(self.rows)]


@dataclass(frozen=True)
class SparseBlock(Block):
    """A strip of a CSR matrix in floating point. Slicing CSR copies it, so strips are cut once, when encoding.

    If the strip's rows are long, each row of `rows` is a short run of one of them. The matrix of ones `adder`
    then adds up each row's runs in double precision, for the reason that `long_sums` gives.
    """

    rows: "sparse.csr_array"
    adder: "sparse.csr_array | None" = None

    def __len__(self) -> int:
        return (self.rows if self.adder is None else self.adder).shape[0]

    def cost(self, payload: np.ndarray) -> int:
        return len(self.rows.data) * (2 + payload.shape[1])

    def min_rows(self, payload: np.ndarray) -> int:
        return len(self)

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        product = self.rows @ payload
        return product if self.adder is None else (self.adder @ product).astype(product.dtype, copy=False)


@dataclass(frozen=True)
class ResidueStack(Block):
    """The same rows modulo several primes. Each prime has its own layer of the payload, and of the result."""

    layers: Sequence[Block]

    def __len__(self) -> int:
        return len(self.layers[0])

    def cost(self, payload: np.ndarray) -> int:
        return self.layers[0].cost(payload[0]) * len(self.layers)

    def min_rows(self, payload: np.ndarray) -> int:
        return self.layers[0].min_rows(payload[0])

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        products = [layer.multiply(start, stop, payload[i])[:, None] for i, layer in enumerate(self.layers)]
        return products[0] if len(products) == 1 else np.concatenate(products, axis=1)

    def beside(self, blocks: Sequence[Self], widths: Sequence[int]) -> Self:
        by_prime = zip(*(block.layers for block in blocks), strict=True)
        return replace(self, layers=[layers[0].beside(layers, widths) for layers in by_prime])


@dataclass(frozen=True)
class Shard:
    """One worker's coded rows. `chunks[i]` holds the blocks whose products, stacked, are its i-th piece."""

    chunks: Sequence[Sequence[Block]]

    def multiply(self, chunk: int, payload: np.ndarray, stopped: Callable[[], bool]) -> np.ndarray | None:
        """The piece, or None if the task is stopped. `stopped` is asked after about each millisecond of work."""
        strips = []
        unchecked = 0  # The cost of the work done since `stopped` was last asked.
        for block in self.chunks[chunk]:
            step = rows = len(block)
            if (cost := block.cost(payload)) > COST_PER_MILLISECOND:
                step = max(block.min_rows(payload), rows * COST_PER_MILLISECOND // cost)
            for start in range(0, rows, step):
                if unchecked > SHORT_COST:
                    if stopped():
                        return None
                    unchecked = 0
                strips.append(block.multiply(start, min(start + step, rows), payload))
                unchecked += cost * step // rows
        return strips[0] if len(strips) == 1 else np.concatenate(strips)


def assemble(shards: Sequence[Shard]) -> Shard:
    """Joins one worker's shards of all the row parts, without copying them."""
    by_chunk = zip(*(shard.chunks for shard in shards), strict=True)
    return Shard([[block for blocks in parts for block in blocks] for parts in by_chunk])
