"""What a worker holds and does. Workers import this, so it imports NumPy alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from .long_sums import MAX_DENSE_TERMS, dense_product, real_size

COST_PER_MILLISECOND = 2_000_000  # of work, counted in dense float64 entries times one column
SHORT_COST = COST_PER_MILLISECOND // 2


class Block(Protocol):
    """Coded rows, in the form that their kernel wants."""

    def __len__(self) -> int: ...

    def cost(self, payload: np.ndarray) -> int:
        """The cost of the whole product, in the unit of MILLISECOND."""

    def step(self, payload: np.ndarray) -> int:
        """The fewest rows that are worth a call of `multiply`."""

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        """The product of those rows: a new C-contiguous array, with rows along its first axis."""


@dataclass(frozen=True)
class DenseBlock:
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def cost(self, payload: np.ndarray) -> int:
        return self.rows.nbytes // real_size(self.rows) * (1 + payload.shape[1] // 6)

    def step(self, payload: np.ndarray) -> int:
        return min(2 * payload.shape[1], 128)  # BLAS packs x again on every call

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        return (dense_product if self.long else np.dot)(self.rows[start:stop], payload)

    @cached_property
    def long(self) -> bool:
        return self.rows.shape[1] > MAX_DENSE_TERMS[real_size(self.rows)]


@dataclass(frozen=True)
class SparseBlock:
    """A strip of a CSR matrix. Slicing one copies it, so strips are cut when encoding.

    Where rows are long, `rows` holds short runs of them, and `adder` adds each row's runs in double precision.
    """

    rows: Any
    adder: Any = None

    def __len__(self) -> int:
        return (self.rows if self.adder is None else self.adder).shape[0]

    def cost(self, payload: np.ndarray) -> int:
        return len(self.rows.data) * (2 + payload.shape[1])

    def step(self, payload: np.ndarray) -> int:
        return len(self)

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        product = self.rows @ payload
        return product if self.adder is None else (self.adder @ product).astype(product.dtype, copy=False)


@dataclass(frozen=True)
class ResidueStack:
    """The same rows modulo several primes. Each has its own layer of the payload, and of the result."""

    layers: Sequence[Block]

    def __len__(self) -> int:
        return len(self.layers[0])

    def cost(self, payload: np.ndarray) -> int:
        return self.layers[0].cost(payload[0]) * len(self.layers)

    def step(self, payload: np.ndarray) -> int:
        return self.layers[0].step(payload[0])

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        products = [layer.multiply(start, stop, payload[i])[:, None] for i, layer in enumerate(self.layers)]
        return products[0] if len(products) == 1 else np.concatenate(products, axis=1)


@dataclass(frozen=True)
class Shard:
    """One worker's coded rows: for each chunk, the blocks whose products, stacked, are that piece."""

    chunks: Sequence[Sequence[Block]]

    def multiply(self, chunk: int, payload: np.ndarray, stopped: Callable[[], bool]) -> np.ndarray | None:
        """The piece, or None if `stopped`, which is asked after about each millisecond of work, says so."""
        strips = []
        unchecked = 0
        for block in self.chunks[chunk]:
            rows, cost = len(block), block.cost(payload)
            step = (
                rows
                if cost <= COST_PER_MILLISECOND
                else max(block.step(payload), rows * COST_PER_MILLISECOND // cost)
            )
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
