"""A job on data that stays on the workers: numbered, queued, decoded, recorded and delivered."""

import itertools
import math
import pickle
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from ..buffers import Array
from ..codes.code import Code
from ..errors import CodedExecError, time_limit
from ..records import Record
from ..scheduling.adaptive import ADAPTIVE, AdaptiveJob, LatencyHistory
from ..scheduling.job import Job
from ..scheduling.policies import Policy
from ..scheduling.simulator import draw, limit
from .context import Context
from .master import Master
from .submission import BlockingWaiter, JobFuture, SubmittedJob, TaskReply

MAX_MEMORIES = 64
_BLANK: Any = dict.fromkeys(
    ["stragglers", "seed", "arrived", "waited", "elapsed", "used", "drawn", "limit", "attempts"]
)
_CANCELLED = "the job was cancelled"


@dataclass(frozen=True)
class Result:
    """A finished job."""

    value: Any
    record: Record


class Lease:
    """A key under which the workers hold something, until it is released or nothing refers to this."""

    def __init__(self, master: Master) -> None:
        self.key = next(master.keys)
        weakref.finalize(self, master.release, [self.key])


class ResidentLayout(NamedTuple):
    """One layout of some data on the workers."""

    lease: Lease
    code: Code
    record: Record  # with what all of its jobs' records have in common


class PreparedJob(NamedTuple):
    """One job, as its operation has prepared it."""

    copy: ResidentLayout
    payload: Array
    # It gives the value and its bound.
    decode: Callable[[Sequence[TaskReply], Collection[int]], tuple[Any, float | None]]
    like: Hashable  # jobs that are alike in this should take about as long
    accurate: Callable[[Collection[int]], bool] | None = None
    function: Lease | None = None


def unsendable(what: str) -> NoReturn:
    # Not a TypeError, which Ray replaces with its own text.
    raise pickle.PicklingError(
        f"a {what} cannot be sent to another process or saved, since only the process that made its cluster can "
        "reach the workers. Compute with it there, and pass on the results or the plain data."
    )


