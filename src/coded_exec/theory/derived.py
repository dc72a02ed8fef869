"""The laws that the theory builds from the users' own: steps, gamma, and any law shifted and scaled."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ..models.distributions import Distribution, Floats


@dataclass(frozen=True, eq=False)
class Steps(Distribution):
    """A discrete law, with P(X > values[i]) = survival[i]. The last survival is 0.

    Where it stands in for a law with a power tail, `index` keeps that law's infinite moments infinite.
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
    shape: float
    scale: float

    def sf(self, x: ArrayLike) -> Floats:
        return special.gammaincc(self.shape, np.maximum(x, 0) / self.scale)

    def isf(self, q: Floats) -> Floats:
        return self.scale * special.gammainccinv(self.shape, q)


@dataclass(frozen=True)
class Stretched(Distribution):
    """shift + factor · X."""

    law: Distribution
    shift: float
    factor: float = 1.0

    def sf(self, x: ArrayLike) -> Floats:
        return self.law.sf((np.asarray(x) - self.shift) / self.factor)

    def isf(self, q: Floats) -> Floats:
        return self.shift + self.factor * self.law.isf(q)

    @property
    def tail_index(self) -> float:
        return self.law.tail_index


def stretched(law: Distribution, shift: float, factor: float = 1.0) -> Distribution:
    if (atoms := law.atoms) is None:
        return Stretched(law, shift, factor)
    # Moving the atoms, where Stretched moves the argument, keeps rounding from losing a step.
    return Steps(shift + factor * atoms, law.sf(atoms), law.tail_index)
