"""The laws that are fitted.

A task of size s takes fixed + s · per_unit + the excess X, which starts at 0 and is multiplied by s (server
scaling), left alone (data) or summed s times (additive). That holds every `ServiceModel`, and also times such
as s · (1 + X) or a cluster's overhead, which none does.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from ..models.distributions import BiModal, Distribution, Exponential, Floats, Pareto, Weibull
from ..theory.convolution import convolved
from ..theory.derived import stretched

# The bounds of each family's shape parameters, and values to start from.
SHAPES: dict[str, tuple[list[float], list[float], list[list[float]]]] = {
    "exponential": ([], [], [[]]),
    "pareto": ([0.01], [4.0], [[0.2], [0.5], [1.0]]),  # 1 / alpha
    "weibull": ([0.1], [5.0], [[0.3], [0.6], [1.0], [2.0]]),  # 1 / shape
    "bimodal": ([-12.0, math.log(1e-4)], [12.0, math.log(0.15)], []),  # log-odds of slow, log of the jitter
}


@dataclass(frozen=True)
class Parametric:
    family: str
    scaling: str
    fixed: float
    per_unit: float
    scale: float
    shape: tuple[float, ...]

    @property
    def excess(self) -> Distribution:
        match self.family, self.shape:
            case "pareto", (power,):
                return stretched(Pareto(self.scale / power, 1 / power), -self.scale / power)
            case "weibull", (power,):
                return Weibull(self.scale, 1 / power)
            case "bimodal", (odds, _):
                return BiModal(self.scale, float(special.expit(odds)), 0)
        return Exponential(self.scale)

    @property
    def jitter(self) -> float:
        """The relative blur of a bi-modal law's two times, since measured ones never repeat exactly."""
        return math.exp(self.shape[1]) if self.family == "bimodal" else 0.0

    def sf(self, times: Floats, size: float) -> Floats:
        """P(Y > t), quickly and to a few digits, for the likelihood."""
        start = self.fixed + size * self.per_unit
        scale = self.scale * (size if self.scaling == "server" else 1)
        terms = size if self.scaling == "additive" else 1
        if self.family == "bimodal":
            slow, chance = np.arange(terms + 1), special.expit(self.shape[0])
            weights = special.binom(terms, slow) * chance**slow * (1 - chance) ** (terms - slow)
            modes = np.log(np.maximum(start + slow * scale, 1e-300))
            return special.expit((modes - np.log(np.maximum(times, 1e-290))[:, None]) / self.jitter) @ weights
        x = np.maximum(times - start, 0) / scale
        if terms == 1:
            return self._standard(x)
        return special.gammaincc(terms, x) if self.family == "exponential" else self._summed(x, int(terms))

    def _standard(self, x: Floats) -> Floats:
        if self.family == "pareto":
            return (1 + self.shape[0] * x) ** (-1 / self.shape[0])
        return np.exp(-(x ** (1 / self.shape[0] if self.shape else 1)))

    def _summed(self, x: Floats, terms: int) -> Floats:
        survival, middles = np.ones_like(x), np.arange(256) + 0.5
        wanted = x > 0
        while wanted.any():
            step = x[wanted].max() / 255
            lattice = convolved(self._standard(middles * step), terms)
            survival[wanted] = np.interp(x[wanted] / step, np.append(0, middles), np.append(1, lattice))
            wanted &= x < 12 * step
        return survival.clip(0, 1)

    def parameters(self) -> dict[str, float]:
        """Those of the excess, under the names that the distributions use."""
        match self.family, self.shape:
            case "pareto", (power,):
                return {"minimum": self.scale / power, "alpha": 1 / power}
            case "weibull", (power,):
                return {"scale": self.scale, "shape": 1 / power}
            case "bimodal", (odds, _):
                return {"slow": self.scale, "probability": float(special.expit(odds))}
        return {"mean": self.scale}
