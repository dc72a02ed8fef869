"""Keeps one worker alive, linked and holding the right shards. It runs on a thread of its own."""

import contextlib
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal

import ray

from ..errors import CodedExecError
from .failures import explain, root_cause
from .nodes import Identity, identify, whereabouts
from .session import require_ray

if TYPE_CHECKING:
    from .pool import Pool

State = Literal["starting", "up", "restarting", "dead"]


class Supervisor:
    """Only its own thread writes its attributes, apart from `linked` and `moving`."""

    def __init__(self, index: int, pool: "Pool") -> None:
        self.index = index
        self.state: State = "starting"
        self.identity = Identity(0, "", "")
        self.destination = ""  # the node that its actor was sent to
        self.problem = ""
        self.linked = False
        self.moving = False  # the pool wants it on another node
        self.loaded: frozenset[int] = frozenset()
        self.unloadable: dict[int, Exception] = {}
        self.wake = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"coded-exec worker {index}", daemon=True)
        self._pool = pool
        self._death: Future[None] = Future()

    def _run(self) -> None:
        pool = self._pool
        lives = 1 + pool.restarts
        while True:
            actor = None
            try:
                actor = pool.spawn(self)
                self._live(actor)
            except Exception as error:
                self.problem = self._explain(error)
                lives -= 1
            was_up = self.state == "up"
            over = pool.closing.is_set() or not lives or not ray.is_initialized()
            self.state, self.loaded, self.unloadable = "dead" if over else "restarting", frozenset(), {}
            self.linked = self.moving = False
            pool.transport.disconnect(self.index)
            pool.announce(self.index)
            if actor is not None and ray.is_initialized():
                with contextlib.suppress(Exception):
                    ray.kill(actor)
            if over or pool.closing.wait(0 if was_up else 0.5):
                break
        self.state = "dead"

    def _live(self, actor: Any) -> None:
        """Makes the worker match the pool's matrices, again and again, until it dies or is to move."""
        pool = self._pool
        self._death = self._future(actor.watch.remote())
        pid, self.destination, version = self._result(actor.call.remote(whereabouts))
        try:
            self.identity = identify(pid, self.destination, version)
        except CodedExecError:
            pool.unfit.add(self.destination)
            raise
        while True:
            self.wake.clear()
            self._check()
            if self.moving:
                return
            wanted = set(pool.matrices)
            if not self.linked:
                self._link(actor)
            elif unwanted := self.loaded.union(self.unloadable) - wanted:
                matrix = min(unwanted)
                self._result(actor.unload.remote(matrix))
                self.loaded -= {matrix}
                self.unloadable.pop(matrix, None)
            elif missing := wanted - self.loaded.union(self.unloadable):
                self._load(actor, min(missing))
            elif self.state != "up":
                self.state, self.problem = "up", ""
            else:
                self.wake.wait()
                continue
            pool.announce(self.index)

    def _link(self, actor: Any) -> None:
        self._result(actor.call.remote(int))  # a link most often breaks because its actor has died
        self.linked = True
        try:
            self._pool.transport.connect(self.index, actor, self._result)
        except CodedExecError as error:
            self.linked, self.problem = False, str(error)
            self._pool.announce(self.index)
            self._pool.closing.wait(1)

    def _load(self, actor: Any, matrix: int) -> None:
        if (stored := self._pool.matrices.get(matrix)) is None:
            return
        try:
            self._result(actor.load.remote(matrix, stored.shards[self.index]))
        except ray.exceptions.RayTaskError as error:
            self.unloadable[matrix] = root_cause(error)
        else:
            self.loaded |= {matrix}

    def _future(self, call: Any) -> Future[Any]:
        future: Future[Any] = call.future()
        future.add_done_callback(lambda _, wake=self.wake: wake.set())  # type: ignore[misc]
        return future

    def _result(self, call: Any) -> Any:
        future = self._future(call)
        while True:
            self.wake.clear()
            if future.done():
                return future.result()
            self._check()
            self.wake.wait()

    def _check(self) -> None:
        require_ray()  # a call to an actor after ray.shutdown() ends the whole process
        if self._pool.closing.is_set():
            raise RuntimeError("the cluster was closed")
        if self._death.done():
            self._death.result()

    def _explain(self, error: Exception) -> str:
        if self.state == "up" and isinstance(error, ray.exceptions.RayActorError):
            return "its process or its node died"
        return explain(error)
