"""What `coded-exec watch` shows: a log's latest runs, their workers, the work so far and the latest events.

It keeps only totals, so a log of any length takes little memory. Text from the log is never read as markup.
"""

import math
import os
import time
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from cachetools import LRUCache
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..records import Event, Record
from ..records.events import TROUBLE
from ..records.lines import StatusLine
from ..records.reading import LogReader
from ..records.status import duration, printable
from .spares import spare_wins

MAX_RUNS, MAX_NAMES, MAX_EVENTS = 3, 6, 6  # that are shown
# A driver with work logs more often than this, so one that does not is gone or held up.
SILENT_SECONDS = 10.0


@dataclass
class _Totals:
    """The jobs of one name, or the calls of one function."""

    done: int = 0
    unfinished: int = 0  # records that ended without a result
    spare_wins: int = 0
    first: float = math.inf  # when the first began, and the last ended, in Unix time
    last: float = 0.0

    def add(self, record: Record) -> None:
        calls = sum(attempt.size for attempt in record.attempts if attempt.outcome == "done")
        self.done += round(min(calls, 1e18)) if record.kind == "map" else record.outcome == "done"
        self.unfinished += record.outcome != "done"
        self.spare_wins += spare_wins(record)
        self.first = min(self.first, record.arrived)
        self.last = max(self.last, record.arrived + record.response)


class LiveView:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._open()

    def _open(self) -> None:
        self._file = self._path.open("rb")
        self._reader = LogReader(self._file, str(self._path))
        self._runs: dict[str, StatusLine] = {}  # each run's latest, the most recent last
        self._totals: LRUCache[str, _Totals] = LRUCache(1000)  # by name
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._troubles = 0

    def close(self) -> None:
        self._file.close()

    def render(self, now: float, height: int = 1000) -> RenderableType:
        """Reads what the log has gained. Workers that are well are left out if there are too many for the `height`."""
        self._read()
        latest = list(self._runs.values())
        runs = [
            line for line in latest[:-1] if not line.closed and now < line.time + SILENT_SECONDS
        ] + latest[-1:]
        runs, work = runs[-MAX_RUNS:], self._work()
        parts: list[RenderableType] = [Text(printable(self._path.name), style="bold")]
        rows = max(3, (height - work.row_count - 2 * len(self._events) - 7) // max(len(runs), 1) - 4)
        for line in runs:
            parts += [
                Text(f"\nRun {printable(line.run)} {_age(line, now)}: {printable(line.status.headline)}")
            ]
            worst = sorted(line.status.workers, key=lambda row: (row.is_well, row.speed or 1))[:rows]
            shown = tuple(row for row in line.status.workers if row in worst)
            parts += [replace(line.status, workers=shown).table()] if shown else []
            parts += [Text(f"and {hidden} more")] if (hidden := len(line.status.workers) - len(shown)) else []
        parts += [Text(), work] if work.row_count else [Text("\nNo job has been logged yet.")]
        if self._events:
            parts.append(Text(f"\nThe latest events. Trouble so far: {self._troubles:,}."))
        for event in self._events:
            parts.append(
                Text(f"{_clock(event.time)}  {printable(event.message)}", "red" * (event.kind in TROUBLE))
            )
        return Group(*parts)

    def _read(self) -> None:
        if self._was_replaced():
            self.close()
            self._open()
        for entry in self._reader.entries(growing=True):
            if isinstance(entry, Record):
                self._totals.setdefault(entry.name, _Totals()).add(entry)
            elif isinstance(entry, StatusLine):
                self._runs.pop(entry.run, None)
                self._runs[entry.run] = entry
            elif entry.kind != "started":  # The table of workers shows those.
                self._events.append(entry)
                self._troubles += entry.kind in TROUBLE

    def _was_replaced(self) -> bool:
        try:
            found = self._path.stat()
        except FileNotFoundError:
            return False
        return not os.path.samestat(found, os.fstat(self._file.fileno())) or found.st_size < self._file.tell()

    def _work(self) -> Table:
        totals = {name: replace(each) for name, each in self._totals.items()}
        for record in self._reader.unfinished():
            totals.setdefault(record.name, _Totals()).add(replace(record, outcome="done"))
        table = Table("work", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in "computed", "a second", "ended early", "won by a spare", "latest":
            table.add_column(heading, justify="right")
        for name, each in sorted(totals.items(), key=lambda pair: pair[1].last)[-MAX_NAMES:]:
            rate = f"{each.done / (each.last - each.first):,.1f}" if each.last > each.first else ""
            counts = f"{each.done:,}", rate, f"{each.unfinished:,}", f"{each.spare_wins:,}", _clock(each.last)
            table.add_row(*map(Text, (printable(name, 60), *counts)))
        return table


def _age(line: StatusLine, now: float) -> str:
    if line.closed:
        return f"ended at {_clock(line.time)}"
    if now > line.time + SILENT_SECONDS and (line.status.running or line.status.queued):
        return f"has been silent for {duration(now - line.time)}, so its driver may have died. It had"
    return f"at {_clock(line.time)}"


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(min(max(moment, 0), 1e11)))
