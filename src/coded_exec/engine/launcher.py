"""Carries out the supervisor's actions on Ray, and tells it how each turned out.

Ray's calls may block, so they are made on a thread of their own. Outcomes are posted to the master's thread, which
alone touches the supervisor.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from time import perf_counter
from typing import Any

from ..backend.actors import (
    ActorUnavailableError,
    RayError,
    RayTaskError,
    call_for_two,
    explain_death,
    kill_actor,
    room_for_actors,
    start_actor,
)
from ..backend.nodes import candidate_nodes, live_nodes, locate_actor, report_location
from ..backend.primitives import Actor, ObjectRef, is_up, runtime_context
from ..backend.private_ray import draining_nodes
from ..backend.ray_errors import root_cause, summarize_error
from ..backend.session import require_ray
from ..channel.transport import Transport
from ..errors import CodedExecError
from ..scheduling.members import LoadData
from ..scheduling.membership import NodeSurvey
from ..scheduling.supervisor import ConnectWorker, SpawnWorker, Supervisor
from ..shipping.exceptions import unpack_exception
from .kernel import Recipe
from .work_queue import WorkQueue
from .worker import THREADS, Worker

FETCH_TIMEOUT = 5.0  # seconds to wait for an exception from a worker that has just reported it
Extraction = tuple[int, Callable[[Any], object]]  # a worker, and a function of something that it holds
WorkerAction = SpawnWorker | ConnectWorker | LoadData


class Launcher:
    def __init__(self, supervisor: Supervisor, transport: Transport, options: dict[str, Any]) -> None:
        self._supervisor, self._transport = supervisor, transport
        self._options = options | {"max_concurrency": THREADS}
        self._queue = WorkQueue("actors")
        self._master_node = runtime_context().get_node_id()
        self._actors: dict[int, tuple[int, Actor]] = {}  # each worker's incarnation and handle
        self._nodes: dict[int, str] = {}  # where each worker is, or was sent
        self._survey = NodeSurvey()
        self._unfit: set[str] = set()  # nodes that have another version of this package
        self._pids: dict[int, int] = {}  # of the workers whose present process has answered
        # For each worker, the last incarnation whose death was looked into.
        self._explained: dict[int, int] = {}

    def spawn(self, action: SpawnWorker) -> None:
        self._queue.put(partial(self._guarded, action, partial(self._spawn, action)))

    def connect(self, action: ConnectWorker) -> None:
        self._with_actor(action, partial(self._connect, action))

    def load(self, action: LoadData, recipe: Recipe | None) -> None:
        self._with_actor(action, partial(self._load, action, recipe))

    def kill(self, worker: int) -> None:
        self._queue.put(partial(self._kill, worker))

    def list_nodes(self, surveyed: Callable[[NodeSurvey, float], None]) -> None:
        self._queue.put(partial(self._list_nodes, surveyed))

    def failure(self, worker: int, job: int, where: str) -> BaseException | None:
        """Fetches what a user's function raised, if the worker still has it. It blocks, and is for any thread."""
        with contextlib.suppress(Exception):
            require_ray()
            call = self._actors[worker][1].failure.remote(job)
            return unpack_exception(call.future().result(FETCH_TIMEOUT), where)
        return None

    def store_from(self, key: int, calls: Sequence[Extraction], seconds: float) -> list[ObjectRef | None]:
        """Has each worker put a function of what it holds under `key` in its node's store. It is for any thread.

        Returns each reference, or None where the worker died or took too long.
        """
        require_ray()
        started = []
        for worker, function in calls:
            entry = self._actors.get(worker)
            started.append(call_for_two(entry[1].extract, key, function) if entry else None)
        futures = [pair[0].future() if pair else None for pair in started]
        done = wait(filter(None, futures), seconds).done
        return [
            pair[1] if pair and future and future in done and not future.exception() else None
            for pair, future in zip(started, futures, strict=True)
        ]

    def close(self) -> None:
        def kill_all() -> None:
            for worker in list(self._actors):
                self._kill(worker)

        self._queue.put(kill_all)
        self._queue.close(10)

    def _tell(self, event: Callable[..., object], *arguments: object, **named: object) -> None:
        """Has the master's thread call `event`, with the time as its last positional argument."""
        self._transport.post(lambda: event(*arguments, perf_counter(), **named))

    def _guarded(self, action: WorkerAction, step: Callable[[], object]) -> None:
        """Runs one step of an action. Any error that the step does not handle counts as the worker's death."""
        try:
            require_ray()  # a call to an actor after ray.shutdown() ends the whole process
            step()
        except Exception as error:
            died = partial(
                self._tell, self._supervisor.died, action.worker, action.incarnation, for_good=not is_up()
            )
            # Each unanswered call fails, but only the first needs to find out why.
            if not isinstance(error, RayError) or not (pid := self._pids.get(action.worker)):
                died(summarize_error(error))
            elif self._explained.get(action.worker) != action.incarnation:
                self._explained[action.worker] = action.incarnation
                explain_death(error, pid, self._nodes[action.worker], died)

    def _with_actor(self, action: WorkerAction, step: Callable[[Actor], object]) -> None:
        """Queues a step, which is skipped if the worker has been killed or replaced by then."""

        def if_current() -> None:
            if (entry := self._actors.get(action.worker)) and entry[0] == action.incarnation:
                step(entry[1])

        self._queue.put(partial(self._guarded, action, if_current))

    def _then(self, action: WorkerAction, call: ObjectRef, step: Callable[[Future[Any]], object]) -> None:
        call.future().add_done_callback(lambda done: self._with_actor(action, lambda _: step(done)))

    def _spawn(self, action: SpawnWorker) -> None:
        worker = action.worker
        taken = [node for other, node in self._nodes.items() if other != worker and other in self._actors]
        actor, self._nodes[worker] = start_actor(Worker, self._options, taken, set(self._unfit))
        self._actors[worker] = action.incarnation, actor

        def spawned(done: Future[tuple[int, str, str]]) -> None:
            pid, self._nodes[worker], version = done.result()
            try:
                found = locate_actor(pid, self._nodes[worker], version)
            except CodedExecError:
                self._unfit.add(self._nodes[worker])
                raise
            self._pids[worker] = pid
            self._tell(self._supervisor.spawned, *action, found.pid, found.node, found.node_id)

        # This call ends only by raising, when the actor dies.
        self._then(action, actor.watch.remote(), Future.result)
        self._then(action, actor.call.remote(report_location), spawned)

    def _connect(self, action: ConnectWorker, actor: Actor) -> None:
        call, finish = self._transport.invite(actor, self._nodes[action.worker] == self._master_node)

        def attach(connection: object, now: float) -> None:
            if self._supervisor.is_current(*action):
                self._supervisor.connected(*action, self._transport.attach(action.worker, connection), now)

        def answered(done: Future[object]) -> None:
            try:
                self._tell(attach, finish(done.result))
            except (ConnectionError, ActorUnavailableError) as error:
                self._tell(self._supervisor.unreachable, *action, str(error))

        self._then(action, call, answered)

    def _load(self, action: LoadData, recipe: Recipe | None, actor: Actor) -> None:
        def answered(done: Future[tuple[bytes | None, object]]) -> None:
            try:
                packed, receipt = done.result()
                error = None if packed is None else unpack_exception(packed)
                if recipe and receipt:
                    recipe.accept(receipt)
            except CodedExecError as refusal:
                error = refusal
            except RayTaskError as failure:  # the recipe itself could not be unpickled
                error = root_cause(failure)
            self._tell(self._supervisor.loaded, action, error)

        self._then(action, actor.load.remote(action.key, recipe, action.unwanted), answered)

    def _kill(self, worker: int) -> None:
        pid = self._pids.pop(worker, 0)
        if entry := self._actors.pop(worker, None):
            kill_actor(entry[1], pid)

    def _list_nodes(self, surveyed: Callable[[NodeSurvey, float], None]) -> None:
        with contextlib.suppress(Exception):  # Ray may be shutting down, and then the last survey stands.
            draining = draining_nodes()
            candidates = [
                node for node in candidate_nodes(self._options) if node not in {*self._unfit, *draining}
            ]
            staying = sum(self._nodes[worker] not in draining for worker in self._pids)
            self._survey = NodeSurvey(
                {*live_nodes()}, draining, candidates, room_for_actors(self._options, staying)[1]
            )
        self._tell(surveyed, self._survey)
