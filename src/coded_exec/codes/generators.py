"""The real codes, each as its n × k generator: piece i is Σⱼ generator[i, j] · blockⱼ.

A row that only copies a block holds a single 1, which is how the encoder and the decoder know it.
"""

import math
from functools import lru_cache
from itertools import combinations

import numpy as np

from .layout import Layout

SWEEPS, CANDIDATES = 8, 384  # of the search for a generator whose worst set is good
MOST_SEARCHED = 300_000  # entries in all the k × k sets together


def generator(layout: Layout) -> np.ndarray:
    n, k = layout.n * layout.chunks, layout.k * layout.chunks
    if layout.linear is not None:
        return _normalised(layout.linear.generator)
    if layout.name == "repetition" or k == 1:
        return np.eye(k)[np.arange(n) % k]
    if layout.name == "vandermonde":
        return vandermonde(n, k)
    return cyclic(n, k) if layout.name == "sparse" else gaussian(n, k)


@lru_cache(maxsize=16)
def gaussian(n: int, k: int) -> np.ndarray:
    """The identity above random parity rows."""
    rng = np.random.default_rng(0)
    return _improved(np.concatenate([np.eye(k), rng.standard_normal((n - k, k))]), rng)


@lru_cache(maxsize=16)
def cyclic(n: int, k: int) -> np.ndarray:
    """Each block goes to n − k + 1 neighbouring workers, so a worker mixes ⌈k(n − k + 1)/n⌉ blocks at most.

    The runs start at different workers, so any m blocks reach n − k + m workers or more, and m of any k.
    By Hall's theorem, any k rows with random entries are then independent.
    """
    rng = np.random.default_rng(0)
    used = (np.arange(n)[:, None] - np.arange(k) * n // k) % n <= n - k
    # Decoding multiplies ratios of entries along the cycle, so they are kept close in size.
    return _improved(used * rng.choice([-1, 1], (n, k)) * rng.uniform(0.6, 1, (n, k)), rng)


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


def _improved(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Where all sets of k rows can be tried, moves the mixtures' entries so that the worst set gets better.

    With n − k workers gone no further result comes, so the worst set decides what a job can promise.
    """
    n, k = rows.shape
    rows, free = _normalised(rows), rows != 0
    movable = np.flatnonzero(free.sum(axis=1) > 1)
    if not movable.size or n > 32 or math.comb(n, k) * k * k > MOST_SEARCHED:
        return rows
    sets = np.array(list(combinations(range(n), k)))
    inverses = np.linalg.inv(rows[sets])
    steps = np.geomspace(0.003, 1, CANDIDATES)[:, None]
    best, least = rows, math.inf
    for row in np.tile(movable, SWEEPS):
        holding, place = np.nonzero(sets == row)
        # A set is singular when this row is at right angles to its column of the set's inverse.
        normals = inverses[holding, :, place]
        candidates = _normalised(rows[row] + steps * free[row] * rng.standard_normal((CANDIDATES, k)))
        margins = np.abs(candidates @ (normals.T / np.abs(normals).max(axis=1))).min(axis=1)
        chosen = candidates[margins.argmax()]
        change = (chosen - rows[row]) @ inverses[holding] / (normals @ chosen)[:, None]
        inverses[holding] -= normals[:, :, None] * change[:, None]  # Sherman–Morrison
        rows[row] = chosen
        if (worst := (np.abs(inverses) @ np.abs(rows).sum(axis=1)[sets, None]).max()) < least:
            best, least = rows.copy(), worst
    return best
