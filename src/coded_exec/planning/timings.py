"""Measured task times in one form, whether they come as numbers, a trace or records."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..data.formats.traces import Trace, read_trace
from ..models.distributions import Floats
from ..records import Record, read_log
from . import observations as logs
from .clocks import allow_for_clock
from .task_runs import slowness

MAX_SIZES = 24
LONGEST = 1e15  # seconds
SHORTEST = 1e-15  # that the longest time may be
WIDEST = 1e12  # the greatest size over the least


@dataclass(frozen=True, eq=False)
class Timings:
    """One entry a task in each array. A task of size 1 is one worker's share of a job that is only split."""

    n: int  # the workers to plan for
    seconds: Floats
    stopped: NDArray[np.bool_]
    sizes: Floats
    workers: NDArray[Any] | None = None
    nodes: NDArray[Any] | None = None
    jobs: NDArray[np.int64] | None = None
    waves: NDArray[np.int64] | None = None  # the same for tasks of one job that started together
    numbers: NDArray[np.int64] | None = None  # of the items, in a map
    items: int | None = None  # the usual number of items, if the tasks are those of a map
    records: Sequence[Record] = ()
    scaling: str | None = None  # what the pieces of tasks show, where all tasks have one size
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def only(self, which: NDArray[np.bool_] | slice) -> Self:
        columns = ((field.name, getattr(self, field.name)) for field in fields(self))
        chosen: dict[str, Any] = {name: each[which] for name, each in columns if isinstance(each, np.ndarray)}
        return replace(self, **chosen)


def timings(
    source: Any,
    workers: int | None,
    column: str | None = None,
    name: str | None = None,
    last: int | None = None,
) -> Timings:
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
        return _checked(_from_records(*logs.subject_records(source, name, last), workers))
    if name is not None:
        raise ValueError("name chooses among the records of a log, and these times are not records")
    trace = source if isinstance(source, Trace) else Trace(_durations(source))
    if workers is None:
        raise ValueError("only a log says how many workers there are. Give workers=, or --workers.")
    return _from_trace(trace, workers, last)


def _checked(found: Timings) -> Timings:
    if found.stopped.all():
        raise ValueError(
            "no task in these times finished, so there is nothing to plan from. Measure for longer."
        )
    if not SHORTEST <= found.seconds.max() <= LONGEST:
        raise ValueError(
            f"the longest time must be above 0, from {SHORTEST:g} to {LONGEST:g} s, not {found.seconds.max():g}. "
            "Give the tasks' durations in seconds."
        )
    if found.sizes.max() / WIDEST > found.sizes.min():
        raise ValueError(
            f"the sizes run from {found.sizes.min():g} to {found.sizes.max():g}, and no one law fits sizes over "
            f"{WIDEST:g} times apart. Keep the tasks of like size, or leave the sizes out."
        )
    return found


def _durations(source: Any) -> Floats:
    if isinstance(source, list | tuple):  # as iterating over a masked array gives
        source = [time for time in source if time is not np.ma.masked]
    values = np.asarray(source)
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    if values.dtype.kind not in "iuf" or not values.ndim:
        raise TypeError(
            "plan needs a list of durations in seconds, a list of records, or a trace's or log's path"
        )
    if values.ndim != 1 or not values.size:
        raise ValueError(f"plan needs a flat, non-empty list of times; this has shape {values.shape}")
    kept = ~np.ma.getmaskarray(source if np.ma.isMaskedArray(source) else values)
    if not kept.any():
        raise ValueError("every one of these times is masked, so there is nothing to plan from")
    if (bad := np.flatnonzero(kept & (~np.isfinite(values) | (values < 0)))).size:
        raise ValueError(
            f"durations must be finite and not negative, but number {bad[0]} is {values[bad[0]]}"
        )
    return values[kept].astype(float)


def _from_trace(trace: Trace, workers: int, last: int | None) -> Timings:
    count = len(trace.seconds)
    stopped = np.zeros(count, bool) if trace.censored is None else trace.censored
    sizes = np.ones(count) if trace.sizes is None else trace.sizes
    found = Timings(workers, trace.seconds, stopped, sizes, trace.workers, trace.nodes)
    found = _checked(found.only(slice(-(last or 0), None)))
    seconds, warnings = allow_for_clock(found.seconds, found.seconds[~found.stopped])
    distinct = len(np.unique(found.sizes))
    few = distinct <= MAX_SIZES
    unit = found.sizes.min() if few else np.quantile(found.sizes, 0.5)
    note = f"A task of the {'least' if few else 'median'} size, {unit:g}, is taken as one worker's share of a job."
    notes = (note,) * (distinct > 1)
    return _banded(replace(found, seconds=seconds, sizes=found.sizes / unit, notes=notes, warnings=warnings))


def _banded(found: Timings) -> Timings:
    """Many sizes become a few bands. Within a band, time is taken to be proportional to size."""
    if len(np.unique(found.sizes)) <= MAX_SIZES:
        return found
    bands = np.searchsorted(np.quantile(found.sizes, np.arange(1, 8) / 8), found.sizes)
    sizes = np.empty_like(found.sizes)
    for band in np.unique(bands):
        sizes[bands == band] = np.median(found.sizes[bands == band])
    return replace(found, seconds=found.seconds * sizes / found.sizes, sizes=sizes)


def _from_records(records: list[Record], notes: list[str], workers: int | None) -> Timings:
    n = workers or records[-1].n
    if workers is None and any(record.n != n for record in records):
        notes.append(f"The log holds jobs on several numbers of workers. This plan is for the latest, {n:,}.")
    scaling, pace = slowness(records)
    each = logs.tasks(records, n, pace)
    if not any(each):
        raise ValueError("these records hold no work, so there is nothing to plan from")
    jobs = np.repeat(np.arange(len(each)), [len(tasks) for tasks in each])
    rows = [task for tasks in each for task in tasks]
    starts, seconds, stopped, sizes, worker, node, numbers = map(np.array, zip(*rows, strict=True))
    waves = np.unique(jobs + 1j * starts, return_inverse=True)[1]
    items = None
    if records[0].kind == "map":
        items = Counter(len(record.started) for record in records if record.attempts).most_common(1)[0][0]
    scaling = None if np.ptp(sizes) else scaling  # two sizes show it better
    found = Timings(n, seconds, stopped, sizes, worker, node, jobs, waves, numbers, items, records, scaling)
    return _banded(replace(found, notes=tuple(notes)))
