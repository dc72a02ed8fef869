"""A vector's way: checked, queued, decoded and recorded."""

import itertools
import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..channel.messages import LARGEST_ARRAY
from ..codes.code import Code
from ..codes.encoding import Codec
from ..errors import CodedExecError, time_limit
from ..models.stragglers import Stragglers
from ..records import Record
from ..runtime.awaited import Awaited
from ..runtime.master import Master, Request, queued_too_long
from ..scheduling.job import Job
from ..scheduling.policies import Policy
from ..simulation.simulator import limit


@dataclass(frozen=True)
class Result:
    """A finished job."""

    value: Any
    record: Record


@dataclass
class Context:
    """What all the matrices of a cluster share."""

    master: Master
    timeout: float
    write: Callable[[Record], None]
    # Each assignment makes a new tuple, which tells a matrix to count its jobs from 0 again.
    injection: tuple[Stragglers | None]
    run: str = field(default_factory=lambda: secrets.token_hex(4))
    arrivals: threading.RLock = field(default_factory=threading.RLock)


@dataclass(frozen=True)
class Copy:
    """One encoded copy of a matrix on the workers."""

    key: int
    codec: Codec
    direction: Literal["forward", "transpose"]


class Products:
    """Runs the jobs of one matrix. Its shards are freed when it is closed, or when nothing refers to it."""

    def __init__(self, context: Context, name: str, layout: Code, policy: Policy, copies: list[Copy]) -> None:
        self.context, self.name, self.layout, self.policy, self.copies = context, name, layout, policy, copies
        self.kind: Literal["product", "probe"] = "product"
        self.write = context.write
        self.close = weakref.finalize(self, _release, context.master, [copy.key for copy in copies])
        self._described = policy.describe()
        self._injection, self._numbers = context.injection, itertools.count()

    def run(self, copy: Copy, x: Any, timeout: float | None, conjugate: bool = False) -> Result:
        master = self.context.master
        if master.is_calling:
            raise CodedExecError(
                "a future's callback cannot wait for a job, since it holds up the queue. Use submit."
            )
        request, end = None, Awaited()
        try:
            request = self._request(copy, x, timeout, conjugate, end)
            if timeout is not None and timeout < threading.TIMEOUT_MAX - 1 and not end.wait(timeout + 0.05):
                master.abandon(request, queued_too_long())  # it watches only the job that it is serving
            return end.result()
        except BaseException:
            if request and not end.ended:
                master.abandon(request, CodedExecError("the caller was interrupted"))
            raise

    def submit(self, copy: Copy, x: Any, timeout: float | None, conjugate: bool = False) -> Future[Result]:
        future: Future[Result] = Future()
        self._request(copy, x, timeout, conjugate, future)
        return future

    def _request(
        self, copy: Copy, x: Any, timeout: float | None, conjugate: bool, future: Future[Result] | Awaited
    ) -> Request:
        context, layout = self.context, self.layout
        context.master.require_open()
        if not self.close.alive:
            raise CodedExecError("this matrix is closed. Encode it again to use it.")
        allowed = math.inf if timeout is None else time_limit("timeout", timeout)
        query = copy.codec.prepare(np.conj(x) if conjugate else x)
        if query.payload.nbytes > LARGEST_ARRAY:
            raise ValueError("x passes the limit of 4 GiB. Multiply fewer columns at a time.")

        def finish(request: Request, job: Job) -> None:
            value = bound = None
            error, outcome, decoding = request.error, job.outcome or "failed", time.perf_counter()
            if error is None:
                try:
                    value, bound = copy.codec.decode(
                        query, {piece: request.results[piece] for piece in job.pieces}
                    )
                    value = value.conj() if conjugate else value
                except Exception as failure:
                    error, outcome = failure, "failed"
            ended = time.perf_counter()
            try:
                record = Record(
                    kind=self.kind,
                    run=context.run,
                    name=self.name,
                    job=number,
                    direction=copy.direction,
                    shape=copy.codec.shape,
                    transport=context.master.pool.transport.name,
                    n=layout.n,
                    k=layout.k,
                    chunks=layout.chunks,
                    code=layout.name,
                    generator=layout.generator,
                    policy=self._described,
                    stragglers=stragglers.description if stragglers else None,
                    seed=stragglers.seed if stragglers else None,
                    arrived=arrived,
                    waited=request.began - queued,
                    elapsed=ended - request.began,
                    decoding=ended - decoding,
                    error_bound=None if bound is None else float(bound),
                    outcome=outcome,
                    error=error and str(error),  # type: ignore[arg-type]
                    used=job.used,
                    drawn=drawn,
                    limit=None if times is None else limit(layout, self.policy, times),
                    attempts=tuple(job.attempts),
                )
                self.write(record)
            except Exception as failure:  # such as the log's warning, where warnings are errors
                error = error or failure
            if error is None:
                future.set_result(Result(value, record))
            else:
                future.set_exception(error)

        with context.arrivals:
            if self._injection is not context.injection:
                self._injection, self._numbers = context.injection, itertools.count()
            (stragglers,), number = self._injection, next(self._numbers)
            times = stragglers.times(number, layout.n, layout.size, layout.chunks) if stragglers else None
            delays = None if times is None else times.tolist()
            drawn = None if delays is None else tuple([row[-1] for row in delays])
            arrived, queued = time.time(), time.perf_counter()
            request = Request(
                matrix=copy.key,
                layout=layout,
                policy=self.policy,
                x=query.payload,
                accurate=copy.codec.accurate,
                delays=delays,
                timeout=context.timeout if timeout is None else math.inf,
                deadline=queued + allowed,
                finish=finish,
                future=future,
            )
            context.master.submit(request)
        return request


def _release(master: Master, keys: list[int]) -> None:
    for key in keys:
        master.release(key)
