"""The joblib back end.

joblib cuts its tasks into batches itself, asking us only for their size. So each of its batches is one item for us,
whose weight is the number of tasks in it.
"""

import contextlib
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

import joblib
import numpy as np
from joblib.parallel import BatchedCalls, FallbackToBackend, ParallelBackendBase, SequentialBackend

from ..backend.lifetime import forked
from ..backend.primitives import is_up
from ..checkpoints.checkpoint import checkpoint_path, open_checkpoint
from ..shipping.memory_maps import mapped_file
from ..shipping.packing import Packer, serialize_function
from .executor import Executor, cpus
from .futures import FutureWorkload
from .history import MAX_BATCH_GROWTH, FunctionHistory
from .joblib_resuming import ResumedBatch
from .joblib_worker import mapped, masked, run_batch, subclass_view
from .runner import CallStyle

_OPTIONS = set(inspect.signature(Executor).parameters)
_PICKLING_METHODS = "__reduce__", "__reduce_ex__", "__setstate__"


class WarmExecutor:
    """Keeps the latest executor warm from one `Parallel` to the next. An older one ends when its users do."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self._latest: tuple[dict[str, Any], Executor] | None = None
        self._lock = threading.Lock()
        # Each checkpoint stays open as executors come and go, so that the program's equal calls stay distinct.
        self._paths: set[str] = set()
        self._holding = contextlib.ExitStack()
        weakref.finalize(self, self._holding.close).atexit = False
        self.warned = False  # that a checkpoint is not used

    def executor(self, options: dict[str, Any]) -> Executor:
        with self._lock:
            if not self._latest or self._latest[1]._client.loop.error or not _same(self._latest[0], options):
                self._latest = options, Executor(**options)
                path = options.get("checkpoint")
                if path is not None and checkpoint_path(path) not in self._paths:
                    self._paths.add(checkpoint_path(path))
                    self._holding.enter_context(open_checkpoint(path, "raise"))
            return self._latest[1]

    def cpus(self, address: str | None) -> int:
        """Ray's CPUs, or this machine's if asking would mean starting a private Ray, which takes seconds."""
        if address in (None, "local") and not is_up():
            return joblib.cpu_count()
        with self._lock:
            if not is_up():  # an executor with no work has no processes, and keeps the connection
                self._latest = {}, Executor(address=address)
            return cpus()


class JoblibBackend(ParallelBackendBase):
    """What joblib builds for a `parallel_config`. It settles the options, and leaves the tasks to a `ParallelRun`."""

    supports_retrieve_callback = supports_inner_max_num_threads = True
    default_n_jobs = -1

    def __init__(
        self,
        warm: WarmExecutor,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        inspect.signature(Executor).bind(**options)
        self._warm, self._options = warm, warm.options | options

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if forked():  # as under joblib's multiprocessing back end
            return 1
        if (n_jobs := n_jobs or self.default_n_jobs) > 0:
            return n_jobs
        most = self._options.get("max_workers") or self._warm.cpus(self._options.get("address"))
        return max(1, most + 1 + n_jobs)

    def apply_async(self, func: object, callback: object = None) -> None:
        """Before 1.5, joblib insists on this method."""
        raise RuntimeError("tasks go to the back end that `configure` hands over")

    def configure(self, n_jobs: int = 1, parallel: object = None, **given: Any) -> int:
        """Hands this `Parallel` a back end of its own, by the exception that joblib has for switching back ends.

        Every `Parallel` in a `parallel_config` shares this object, so it cannot hold the state of one of them.
        """
        n_jobs = self.effective_n_jobs(n_jobs)
        options = self._options | {name: given[name] for name in _OPTIONS & given.keys()}
        if n_jobs == 1:
            if options.get("checkpoint") is not None and not self._warm.warned:
                self._warm.warned = True
                logging.getLogger("coded_exec").warning(
                    f"with n_jobs=1 joblib runs the tasks itself, so the checkpoint {options['checkpoint']} is not "
                    "used for them. Give n_jobs=2 or more."
                )
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        options["max_workers"] = n_jobs
        if self.inner_max_num_threads:
            limits = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(self.inner_max_num_threads))
            asked = dict(options.get("ray_options") or {})
            runtime = dict(asked.get("runtime_env") or {})
            runtime["env_vars"] = limits | runtime.get("env_vars", {})
            options["ray_options"] = asked | {"runtime_env": runtime}
        raise FallbackToBackend(
            ParallelRun(partial(self._warm.executor, options), n_jobs, self.nesting_level)
        )


class ParallelRun(ParallelBackendBase):
    """The back end of one `Parallel`."""

    supports_retrieve_callback = True

    def __init__(self, executor: Callable[[], Executor], n_jobs: int, nesting_level: int | None) -> None:
        super().__init__(nesting_level=nesting_level)
        self._get_executor, self._n_jobs = executor, n_jobs
        self._executor: Executor | None = None
        self.stop_call()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return self._n_jobs

    def start_call(self) -> None:
        self._executor = self._get_executor()
        # After an error, joblib keeps the batches that it had cut, and would pass off their results as this call's.
        with contextlib.suppress(AttributeError):
            self.parallel._ready_batches.queue.clear()

    def stop_call(self) -> None:
        if self._executor and self._executor._checkpoint:
            self._executor._checkpoint.report()
        self._workloads: dict[Hashable, FutureWorkload] = {}
        self._history: FunctionHistory | None = None
        self._largest_timed = 0  # tasks in the largest batch of this call that has finished
        self._submitted = 0

    def terminate(self) -> None:
        self._executor = None

    def compute_batch_size(self) -> int:
        """joblib cannot cut a batch short, so each call starts small: its items may be slower than the last's."""
        return (
            max(1, min(self._history.batch_size, MAX_BATCH_GROWTH * self._largest_timed))
            if self._history
            else 1
        )

    def batch_completed(self, batch_size: int, duration: float) -> None:
        self._largest_timed = max(self._largest_timed, batch_size)

    def submit(
        self, func: BatchedCalls, callback: Callable[[Future[object]], None] | None = None
    ) -> Future[object]:
        try:
            future = self._submit(func)
        except Exception as error:  # joblib also calls this from a callback, where an exception would be lost
            future = Future()
            future.set_exception(error)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def _submit(self, batch: BatchedCalls) -> Future[object]:
        executor, function = self._executor, batch.items[0][0]
        if executor is None:
            raise CancelledError
        client, options = executor._client, executor._options
        known = client.known(function, options)
        if known.identity not in self._workloads:
            # The batch carries its own function. Sending one ahead makes spare processes import what it needs.
            serialized = serialize_function(partial(run_batch, function))
            self._workloads[known.identity] = client.futures(
                known, options, serialized, CallStyle(joblib=True), 1
            )
        number, self._history = self._submitted, known.history
        self._submitted += len(batch)
        workload = self._workloads[known.identity]

        def send(tasks: BatchedCalls) -> Future[Any]:
            return workload.submit(client.loop, number, tasks, len(tasks), _MemmapPacker())

        if executor._checkpoint:
            return ResumedBatch(executor._checkpoint, batch, known.name).run(send, client.loop)
        return send(batch)

    def retrieve_result_callback(self, out: Future[object]) -> object:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor:
            self._executor._client.loop.cancel({*self._workloads.values()}, CancelledError())


