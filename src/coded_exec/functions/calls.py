"""`Cluster.map`: its arguments, its queue, its injected times and its record."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from ..errors import CodedExecError, JobTimeout
from ..models.stragglers import Stragglers
from ..progress import progress
from ..records import Journal, Record
from ..runtime.map_loop import MapCall
from ..runtime.nodes import check_room
from ..runtime.objects import store
from ..runtime.processes import Runners
from ..scheduling.items import MapJob, Try
from ..scheduling.job import Outcome
from ..scheduling.policies import Policy

MOST_ITEMS = 1_000_000


class Mapper:
    def __init__(self, n: int, journal: Journal, start_timeout: float, check_room: bool) -> None:
        self._journal, self._n, self._start_timeout, self._check_room = journal, n, start_timeout, check_room
        self._closed = False
        self._runners = Runners()
        self._line: deque[object] = deque()
        self._moved = threading.Condition()
        self._current: MapCall | None = None

    def map(
        self,
        function: Callable[[Any], Any],
        given: Iterable[Any],
        policy: Policy | None,
        timeout: float,
        raising: bool,
        retries: int,
        show: bool,
        options: dict[str, Any],
        stragglers: Stragglers | None,
        name: str | None,
    ) -> list[Any]:
        n = self._n
        items = list(itertools.islice(given, MOST_ITEMS + 1))
        if len(items) > MOST_ITEMS:
            raise ValueError(
                f"map takes at most {MOST_ITEMS:,} items. Give each call of the function a batch."
            )
        if not items:
            return []
        try:
            stored = store(function)
        except TypeError as error:
            raise TypeError(
                f"the function cannot be pickled, so it cannot be sent to workers: {error}"
            ) from None
        if self._check_room:
            check_room(options, 1)
        name = name or str(getattr(function, "__name__", type(function).__name__))
        arrived, queued = time.time(), time.perf_counter()
        job, injected = MapJob(len(items), n, policy, timeout, retries), _injection(stragglers, n)
        errors: list[BaseException] = []

        def ended(item: int, error: Exception | None) -> None:
            advance()
            if error is not None:
                errors.append(error)
                if raising:
                    raise error

        with self._turn(), progress(name, len(items), show) as advance:
            if self._closed:
                raise CodedExecError("the cluster was closed during map")
            call = self._current = MapCall(self._runners, job, stored, items, options, injected, ended)
            try:
                call.run(spares=1 if policy else 0, start_timeout=self._start_timeout)
            except BaseException as error:
                errors.insert(0, error)
                raise
            finally:
                self._current = None
                record = Record(
                    kind="map",
                    run=self._journal.run,
                    name=name,
                    shape=(len(items),),
                    transport="ray",
                    n=n,
                    k=len(items),
                    code=None,
                    policy=policy.describe() if policy else {"name": "never"},
                    stragglers=stragglers.description if stragglers else None,
                    seed=stragglers.seed if stragglers else None,
                    arrived=arrived,
                    waited=call.began - queued,
                    elapsed=time.perf_counter() - call.began,
                    outcome=_outcome(errors),
                    error=f"{type(errors[0]).__name__}: {errors[0]}" if errors else None,
                    used=tuple(
                        sorted({attempt.worker for attempt in job.attempts if attempt.outcome == "done"})
                    ),
                    drawn=None,
                    limit=None,
                    attempts=tuple(job.attempts),
                )
                self._journal.write(record)
        return call.results

    def close(self) -> None:
        self._closed = True
        if call := self._current:
            call.interrupted = CodedExecError("the cluster was closed during map")
        with self._moved:
            self._moved.wait_for(lambda: not self._line, 5)
        self._runners.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Calls from several threads are served in order of arrival."""
        ticket = object()
        try:
            with self._moved:
                self._line.append(ticket)
                self._moved.wait_for(lambda: self._line[0] is ticket)
            yield
        finally:
            with self._moved:
                self._line.remove(ticket)
                self._moved.notify_all()


def _outcome(errors: list[BaseException]) -> Outcome:
    if not errors:
        return "done"
    if not isinstance(errors[0], Exception):
        return "cancelled"
    return "timeout" if isinstance(errors[0], JobTimeout) else "failed"


def _injection(stragglers: Stragglers | None, n: int) -> Callable[[Try, int], float]:
    """Luck belongs to the item, not to the process that happens to be free, so that policies are paired.

    Each n items take the draws of one job, and their copies those of the next, shifted by one worker.
    Only `Stragglers.fixed` is about particular workers, so it goes by the process.
    """
    if stragglers is None:
        return lambda begun, slot: 0.0

    @cache
    def times(job: int) -> list[float]:
        return stragglers.times(job, n, 1.0)[:, 0].tolist()

    if stragglers.description["kind"] == "fixed":
        return lambda begun, slot: times(0)[slot] if slot < n else 0.0
    return lambda begun, slot: times(2 * (begun.item // n) + begun.copy)[(begun.item + begun.copy) % n]
