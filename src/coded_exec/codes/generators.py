"""Improves the conditioning of a real generator matrix, so that decoding amplifies rounding errors less."""

import math
from itertools import combinations

import numpy as np

SWEEPS = 8  # How many times the search visits each row.
CANDIDATES = 384  # How many random moves of the row it tries on each visit.
MAX_SEARCHED = 300_000  # There is no search if all the k × k submatrices together have more entries.


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """The rows scaled to norm 1, with their largest entry positive. Scaling a row loses no information."""
    pivots = np.take_along_axis(rows, np.abs(rows).argmax(axis=1)[:, None], axis=1)
    rows = rows / np.where(pivots, pivots, 1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)


def improve_conditioning(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The generator with its mixtures moved so that the worst set of k rows decodes more accurately.

    Once n − k workers are lost no further result can come, so the worst set decides what a job can promise. This
    is a random local search, one row at a time. Zeros stay zeros and copies stay copies. A generator with too
    many sets to try is only scaled.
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
        # A set is singular when this row is at right angles to its column of the set's inverse. So take the
        # candidate that is furthest from a right angle with the nearest such column.
        normals = inverses[holding, :, place]
        candidates = unit_rows(rows[row] + steps * free[row] * rng.standard_normal((CANDIDATES, k)))
        margins = np.abs(candidates @ (normals.T / np.abs(normals).max(axis=1))).min(axis=1)
        chosen = candidates[margins.argmax()]
        change = (chosen - rows[row]) @ inverses[holding] / (normals @ chosen)[:, None]
        # One row has changed, so the Sherman–Morrison formula updates the inverses without a new solve.
        inverses[holding] -= normals[:, :, None] * change[:, None]
        rows[row] = chosen
        if (worst := (np.abs(inverses) @ np.abs(rows).sum(axis=1)[sets, None]).max()) < least:
            best, least = rows.copy(), worst
    return best
