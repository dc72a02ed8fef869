"""Whether a log's jobs changed over time, and when."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ..models.distributions import Floats
from ..records import Record
from .formatting import seconds
from .grouping import Ints, rounded
from .measured import setting_of

_MIN_EVIDENCE = 9.0  # a log-likelihood ratio, which steady jobs exceed in a few logs of a thousand
_MIN_CHANGE = 1.25  # the factor by which the mean time must have changed
_MIN_JOBS = 3  # on each side of a change


def changes(records: Sequence[Record]) -> Iterator[str]:
    """A warning of the latest change. Only jobs of one setting are compared with each other."""
    places = [i for i, record in enumerate(records) if record.attempts and record.outcome != "cancelled"]
    times = np.array([_time(records[i]) for i in places])
    numbers: dict[object, int] = defaultdict(lambda: len(numbers))
    settings = np.array([numbers[setting_of(records[i]), records[i].n] for i in places])
    start, found = 0, None
    while change := _strongest(times[start:], settings[start:]):
        start, found = start + change[0], change[1:]
    if found:
        first, since = records[places[start]], len(records) - places[start]
        dated = 1e9 < first.arrived < 1e10  # the simulator's clock starts at 0, and so gives no date
        clock = time.strftime(", at %Y-%m-%d %H:%M:%S", time.localtime(first.arrived)) if dated else ""
        yield (
            f"The times changed after {places[start]:,} of these {len(records):,} jobs{clock}: "
            f"{'an item' if first.kind == 'map' else 'a job'} took {seconds(found[0])} before, and "
            f"{seconds(found[1])} since. The plan mixes the two. To plan for now, give last={since} (--last {since})."
        )


def _time(record: Record) -> float:
    """A job's time. For a map it is the time for each item, since the whole depends on how many came, and how fast."""
    if record.kind != "map":
        return record.elapsed
    return max(record.busy, 0) / sum(max(attempt.size, 1) for attempt in record.attempts)


def _strongest(times: Floats, settings: Ints) -> tuple[int, float, float] | None:
    """The index at which the times change most surely, and their means before and after it. None if they do not."""
    count = len(times)
    if count < 2 * _MIN_JOBS:
        return None
    # The test uses ranks, so that a heavy tail cannot fake a change. They are turned into exponential scores, once
    # from each end, so that a short, sharp change in either direction still shows.
    scores, logs = np.ones((2, count)), np.log(np.maximum(times, 1e-30))
    for setting in np.unique(settings):
        here = settings == setting
        logs[here] -= logs[here].mean()
        for row, sign in enumerate((1, -1)):
            _, at, ties = np.unique(sign * rounded(times[here], 6), return_inverse=True, return_counts=True)
            each = np.cumsum(1 / np.arange(here.sum(), 0, -1))
            scores[row, here] = (np.add.reduceat(each, np.cumsum(ties) - ties) / ties)[at]
    cuts = np.arange(_MIN_JOBS, count - _MIN_JOBS + 1)
    sums = scores.cumsum(axis=1)[:, cuts - 1]
    ratios = -cuts * np.log(sums / cuts) - (count - cuts) * np.log((count - sums) / (count - cuts))
    evidence = ratios.max(axis=0)
    if evidence.max() < _MIN_EVIDENCE:
        return None
    # The ranks show that there was a change. The times themselves show more exactly when it came.
    cuts = cuts[evidence > 0.6 * evidence.max()]
    cut = int(cuts[np.argmax(logs.cumsum()[cuts - 1] ** 2 / (cuts * (count - cuts)))])
    early, late = settings[:cut], settings[cut:]
    sides = [(times[:cut][early == each], times[cut:][late == each]) for each in np.unique(settings)]
    # The means are those of the setting that has the most jobs on both sides.
    before, after = max(sides, key=lambda pair: min(map(len, pair)))
    if not (len(before) and len(after)):
        return None
    means = float(before.mean()), float(after.mean())
    return (cut, *means) if max(means) > _MIN_CHANGE * min(means) else None
