"""A snapshot of a cluster or an executor, which prints as a table. `status()` and `coded-exec watch` both show it."""

import html
import io
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .record import Attempt

if TYPE_CHECKING:
    from rich.table import Table

STALL_SECONDS = 1.0  # No worker counts as late or stalled in less than this,
STALL_FACTOR = 4.0  # nor in less than this many times the longest of the tasks that it is compared with.
NOISE_SECONDS = 0.002  # Tasks that are shorter differ by the order in which they were sent, and not by speed.
_HEADINGS = "worker", "node", "state", "running", "for", "speed", "restarts", "last exit"
_NUMBERS = {"worker", "for", "speed", "restarts"}  # the columns that are aligned on the right


@dataclass(frozen=True)
class WorkerRow:
    """One worker in a `Status`. docs/long-runs.md explains the states."""

    index: int
    pid: int
    node: str
    state: str
    restarts: int = 0
    last_exit: str | None = None
    running: str | None = None  # the name of the data or function that it is working on
    seconds: float | None = None  # for how long
    speed: float | None = None  # lately, where the median worker's is 1
    for_map: bool = False  # It is one of the processes of `Cluster.map`, which are numbered on their own.

    @property
    def name(self) -> str:
        return f"{'map ' * self.for_map}worker {self.index}"

    @property
    def is_well(self) -> bool:
        return self.state in ("up", "starting")


@dataclass(frozen=True, repr=False)
class Status:
    """The counts are of jobs and of calls of functions. `done` includes those that failed or were reused."""

    workers: tuple[WorkerRow, ...]
    done: int
    running: int
    queued: int

    @property
    def headline(self) -> str:
        unwell = [f"{row.name} is {row.state}" for row in self.workers if not row.is_well]
        unwell[4:] = [f"{len(unwell) - 4} more are not up"] * (len(unwell) > 4)
        return "; ".join([f"{self.done:,} done, {self.running:,} running, {self.queued:,} queued", *unwell])

    def table(self) -> "Table":
        from rich import box
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in _HEADINGS:
            table.add_column(heading, justify="right" if heading in _NUMBERS else "left", overflow="fold")
        for row in self.workers:
            table.add_row(*map(Text, _cells(row)), style=None if row.is_well else "bold red")
        return table

    def __repr__(self) -> str:
        from rich.console import Console

        Console(file=(text := io.StringIO()), width=140, force_jupyter=False, color_system=None).print(
            self.table()
        )
        lines = text.getvalue().splitlines() if self.workers else []
        return "\n".join([printable(self.headline), *map(str.rstrip, lines)])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Iterable[str], style: str = "") -> str:
            return (
                f"<tr style='{style}'>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
            )

        rows = [line("td", _cells(row), "" if row.is_well else "color:#b3261e") for row in self.workers]
        return f"<p>{html.escape(self.headline)}</p><table>{line('th', _HEADINGS)}{''.join(rows)}</table>"


def _cells(row: WorkerRow) -> list[str]:
    seconds = "" if row.seconds is None else duration(row.seconds)
    speed = "" if row.speed is None else f"{row.speed:.2f}×"
    texts = row.name.replace("worker ", ""), row.node, row.state, row.running or "", seconds, speed
    return [printable(text) for text in (*texts, str(row.restarts), row.last_exit or "")]


def printable(text: str, most: int = 300) -> str:
    """Users' text for a terminal, where a control character would be a command."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:most])
    return shown + "…" * (len(text) > most)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def relative_speeds(jobs: Iterable[Sequence[Attempt]], least: int) -> dict[int, float]:
    """Each worker's speed over these jobs, where the median worker's is 1. It needs `least` of the jobs' attempts.

    A stopped attempt gives only a lower bound on its time, so it counts only if that is already above its job's median.
    """
    lags = defaultdict(list)
    for attempts in jobs:
        paces = [(a, (a.end - a.start) / a.size) for a in attempts if a.size > 0 and a.outcome != "failed"]
        done = [pace for attempt, pace in paces if attempt.outcome == "done"]
        if done and (usual := statistics.median(done)) > 0:
            for attempt, pace in paces:
                if pace > usual or (attempt.outcome == "done" and pace):
                    lags[attempt.worker].append(
                        (pace * attempt.size + NOISE_SECONDS) / (usual * attempt.size + NOISE_SECONDS)
                    )
    speeds = {worker: 1 / statistics.median(its) for worker, its in lags.items() if len(its) >= least}
    middle = statistics.median_high(speeds.values()) if speeds else 1.0
    return {worker: speed / middle for worker, speed in speeds.items()}
