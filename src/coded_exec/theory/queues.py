"""The M/G/1 queue of a cluster that serves one job at a time."""

import math
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Queue:
    """Figures per job. `mean_response` is waiting plus service, and is `inf` if the queue is unstable."""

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
    """The Pollaczek–Khinchine formula."""
    if not arrival_rate:
        return 0.0
    idle = 1 - arrival_rate * mean
    return arrival_rate * second_moment / (2 * idle) if idle > 0 else math.inf
