"""Steps done against time while machines are preempted: for us, and for actors that all restart from a checkpoint."""

import json

import msgspec
import numpy as np
from harness.lab import Lab
from harness.results import Claim, Panel, Result, Row

from .base import Kind

OURS, RESTARTING = "coded-exec", "actors that restart from a checkpoint"
QUICK = 0.25  # of the seconds, in a quick run


class Spot(Kind):
    n: int
    parts: int
    part_ms: float
    seconds: float
    mean_gap_seconds: float
    away_seconds: float
    checkpoint_steps: int

    def _file(self, lab: Lab):
        return lab.log.with_name(f"{self.name}.json")

    def _runs(self, lab: Lab) -> dict | None:
        """Each way's curve and final weights, if they were measured with these parameters."""
        stored = json.loads(self._file(lab).read_text()) if self._file(lab).exists() else {}
        return stored["runs"] if stored.get("parameters") == msgspec.structs.asdict(self) else None

    def preemptions(self, lab: Lab) -> list[tuple[float, int]]:
        """When each comes, and a number that picks its victim. One machine is back before the next goes."""
        rng, found, now = np.random.default_rng(lab.seed), [], 2.0
        while (now := now + rng.exponential(self.mean_gap_seconds)) < self._seconds(lab):
            found.append((now, int(rng.integers(1000))))
            now += self.away_seconds + 3
        return found

    def _seconds(self, lab: Lab) -> float:
        return self.seconds * (QUICK if lab.quick else 1)

    def measure(self, lab: Lab, address: str | None) -> None:
        if self._runs(lab):
            return
        if address:
            print(f"Not measuring {self.name}: it takes its own Ray's CPUs away, so it needs a private one.")
            return
        from harness import preemption  # It imports Ray, which a redraw does not need.

        print(f"  {self.name}, on {self.n} workers")
        task = preemption.Task(self.n, self.parts, self.part_ms / 1000, self._seconds(lab))
        market = self.preemptions(lab), self.away_seconds
        runs = {
            OURS: preemption.ours(task, *market, lab.log.with_name(f"{self.name}.jsonl")),
            RESTARTING: preemption.restarting(task, *market, self.checkpoint_steps),
        }
        self._file(lab).write_text(json.dumps({"parameters": msgspec.structs.asdict(self), "runs": runs}))

    def result(self, lab: Lab) -> Result:
        runs, rows = self._runs(lab) or {}, []
        for series, run in runs.items():
            times, steps = np.array(run["curve"]).T
            grid = np.linspace(0, self._seconds(lab), 121)
            done = steps[np.searchsorted(times, grid, "right") - 1]
            rows += [Row(series, "trace", x, y) for x, y in zip(grid.tolist(), done.tolist(), strict=True)]
        claims = [Claim("no step is lost", None, "not measured")]
        if runs:
            final = {series: run["curve"][-1][1] for series, run in runs.items()}
            lost = {
                series: len(run["curve"]) - 1 - final[series] - run["restarts"]
                for series, run in runs.items()
            }
            claims = [
                Claim(
                    "no step is lost", lost[OURS] == 0, f"{lost[OURS]} against {lost[RESTARTING]} done again"
                ),
                Claim(
                    "the weights are those of an undisturbed run, bit for bit",
                    runs[OURS]["exact"],
                    "by NumPy",
                ),
                Claim(
                    "more steps get done",
                    final[OURS] > final[RESTARTING],
                    "{} against {}".format(*final.values()),
                    True,
                ),
            ]
        title = f"{self.n} workers, {len(self.preemptions(lab))} preemptions of {self.away_seconds:g} s each"
        return Result(
            [Panel(title, "seconds", "steps done", rows, logx=False, logy=False, ylim=(0, None))], claims
        )
