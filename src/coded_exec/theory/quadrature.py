"""Gauss–Legendre quadrature on panels that follow a survival function."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ..models.distributions import Floats

Curve = Callable[[Floats], Floats]

_gauss_legendre = cache(np.polynomial.legendre.leggauss)


def panel_areas(curve: Curve, edges: Floats, points: int) -> Floats:
    """The integral of `curve` between each edge and the next, from `points` values in each."""
    nodes, weights = _gauss_legendre(points)
    half = np.diff(edges) / 2
    times = edges[:-1, None] + half[:, None] * (1 + nodes)
    return curve(times.ravel()).reshape(times.shape) @ weights * half


def cell_areas(curve: Curve, step: float, cells: int, extra_edges: Floats, points: int) -> Floats:
    """The integral of `curve` over each of so many cells from 0. `extra_edges` cut them finer where it is steep."""
    lattice = np.arange(cells + 1) * step
    edges: Floats = np.union1d(lattice, extra_edges)
    return np.add.reduceat(panel_areas(curve, edges, points), np.searchsorted(edges, lattice[:-1]))


def refined(survival: Curve, edges: Floats) -> Floats:
    """Halves panels until the log-odds of `survival` change little across each.

    With many workers a job's survival is almost a step, which panels of a fixed width can miss.
    """

    def log_odds(times: Floats) -> Floats:
        q = np.clip(survival(times), 1e-120, 1 - 1e-13)
        odds = np.log(q) - np.log1p(-q)
        return np.maximum(odds, (odds - 120) / 4)  # far in the tail, wider panels are accurate enough

    odds = log_odds(edges)
    for _ in range(60):
        steep = np.flatnonzero((odds[:-1] - odds[1:] > 3) & (np.diff(edges) > 1e-14 * edges[1:]))
        if not steep.size:
            break
        middles = (edges[steep] + edges[steep + 1]) / 2
        edges, odds = np.insert(edges, steep + 1, middles), np.insert(odds, steep + 1, log_odds(middles))
    return edges
