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
from . import observations
from .clocks import allow_for_clock
from .grouping import Ints, Mask, group_numbers
from .task_runs import scaling_shown

MAX_SIZES = 24  # each size gets a life table of its own, so more than this many are merged into bands
# The fits stay within float64 if the longest time is between these, in seconds, and the sizes within this factor.
SHORTEST, LONGEST = 1e-15, 1e15
MAX_SIZE_RATIO = 1e12


@dataclass(frozen=True, eq=False)
class Timings:
    """A table of tasks: each array has an entry for each. An array that the source cannot supply is None."""

    n: int  # the number of workers to plan for
    seconds: Floats
    stopped: Mask  # a stopped task's time is only a lower bound
    sizes: Floats  # in units of one worker's share under splitting
    workers: NDArray[np.int64 | np.str_] | None = None  # numbers in a log, and names in a trace
    nodes: NDArray[np.str_] | None = None
    jobs: Ints | None = None  # indexes into `records`
    waves: Ints | None = None  # a number that is the same for the tasks of one job that started together
    numbers: Ints | None = None  # each task's number in its job, which in a map is its first item's
    items: int | None = None  # the usual number of tasks in a call, if these are a map's
    records: Sequence[Record] = ()
    scaling: str | None = None  # what the pieces of tasks show, where all tasks have one size
    notes: tuple[str, ...] = ()  # for the user: what was assumed in reading the times
    warnings: tuple[str, ...] = ()  # for the user: reasons to doubt them

    @property
    def log_seconds(self) -> Floats:
        """The logarithms of the times, kept finite where a time is 0."""
        return np.log(np.maximum(self.seconds, 1e-9 * self.seconds.max() + 1e-300))

    def only(self, which: Mask | slice) -> Self:
        """The same table with only these rows."""
        columns = ((field.name, getattr(self, field.name)) for field in fields(self))
        chosen: dict[str, Any] = {name: each[which] for name, each in columns if isinstance(each, np.ndarray)}
        return replace(self, **chosen)


def timings(
    source: object,
    workers: int | None,
    column: str | None = None,
    name: str | None = None,
    last: int | None = None,
) -> Timings:
    """Reads what was given to `plan`, which explains the arguments."""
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
        return _checked(_from_records(*observations.select(source, name, last), workers))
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
    if found.sizes.max() / MAX_SIZE_RATIO > found.sizes.min():
        raise ValueError(
            f"the sizes run from {found.sizes.min():g} to {found.sizes.max():g}, and no one law fits sizes over "
            f"{MAX_SIZE_RATIO:g} times apart. Keep the tasks of like size, or leave the sizes out."
        )
    return found


def _durations(source: object) -> Floats:
    """Plain numbers or NumPy's timedeltas as an array of seconds, without those that are masked."""
    if isinstance(source, list | tuple):  # it may have been made from a masked array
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
    kept = ~np.ma.getmaskarray(source if isinstance(source, np.ma.MaskedArray) else values)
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
    """Merges many sizes into eight bands with equal numbers of tasks. In a band, time is scaled with size."""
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
    scaling, pace = scaling_shown(records)
    rows = [
        (job, size, seconds, stopped, first.start, last.worker, last.node, first.task)
        for job, size, (first, last, seconds, stopped, _) in observations.observed(records, n, pace)
    ]
    if not rows:
        raise ValueError("these records hold no work, so there is nothing to plan from")
    jobs, sizes, seconds, stopped, starts, worker, node, numbers = map(np.array, zip(*rows, strict=True))
    seconds, waves = np.maximum(seconds, 0), group_numbers(jobs, starts)
    items = None
    if records[0].kind == "map":
        items = Counter(len(record.started) for record in records if record.attempts).most_common(1)[0][0]
    scaling = None if np.ptp(sizes) else scaling  # the fits tell it better from two sizes
    found = Timings(n, seconds, stopped, sizes, worker, node, jobs, waves, numbers, items, records, scaling)
    return _banded(replace(found, notes=tuple(notes)))
