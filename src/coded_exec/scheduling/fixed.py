"""A job with a given k: a task is a worker's whole shard, and a `Policy` says when the spare tasks start.

    holding back ──the policy's delay passes, or the wait rule wants more──> all started

While it holds back, only the code's originals run, and as few spares as make up for workers that are down. Each task
that finishes may change the delay, since a policy can compare the others with it. Once all are started, a worker that
comes back is put to work at once. A job whose delay is 0 begins in that state.
"""

from bisect import insort
from collections.abc import Iterable

from ..codes.code import Code
from .job import Job, Task, WorkerView
from .policies import Policy


class FixedJob(Job):
    _all_started = False

    def __init__(self, policy: Policy, code: Code, workers: WorkerView, now: float) -> None:
        super().__init__(code, workers, now)
        self.policy = policy
        self._durations: list[float] = []  # of the tasks that finished while it held back, sorted

    def _begin(self, now: float) -> None:
        if self._set_timer() <= 0:
            # This is `_start_spares` without its calls for each worker, since most small jobs come this way.
            self._all_started, self._tracks_progress, self.next_tick = True, False, self.deadline
            workers, down, chunks = self.code.workers, self.down, self.code.chunks
            self.running = {w: Task(self, w, 0, chunks, 0.0, now, 0) for w in workers if w not in down}
            self.starts += self.running.values()
        else:
            self._start_idle(self.code.originals, now)
            if self.down:
                self._cover(min(self.down), now)

    def _progress(self, task: Task, first: int, now: float) -> None:
        if not self._all_started and not task.live:
            insort(self._durations, now - self.began)
            self._set_timer()

    def _set_timer(self) -> float:
        """Returns the policy's delay, which counts from the job's beginning."""
        delay = self.policy.patience(self._durations, self.code.k)
        self.next_tick = min(self.deadline, self.began + delay)
        return delay

    def _start_spares(self, now: float) -> None:
        self._all_started, self.next_tick = True, self.deadline
        self._start_idle(self.code.workers, now)

    _on_timer = _start_spares

    def _cover(self, worker: int, now: float) -> None:
        """Starts as few spare tasks as make up for all the workers that are down."""
        if self._all_started:
            return
        code = self.code
        expected = {piece for running in self.running for piece in code.held[running]}.union(self.pieces)
        covered = set(map(code.group, expected))
        for spare in code.workers:
            if code.decodable(expected):
                break
            # Where a group needs one piece, as under repetition, a second one would make up for nothing.
            group = code.group(code.held[spare][0])
            if (code.quota > 1 or group not in covered) and self._start_idle([spare], now):
                expected.update(code.held[spare])
                covered.add(group)

    def _rejoin(self, worker: int, now: float) -> None:
        if self._all_started:
            self._start_idle([worker], now)
        else:
            self._cover(worker, now)

    def _start_idle(self, workers: Iterable[int], now: float) -> bool:
        """Starts those of the workers that are up, idle and of use. Returns whether there was any."""
        before = len(self.running)
        for worker in workers:
            last = self._held[worker][-1]  # pieces come in order, so a shard is of use as long as this one is
            if not (worker in self.running or worker in self.down or self._is_needless(last)):
                self._start(worker, 0, self.code.chunks, 0.0, now)
        return len(self.running) > before
