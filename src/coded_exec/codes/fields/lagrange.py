"""Lagrange interpolation in GF(p) and GF(2ᵐ). Each new set of results needs one, so it is compiled.

Throughout, `polynomial` is the irreducible polynomial of GF(2ᵐ) with a bit for each coefficient, or 0 for GF(p).
"""

import numpy as np

from .jit import inline, int64, kernel, reads, uint64


@inline
def doubled(element: int, polynomial: int) -> int:
    """The element of GF(2ᵐ) times 2. The XOR makes the number smaller exactly when it needs reducing."""
    shifted = uint64(element) << uint64(1)
    return min(shifted, shifted ^ uint64(polynomial))


@kernel(int64, int64, int64, int64)
def _times(a: int, b: int, order: int, polynomial: int) -> int:
    if not polynomial:
        return int64(uint64(a) * uint64(b) % uint64(order))
    product = 0
    while b:
        product, a, b = product ^ a * (b & 1), int64(doubled(a, polynomial)), b >> 1
    return product


@inline
def _times_gap(product: int, a: int, b: int, order: int, polynomial: int) -> int:
    """product · (a − b) in the field."""
    return _times(product, a ^ b if polynomial else a - b + order * (a < b), order, polynomial)


@kernel(reads(int64, 1), reads(int64, 1), int64, int64)
def _weights(points: np.ndarray, targets: np.ndarray, order: int, polynomial: int) -> np.ndarray:
    """out[i, j] = Π (targets[i] − other) / (points[j] − other), over the points other than points[j]."""
    k = len(points)
    out = np.empty((len(targets), k), np.uint32)
    # First the denominators. In a field of order q, an element's inverse is its power q − 2.
    for j in range(k):
        base, power, inverse = 1, order - 2, 1
        for other in points:
            if other != points[j]:
                base = _times_gap(base, points[j], other, order, polynomial)
        while power:
            if power & 1:
                inverse = _times(inverse, base, order, polynomial)
            base, power = _times(base, base, order, polynomial), power >> 1
        for i in range(len(targets)):
            out[i, j] = inverse
    # Then the numerators, as running products of the factors before j and of those after it.
    for i, target in enumerate(targets):
        before = after = 1
        for j in range(k):
            out[i, j] = _times(out[i, j], before, order, polynomial)
            out[i, -1 - j] = _times(out[i, -1 - j], after, order, polynomial)
            before = _times_gap(before, target, points[j], order, polynomial)
            after = _times_gap(after, target, points[-1 - j], order, polynomial)
    return out


def lagrange(points: list[int], targets: list[int], order: int, polynomial: int = 0) -> np.ndarray:
    """The matrix that takes a polynomial's values at `points` to its values at `targets`."""
    return _weights(np.array(points, np.int64), np.array(targets, np.int64), order, polynomial)
