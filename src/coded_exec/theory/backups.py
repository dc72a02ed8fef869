"""Backup tasks in a queue, after Hirai, Masuyama, Kasahara and Takahashi."""

import math

from ..codes.kinds.repetition import Repetition
from ..errors import checked_float, checked_int
from ..models.distributions import Distribution
from .derived import stretched
from .jobs import MAX_WORKERS, JobTime
from .queues import Queue
from .rules import rule


def backup_queue(
    distribution: Distribution,
    workers: int,
    work: float,
    arrival_rate: float,
    backup_after: float | None = None,
) -> Queue:
    """The queue of jobs that hold `work` seconds of work on average. `distribution` gives the shape alone.

    With `backup_after=None` (Model N) every worker has a subtask of its own. Otherwise half of them do, and
    each subtask is copied once it has run `backup_after` times its mean. 0 is Model B.
    """
    if not isinstance(distribution, Distribution):
        raise TypeError(f"backup_queue needs a distribution such as Weibull(1, 0.5), not {distribution!r}")
    workers = checked_int("workers", workers, 1, MAX_WORKERS)
    if backup_after is not None and workers % 2:
        raise ValueError(f"backups pair the workers, so their number must be even, not {workers}")
    mean = JobTime([stretched(distribution, 0)]).mean
    if not 0 < mean < math.inf:
        raise ValueError(
            f"{distribution} has mean {mean:g}, so it cannot be scaled to a given amount of work"
        )
    subtasks = workers if backup_after is None else workers // 2
    each = checked_float("work", work, positive=True) / subtasks
    delay = each * checked_float("backup_after", backup_after or 0)
    job = JobTime([stretched(distribution, 0, each / mean)], rule(Repetition(workers, subtasks)), delay)
    return job.queue(arrival_rate)
