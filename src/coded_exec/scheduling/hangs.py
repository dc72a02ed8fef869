"""Decides when to replace a worker that hangs in a user's function.

A function cannot be stopped, so such a worker is freed only by killing its process. That happens after `stop_timeout`
in any case. It may happen much sooner if the function's job was *abandoned*, which is to say that it timed out, was
cancelled or failed: see `ReplaceIfNeeded`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .job import Job
from .supervisor import Sufficiency
from .windows import Windows

HUNG_AFTER = 5.0  # seconds for which a worker may leave a stop unanswered before others cease to count on it
HUNG_POLL_INTERVAL = 0.25  # seconds between looks at whether a hung worker has come to be needed


class ReplaceWorker(NamedTuple):
    """The worker is hung in a user's function, which only killing its process can end."""

    worker: int


class ReplaceIfNeeded(NamedTuple):
    """Some workers are hung in functions of abandoned jobs. As few are to be replaced as let other work end."""

    abandoned: list[int]  # those workers
    hung: list[int]  # all that have long left a stop unanswered, which includes them
    needs: list[Sufficiency]  # one for each job in service


class HangWatch:
    """It is a part of the dispatcher."""

    def __init__(self, windows: Windows, stop_timeout: float) -> None:
        self._windows, self._stop_timeout = windows, stop_timeout
        self._look_at = math.inf  # when to look for workers that are hung in functions of abandoned jobs

    @property
    def next_tick(self) -> float:
        for stopped_at in self._windows.stopped_calls.values():
            return min(self._look_at, stopped_at + self._stop_timeout)
        return self._look_at

    def abandoned(self, now: float) -> None:
        """A job that runs a user's function has ended without its result."""
        self._look_at = min(self._look_at, now + HUNG_AFTER)

    def tick(self, serving: Iterable[Job], now: float) -> Iterator[ReplaceWorker | ReplaceIfNeeded]:
        windows, calls = self._windows, self._windows.stopped_calls
        while calls and calls[task := next(iter(calls))] + self._stop_timeout <= now:
            del calls[task]
            yield ReplaceWorker(task.worker)
        if now < self._look_at:
            return
        # While an abandoned function may be running, any event may make its worker needed, so it looks again soon.
        suspects = [task for task in calls if task.job.outcome not in (None, "done")]
        self._look_at = now + HUNG_POLL_INTERVAL if suspects else math.inf
        hung = [worker for worker in range(len(windows.sent)) if windows.is_stuck(worker, now, HUNG_AFTER)]
        overdue = {task for task in suspects if now >= task.job.ended_at + HUNG_AFTER}
        # A worker runs the first task of its window, so those behind it are not to blame.
        if abandoned := [worker for worker in hung if windows.sent[worker][0] in overdue]:
            yield ReplaceIfNeeded(abandoned, hung, [job.can_end_with for job in serving])
