"""The joblib back end. joblib makes the batches, of the size that the executor has measured, and each is an item."""

import contextlib
import inspect
import mmap
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

import joblib
import numpy as np
from joblib.parallel import FallbackToBackend, ParallelBackendBase, SequentialBackend

from ..shipping.packing import Packer, pack
from .executor import Executor, cpus
from .futures import FutureWorkload
from .history import GROWTH, FunctionHistory
from .joblib_worker import mapped, run_batch
from .processes import forked, ray_is_up

_OPTIONS = set(inspect.signature(Executor).parameters)


class Keeper:
    """Keeps the latest executor warm from one `Parallel` to the next. An older one ends when its users do."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self._latest: tuple[dict[str, Any], Executor] | None = None
        self._lock = threading.Lock()

    def executor(self, options: dict[str, Any]) -> Executor:
        with self._lock:
            if not self._latest or self._latest[1]._loop.error or not _same(self._latest[0], options):
                self._latest = options, Executor(**options)
            return self._latest[1]

    def cpus(self, address: str | None) -> int:
        """Ray's, if there is one to ask. Starting one only to ask would take seconds."""
        if address in (None, "local") and not ray_is_up():
            return joblib.cpu_count()
        with self._lock:
            if not ray_is_up():  # an executor with no work has no processes, and keeps the connection
                self._latest = {}, Executor(address=address)
            return cpus()


class Backend(ParallelBackendBase):
    supports_retrieve_callback = supports_inner_max_num_threads = True
    default_n_jobs = -1

    def __init__(
        self,
        keeper: Keeper,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        inspect.signature(Executor).bind(**options)
        self._keeper, self._options = keeper, keeper.options | options

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if forked():  # as under joblib's multiprocessing back end
            return 1
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        return max(
            1,
            (self._options.get("max_workers") or self._keeper.cpus(self._options.get("address")))
            + 1
            + n_jobs,
        )

    def apply_async(self, func: Any, callback: Any = None) -> Any:
        """Before 1.5, joblib insists on this method."""
        raise RuntimeError("tasks go to the back end that `configure` hands over")

    def configure(self, n_jobs: int = 1, parallel: Any = None, **given: Any) -> int:
        """One back end serves every `Parallel` in a `parallel_config`, so each is handed a part of its own."""
        n_jobs = self.effective_n_jobs(n_jobs)
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        options: dict[str, Any] = (
            self._options | {name: given[name] for name in _OPTIONS & given.keys()} | {"max_workers": n_jobs}
        )
        if self.inner_max_num_threads:
            limits = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(self.inner_max_num_threads))
            asked = dict(options.get("ray_options") or {})
            runtime = dict(asked.get("runtime_env") or {})
            runtime["env_vars"] = limits | runtime.get("env_vars", {})
            options["ray_options"] = asked | {"runtime_env": runtime}
        raise FallbackToBackend(
            ParallelRun(partial(self._keeper.executor, options), n_jobs, self.nesting_level)
        )


class ParallelRun(ParallelBackendBase):
    """The back end of one `Parallel`."""

    supports_retrieve_callback = True

    def __init__(self, executor: Callable[[], Executor], n_jobs: int, nesting_level: int | None) -> None:
        super().__init__(nesting_level=nesting_level)
        self._find, self._n_jobs = executor, n_jobs
        self._executor: Executor | None = None
        self.stop_call()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return self._n_jobs

    def start_call(self) -> None:
        self._executor = self._find()
        # After an error, joblib keeps the batches that it had cut, and would pass off their results as this call's.
        with contextlib.suppress(AttributeError):
            self.parallel._ready_batches.queue.clear()

    def stop_call(self) -> None:
        self._calls: dict[Hashable, FutureWorkload] = {}
        self._history: FunctionHistory | None = None
        self._timed = self._submitted = 0

    def terminate(self) -> None:
        self._executor = None

    def compute_batch_size(self) -> int:
        """joblib cannot cut a batch short, so each call starts small: its items may be slower than the last's."""
        return min(self._history.batch, GROWTH * self._timed) if self._history and self._timed else 1

    def batch_completed(self, batch_size: int, duration: float) -> None:
        self._timed = max(self._timed, batch_size)

    def submit(self, func: Any, callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        try:
            future = self._submit(func)
        except Exception as error:  # joblib also calls this from a callback, where an exception would be lost
            future = Future()
            future.set_exception(error)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def _submit(self, batch: Any) -> Future[Any]:
        pool, function = self._executor, batch.items[0][0]
        if pool is None:
            raise CancelledError
        pool._life.require_open()
        entry = pool._catalog.entry(function, pool._terms)
        if entry.kind not in self._calls:
            # With the function in it, the parcel makes spares import and build what that needs.
            serialized = pack(partial(run_batch, function))
            self._calls[entry.kind] = pool._new_singles(entry, serialized, "shared", 1)
        number, self._submitted, self._history = self._submitted, self._submitted + len(batch), entry.history
        return self._calls[entry.kind].submit(pool._loop, number, batch, len(batch), _MemmapPacker())

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor:
            self._executor._loop.cancel({*self._calls.values()}, CancelledError())


class _MemmapPacker(Packer):
    """joblib's users have tasks write their results to a memory map, so that travels as its file's name."""

    def reduce_instance(self, kind: Any, value: Any) -> Any:
        if issubclass(kind, np.ndarray) and value.size:
            whole: Any = value
            while isinstance(whole.base, np.ndarray):
                whole = whole.base
            if (
                isinstance(whole, np.memmap)
                and isinstance(whole.base, mmap.mmap)
                and whole.filename
                and whole.mode != "c"
            ):
                span = str(whole.filename), value.flags.writeable, whole.offset, whole.nbytes
                start = value.ctypes.data - whole.ctypes.data
                return mapped, (
                    span,
                    isinstance(value, np.memmap),
                    value.shape,
                    value.dtype,
                    start,
                    value.strides,
                )
        return super().reduce_instance(kind, value)


def _same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    try:
        return one == other
    except ValueError:  # different arrays among the initargs
        return False
