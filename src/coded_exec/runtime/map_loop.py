"""One `map` call on real processes. It feeds their replies to the state machine, and does what it answers."""

import heapq
import itertools
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

import ray
from ray import cloudpickle

from ..errors import CodedExecError, JobTimeout, NotEnoughWorkers
from ..scheduling.items import MapJob, Try, Verdict, Want
from .failures import explain, root_cause
from .nodes import capacities, checked_options, demands, identify
from .processes import Process, Runners

GRACE = 0.03  # seconds that a loser gets to end by itself, since a new process costs ten times that
ELSEWHERE = 5.0  # seconds that a copy waits for a process on another node, before it takes any
MOST_FAILED_STARTS = 20


class MapCall:
    """`injected(try, slot)` is the least time that a try takes. `ended(item, error)` hears of each item."""

    def __init__(
        self,
        runners: Runners,
        job: MapJob,
        function: Any,
        items: Sequence[Any],
        options: dict[str, Any],
        injected: Callable[[Try, int], float],
        ended: Callable[[int, Exception | None], None],
    ) -> None:
        self.results: list[Any] = [None] * len(items)
        self.began = perf_counter()
        self._runners, self._job, self._function, self._items = runners, job, function, items
        self._injected, self._ended = injected, ended
        # A copy claims no CPU, because hung originals may hold them all.
        self._options, self._copy_options = options, options | {"num_cpus": 0}
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._calls: dict[Process, Future[Any]] = {}
        self._errors: dict[int, Exception] = {}
        self._copy_due: dict[int, float] = {}
        self._failed_starts = 0
        self.interrupted: Exception | None = None

    def run(self, spares: int, start_timeout: float) -> None:
        job, served = self._job, 0.0
        try:
            for process in list(self._runners.by_slot.values()):
                if process.options in (self._options, self._copy_options):
                    self._prepare(process)
            while not job.over:
                if self.interrupted:
                    raise self.interrupted
                now = self._now()
                self._dispatch(now, 0 if demands(self._copy_options) else spares)
                if job.tries:
                    served = now
                elif now > served + start_timeout:
                    raise NotEnoughWorkers(
                        f"no process for map had started after {start_timeout:g} s. See `ray status` for what is "
                        "free, and ask for less in ray_options, or raise start_timeout=."
                    )
                self._wait(min(job.alarm(now), now + 0.25, self._timers[0][0] if self._timers else now + 1))
                for verdict in job.expired(self._now()):
                    self._settle(verdict)
        finally:
            job.abandon(self._now())
            self._tidy()

    def _now(self) -> float:
        return perf_counter() - self.began

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time, next(self._order), action))

    def _wait(self, until: float) -> None:
        seconds = max(0.0, until - self._now())
        while True:
            try:
                action = self._events.get(timeout=seconds)
            except Empty:
                break
            action()
            seconds = 0
        while self._timers and self._timers[0][0] <= self._now():
            heapq.heappop(self._timers)[2]()

    def _call(self, process: Process, call: Any, handler: Callable[[Process, Future[Any]], None]) -> None:
        def handle(done: Future[Any]) -> None:
            if self._runners.has(process):
                handler(process, done)

        self._calls[process] = call.future()
        self._calls[process].add_done_callback(lambda done: self._events.put(partial(handle, done)))

    def _prepare(self, process: Process) -> None:
        process.state = "starting"
        self._call(process, process.actor.prepare.remote(self._function), self._prepared)

    def _prepared(self, process: Process, done: Future[Any]) -> None:
        try:
            where = done.result()
        except ray.exceptions.RayTaskError as error:
            raise CodedExecError(
                f"a worker cannot load the function: {explain(error)}. Install its modules on every node, "
                "or define it in the main script."
            ) from error
        except ray.exceptions.RayError as error:
            self._runners.kill(process)
            self._failed_starts += process.identity is None
            if self._failed_starts > MOST_FAILED_STARTS:
                raise NotEnoughWorkers(f"processes for map do not start: {explain(error)}") from error
            return
        process.identity = process.identity or identify(*where)
        process.node_id, process.state, process.extra = process.identity.node_id, "idle", False
        self._failed_starts = 0

    def _dispatch(self, now: float, spares: int) -> None:
        """Starts what has a process, and orders processes for the rest."""
        job, processes = self._job, self._runners.by_slot
        originals = copies = 0
        for want in job.wants(now):
            process = self._idle_for(want, now)
            if process:
                self._start(want.item, process)
            elif want.beside is None:
                originals += 1
            else:
                copies += 1
        needs = [(self._options, originals), (self._copy_options, copies + spares)]
        if self._options == self._copy_options:
            needs = [(self._options, originals + copies + spares)]
        for options, count in needs:
            free = sum(p.state != "busy" and not p.extra and p.options == options for p in processes.values())
            for _ in range(count - free):
                self._prepare(self._runners.spawn(options))

    def _idle_for(self, want: Want, now: float) -> Process | None:
        processes = self._runners.by_slot
        kinds = [self._options] if want.beside is None else [self._options, self._copy_options]
        idle = [p for p in processes.values() if p.state == "idle" and p.options in kinds]
        if want.beside is not None and want.beside in processes:
            node = processes[want.beside].node_id
            if elsewhere := [process for process in idle if process.node_id != node]:
                return elsewhere[0]
            if want.item not in self._copy_due:
                others = set(capacities()) - {node}
                self._copy_due[want.item] = now + ELSEWHERE if others else now
                if others:
                    self._prepare(self._runners.spawn(self._copy_options, avoid=node))
            if now < self._copy_due[want.item]:
                return None
        return idle[0] if idle else None

    def _start(self, number: int, process: Process) -> None:
        assert process.identity is not None
        process.state = "busy"
        begun = self._job.started(number, process.slot, process.identity.node, self._now())
        item, due = self._items[number], begun.start + self._injected(begun, process.slot)
        pickled = not isinstance(item, ray.ObjectRef)
        try:
            call = process.actor.run.remote(cloudpickle.dumps(item) if pickled else item, pickled)
        except Exception as error:
            unsent = TypeError(f"an item cannot be pickled, so it cannot be sent to a worker: {error}")
            self._at(0, partial(self._finish, process, begun, unsent, None))
            return
        self._call(process, call, partial(self._returned, begun, due))

    def _returned(self, begun: Try, due: float, process: Process, done: Future[Any]) -> None:
        error = done.exception()
        if isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError):
            self._runners.kill(process)
            if self._job.tries.get(process.slot) is begun:
                crash = CodedExecError(
                    f"the process running an item died on each try, last on {begun.node}. The function may call "
                    "os._exit or sys.exit, crash in native code or run out of memory. If not, raise retries=."
                )
                self._fail(process, begun, crash, crashed=True)
        elif self._job.tries.get(process.slot) is not begun:
            self._free(process)  # a loser that ended within its grace
        elif isinstance(error, Exception):
            self._finish(process, begun, root_cause(error), None)
        else:
            data, trace = done.result()
            try:
                value = cloudpickle.loads(data)
            except Exception as unreadable:
                value, trace = unreadable, "it returned something that cannot be unpickled here"
            if trace is None:
                self._at(due, partial(self._finish, process, begun, None, value))
            else:
                value.add_note(f"On {begun.node}:\n{trace.rstrip()}")
                self._finish(process, begun, value, None)

    def _finish(self, process: Process, begun: Try, error: Exception | None, value: Any) -> None:
        if self._job.tries.get(process.slot) is not begun:
            return
        process.state = "idle"
        if error is None:
            self.results[begun.item] = value
            self._settle(self._job.done(process.slot, self._now()))
        else:
            self._fail(process, begun, error, crashed=False)

    def _fail(self, process: Process, begun: Try, error: Exception, crashed: bool) -> None:
        verdict = self._job.failed(process.slot, self._now(), crashed=crashed)
        if not crashed or (verdict and begun.item not in self._errors):
            self._errors[begun.item] = error
        if verdict:
            self._settle(verdict)

    def _settle(self, verdict: Verdict) -> None:
        for slot in verdict.stop:
            loser = self._runners.by_slot[slot]
            if self._calls[loser].done():
                self._at(0, partial(self._free, loser))
            else:
                self._at(self._now() + GRACE, partial(self._kill_if_running, loser, self._calls[loser]))
        number, error = verdict.item, self._errors.pop(verdict.item, None)
        self._copy_due.pop(number, None)
        if verdict.outcome == "timeout":
            cause, error = (
                error,
                JobTimeout("an item had not finished when its time ran out. Raise timeout=."),
            )
            error.__cause__ = cause
        if verdict.outcome == "done":
            error = None
        elif error is not None:
            error.add_note(f"This came from item {number} of map: {reprlib.repr(self._items[number])}")
            self.results[number] = error
        self._ended(number, error)

    def _free(self, process: Process) -> None:
        if process.slot not in self._job.tries and self._calls[process].done():
            process.state = "idle"

    def _kill_if_running(self, process: Process, call: Future[Any]) -> None:
        if not call.done():
            self._runners.kill(process)

    def _tidy(self) -> None:
        """Only processes that claim no resource stay for the next call, and nothing is left running."""
        plain = checked_options(None)
        for process in list(self._runners.by_slot.values()):
            call = self._calls.get(process)
            if process.options != plain or (process.state == "busy" and not (call and call.done())):
                self._runners.kill(process)
