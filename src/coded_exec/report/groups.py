"""Sorts a log's records into groups of like jobs, and gives each group's figures."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np
from scipy.special import stdtrit

from ..models.distributions import Floats
from ..planning.task_runs import adaptive
from ..records import Record
from ..theory.prediction import predicted


class JobGroup:
    """Jobs that are alike, and so can be averaged. The page calls such a group a setting.

    The page names a group by its `number`. Groups with the same `sweep` differ only in k and in the injected unit of
    time. The figures are in seconds, and those from `mean` to `overhead` cover the jobs that finished, of which there
    must be one.
    """

    def __init__(self, records: Sequence[Record], number: int = 0, sweep: int = 0) -> None:
        self.records, self.number, self.sweep, self.first = records, number, sweep, records[0]
        self.done = [record for record in records if record.outcome == "done"]
        self.times = np.array([record.elapsed for record in self.done])

    @property
    def mean(self) -> float:
        return float(self.times.mean())

    @property
    def margin(self) -> float:
        return margin(self.times)

    @property
    def p99(self) -> float:
        return float(np.quantile(self.times, 0.99))

    @property
    def theory(self) -> float | None:
        return predicted(self.done[0])

    @cached_property
    def limit(self) -> float | None:
        """The mean time that the same injected draws would give with no overhead, if every job has such a limit."""
        limits = [record.limit for record in self.done if record.limit is not None]
        return float(np.mean(limits)) if len(limits) == len(self.done) else None

    @property
    def overhead(self) -> float | None:
        """The mean time above `limit`. Both come from the same draws, so luck plays no part in it."""
        return None if self.limit is None else self.mean - self.limit

    @property
    def unit(self) -> float:
        """The seconds in one unit of the injected model's time."""
        unit = (self.first.stragglers or {}).get("unit")
        return unit if isinstance(unit, float) and unit > 0 else 1.0

    @property
    def wait(self) -> float:
        """The mean time in the queue."""
        return float(np.mean([record.waited for record in self.records]))

    @property
    def what(self) -> str:
        """What ran, in words. Arguments that have their default are left out."""
        job = self.first
        if job.kind == "map":
            parts = [f"map of {job.k:,} items"]
        elif job.kind == "sum":
            parts = [f"sum over {(job.shape or (0,))[0]:,} parts", redundancy(job)]
        else:
            parts = [" × ".join(map(str, job.shape or ())), job.code or ""]
            parts += ["probe"] * (job.kind == "probe") + ["transposed"] * (job.direction == "transpose")
            if adaptive(job) or job.chunks > 1:
                parts.append(f"no k, {redundancy(job)}" if adaptive(job) else f"{job.chunks} chunks")
        parts += [f"{job.transport} transport"] * (job.transport != "direct" and job.kind != "map")
        if job.policy.get("name") == "never":
            parts.append("no backups")
        elif job.policy.get("name") not in ("immediately", "adaptive") or job.kind == "map":
            parts.append(f"backups: {_words(job.policy)}")
        return ", ".join(filter(None, parts))

    @property
    def injection(self) -> str:
        """What was injected, in words."""
        injected = self.first.stragglers
        if not injected:
            return "none"
        if isinstance(model := injected.get("model"), dict):
            values = (_words(model.get(key)) for key in ("distribution", "scaling", "delta"))
            return "{}, {} scaling, delta={}".format(*values)
        if isinstance(seconds := injected.get("seconds"), dict):
            return ", ".join(f"worker {worker} takes {_words(time)} s" for worker, time in seconds.items())
        return _words(injected)


def margin(values: Floats) -> float:
    """Half of Student's 95% interval for the mean."""
    count = len(values)
    return float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count)) if count > 1 else math.inf


def milliseconds(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "∞" if seconds == math.inf else "–"
    return f"{seconds * 1e3:,.{2 if abs(seconds) < 0.01 else 1}f}"


def redundancy(job: Record) -> str:
    """The argument that set a job's redundancy, in words. A map has none."""
    return "" if job.kind == "map" else f"tolerate = {job.n - job.k}" if adaptive(job) else f"k = {job.k}"


def _words(value: object, depth: int = 2) -> str:
    """Any value from a log as short text. A list, or a dict nested deeper than `depth`, is only counted."""
    if isinstance(value, dict) and depth:
        names = {key: "" if key in ("name", "kind") else f"{key}=" for key in value}
        return " ".join(names[key] + _words(inner, depth - 1) for key, inner in value.items())
    if isinstance(value, dict | list):
        return f"({len(value):,} values)"
    return f"{value:g}" if isinstance(value, float) else str(value)


def job_groups(records: Sequence[Record]) -> list[JobGroup]:
    """The groups, in order of first appearance. Jobs of different runs and seeds are pooled."""
    encoded: dict[int, bytes] = {}

    def text(value: object) -> bytes:
        """A hashable form, without the unit. Records share bulky values, such as a trace, so each is encoded once."""
        if id(value) not in encoded:
            unitless = value | {"unit": None} if isinstance(value, dict) else value
            encoded[id(value)] = msgspec.json.encode(unitless)
        return encoded[id(value)]

    sweeps: dict[tuple[object, ...], int] = {}
    groups = defaultdict(list)
    for job in records:
        chunks = 0 if adaptive(job) else job.chunks  # with no k, they follow from tolerate
        plain = job.kind, job.name, job.direction, job.shape, job.transport, job.n, chunks, job.code
        key = *plain, text(job.generator), text(job.policy), text(job.stragglers)
        unit = str((job.stragglers or {}).get("unit"))
        groups[sweeps.setdefault(key, len(sweeps)), job.k, unit].append(job)
    return [JobGroup(jobs, number, key[0]) for number, (key, jobs) in enumerate(groups.items(), 1)]
