"""The M/G/1 queue of a cluster that serves one job at a time."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from .quadrature import Curve, cell_areas


@dataclass(frozen=True)
class Queue:
    """Figures for each job. `mean_response` is waiting plus service, and is `inf` if the queue is unstable.

    `second_moment` is that of the time in service, `throughput` is the most jobs that can be served in a unit of
    time, and `total_processing` is the workers' total busy time.
    """

    mean_service: float
    second_moment: float
    throughput: float
    mean_response: float
    total_processing: float

    @classmethod
    def of(cls, mean: float, second_moment: float, busy: float, arrival_rate: float) -> Self:
        waiting = mean_wait(mean, second_moment, arrival_rate)
        return cls(mean, second_moment, 1 / mean if mean else math.inf, mean + waiting, busy)


def mean_wait(mean: float, second_moment: float, arrival_rate: float) -> float:
    """The mean time in the queue, by the Pollaczek–Khinchine formula."""
    if not arrival_rate:
        return 0.0
    idle = 1 - arrival_rate * mean
    return arrival_rate * second_moment / (2 * idle) if idle > 0 else math.inf


def response_quantile(survival: Curve, mean: float, arrival_rate: float, p: float) -> float:
    """The p-quantile of waiting plus service in a stable queue, to about 1%.

    `survival` and `mean` describe the time in service. The Pollaczek–Khinchine transform is inverted by FFT, on a
    lattice that is widened until it holds the quantile.
    """
    cells, load = 4096, arrival_rate * mean
    damping = 1e-3 ** (np.arange(cells) / cells)  # suppresses what wraps around the transform
    top = 2 * mean
    while 0 < top < 1e150:
        step = top / cells
        # The first cell may hold most jobs, so it is cut finer.
        areas = cell_areas(survival, step, cells, step / 1.1 ** np.arange(200), 1)
        service = -np.diff(areas / step, prepend=1)
        remaining = (areas + np.append(0, areas[:-1])) / (2 * mean)  # what is left of a job in service
        first, second = np.fft.rfft(np.array([service, remaining]) * damping, 4 * cells)
        ended = np.cumsum(np.fft.irfft(first * (1 - load) / (1 - load * second))[:cells] / damping)
        if ended[-1] >= p:
            return float(np.argmax(ended >= p) * step)
        top *= 4
    return math.inf if top else 0.0
