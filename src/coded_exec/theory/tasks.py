"""The law of one task's time under a service model."""

import math
from functools import lru_cache

import numpy as np
from scipy import special

from ..errors import whole
from ..models.distributions import BiModal, Distribution, Exponential
from ..models.service import ServiceModel
from .derived import Gamma, Steps, stretched

MAX_TERMS = 2000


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
    return _convolved(law, count)


@lru_cache(maxsize=64)
def _convolved(law: Distribution, count: int) -> Distribution:
    from .convolution import summed  # needs scipy.interpolate, which is slow to import

    whole(f"the task size n/k of additive {type(law).__name__} times", count, 1, MAX_TERMS)
    floor = least(law)
    return stretched(summed(stretched(law, -floor), count), count * floor)
