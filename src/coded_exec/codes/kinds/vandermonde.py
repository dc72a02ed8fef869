"""The real Reed–Solomon code of the literature, for comparison. Its condition number grows fast with n."""

import numpy as np

from ..code import Code


class Vandermonde(Code):
    name = "vandermonde"

    def rows(self) -> np.ndarray:
        """Powers of Chebyshev nodes in Leja order: each is far from those before it, so the first k decode well."""
        n, k = self.stripe
        nodes = np.cos(np.pi * (np.arange(n) + 0.5) / n)
        order, distance = [0], np.zeros(n)
        with np.errstate(divide="ignore", under="ignore"):
            for _ in range(n - 1):
                distance += np.log(np.abs(nodes - nodes[order[-1]]))
                order.append(int(distance.argmax()))
            return np.vander(nodes[order], k, increasing=True)


CODE = Vandermonde
