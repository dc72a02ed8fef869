"""The default code for real numbers. With random parity, any k rows are almost surely independent."""

from functools import lru_cache

import numpy as np

from ..code import Code
from ..generators import improve_conditioning


class Gaussian(Code):
    name = "gaussian"

    def rows(self) -> np.ndarray:
        return gaussian(*self.stripe)


@lru_cache(maxsize=16)
def gaussian(n: int, k: int) -> np.ndarray:
    """A systematic generator: the identity above rows of Gaussian entries. Its seed is fixed, so it never changes."""
    if k == 1:
        return np.ones((n, 1))
    rng = np.random.default_rng(0)
    return improve_conditioning(np.concatenate([np.eye(k), rng.standard_normal((n - k, k))]), rng)


CODE = Gaussian
