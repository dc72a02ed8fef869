"""Distributions of X, the random part of a task's time."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import checked_float

Floats = NDArray[np.float64]


class Distribution:
    """A distribution on [0, ∞).

    Times are drawn by applying `isf` to uniform numbers. So under one seed the same tasks are slow whatever the
    distribution, and comparisons are paired.
    """

    name: ClassVar[str]  # What the log calls it.

    def isf(self, q: Floats) -> Floats:
        """The inverse survival function: the least x with P(X > x) ≤ q."""
        raise NotImplementedError

    def sf(self, x: ArrayLike) -> Floats:
        """The survival function, P(X > x)."""
        raise NotImplementedError

    @property
    def tail_index(self) -> float:
        """The moments below this order are finite."""
        return math.inf

    @property
    def atoms(self) -> Floats | None:
        """The values that X can take, in order, or None if X is continuous."""
        return None

    def describe(self) -> dict[str, object]:
        """Plain data, as the log stores it."""
        return {"name": self.name} | {f.name: getattr(self, f.name) for f in fields(self)}  # type: ignore[arg-type]

    def _check(self, *names: str, positive: bool = False, most: float = math.inf) -> None:
        """Checks that these fields are finite, not negative and within the bounds, and stores them as floats."""
        for name in names:
            value = checked_float(
                f"{type(self).__name__}'s {name}", getattr(self, name), positive=positive, most=most
            )
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Exponential(Distribution):
    """P(X > x) = exp(−x / mean). A mean of 0 gives X = 0."""

    mean: float
    name = "exponential"

    def __post_init__(self) -> None:
        self._check("mean")

    def isf(self, q: Floats) -> Floats:
        return -self.mean * np.log(q)

    def sf(self, x: ArrayLike) -> Floats:
        return np.exp(-np.maximum(x, 0) / self.mean) if self.mean else np.less(x, 0) * 1.0

    @property
    def atoms(self) -> Floats | None:
        return None if self.mean else np.zeros(1)


@dataclass(frozen=True)
class Pareto(Distribution):
    """P(X > x) = (minimum / x)^alpha for x ≥ minimum."""

    minimum: float
    alpha: float
    name = "pareto"

    def __post_init__(self) -> None:
        self._check("minimum", "alpha", positive=True)

    def isf(self, q: Floats) -> Floats:
        return self.minimum * q ** (-1 / self.alpha)

    def sf(self, x: ArrayLike) -> Floats:
        return (self.minimum / np.maximum(x, self.minimum)) ** self.alpha

    @property
    def tail_index(self) -> float:
        return self.alpha


@dataclass(frozen=True)
class BiModal(Distribution):
    """X is `slow` with the given probability, otherwise `fast`."""

    slow: float
    probability: float
    fast: float = 1
    name = "bimodal"

    def __post_init__(self) -> None:
        self._check("slow")
        self._check("probability", most=1)
        self._check("fast")
        if self.slow < self.fast:
            raise ValueError(
                f"BiModal's slow time ({self.slow:g}) must be at least its fast time ({self.fast:g})"
            )

    def isf(self, q: Floats) -> Floats:
        return np.where(q < self.probability, self.slow, self.fast)

    def sf(self, x: ArrayLike) -> Floats:
        return np.where(np.less(x, self.fast), 1.0, np.less(x, self.slow) * self.probability)

    @property
    def atoms(self) -> Floats:
        return np.unique([self.fast, self.slow])


@dataclass(frozen=True)
class Weibull(Distribution):
    """P(X > x) = exp(−(x / scale)^shape)."""

    scale: float
    shape: float
    name = "weibull"

    def __post_init__(self) -> None:
        self._check("scale", "shape", positive=True)

    def isf(self, q: Floats) -> Floats:
        return self.scale * (-np.log(q)) ** (1 / self.shape)

    def sf(self, x: ArrayLike) -> Floats:
        with np.errstate(over="ignore"):
            return np.exp(-((np.maximum(x, 0) / self.scale) ** self.shape))


class Empirical(Distribution):
    """Each of the samples with equal probability. `samples` holds them sorted."""

    name = "empirical"

    def __init__(self, samples: ArrayLike) -> None:
        values = np.array(samples, dtype=float)
        if values.ndim != 1 or not values.size or not np.isfinite(values).all() or values.min() < 0:
            raise ValueError("Empirical needs a flat, non-empty list of finite times, none of them negative")
        values.sort()
        values.flags.writeable = False
        self.samples = values

    def isf(self, q: Floats) -> Floats:
        count = len(self.samples)
        return self.samples[np.maximum(count - 1 - (np.asarray(q) * count).astype(int), 0)]

    def sf(self, x: ArrayLike) -> Floats:
        count = len(self.samples)
        return (count - np.searchsorted(self.samples, np.asarray(x), side="right")) / count

    @property
    def atoms(self) -> Floats:
        return np.unique(self.samples)

    def describe(self) -> dict[str, object]:
        return {"name": self.name, "samples": self.samples.tolist()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Empirical) and np.array_equal(self.samples, other.samples)

    def __hash__(self) -> int:
        return hash(self.samples.tobytes())

    def __repr__(self) -> str:
        return f"Empirical({len(self.samples)} samples from {self.samples[0]:g} to {self.samples[-1]:g})"


BY_NAME = {kind.name: kind for kind in (Exponential, Pareto, BiModal, Weibull, Empirical)}
