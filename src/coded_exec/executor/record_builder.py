"""Turns one function's finished attempts into records. A long map is cut into several, so that each stays small."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import CancelledError

from msgspec.structs import replace

from ..errors import INTERRUPTIONS, JobTimeout, summary
from ..models.stragglers import Stragglers
from ..records import Attempt, Record, Recorder, RecordTemplate
from ..records.record import JobOutcome
from ..scheduling.policies import Policy
from .scheduler import BatchAttempt

MAX_ATTEMPTS = 5_000  # in one record
# Submitted calls and endless streams have no last item, so their record is written by the clock.
QUIET_SECONDS = 1.0  # It is written once the function has been idle for this long,
MAX_SECONDS = 60.0  # or once it is this old.
# Until then the log gets its new attempts this often, so that a killed driver leaves them there.
LOG_SECONDS = 4.0
RECENT_ATTEMPTS = 512  # from which `status()` takes the processes' speeds

_serials = itertools.count()


class RecordBuilder:
    """For the loop's thread alone. `count` is the number of items, or None if there is no telling."""

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        slots: int,
        policy: Policy | None,
        stragglers: Stragglers | None,
        count: int | None,
    ) -> None:
        self.name, self._recorder, self._unrecorded = name, recorder, count
        self.slots = slots  # The loop keeps this up to date.
        self.recent: deque[Attempt] = deque(maxlen=RECENT_ATTEMPTS)
        self._template = RecordTemplate(
            kind="map",
            run=recorder.run,
            name=name,
            transport="ray",
            waited=0.0,
            policy=policy.describe() if policy else {"name": "never"},
            stragglers=stragglers and stragglers.description,
            seed=stragglers and stragglers.seed,
        )
        self._number, self._latest = 0, 0.0
        self._reset()

    def _reset(self) -> None:
        # Their times are still those of the clock. `write` counts them from the beginning of the record.
        self._attempts: list[Attempt] = []
        self._items, self._began = 0, math.inf
        self._outcome: JobOutcome = "done"
        self._error: str | None = None
        # How many attempts the log has had so far, when it last got some, and under what number.
        self._logged, self._logged_at, self._serial = 0, math.inf, -1

    def begin(self, now: float) -> None:
        self._began, self._latest = min(self._began, now), now
        self._logged_at = min(self._logged_at, now)

    def add(self, items: int, attempts: Iterable[BatchAttempt], now: float) -> None:
        """Notes that this many items are over, after these attempts."""
        if len(self._attempts) >= MAX_ATTEMPTS:
            self.write()
        self.begin(now)
        self._items += items
        for a in sorted(attempts, key=lambda attempt: (attempt.end, attempt.outcome == "stopped")):
            self._attempts.append(
                Attempt(a.first_item, 0, a.worker, a.node_name, float(a.size), a.start, a.end, a.outcome)
            )
            self.recent.append(self._attempts[-1])

    def fail(self, error: BaseException, own: bool) -> None:
        """The first error stands, unless a Ctrl-C follows. `own` says that an item raised it."""
        cancelled = not own and isinstance(error, (CancelledError, *INTERRUPTIONS))
        if self._error is None or (cancelled and isinstance(error, INTERRUPTIONS)):
            self._outcome = (
                "cancelled" if cancelled else "timeout" if isinstance(error, JobTimeout) else "failed"
            )
            self._error = summary(error)[:2000]

    def is_due(self, now: float, busy: bool) -> bool:
        idle = not busy and now > self._latest + QUIET_SECONDS
        return self._unrecorded is None and (idle or now > self._began + MAX_SECONDS)

    def log_so_far(self, now: float) -> None:
        """Gives the log the attempts that it has not had, if it is time to."""
        if (log := self._recorder.log) and now >= self._logged_at + LOG_SECONDS:
            self._serial = next(_serials) if self._serial < 0 else self._serial
            self._latest = max(self._latest, now)
            items = self._items if self._unrecorded is None else self._unrecorded
            log.append(self._record(items, self._attempts[self._logged :]), unfinished=self._serial)
            self._logged, self._logged_at = len(self._attempts), now

    def write(self, last: bool = False) -> None:
        """The `last` record of a map counts all the items that are left, even those that never ran."""
        items = self._unrecorded if last and self._unrecorded is not None else self._items
        if not (items or self._attempts or self._serial >= 0):
            return
        self._recorder.write(self._record(items, self._attempts), None if self._serial < 0 else self._serial)
        if self._unrecorded is not None:
            self._unrecorded -= items
        self._number += 1
        self._reset()

    def leave_out(self, items: int) -> None:
        """These items were not run, since a checkpoint had their results."""
        if self._unrecorded is not None:
            self._unrecorded -= items

    def _record(self, items: int, attempts: list[Attempt]) -> Record:
        began = min([self._began, *(attempt.start for attempt in attempts)])
        began, latest = (began, self._latest) if began < math.inf else (time.perf_counter(),) * 2
        return self._template.record(
            n=self.slots,
            job=self._number,
            shape=(items,),
            k=items,
            arrived=time.time() - (time.perf_counter() - began),
            elapsed=latest - began,
            outcome=self._outcome,
            error=self._error,
            used=tuple(sorted({a.worker for a in attempts if a.outcome == "done"})),
            attempts=tuple(replace(a, start=a.start - began, end=a.end - began) for a in attempts),
        )