class ResidentData:
    """Runs the jobs of one matrix or one scattering. With no `policy`, spare pieces start when a worker is late."""

    def __init__(self, context: Context, name: str, policy: Policy | None, what: str) -> None:
        self.context, self.name = context, name
        self.leases: list[Lease] = []
        self.keep: Callable[[Record], None] = context.recorder.write
        self._policy, self._what = policy, what
        self._memories: dict[Hashable, LatencyHistory] = {}
        self._epoch, self._numbers = context.injection.epoch, itertools.count()
        self._closed = False

    def lease(self) -> Lease:
        self.leases.append(Lease(self.context.master))
        return self.leases[-1]

    def copy(self, lease: Lease, code: Code, **fields: Any) -> ResidentLayout:
        context = self.context
        record = Record(
            **fields,
            run=context.recorder.run,
            name=self.name,
            transport=context.master.transport.name,
            n=code.n,
            k=code.k,
            chunks=code.chunks,
            code=code.name,
            generator=code.generator,
            policy=self._policy.describe() if self._policy else ADAPTIVE,
            **_BLANK,
        )
        return ResidentLayout(lease, code, record)

    def close(self) -> None:
        """One step does it all, so that a Ctrl-C leaves it either open or closed."""
        self.context.master.release([lease.key for lease in self.leases])
        self._closed = True
        self.context.held.pop(self, None)

    def require_open(self) -> None:
        self.context.master.require_open()
        if self._closed:
            raise CodedExecError(f"this {self._what} is closed. Give it to the cluster again to use it.")

    def run(self, call: PreparedJob, timeout: float | None) -> Result:
        request = self._request(call, timeout, end := BlockingWaiter())
        try:
            self._submit(request)
            return end.result()
        except BaseException:
            if not end.ended:
                self.context.master.cancel(request, "the caller was interrupted")
            raise

    def submit(self, call: PreparedJob, timeout: float | None) -> Future[Result]:
        master = self.context.master
        request = self._request(call, timeout, future := JobFuture(master.callbacks))
        future.stop = lambda: master.cancel(request, _CANCELLED)
        self._submit(request)
        return future

    def _request(
        self, call: PreparedJob, timeout: float | None, end: BlockingWaiter | JobFuture
    ) -> "_ResidentJob":
        allowed = math.inf if timeout is None else time_limit("timeout", timeout)
        return _ResidentJob(
            call.copy.lease.key,
            call.copy.code,
            self._policy or self._memory(call.like),
            call.payload.nbytes,
            time.perf_counter() + allowed,
            self.context.timeout if timeout is None else math.inf,
            call.accurate is not None,
            call.function is not None,
            payload=call.payload,
            function=call.function.key if call.function else 0,
            accurate=call.accurate,
            end=end,
            owner=self,
            call=call,
        )

    def _memory(self, like: Hashable) -> LatencyHistory:
        if (memory := self._memories.get(like)) is None:
            if len(self._memories) >= MAX_MEMORIES:
                self._memories = {}
            memory = self._memories.setdefault(like, LatencyHistory())
        return memory

    def _submit(self, request: "_ResidentJob") -> None:
        context = self.context
        with context.arrivals:
            request.stragglers, epoch = context.injection
            if epoch != self._epoch:  # every strategy meets the same luck, and none remembers other luck
                self._epoch, self._numbers, self._memories = epoch, itertools.count(), {}
                request.policy = self._policy or self._memory(request.call.like)
            request.number = next(self._numbers)
            if request.stragglers:
                request.ends, request.drawn = draw(request.stragglers, request.number, request.code)
            request.arrived, request.queued = time.time(), time.perf_counter()
            context.master.submit(request)

    def deliver(self, request: "_ResidentJob", job: Job, error: BaseException | None) -> None:
        call, code, stragglers, end = request.call, request.code, request.stragglers, request.end
        value = bound = None
        outcome, decoding = job.outcome or "failed", time.perf_counter()
        if not end.claim():
            outcome, error = "cancelled", CodedExecError(_CANCELLED)
        elif error is None:
            try:
                value, bound = call.decode(request.replies, job.pieces)
            except Exception as failure:
                outcome, error = "failed", failure
        ended, record = time.perf_counter(), None
        try:
            # A frozen dataclass's __init__ would be a thirtieth of a small job.
            record = object.__new__(Record)
            fields = record.__dict__
            fields.update(call.copy.record.__dict__)
            fields.update(
                job=request.number,
                arrived=request.arrived,
                waited=job.began - request.queued,
                elapsed=ended - job.began,
                decoding=ended - decoding,
                error_bound=None if bound is None else float(bound),
                outcome=outcome,
                error=None if error is None else _text(error),
                used=job.used,
                attempts=tuple(job.attempts),
            )
            if stragglers and request.ends:
                replay = (
                    LatencyHistory(job.outlook)
                    if isinstance(job, AdaptiveJob)
                    else self._policy or LatencyHistory()
                )
                fields.update(stragglers=stragglers.description, seed=stragglers.seed, drawn=request.drawn)
                fields.update(limit=limit(code, replay, request.ends))
            self.keep(record)
        except Exception as failure:  # nobody may be left waiting
            error = error or failure
        end.deliver(record and Result(value, record), error)


class _ResidentJob(SubmittedJob, kw_only=True):
    owner: Any
    call: Any
    stragglers: Any = None
    drawn: tuple[float, ...] | None = None
    number: int = 0
    arrived: float = 0.0
    queued: float = 0.0

    def deliver(self, job: Job, error: BaseException | None) -> None:
        self.owner.deliver(self, job, error)
        # A hung worker's unanswered task refers to this, and must not keep the data or the cluster alive.
        self.owner = self.call = self.accurate = None
        self.replies, self.end = [], _NOBODY


_NOBODY = BlockingWaiter()


def _text(error: BaseException) -> str:
    try:
        return str(error) if isinstance(error, CodedExecError) else f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
