"""What to run for a point of a figure. The draws are known beforehand, so units and costs are too."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

import coded_exec as ce


class Effort(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """How much to run. figures.toml explains each field."""

    median_ms: float
    median_ms_per_worker: float
    seconds_per_point: float
    fewest_jobs: int
    most_jobs: int
    stream_jobs: int
    real_jobs: int
    simulated_jobs: int
    simulated_tasks: int

    def __post_init__(self) -> None:
        if min(msgspec.structs.astuple(self)) <= 0 or not 2 <= self.fewest_jobs <= self.most_jobs:
            raise ValueError("every field must be positive, with 2 ≤ fewest_jobs ≤ most_jobs")


@dataclass(frozen=True)
class Point:
    """A strategy under a model, in the model's own unit of time. `name` labels its records.

    An `adaptive` point is encoded with no k, and tolerates n − k workers. The theory has no formula for it.
    """

    name: str
    model: ce.ServiceModel
    n: int
    k: int
    code: str = "gaussian"
    delay: float = 0.0
    arrival_rate: float | None = None
    adaptive: bool = False

    def options(self, unit: float = 1.0) -> dict:
        """The arguments that `encode` and `simulate` share."""
        if self.adaptive:
            return {"code": self.code, "tolerate": self.n - self.k}
        return {"code": self.code, "k": self.k, "backup": self.backup(unit)}

    def backup(self, unit: float = 1.0) -> ce.After | ce.Immediately:
        return ce.After(self.delay * unit) if self.delay else ce.Immediately()

    def job_time(self):
        return ce.job_time(self.model, self.n, self.k, self.code, self.backup())

    def seed(self, seed: int) -> int:
        """Strategies under one model share their luck. Other models have their own, so misses do not cluster."""
        return zlib.crc32(msgspec.json.encode([seed, self.model.describe(), self.n]))

    def simulate(self, jobs: int, seed: int) -> list[ce.Record]:
        return ce.simulate(
            self.model,
            self.n,
            jobs=jobs,
            seed=self.seed(seed),
            arrival_rate=self.arrival_rate,
            **self.options(),
        )


@dataclass(frozen=True)
class Trial:
    """Real jobs under injection. `ideal` holds the same jobs as they would go with no overhead."""

    point: Point
    stragglers: ce.Stragglers
    ideal: Sequence[ce.Record]

    @property
    def unit(self) -> float:
        return self.stragglers.unit

    @property
    def name(self) -> str:
        # A record does not say how fast its stream was.
        rate = self.point.arrival_rate
        return self.point.name + (f", {rate / self.unit:.4g} jobs/s" if rate else "")

    @property
    def key(self) -> bytes:
        point, injected = self.point, self.stragglers
        policy = self.ideal[0].policy if point.adaptive else point.backup(self.unit).describe()
        return _key(self.name, point.n, point.k, point.code, policy, injected.description, injected.seed)

    def seconds(self, first: int = 0) -> float:
        """The least time that the jobs from `first` on can take."""
        last = self.ideal[-1]
        return self.unit * (last.arrived + last.response - self.ideal[first].arrived)


def key_of(record: ce.Record) -> bytes:
    """Everything that a job's time depends on, so that a changed parameter never meets old records."""
    return _key(record.name, record.n, record.k, record.code, record.policy, record.stragglers, record.seed)


def _key(*parts: object) -> bytes:
    return msgspec.json.encode(parts, order="sorted")


def plan(points: Sequence[Point], effort: Effort, seed: int) -> list[Trial]:
    """Trials for points that are compared with each other, and so run the same number of jobs."""
    streams = points[0].arrival_rate is not None
    jobs = effort.stream_jobs if streams else effort.most_jobs
    ideals = [point.simulate(jobs, seed) for point in points]
    limits = np.array([[record.limit for record in ideal] for ideal in ideals])
    floor = max(effort.median_ms, effort.median_ms_per_worker * points[0].n) / 1000
    while True:
        first = limits[:, :jobs]
        typical = np.minimum(np.median(first, axis=1), first.mean(axis=1))
        if not typical.all():
            raise ValueError(f"{points[0].name}: jobs take no time under {points[0].model}. Raise its delta.")
        cost = (first.sum(axis=1) * floor / typical).mean()
        if streams or jobs == effort.fewest_jobs or cost <= effort.seconds_per_point:
            break
        jobs -= 1
    return [
        Trial(point, ce.Stragglers(point.model, _round_up(floor / time), point.seed(seed)), ideal[:jobs])
        for point, ideal, time in zip(points, ideals, typical, strict=True)
    ]


def _round_up(value: float) -> float:
    """To three digits, so that a log made on one machine matches the plan made on another."""
    exponent = math.floor(math.log10(value)) - 2
    return float(f"{math.ceil(value / 10**exponent - 1e-6)}e{exponent}")
