"""Tells from a record whether redundancy paid."""

from ..planning.task_runs import adaptive, attempts_by_task
from ..records import Record


def spare_wins(record: Record) -> int:
    """For a map, how many batches a backup finished first. For any other job, 1 if it did not wait for some worker."""
    if record.kind == "map":
        races = [
            sorted(each, key=lambda attempt: attempt.start) for each in attempts_by_task(record).values()
        ]
        return sum(
            first.outcome == "stopped" and any(a.outcome == "done" and a.start < first.end for a in others)
            for first, *others in races
        )
    if record.outcome != "done":
        return 0
    if not adaptive(record):
        return any(worker >= record.k for worker in record.used)
    # A spare has won if an owner's share was cut short, or if some owner was not there at all.
    finished = {attempt.worker for attempt in record.attempts if attempt.outcome == "done"}
    owners = min(record.n, (record.shape or (0,))[0]) if record.kind == "sum" else record.n
    cut_short = any(a.outcome != "done" and _is_share(record, a.chunk) for a in record.attempts)
    return cut_short or len(finished) < owners


def _is_share(record: Record, place: int) -> bool:
    """Whether the piece at this place of a worker's is one of its own, to within the rounding of uneven shares."""
    own = (
        (record.shape or (0,))[0] / record.n if record.kind == "sum" else record.chunks * record.k / record.n
    )
    return place < max(1, int(own))
