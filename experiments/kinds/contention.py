"""No injection: workers are really paused, or compete with a busy process."""

import contextlib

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

    def times(self, lab: Lab, condition: str, k: int) -> np.ndarray:
        """The logged jobs, in ms."""
        wanted = f"{self.name}, {self.conditions[condition]}", self.n, k, (self.rows, self.columns)
        times = [1000 * r.elapsed for r in lab.done if (r.name, r.n, r.k, r.shape) == wanted]
        return np.array(times[: lab.effort.real_jobs])

    def measure(self, lab: Lab, address: str | None) -> None:
        left = {
            c: {k: lab.effort.real_jobs - len(self.times(lab, c, k)) for k in self.ks}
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
                    matrices = {
                        k: stack.enter_context(cluster.encode(problem.matrix, k, name=name)) for k in jobs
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
            times = {k: t for k in self.ks if len(t := self.times(lab, condition, k)) == lab.effort.real_jobs}
            for k, t in times.items():
                means.append(Row(series, "measured", k, *ratio_of_means(t, correlated=True), True, len(t)))
                tails.append(Row(series, "measured", k, np.quantile(t, 0.99), jobs=len(t)))
            wins = condition == "paused"
            text = f"{series}: coding {'beats' if wins else 'loses to'} splitting in the mean"
            if self.n not in times or len(times) < 2:
                claims.append(Claim(text, None, "not measured"))
                continue
            best = min(times.keys() - {self.n}, key=lambda k: times[k].mean())
            evidence = " against ".join(
                f"{times[k].mean():.1f} ms (p99 {np.quantile(times[k], 0.99):.0f}) at k = {k}"
                for k in (best, self.n)
            )
            claims.append(Claim(text, (times[best].mean() < times[self.n].mean()) == wins, evidence, True))
        title, xlabel = f"{self.rows:,} × {self.columns:,}, n = {self.n}", f"k ({self.n} is splitting)"
        axes = {"logx": False, "logy": False, "xticks": self.ks, "ylim": (0, None)}
        panels = {"mean job time, ms": means, "99th percentile, ms": tails}
        return Result([Panel(title, xlabel, ylabel, rows, **axes) for ylabel, rows in panels.items()], claims)
