"""Does on Ray what the roster asks, and tells it the outcome. Ray's calls may block, so this has its own thread."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Any

import ray

from ..backend.nodes import candidates, identify, placed, whereabouts
from ..backend.ray_errors import explain, root_cause
from ..backend.session import require_ray
from ..channel.transport import Transport
from ..errors import CodedExecError
from ..scheduling.supervisor import ConnectWorker, KillWorker, LoadData, SpawnWorker, Supervisor
from ..shipping.exceptions import unpack_exception
from .kernel import Recipe
from .work_queue import WorkQueue
from .worker import THREADS, Worker

FETCH_PATIENCE = 5.0  # seconds, for an exception from a worker that has just reported it


class Actors:
    def __init__(self, supervisor: Supervisor, transport: Transport, options: dict[str, Any]) -> None:
        self._supervisor, self._transport, self._options = supervisor, transport, options
        self._lane = WorkQueue("actors")
        self._class: Any = ray.remote(Worker)
        self._here = ray.get_runtime_context().get_node_id()
        self._actors: dict[int, tuple[int, Any]] = {}  # by worker: its life and its handle
        self._nodes: dict[int, str] = {}  # where each is, or was sent
        self._unfit: set[str] = set()  # nodes with another version of this package
        self._served: set[Any] = set()

    def spawn(self, order: SpawnWorker) -> None:
        self._lane.put(partial(self._guarded, order, partial(self._spawn, order)))

    def connect(self, order: ConnectWorker) -> None:
        self._with_actor(order, self._connect)

    def load(self, order: LoadData, recipes: Sequence[Recipe] | None) -> None:
        self._with_actor(order, partial(self._load, recipes and recipes[order.worker]))

    def kill(self, order: KillWorker) -> None:
        self._lane.put(partial(self._kill, order.worker))

    def survey(self) -> None:
        self._lane.put(self._survey)

    def failure(self, worker: int, job: int, where: str) -> BaseException | None:
        """What a user's function raised. It is for any thread, and blocks."""
        with contextlib.suppress(Exception):
            require_ray()
            return unpack_exception(
                self._actors[worker][1].failure.remote(job).future().result(FETCH_PATIENCE), where
            )
        return None

    def close(self) -> None:
        def kill_all() -> None:
            for worker in list(self._actors):
                self._kill(worker)

        self._lane.put(kill_all)
        self._lane.close(10)

    def _tell(self, event: Callable[..., Any], *arguments: Any, **named: Any) -> None:
        self._transport.post(lambda: event(*arguments, perf_counter(), **named))

    def _guarded(self, order: Any, step: Callable[[], None]) -> None:
        """Whatever else goes wrong with a worker ends its life."""
        try:
            require_ray()  # a call to an actor after ray.shutdown() ends the whole process
            step()
        except Exception as error:
            known = isinstance(error, ray.exceptions.RayActorError) and order.worker in self._served
            problem = "its process or its node died" if known else explain(error)
            self._tell(
                self._supervisor.died,
                order.worker,
                order.incarnation,
                problem,
                for_good=not ray.is_initialized(),
            )

    def _with_actor(self, order: Any, step: Callable[[Any, Any], None]) -> None:
        def current() -> None:
            incarnation, actor = self._actors.get(order.worker, (None, None))
            if incarnation == order.incarnation:
                step(order, actor)

        self._lane.put(partial(self._guarded, order, current))

    def _then(self, order: Any, call: Any, step: Callable[[Future[Any]], Any]) -> None:
        call.future().add_done_callback(lambda done: self._with_actor(order, lambda *_: step(done)))

    def _spawn(self, order: SpawnWorker) -> None:
        worker = order.worker
        taken = [node for other, node in self._nodes.items() if other != worker]
        options, self._nodes[worker] = placed(self._options, taken, set(self._unfit))
        actor = self._class.options(max_concurrency=THREADS, **options).remote()
        self._actors[worker] = order.incarnation, actor

        def spawned(done: Future[Any]) -> None:
            pid, self._nodes[worker], version = done.result()
            try:
                found = identify(pid, self._nodes[worker], version)
            except CodedExecError:
                self._unfit.add(self._nodes[worker])
                raise
            self._served.add(worker)
            self._tell(
                self._supervisor.spawned, worker, order.incarnation, found.pid, found.node, found.node_id
            )

        self._then(order, actor.watch.remote(), Future.result)
        self._then(order, actor.call.remote(whereabouts), spawned)

    def _connect(self, order: ConnectWorker, actor: Any) -> None:
        call, finish = self._transport.invite(actor, self._nodes[order.worker] == self._here)

        def attach(connection: Any, now: float) -> None:
            if self._supervisor.is_current(*order):
                self._supervisor.connected(*order, self._transport.attach(order.worker, connection), now)

        def answered(done: Future[Any]) -> None:
            try:
                self._tell(attach, finish(done.result))
            except (ConnectionError, ray.exceptions.ActorUnavailableError) as error:
                self._tell(self._supervisor.unreachable, *order, str(error))

        self._then(order, call, answered)

    def _load(self, recipe: Any, order: LoadData, actor: Any) -> None:
        def answered(done: Future[bytes | None]) -> None:
            try:
                packed = done.result()
                error = None if packed is None else unpack_exception(packed)
            except ray.exceptions.RayTaskError as failure:
                error = root_cause(failure)
            self._tell(self._supervisor.loaded, order, error)

        self._then(order, actor.load.remote(order.key, recipe, order.unwanted), answered)

    def _kill(self, worker: int) -> None:
        self._served.discard(worker)
        if (entry := self._actors.pop(worker, None)) and ray.is_initialized():
            with contextlib.suppress(Exception):
                ray.kill(entry[1])

    def _survey(self) -> None:
        nodes = []
        with contextlib.suppress(Exception):  # Ray may be shutting down
            nodes = [node for node in candidates(self._options) if node not in self._unfit]
        self._tell(self._supervisor.surveyed, nodes)
