"""The Ray transport: tasks and replies travel as actor calls, so it needs no port of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import ray

from ..channel.messages import PIECE, Reply
from .objects import store
from .session import require_ray
from .transport import Listener, Task

_INLINE = 100_000  # bytes. Above this, Ray would put a copy of x in the object store for every call.


class RayTransport:
    name = "ray"
    listener: Listener

    def __init__(self) -> None:
        self._links: dict[int, list[Any]] = {}  # the list around an actor tells one link to it from the next
        self._posted: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._task: tuple[Any, ...] = ()

    def connect(self, worker: int, actor: Any, result: Callable[[Any], Any]) -> None:
        self.post(partial(self._attach, worker, actor))

    def disconnect(self, worker: int) -> None:
        self.post(partial(self._drop, worker))

    def post(self, action: Callable[[], None]) -> None:
        self._posted.put(action)

    def stage(self, task: Task) -> None:
        require_ray()
        self._task = task.job, task.matrix, store(task.x) if task.x.nbytes > _INLINE else task.x, task.chunks

    def send(self, worker: int, delays: Sequence[float]) -> None:
        self._follow(worker, self._task[0], self._links[worker][0].start.remote(*self._task, delays))

    def stop(self, worker: int, job: int) -> None:
        if ray.is_initialized():
            self._links[worker][0].stop.remote(job)

    def poll(self, seconds: float) -> None:
        try:
            action = self._posted.get(timeout=seconds)
        except Empty:
            return
        action()

    def close(self) -> None:
        self._links.clear()
        self._task = ()

    def _follow(self, worker: int, job: int, call: Any) -> None:
        # Not ray.wait, which can block on fetching one large reply over a slow link.
        link = self._links[worker]
        call.future().add_done_callback(lambda done: self.post(partial(self._reply, worker, link, job, done)))

    def _reply(self, worker: int, link: list[Any], job: int, done: Future[Reply]) -> None:
        if self._links.get(worker) is not link:
            return
        if done.exception():
            self._drop(worker)
            return
        kind, chunk, value = done.result()
        if kind == PIECE:
            self._follow(worker, job, link[0].resume.remote(job))
        self.listener.on_reply(worker, job, kind, chunk, value)

    def _attach(self, worker: int, actor: Any) -> None:
        self._drop(worker)
        self._links[worker] = [actor]
        self.listener.on_link(worker, True)

    def _drop(self, worker: int) -> None:
        if self._links.pop(worker, None):
            self.listener.on_link(worker, False)
