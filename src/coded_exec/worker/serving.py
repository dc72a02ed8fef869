"""A worker's loop: one task at a time, in order of arrival, on either transport."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from ..channel.frames import (
    DTYPE_CODES,
    LARGEST_ARRAY,
    Array,
    Failed,
    Message,
    Missed,
    Pieces,
    Run,
    Stop,
    Stopped,
)
from ..scheduling.job import is_due
from .kernels import Kernel
from .ports import Port

_OVERSLEEP = 0.0003  # a sleep ends about this late, so the last of an injected time is spent polling
_LOOK_EVERY = 0.0002  # seconds of work between pieces, before it is worth looking for a stop


class Server:
    def __init__(
        self, port: Port, held: Mapping[int, Any], keep: Callable[[int, BaseException], None]
    ) -> None:
        """`keep` is given each job's exception, which the channel cannot carry."""
        self._port, self._held, self._keep = port, held, keep
        self._queue: deque[tuple[Run, Array]] = deque()
        self._current: Run | None = None  # None too once it is stopped

    def serve(self) -> None:
        port, queue = self._port, self._queue
        with contextlib.suppress(OSError):
            while True:
                while queue:
                    self._answer(*queue.popleft())
                port.flush()
                self._take(port.receive(None))

    def _take(self, messages: list[Message]) -> None:
        for frame, array in messages:
            if type(frame) is Run:
                if array is None:
                    self._port.send(Missed(frame.job, frame.first))
                else:
                    self._queue.append((frame, array))
            elif type(frame) is Stop:
                self._stop(frame.job, frame.first)

    def _stop(self, job: int, first: int) -> None:
        if self._current and (self._current.job, self._current.first) == (job, first):
            self._current = None
            return
        for place, (run, _) in enumerate(self._queue):
            if (run.job, run.first) == (job, first):
                del self._queue[place]
                self._port.send(Stopped(job, first))
                return

    def _stopped(self, seconds: float) -> bool:
        if self._current:
            try:
                self._take(self._port.receive(seconds))
                self._port.flush()
            except OSError:  # `serve` will meet it too, and a kernel must not take it for its own
                self._current = None
        return self._current is None

    def _answer(self, run: Run, argument: Array) -> None:
        began = perf_counter()
        try:
            kernel = self._held[run.key]
            if not run.delays and (value := kernel.at_once(argument)) is not None:
                self._reply(
                    run.job, 0, 1, perf_counter() - began, value
                )  # caches are cold, so every line counts
            elif not self._work(kernel, run, argument, began):
                self._port.send(Stopped(run.job, run.first))
        except BaseException as error:  # a user's function may call sys.exit
            self._keep(run.job, error)
            text = f"{type(error).__name__}"
            with contextlib.suppress(Exception):
                text += f": {error}"[:2000].encode(errors="backslashreplace").decode()
            self._port.send(Failed(run.job, run.first, text))
        self._current = None

    def _work(self, kernel: Kernel, run: Run, argument: Array, began: float) -> bool:
        """Computes each piece, and then waits out the rest of its injected time. Says whether it got to the end."""
        self._port.flush()
        self._current = run
        work = kernel.start(run, argument, self._stopped, self._held)
        sent, replied, looked, total = 0, began, began, run.end - run.first
        for done in range(1, total + 1):
            if not work.add(run.first + done - 1):
                return False
            while run.delays and (left := began + run.delays[done - 1] - perf_counter()) > 0:
                # Only the end of a task is worth the polling.
                if self._stopped(min(max(left - _OVERSLEEP * (done == total), 0), 3600)):
                    return False
            now = perf_counter()
            if sent or is_due(now - began, done, total, run.hold):
                self._reply(run.job, run.first + sent, done - sent, now - replied, work.take())
                self._port.flush()
                sent, replied = done, now
            if done < total and now - looked > _LOOK_EVERY:
                if self._stopped(0):
                    return False
                looked = now
        return True

    def _reply(self, job: int, first: int, count: int, duration: float, value: Array) -> None:
        if value.nbytes > LARGEST_ARRAY:
            raise ValueError("a worker's result passes the limit of 4 GiB. Ask for less at a time.")
        self._port.send(Pieces(job, first, count, duration, DTYPE_CODES[value.dtype], value.shape), value)
