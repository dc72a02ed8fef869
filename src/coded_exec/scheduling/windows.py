"""The tasks that each worker owes, and those that wait to be sent to it. Each task goes through these states:

    unsent ──the window has room, and no relay is awaited──> sent ──its final reply──> answered
       ^                                                       │
       └─────────the worker did not find the argument──────────┘

A task's final reply is its last piece, or the news that it was stopped, raised or missed its argument. A task that its
job no longer wants is not *live*. If it is unsent, it is dropped. Otherwise the worker is told to stop it, and it stays
sent until the worker answers or its link is lost, which may be long after its job has ended.

A worker's *window* holds at most `in_flight` + 1 sent tasks. So a paused worker costs the master no memory, and wakes
to no backlog. The extra place lets the next job's task follow a stop without waiting for the answer.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from .adaptive import STUCK_AFTER, AdaptiveJob
from .broadcast import IN_FRAME, MASTER, Broadcast, SharedArgument
from .job import Job, Task

STOP_DELAY = 0.001  # seconds for which a finished job's stops wait, to travel with the next job's tasks


class StopTask(NamedTuple):
    """Tells a worker to stop a task that was sent to it."""

    task: Task


class Windows:
    """It is a part of the dispatcher, which takes each task to send, and each stop, through `act`."""

    def __init__(self, in_flight: int, broadcast: Broadcast, act: Callable[[Task | StopTask], None]) -> None:
        self._in_flight, self.size = in_flight, in_flight + 1
        self._broadcast, self._act = broadcast, act
        self.sent: list[list[Task]] = []  # each worker's window, the oldest task first
        self.unsent: dict[int, list[Task]] = {}  # by worker, for those that have any
        self.busy_since: list[float] = []  # see `WorkerView`
        # Each stopped and unanswered call of a user's function, and when it was stopped. The earliest is first.
        self.stopped_calls: dict[Task, float] = {}
        self.send_stops_at = math.inf
        self._delayed_stops: dict[int, Task] = {}  # by worker: a finished job's task, still to be stopped

    def add_worker(self) -> None:
        self.sent.append([])
        self.busy_since.append(math.inf)

    def find(self, worker: int, job_id: int, first: int) -> Task | None:
        """The sent task that began at place `first`."""
        return next((t for t in self.sent[worker] if t.job.spec.job_id == job_id and t.first == first), None)

    def owing(self, worker: int, job_id: int, place: int) -> Task | None:
        """The sent task whose next reply begins at this place."""
        return next((t for t in self.sent[worker] if t.job.spec.job_id == job_id and t.next == place), None)

    def is_stuck(self, worker: int, now: float, seconds: float = STUCK_AFTER) -> bool:
        """Whether the worker has left a stop unanswered for so long. This is a query, and changes nothing."""
        window = self.sent[worker]
        return bool(window) and not window[0].live and now >= self.busy_since[worker] + seconds

    def start(self, tasks: list[Task], argument: SharedArgument | None, now: float) -> None:
        """Sends each new task, or keeps it as unsent. The clock of one that is behind another job's does not run."""
        sent, unsent, busy_since, sources = self.sent, self.unsent, self.busy_since, self._broadcast.sources
        for task in tasks:
            window = sent[worker := task.worker]
            if not task.live:
                continue
            if self._in_flight > 1 and window and (window[-1].live or any(other.live for other in window)):
                task.start = math.inf
            elif not window and not unsent and (not argument or sources[worker] == MASTER):
                # This is the usual case of `_send`, without a call for each worker.
                if argument:
                    task.source, task.pinned, argument.readers = MASTER, argument, argument.readers + 1
                busy_since[worker] = now
                window.append(task)
                self._act(task)
                continue
            if argument and worker in argument.awaiting and isinstance(task.job, AdaptiveJob):
                # The chain watches the transfer, and says if a worker is held up by it.
                task.start = math.inf
            if worker in unsent:
                task.start = math.inf if self._in_flight > 1 else task.start
                unsent[worker].append(task)
            elif not self._send(task, now):
                unsent[worker] = [task]

    def stop(self, task: Task, now: float) -> None:
        """Its job no longer wants the task."""
        worker = task.worker
        window = self.sent[worker]
        if task in window:
            # The answer is owed from just before now, so that a job which begins now sees it as an earlier job's.
            if task is window[0]:
                self.busy_since[worker] = math.nextafter(now, -math.inf)
            if task.job.spec.runs_user_code:
                self.stopped_calls[task] = now
            # A stop can wait only if no other task needs the worker.
            if task.job.outcome and len(window) == 1:
                self._delayed_stops[worker] = task
                self.send_stops_at = min(self.send_stops_at, now + STOP_DELAY)
            else:
                self._act(StopTask(task))
        elif task in self.unsent.get(worker, ()):
            self.unsent[worker].remove(task)
            self.flush(worker, now)
        if self._in_flight > 1:
            self._start_next_clock(worker, now)

    def answered(self, task: Task, now: float) -> None:
        """The task has had its final reply, which frees its place in the window and its hold on a slot."""
        worker = task.worker
        window = self.sent[worker]
        if task is window[0]:
            del window[0]
            self.busy_since[worker] = now if window else math.inf
        else:
            window.remove(task)
        if task.pinned:
            self._broadcast.release(task.pinned)
        if self._delayed_stops and self._delayed_stops.get(worker) is task:
            del self._delayed_stops[worker]
        if self.stopped_calls:
            self.stopped_calls.pop(task, None)
        if worker in self.unsent:
            self.flush(worker, now)
        if self._in_flight > 1:
            if window and window[0].live:  # the usual case of `_start_next_clock`, without the call
                window[0].start = min(window[0].start, now)
            else:
                self._start_next_clock(worker, now)

    def flush(self, worker: int, now: float) -> None:
        """Sends the worker's unsent tasks in order, until one must wait."""
        if (waiting := self.unsent.get(worker)) is None:
            return
        while waiting and (not waiting[0].live or self._send(waiting[0], now)):
            del waiting[0]
        if not waiting:
            del self.unsent[worker]

    def flush_all(self, now: float) -> None:
        """The least busy workers go first, since the first of a node may become its relay."""
        for worker in sorted(self.unsent, key=lambda worker: len(self.sent[worker])):
            self.flush(worker, now)

    def drop(self, worker: int) -> Job | None:
        """Forgets what a lost link owed. Returns the job that its worker was computing for, if that still wanted it."""
        window, self.sent[worker], self.busy_since[worker] = self.sent[worker], [], math.inf
        self.unsent.pop(worker, None)
        self._delayed_stops.pop(worker, None)
        for task in window:
            self.stopped_calls.pop(task, None)
            if task.pinned:
                self._broadcast.release(task.pinned)
        return window[0].job if window and window[0].live else None

    def send_stops(self) -> None:
        """Sends the stops that were waiting for the next job's tasks."""
        for task in self._delayed_stops.values():
            self._act(StopTask(task))
        self._delayed_stops.clear()
        self.send_stops_at = math.inf

    def _send(self, task: Task, now: float) -> bool:
        """Returns False if the task must wait, for a chain, for room in the window or for a relay."""
        worker, argument = task.worker, task.job.spec.argument
        if argument and worker in argument.awaiting:
            return False
        window = self.sent[worker]
        if not window:
            self.busy_since[worker] = now
        elif worker in self._delayed_stops:
            self._act(StopTask(self._delayed_stops.pop(worker)))
        if len(window) >= self.size:
            return False
        if argument:
            if (source := self._broadcast.route(argument, worker, now)) is None:
                return False
            task.source, task.carries = source, worker in argument.sent
            task.pinned, task.pulled = None if source == IN_FRAME else argument, worker in argument.pulled
        window.append(task)
        if task.start == math.inf:
            self._start_next_clock(worker, now)
        self._act(task)
        return True

    def _start_next_clock(self, worker: int, now: float) -> None:
        """The turn of the worker's first live task has come, if it had not already."""
        for task in itertools.chain(self.sent[worker], self.unsent.get(worker, ())):
            if task.live:
                task.start = min(task.start, now)
                return
