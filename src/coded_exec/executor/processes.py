"""The loop's hold on the Ray actors that run functions: it starts them, awaits their answers and kills them."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from ..backend.actors import RayError, explain_death, kill_actor, start_actor
from ..backend.nodes import claimed_resources, current_node
from ..backend.objects import run_each
from ..backend.primitives import Actor, ObjectRef, fetch
from ..shipping.functions import SerializedFunction
from .partial_results import PackedResults, ResultFile, discard, reclaim
from .pool import ResourceClaims
from .runner import CACHE_SLOTS, FunctionRunner
from .scheduler import BatchAttempt
from .workload import FunctionWorkload

MAX_BLOCKING_SECONDS = 0.004  # The loop may block for this long on an answer that it expects at once.
RECLAIM_TIMEOUT = 10.0  # seconds for another node to hand over partial results


@dataclass(eq=False)
class Process:
    number: int
    actor: Actor
    node_id: str  # where it was sent, until it says where it is
    pid: int = 0  # once it has started
    node: str = ""  # that node's address
    results: ResultFile | None = None  # where it writes partial results
    attempt: BatchAttempt | None = None  # the one that it has not answered
    batches: int = 0  # how many it has been sent
    # A mirror of the process's cache of functions, the least recently used first. For each function's identity it
    # has the slot, and the token of the workload whose version of the function is there.
    _cached: dict[Hashable, tuple[int, object]] = field(default_factory=dict)

    def cache_slot(self, workload: FunctionWorkload) -> tuple[int, SerializedFunction | None]:
        """The slot in which the process is to keep this function, and the function unless it is there already."""
        cached, identity = self._cached, workload.identity
        replaced = identity if identity in cached or len(cached) < CACHE_SLOTS else next(iter(cached))
        slot, token = cached.pop(replaced, (len(cached), None))
        cached[identity] = slot, workload.token
        return slot, None if token is workload.token else workload.serialized


# It is called on the loop's thread with the process, its answer, and the time at which that came.
AnswerHandler = Callable[[Process, Any, float], None]


class Processes:
    """`post` has the loop's thread run a function. `died` gets the cause if a call fails."""

    def __init__(
        self, options: dict[str, Any], post: Callable[[Callable[[], None]], None], died: AnswerHandler
    ) -> None:
        self.by_number: dict[int, Process] = {}
        asked = claimed_resources(options)
        self.claims = ResourceClaims(cpu="CPU" in asked, other=bool(asked.keys() - {"CPU"}))
        self.options, self._post, self._died = options, post, died

    def spawn(self, number: int, backup: bool, avoid: str, then: AnswerHandler) -> None:
        """A process for backups claims no CPU, since hung originals may hold them all."""
        options = self.options | {"num_cpus": 0} if backup else self.options
        taken = [process.node_id for process in self.by_number.values()]
        actor, node_id = start_actor(FunctionRunner, options, taken, [avoid] if avoid else [])
        process = self.by_number[number] = Process(number, actor, node_id)
        self.expect(process, actor.start.remote(), then)

    def expect(self, process: Process, call: ObjectRef, then: AnswerHandler) -> None:
        """Hands the call's answer to `then`, unless the process has been killed by that time."""

        def handle(done: Future[object], now: float) -> None:
            if not (error := done.exception()):
                self._answered(process, then, done.result(), now)
            elif self.by_number.get(process.number) is process:
                explain_death(error, process.pid, process.node_id, explained)

        def explained(cause: str) -> None:
            self._post(partial(self._answered, process, self._died, cause, perf_counter()))

        call.future().add_done_callback(lambda done: self._post(partial(handle, done, perf_counter())))

    def expect_soon(self, process: Process, call: ObjectRef, then: AnswerHandler) -> None:
        """As `expect`, but it first blocks for a moment, since a callback makes a short call a fifth longer."""
        try:
            answer = fetch(call, timeout=MAX_BLOCKING_SECONDS)
        except RayError:
            self.expect(process, call, then)
        else:
            self._post(partial(self._answered, process, then, answer, perf_counter()))

    def reclaim(self, process: Process, then: Callable[[Process, PackedResults, float], None]) -> None:
        """Hands `then` the results that the process's batch has so far. If they cannot be had, the batch goes on."""
        if not (file := process.results):
            return
        batch = process.batches

        def through_ray() -> None:
            with contextlib.suppress(Exception):
                for _, found, _ in run_each(reclaim, [(file, batch)], RECLAIM_TIMEOUT, on=[process.node_id]):
                    self._post(partial(self._answered, process, then, found, perf_counter()))

        with contextlib.suppress(OSError):
            if process.node_id == current_node():
                self._post(partial(self._answered, process, then, reclaim(file, batch), perf_counter()))
                return
        threading.Thread(target=through_ray, name="coded-exec reclaiming", daemon=True).start()

    def _answered(self, process: Process, then: AnswerHandler, answer: object, now: float) -> None:
        if self.by_number.get(process.number) is process:
            then(process, answer, now)

    def kill(self, number: int) -> None:
        if process := self.by_number.pop(number, None):
            kill_actor(process.actor, process.pid)
            if process.results:
                discard(process.results)
