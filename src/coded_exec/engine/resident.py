"""Data that stays on the workers, and the callers' side of a job on it: number it, submit it, decode and record it."""

import contextlib
import itertools
import math
import pickle
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from ..buffers import Array
from ..codes.code import Code
from ..errors import CodedExecError, checked_timeout, summary
from ..records import Record, RecordTemplate
from ..scheduling.adaptive import AdaptiveJob
from ..scheduling.forecast import LatencyHistory
from ..scheduling.job import Job
from ..scheduling.policies import Policy
from ..scheduling.simulator import draw, limit, record_template
from .context import Context, Lease
from .submission import AccuracyRule, BlockingWaiter, JobFuture, PieceDecoder, SubmittedJob, TaskReply

MAX_HISTORIES = 64  # kinds of job on one piece of data whose times are remembered
_CANCELLED = "the job was cancelled"


@dataclass(frozen=True)
class Result:
    """A finished job."""

    value: Any
    record: Record


class DriverOnly:
    """A base for the public objects that hold workers or their data: each closes with its `with`, and cannot travel."""

    _called: ClassVar[str]  # in the error

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        unsendable(self._called)


def unsendable(what: str) -> NoReturn:
    # It is not a TypeError, because Ray would replace the text of one with its own.
    raise pickle.PicklingError(
        f"a {what} cannot be sent to another process or saved, since only the process that made its cluster can "
        "reach the workers. Compute with it there, and pass on the results or the plain data."
    )


class ResidentLayout(NamedTuple):
    """Some data as it lies on the workers under one code. A matrix with its transpose has two."""

    lease: Lease
    code: Code
    template: RecordTemplate


class PreparedJob(NamedTuple):
    """A product or a sum, with its argument checked and ready to send."""

    layout: ResidentLayout
    payload: Array
    decode: PieceDecoder
    similar: Hashable  # jobs with an equal value here should take about as long, and so share a history
    accurate: AccuracyRule | None = None
    function: Lease | None = None  # under which the workers hold a sum's function
    # Says whether decoding these replies may run a user's code, which the master's thread must never do.
    decodes_user_code: Callable[[Sequence[TaskReply]], bool] | None = None
    held: object = None  # whatever must stay alive until the replies are decoded


