"""Runs one training loop under preemptions, on a cluster and on plain Ray actors.

Each worker claims an equal share of a private Ray's CPUs. To preempt one, another actor first queues for such a share,
and then the worker is killed. So its room really is gone until that actor ends.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import ray

import coded_exec as ce

Schedule = Sequence[tuple[float, int]]  # when each preemption comes, and a number that picks its victim


class Task(NamedTuple):
    n: int
    parts: int
    part_seconds: float
    seconds: float

    def gradient(self) -> Callable[[int, np.ndarray], np.ndarray]:
        seconds = self.part_seconds

        def gradient(part: int, w: np.ndarray) -> np.ndarray:
            time.sleep(seconds)
            return np.sin(w * (part + 1))

        return gradient

    def claim(self) -> float:
        return int(ray.cluster_resources()["CPU"] / self.n * 1000) / 1000

    def undisturbed(self, steps: int) -> np.ndarray:
        """The weights by a plain loop, which adds in a sum's order."""
        w = np.linspace(0, 1, 100)
        for _ in range(steps):
            bundles = np.array_split(np.arange(self.parts), self.n)
            w = w - 1e-3 * sum(sum(np.sin(w * (part + 1)) for part in bundle) for bundle in bundles)
        return w


@contextlib.contextmanager
def _preempting(
    task: Task, schedule: Schedule, away: float, pids: Callable[[], list[int]]
) -> Iterator[list[int]]:
    """Yields a list whose one entry is how many workers have room."""
    over, began, room = threading.Event(), time.monotonic(), [task.n]
    tenant = ray.remote(num_cpus=task.claim())(type("Tenant", (), {}))

    def preempt() -> None:
        for moment, pick in schedule:
            if over.wait(began + moment - 0.3 - time.monotonic()):
                return
            taker = tenant.remote()
            time.sleep(0.3)
            room[0] -= 1
            with contextlib.suppress(psutil.Error, ZeroDivisionError):
                psutil.Process((victims := pids())[pick % len(victims)]).kill()
            over.wait(away)
            ray.kill(taker)
            room[0] += 1

    (thread := threading.Thread(target=preempt)).start()
    try:
        yield room
    finally:
        over.set()
        thread.join()


def ours(task: Task, schedule: Schedule, away: float, log: Path) -> dict:
    gradient, w, curve = task.gradient(), np.linspace(0, 1, 100), [(0.0, 0)]
    # An executor that is given no work only keeps Ray up, so that its CPUs can be counted.
    with ce.Executor(1), ce.Cluster(task.n, ray_options={"num_cpus": task.claim()}, log=log) as cluster:
        data, began = cluster.scatter(list(range(task.parts))), time.monotonic()
        with _preempting(
            task, schedule, away, lambda: [each.pid for each in cluster.workers if each.state == "up"]
        ):
            while curve[-1][0] < task.seconds:
                w = w - 1e-3 * data.sum(gradient, w)
                curve.append((time.monotonic() - began, len(curve)))
    return {"curve": curve, "restarts": 0, "exact": bool(np.array_equal(w, task.undisturbed(len(curve) - 1)))}


def restarting(task: Task, schedule: Schedule, away: float, checkpoint_steps: int) -> dict:
    """As TorchElastic does, it starts all the workers again whenever one is lost or there is room for another.

    A loss takes it back to its last checkpoint. Before it grows, it saves one.
    """
    gradient, saved, curve, restarts = task.gradient(), (0, np.linspace(0, 1, 100)), [(0.0, 0)], 0

    class Rank:
        def pid(self) -> int:
            return psutil.Process().pid

        def step(self, parts: range, w: np.ndarray) -> np.ndarray:
            return sum(gradient(part, w) for part in parts)

    def start(n: int) -> None:
        ranks[:] = [ray.remote(num_cpus=task.claim())(Rank).remote() for _ in range(n)]
        pids[:] = ray.get([rank.pid.remote() for rank in ranks], timeout=away + 60)

    ranks, pids = [], []
    with ce.Executor(1):
        start(task.n)
        began = time.monotonic()
        with _preempting(task, schedule, away, lambda: pids[:]) as room:
            step, w = saved
            while curve[-1][0] < task.seconds:
                try:
                    if not ranks:
                        start(room[0])
                    calls = [
                        rank.step.remote(range(i, task.parts, len(ranks)), w) for i, rank in enumerate(ranks)
                    ]
                    step, w = step + 1, w - 1e-3 * sum(ray.get(calls))
                    curve.append((time.monotonic() - began, step))
                    if step % checkpoint_steps == 0 or room[0] > len(ranks):
                        saved = step, w
                    if room[0] <= len(ranks):
                        continue
                except ray.exceptions.RayError:
                    pass
                for rank in ranks:
                    ray.kill(rank)
                (step, w), ranks[:], pids[:], restarts = saved, [], [], restarts + 1
                curve.append((time.monotonic() - began, step))
    return {"curve": curve, "restarts": restarts}
