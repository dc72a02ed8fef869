"""The Ray actors that run functions: starting them, calling them and killing them."""

import contextlib
import math
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import ray

from ..backend.nodes import capacities, demands, fitting, placed, whereabouts
from ..backend.session import require_ray
from ..errors import CodedExecError
from ..shipping.functions import SerializedFunction
from .pool import ResourceClaims
from .runner import PLACES, FunctionRunner

MOMENT = 0.004  # seconds


@dataclass(eq=False)
class Process:
    number: int
    actor: Any
    node_id: str  # where it was sent, until it says where it is
    node: str = ""
    _open: dict[Hashable, tuple[int, object]] = field(default_factory=dict)

    def place(
        self, kind: Hashable, token: object, serialized: SerializedFunction
    ) -> tuple[int, SerializedFunction | None]:
        """Where the process keeps this function, and the parcel unless that is there already."""
        if kind not in self._open and len(self._open) == PLACES:
            place, held = self._open.pop(next(iter(self._open)))
        else:
            place, held = self._open.pop(kind, (len(self._open), None))
        self._open[kind] = place, token
        return place, None if held is token else serialized


class Processes:
    """`post` takes a function to the loop's thread. `died` hears there of a process whose call Ray failed."""

    def __init__(
        self,
        options: dict[str, Any],
        post: Callable[[Callable[[], None]], None],
        died: Callable[[Process, BaseException, float], None],
    ) -> None:
        self.by_number: dict[int, Process] = {}
        asked = demands(options)
        self.claims = ResourceClaims(cpu="CPU" in asked, other=bool(asked.keys() - {"CPU"}))
        self._options, self._post, self._died = options, post, died
        self._actor = ray.remote(FunctionRunner)

    def spawn(self, number: int, light: bool, avoid: str, then: Callable[..., None]) -> None:
        require_ray()
        options = self._options | {"num_cpus": 0} if light else self._options
        taken = [process.node_id for process in self.by_number.values()]
        full, node_id = placed(options, taken, [avoid] if avoid else [])
        process = self.by_number[number] = Process(number, self._actor.options(**full).remote(), node_id)
        self.expect(process, process.actor.call.remote(whereabouts), then)

    def expect(self, process: Process, call: Any, then: Callable[[Process, Any, float], None]) -> None:
        """`then` gets the process, its answer and the time of that, unless the process has been killed."""

        def handle(done: Future[Any], now: float) -> None:
            error = done.exception()
            self._answered(process, self._died if error else then, error or done.result(), now)

        call.future().add_done_callback(lambda done: self._post(partial(handle, done, perf_counter())))

    def expect_soon(self, process: Process, call: Any, then: Callable[[Process, Any, float], None]) -> None:
        """As `expect`, but it blocks for a moment, since a callback makes a short call a fifth longer."""
        try:
            answer = ray.get(call, timeout=MOMENT)
        except ray.exceptions.RayError:
            self.expect(process, call, then)
        else:
            self._post(partial(self._answered, process, then, answer, perf_counter()))

    def _answered(self, process: Process, then: Callable[..., None], answer: Any, now: float) -> None:
        if self.by_number.get(process.number) is process:
            then(process, answer, now)

    def survey(self, held: int) -> tuple[int, float]:
        """How many nodes take work, and how many processes fit on them, given that `held` are there now."""
        nodes, asked = capacities(), demands(self._options)
        if not asked:
            return len(nodes), math.inf
        fit = partial(fitting, asked)
        return len(nodes), min(sum(map(fit, nodes.values())), held + fit(ray.available_resources()))

    def kill(self, number: int) -> None:
        if (process := self.by_number.pop(number, None)) and ray.is_initialized():
            with contextlib.suppress(Exception):
                ray.kill(process.actor)

    def close(self) -> None:
        for number in list(self.by_number):
            self.kill(number)


def ray_is_up() -> bool:
    return ray.is_initialized()


def forked() -> bool:
    """Whether this process was forked from one that was using Ray, and so has Ray's state without its threads."""
    return any(_forks)


def require_own_ray() -> None:
    if forked():
        raise CodedExecError(
            "this process was forked from one that uses Ray, which does not survive a fork. Run functions from the "
            "parent, or start processes with multiprocessing's 'spawn' method."
        )


_forks: list[bool] = []
os.register_at_fork(after_in_child=lambda: _forks.append(ray_is_up()))
