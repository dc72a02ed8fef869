"""The real codes, each as its n × k generator: piece i is Σⱼ generator[i, j] · blockⱼ.

A row that only copies a block holds a single 1, which is how the encoder and the decoder know it.
"""

import math
from functools import lru_cache
from itertools import combinations

import numpy as np

from .layout import Layout

TRIALS = 40_000  # small inversions spent on choosing a generator


def generator(layout: Layout) -> np.ndarray:
    n, k = layout.n * layout.chunks, layout.k * layout.chunks
    if layout.linear is not None:
        return _normalised(layout.linear.generator)
    if layout.name == "repetition" or k == 1:
        return np.eye(k)[np.arange(n) % k]
    return {"gaussian": gaussian, "vandermonde": vandermonde, "sparse": cyclic}[layout.name](n, k)


@lru_cache(maxsize=16)
def gaussian(n: int, k: int) -> np.ndarray:
    """The identity above random parity rows."""
    return _best(np.eye(n, k), np.arange(n)[:, None].repeat(k, axis=1) >= k)


@lru_cache(maxsize=16)
def cyclic(n: int, k: int) -> np.ndarray:
    """Each block goes to n − k + 1 neighbouring workers, so a worker mixes ⌈k(n − k + 1)/n⌉ blocks at most.

    The runs start at different workers, so any m blocks reach n − k + m workers or more, and m of any k.
    By Hall's theorem, any k rows with random entries are then independent.
    """
    return _best(np.zeros((n, k)), (np.arange(n)[:, None] - np.arange(k) * n // k) % n <= n - k)


def vandermonde(n: int, k: int) -> np.ndarray:
    """Powers of Chebyshev nodes, each far from those before it, so that the first k decode well."""
    nodes = np.cos(np.pi * (np.arange(n) + 0.5) / n)
    order, distance = [0], np.zeros(n)
    with np.errstate(divide="ignore", under="ignore"):
        for _ in range(n - 1):
            distance += np.log(np.abs(nodes - nodes[order[-1]]))
            order.append(int(distance.argmax()))
        return np.vander(nodes[order], k, increasing=True)


def _normalised(rows: np.ndarray) -> np.ndarray:
    """Rows of norm 1 whose largest entry is positive. Scaling a row does not change what it tells."""
    pivots = np.take_along_axis(rows, np.abs(rows).argmax(axis=1)[:, None], axis=1)
    rows = rows / np.where(pivots, pivots, 1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)


def _best(fixed: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Draws the `free` entries. Where all sets of k rows can be tried, it keeps the draw with the best worst set."""
    n, k = fixed.shape
    rng = np.random.default_rng(0)

    def draw() -> np.ndarray:
        return _normalised(fixed + free * rng.standard_normal((n, k)))

    draws = min(64, TRIALS // (math.comb(n, k) * max(1, k // 8) ** 2))
    if draws < 2 or n == k:
        return draw()
    sets = np.array(list(combinations(range(n), k)))

    def worst(rows: np.ndarray) -> float:
        return float((np.abs(np.linalg.inv(rows[sets])) @ np.abs(rows).sum(axis=1)[sets, None]).max())

    return min((draw() for _ in range(draws)), key=worst)
