"""The settings that a log holds, and whether their jobs took what the law of task times predicts."""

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
from .candidates import Option, Setting
from .observations import usual_batch
from .task_runs import adaptive
from .timings import Timings

FEWEST_JOBS = 5
_MATTERS = 1.1


def setting_of(record: Record) -> Setting:
    """A family of "other" is one that the planner cannot predict, such as a code of the user's own."""
    n, k, chunks = record.n, record.k, record.chunks
    if adaptive(record):
        return Setting("sum" if record.kind == "sum" else "adaptive", k)
    if record.kind != "map" and k == n:
        return Setting("mds", n)
    try:
        backup = None if record.policy.get("name") == "never" else from_description(record.policy)
        if record.kind == "map":
            copied = backup != Immediately() or len(record.attempts) > len(record.started)
            return Setting("map", 0, backup if copied else None)
        any_k = layout(record.code, n, k, chunks).mds
    except (KeyError, TypeError, ValueError):
        return Setting("other", k)
    plain = "mds" if backup == Immediately() else "hedged"
    return Setting("backups" if not any_k else "chunks" if chunks > 1 else plain, k, backup, chunks)


@dataclass(frozen=True, eq=False)
class Measured:
    """The jobs of one setting. `predicted` is None where no prediction can be made."""

    setting: Setting
    workers: int
    seconds: Floats
    timeouts: int
    predicted: Option | None

    @cached_property
    def agrees(self) -> bool | None:
        """False only if the gap matters, and chance does not explain it. None if that cannot be told."""
        option, times, jobs = self.predicted, self.seconds, len(self.seconds)
        if option is None or jobs < FEWEST_JOBS or not times.any():
            return None
        if option.silent:
            return None if self.timeouts else False
        # A sample lacks the jobs that are too rare for it, so the predicted ones are cut off likewise.
        top = max(option.quantile(1 - 1 / jobs), times.max())
        edges = np.append(0, np.geomspace(min(times.mean(), option.quantile(0.5) or top) / 100, top, 1000))
        survival = option.sf((edges[:-1] + edges[1:]) / 2)
        mean, square = survival @ np.diff(edges), survival @ np.diff(edges**2)
        error = math.sqrt(max(square - mean**2, times.var()) / jobs)
        slower = times.mean() > max(_MATTERS * mean, mean + 3.5 * error)
        faster = times.mean() < min(mean / _MATTERS, mean - 3.5 * error)
        if (p := option.goal.quantile) is not None:
            late, early = (times > _MATTERS * option.quantile(p)), (times < option.quantile(p) / _MATTERS)
            slower |= special.bdtrc(late.sum() - 1, jobs, 1 - p) < 0.001
            faster |= special.bdtrc(early.sum() - 1, jobs, p) < 0.001
        if faster and self.timeouts:  # those would have taken longer
            return None
        return not (slower or faster)

    @property
    def optimism(self) -> float:
        """How many times longer than predicted its neighbours should be taken to last."""
        if self.predicted is None or self.agrees is not False:
            return 1.0
        # Splitting's mean also holds the far tail, which any redundancy cuts off.
        if self.predicted.splitting:
            return max(1.0, float(np.median(self.seconds)) / (self.predicted.quantile(0.5) or math.inf))
        return max(1.0, float(self.seconds.mean()) / (self.predicted.mean or math.inf))


def measurements(found: Timings, splitting: Option) -> list[Measured]:
    groups, batch = defaultdict(list), usual_batch(found.records) if found.items else 1
    for record in found.records:
        setting, time = setting_of(record), record.elapsed
        if record.kind == "map":
            setting, time = setting._replace(k=splitting.k), _last_items(record, splitting.k, batch)
        if record.outcome in ("done", "timeout") and not math.isnan(time):
            groups[setting, record.n].append((time, record.outcome == "timeout"))
    rows = []
    for (setting, n), jobs in groups.items():
        comparable = (setting.family == "map") == (splitting.family == "map")
        known = comparable and n == found.n and setting.family != "other"
        option = Option(splitting.goal, splitting.crew, *setting) if known else None
        times, timeouts = np.array(jobs).T
        rows.append(Measured(setting, n, times, int(timeouts.sum()), option))
    return rows


def _last_items(record: Record, count: int, batch: float) -> float:
    """What the plan predicts: the longest of a map's last items, or batches of the usual size. NaN if too few."""
    tries = defaultdict(list)
    for attempt in record.attempts:
        if 0.8 * batch <= max(attempt.size, 1) <= 1.25 * batch:
            tries[attempt.task].append(attempt)
    times = [
        min([a.end for a in each if a.outcome == "done"] or [max(a.end for a in each)])
        - min(a.start for a in each)
        for each in map(tries.__getitem__, sorted(tries)[-count:])
    ]
    return max(times) if len(times) == count else math.nan
