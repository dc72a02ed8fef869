"""Plays the cluster's own `Job` classes on a virtual clock, against workers whose times are drawn beforehand.

There is no dispatcher here: jobs run one at a time, messages take no time and no worker dies. A cluster that injects
stragglers uses the same draws, and replays each job here to learn how soon it could have ended.
"""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from ..codes.code import Code
from ..codes.layout import LinearCode, adaptive_code, default_tolerate, layout
from ..codes.replicated import ReplicatedParts
from ..errors import checked_float, checked_int
from ..models.service import ServiceModel
from ..models.stragglers import Stragglers
from ..records import Record, RecordTemplate
from .adaptive import ADAPTIVE
from .dispatcher import new_job
from .forecast import LatencyHistory
from .job import Job, Task, WorkerView, is_due
from .policies import Immediately, Policy, policy

MAX_TASKS = 50_000_000  # in one simulation, since the records keep an attempt of about 130 bytes for each

# For each worker: when it would end each of its pieces, if it ran them all in order from time 0.
PieceTimes = Sequence[Sequence[float]]
_Reply = tuple[float, Task, int, float]  # its time, its task, its number of pieces and its duration
_TIME = itemgetter(0)


def draw(
    stragglers: Stragglers, job: int, code: Code, span: int = 0, share: float = 1.0
) -> tuple[PieceTimes, tuple[float, ...]]:
    """The injected times of the job with this number: those of every piece, and the one drawn for each worker.

    They are drawn for at least `span` workers, so that each keeps its own as others come and go. `share` is the work in
    a worker's share, if that is no longer 1.
    """
    span, size = max(span, len(code.held)), code.size * share
    if share == 1 or stragglers.allows(size):
        ends = stragglers.times(job, span, size, code.chunks).tolist()
    else:
        ends = (stragglers.times(job, span, code.size, code.chunks) * share).tolist()
    drawn = tuple([ends[worker][-1] for worker in code.workers])
    return spread(drawn, code) if isinstance(code, ReplicatedParts) else ends, drawn


def spread(drawn: Sequence[float], code: Code) -> PieceTimes:
    """Divides each worker's time evenly among its pieces. In a sum it is for the share, and a spare takes as long."""
    ends: list[Sequence[float]] = [()] * len(code.held)
    for worker, time in zip(code.workers, drawn, strict=True):
        pieces = max(code.own[worker], 1) if isinstance(code, ReplicatedParts) else code.chunks
        ends[worker] = [time * (place + 1) / pieces for place in range(len(code.held[worker]))]
    return ends


def delays(ends: PieceTimes, task: Task) -> Sequence[float]:
    """When each of the task's pieces ends, in seconds from the task's start."""
    row = ends[task.worker]
    if not task.first:
        return row if task.end == len(row) else row[: task.end]
    return [end - row[task.first - 1] for end in row[task.first : task.end]]


def play(code: Code, backup: Policy | LatencyHistory, ends: PieceTimes) -> tuple[Job, float]:
    """Runs one job whose pieces take exactly these times. Returns the finished job, and when it ended."""
    job, now = new_job(backup, code, WorkerView(("",) * len(code.held), (0.0,) * len(code.held)), 0.0), 0.0
    job.begin(down=(), gone=(), deadline=np.inf, checked=False)
    replies: list[_Reply] = []  # those still to come, with the next one last
    while job.outcome is None:
        if job.starts:
            _schedule(replies, job.starts, ends, now)
            job.starts = []
        if replies[-1][0] <= job.next_tick:
            time, task, count, duration = replies.pop()
            if task.live:
                job.result(task, count, duration, now := time)
        else:
            job.tick(now := max(now, job.next_tick))
    job.stops.clear()  # they refer to the job, and that cycle would keep it until the next collection
    return job, now


def _schedule(replies: list[_Reply], tasks: list[Task], ends: PieceTimes, now: float) -> None:
    """Adds the replies of tasks that start now. Replies of equal time come in the order in which they were added.

    Only those that are due before the last new one are sorted again, so a short spare does not pay for all that a late
    owner has yet to send. A heap of tuples would outgrow the CPU's cache.
    """
    new = []
    for task in tasks:
        times, sent, before = delays(ends, task), 0, 0.0
        for done, time in enumerate(times, 1):
            if sent or is_due(time, done, len(times), task.hold):
                new.append((now + time, task, done - sent, time - before))
                sent, before = done, time
    if replies:
        last, sooner = max(map(_TIME, new)), []
        while replies and replies[-1][0] <= last:
            sooner.append(replies.pop())
        new = sooner + new
    new.sort(key=_TIME)
    replies += reversed(new)


