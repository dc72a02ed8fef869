"""A fitted law of task times at any size, as a few hundred steps, on which the theory's sums are quick."""

import math
from dataclasses import dataclass, field

import numpy as np

from ..models.distributions import Distribution, Exponential, Floats
from ..theory.derived import Steps, stretched
from ..theory.tasks import MAX_TERMS, sum_law

# Survival at the end of each step: fine where k/n can fall, and geometric into both tails.
_LEVELS = np.concatenate([
    1 - np.geomspace(1e-5, 0.05, 20, endpoint=False),
    np.linspace(0.95, 0.05, 90, endpoint=False),
    np.geomspace(0.05, 1e-4, 34, endpoint=False),
    np.geomspace(1e-4, 1e-16, 30),
    [0],
])  # fmt: skip
_MIDDLES = (np.append(1, _LEVELS[:-1]) + _LEVELS) / 2


def coarse(law: Distribution) -> Distribution:
    """The law itself if it has few atoms. Otherwise each step is at the mean of the times that it replaces."""
    if (atoms := law.atoms) is None:
        return Steps(law.isf(_MIDDLES), _LEVELS, law.tail_index)
    return law if len(atoms) <= len(_LEVELS) else Steps(_step_means(law, atoms), _LEVELS, law.tail_index)


def _step_means(law: Distribution, atoms: Floats) -> Floats:
    levels, survival = np.append(1, _LEVELS), np.append(1, law.sf(atoms))
    beyond = np.append(np.cumsum((atoms * -np.diff(survival))[::-1])[::-1], 0)  # E[X; X > x]
    means = np.diff(np.interp(levels, survival[::-1], beyond[::-1])) / np.diff(levels)
    return np.maximum.accumulate(means)  # rounding must not unsort them


def mixture(values: Floats, masses: Floats, index: float = math.inf) -> Steps:
    atoms, at = np.unique(values[masses > 0], return_inverse=True)
    beyond = np.cumsum(np.bincount(at, masses[masses > 0])[::-1])[::-1]
    return Steps(atoms, np.append(beyond[1:] / beyond[0], 0), index)


@dataclass(frozen=True, eq=False)
class TaskTimes:
    """A task of size s takes fixed + s · per_unit + the excess, scaled."""

    excess: Distribution
    scaling: str
    fixed: float
    per_unit: float
    _sums: dict[int, Distribution] = field(default_factory=dict)

    def at(self, size: float) -> Distribution:
        start = self.fixed + size * self.per_unit
        if self.scaling != "additive":
            return stretched(self._sum(1), start, size if self.scaling == "server" else 1)
        if isinstance(self.excess, Exponential):
            return stretched(coarse(sum_law(self.excess, size)), start)
        if size == int(size) or not 1 < size < MAX_TERMS:
            terms = min(max(int(size), 1), MAX_TERMS)
            return stretched(self._sum(terms), start, size / terms)
        # Between whole sizes, each quantile is interpolated.
        share = size % 1
        low, high = (self._sum(int(size) + more).isf(_MIDDLES) for more in (0, 1))
        return Steps(start + (1 - share) * low + share * high, _LEVELS, self.excess.tail_index)

    def _sum(self, terms: int) -> Distribution:
        if terms not in self._sums:
            self._sums[terms] = coarse(self.excess if terms == 1 else sum_law(self._sum(1), terms))
        return self._sums[terms]
