"""GF(p) for p < 2³², with one reduction modulo p for a whole sum of products.

Reducing each product would cost far more than multiplying. So a sum is kept in two 64-bit words that both
vectorise: the sum modulo 2⁶⁴, and the sum of the products' high bits. Together they give the exact sum of up to
2³⁰ products.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..shard import ArrayBlock, Block
from .jit import inline, int64, kernel, reads, uint32, uint64
from .lagrange import lagrange

# The bit at which a product's high bits begin. LLVM would take 32 for a high multiply, and use slow shuffles.
SPLIT = 33
TILE = 1024  # The entries of each block that are mixed at a time, so as to stay in the first-level cache.


@inline
def _add(total: tuple[int, int], a: int, b: int) -> tuple[int, int]:
    """Adds a · b to a sum that is held as (the sum modulo 2⁶⁴, the sum of the high bits)."""
    product = uint64(a) * uint64(b)
    return total[0] + product, total[1] + (product >> uint64(SPLIT))


@inline
def _near(wrapped: int, high: int, p: int) -> int:
    """A small number congruent to the sum. For sums of under 2¹⁸ products it lies in [−p, 2p).

    The quotient by p is estimated in floating point. Subtracting that multiple of p is exact whatever the
    estimate.
    """
    low = wrapped - (high << uint64(SPLIT))
    quotient = (float(int64(high)) * 2.0**SPLIT + float(int64(low))) * (1.0 / p)
    return int64(wrapped - uint64(int64(quotient)) * uint64(p))


@inline
def _residue(total: tuple[int, int], p: int) -> int:
    near = _near(total[0], total[1], p)
    return near if 0 <= near < p else near % p


@kernel(reads(uint32, 2), reads(uint32, 2), int64)
def _dense(rows: np.ndarray, columns: np.ndarray, p: int) -> np.ndarray:
    """rows @ columns.T. Four rows meet two columns at a time, so that each load serves several products."""
    out = np.empty((len(rows), len(columns)), np.uint32)
    last, zero = len(rows) - 1, (uint64(0), uint64(0))
    for i in range(0, len(rows), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a, b, c, d = rows[i], rows[j], rows[k], rows[m]
        for u in range(0, len(columns) - 1, 2):
            x, y = columns[u], columns[u + 1]
            ax = bx = cx = dx = ay = by = cy = dy = zero
            for t in range(len(x)):
                ax, bx = _add(ax, a[t], x[t]), _add(bx, b[t], x[t])
                cx, dx = _add(cx, c[t], x[t]), _add(dx, d[t], x[t])
                ay, by = _add(ay, a[t], y[t]), _add(by, b[t], y[t])
                cy, dy = _add(cy, c[t], y[t]), _add(dy, d[t], y[t])
            for row, first, second in (i, ax, ay), (j, bx, by), (k, cx, cy), (m, dx, dy):
                out[row, u], out[row, u + 1] = _residue(first, p), _residue(second, p)
        if len(columns) % 2:
            x = columns[-1]
            ax = bx = cx = dx = zero
            for t in range(len(x)):
                ax, bx = _add(ax, a[t], x[t]), _add(bx, b[t], x[t])
                cx, dx = _add(cx, c[t], x[t]), _add(dx, d[t], x[t])
            for row, total in (i, ax), (j, bx), (k, cx), (m, dx):
                out[row, -1] = _residue(total, p)
    return out


@kernel(reads(int64, 1), reads(uint32, 1), reads(uint32, 1), reads(uint32, 2), int64)
def _sparse(
    bounds: np.ndarray, indices: np.ndarray, values: np.ndarray, columns: np.ndarray, p: int
) -> np.ndarray:
    """rows @ columns.T, for rows in CSR form."""
    out = np.empty((len(bounds) - 1, len(columns)), np.uint32)
    for u in range(len(columns)):
        x = columns[u]
        for i in range(len(out)):
            total = uint64(0), uint64(0)
            for t in range(uint64(bounds[i]), uint64(bounds[i + 1])):
                total = _add(total, values[t], x[indices[t]])
            out[i, u] = _residue(total, p)
    return out


@kernel(reads(uint32, 2), reads(uint32, 2), int64, uint32[:, ::1])
def _mix(weights: np.ndarray, blocks: np.ndarray, p: int, out: np.ndarray) -> None:
    """Writes weights @ blocks to `out`."""
    wrapped, high = np.empty(TILE, np.uint64), np.empty(TILE, np.uint64)
    for start in range(0, blocks.shape[1], TILE):
        for i in range(len(weights)):
            mixed = out[i, start : start + TILE]
            for t in range(len(mixed)):
                wrapped[t] = high[t] = 0
            for j in range(len(blocks)):
                weight, block = weights[i, j], blocks[j, start : start + TILE]
                for t in range(len(block)):
                    wrapped[t], high[t] = _add((wrapped[t], high[t]), weight, block[t])
            for t in range(len(mixed)):
                near = _near(wrapped[t], high[t], p)
                mixed[t] = near + p if near < 0 else near - p if near >= p else near


@dataclass(frozen=True)
class DenseResidues(ArrayBlock):
    """Dense rows modulo p. The payload has a row for each column of x."""

    p: int

    def cost(self, payload: np.ndarray) -> int:
        return self.rows.size * (3 + len(payload)) // 6

    def min_rows(self, payload: np.ndarray) -> int:
        return 4  # The kernel takes four rows at a time.

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        return _dense(self.rows[start:stop], payload, self.p)


@dataclass(frozen=True)
class SparseResidues(Block):
    """Rows modulo p in CSR form. `bounds` is what SciPy calls indptr."""

    bounds: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    p: int

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def cost(self, payload: np.ndarray) -> int:
        return (3 * len(self.values) + 10 * len(self)) * len(payload)

    def multiply(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        return _sparse(self.bounds[start : stop + 1], self.indices, self.values, payload, self.p)

    def beside(self, blocks: Sequence[Self], widths: Sequence[int]) -> Self:
        from scipy import sparse  # Only encoding needs it, and workers import this file.

        bands = [
            sparse.csr_array((each.values, each.indices, each.bounds), (len(each), width))
            for each, width in zip(blocks, widths, strict=True)
        ]
        whole = sparse.hstack(bands, "csr")
        bounds, indices = whole.indptr.astype(np.int64), whole.indices.astype(np.uint32)
        return replace(self, bounds=bounds, indices=indices, values=whole.data)


@dataclass(frozen=True)
class PrimeField:
    order: int
    dtype = np.dtype(np.uint32)

    def interpolation(self, points: list[int], targets: list[int]) -> np.ndarray:
        return lagrange(points, targets, self.order)

    def mix(self, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        # It is allocated outside the kernel because NumPy's allocator asks for huge pages.
        out = np.empty((len(weights), blocks.shape[1]), np.uint32)
        _mix(weights, blocks, self.order, out)
        return out

    def block(self, rows: np.ndarray) -> DenseResidues:
        return DenseResidues(rows, self.order)

    def payload(self, x: np.ndarray) -> np.ndarray:
        return np.array(x.T, np.uint32, order="C")

    def elements(self, results: np.ndarray) -> np.ndarray:
        return results
