"""Turns one function's finished attempts into records. A long map is cut into several, so that each stays small."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError

from msgspec.structs import replace

from ..errors import JobTimeout, summary
from ..models.stragglers import Stragglers
from ..records import Attempt, Recorder, RecordTemplate
from ..records.record import JobOutcome
from ..scheduling.policies import Policy
from .scheduler import BatchAttempt

MAX_ATTEMPTS = 5_000  # in one record
# Submitted calls and endless streams have no last item, so their record is written by the clock.
QUIET_SECONDS = 1.0  # It is written once the function has been idle for this long,
MAX_SECONDS = 60.0  # or once it is this old.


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
        self._recorder, self._unrecorded = recorder, count
        self._template = RecordTemplate(
            kind="map",
            run=recorder.run,
            name=name,
            transport="ray",
            n=slots,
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

    def begin(self, now: float) -> None:
        self._began, self._latest = min(self._began, now), now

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

    def fail(self, error: BaseException, own: bool) -> None:
        """The first error stands, unless a Ctrl-C follows. `own` says that an item raised it."""
        cancelled = not own and isinstance(error, CancelledError | KeyboardInterrupt)
        if self._error is None or (cancelled and isinstance(error, KeyboardInterrupt)):
            self._outcome = (
                "cancelled" if cancelled else "timeout" if isinstance(error, JobTimeout) else "failed"
            )
            self._error = summary(error)[:2000]

    def is_due(self, now: float, busy: bool) -> bool:
        idle = not busy and now > self._latest + QUIET_SECONDS
        return self._unrecorded is None and (idle or now > self._began + MAX_SECONDS)

    def write(self, last: bool = False) -> None:
        """The `last` record of a map counts all the items that are left, even those that never ran."""
        items = self._unrecorded if last and self._unrecorded is not None else self._items
        if not (items or self._attempts):
            return
        began = min([self._began, *(attempt.start for attempt in self._attempts)])
        self._recorder.write(
            self._template.record(
                job=self._number,
                shape=(items,),
                k=items,
                arrived=time.time() - (time.perf_counter() - began),
                elapsed=self._latest - began,
                outcome=self._outcome,
                error=self._error,
                used=tuple(sorted({a.worker for a in self._attempts if a.outcome == "done"})),
                attempts=tuple(replace(a, start=a.start - began, end=a.end - began) for a in self._attempts),
            )
        )
        if self._unrecorded is not None:
            self._unrecorded -= items
        self._number += 1
        self._reset()
