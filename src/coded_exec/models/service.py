"""How a task's time grows with its size."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..errors import checked_float
from .distributions import BY_NAME, Distribution, Exponential, Floats

SCALINGS = ("server", "data", "additive")
MAX_ADDITIVE_DRAWS = 50_000_000  # The most unit times that one call draws and holds in memory.


@dataclass(frozen=True)
class ServiceModel:
    """The time Y of a task of s = n/k units of work, with X drawn from `distribution`.

    "server": Y = delta + s·X.  "data": Y = s·delta + X.  "additive": Y = s·delta + X₁ + … + X_s.
    """

    distribution: Distribution
    scaling: str = "server"
    delta: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.distribution, Distribution):
            raise TypeError(
                f"a ServiceModel needs a distribution such as Exponential(5), not {self.distribution!r}"
            )
        if self.scaling not in SCALINGS:
            raise ValueError(f"scaling must be one of {', '.join(SCALINGS)}, not {self.scaling!r}")
        object.__setattr__(self, "delta", checked_float("delta", self.delta))

    def allows(self, size: float) -> bool:
        """Whether tasks can have this size. Only exponential times can be added a fractional number of times."""
        return self.scaling != "additive" or isinstance(self.distribution, Exponential) or size == int(size)

    def check_size(self, size: float) -> None:
        if not self.allows(size):
            raise ValueError(
                f"additive {type(self.distribution).__name__} times need a whole task size s = n/k, not "
                f"{size:.4g}. Choose a k that divides n, or another scaling."
            )

    def sample(self, rng: np.random.Generator, count: int, size: float, chunks: int = 1) -> Floats:
        """When each of `count` tasks ends each of its chunks, as a (count, chunks) array.

        The last column, the whole task's time, does not depend on `chunks`. What does not grow with the
        size (delta under "server", X under "data") comes before the first chunk's work.
        """
        work = np.arange(1, chunks + 1) / chunks * size
        if self.scaling == "additive":
            return self.delta * work + self._sums(rng, count, size, work)
        x = self.distribution.isf(_uniform(rng, (count, 1)))
        return self.delta + x * work if self.scaling == "server" else self.delta * work + x

    def _sums(self, rng: np.random.Generator, count: int, size: float, work: Floats) -> Floats:
        """The additive model's X₁ + … + X_s, as far as the end of each chunk.

        A sum of exponentials is a gamma variable, and its split among the chunks is Dirichlet and independent of
        it.
        """
        self.check_size(size)
        if isinstance(self.distribution, Exponential):
            from scipy.special import gammainccinv  # It is slow to import, and only needed here.

            totals = self.distribution.mean * gammainccinv(size, _uniform(rng, (count, 1)))
            if len(work) == 1:
                return totals
            shares = rng.dirichlet(np.full(len(work), work[0]), count).cumsum(axis=1)
            return totals * (shares / shares[:, -1:])
        if count * size > MAX_ADDITIVE_DRAWS:
            raise ValueError(
                f"{count:,} additive tasks of size {size:g} pass the limit of {MAX_ADDITIVE_DRAWS:,} draws. "
                "Use fewer workers or a larger k."
            )
        units = self.distribution.isf(_uniform(rng, (int(size), count))).T
        if len(work) == 1:
            return units.sum(1)[:, None]
        # A chunk that ends inside a unit takes its share of that unit's time.
        return units @ np.clip(work - np.arange(size)[:, None], 0, 1)

    def describe(self) -> dict[str, object]:
        """Plain data, as the log stores it."""
        return {"distribution": self.distribution.describe(), "scaling": self.scaling, "delta": self.delta}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        """The model that `describe` gave this for."""
        parameters = dict(description["distribution"])
        distribution = BY_NAME[parameters.pop("name")](**parameters)
        return cls(distribution, description["scaling"], description["delta"])


def _uniform(rng: np.random.Generator, shape: tuple[int, int]) -> Floats:
    return rng.uniform(2.0**-60, 1, shape)  # It is never 0, whose time would be infinite.
