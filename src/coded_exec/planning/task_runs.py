"""Reads a record's attempts as whole tasks, for the planner and the report alike.

A record has an attempt for each chunk or piece. With a fixed k, a task is the chunks that one worker ran in a row.
With no k, and in a sum, a worker's task is its own share of the job. A late worker finishes only some pieces of
that, so the time of the whole is estimated from its pace.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..records import Attempt, Record


class TaskRun(NamedTuple):
    """One worker's run of one task."""

    first: Attempt
    last: Attempt
    seconds: float  # what the whole task took, or would have taken
    stopped: bool  # whether `seconds` is only a lower bound
    # The seconds for a share at the speed of the pieces after the first, if there were any.
    pace: float | None = None


def adaptive(record: Record) -> bool:
    """Whether the job had no k, as a sum never has."""
    return record.policy.get("name") == "adaptive"


def parts(record: Record) -> int | None:
    """The number of a sum's parts."""
    return record.shape[0] if record.kind == "sum" and record.shape and record.shape[0] > 0 else None


def attempts_by_task(record: Record) -> dict[int, list[Attempt]]:
    """Each task's attempts, on whichever worker. In a map, those are a batch's original and its backups."""
    attempts = defaultdict(list)
    for attempt in record.attempts:
        attempts[attempt.task].append(attempt)
    return attempts


def task_runs(record: Record, usual_pace: float | None = None) -> list[TaskRun]:
    """`usual_pace` is the seconds for a share that are assumed for a worker which shows no pace of its own."""
    if adaptive(record):
        return list(_shares(record, usual_pace))
    runs: list[list[Attempt]] = []
    latest: dict[tuple[int, int], list[Attempt]] = {}
    for attempt in record.attempts:
        key = attempt.worker, attempt.task
        if not attempt.chunk or key not in latest:
            latest[key] = []
            runs.append(latest[key])
        latest[key].append(attempt)
    return [TaskRun(run[0], run[-1], run[-1].end - run[0].start, run[-1].outcome != "done") for run in runs]


def _shares(record: Record, usual_pace: float | None) -> Iterator[TaskRun]:
    """Pieces that were not seen go at the worker's own pace, or else at `usual_pace`, or else as its first did."""
    by_worker, count = defaultdict(list), parts(record)
    for attempt in sorted(record.attempts, key=lambda attempt: attempt.start):
        if attempt.size > 0:
            by_worker[attempt.worker].append(attempt)
    for worker, (first, *rest) in by_worker.items():
        # A sum's parts are dealt in turn, so where n does not divide them, some shares are larger than 1.
        share = 1.0 if count is None else len(range(worker, count, max(record.n, 1))) * record.n / count
        if not share:
            continue
        seconds, size, last = first.end - first.start, first.size, first
        if first.outcome != "done":
            left = max(1 - size / share, 0)
            at_least = seconds + left * usual_pace if usual_pace else seconds / (1 - left or 1)
            yield TaskRun(first, first, at_least, stopped=True)
            continue
        later = [attempt for attempt in rest if attempt.outcome == "done"]
        pace = share * sum(a.end - a.start for a in later) / sum(a.size for a in later) if later else None
        for attempt in rest:
            if size > 0.99 * share:  # what follows is spare work for other workers
                break
            last = attempt
            if last.outcome != "done":
                break
            seconds, size = seconds + last.end - last.start, size + last.size
        rate = pace or usual_pace
        whole = seconds + (1 - size / share) * rate if rate and size < share else seconds * share / size
        # A piece that had already run longer than the pace explains shows a stall, whose end was not seen.
        stalled = seconds + last.end - last.start if last.outcome != "done" else 0.0
        yield TaskRun(first, last, max(whole, stalled), stalled > whole, pace)


def scaling_shown(records: Sequence[Record]) -> tuple[str | None, float | None]:
    """The scaling that the pieces of late workers show, and under "data" the pace that all workers have.

    It is "server" if they were slow throughout, "data" if they lost their time at once, and None if too few were late.
    """
    runs = (run for record in records if adaptive(record) for run in task_runs(record))
    paced = [(run.seconds, run.pace) for run in runs if run.pace and not run.stopped]
    if not paced:
        return None, None
    # The lower quartiles stand for a worker that is on time.
    usual_time, usual_pace = (sorted(column)[len(paced) // 4] for column in zip(*paced, strict=True))
    # For each share that was over 25% late, how much of its lateness a slower pace explains.
    late = [(time, pace) for time, pace in paced if time > 1.25 * usual_time]
    explained = [(pace - usual_pace) / (time - usual_time) for time, pace in late]
    if len(explained) < 10:
        return None, None
    return ("server", None) if statistics.median(explained) > 0.5 else ("data", usual_pace)
