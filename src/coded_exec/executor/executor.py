"""`Executor`: a `concurrent.futures` executor that backs up a call that runs late."""

import concurrent.futures
import contextlib
import math
import os
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from functools import partial
from time import monotonic
from typing import Any, Literal, ParamSpec, TypeVar

from ..backend import nodes
from ..backend.session import connection
from ..errors import whole
from ..models.stragglers import Stragglers
from ..records import Recorder
from ..scheduling.policies import Policy, Speculative
from ..shipping.functions import SerializedFunction
from ..shipping.packing import pack
from ..shipping.per_process import PerProcess
from ..shipping.pickling import CACHED
from .client import Catalog, Entry, checked_terms
from .futures import FutureWorkload
from .lifecycle import Life
from .loop import FunctionLoop
from .processes import require_own_ray
from .runner import CallStyle
from .streams import StreamWorkload

P = ParamSpec("P")
T = TypeVar("T")
_SPECULATIVE = Speculative()
# As in a process pool, these last from one submit to the next, while an object is copied for each.
_LASTING = types.FunctionType, CACHED, PerProcess


class Executor(concurrent.futures.Executor):
    """Runs functions in Ray processes, and starts a copy of a call that is late. The first result wins.

    So a function may run twice for the same arguments, at the same time, and may be killed halfway.

    Args:
        max_workers: How many calls are under way at a time, copies aside. By default, Ray's CPUs.
        mp_context: Ignored. It keeps `ProcessPoolExecutor`'s order of arguments.
        initializer: Runs with `initargs` in each process before its first call.
        max_tasks_per_child: A process is replaced after this many calls.
        backup: When a copy starts. None starts no copies.
        timeout: Seconds that each item may take from its first start. By default there is no limit.
        retries: How many times an item is tried again after its process dies.
        address: "auto", or the host:port of a running Ray.
        log: A JSON Lines file, to which records are appended.
        stragglers: Injected times.
        ray_options: Ray's actor options for each process, such as {"num_gpus": 1}.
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
    ) -> None:
        n = None if max_workers is None else whole("max_workers", max_workers)
        tasks = math.inf if max_tasks_per_child is None else whole("max_tasks_per_child", max_tasks_per_child)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}")
        self._terms = checked_terms(backup, timeout, retries, stragglers)
        self._chunk = None if max_tasks_per_child is None else 1
        require_own_ray()
        options = nodes.checked_options(ray_options)
        with contextlib.ExitStack() as undo:
            recorder = None if log is None else undo.enter_context(contextlib.closing(Recorder(log)))
            private = undo.enter_context(connection(address))
            self._max_workers = n = n or cpus()  # Dask, among others, reads this name
            if private:
                nodes.check_processes_fit(n)
            nodes.check_room(options, 1)
            first = pack(partial(initializer, *initargs)) if initializer else None
            self._loop = FunctionLoop(n, options, 60.0 + 2 * n, initializer=first, max_tasks=tasks)
            self._life = Life(self._loop, undo.pop_all())
        self._catalog = Catalog(n, recorder)
        self._singles: dict[Hashable, FutureWorkload] = {}  # the latest of each function
        weakref.finalize(self, self._life.end_later).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedules `fn(*args, **kwargs)`, with the arguments, and all that it captures, as they are now."""
        self._life.require_open()
        entry = self._catalog.entry(fn, self._terms)
        try:
            serialized = pack(fn)
        except TypeError as error:  # as in a process pool, this is the call's failure
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed
        call = self._singles.pop(entry.kind, None)
        if call is None or call.serialized.digest != serialized.digest:
            call = self._new_singles(
                entry, serialized, "spread" if isinstance(fn, _LASTING) else "fresh", self._chunk
            )
        self._singles[entry.kind] = call
        for old in list(self._singles)[:-8]:
            self._singles.pop(old, None)
        return call.submit(self._loop, next(entry.numbers), (args, kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As the built-in `map`, but every item starts whether or not its result is taken.

        Args:
            timeout: Seconds from now, after which waiting for a result raises `TimeoutError`.
            chunksize: Items in a batch. By default it is chosen from measured times.
            buffersize: Read only this many items, or chunks, ahead of the results that have been taken.
        """
        deadline = math.inf if timeout is None else monotonic() + timeout
        chunk = None if chunksize is None else whole("chunksize", chunksize)
        window = None if buffersize is None else whole("buffersize", buffersize) * (chunk or 1)
        alone = len(iterables) == 1
        items: Any = iter(iterables[0]) if alone else ((args, {}) for args in zip(*iterables, strict=False))
        count = None if window else len(items := list(items))
        stream = self._stream(
            fn, "one" if alone else "spread", chunk, count, lazy=bool(window), window=window
        )
        self._life.start(stream, items, "lazy" if window else "eager")
        return stream.results(ordered=True, raising=True, deadline=deadline)

    def imap(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        *,
        ordered: bool = True,
        errors: Literal["raise", "return"] = "raise",
    ) -> Iterator[T]:
        """Yields results as they come, and reads only a little ahead. To drop the iterator cancels its items.

        Args:
            items: They may be endless. Another thread reads them, from when the first result is asked for.
            ordered: Whether results keep the items' order.
            errors: "raise" raises a failure in its turn. "return" yields the exception and goes on.
        """
        if errors not in ("raise", "return"):
            raise ValueError(f"errors must be 'raise' or 'return', not {errors!r}")
        source, stream = iter(items), self._stream(fn, "one", None, None, lazy=True)

        def results() -> Iterator[T]:
            self._life.start(stream, source, "endless")  # and `self` lives as long as this does
            yield from stream.results(ordered, errors == "raise")

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more work, and stops any `imap`. When the rest is over, ends the processes, and Ray if ours."""
        self._life.close(cancel_futures)
        if wait and not self._loop.is_current:
            self._life.end()
        else:
            self._life.end_later()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._loop.abort(CancelledError("the program was interrupted"))
        self.shutdown()

    def __repr__(self) -> str:
        return f"<Executor, {self._max_workers} at a time{', shut down' * self._life.closed}>"

    def _new_singles(
        self, entry: Entry, serialized: SerializedFunction, style: CallStyle, chunk: int | None
    ) -> FutureWorkload:
        entry.builder = entry.builder or self._catalog.builder(entry.name, self._terms)
        fields = self._catalog.fields(entry, self._terms, chunk)
        return FutureWorkload(serialized=serialized, style=style, builder=entry.builder, **fields)

    def _stream(
        self, fn: Any, style: CallStyle, chunk: int | None, count: int | None, **how: Any
    ) -> StreamWorkload:
        self._life.require_open()
        entry = self._catalog.entry(fn, self._terms)
        fields = self._catalog.fields(entry, self._terms, chunk or self._chunk) | how
        builder = self._catalog.builder(entry.name, self._terms, count)
        return StreamWorkload(
            self._loop, self._max_workers, serialized=pack(fn), style=style, builder=builder, **fields
        )


def cpus() -> int:
    return max(1, int(sum(has.get("CPU", 0) for has in nodes.capacities().values())))
