"""With no k, and in a sum, a worker's task is its own share, of which a late one finishes only some pieces."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..records import Attempt, Record


class Share(NamedTuple):
    """`seconds` is what all of it took or would have, unless it is only a `bound`. `last` is its last attempt.

    `pace` is the time for a share at the speed of the worker's pieces after its first reply, if it sent more.
    """

    seconds: float
    bound: bool
    pace: float | None
    first: Attempt
    last: Attempt


def adaptive(record: Record) -> bool:
    return record.policy.get("name") == "adaptive"


def parts(record: Record) -> int | None:
    """The number of a sum's parts."""
    return record.shape[0] if record.kind == "sum" and record.shape and record.shape[0] > 0 else None


def shares(record: Record, usual: float | None = None) -> Iterator[Share]:
    """Pieces that were not seen go at the worker's own pace, or else at `usual`, or else as its first did."""
    runs, count = defaultdict(list), parts(record)
    for attempt in sorted(record.attempts, key=lambda attempt: attempt.start):
        if attempt.size > 0:
            runs[attempt.worker].append(attempt)
    for worker, (first, *rest) in runs.items():
        own = 1.0 if count is None else len(range(worker, count, max(record.n, 1))) * record.n / count
        if not own:
            continue
        seconds, size, last = first.end - first.start, first.size, first
        if first.outcome != "done":
            left = max(1 - size / own, 0)
            yield Share(
                seconds + left * usual if usual else seconds / (1 - left or 1), True, None, first, first
            )
            continue
        later = [attempt for attempt in rest if attempt.outcome == "done"]
        pace = own * sum(a.end - a.start for a in later) / sum(a.size for a in later) if later else None
        for attempt in rest:
            if size > 0.99 * own:
                break
            last = attempt
            if last.outcome != "done":
                break
            seconds, size = seconds + last.end - last.start, size + last.size
        rate = pace or usual
        whole = seconds + (1 - size / own) * rate if rate and size < own else seconds * own / size
        # A piece that had already run longer than the others shows a stall, whose end was not seen.
        stalled = seconds + last.end - last.start if last.outcome != "done" else 0.0
        yield Share(max(whole, stalled), stalled > whole, pace, first, last)


def slowness(records: Sequence[Record]) -> tuple[str | None, float | None]:
    """The scaling: "server" if late workers were slow throughout, "data" if they lost their time at once, and None
    if too few were late. Under "data", also the pace that they all share.
    """
    paced = [(s.seconds, s.pace) for r in records if adaptive(r) for s in shares(r) if s.pace and not s.bound]
    if not paced:
        return None, None
    time, pace = (sorted(column)[len(paced) // 4] for column in zip(*paced, strict=True))
    explained = [(slow - pace) / (late - time) for late, slow in paced if late > 1.25 * time]
    if len(explained) < 10:
        return None, None
    return ("server", None) if statistics.median(explained) > 0.5 else ("data", pace)
