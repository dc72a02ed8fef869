"""The n workers as a whole: starting them, and giving them shards."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ray

from ..codes.code import Code
from ..errors import CodedExecError, NotEnoughWorkers
from .actor import THREADS, Worker
from .balance import keep_balanced
from .nodes import capacities, placed, shard_room
from .session import require_ray
from .supervisor import State, Supervisor
from .transport import Transport


@dataclass(frozen=True)
class WorkerInfo:
    """A worker as it is now. `node` is its node's address and `node_id` Ray's name for that node."""

    index: int
    pid: int
    node: str
    node_id: str
    state: State


@dataclass(frozen=True)
class Stored:
    """A matrix's shards: for each worker, a reference for each row part. They outlive any worker."""

    shards: list[list[Any]]
    bytes_each: float


class Pool:
    def __init__(self, n: int, transport: Transport, options: dict[str, Any], restarts: int) -> None:
        self.transport, self.restarts = transport, restarts
        self.matrices: dict[int, Stored] = {}
        self.closing = threading.Event()
        self.on_change: Callable[[int], None] = lambda worker: None
        self.workers = [Supervisor(index, self) for index in range(n)]
        self.unfit: set[str] = set()  # nodes with another version of this package
        self.options = options
        self._actor = ray.remote(Worker)
        self._changed = threading.Condition()
        self._placing = threading.Lock()
        self._keys = itertools.count()

    def start(self, seconds: float) -> None:
        for worker in self.workers:
            worker.thread.start()
        self._wait(lambda: self._all_up() or any(worker.problem for worker in self.workers), seconds)
        if self._all_up():
            if self.restarts:
                threading.Thread(
                    target=keep_balanced, args=[self], name="coded-exec balance", daemon=True
                ).start()
            return
        for worker in self.workers:
            if worker.problem:
                raise NotEnoughWorkers(f"{self.name(worker.index)} did not start: {worker.problem}")
        raise NotEnoughWorkers(
            f"only {sum(worker.state == 'up' for worker in self.workers)} of {len(self.workers)} workers had "
            f"started after {seconds:g} s. See `ray status` for what is free, and ask for fewer workers or less "
            "in ray_options, or raise start_timeout=."
        )

    def close(self) -> None:
        self.closing.set()
        self.matrices.clear()
        self._wake_all()
        deadline = time.monotonic() + 5
        for worker in self.workers:
            if worker.thread.is_alive():
                worker.thread.join(max(0, deadline - time.monotonic()))

    def info(self) -> list[WorkerInfo]:
        return [
            WorkerInfo(w.index, w.identity.pid, w.identity.node, w.identity.node_id, w.state)
            for w in self.workers
        ]

    def name(self, index: int) -> str:
        node = self.workers[index].identity.node
        return f"worker {index} on {node}" if node else f"worker {index}"

    def names(self, indices: Iterable[int], matrix: int) -> str:
        """Names these workers, their nodes and whatever is known to be wrong with them."""
        named = []
        for index in sorted(indices):
            problem = self.workers[index].unloadable.get(matrix) or self.workers[index].problem
            named.append(self.name(index) + (f" ({problem})" if problem else ""))
        return ", ".join(named[:64]) + (f" and {len(named) - 64} more" if len(named) > 64 else "")

    def has_other_nodes(self) -> bool:
        return len(capacities()) > 1

    def room(self) -> float:
        """How many more bytes of shards each worker can hold."""
        held = sum(stored.bytes_each for stored in list(self.matrices.values()))
        return shard_room((worker.identity.node_id for worker in self.workers), held)

    def load(self, stored: Stored, layout: Code, seconds: float) -> int:
        """Sends the shards and returns the matrix's key. A hung worker gets its shard whenever it wakes."""
        matrix, began = next(self._keys), time.monotonic()

        def decodable(has_shard: Callable[[Supervisor], bool]) -> bool:
            chunks = range(layout.chunks)
            return layout.decodable(
                [w.index * len(chunks) + c for w in self.workers if has_shard(w) for c in chunks]
            )

        def lost(worker: Supervisor) -> bool:
            return worker.state == "dead" or matrix in worker.unloadable

        def ready() -> bool:
            return decodable(lambda worker: matrix in worker.loaded)

        self.matrices[matrix] = stored
        try:
            self._wake_all()
            self._wait(lambda: ready() or not decodable(lambda worker: not lost(worker)), seconds)
            if ready():
                grace = max(3, 2 * (time.monotonic() - began))
                self._wait(lambda: all(matrix in w.loaded or lost(w) for w in self.workers), grace)
            for worker in self.workers:
                if error := worker.unloadable.get(matrix):
                    raise CodedExecError(
                        f"{self.name(worker.index)} could not load its shard: {error}"
                    ) from error
            if not ready():
                absent = [worker.index for worker in self.workers if matrix not in worker.loaded]
                raise NotEnoughWorkers(
                    f"too few workers took their shards for k={layout.k}. Missing: {self.names(absent, matrix)}. "
                    "Use a smaller k, or make a new Cluster."
                )
        except BaseException:
            self.unload(matrix)
            raise
        return matrix

    def unload(self, matrix: int) -> None:
        self.matrices.pop(matrix, None)
        self._wake_all()

    def spawn(self, worker: Supervisor) -> Any:
        with self._placing:
            require_ray()
            taken = [other.destination for other in self.workers if other is not worker]
            options, worker.destination = placed(self.options, taken, set(self.unfit))
            return self._actor.options(max_concurrency=THREADS, **options).remote()

    def announce(self, index: int) -> None:
        self.transport.post(lambda: self.on_change(index))
        with self._changed:
            self._changed.notify_all()

    def _all_up(self) -> bool:
        return all(worker.state == "up" for worker in self.workers)

    def _wait(self, until: Callable[[], bool], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(until, min(seconds, threading.TIMEOUT_MAX))

    def _wake_all(self) -> None:
        for worker in self.workers:
            worker.wake.set()
