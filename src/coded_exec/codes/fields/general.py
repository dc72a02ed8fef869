"""Any other field GF(pᵐ). An element is a polynomial over GF(p), whose coefficients are its m digits in base p.

galois's own arithmetic is not safe beside the user's, on another thread: it passes a field's constants through
global variables, and its matrix product runs on Numba's threads, where a second caller can abort the process.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..shard import ArrayBlock, Block

if TYPE_CHECKING:
    import galois

MAX_DIGITS = 2**18  # The digits in each factor of one matrix product, which bounds the temporaries.


class GeneralField:
    def __init__(self, array: "type[galois.FieldArray]") -> None:
        """Takes a galois class, and keeps none of it, so that workers need not import galois."""
        self.order, self.dtype = array.order, np.dtype(array.dtypes[0])
        self._p, self._m = int(array.characteristic), int(array.degree)
        # Sums of products of small digits are exact in floats, which BLAS multiplies.
        self._digit, self._factor = (np.int64, np.float64) if self._p < 2**20 else (object, object)
        lower = int(array.irreducible_poly) % self.order
        self._carry = -self._digits(np.array([lower], object))[0] % self._p  # This is xᵐ in lower powers.
        # The digits of 1, x, ..., x²ᵐ⁻², which are the powers that a product of two elements can have.
        self._powers = self._shifts(self._digits(np.ones(1, int))[0], 2 * self._m - 1)

    def interpolation(self, points: list[int], targets: list[int]) -> np.ndarray:
        known, wanted = (self._digits(np.array(each, object)) for each in (points, targets))
        everywhere = np.concatenate([known, wanted])
        # Lagrange's formula needs Π (point − other) at each point, and Π (target − point) at each target.
        spans = np.broadcast_to(self._powers[0], everywhere.shape)
        for j, point in enumerate(known):
            gaps = (everywhere - point) % self._p
            gaps[j] = self._powers[0]
            spans = self._times(spans, gaps)
        below = self._times(spans[: len(known)], (wanted[:, None] - known) % self._p)
        return self._number(self._times(spans[len(known) :, None], self._inverse(below)))

    def mix(self, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """Multiplying by an element is an m × m matrix over GF(p), so this is one product over GF(p)."""
        if len(weights) < blocks.shape[1]:  # The right factor grows m² times, so make it the smaller.
            return np.ascontiguousarray(self.mix(blocks.T, weights.T).T)
        p, m, (terms, columns) = self._p, self._m, blocks.shape
        depth = max(1, MAX_DIGITS // (m * m * max(columns, 1)))
        # A float holds a sum exactly only up to 2⁵³, which limits the terms in one product.
        depth = min(depth, terms, terms if self._factor is object else 2**53 // (m * p * p))
        height = max(1, MAX_DIGITS // (m * max(depth, columns)))
        out = np.zeros((len(weights), columns), self.dtype)
        for start in range(0, terms, depth):
            right = self._shifts(self._digits(blocks[start : start + depth]), m).swapaxes(0, 1)
            right = right.astype(self._factor, order="C").reshape(len(right) * m, columns * m)
            for top in range(0, len(weights), height):
                left = self._digits(weights[top : top + height, start : start + depth], self._factor)
                product = left.reshape(len(left), -1) @ right
                sums = product.astype(self._digit).reshape(len(left), columns, m)
                if start:
                    sums += self._digits(out[top : top + height])
                out[top : top + height] = self._number(sums % p)
        return out

    def block(self, rows: np.ndarray) -> Block:
        return GeneralBlock(rows, self)

    def payload(self, x: np.ndarray) -> np.ndarray:
        """Elements as they travel: those that galois keeps as Python integers get a last axis of bytes."""
        if self.dtype.kind != "O":
            return np.array(x, self.dtype, order="C")
        size = (self.order.bit_length() + 7) // 8
        packed = b"".join(int(element).to_bytes(size) for element in x.flat)
        return np.frombuffer(packed, np.uint8).reshape(*x.shape, size)

    def elements(self, results: np.ndarray) -> np.ndarray:
        if self.dtype.kind != "O":
            return results
        numbers = [int.from_bytes(element) for element in results.reshape(-1, results.shape[-1])]
        return np.array(numbers, object).reshape(results.shape[:-1])

    def _digits(self, elements: np.ndarray, kind: type | None = None) -> np.ndarray:
        """The elements' digits in base p, along a new last axis, from the lowest up."""
        if self.order <= 2**16:
            # A stale task may read an x that is being overwritten, so no element is trusted as an index.
            table = _table(self._p, self._m, kind or self._digit)
            return table.take(elements.astype(np.intp), axis=0, mode="clip")
        return (elements[..., None] // _places(self._p, self._m) % self._p).astype(kind or self._digit)

    def _number(self, digits: np.ndarray) -> np.ndarray:
        """The elements that have these digits."""
        return (digits @ _places(self._p, self._m)).astype(self.dtype)

    def _shifts(self, digits: np.ndarray, count: int) -> np.ndarray:
        """The digits of the elements times 1, x, x², ..., along a new first axis."""
        out = np.zeros((count, *digits.shape), self._digit)
        out[0] = digits
        for power in range(1, count):
            out[power, ..., 1:] = out[power - 1, ..., :-1]
            out[power] = (out[power] + out[power - 1, ..., -1:] * self._carry) % self._p
        return out

    def _times(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The products of elements given as digits: a convolution, whose high powers are then reduced."""
        m = self._m
        padded = np.zeros((*b.shape[:-1], 3 * m - 2), self._digit)
        padded[..., m - 1 : 2 * m - 1] = b
        product = sliding_window_view(padded, m, axis=-1) @ a[..., ::-1, None]
        return product[..., 0] % self._p @ self._powers % self._p

    def _inverse(self, digits: np.ndarray) -> np.ndarray:
        """The inverses of elements given as digits.

        In a field of order q, the inverse is the power q − 2. That is slow, so only the product of all the
        elements is inverted, and 1/a = b · 1/(ab) gives the rest, down a tree of pairs.
        """
        flat = digits.reshape(-1, self._m)
        if len(flat) > 1:
            pairs = np.concatenate([flat, self._powers[: len(flat) % 2]]).reshape(-1, 2, self._m)
            both = self._inverse(self._times(pairs[:, 0], pairs[:, 1]))
            each = self._times(both[:, None], pairs[:, ::-1])
            return each.reshape(-1, self._m)[: len(flat)].reshape(digits.shape)
        inverse = digits
        for bit in f"{self.order - 2:b}"[1:]:
            inverse = self._times(inverse, inverse)
            if bit == "1":
                inverse = self._times(inverse, digits)
        return inverse


@functools.cache
def _places(p: int, m: int) -> np.ndarray:
    return np.array([p**power for power in range(m)], np.int64 if p**m < 2**63 else object)


@functools.lru_cache(8)
def _table(p: int, m: int, kind: type) -> np.ndarray:
    """The digits of every element of a small field."""
    return (np.arange(p**m)[:, None] // _places(p, m) % p).astype(kind)


@dataclass(frozen=True)
class GeneralBlock(ArrayBlock):
    field: GeneralField

    def cost(self, payload: np.ndarray) -> int:
        return 100 * len(self.rows) * payload.size

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        return self.field.payload(self.field.mix(self.rows[start:stop], self.field.elements(payload)))
