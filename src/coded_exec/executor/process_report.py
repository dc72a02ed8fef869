"""What users are told of a loop's processes: an event for each start and death, and a row of `status()` for each."""

import contextlib
from collections import Counter
from collections.abc import Collection
from time import perf_counter
from typing import cast

from ..backend.exits import is_stopped
from ..records import Recorder
from ..records.status import STALL_FACTOR, STALL_SECONDS, Status, WorkerRow, relative_speeds
from .processes import Process
from .record_builder import RecordBuilder
from .scheduler import BatchAttempt, BatchScheduler
from .workload import FunctionWorkload

MIN_ATTEMPTS = 16  # from which a process's speed is given. Items differ, so a few say little of the process.


class ProcessReport:
    """Only the loop's thread changes it. `status` is for any thread, and waits for none, so it works in a callback."""

    def __init__(self, recorder: Recorder, processes: dict[int, Process], for_map: bool) -> None:
        self._recorder, self._processes, self._for_map = recorder, processes, for_map
        self.done = 0  # calls
        self.draining: Collection[str] = ()
        self.latest: RecordBuilder | None = None  # that of the function that has last had a result
        # These go by a process's number, which its replacement takes over.
        self._restarts: Counter[int] = Counter()
        self._exits: dict[int, str] = {}
        self._vacant: set[int] = set()  # those whose process has died and has not been replaced
        self._no_room = False  # whether that has been said, and no process has started since

    def started(self, process: Process) -> None:
        number, self._no_room = process.number, False
        if number in self._vacant:
            self._vacant.remove(number)
            self._restarts[number] += 1
            self._recorder.event(
                "replaced", f"{self._name(process)} replaces the one that died", number, process.node
            )
        else:
            self._recorder.event("started", f"{self._name(process)} has started", number, process.node)

    def died(self, process: Process, cause: str) -> str:
        """Returns the event's message."""
        self._vacant.add(process.number)
        self._exits[process.number] = cause
        self._recorder.event(
            "died", message := f"{self._name(process)} died: {cause}", process.number, process.node
        )
        return message

    def killed(self, number: int) -> None:
        """Most kills are routine. That of a process which hung, where another did not, is not."""
        process = self._processes.get(number)
        attempt = process.attempt if process and number not in self._vacant else None
        if process and process.node_id in self.draining and number not in self._vacant:
            self._recorder.event(
                "moved", f"{self._name(process)} is ended, as its node drains", number, process.node
            )
        elif process and attempt and attempt.beaten_by and not attempt.backup:
            self.died(
                process,
                f"it was killed, since it was still at {_work(attempt)} long after a backup had finished",
            )

    def no_room(self, claims: object) -> None:
        if not self._no_room:
            self._no_room = True
            self._recorder.event(
                "no_room", f"work is waiting, and Ray has no room for a process that needs {claims}"
            )

    def status(self, scheduler: BatchScheduler, unread: int, here: str) -> Status:
        """`unread` items have yet to reach the scheduler, and `here` is the id of the driver's node."""
        now, attempts, rows = perf_counter(), scheduler.attempts.copy(), []
        speeds = relative_speeds([self.latest.recent.copy()], MIN_ATTEMPTS) if self.latest else {}
        for number, process in sorted(self._processes.copy().items()):
            state, running, seconds = "up" if process.pid else "starting", None, None
            if attempt := attempts.get(number):
                running, seconds = _work(attempt), now - attempt.start
                state = _lateness(attempt, seconds) or state
            if process.node_id == here and process.pid and is_stopped(process.pid):
                state = "stopped"
            history = self._restarts[number], self._exits.get(number)
            rows.append(
                WorkerRow(
                    number,
                    process.pid,
                    process.node,
                    state,
                    *history,
                    running,
                    seconds,
                    speeds.get(number),
                    self._for_map,
                )
            )
        return Status(tuple(rows), self.done, scheduler.running_calls, scheduler.queued + unread)

    def _name(self, process: Process) -> str:
        where = f" (pid {process.pid} on {process.node})" if process.pid else ""
        return f"{'map ' * self._for_map}worker {process.number}{where}"


def _work(attempt: BatchAttempt) -> str:
    name = cast(FunctionWorkload, attempt.batch.workload).builder.name
    items = (
        f"item {attempt.first_item}"
        if attempt.size <= 1
        else f"{attempt.size} items from {attempt.first_item}"
    )
    return f"{name}, {items}{', as a backup' * attempt.backup}"


def _lateness(attempt: BatchAttempt, seconds: float) -> str | None:
    """An item may be slow by its own data. Only a backup that beats it shows that its process is to blame."""
    if seconds < STALL_SECONDS or attempt.backup:
        return None
    if attempt.beaten_by:
        return "stalled"
    with contextlib.suppress(IndexError):
        if seconds > STALL_FACTOR * attempt.size * attempt.batch.workload.history.durations[-1]:
            return "late"
    return None
