"""Which of a log's records to plan from, and the task times that they give the fit."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..records import Attempt, Record
from .task_runs import TaskRun, adaptive, task_runs


def select(records: Sequence[Record], name: str | None, last: int | None) -> tuple[list[Record], list[str]]:
    """The latest records of one matrix, sum or function, and notes for the user on that choice."""
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        groups[_subject(record)].append(record)
    matching = {s: group for s, group in groups.items() if name in (None, s, group[0].name)}
    if not matching:
        raise ValueError(f"no record is named {name!r}. The names are: {', '.join(map(repr, groups))}.")
    subject = max(matching, key=lambda s: sum(len(record.attempts) for record in matching[s]))
    chosen, notes = matching[subject][-(last or 0) :], []
    if not any(record.attempts for record in chosen):
        raise ValueError("these records hold no attempts, so there is nothing to plan from")
    for record in chosen:
        _check(record)
    if others := [repr(s) for s in matching if s != subject]:
        notes.append(
            f"This plan is for {subject!r}, which has the most tasks. To plan for another, give its name: "
            f"{', '.join(others[:8])}."
        )
    if failed := sum(attempt.outcome == "failed" for record in chosen for attempt in record.attempts):
        notes.append(f"{failed:,} attempts failed. They count as stopped; to survive failures, set tolerate.")
    return chosen, notes


def _subject(record: Record) -> str:
    """What was computed. Times of different matrices or functions do not belong in one fit."""
    if record.kind in ("map", "sum"):
        return f"{record.kind} of {record.name}" if record.name else record.kind
    shape = "x".join(map(str, (record.shape or ())[:2]))
    return " ".join(filter(None, [record.name, shape, "transposed" * (record.direction == "transpose")]))


def _check(record: Record) -> None:
    """Refuses a record whose figures would overflow the planner's arithmetic, or make nonsense of it."""
    fault = None
    if not (1 <= record.n <= 1e9 and 1 <= record.chunks <= 1e9):
        fault = f"n = {record.n} and chunks = {record.chunks}"
    elif record.kind != "map" and not 1 <= record.k <= record.n:
        fault = f"k = {record.k}, which must be from 1 to n = {record.n}"
    elif not 0 <= record.elapsed <= 1e15:
        fault = f"a time of {record.elapsed:g} s"
    elif not all(abs(a.start) + abs(a.end) <= 1e15 and 0 <= a.size <= 1e15 for a in record.attempts):
        fault = "an attempt whose start, end or size is out of range"
    elif not all(0 <= a.worker < 2**62 and 0 <= a.task < 2**62 for a in record.attempts):
        fault = "an attempt whose worker or task is out of range"
    if fault:
        raise ValueError(f"the record of job {record.job} has {fault}. No run writes that, so leave it out.")


def observed(
    records: Sequence[Record], workers: int, pace: float | None
) -> Iterator[tuple[int, float, TaskRun]]:
    """Each task, after the index of its record and its size. Size 1 is a share of the job on `workers`."""
    if records[0].kind == "map":
        yield from _batches(records)
        return
    for job, record in enumerate(records):
        size = workers / (record.n if adaptive(record) else record.k)
        if record.chunks > 1 and not adaptive(record):
            yield from ((job, size * chunks / record.chunks, run) for chunks, run in _first_chunks(record))
        else:
            yield from ((job, size, run) for run in task_runs(record, pace))


def _first_chunks(record: Record) -> Iterator[tuple[int, TaskRun]]:
    """The first few chunks of each task, after their number.

    They are a smaller task, and are seldom stopped. Each task gives two sizes: one chunk, and about half of them.
    """
    firsts: dict[int, Attempt] = {}
    for attempt in sorted(record.attempts, key=lambda attempt: attempt.start):
        if attempt.chunk == 0:
            firsts[attempt.task] = attempt
        first, stopped = firsts.get(attempt.task, attempt), attempt.outcome != "done"
        for chunks in 1, max(2, record.chunks // 2):
            if attempt.chunk + 1 == chunks or (attempt.chunk + 1 < chunks and stopped):
                yield chunks, TaskRun(first, attempt, attempt.end - first.start, stopped)


def usual_batch(records: Sequence[Record]) -> float:
    """The median number of items in a map's batches."""
    return statistics.median_low(max(attempt.size, 1) for record in records for attempt in record.attempts)


def _batches(records: Sequence[Record]) -> Iterator[tuple[int, float, TaskRun]]:
    """A map's tasks are its batches, since a batch is backed up whole. Each is brought to the usual size.

    The usual time is added or taken off for each item, so that a stall keeps its length and is not scaled.
    """
    usual = usual_batch(records)
    done = [(a.end - a.start) / max(a.size, 1) for r in records for a in r.attempts if a.outcome == "done"]
    per_item = statistics.median(done or [0])
    for job, record in enumerate(records):
        for run in task_runs(record):
            size = max(run.last.size, 1)
            seconds = max(run.seconds + (usual - size) * per_item, run.seconds * min(usual / size, 1))
            yield job, 1.0, run._replace(seconds=seconds)


def latency(records: Sequence[Record]) -> float:
    """The seconds that a job usually takes after its last task has ended, as in decoding."""
    done = [r for r in records if r.kind != "map" and r.outcome == "done" and r.attempts]
    extras = [r.elapsed - max(attempt.end for attempt in r.attempts) for r in done]
    return max(statistics.median(extras or [0.0]), 0.0)
