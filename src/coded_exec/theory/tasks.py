"""The law of one task's time under a service model."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ..models.distributions import BiModal, Distribution, Exponential, Floats
from ..models.service import ServiceModel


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


def least(law: Distribution) -> float:
    """Where the support begins."""
    return float(law.isf(np.array(math.nextafter(1, 0) if law.atoms is not None else 1.0)))


def task_law(model: ServiceModel, size: float) -> Distribution:
    """The law of the time of a task of `size` units."""
    law = model.distribution
    if model.scaling == "server":
        return stretched(law, model.delta, size)
    if model.scaling == "additive" and size != 1:
        model.check_size(size)
        law = sum_law(law, size)
    return stretched(law, size * model.delta)


def sum_law(law: Distribution, size: float) -> Distribution:
    """The law of the sum of `size` draws."""
    if law.atoms is not None and len(law.atoms) == 1:
        return stretched(law, 0, size)
    if isinstance(law, Exponential):
        return Gamma(size, law.mean)
    count = int(size)
    if isinstance(law, BiModal):
        slow = np.arange(count + 1)
        return Steps(
            count * law.fast + slow * (law.slow - law.fast),
            np.append(special.betainc(slow[1:], count - slow[:-1], law.probability), 0.0),
        )
    from .sums import summed  # needs scipy.interpolate, which is slow to import

    return summed(law, count)
