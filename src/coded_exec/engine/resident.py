"""Data that stays on the workers, and the callers' side of a job on it: number it, submit it, decode and record it."""

import contextlib
import itertools
import math
import pickle
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from ..buffers import Array
from ..errors import CodedExecError, checked_timeout, summary
from ..records import Record
from ..scheduling.adaptive import AdaptiveJob
from ..scheduling.forecast import LatencyHistory
from ..scheduling.job import Job
from ..scheduling.placement import Placement
from ..scheduling.policies import Policy
from ..scheduling.simulator import draw, limit, record_template
from .context import Context, Lease
from .layouts import Arrangement, ResidentCopy, ResidentLayout, weak_method
from .submission import AccuracyRule, BlockingWaiter, JobFuture, PieceDecoder, SubmittedJob, TaskReply

# Arranges some data for a placement, given the layout that it has. None says that this layout will do.
Rearranger = Callable[[Context, ResidentLayout, Placement], Arrangement | None]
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


class PreparedJob(NamedTuple):
    """A product or a sum, with its argument checked and ready to send."""

    data: ResidentCopy
    payload: Array
    decode: PieceDecoder
    similar: Hashable  # jobs with an equal value here should take about as long, and so share a history
    accurate: AccuracyRule | None = None
    function: Lease | None = None  # under which the workers hold a sum's function
    # Says whether decoding these replies may run a user's code, which the master's thread must never do.
    decodes_user_code: Callable[[Sequence[TaskReply]], bool] | None = None
    held: object = None  # whatever must stay alive until the replies are decoded
    # For a sum: it makes the value from what the replies decode to, and the bytes that a chain has added up.
    join: Callable[[object, Array], object] | None = None


class ResidentData:
    """Runs the jobs of one matrix or one scattering. With no `policy`, spare pieces start when a worker is late."""

    def __init__(self, context: Context, name: str, policy: Policy | None, what: str) -> None:
        self.context, self.name = context, name
        self._copies: dict[Lease, ResidentCopy | None] = {}  # A matrix with its transpose has two.
        self.keep: Callable[[Record], None] = context.recorder.write  # where each job's record goes
        self._policy, self._what = policy, what
        self._epoch, self._numbers = context.injection.epoch, itertools.count()
        self._closed = False

    def load(
        self,
        arranged: Arrangement,
        epoch: int,
        remedy: str,
        rearrange: Rearranger | None = None,
        enough: Callable[[Collection[int]], bool] | None = None,
        **fields: object,
    ) -> ResidentCopy:
        """Has the workers hold an arrangement that was made for the placement of this epoch.

        Args:
            remedy: What an error advises, if too few workers take it.
            rearrange: With this, the data follows later placements.
            enough: Says whether to go on when only these workers have it. By default they must be able to end a job.
            fields: Those of a `Record` that are the same for all its jobs.
        """
        context, master = self.context, self.context.master
        self._copies[lease := Lease(master)] = None
        master.names[lease.key], context.held[lease] = self.name, arranged.nbytes
        enough = enough or arranged.code.decodable_by
        master.load(lease.key, arranged.recipes, enough, context.timeout, remedy, movable=bool(rearrange))
        self._copies[lease] = copy = ResidentCopy(self._layout(lease.key, arranged, 1.0, fields), epoch)
        copy.name = self.name
        if rearrange:
            copy.relayout = weak_method(self._relayout, lease.key, rearrange, fields)
            master.follow(copy)
        return copy

    def _layout(
        self, key: int, arranged: Arrangement, share: float, fields: dict[str, object]
    ) -> ResidentLayout:
        run, transport = self.context.recorder.run, self.context.master.transport.name
        template = record_template(
            arranged.code, self._policy, run=run, name=self.name, transport=transport, **fields
        )
        return ResidentLayout(key, *arranged, template, self._policy, share)

    def _relayout(
        self, first_key: int, rearrange: Rearranger, fields: dict[str, object], placement: Placement
    ) -> ResidentLayout | None:
        context, (lease, copy) = (
            self.context,
            next(pair for pair in self._copies.items() if pair[0].key == first_key),
        )
        assert copy
        with context.loading():
            if self._closed or (arranged := rearrange(context, old := copy.layout, placement)) is None:
                return None
        if not self._closed:
            context.held[lease] = arranged.nbytes
        return self._layout(
            next(context.master.keys), arranged, old.share * old.code.n / arranged.code.n, fields
        )

    def close(self) -> None:
        # One call releases every key, so that a Ctrl-C cannot leave some of them held.
        self.context.master.release([lease.key for lease in self._copies])
        self._closed = True
        for lease, copy in self._copies.items():
            self.context.held.pop(lease, None)
            if copy:  # These two keep the data in Ray's store, and the user may keep the closed object.
                copy.layout.recipes, copy.relayout = {}, None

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
        layout = prepared.data.layout
        return SubmittedJob(
            layout.key,
            layout.code,
            layout.policy_for(prepared.similar),
            prepared.payload.nbytes,
            time.perf_counter() + allowed,
            self.context.timeout if timeout is None else math.inf,
            prepared.accurate is not None,
            prepared.function is not None,
            prepared.data if prepared.data.relayout else None,
            prepared.join is not None,
            name=self.name,
            layout=layout,
            similar=prepared.similar,
            payload=prepared.payload,
            function=prepared.function.key if prepared.function else 0,
            accurate=prepared.accurate,
            decodes_user_code=prepared.decodes_user_code,
            waiter=waiter,
            complete=partial(self._complete, prepared),
        )

    def _submit(self, job: SubmittedJob, prepared: PreparedJob) -> None:
        context = self.context
        with context.submitting:
            job.stragglers, epoch = context.injection
            # After a new injection, jobs count from 0 and forget earlier times. So every strategy that is tried
            # under the same injection meets the same draws, with the same knowledge.
            if epoch != self._epoch:
                self._epoch, self._numbers = epoch, itertools.count()
                for copy in filter(None, self._copies.values()):
                    copy.layout.histories = {}
                job.policy = job.layout.policy_for(prepared.similar)
            job.number = next(self._numbers)
            if job.stragglers:
                span = max(context.master.membership.sought) + 1
                job.piece_times, job.drawn = draw(
                    job.stragglers, job.number, job.code, span, job.layout.share
                )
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
                value, bound = prepared.decode(submitted.layout, submitted.replies, job.pieces)
                if submitted.total is not None and prepared.join:
                    value = prepared.join(value, submitted.total)
            except Exception as failure:
                outcome, error = "failed", failure
        ended = time.perf_counter()
        try:
            record = submitted.layout.template.record(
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
