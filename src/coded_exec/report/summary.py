"""Figures for a group of like jobs, from their records alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from ..records import Record
from ..theory.prediction import predicted


@dataclass(frozen=True)
class Summary:
    """Times are in seconds, over the jobs that finished. `margin` is half the mean's 95% interval."""

    jobs: int
    mean: float
    margin: float
    p99: float
    theory: float | None
    limit: float | None

    @property
    def overhead(self) -> float | None:
        """The mean time above the drawn limit, which is free of sampling noise."""
        return None if self.limit is None else self.mean - self.limit


def margin(values: np.ndarray) -> float:
    """Half of Student's 95% interval for the mean."""
    count = len(values)
    return float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count)) if count > 1 else math.inf


def summarise(records: Sequence[Record]) -> Summary:
    """At least one of the jobs must have finished."""
    done = [record for record in records if record.outcome == "done"]
    times = np.array([record.elapsed for record in done])
    limits = [record.limit for record in done if record.limit is not None]
    return Summary(
        jobs=len(done),
        mean=float(times.mean()),
        margin=margin(times),
        p99=float(np.quantile(times, 0.99)),
        theory=predicted(done[0]),
        limit=float(np.mean(limits)) if len(limits) == len(done) else None,
    )
