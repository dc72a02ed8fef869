"""The test for a worker, or a node, that is slower than the others. The report and the planner both use it.

Coding stops slow tasks before they end, so the times of finished tasks hide the slowest workers. Tasks are therefore
ranked within their job. A worker is slow if its mean rank is higher than chance explains.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ..models.distributions import Floats
from .grouping import Ints, Mask, group_numbers, group_quantiles, rounded

FALSE_ALARM = 0.01  # the chance that any of a set of equal workers is called slow
MIN_RANK = 0.55  # over many jobs, a difference too small to matter would otherwise pass the test


class RankTest:
    """A task's rank is the share of its job's other tasks that were faster. Among equal workers its mean is 0.5."""

    def __init__(self, jobs: Ints, seconds: Floats, stopped: Mask, progress: ArrayLike = 0) -> None:
        """Each array has an entry for each task. `progress` breaks ties: the task that got less far is slower."""
        count = jobs.max() + 1
        # Negating the times makes this the upper median. A task that was stopped sooner is a backup that started
        # late and could not show its speed, so it is not ranked.
        usual = -group_quantiles(-seconds[~stopped], jobs[~stopped], count, 0.5)
        known = ~stopped | (seconds >= usual[jobs])
        sizes = np.bincount(jobs[known], minlength=count)
        self._ranked = known & (sizes[jobs] > 1)
        sizes[sizes == 1] = 0
        keys = np.broadcast_arrays(jobs, rounded(seconds, 9), stopped, np.negative(progress))
        places, jobs = group_numbers(*(key[self._ranked] for key in keys)), jobs[self._ranked]
        ties = np.bincount(places)
        # The number of tasks ahead in the same job, where a tie counts half.
        faster = (np.cumsum(ties) - (ties + 1) / 2)[places] - (np.cumsum(sizes) - sizes)[jobs]
        self._ranks = faster / (sizes[jobs] - 1)
        # Were the workers equal, each task would be as likely to have any of its job's ranks.
        self._variances = np.bincount(jobs, (self._ranks - 0.5) ** 2)[jobs] / sizes[jobs]

    def judge(self, owners: Ints) -> tuple[Floats, Mask]:
        """Each owner's mean rank, or NaN if it has none, and whether it is slow.

        `owners` gives each task's worker, or else its node, as a number from 0.
        """
        count, owners = owners.max() + 1, owners[self._ranked]
        tasks, total = np.bincount(owners, minlength=count), np.bincount(owners, self._ranks, count)
        variance = np.bincount(owners, self._variances, count)
        mean = total / np.where(tasks, tasks, np.nan)
        beyond_chance = total - tasks / 2 > -special.ndtri(FALSE_ALARM / count) * np.sqrt(variance)
        return mean, beyond_chance & (mean >= MIN_RANK)
