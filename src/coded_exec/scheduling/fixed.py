"""A job with a given k: a task is a worker's whole shard, and a `Policy` says when the redundant ones start."""

from bisect import insort
from collections.abc import Iterable
from typing import Any

from .job import Job, Task
from .policies import Policy


class FixedJob(Job):
    _late = False  # whether the redundant tasks have been released

    def __init__(self, policy: Policy, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.policy = policy
        self._durations: list[float] = []

    def _begin(self, now: float) -> None:
        if self._patience() <= 0:
            self._late, self.next_tick, down, chunks = True, self._deadline, self.down, self.code.chunks
            self.running = {
                w: Task(self, w, 0, chunks, 0.0, now, 0) for w in range(self.code.n) if w not in down
            }
            self.starts += self.running.values()
            self._follows = False
        else:
            self._start_idle(self.code.originals, now)
            if self.down:
                self._cover(-1, now)

    def _progress(self, task: Task, first: int, now: float) -> None:
        if not self._late and not task.live:
            insort(self._durations, now - self.began)
            self._patience()

    def _patience(self) -> float:
        patience = self.policy.patience(self._durations, self.code.k)
        self.next_tick = min(self._deadline, self.began + patience)
        return patience

    def _release(self, now: float) -> None:
        self._late, self.next_tick = True, self._deadline
        self._start_idle(range(self.code.n), now)

    _review = _release

    def _cover(self, worker: int, now: float) -> None:
        """Starts as few spare tasks as make up for the workers that are down."""
        if self._late:
            return
        code = self.code
        expected = {piece for running in self.running for piece in code.held[running]}.union(self.pieces)
        covered = {code.group(piece) for piece in expected} if code.quota == 1 else set()
        for spare in range(code.n):
            if code.decodable(expected):
                break
            if (group := code.group(code.held[spare][0])) not in covered and self._start_idle([spare], now):
                expected.update(code.held[spare])
                covered.update([group] * (code.quota == 1))

    def _rejoin(self, worker: int, now: float) -> None:
        if self._late:
            self._start_idle([worker], now)
        else:
            self._cover(worker, now)

    def _start_idle(self, workers: Iterable[int], now: float) -> bool:
        before = len(self.running)
        for worker in workers:
            if not (worker in self.running or worker in self.down or self._needless(self._held[worker][-1])):
                self._start(worker, 0, self.code.chunks, 0.0, now)
        return len(self.running) > before
