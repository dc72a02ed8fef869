"""A worker's loop: one task at a time, in order of arrival, on either transport.

One thread both computes and listens. So it looks for a stop between pieces, and a long piece calls back to look too.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from time import perf_counter

from ..buffers import MAX_ARRAY_BYTES, Array, BufferList
from ..channel.frames import (
    DTYPE_CODES,
    FailedFrame,
    KeptFrame,
    Message,
    MissedFrame,
    PiecesFrame,
    RunFrame,
    StopFrame,
    StoppedFrame,
)
from ..channel.ports import Port
from ..errors import summary
from ..scheduling.job import is_due
from .kernel import Holdings, KeptReply, Kernel

# Seconds by which a sleep ends late. The last of an injected time is spent polling instead.
_OVERSLEEP = 0.0003
# Seconds of work between pieces, before it is worth a system call to look for a stop.
_STOP_CHECK_INTERVAL = 0.0005


class TaskServer:
    def __init__(self, port: Port, held: Holdings, keep: Callable[[int, BaseException], None]) -> None:
        """`keep` is given each job's exception, which the channel cannot carry, for the master to fetch."""
        self._port, self._held, self._keep = port, held, keep
        # Each waiting task's job, hold, frame, argument and time of arrival.
        self._queue: deque[tuple[int, float, RunFrame, Array, float]] = deque()
        self._free_since = 0.0  # when the last task ended
        # The running task's job and first place, until it is stopped.
        self._current: tuple[int, int] | None = None

    def serve(self) -> None:
        port, queue = self._port, self._queue
        with contextlib.suppress(OSError):  # the connection has gone, and the master will make another
            while True:
                alone = len(queue) == 1
                while queue:
                    self._answer(*queue.popleft(), alone)
                port.flush()
                self._take(port.receive(None))

    def _take(self, messages: list[Message]) -> None:
        for job, hold, frame, array in messages:
            if type(frame) is RunFrame:
                if array is None:
                    self._port.send(job, 0.0, MissedFrame(frame.first))
                else:
                    self._queue.append((job, hold, frame, array, self._port.received_at))
            elif type(frame) is StopFrame:
                self._stop(job, frame.first)

    def _stop(self, job: int, first: int) -> None:
        if self._current == (job, first):
            self._current = None
            return
        for place, (queued, _, run, *_) in enumerate(self._queue):
            if (queued, run.first) == (job, first):
                del self._queue[place]
                self._port.send(job, 0.0, StoppedFrame(first))
                return

    def _stopped(self, seconds: float) -> bool:
        """Listens for up to that long, and says whether the running task has been stopped."""
        if self._current:
            try:
                self._take(self._port.receive(seconds))
                self._port.flush()
            except OSError:  # `serve` will meet it too. It must not pass for an error of the kernel's.
                self._current = None
        return self._current is None

    def _answer(
        self, job: int, hold: float, run: RunFrame, argument: Array, arrived: float, alone: bool
    ) -> None:
        """Runs one task, and sends its final reply. `alone` says that no other task came with it."""
        began = max(arrived, self._free_since)
        self._port.yield_cpu = bool(run.delays)
        try:
            kernel = self._held[run.key]
            if not run.delays and (value := kernel.at_once(run, argument)) is not None:
                reply = self._reply(job, perf_counter() - began, run.first, run.end - run.first, value)
                if alone:
                    self._port.flush()
                    self._port.learn(run, argument, reply, value)
            elif not self._work(kernel, job, hold, run, argument, began):
                self._port.send(job, 0.0, StoppedFrame(run.first))
                self._free_since = self._port.received_at  # when the stop came
                return
        except BaseException as error:  # a user's function may call sys.exit
            self._keep(job, error)
            text = summary(error)[:2000].encode(errors="backslashreplace").decode()
            self._port.send(job, 0.0, FailedFrame(run.first, text))
        finally:
            self._current = None
        self._free_since = perf_counter()

    def _work(
        self, kernel: Kernel, job: int, hold: float, run: RunFrame, argument: Array, began: float
    ) -> bool:
        """Computes each piece, and then waits out the rest of its injected time. Says whether it got to the end."""
        self._port.flush()
        self._current = job, run.first
        work = kernel.start(run, argument, self._stopped, self._held)
        sent, total = 0, run.end - run.first
        replied = looked = began  # when a reply was last sent, and a stop last looked for
        for done in range(1, total + 1):
            if not work.add(run.first + done - 1):
                return False
            now = perf_counter()
            due = max(now, began + run.delays[done - 1]) if run.delays else now
            # Pieces are held back to travel as one reply. Once the hold is over, each goes as soon as it is done.
            sending = sent or is_due(due - began, done, total, hold)
            value = work.take() if sending else None
            while sending and now < due:
                # Polling takes a core, so only the last piece of a task is timed that finely.
                if self._stopped(min(max(due - now - _OVERSLEEP * (done == total), 0), 3600)):
                    return False
                now = looked = perf_counter()
            if value is not None:
                reply = job, now - replied, run.first + sent, done - sent
                if isinstance(value, KeptReply):
                    self._reply_kept(*reply, value)
                else:
                    self._reply(*reply, value)
                self._port.flush()
                sent, replied = done, now
            if done < total and now - looked > _STOP_CHECK_INTERVAL:
                if self._stopped(0):
                    return False
                looked = now
        return True

    def _reply_kept(self, job: int, duration: float, first: int, count: int, kept: KeptReply) -> None:
        assert self._port.hub
        for name, content in kept.contents.items():
            self._port.hub.keep(job, name, content, kept.spans)
        frame = KeptFrame(
            first, count, DTYPE_CODES[kept.rest.dtype], kept.rest.shape, kept.form, content.size
        )
        self._port.send(job, duration, frame, kept.rest)

    def _reply(
        self, job: int, duration: float, first: int, count: int, value: Array | BufferList
    ) -> PiecesFrame:
        if value.nbytes > MAX_ARRAY_BYTES:
            raise ValueError("a worker's result passes the limit of 4 GiB. Ask for less at a time.")
        self._port.send(
            job, duration, reply := PiecesFrame(first, count, DTYPE_CODES[value.dtype], value.shape), value
        )
        return reply
