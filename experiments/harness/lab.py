"""The log of a run, and the samples that figures are drawn from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import coded_exec as ce

from .trials import Effort, Point, Trial, key_of, plan


@dataclass(frozen=True)
class Sample:
    """Each job's times, in the model's unit. Measured jobs have a `unit`, and their `ideal` without overhead."""

    elapsed: np.ndarray
    response: np.ndarray
    busy: np.ndarray
    unit: float | None = None
    ideal: "Sample | None" = None

    @classmethod
    def of(cls, records: Sequence[ce.Record], unit: float | None = None, ideal: "Sample | None" = None):
        times = np.array([(record.elapsed, record.response, record.busy) for record in records])
        return cls(*times.T / (unit or 1), unit, ideal)

    @property
    def overhead(self) -> np.ndarray:
        """Each measured job's time above its drawn limit, as a share of that limit."""
        return self.elapsed / self.ideal.elapsed - 1


class Lab:
    """Knows which jobs are planned, and which of them the log already holds."""

    def __init__(self, folder: Path, effort: Effort, seed: int, quick: bool) -> None:
        self.log, self.effort, self.seed, self.quick = folder / "jobs.jsonl", effort, seed, quick
        self.trials: dict[Point, Trial] = {}
        self._simulated: dict[tuple[Point, int], Sample] = {}
        self.read()

    def read(self) -> None:
        self.done = [r for r in (ce.read_log(self.log) if self.log.exists() else []) if r.outcome == "done"]
        self._by_key = defaultdict(list)
        for record in self.done:
            self._by_key[key_of(record)].append(record)

    def add(self, groups: Iterable[Sequence[Point]]) -> None:
        for points in groups:
            if not all(point in self.trials for point in points):
                self.trials.update(zip(points, plan(points, self.effort, self.seed), strict=True))

    def records(self, trial: Trial) -> list[ce.Record]:
        return self._by_key[trial.key][: len(trial.ideal)]

    def stale(self) -> int:
        """How many logged jobs carry the name of a planned trial, but other parameters."""
        names = {trial.name for trial in self.trials.values()}
        keys = {trial.key for trial in self.trials.values()}
        return sum(record.name in names and key_of(record) not in keys for record in self.done)

    def measured(self, point: Point) -> Sample | None:
        """None until all of the point's jobs have run."""
        trial = self.trials.get(point)
        if trial is None or len(records := self.records(trial)) < len(trial.ideal):
            return None
        ideal = Sample.of(trial.ideal)
        limits = np.array([record.limit / trial.unit for record in records])
        same = limits, ideal.elapsed
        if point.adaptive:  # its policy goes by what it saw of earlier jobs, so only the draws repeat exactly
            same = np.divide([job.drawn for job in records], trial.unit), [job.drawn for job in trial.ideal]
            ideal = replace(ideal, elapsed=limits)
        if not np.allclose(*same, rtol=1e-6):
            raise ValueError(
                f"the draws of {trial.name} in {self.log} are not those of seed {self.seed}. The log was "
                "edited, or two runs shared it. Use another --out."
            )
        return Sample.of(records, trial.unit, ideal)

    def simulated(self, point: Point, jobs: int | None = None) -> Sample:
        if jobs is None or self.quick:
            jobs = min(self.effort.simulated_jobs, max(10, self.effort.simulated_tasks // point.n))
        if (point, jobs) not in self._simulated:
            self._simulated[point, jobs] = Sample.of(point.simulate(jobs, self.seed))
        return self._simulated[point, jobs]
