"""Whether a log's jobs changed over time, and when."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ..models.distributions import Floats
from ..records import Record
from .formatting import seconds
from .lifetables import rounded
from .measured import setting_of

_EVIDENCE = 9.0  # a log-likelihood ratio, which steady jobs pass in a few logs of a thousand
_MATTERS = 1.25
_FEWEST = 3  # jobs on each side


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
        # The simulator's clock starts at 0.
        clock = (
            time.strftime(", at %Y-%m-%d %H:%M:%S", time.localtime(first.arrived)) if _dated(first) else ""
        )
        yield (
            f"The times changed after {places[start]:,} of these {len(records):,} jobs{clock}: "
            f"{'an item' if first.kind == 'map' else 'a job'} took {seconds(found[0])} before, and "
            f"{seconds(found[1])} since. The plan mixes the two. To plan for now, give last={since} (--last {since})."
        )


def _dated(record: Record) -> bool:
    return 1e9 < record.arrived < 1e10


def _time(record: Record) -> float:
    """A map's own time depends on how many items it had, and on how fast they came."""
    if record.kind != "map":
        return record.elapsed
    return max(record.busy, 0) / sum(max(attempt.size, 1) for attempt in record.attempts)


def _strongest(times: Floats, settings: np.ndarray) -> tuple[int, float, float] | None:
    """Where the times change most surely, and their means before and after it."""
    count = len(times)
    if count < 2 * _FEWEST:
        return None
    # Ranks as exponential scores, from each end: no tail can fake a change, and a short, sharp one still shows.
    scores, logs = np.ones((2, count)), np.log(np.maximum(times, 1e-30))
    for setting in np.unique(settings):
        here = settings == setting
        logs[here] -= logs[here].mean()
        for row, sign in enumerate((1, -1)):
            _, at, ties = np.unique(sign * rounded(times[here], 6), return_inverse=True, return_counts=True)
            each = np.cumsum(1 / np.arange(here.sum(), 0, -1))
            scores[row, here] = (np.add.reduceat(each, np.cumsum(ties) - ties) / ties)[at]
    cuts = np.arange(_FEWEST, count - _FEWEST + 1)
    sums = scores.cumsum(axis=1)[:, cuts - 1]
    ratios = -cuts * np.log(sums / cuts) - (count - cuts) * np.log((count - sums) / (count - cuts))
    evidence = ratios.max(axis=0)
    if evidence.max() < _EVIDENCE:
        return None
    # Ranks say that it changed. The times themselves say more exactly when.
    cuts = cuts[evidence > 0.6 * evidence.max()]
    cut = int(cuts[np.argmax(logs.cumsum()[cuts - 1] ** 2 / (cuts * (count - cuts)))])
    sides = [
        (times[:cut][settings[:cut] == s], times[cut:][settings[cut:] == s]) for s in np.unique(settings)
    ]
    before, after = max(sides, key=lambda pair: min(map(len, pair)))
    if not (len(before) and len(after)):
        return None
    means = float(before.mean()), float(after.mean())
    return (cut, *means) if max(means) > _MATTERS * min(means) else None