def limit(code: Code, backup: Policy | LatencyHistory, ends: PieceTimes) -> float:
    """When a job would end on these draws with no overhead. The simplest kind needs no replay for that."""
    if code.mds and isinstance(backup, Immediately):
        return sorted([end for worker in code.workers for end in ends[worker]])[code.quota - 1]
    return play(code, backup, ends)[1]


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """The garbage collector's search for cycles among the tasks would take most of a large job's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def record_template(code: Code, policy: Policy | LatencyHistory | None, **shared: object) -> RecordTemplate:
    """What the records of all jobs under this code and policy have in common, on a cluster or in the simulator."""
    described = policy.describe() if isinstance(policy, Policy) else ADAPTIVE
    sizes = {"n": code.n, "k": code.k, "chunks": code.chunks}
    return RecordTemplate(**sizes, code=code.name, generator=code.generator, policy=described, **shared)


def simulate(
    model: ServiceModel | Stragglers,
    n: int,
    k: int | None = None,
    jobs: int = 10_000,
    seed: int | None = None,
    *,
    code: str | LinearCode | None = None,
    backup: Policy | None = None,
    chunks: int = 1,
    arrival_rate: float | None = None,
    tolerate: int | None = None,
    parts: int | None = None,
) -> list[Record]:
    """The records of `jobs` jobs on n workers, with no overhead and no Ray.

    With no k they are the products of `encode(matrix, tolerate=)` or, with `parts`, sums over that many parts.
    Job j gets the draws that job j of a matrix gets on a cluster with the same `Stragglers`. `seed` is 0 for
    a model; given with `Stragglers`, it replaces theirs. With `arrival_rate`, jobs arrive as a Poisson stream
    and queue. Otherwise each arrives as the one before ends.

    >>> from coded_exec import Exponential, ServiceModel, simulate
    >>> records = simulate(ServiceModel(Exponential(mean=1)), n=12, k=6, jobs=2000)
    >>> round(sum(record.elapsed for record in records) / 2000, 1)
    1.3
    """
    plan, jobs = _choose_code(code, n, k, chunks, backup, tolerate, parts), checked_int("jobs", jobs)
    if jobs * max(plan.n * plan.chunks, (parts or 0) * (plan.n - plan.k + 1)) > MAX_TASKS:
        raise ValueError(
            f"jobs × n × chunks passes the limit of {MAX_TASKS:,}. Simulate fewer jobs at a time."
        )
    chosen = LatencyHistory() if plan.adaptive else policy(backup)
    stragglers = model if isinstance(model, Stragglers) else Stragglers(model)
    if seed is not None:
        stragglers = stragglers.reseeded(seed)
    arrivals = None
    if arrival_rate is not None:
        gap = 1 / checked_float("arrival_rate", arrival_rate, positive=True)
        stream = np.random.default_rng(np.random.SeedSequence(stragglers.seed, spawn_key=[1]))
        arrivals = stream.exponential(gap, jobs).cumsum().tolist()
    template = record_template(
        plan,
        chosen,
        kind="sum" if parts else "product",
        shape=(parts,) if parts else None,
        name="simulation",
        transport="simulated",
        stragglers=stragglers.description,
        seed=stragglers.seed,
    )
    records, free = [], 0.0  # the workers are free from when the last job ended
    for number in range(jobs):
        with _gc_paused():
            ends, drawn = draw(stragglers, number, plan)
            job, elapsed = play(plan, chosen, ends)
            del ends
        arrived = free if arrivals is None else arrivals[number]
        waited = max(free - arrived, 0.0)
        free = arrived + waited + elapsed
        records.append(
            template.record(
                job=number,
                arrived=arrived,
                waited=waited,
                elapsed=elapsed,
                used=job.used,
                drawn=drawn,
                limit=elapsed,
                attempts=tuple(job.attempts),
            )
        )
    return records


def _choose_code(
    code: object, n: int, k: int | None, chunks: int, backup: object, tolerate: int | None, parts: int | None
) -> Code:
    """The code that a cluster would use for these arguments of `simulate`."""
    if k is not None:
        if tolerate is not None or parts is not None:
            raise ValueError("tolerate= and parts= go with no k. A given k tolerates n−k lost workers.")
        return layout(code, n, k, chunks)
    n = checked_int("the number of workers", n)
    if parts is None:
        return adaptive_code(code, n, default_tolerate(n) if tolerate is None else tolerate, chunks, backup)
    if (code, chunks, backup) != (None, 1, None):
        raise ValueError("a sum over parts= takes no code=, chunks= or backup=")
    tolerate = checked_int("tolerate", min(1, n - 1) if tolerate is None else tolerate, 0, n - 1)
    return ReplicatedParts(n, n - tolerate, parts=checked_int("parts", parts, 1, MAX_TASKS), hosts=("",) * n)
