"""`Cluster.map`, on the same loop as the executor. Each set of `ray_options` has processes of its own."""

import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ..backend.nodes import check_room, demands
from ..errors import CodedExecError
from ..models.stragglers import Stragglers
from ..progress import progress
from ..records import Recorder
from ..scheduling.policies import Policy
from ..shipping.packing import pack
from .client import Catalog, Terms
from .loop import FunctionLoop
from .processes import require_own_ray
from .streams import StreamWorkload
from .workload import Failure

MAX_ITEMS = 1_000_000
FEW = 16  # items for each worker. Batches would save so few only milliseconds, and cost the log each one's time.


class Mapper:
    def __init__(self, n: int, recorder: Recorder, start_timeout: float, check_room: bool) -> None:
        self._recorder, self._n, self._start_timeout, self._check_room = (
            recorder,
            n,
            start_timeout,
            check_room,
        )
        self._loops: list[tuple[dict[str, Any], FunctionLoop, Catalog]] = []
        self._lock = threading.RLock()
        self._closed = False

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
        items = list(itertools.islice(given, MAX_ITEMS + 1))
        if len(items) > MAX_ITEMS:
            raise ValueError(f"map takes at most {MAX_ITEMS:,} items. For more, use an Executor's imap.")
        if not items:
            return []
        require_own_ray()
        serialized, terms = pack(function), Terms(policy, timeout, retries, stragglers)
        if self._check_room:
            check_room(options, 1)
        loop, catalog = self._loop_for(options)
        entry = catalog.entry(function, terms)
        name = name or entry.name
        chunk = 1 if len(items) <= FEW * self._n else None
        builder, fields = catalog.builder(name, terms, len(items)), catalog.fields(entry, terms, chunk)
        stream = StreamWorkload(
            loop, self._n, lazy=False, serialized=serialized, style="one", builder=builder, **fields
        )
        results: list[Any] = [None] * len(items)
        try:
            with progress(name, len(items), show) as advance:
                stream.start(items)
                for number, result in stream.arrivals(ordered=False, raising=raising):
                    if type(result) is Failure:  # raised here, since a generator cannot raise StopIteration
                        raise result.error
                    results[number] = result
                    advance()
        except BaseException as error:
            stream.cancel(error, wait=True)
            raise
        return results

    def _loop_for(self, options: dict[str, Any]) -> tuple[FunctionLoop, Catalog]:
        with self._lock:
            if self._closed:
                raise CodedExecError("the cluster was closed during map")
            self._loops = [known for known in self._loops if not known[1].error]
            for other, loop, _ in self._loops:
                if other != options and demands(other) and demands(options):
                    loop.release()  # it may be keeping state on the very resources that are wanted
            for other, loop, catalog in self._loops:
                if other == options:
                    return loop, catalog
            loop = FunctionLoop(self._n, options, self._start_timeout, thrifty=bool(demands(options)))
            self._loops.append((options, loop, Catalog(self._n, self._recorder)))
            return self._loops[-1][1:]

    def close(self) -> None:
        with self._lock:
            self._closed, loops, self._loops = True, self._loops, []
        for _, loop, _ in loops:
            loop.abort(CodedExecError("the cluster was closed during map"))
        for _, loop, _ in loops:
            loop.join(5)
