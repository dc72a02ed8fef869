"""The records of one function's items. A long call is cut into several, so that each is of bounded size."""

import math
import time
from typing import Any

from ..errors import JobTimeout
from ..records import Attempt, Record, Recorder

MAX_ATTEMPTS = 5_000
QUIET = 1.0  # seconds of pause, after which the record of an open-ended call is written
OLDEST = 60.0  # seconds, after which it is written without one


class RecordBuilder:
    """`items` is their number, where that is known. `fields` are those that all its records have in common."""

    def __init__(self, recorder: Recorder, items: int | None, **fields: Any) -> None:
        self._recorder, self._items, self._fields = recorder, items, fields
        self._job = 0
        self._attempts: list[tuple[Any, ...]] = []
        self._ended = 0
        self._began, self._latest = math.inf, 0.0
        self._outcome: tuple[Any, str | None] = "done", None

    def begin(self, now: float) -> None:
        self._began, self._latest = min(self._began, now), now

    def add(self, items: int, attempts: list[tuple[Any, ...]], now: float) -> None:
        """Each attempt has an `Attempt`'s fields, with times on the clock of `now`."""
        self.begin(now)
        self._ended += items
        self._attempts += attempts

    def fail(self, error: BaseException, cancelled: bool = False) -> None:
        if self._outcome[1] is None or (cancelled and isinstance(error, KeyboardInterrupt)):
            outcome = "cancelled" if cancelled else "timeout" if isinstance(error, JobTimeout) else "failed"
            try:
                self._outcome = outcome, f"{type(error).__name__}: {error}"[:2000]
            except Exception:
                self._outcome = outcome, type(error).__name__

    @property
    def full(self) -> bool:
        return len(self._attempts) >= MAX_ATTEMPTS

    def ripe(self, now: float, busy: bool) -> bool:
        return self._items is None and (
            now > self._began + OLDEST or (not busy and now > self._latest + QUIET)
        )

    def write(self, last: bool = False) -> None:
        items = self._items if last and self._items is not None else self._ended
        if not (items or self._attempts):
            return
        began = min([self._began, *(attempt[5] for attempt in self._attempts)])
        attempts = tuple(Attempt(*a[:5], a[5] - began, a[6] - began, a[7]) for a in self._attempts)  # type: ignore[call-arg]
        self._recorder.write(
            Record(
                kind="map",
                run=self._recorder.run,
                job=self._job,
                shape=(items,),
                transport="ray",
                k=items,
                code=None,
                arrived=time.time() - (time.perf_counter() - began),
                waited=0.0,
                elapsed=self._latest - began,
                outcome=self._outcome[0],
                error=self._outcome[1],
                used=tuple(sorted({attempt.worker for attempt in attempts if attempt.outcome == "done"})),
                drawn=None,
                limit=None,
                attempts=attempts,
                **self._fields,
            )
        )
        self._items = None if self._items is None else self._items - items
        self._job, self._attempts, self._ended = self._job + 1, [], 0
        self._began, self._outcome = math.inf, ("done", None)
