"""`Executor`: a `concurrent.futures` executor that backs up a call that runs late."""

import concurrent.futures
import contextlib
import math
import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, Literal, ParamSpec, TypeVar

from cachetools import LRUCache

from ..backend import nodes
from ..backend.actors import default_start_timeout
from ..backend.lifetime import Lifetime, require_not_forked
from ..backend.session import connection
from ..checkpoints.checkpoint import Stale, checked_stale, open_checkpoint
from ..engine.monitor import Monitor
from ..errors import INTERRUPTIONS, checked_int
from ..models.stragglers import Stragglers
from ..records import Event, Record, Recorder
from ..records.status import Status
from ..scheduling.policies import Policy, Speculative
from ..shipping.packing import serialize_function
from .client import Client, is_plain_function
from .futures import FutureWorkload
from .loop import FunctionLoop
from .resuming import Resumption
from .runner import CallStyle
from .workload import CallOptions

P = ParamSpec("P")
T = TypeVar("T")
# So many functions can be submitted again without being sent again. Each keeps what it captures alive.
MAX_SUBMITTED_FUNCTIONS = 8
_SPECULATIVE = Speculative()


class Executor(concurrent.futures.Executor):
    """Runs functions in Ray processes, and starts a backup of a call that is late. The first result wins.

    So a function may run twice for the same arguments, at the same time, and may be killed halfway.

    Args:
        max_workers: How many calls are under way at a time, backups aside. By default, Ray's CPUs as they vary.
        mp_context: Ignored. It keeps `ProcessPoolExecutor`'s order of arguments.
        initializer: Runs with `initargs` in each process before its first call.
        max_tasks_per_child: A process is replaced after this many calls.
        backup: When a backup starts. None starts no backups.
        timeout: Seconds that each item may take from its first start. By default there is no limit.
        retries: How many times an item is tried again after its process dies.
        address: "auto", or the host:port of a running Ray.
        log: A JSON Lines file, to which records and events are appended.
        stragglers: Injected times.
        ray_options: Ray's actor options for each process, such as {"num_gpus": 1}.
        checkpoint: A file that keeps finished calls' results, so that running the program again skips them. It holds
            pickles, so give only a file of your own.
        stale: If a function has been edited since its results were stored: "raise", "keep" them or "redo" them.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        backup: Policy | None = _SPECULATIVE,
        timeout: float | None = None,
        retries: int = 3,
        address: str | None = None,
        log: str | os.PathLike[str] | None = None,
        stragglers: Stragglers | None = None,
        ray_options: Mapping[str, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        stale: Stale = "raise",
    ) -> None:
        n = None if max_workers is None else checked_int("max_workers", max_workers)
        tasks = (
            math.inf
            if max_tasks_per_child is None
            else checked_int("max_tasks_per_child", max_tasks_per_child)
        )
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}")
        self._options = CallOptions.checked(backup, timeout, retries, stragglers)
        # A process counts batches as its tasks, so with a limit on them each item travels alone.
        self._chunk = None if max_tasks_per_child is None else 1
        self._submitted: LRUCache[Hashable, FutureWorkload] = LRUCache(MAX_SUBMITTED_FUNCTIONS)
        self._submitting = threading.RLock()
        require_not_forked()
        options, stale = nodes.checked_options(ray_options), checked_stale(stale)
        with contextlib.ExitStack() as session:
            self._recorder = recorder = session.enter_context(contextlib.closing(Recorder(log)))
            # It is opened before Ray starts, so that a file which cannot be used is refused at once.
            self._checkpoint = (
                None if checkpoint is None else session.enter_context(open_checkpoint(checkpoint, stale))
            )
            private = session.enter_context(connection(address))
            n = n or cpus()
            if private:
                nodes.check_processes_fit(n)
            nodes.check_room(options, 1)
            first = partial(initializer, *initargs) if initializer else None
            if self._checkpoint:
                self._checkpoint.include_initializer(first)
            serialized = serialize_function(first) if first else None
            loop = FunctionLoop(
                n, options, default_start_timeout(n), recorder, initializer=serialized, max_tasks=tasks
            )
            self._client = client = Client(loop)
            on_change = partial(_follow_nodes, loop, grows=max_workers is None)
            session.callback(Monitor(recorder, loop.status, on_change).stop)
            self._lifetime = Lifetime(self, client.abort, session.pop_all(), client.drain)

    @property
    def _max_workers(self) -> int:
        """Dask, among others, reads this name."""
        return self._client.loop.slots

    @property
    def records(self) -> list[Record]:
        """The latest records. A map's is here when it ends, and that of single calls once they pause for a second."""
        return list(self._recorder.records.copy())

    @property
    def events(self) -> list[Event]:
        """The latest 10,000 things that have happened to its processes and to Ray's nodes."""
        return list(self._recorder.events.copy())

    def status(self) -> Status:
        """What each process is doing now, and how many calls are done, running and queued. It prints as a table."""
        return self._client.loop.status()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedules `fn(*args, **kwargs)`, with the arguments, and all that it captures, as they are now."""
        known = self._client.known(fn, self._options)
        try:
            serialized = serialize_function(fn)
        except TypeError as error:  # as in a process pool, this is the call's failure
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed
        with self._submitting:
            workload = self._submitted.get(known.identity)
            if workload is None or workload.serialized.digest != serialized.digest:
                style = CallStyle(spread=True, submitted=True, copied=not is_plain_function(fn))
                workload = self._client.futures(known, self._options, serialized, style, self._chunk)
                if self._checkpoint:
                    workload.resumption = Resumption(self._checkpoint, fn, known.name)
                self._submitted[known.identity] = workload
        return workload.submit(self._client.loop, next(known.numbers), (args, kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[T]:
        """As the built-in `map`, but every item starts whether or not its result is taken.

        Args:
            timeout: Seconds from now, after which waiting for a result raises `TimeoutError`.
            chunksize: Items in a batch. By default it is chosen from measured times.
            buffersize: Read only this many items, or chunks, ahead of the results that have been taken.
            progress: Whether to show progress on standard error.
        """
        deadline = math.inf if timeout is None else monotonic() + timeout
        chunk = None if chunksize is None else checked_int("chunksize", chunksize)
        window = None if buffersize is None else checked_int("buffersize", buffersize) * (chunk or 1)
        spread = len(iterables) != 1
        items = ((args, {}) for args in zip(*iterables, strict=False)) if spread else iter(iterables[0])
        listed = None if window else list(items)
        count = None if listed is None else len(listed)
        lengths = [len(each) for each in iterables if isinstance(each, Sized)]
        length = min(lengths, default=0) if len(lengths) == len(iterables) else None
        stream = self._client.stream(
            fn,
            self._options,
            chunk or self._chunk,
            count,
            spread,
            length=length,
            progress=progress,
            checkpoint=self._checkpoint,
        )
        self._client.start(stream, listed or items, "lazy" if window else "eager", window)
        return stream.results(ordered=True, raising=True, deadline=deadline)

    def imap(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        *,
        ordered: bool = True,
        errors: Literal["raise", "return"] = "raise",
        progress: bool = False,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Yields results as they come, and reads only a little ahead. To drop the iterator cancels its items.

        Args:
            items: They may be endless. Another thread reads them, from when the first result is asked for.
            ordered: Whether results keep the items' order.
            errors: "raise" raises a failure in its turn. "return" yields the exception and goes on.
            progress: Whether to show progress on standard error.
            buffersize: Read only this many items ahead of the results that have been taken.
        """
        if errors not in ("raise", "return"):
            raise ValueError(f"errors must be 'raise' or 'return', not {errors!r}")
        window = None if buffersize is None else checked_int("buffersize", buffersize)
        source, length = iter(items), len(items) if isinstance(items, Sized) else None
        stream = self._client.stream(
            fn,
            self._options,
            self._chunk,
            None,
            length=length,
            progress=progress,
            checkpoint=self._checkpoint,
        )

        def results() -> Iterator[T]:
            # Referring to `self` keeps the executor open for as long as this iterator lives.
            self._client.start(stream, source, "endless", window)
            yield from stream.results(ordered, errors == "raise")

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more work, and stops any `imap`. When the rest is over, ends the processes, and Ray if ours."""
        self._client.close(cancel_futures)
        if wait and not self._client.loop.is_current:  # a future's callback must not wait for its own thread
            self._lifetime.close()
        else:
            self._lifetime.close_soon()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, INTERRUPTIONS):
            self._client.abort()
        self.shutdown()

    def __repr__(self) -> str:
        return f"<Executor, {self._max_workers} at a time{', shut down' if self._client.closed else ''}>"


def _follow_nodes(loop: FunctionLoop, draining: Collection[str], grows: bool) -> None:
    loop.follow(cpus() if grows else None, draining)


def cpus() -> int:
    """The CPUs of all Ray's nodes."""
    return max(1, int(sum(has.get("CPU", 0) for has in nodes.capacities().values())))
