"""A job's attempts as bars, a lane for each worker. A job of any size gives a bounded number of them."""

from collections import defaultdict
from typing import NamedTuple

from ..planning.task_runs import adaptive
from ..records import Attempt, Record

MAX_LANES = 64  # workers
# This many of the longest attempts get a bar each. The others are merged where they nearly touch.
MAX_OWN_BARS = 150


class Bar(NamedTuple):
    """Times are seconds from the job's start. `attempt` is None where several short attempts were merged."""

    start: float
    end: float
    outcome: str
    attempt: Attempt | None = None


class Timeline(NamedTuple):
    span: float  # the seconds that the whole width stands for
    lanes: dict[int, list[Bar]]  # by worker
    nodes: dict[int, str]  # each worker's node
    hidden: int  # how many workers have no lane


def work(attempt: Attempt, record: Record) -> str:
    """What an attempt ran, in words."""
    if record.kind == "map":
        first = f"item {attempt.task}"
        return first if attempt.size <= 1 else f"{attempt.size:,.0f} items from {first}"
    if adaptive(record):
        return f"{attempt.size:.3g} of a worker's share"
    return f"task {attempt.task}" + f", chunk {attempt.chunk}" * (record.chunks > 1)


def timeline(record: Record) -> Timeline:
    """Where there are too many workers, those that were busy last are kept."""
    by_end = sorted(record.attempts, key=lambda attempt: attempt.end, reverse=True)
    workers = list(dict.fromkeys(attempt.worker for attempt in by_end))
    lanes: dict[int, list[Bar]] = {worker: [] for worker in sorted(workers[:MAX_LANES])}
    shown = sorted((a for a in by_end if a.worker in lanes), key=lambda a: a.start - a.end)
    span = max(record.elapsed, by_end[0].end if by_end else 0, 1e-9)
    merged: defaultdict[tuple[int, str], list[Bar]] = defaultdict(list)
    for attempt in sorted(shown[MAX_OWN_BARS:], key=lambda attempt: attempt.start):
        bars, start, end = merged[attempt.worker, attempt.outcome], attempt.start, attempt.end
        if bars and start - bars[-1].end < span / 50:
            before = bars.pop()
            start, end = before.start, max(before.end, end)
        bars.append(Bar(start, end, attempt.outcome))
    for (worker, _), bars in merged.items():
        lanes[worker] += bars
    for attempt in shown[:MAX_OWN_BARS]:
        lanes[attempt.worker].append(Bar(attempt.start, attempt.end, attempt.outcome, attempt))
    return Timeline(span, lanes, {a.worker: a.node for a in reversed(by_end)}, len(workers) - len(lanes))
