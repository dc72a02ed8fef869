"""The distributions that the theory derives from the user's: steps, gamma, and any one shifted and scaled."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ..models.distributions import Distribution, Floats


@dataclass(frozen=True, eq=False)
class Steps(Distribution):
    """A discrete distribution with P(X > values[i]) = survival[i]. The last survival is 0.

    Where it approximates one with a power tail, `index` is that tail's index, which keeps infinite moments infinite.
    """

    values: Floats
    survival: Floats
    index: float = math.inf

    def sf(self, x: ArrayLike) -> Floats:
        return np.append(1.0, self.survival)[np.searchsorted(self.values, np.asarray(x), side="right")]

    def isf(self, q: Floats) -> Floats:
        return self.values[np.searchsorted(-self.survival, -q)]

    @property
    def atoms(self) -> Floats:
        return self.values

    @property
    def tail_index(self) -> float:
        return self.index


@dataclass(frozen=True)
class Gamma(Distribution):
    """The sum of `shape` exponential times of mean `scale`. `shape` need not be whole."""

    shape: float
    scale: float

    def sf(self, x: ArrayLike) -> Floats:
        return special.gammaincc(self.shape, np.maximum(x, 0) / self.scale)

    def isf(self, q: Floats) -> Floats:
        return self.scale * special.gammainccinv(self.shape, q)


@dataclass(frozen=True)
class Stretched(Distribution):
    """The distribution of shift + factor · X, for a continuous X."""

    distribution: Distribution
    shift: float
    factor: float = 1.0

    def sf(self, x: ArrayLike) -> Floats:
        return self.distribution.sf((np.asarray(x) - self.shift) / self.factor)

    def isf(self, q: Floats) -> Floats:
        return self.shift + self.factor * self.distribution.isf(q)

    @property
    def tail_index(self) -> float:
        return self.distribution.tail_index


def stretched(distribution: Distribution, shift: float, factor: float = 1.0) -> Distribution:
    """The distribution of shift + factor · X, for any X."""
    if (atoms := distribution.atoms) is None:
        return Stretched(distribution, shift, factor)
    # `Stretched` would transform the argument of `sf`, and rounding could then put it on the wrong side of an atom.
    return Steps(shift + factor * atoms, distribution.sf(atoms), distribution.tail_index)
