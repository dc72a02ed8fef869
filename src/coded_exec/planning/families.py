"""The families of distributions that are fitted.

A task of size s takes fixed + s · per_unit + the excess X, which starts at 0 and is multiplied by s (server
scaling), left alone (data) or summed s times (additive). That form covers every `ServiceModel`. It also covers
times that no `ServiceModel` does, such as s · (1 + X), or those with a cluster's overhead.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from ..models.distributions import BiModal, Distribution, Exponential, Floats, Pareto, Weibull
from ..theory.convolution import convolved
from ..theory.derived import stretched
from .task_times import TaskTimes

# For each family: the lower and the upper bounds of its shape parameters, and the values to start a fit from.
SHAPES: dict[str, tuple[list[float], list[float], list[list[float]]]] = {
    "exponential": ([], [], [[]]),
    "pareto": ([0.01], [4.0], [[0.2], [0.5], [1.0]]),  # 1 / alpha
    "weibull": ([0.1], [5.0], [[0.3], [0.6], [1.0], [2.0]]),  # 1 / shape
    "bimodal": ([-12.0, math.log(1e-4)], [12.0, math.log(0.15)], []),  # log-odds of slow, log of the jitter
}


@dataclass(frozen=True)
class Parametric:
    """One member of a family, under one scaling."""

    family: str
    scaling: str
    fixed: float  # seconds that every task takes
    per_unit: float  # seconds for each unit of size
    scale: float  # the excess's scale, in seconds
    shape: tuple[float, ...]  # the excess's other parameters, in the forms that `SHAPES` gives

    @property
    def task_times(self) -> TaskTimes:
        return TaskTimes(self.excess, self.scaling, self.fixed, self.per_unit)

    @property
    def excess(self) -> Distribution:
        if self.family == "bimodal":
            return BiModal(**self.parameters(), fast=0)
        if self.family == "pareto":
            pareto = Pareto(**self.parameters())
            return stretched(pareto, -pareto.minimum)
        return Weibull(**self.parameters()) if self.family == "weibull" else Exponential(self.scale)

    @property
    def jitter(self) -> float:
        """The relative blur of a bi-modal distribution's two times, since measured ones never repeat exactly."""
        return math.exp(self.shape[1]) if self.family == "bimodal" else 0.0

    def sf(self, times: Floats, size: float) -> Floats:
        """The chance that a task outlasts each time. The fit calls this often, so it is quick and only approximate."""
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
        """The survival function of one excess of scale 1."""
        if self.family == "pareto":
            return (1 + self.shape[0] * x) ** (-1 / self.shape[0])
        return np.exp(-(x ** (1 / self.shape[0] if self.shape else 1)))

    def _summed(self, x: Floats, terms: int) -> Floats:
        """The survival function of the sum of several, by convolution on a lattice of 256 cells."""
        survival, middles = np.ones_like(x), np.arange(256) + 0.5
        wanted = x > 0
        while wanted.any():
            step = x[wanted].max() / 255
            lattice = convolved(self._standard(middles * step), terms)
            survival[wanted] = np.interp(x[wanted] / step, np.append(0, middles), np.append(1, lattice))
            # Points in the first few cells are poorly resolved, so they get a finer lattice.
            wanted &= x < 12 * step
        return survival.clip(0, 1)

    def parameters(self) -> dict[str, float]:
        """The parameters of the excess, under the names that the distributions use."""
        match self.family, self.shape:
            case "pareto", (power,):
                return {"minimum": self.scale / power, "alpha": 1 / power}
            case "weibull", (power,):
                return {"scale": self.scale, "shape": 1 / power}
            case "bimodal", (odds, _):
                return {"slow": self.scale, "probability": float(special.expit(odds))}
        return {"mean": self.scale}
