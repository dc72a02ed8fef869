"""GF(2ᵐ) for m ≤ 32, as linear algebra over bits, 64 of them to an operation.

Multiplying by xⱼ is linear over GF(2). So bit b of Σⱼ aⱼxⱼ is the parity of ⊕ⱼ (aⱼ & mask), where the
mask depends on b and xⱼ alone. The driver sends the masks, and a worker needs to know nothing of the field.

Elements are packed into 64-bit words, each in a *lane* of 8, 16 or 32 bits, which is called its `width`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..shard import ArrayBlock
from .jit import inline, int64, kernel, reads, uint32, uint64
from .lagrange import doubled, lagrange

TILE = 512  # The words of each block that are mixed at a time, so as to stay in the first-level cache.


@inline
def _parity(word: int) -> int:
    for shift in 32, 16, 8, 4, 2, 1:
        word ^= word >> uint64(shift)
    return word & uint64(1)


@inline
def _ones(width: int) -> int:
    """A word with a 1 at the bottom of each lane of `width` bits."""
    return ~uint64(0) // ((uint64(1) << uint64(width)) - uint64(1))


@kernel(reads(uint64, 2), reads(uint64, 3))
def _dense(rows: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """The product, as one byte for each row and each set of eight masks. Each word of a row is read once a set."""
    out = np.empty((len(rows), len(masks)), np.uint8)
    for first in range(0, len(rows), 32):
        for u in range(len(masks)):
            mask = masks[u]
            for i in range(first, min(first + 32, len(rows))):
                a = b = c = d = e = f = g = h = uint64(0)
                for t in range(rows.shape[1]):
                    word = rows[i, t]
                    a, b = a ^ word & mask[0, t], b ^ word & mask[1, t]
                    c, d = c ^ word & mask[2, t], d ^ word & mask[3, t]
                    e, f = e ^ word & mask[4, t], f ^ word & mask[5, t]
                    g, h = g ^ word & mask[6, t], h ^ word & mask[7, t]
                byte = uint64(0)
                for total in h, g, f, e, d, c, b, a:
                    byte = byte << uint64(1) | _parity(total)
                out[i, u] = byte
    return out


@kernel(reads(uint64, 2), int64, int64, int64)
def _masks(columns: np.ndarray, polynomial: int, degree: int, width: int) -> np.ndarray:
    """The masks for these columns of x.

    Bit t of a lane of masks[column, b] is bit b of that lane's element times 2ᵗ.
    """
    masks = np.zeros((len(columns), width, columns.shape[1]), np.uint64)
    ones = _ones(width)
    for u in range(len(columns)):
        power = columns[u].copy()
        for t in range(degree):
            for b in range(degree):
                mask = masks[u, b]
                for j in range(len(power)):
                    mask[j] |= (power[j] >> uint64(b) & ones) << uint64(t)
            for j in range(len(power)):
                carries = power[j] >> uint64(degree - 1) & ones
                shifted = power[j] << uint64(1) ^ carries << uint64(degree)
                power[j] = shifted ^ carries * uint64(polynomial ^ 1 << degree)
    return masks


@kernel(reads(uint32, 2), reads(uint64, 2), int64, int64, int64, uint64[:, ::1])
def _mix(
    weights: np.ndarray, blocks: np.ndarray, polynomial: int, degree: int, width: int, out: np.ndarray
) -> None:
    """Adds weights @ blocks to `out`. Each set bit b of an element adds the weight times 2ᵇ, in all lanes at once."""
    ones = _ones(width)
    for start in range(0, blocks.shape[1], TILE):
        for i in range(len(weights)):
            mixed = out[i, start : start + TILE]
            for j in range(len(blocks)):
                weight, block = uint64(weights[i, j]), blocks[j, start : start + TILE]
                for b in range(degree):
                    for t in range(len(block)):
                        mixed[t] ^= (block[t] >> uint64(b) & ones) * weight
                    weight = doubled(weight, polynomial)


def _words(rows: np.ndarray) -> np.ndarray:
    """Each row as 64-bit words, padded with zeros if need be."""
    if short := -rows.shape[1] % (8 // rows.itemsize):
        rows = np.concatenate([rows, np.zeros((len(rows), short), rows.dtype)], axis=1)
    return np.ascontiguousarray(rows).view(np.uint64)


@dataclass(frozen=True)
class BinaryBlock(ArrayBlock):
    """Rows of elements of type `dtype`, packed into words. The payload is the masks of x."""

    dtype: np.dtype

    def cost(self, payload: np.ndarray) -> int:
        return (self.rows.size + 32 * len(self)) * len(payload)

    def min_rows(self, payload: np.ndarray) -> int:
        return 16

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        return _dense(self.rows[start:stop], payload).view(self.dtype)

    def beside(self, blocks: Sequence[Self], widths: Sequence[int]) -> Self:
        unpadded = [each.rows.view(self.dtype)[:, :width] for each, width in zip(blocks, widths, strict=True)]
        return replace(self, rows=_words(np.hstack(unpadded)))


@dataclass(frozen=True)
class BinaryField:
    order: int
    polynomial: int

    @cached_property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.order - 1)

    @property
    def _lanes(self) -> tuple[int, int, int]:
        """The polynomial, degree and width, as the kernels take them."""
        return self.polynomial, self.order.bit_length() - 1, 8 * self.dtype.itemsize

    def interpolation(self, points: list[int], targets: list[int]) -> np.ndarray:
        return lagrange(points, targets, self.order, self.polynomial)

    def mix(self, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        words = _words(blocks)
        out = np.zeros((len(weights), words.shape[1]), np.uint64)
        _mix(weights, words, *self._lanes, out)
        return out.view(self.dtype)[:, : blocks.shape[1]]

    def block(self, rows: np.ndarray) -> BinaryBlock:
        return BinaryBlock(_words(rows), self.dtype)

    def payload(self, x: np.ndarray) -> np.ndarray:
        masks = _masks(_words(x.T.astype(self.dtype)), *self._lanes)
        return masks.reshape(-1, 8, masks.shape[2])

    def elements(self, results: np.ndarray) -> np.ndarray:
        return results
