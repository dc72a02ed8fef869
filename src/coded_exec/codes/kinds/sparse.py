"""A code that keeps a sparse matrix sparse, by mixing few blocks in each piece."""

from functools import lru_cache

import numpy as np

from ..code import Code
from ..generators import improve_conditioning
from .gaussian import gaussian


class Cyclic(Code):
    name = "sparse"
    chunkable = False
    interleaved = True

    def rows(self) -> np.ndarray:
        return cyclic(*self.stripe)

    def systematic_rows(self) -> np.ndarray:
        """The Gaussian generator, which is just as sparse: it too puts each block into n − k + 1 pieces."""
        return gaussian(*self.stripe)


@lru_cache(maxsize=16)
def cyclic(n: int, k: int) -> np.ndarray:
    """Each block goes to n − k + 1 neighbouring workers, so a worker mixes ⌈k(n − k + 1)/n⌉ blocks at most.

    The runs start at different workers, so any m blocks reach n − k + m workers or more, and m of any k.
    By Hall's theorem, any k rows with random entries are then independent.
    """
    if k == 1:
        return np.ones((n, 1))
    rng = np.random.default_rng(0)
    used = (np.arange(n)[:, None] - np.arange(k) * n // k) % n <= n - k
    # Decoding multiplies ratios of entries along the cycle, so they are kept close in size.
    return improve_conditioning(used * rng.choice([-1, 1], (n, k)) * rng.uniform(0.6, 1, (n, k)), rng)


CODE = Cyclic
