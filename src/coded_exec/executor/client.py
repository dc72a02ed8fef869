"""The callers' side of a loop, which `Executor`, `Cluster.map` and the joblib back end all use."""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import FunctionType
from typing import TypeVar

from cachetools import LRUCache

from ..backend.lifetime import require_not_forked
from ..backend.process_state import is_interrupted
from ..checkpoints.checkpoint import Checkpoint
from ..models.stragglers import Stragglers
from ..progress import Meter
from ..shipping.functions import SerializedFunction
from ..shipping.identity import function_identity
from ..shipping.packing import serialize_function
from ..shipping.per_process import PerProcess
from ..shipping.pickling import CACHED_FUNCTION_TYPE, constant_parts
from .futures import FutureWorkload
from .history import FunctionHistory
from .loop import FunctionLoop
from .record_builder import RecordBuilder
from .resuming import Resumption
from .runner import CallStyle
from .streams import Reading, StreamWorkload
from .workload import CallOptions, FunctionWorkload, InjectedTime

MAX_KNOWN_FUNCTIONS = 1024  # whose times are remembered. A program may make new functions without end.
W = TypeVar("W", bound=FunctionWorkload)


@dataclass(eq=False)
class KnownFunction:
    """What is remembered of a function from one call to the next."""

    identity: Hashable
    name: str
    history: FunctionHistory
    # Calls through `submit` are numbered, and recorded, together.
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    builder: RecordBuilder | None = None


class Client:
    """Makes workloads for one loop, and stops them in good order. Any thread may call it."""

    def __init__(self, loop: FunctionLoop) -> None:
        self.loop = loop
        self.closed = False
        self._functions: LRUCache[Hashable, KnownFunction] = LRUCache(MAX_KNOWN_FUNCTIONS)
        self._lambdas: Counter[str] = Counter()  # how many different lambdas have had each name
        self._lambda_names: LRUCache[Hashable, str] = LRUCache(MAX_KNOWN_FUNCTIONS)
        self._streams: weakref.WeakSet[StreamWorkload] = weakref.WeakSet()
        self._lock = threading.RLock()

    def require_open(self) -> None:
        require_not_forked()
        if self.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self.loop.error:
            raise self.loop.error.with_traceback(None)

    def known(self, function: object, options: CallOptions) -> KnownFunction:
        self.require_open()
        if not callable(function):
            raise TypeError(f"the first argument must be a function, not {function!r}")
        identity, name = function_identity(function)
        # Injected times say nothing of the function's own, so each injection gets a history to itself.
        key = identity, options.stragglers
        with self._lock:
            if (known := self._functions.get(key)) is None:
                history = FunctionHistory(self.loop.slots)
                known = self._functions[key] = KnownFunction(
                    identity, self._distinct(identity, name), history
                )
        return known

    def futures(
        self,
        known: KnownFunction,
        options: CallOptions,
        serialized: SerializedFunction,
        style: CallStyle,
        chunk: int | None,
    ) -> FutureWorkload:
        """A workload for single calls. `chunk` fixes the size of its batches, and None leaves that to their times."""
        known.builder = known.builder or self._builder(known.name, options, None)
        return self._workload(FutureWorkload, known, options, serialized, style, chunk, known.builder)

    def stream(
        self,
        function: object,
        options: CallOptions,
        chunk: int | None,
        count: int | None,
        spread: bool = False,
        *,
        name: str | None = None,
        length: int | None = None,
        progress: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> StreamWorkload:
        """A workload for one map over `count` items, if it will run them all. `start` sets it going.

        A map that may be left early has at most a `length`, which is only shown.
        """
        known = self.known(function, options)
        builder = self._builder(name or known.name, options, count)
        style = CallStyle(spread, copied=_can_change(function))
        stream = self._workload(
            StreamWorkload, known, options, serialize_function(function), style, chunk, builder
        )
        stream.resumption = Resumption(checkpoint, function, known.name) if checkpoint else None
        stream.meter = Meter(builder.name, count or length, calls=True) if progress else None
        stream.count = count or length
        return stream

    def start(
        self, stream: StreamWorkload, items: Iterable[object], reading: Reading, window: int | None = None
    ) -> None:
        with self._lock:  # so that `close` cannot miss a stream that is just starting
            self.require_open()
            self._streams.add(stream)
            stream.start(self.loop, items, reading, window)

    def close(self, cancel: bool = False) -> None:
        """Takes no more work. With `cancel`, items that have not started are cancelled too."""
        with self._lock:
            self.closed, streams = True, list(self._streams)
        for stream in streams:
            stream.shut_down(cancel)
        if cancel:
            self.loop.cancel_unstarted()
        self.loop.drain()

    def drain(self) -> None:
        """Closes, and waits for the work under way, unless a Ctrl-C or SIGTERM is ending the script."""
        if not is_interrupted():
            self.close()
            self.loop.join()

    def abort(self, error: BaseException | None = None) -> None:
        """Kills the processes, and fails whatever is unfinished."""
        self.loop.abort(error or CancelledError("the program was interrupted"))
        self.loop.join(5)

    def _distinct(self, identity: Hashable, name: str) -> str:
        """A lambda is named after its line, so a second one on the same line gets a number."""
        if not name.startswith("lambda at "):
            return name
        if identity not in self._lambda_names:
            self._lambdas[name] += 1
            self._lambda_names[identity] = (
                name if self._lambdas[name] == 1 else f"{name} ({self._lambdas[name]})"
            )
        return self._lambda_names[identity]

    def _builder(self, name: str, options: CallOptions, count: int | None) -> RecordBuilder:
        return RecordBuilder(
            self.loop.recorder, name, self.loop.slots, options.policy, options.stragglers, count
        )

    def _workload(
        self,
        kind: type[W],
        known: KnownFunction,
        options: CallOptions,
        serialized: SerializedFunction,
        style: CallStyle,
        chunk: int | None,
        builder: RecordBuilder,
    ) -> W:
        policy, timeout, retries, stragglers = options
        # Two cases rule out batches. An injected time belongs to a single item. And a batch that fails is run again
        # item by item, whereas a user who allows neither backups nor retries is promised that nothing runs twice.
        if stragglers or not (policy or retries or chunk):
            chunk = 1
        injected = _injected_time(stragglers, self.loop.slots) if stragglers else None
        scheduling = known.history, None, policy, timeout, retries, chunk
        return kind(*scheduling, serialized, known.identity, style, builder, injected)


def is_plain_function(function: object) -> bool:
    """As in a process pool, a worker keeps one of these, with any cache, from one call to the next."""
    return isinstance(function, FunctionType | CACHED_FUNCTION_TYPE | PerProcess)


def _can_change(function: object) -> bool:
    """Whether calls could change what was passed as the function, such as a partial's arguments or an object."""
    if isinstance(function, partial):
        return (
            _can_change(function.func)
            or constant_parts((*function.args, *function.keywords.values())) is None
        )
    return not is_plain_function(function) and constant_parts(function) is None


def _injected_time(stragglers: Stragglers, n: int) -> InjectedTime:
    """A draw belongs to the item and not to the process that happens to be free, so that policies meet the same luck.

    Each n items take the draws of one job, and their backups those of the next, shifted by one worker.
    Only `Stragglers.fixed` is about particular workers, so it goes by the process.
    """

    @lru_cache(256)
    def times(job: int) -> list[float]:
        return stragglers.times(job, n, 1.0)[:, 0].tolist()

    if stragglers.description["kind"] == "fixed":
        return lambda item, backup, worker: times(0)[worker] if worker < n else 0.0
    return lambda item, backup, worker: times(2 * (item // n) + backup)[(item + backup) % n]
