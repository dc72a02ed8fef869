"""Making a real generator well conditioned."""

import math
from itertools import combinations

import numpy as np

SWEEPS, CANDIDATES = 8, 384  # of the search for a generator whose worst set is good
MAX_SEARCHED = 300_000  # entries in all the k × k sets together


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Rows of norm 1 whose largest entry is positive. Scaling a row does not change what it tells."""
    pivots = np.take_along_axis(rows, np.abs(rows).argmax(axis=1)[:, None], axis=1)
    rows = rows / np.where(pivots, pivots, 1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)


def improve_conditioning(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Where all sets of k rows can be tried, moves the mixtures' entries so that the worst set gets better.

    With n − k workers gone no further result comes, so the worst set decides what a job can promise.
    """
    n, k = rows.shape
    rows, free = unit_rows(rows), rows != 0
    movable = np.flatnonzero(free.sum(axis=1) > 1)
    if not movable.size or n > 32 or math.comb(n, k) * k * k > MAX_SEARCHED:
        return rows
    sets = np.array(list(combinations(range(n), k)))
    inverses = np.linalg.inv(rows[sets])
    steps = np.geomspace(0.003, 1, CANDIDATES)[:, None]
    best, least = rows, math.inf
    for row in np.tile(movable, SWEEPS):
        holding, place = np.nonzero(sets == row)
        # A set is singular when this row is at right angles to its column of the set's inverse.
        normals = inverses[holding, :, place]
        candidates = unit_rows(rows[row] + steps * free[row] * rng.standard_normal((CANDIDATES, k)))
        margins = np.abs(candidates @ (normals.T / np.abs(normals).max(axis=1))).min(axis=1)
        chosen = candidates[margins.argmax()]
        change = (chosen - rows[row]) @ inverses[holding] / (normals @ chosen)[:, None]
        inverses[holding] -= normals[:, :, None] * change[:, None]  # Sherman–Morrison
        rows[row] = chosen
        if (worst := (np.abs(inverses) @ np.abs(rows).sum(axis=1)[sets, None]).max()) < least:
            best, least = rows.copy(), worst
    return best
