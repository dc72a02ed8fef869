"""The settings that a log holds, and whether their jobs took as long as their tasks' times predict."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from ..codes.layout import layout
from ..models.distributions import Floats
from ..records import Record
from ..scheduling.policies import Immediately, from_description
from .candidates import Candidate
from .observations import usual_batch
from .strategy import ADAPTIVE, BACKUPS, CHUNKS, HEDGED, MAP, MDS, OTHER, SUM, Setting
from .task_runs import adaptive, attempts_by_task
from .timings import Timings

MIN_JOBS = 5  # with fewer, a setting is not judged
_MIN_GAP = 1.1  # a measurement and a prediction agree if they are within this factor
_STANDARD_ERRORS = 3.5  # they also agree if they are within this many standard errors


def setting_of(record: Record) -> Setting:
    """The setting that a job ran with. A map's k is left at 0, since it depends on the plan's workers."""
    n, k, chunks = record.n, record.k, record.chunks
    if adaptive(record):
        return Setting(SUM if record.kind == "sum" else ADAPTIVE, k)
    if record.kind != "map" and k == n:
        return Setting(MDS, n)
    try:
        backup = None if record.policy.get("name") == "never" else from_description(record.policy)
        if record.kind == "map":
            copied = backup != Immediately() or len(record.attempts) > len(record.started)
            return Setting(MAP, 0, backup if copied else None)
        any_k = layout(record.code, n, k, chunks).mds
    except (KeyError, TypeError, ValueError):
        return Setting(OTHER, k)
    plain = MDS if backup == Immediately() else HEDGED
    return Setting(BACKUPS if not any_k else CHUNKS if chunks > 1 else plain, k, backup, chunks)


@dataclass(frozen=True, eq=False)
class Measured:
    """The logged jobs of one setting on one number of workers."""

    setting: Setting
    workers: int
    seconds: Floats  # each job's time, which for one that timed out is the time that it ran
    timeouts: int
    predicted: Candidate | None  # None where no prediction can be made

    def figure(self, p: float | None) -> float:
        """The mean time in service, or its p-quantile. The log's waits are left out: they had another arrival rate."""
        times = self.seconds
        return float(times.mean() if p is None else np.quantile(times, p, method="inverted_cdf"))

    @property
    def predicted_figure(self) -> float | None:
        if self.predicted is None:
            return None
        p = self.predicted.goal.quantile
        return self.predicted.mean if p is None else self.predicted.quantile(p)

    @cached_property
    def agrees(self) -> bool | None:
        """False only if the gap matters, and chance does not explain it. None if that cannot be told."""
        predicted, times, jobs = self.predicted, self.seconds, len(self.seconds)
        if predicted is None or jobs < MIN_JOBS or not times.any():
            return None
        if predicted.may_hang:
            return None if self.timeouts else False
        # The log lacks the jobs that are too rare for it, so the predicted tail is cut off likewise.
        top = max(predicted.quantile(1 - 1 / jobs), times.max())
        edges = np.append(0, np.geomspace(min(times.mean(), predicted.quantile(0.5) or top) / 100, top, 1000))
        survival = predicted.sf((edges[:-1] + edges[1:]) / 2)
        mean, square = survival @ np.diff(edges), survival @ np.diff(edges**2)
        error = math.sqrt(max(square - mean**2, times.var()) / jobs)
        slower = times.mean() > max(_MIN_GAP * mean, mean + _STANDARD_ERRORS * error)
        faster = times.mean() < min(mean / _MIN_GAP, mean - _STANDARD_ERRORS * error)
        if (p := predicted.goal.quantile) is not None:
            # A binomial test of how many jobs lie well above, or well below, the predicted quantile.
            quantile = predicted.quantile(p)
            late, early = times > _MIN_GAP * quantile, times < quantile / _MIN_GAP
            slower |= special.bdtrc(late.sum() - 1, jobs, 1 - p) < 0.001
            faster |= special.bdtrc(early.sum() - 1, jobs, p) < 0.001
        if faster and self.timeouts:  # the jobs that timed out would have taken longer
            return None
        return not (slower or faster)

    @property
    def optimism(self) -> float:
        """The factor by which these jobs outlasted their prediction, and so by which to raise those for nearby k."""
        if self.predicted is None or self.agrees is not False:
            return 1.0
        # Splitting's mean holds the far tail, which any redundancy cuts off, so its median is the better guide.
        if self.predicted.splitting:
            return max(1.0, float(np.median(self.seconds)) / (self.predicted.quantile(0.5) or math.inf))
        return max(1.0, float(self.seconds.mean()) / (self.predicted.mean or math.inf))


def measurements(timings: Timings, splitting: Candidate) -> list[Measured]:
    """A row for each setting in the log. The predictions take their goal and task times from `splitting`."""
    groups, batch = defaultdict(list), usual_batch(timings.records) if timings.items else 1
    for record in timings.records:
        setting, time = setting_of(record), record.elapsed
        if record.kind == "map":
            setting, time = setting._replace(k=splitting.k), _last_items(record, splitting.k, batch)
        if record.outcome in ("done", "timeout") and not math.isnan(time):
            groups[setting, record.n].append((time, record.outcome == "timeout"))
    rows = []
    for (setting, n), jobs in groups.items():
        comparable = (setting.strategy is MAP) == (splitting.strategy is MAP)
        known = comparable and n == timings.n and setting.strategy is not OTHER
        predicted = Candidate(splitting.goal, splitting.worker_times, *setting) if known else None
        times, timeouts = np.array(jobs).T
        rows.append(Measured(setting, n, times, int(timeouts.sum()), predicted))
    return rows


def _last_items(record: Record, count: int, batch: float) -> float:
    """The longest time among a map's last `count` batches of about the usual size, or NaN if it has too few.

    That is what a plan for a map predicts. A batch lasts from its first start to its first result.
    """
    times = []
    for _, attempts in sorted(attempts_by_task(record).items()):
        if usual := [a for a in attempts if 0.8 * batch <= max(a.size, 1) <= 1.25 * batch]:
            end = min((a.end for a in usual if a.outcome == "done"), default=max(a.end for a in usual))
            times.append(end - min(a.start for a in usual))
    return max(times[-count:]) if len(times) >= count else math.nan
