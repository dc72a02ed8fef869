"""The report's opening: what happened in a few lines, and the events on a time axis."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..records import Event, Record
from ..records.events import TROUBLE
from .spares import spare_wins
from .standings import Standing

MAX_NAMED = 4  # workers or causes in one line
MAX_LISTED = 200  # events in the table
MARK_STEPS = 400  # Events of one kind that are closer than this share of the axis get one mark.


class EventAxis(NamedTuple):
    start: float  # in Unix time
    seconds: float
    # By kind: each mark's offset, its first event, and their number.
    lanes: dict[str, list[tuple[float, Event, int]]]
    work: list[tuple[float, float]]  # the spans in which jobs ran, as offsets
    listed: list[Event]  # all the trouble that fits, and then the others, in order of time


def summary(records: Sequence[Record], events: Sequence[Event], workers: Sequence[Standing]) -> list[str]:
    """Who was slow, who died, and how often a spare won."""
    slow = [_worker(row.worker, row.node) for row in workers if row.slow]
    slow += [_worker(event.worker, event.node) for event in events if event.kind == "slow"]
    lines = [f"Slow: {_some(slow)}." if slow else "No worker was slower than chance explains."]
    deaths = [event for event in events if event.kind == "died"]
    if deaths:
        counts = Counter(_worker(event.worker, event.node) for event in deaths)
        who = _some(name + f" ({count} times)" * (count > 1) for name, count in counts.most_common())
        causes = _some((event.message.partition("died: ")[2] for event in deaths), "; ")
        lines.append(f"Died: {who}. Why: {causes}.")
    else:
        lines.append("No worker died." if events else "This log has no events, so it does not show deaths.")
    if lost := [event.node or "" for event in events if event.kind == "node_left"]:
        lines.append(f"Nodes that left: {_some(lost)}.")
    if jobs := [record for record in records if record.kind != "map"]:
        lines.append(f"A spare won in {sum(map(spare_wins, jobs)):,} of {len(jobs):,} products and sums.")
    if maps := [record for record in records if record.kind == "map"]:
        batches = sum(len({attempt.task for attempt in record.attempts}) for record in maps)
        lines.append(f"A backup won in {sum(map(spare_wins, maps)):,} of {batches:,} batches of calls.")
    return lines


def event_axis(records: Sequence[Record], events: Sequence[Event]) -> EventAxis | None:
    if not events:
        return None
    runs = {event.run for event in events}
    spans = sorted((r.arrived, r.arrived + r.response) for r in records if r.run in runs)
    moments = [*(event.time for event in events), *(moment for span in spans for moment in span)]
    start, seconds = min(moments), max(max(moments) - min(moments), 1e-3)
    marks = defaultdict(list)
    for event in events:
        marks[event.kind, int((event.time - start) / seconds * MARK_STEPS)].append(event)
    lanes = defaultdict(list)
    for (kind, _), together in marks.items():
        lanes[kind].append((together[0].time - start, together[0], len(together)))
    work: list[tuple[float, float]] = []
    for began, ended in ((began - start, ended - start) for began, ended in spans):
        if work and began - work[-1][1] < seconds / MARK_STEPS:
            began, before = work.pop()
            ended = max(ended, before)
        work.append((began, ended))
    listed = sorted(events, key=lambda event: event.kind not in TROUBLE)[:MAX_LISTED]
    shown = dict(sorted(lanes.items(), key=lambda pair: pair[0] not in TROUBLE)[:20])
    return EventAxis(start, seconds, shown, work, sorted(listed, key=lambda event: event.time))


def utc(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(max(moment, 0), 1e11)))


def _worker(index: int | None, node: str | None) -> str:
    return f"worker {index}" + f" on {node}" * bool(node)


def _some(texts: Iterable[str], separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(texts))
    shown = separator.join(text[:200] for text in distinct[:MAX_NAMED])
    return shown + f"{separator}and {len(distinct) - MAX_NAMED} more" * (len(distinct) > MAX_NAMED)
