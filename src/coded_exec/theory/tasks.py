"""The distribution of one task's time under a service model."""

import math
from functools import lru_cache

import numpy as np
from scipy import special

from ..errors import checked_int
from ..models.distributions import BiModal, Distribution, Exponential
from ..models.service import ServiceModel
from .derived import Gamma, Steps, stretched

MAX_TERMS = 2000  # the most draws whose sum is worked out by convolution


def minimum(distribution: Distribution) -> float:
    """The least value that can be drawn."""
    return float(distribution.isf(np.array(math.nextafter(1, 0) if distribution.atoms is not None else 1.0)))


def task_distribution(model: ServiceModel, size: float) -> Distribution:
    """The distribution of the time of a task of `size` units."""
    distribution = model.distribution
    if model.scaling == "server":
        return stretched(distribution, model.delta, size)
    if model.scaling == "additive" and size != 1:
        model.check_size(size)
        distribution = sum_distribution(distribution, size)
    return stretched(distribution, size * model.delta)


def sum_distribution(distribution: Distribution, size: float) -> Distribution:
    """The distribution of the sum of `size` draws, in closed form where there is one."""
    if distribution.atoms is not None and len(distribution.atoms) == 1:
        return stretched(distribution, 0, size)
    if isinstance(distribution, Exponential):
        return Gamma(size, distribution.mean)
    count = int(size)
    if isinstance(distribution, BiModal):
        slow = np.arange(count + 1)
        return Steps(
            count * distribution.fast + slow * (distribution.slow - distribution.fast),
            np.append(special.betainc(slow[1:], count - slow[:-1], distribution.probability), 0.0),
        )
    return _convolved(distribution, count)


@lru_cache(maxsize=64)
def _convolved(distribution: Distribution, count: int) -> Distribution:
    from .convolution import summed  # needs scipy.interpolate, which is slow to import

    checked_int(f"the task size n/k of additive {type(distribution).__name__} times", count, 1, MAX_TERMS)
    floor = minimum(distribution)
    return stretched(summed(stretched(distribution, -floor), count), count * floor)
