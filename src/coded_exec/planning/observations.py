"""Which of a log's records to plan from, and the tasks that they hold."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..records import Attempt, Record
from .task_runs import adaptive, shares


class Task(NamedTuple):
    start: float
    seconds: float
    stopped: bool
    size: float
    worker: int
    node: str
    item: int


def subject_records(
    records: Sequence[Record], name: str | None, last: int | None
) -> tuple[list[Record], list[str]]:
    """The latest records of one matrix, sum or function, and notes on them."""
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


def tasks(records: Sequence[Record], workers: int, pace: float | None) -> list[list[Task]]:
    """Those of each record. Size 1 is one worker's share of the plain job on `workers`."""
    if records[0].kind == "map":
        return _batches(records)
    return [
        list(
            _shares(r, workers, pace)
            if adaptive(r)
            else _chunks(r, workers)
            if r.chunks > 1
            else _whole(r, workers)
        )
        for r in records
    ]


def _task(attempt: Attempt, seconds: float, size: float) -> Task:
    stopped = attempt.outcome != "done"
    return Task(attempt.start, max(seconds, 0), stopped, size, attempt.worker, attempt.node, attempt.task)


def _whole(record: Record, workers: int) -> Iterator[Task]:
    return (_task(attempt, attempt.end - attempt.start, workers / record.k) for attempt in record.attempts)


def _shares(record: Record, workers: int, pace: float | None) -> Iterator[Task]:
    for share in shares(record, pace):
        yield _task(share.first, share.seconds, workers / record.n)._replace(stopped=share.bound)


def _chunks(record: Record, workers: int) -> Iterator[Task]:
    """A task's first j chunks are a smaller task. The first and the middle give two sizes, seldom censored."""
    starts: dict[int, float] = {}
    middle = max(1, record.chunks // 2 - 1)
    for attempt in sorted(record.attempts, key=lambda attempt: attempt.start):
        if attempt.chunk == 0:
            starts[attempt.task] = attempt.start
        for chunk in 0, middle:
            if attempt.chunk == chunk or (attempt.chunk < chunk and attempt.outcome != "done"):
                start, size = starts.get(attempt.task, attempt.start), workers / record.k
                yield _task(attempt, attempt.end - start, size * (chunk + 1) / record.chunks)._replace(
                    start=start
                )


def usual_batch(records: Sequence[Record]) -> float:
    return statistics.median_low(max(attempt.size, 1) for record in records for attempt in record.attempts)


def _batches(records: Sequence[Record]) -> list[list[Task]]:
    """A batch is backed up whole, so it is the task. Each is brought to the usual size, and keeps any stall."""
    attempts = [attempt for record in records for attempt in record.attempts]
    usual = usual_batch(records)
    done = [(a.end - a.start) / max(a.size, 1) for a in attempts if a.outcome == "done"]
    each = statistics.median(done or [0])

    def seconds(attempt: Attempt) -> float:
        took, size = attempt.end - attempt.start, max(attempt.size, 1)
        return max(took + (usual - size) * each, took * min(usual / size, 1))

    return [[_task(attempt, seconds(attempt), 1.0) for attempt in record.attempts] for record in records]


def latency(records: Sequence[Record]) -> float:
    """What a job usually takes after its last task has ended, as in decoding."""
    done = [r for r in records if r.kind != "map" and r.outcome == "done" and r.attempts]
    extras = [r.elapsed - max(attempt.end for attempt in r.attempts) for r in done]
    return max(statistics.median(extras or [0.0]), 0.0)
