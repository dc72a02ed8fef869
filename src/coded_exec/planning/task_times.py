"""The distribution of a task's time at any size, as a few hundred steps, on which the theory's sums are quick."""

import math
from dataclasses import dataclass, field

import numpy as np

from ..models.distributions import Distribution, Exponential, Floats
from ..theory.derived import Steps, stretched
from ..theory.tasks import MAX_TERMS, sum_distribution

# The survival at the end of each step. The steps are even where k/n can fall, and shrink geometrically in both tails.
_LEVELS = np.concatenate([
    1 - np.geomspace(1e-5, 0.05, 20, endpoint=False),
    np.linspace(0.95, 0.05, 90, endpoint=False),
    np.geomspace(0.05, 1e-4, 34, endpoint=False),
    np.geomspace(1e-4, 1e-16, 30),
    [0],
])  # fmt: skip
_MIDDLES = (np.append(1, _LEVELS[:-1]) + _LEVELS) / 2


def coarse(distribution: Distribution) -> Distribution:
    """An approximation with no more steps than `_LEVELS`. Each lies at the mean or the middle of what it replaces."""
    if (atoms := distribution.atoms) is None:
        return Steps(distribution.isf(_MIDDLES), _LEVELS, distribution.tail_index)
    if len(atoms) <= len(_LEVELS):
        return distribution
    levels, survival = np.append(1, _LEVELS), np.append(1, distribution.sf(atoms))
    beyond = np.append(np.cumsum((atoms * -np.diff(survival))[::-1])[::-1], 0)  # E[X; X > x]
    means = np.diff(np.interp(levels, survival[::-1], beyond[::-1])) / np.diff(levels)
    # Rounding must not unsort the means.
    return Steps(np.maximum.accumulate(means), _LEVELS, distribution.tail_index)


def mixture(values: Floats, masses: Floats, index: float = math.inf) -> Steps:
    """The discrete distribution that gives these weights to these values. `index` is the tail index to report."""
    atoms, at = np.unique(values[masses > 0], return_inverse=True)
    beyond = np.cumsum(np.bincount(at, masses[masses > 0])[::-1])[::-1]
    return Steps(atoms, np.append(beyond[1:] / beyond[0], 0), index)


@dataclass(frozen=True, eq=False)
class TaskTimes:
    """A task of size s takes fixed + s · per_unit seconds, plus a random excess that grows as `scaling` says."""

    excess: Distribution
    scaling: str
    fixed: float
    per_unit: float
    _sums: dict[int, Distribution] = field(default_factory=dict)  # caches the sums of so many excesses

    def at(self, size: float) -> Distribution:
        """The distribution of the time of a task of this size."""
        start = self.fixed + size * self.per_unit
        if self.scaling != "additive":
            return stretched(self._sum(1), start, size if self.scaling == "server" else 1)
        if isinstance(self.excess, Exponential):
            return stretched(coarse(sum_distribution(self.excess, size)), start)
        if size == int(size) or not 1 < size < MAX_TERMS:
            terms = min(max(int(size), 1), MAX_TERMS)
            return stretched(self._sum(terms), start, size / terms)
        # Between whole sizes, each quantile is interpolated.
        share = size % 1
        low, high = (self._sum(int(size) + more).isf(_MIDDLES) for more in (0, 1))
        return Steps(start + (1 - share) * low + share * high, _LEVELS, self.excess.tail_index)

    def _sum(self, terms: int) -> Distribution:
        if terms not in self._sums:
            self._sums[terms] = coarse(self.excess if terms == 1 else sum_distribution(self._sum(1), terms))
        return self._sums[terms]