class _MemmapPacker(Packer):
    """joblib's users have tasks write their results to a memory map, so that travels as its file's name."""

    def reduce_instance(self, kind: type, value: Any) -> Any:
        if not issubclass(kind, np.ndarray) or not value.size or (whole := mapped_file(value)) is None:
            return super().reduce_instance(kind, value)
        if kind in (np.ndarray, np.memmap):
            span = str(whole.filename), value.flags.writeable, whole.offset, whole.nbytes
            start = value.ctypes.data - whole.ctypes.data
            return mapped, (span, kind is np.memmap, value.shape, value.dtype, start, value.strides)
        if kind is np.ma.MaskedArray:
            mask = np.ma.getmask(value)
            return masked, (
                value.data,
                None if mask is np.ma.nomask else mask,
                value.fill_value,
                value.hardmask,
            )
        if all(getattr(kind, name) is getattr(np.ndarray, name) for name in _PICKLING_METHODS):
            plain = np.ndarray.view(value, np.memmap if issubclass(kind, np.memmap) else np.ndarray)
            attributes = {
                name: each for name, each in getattr(value, "__dict__", {}).items() if name != "_mmap"
            }
            return subclass_view, (plain, kind, attributes)
        # Only the class's own pickling knows what else it holds, so it travels as a copy.
        return super().reduce_instance(kind, value)


def _same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    try:
        return one == other
    except ValueError:  # different arrays among the initargs
        return False