class ResidentData:
    """Runs the jobs of one matrix or one scattering. With no `policy`, spare pieces start when a worker is late."""

    def __init__(self, context: Context, name: str, policy: Policy | None, what: str) -> None:
        self.context, self.name = context, name
        self.leases: list[Lease] = []
        self.keep: Callable[[Record], None] = context.recorder.write  # where each job's record goes
        self._policy, self._what = policy, what
        self._histories: dict[Hashable, LatencyHistory] = {}
        self._epoch, self._numbers = context.injection.epoch, itertools.count()
        self._closed = False

    def lease(self) -> Lease:
        self.leases.append(Lease(self.context.master))
        self.context.master.names[self.leases[-1].key] = self.name
        return self.leases[-1]

    def layout(self, lease: Lease, code: Code, **fields: object) -> ResidentLayout:
        """`fields` are those of a `Record` that are the same for all its jobs."""
        run, transport = self.context.recorder.run, self.context.master.transport.name
        template = record_template(code, self._policy, run=run, name=self.name, transport=transport, **fields)
        return ResidentLayout(lease, code, template)

    def close(self) -> None:
        # One call releases every key, so that a Ctrl-C cannot leave some of them held.
        self.context.master.release([lease.key for lease in self.leases])
        self._closed = True
        self.context.held.pop(self, None)

    def require_open(self) -> None:
        self.context.master.require_open()
        if self._closed:
            raise CodedExecError(f"this {self._what} is closed. Give it to the cluster again to use it.")

    def run(self, prepared: PreparedJob, timeout: float | None) -> Result:
        job = self._job(prepared, timeout, waiter := BlockingWaiter())
        try:
            self._submit(job, prepared)
            return waiter.result()
        except BaseException:
            if not waiter.ended:
                self.context.master.cancel(job, "the caller was interrupted")
            raise

    def submit(self, prepared: PreparedJob, timeout: float | None) -> Future[Result]:
        master = self.context.master
        job = self._job(prepared, timeout, future := JobFuture(master.callbacks))
        future.stop = lambda: master.cancel(job, _CANCELLED)
        self._submit(job, prepared)
        return future

    def _job(
        self, prepared: PreparedJob, timeout: float | None, waiter: BlockingWaiter | JobFuture
    ) -> SubmittedJob:
        """A `timeout` from the caller counts from now. Without one, the cluster's counts from the job's start."""
        allowed = math.inf if timeout is None else checked_timeout("timeout", timeout)
        return SubmittedJob(
            prepared.layout.lease.key,
            prepared.layout.code,
            self._policy or self._history(prepared.similar),
            prepared.payload.nbytes,
            time.perf_counter() + allowed,
            self.context.timeout if timeout is None else math.inf,
            prepared.accurate is not None,
            prepared.function is not None,
            name=self.name,
            payload=prepared.payload,
            function=prepared.function.key if prepared.function else 0,
            accurate=prepared.accurate,
            decodes_user_code=prepared.decodes_user_code,
            waiter=waiter,
            complete=partial(self._complete, prepared),
        )

    def _history(self, similar: Hashable) -> LatencyHistory:
        if (history := self._histories.get(similar)) is None:
            if len(self._histories) >= MAX_HISTORIES:
                self._histories = {}
            history = self._histories.setdefault(similar, LatencyHistory())
        return history

    def _submit(self, job: SubmittedJob, prepared: PreparedJob) -> None:
        context = self.context
        with context.submitting:
            job.stragglers, epoch = context.injection
            # After a new injection, jobs count from 0 and forget earlier times. So every strategy that is tried
            # under the same injection meets the same draws, with the same knowledge.
            if epoch != self._epoch:
                self._epoch, self._numbers, self._histories = epoch, itertools.count(), {}
                job.policy = self._policy or self._history(prepared.similar)
            job.number = next(self._numbers)
            if job.stragglers:
                job.piece_times, job.drawn = draw(job.stragglers, job.number, job.code)
            job.arrived, job.queued = time.time(), time.perf_counter()
            context.master.submit(job)

    def _complete(
        self, prepared: PreparedJob, submitted: SubmittedJob, job: Job, error: BaseException | None
    ) -> None:
        """Decodes a job that has ended, keeps its record, and only then wakes its caller."""
        value = bound = record = None
        outcome, decoding = job.outcome or "failed", time.perf_counter()
        if not submitted.waiter.claim():
            outcome, error = "cancelled", CodedExecError(_CANCELLED)
        elif error is None:
            try:
                value, bound = prepared.decode(submitted.replies, job.pieces)
            except Exception as failure:
                outcome, error = "failed", failure
        ended = time.perf_counter()
        try:
            record = prepared.layout.template.record(
                job=submitted.number,
                arrived=submitted.arrived,
                waited=job.began - submitted.queued,
                elapsed=ended - job.began,
                decoding=ended - decoding,
                error_bound=None if bound is None else float(bound),
                outcome=outcome,
                error=None if error is None else _text(error),
                used=job.used,
                attempts=tuple(job.attempts),
                **self._injected(submitted, job),
            )
            self.keep(record)
        except Exception as failure:  # the caller must not be left waiting
            error = error or failure
        submitted.waiter.deliver(record and Result(value, record), error)

    def _injected(self, submitted: SubmittedJob, job: Job) -> dict[str, object]:
        """The record's fields for injected times. The limit is found by replaying the job in the simulator."""
        if not (submitted.stragglers and submitted.piece_times):
            return {}
        policy = (
            LatencyHistory(job.forecast) if isinstance(job, AdaptiveJob) else self._policy or LatencyHistory()
        )
        return {
            "stragglers": submitted.stragglers.description,
            "seed": submitted.stragglers.seed,
            "drawn": submitted.drawn,
            "limit": limit(submitted.code, policy, submitted.piece_times),
        }


def _text(error: BaseException) -> str:
    """Our own errors are whole sentences, and need no class before them."""
    with contextlib.suppress(Exception):
        if isinstance(error, CodedExecError):
            return str(error)
    return summary(error)
