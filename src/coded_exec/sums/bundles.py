"""The order of addition, which gives a sum the same bits whoever answers and however many workers there are.

Results are folded in the parts' order within each bundle, and then the bundles' totals are folded in order. A worker
can therefore fold only from the start of a bundle. So it cuts a task's results into *segments*: a running total for
each bundle whose first part is in the task, and one value for each other part. A reply has the segments that have
grown since the last. It is a list of their values or, as nearly always, just the value if there is one.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..buffers import Array
from ..codes.replicated import ReplicatedParts
from ..engine.submission import TaskReply
from ..shipping.kinds import NOTHING
from .folds import Fold


def folded(
    code: ReplicatedParts, replies: Sequence[TaskReply], fold: Fold, unpack: Callable[[Array], Any]
) -> Any:
    """Goes on from the longest total of each bundle, which makes the very steps that its worker would have made."""
    # By a segment's first part: the part after its last, and its reply and position there if that is a list.
    segments: dict[int, tuple[int, Array, int | None]] = {}
    for task, first, count, packed in replies:
        held = code.held[task.worker]
        found = code.segments(held[task.first], held[first], held[first] + count)
        for position, (start, end) in enumerate(found):
            if start not in segments or end > segments[start][0]:
                segments[start] = end, packed, position if len(found) > 1 else None
    lists: dict[int, list[Any]] = {}  # by the id of a reply

    def value_at(part: int) -> Any:
        _, packed, position = segments[part]
        if position is None:
            return unpack(packed)
        if id(packed) not in lists:
            lists[id(packed)] = unpack(packed)
        return lists[id(packed)][position]

    total, start = NOTHING, 0
    for end in code.bundle_starts[1:]:
        done, subtotal = segments[start][0], value_at(start)
        if done < end:
            subtotal = fold(NOTHING, subtotal, start)  # More is to be added, so it must be writable.
            for part in range(done, end):
                subtotal = fold(subtotal, value_at(part), part)
        total, start = fold(total, subtotal, start), end
    return total
