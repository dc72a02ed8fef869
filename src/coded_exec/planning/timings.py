"""Measured task times in one form, whether they come as numbers, a trace or records."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..files.traces import Trace, read_trace
from ..models.distributions import Floats
from ..records import Attempt, Record, read_log

MOST_SIZES = 24
LONGEST = 1e15  # seconds


@dataclass(frozen=True, eq=False)
class Timings:
    """One entry a task in each array. A task of size 1 is one worker's share of a job that is only split."""

    seconds: Floats
    stopped: NDArray[np.bool_]
    sizes: Floats
    workers: NDArray[Any] | None = None
    nodes: NDArray[Any] | None = None
    jobs: NDArray[np.int64] | None = None
    waves: NDArray[np.int64] | None = None  # the same for tasks of one job that started together
    items: int | None = None  # the usual number of items, if the tasks are those of `Cluster.map`
    chunked: bool = False
    notes: tuple[str, ...] = ()


def timings(source: Any, workers: int, column: str | None = None, name: str | None = None) -> Timings:
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            is_log = file.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
        if not is_log:
            source, column = read_trace(source, column), None
        else:
            source = read_log(source)
    if column is not None:
        raise ValueError("column names a column of a trace file, and these times do not come from one")
    if isinstance(source, Iterator):
        source = list(source)
    if isinstance(source, Sequence) and source and all(isinstance(item, Record) for item in source):
        found = _from_records(source, workers, name)
    elif name is not None:
        raise ValueError("name chooses among the records of a log, and these times are not records")
    else:
        found = _from_trace(source if isinstance(source, Trace) else Trace(_durations(source)))
    if found.stopped.all():
        raise ValueError(
            "no task in these times finished, so there is nothing to plan from. Measure for longer."
        )
    if not 0 < found.seconds.max() <= LONGEST:
        raise ValueError(
            f"the longest time must be above 0 and at most {LONGEST:g} s, not {found.seconds.max():g}. "
            "Give the tasks' durations in seconds."
        )
    return found


def _durations(source: Any) -> Floats:
    values = np.asarray(source)
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    if values.dtype.kind not in "iuf" or not values.ndim:
        raise TypeError(
            "plan needs a list of durations in seconds, a list of records, or a trace's or log's path"
        )
    if values.ndim != 1 or not values.size:
        raise ValueError(f"plan needs a flat, non-empty list of times; this has shape {values.shape}")
    if (bad := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
        raise ValueError(
            f"durations must be finite and not negative, but number {bad[0]} is {values[bad[0]]}"
        )
    return values.astype(float)


def _from_trace(trace: Trace) -> Timings:
    seconds, count = trace.seconds, len(trace.seconds)
    stopped = np.zeros(count, bool) if trace.censored is None else trace.censored
    found = Timings(seconds, stopped, np.ones(count), trace.workers, trace.nodes)
    if trace.sizes is None or np.ptp(trace.sizes) == 0:
        return found
    few = len(np.unique(trace.sizes)) <= MOST_SIZES
    unit = trace.sizes.min() if few else np.median(trace.sizes)
    note = f"A task of the {'least' if few else 'median'} size, {unit:g}, is taken as one worker's share of a job."
    return _banded(replace(found, sizes=trace.sizes / unit, notes=(note,)))


def _banded(found: Timings) -> Timings:
    """Many sizes become a few bands. Within a band, time is taken to be proportional to size."""
    if len(np.unique(found.sizes)) <= MOST_SIZES:
        return found
    bands = np.searchsorted(np.quantile(found.sizes, np.arange(1, 8) / 8), found.sizes)
    sizes = np.empty_like(found.sizes)
    for band in np.unique(bands):
        sizes[bands == band] = np.median(found.sizes[bands == band])
    return replace(found, seconds=found.seconds * sizes / found.sizes, sizes=sizes)


def _from_records(records: Sequence[Record], workers: int, name: str | None) -> Timings:
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        groups[_subject(record)].append(record)
    matching = {s: group for s, group in groups.items() if name in (None, s, group[0].name)}
    if not matching:
        raise ValueError(f"no record is named {name!r}. The names are: {', '.join(map(repr, groups))}.")
    subject = max(matching, key=lambda s: sum(len(record.attempts) for record in matching[s]))
    records, notes = matching[subject], []
    if others := [repr(s) for s in matching if s != subject]:
        notes.append(
            f"This plan is for {subject!r}, which has the most tasks. To plan for another, give its name: "
            f"{', '.join(others[:8])}."
        )
    rows = [
        (attempt.start, attempt.end, attempt.outcome != "done", size, attempt.worker, attempt.node, job)
        for job, record in enumerate(records)
        for attempt, size in _tasks(record, workers)
    ]
    if not rows:
        raise ValueError("these records hold no attempts, so there is nothing to plan from")
    if failed := sum(attempt.outcome == "failed" for record in records for attempt in record.attempts):
        notes.append(f"{failed:,} attempts failed. They count as stopped; to survive failures, set tolerate.")
    starts, ends, stopped, sizes, worker, node, jobs = map(np.array, zip(*rows, strict=True))
    seconds, waves = np.maximum(ends - starts, 0), np.unique(jobs + 1j * starts, return_inverse=True)[1]
    items = None
    if records[0].kind == "map":
        items = Counter(len(record.started) for record in records if record.attempts).most_common(1)[0][0]
    chunked = any(record.chunks > 1 for record in records)
    return _banded(Timings(seconds, stopped, sizes, worker, node, jobs, waves, items, chunked, tuple(notes)))


def _subject(record: Record) -> str:
    """What was computed. Times of different matrices or functions do not belong in one fit."""
    if record.kind == "map":
        return f"map of {record.name}" if record.name else "map"
    shape = "x".join(map(str, (record.shape or ())[:2]))
    return " ".join(filter(None, [record.name, shape, "transposed" * (record.direction == "transpose")]))


def _tasks(record: Record, workers: int) -> Iterator[tuple[Attempt, float]]:
    size = 1.0 if record.kind == "map" else workers / record.k
    if record.chunks == 1:
        yield from ((attempt, size) for attempt in record.attempts)
        return
    # A task's first j chunks are a smaller task. The first and the middle give two sizes, seldom censored.
    starts: dict[int, float] = {}
    middle = max(1, record.chunks // 2 - 1)
    for attempt in sorted(record.attempts, key=lambda attempt: attempt.start):
        if attempt.chunk == 0:
            starts[attempt.task] = attempt.start
        for chunk in 0, middle:
            if attempt.chunk == chunk or (attempt.chunk < chunk and attempt.outcome != "done"):
                start = starts.get(attempt.task, attempt.start)
                so_far = Attempt(
                    attempt.task, chunk, attempt.worker, attempt.node, 0, start, attempt.end, attempt.outcome
                )
                yield so_far, size * (chunk + 1) / record.chunks
