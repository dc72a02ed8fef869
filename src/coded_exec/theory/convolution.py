"""The distribution of X₁ + … + X_s where it has no closed form, by convolution on lattices.

No one lattice resolves both the bulk and a heavy tail, so each stretch (top/4, top] of the axis gets its own.
Cutting X off at `top` leaves the sum's distribution below `top` unchanged.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft
from scipy.interpolate import CubicSpline

from ..models.distributions import Distribution, Floats
from .derived import Steps
from .quadrature import cell_areas

_RARE = 1e-8  # below this, the transform's rounding would show in a probability
_MAX_CELLS = 400_000  # in one lattice
_MAX_STRETCHES = 60  # each spans a factor of 4, so these cover 36 orders of magnitude


@dataclass(frozen=True, eq=False)
class _Tabulated(Distribution):
    """A spline through log P(X > x) against log x, and a power law beyond its last point."""

    spline: CubicSpline
    index: float  # the tail index. If it is infinite, the spline's last slope is continued.

    def sf(self, x: ArrayLike) -> Floats:
        first, last = self.spline.x[[0, -1]]
        with np.errstate(divide="ignore"):
            at = np.log(np.maximum(x, 0))
        slope = self.index if self.index < np.inf else -float(self.spline(last, 1))
        inside = np.minimum(self.spline(np.clip(at, first, last)), 0)
        return np.where(at < first, 1.0, np.exp(inside - slope * np.maximum(at - last, 0)))

    def isf(self, q: Floats) -> Floats:
        low, high = np.full(np.shape(q), self.spline.x[0]), np.full(np.shape(q), 700.0)
        for _ in range(60):
            middle = (low + high) / 2
            above = self.sf(np.exp(middle)) > q
            low, high = np.where(above, middle, low), np.where(above, high, middle)
        return np.where(q < 1, np.exp(high), 0.0)

    @property
    def tail_index(self) -> float:
        return self.index


def summed(distribution: Distribution, count: int) -> Distribution:
    """The sum of `count` independent draws from a distribution that begins at 0."""
    atoms = distribution.atoms
    return _smooth(distribution, count) if atoms is None else _discrete(distribution, atoms, count)


def _smooth(distribution: Distribution, count: int) -> Distribution:
    """The sum of continuous draws. Stretches are added upwards until it is rare, and downwards until it is sure."""
    top = 2 * count * float(distribution.isf(np.array(0.5)))
    parts = [_stretch(distribution, count, top)]
    while parts[-1][1][-1] > _RARE and len(parts) < _MAX_STRETCHES:
        parts.append(_stretch(distribution, count, top * 4.0 ** len(parts)))
    for down in range(1, _MAX_STRETCHES):
        if parts[0][1][0] > 1 - 1e-10:
            break
        parts.insert(0, _stretch(distribution, count, top / 4.0**down))
    times, survival = np.hstack(parts)
    kept = np.minimum.accumulate(survival) > _RARE
    return _Tabulated(CubicSpline(np.log(times[kept]), np.log(survival[kept])), distribution.tail_index)


def _stretch(distribution: Distribution, count: int, top: float) -> Floats:
    """Times in (top/4, top], and the sum's survival at them. The lattice is refined until the values settle."""
    cells, previous = 128, None
    coarse = convolved(_cell_means(distribution, top, cells), count)
    while True:
        # A cell's midpoint is also that of its middle third, so the error of order h² can be cancelled.
        fine = convolved(_cell_means(distribution, top, 3 * cells), count)
        better = (9 * fine[1::3] - coarse) / 8
        prepared_task = previous is not None and np.allclose(
            better[1::3][cells // 12 :], previous[cells // 12 :], rtol=1e-5, atol=1e-10
        )
        if prepared_task or 9 * cells > _MAX_CELLS:
            return np.array([(np.arange(cells) + 0.5) * top / cells, better])[:, cells // 4 :]
        cells, coarse, previous = 3 * cells, fine, better


def _cell_means(distribution: Distribution, top: float, cells: int) -> Floats:
    """The mean of X's survival in each cell up to `top`. That is the survival of a lattice variable with X's mean."""
    step = top / cells
    near_zero = np.geomspace(step * 2.0**-50, step * 31.5, 300)  # the density may have a pole at 0
    return cell_areas(distribution.sf, step, cells, near_zero, 3) / step


def convolved(survival: Floats, count: int) -> Floats:
    """The survival of the sum of `count` draws from a lattice distribution, on the same cells."""
    cells = len(survival)
    damping = 1e-3 ** (np.arange(cells) / cells)  # what wraps around the transform is damped by 1e-12
    length = fft.next_fast_len(4 * cells, real=True)
    spectrum = fft.rfft(-np.diff(survival, prepend=1) * damping, length)
    return 1 - np.cumsum(fft.irfft(spectrum**count, length)[:cells] / damping)


def _discrete(distribution: Distribution, atoms: Floats, count: int) -> Distribution:
    """The sum of discrete draws. Stretches are added downwards from its greatest value."""
    values = np.append(0.0, atoms)
    areas = np.append(0, np.cumsum(np.diff(values) * distribution.sf(values[:-1])))
    cells = 4096 * max(1, count // 16)
    top, parts = 1.01 * count * values[-1], []
    while True:
        lattice = np.linspace(0, top, cells + 1)
        survival = convolved(np.diff(np.interp(lattice, values, areas)) * cells / top, count)
        # Below the least atom above 0 the survival is flat, so a finer lattice would add nothing.
        last = survival[cells // 4] > 1 - 1e-10 or top < 4 * values[values > 0][0]
        parts.append(np.array([lattice[:-1], survival])[:, 0 if last else cells // 4 :])
        if last:
            break
        top /= 4
    times, survival = np.hstack(parts[::-1])
    survival = np.minimum.accumulate(np.where(survival < 1e-11, 0, np.minimum(survival, 1)))
    return Steps(times, np.append(survival[:-1], 0), distribution.tail_index)
