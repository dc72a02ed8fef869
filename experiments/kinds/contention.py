"""No injection: workers are really paused, or compete with a busy process."""

import contextlib
import math

import numpy as np
from harness import disturb
from harness.estimates import ratio_of_means
from harness.lab import Lab
from harness.measure import Problem
from harness.results import Claim, Panel, Result, Row

import coded_exec as ce

from .base import Kind

ROUND = 50  # jobs. The values of k take turns, so that a drift in the machine's speed favours none.


class Contention(Kind):
    n: int
    ks: list[int]
    rows: int
    columns: int
    busy_processes: int
    pause_ms: float
    gap_ms: float

    @property
    def conditions(self) -> dict[str, str]:
        return {
            "quiet": "quiet",
            "busy": f"beside {self.busy_processes} busy process{'es' * (self.busy_processes != 1)}",
            "paused": f"{self.pause_ms:g} ms pauses, {self.gap_ms:g} ms apart",
        }

    @property
    def tolerate(self) -> int:
        """With no k, as `encode` chooses it."""
        return min(math.ceil(self.n / 4), self.n - 1)

    def times(self, lab: Lab, condition: str, k: int | None) -> np.ndarray:
        """The logged jobs, in ms."""
        wanted = f"{self.name}, {self.conditions[condition]}", self.n, (self.rows, self.columns)
        jobs = [r for r in lab.done if (r.name, r.n, r.shape) == wanted]
        times = [1000 * r.elapsed for r in jobs if k == (None if r.policy["name"] == "adaptive" else r.k)]
        return np.array(times[: lab.effort.real_jobs])

    def measure(self, lab: Lab, address: str | None) -> None:
        left = {
            c: {k: lab.effort.real_jobs - len(self.times(lab, c, k)) for k in [*self.ks, None]}
            for c in self.conditions
        }
        if not (left := {condition: jobs for condition, jobs in left.items() if any(jobs.values())}):
            return
        problem = Problem(lab.log, self.rows, self.columns)
        with ce.Cluster(self.n, log=lab.log, address=address) as cluster:
            processes = disturb.local_workers(cluster)
            for condition, jobs in left.items():
                name = f"{self.name}, {self.conditions[condition]}"
                if condition != "quiet" and processes is None:
                    print(f"Not measuring {name}: it needs all the workers on this host.")
                    continue
                print(f"  {name}, on {self.n} workers")
                with contextlib.ExitStack() as stack:
                    ways = {k: {"k": k} if k else {"tolerate": self.tolerate} for k in jobs}
                    matrices = {
                        k: stack.enter_context(cluster.encode(problem.matrix, name=name, **way))
                        for k, way in ways.items()
                    }
                    cases = list(problem.cases(ROUND))
                    if condition == "busy":
                        stack.enter_context(disturb.busy_processes(self.busy_processes))
                    elif condition == "paused":
                        timing = self.pause_ms / 1000, self.gap_ms / 1000
                        stack.enter_context(disturb.pauses(processes, *timing, lab.seed))
                    for done in range(0, max(jobs.values()), ROUND):
                        for k, matrix in matrices.items():
                            for x, expected in cases[: max(0, jobs[k] - done)]:
                                problem.check(matrix.run(x), expected)
        lab.read()

    def result(self, lab: Lab) -> Result:
        means, tails, claims = [], [], []
        for condition, series in self.conditions.items():
            each = {k: self.times(lab, condition, k) for k in [*self.ks, None]}
            times = {k: t for k, t in each.items() if len(t) == lab.effort.real_jobs}
            for k, t in times.items():
                where = series, "measured", k or self.n + 1
                setting = "" if k else f"tolerate = {self.tolerate}"
                means.append(Row(*where, *ratio_of_means(t, correlated=True), True, len(t), setting=setting))
                tails.append(Row(*where, np.quantile(t, 0.99), jobs=len(t), setting=setting))
            coded, wins = times.keys() - {self.n, None}, condition == "paused"
            best = min(coded, key=lambda k: times[k].mean(), default=0)
            claims += [
                self._claim(
                    f"{series}: coding {'beats' if wins else 'loses to'} splitting", times, best, 1, wins
                ),
                self._claim(f"{series}: no k beats splitting", times, None, 1, True)
                if wins
                else self._claim(f"{series}: no k is within 5% of splitting", times, None, 1.05, True),
            ]
        title, xlabel = f"{self.rows:,} × {self.columns:,}, n = {self.n}", f"k ({self.n} is splitting)"
        axes = {"logx": False, "logy": False, "xticks": [*self.ks, self.n + 1], "ylim": (0, None)}
        axes["xnames"] = {self.n + 1: "no k"}
        panels = {"mean job time, ms": means, "99th percentile, ms": tails}
        return Result([Panel(title, xlabel, ylabel, rows, **axes) for ylabel, rows in panels.items()], claims)

    def _claim(self, text: str, times: dict, k: int | None, factor: float, below: bool) -> Claim:
        """That k's mean is below `factor` times splitting's, or that it is not."""
        if not {k, self.n} <= times.keys():
            return Claim(f"{text} in the mean", None, "not measured")
        evidence = " against ".join(
            f"{times[j].mean():.1f} ms (p99 {np.quantile(times[j], 0.99):.0f}) {f'at k = {j}' if j else 'with no k'}"
            for j in (k, self.n)
        )
        return Claim(
            f"{text} in the mean", (times[k].mean() < factor * times[self.n].mean()) == below, evidence, True
        )
