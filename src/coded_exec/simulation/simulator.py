"""Drives the cluster's own state machine on a virtual clock."""

from typing import Any

import numpy as np

from ..codes.code import Code
from ..codes.layout import LinearCode, layout
from ..errors import real, whole
from ..models.distributions import Floats
from ..models.service import ServiceModel
from ..models.stragglers import Stragglers
from ..records import Record
from ..scheduling.job import Job
from ..scheduling.policies import Immediately, Policy, policy

MOST_TASKS = 50_000_000  # each keeps an attempt of about 130 bytes


def play(plan: Code, backup: Policy, times: Floats) -> tuple[Job, float]:
    """The finished job and its time, if task i ends chunk j exactly `times[i, j]` after it starts."""
    job, chunks = Job(plan, backup, ("",) * plan.n), plan.chunks
    now, actions = 0.0, job.begin()
    # Tasks start in one or two waves, and each costs one sort. A heap of tuples would outgrow the CPU's cache.
    ends = times if len(actions.start) == plan.n else np.full(times.shape, np.inf)
    pieces: list[int] = []
    past = 0
    while job.outcome is None:
        if actions.start:
            if ends is not times:
                ends.put(pieces[:past], np.inf)
                started = np.array(actions.start)
                ends[started] = now + times[started]
            order = ends.argsort(axis=None, kind="stable")
            pieces, due, past = order.tolist(), ends.take(order).tolist(), 0
        if due[past] <= job.alarm:
            now, piece = due[past], pieces[past]
            actions = job.result(piece // chunks, piece % chunks, now)
            past += 1
        else:
            now = max(now, job.alarm)
            actions = job.tick(now)
    return job, now


def limit(plan: Code, backup: Policy, times: Floats) -> float:
    """When a job would end on these draws with no overhead."""
    if plan.mds and isinstance(backup, Immediately):
        return sorted(times.ravel().tolist())[plan.k * plan.chunks - 1]
    return play(plan, backup, times)[1]


def simulate(
    model: ServiceModel | Stragglers,
    n: int,
    k: int,
    jobs: int = 10_000,
    seed: int | None = None,
    *,
    code: str | LinearCode | None = None,
    backup: Policy | None = None,
    chunks: int = 1,
    arrival_rate: float | None = None,
) -> list[Record]:
    """The records of `jobs` jobs on n workers, with no overhead and no Ray.

    Job j gets the draws that job j of a matrix gets on a cluster with the same `Stragglers`. `seed` is 0 for
    a model; given with `Stragglers`, it replaces theirs. With `arrival_rate`, jobs arrive as a Poisson stream
    and queue. Otherwise each arrives as the one before ends.

    >>> from coded_exec import Exponential, ServiceModel, simulate
    >>> records = simulate(ServiceModel(Exponential(mean=1)), n=12, k=6, jobs=2000)
    >>> round(sum(record.elapsed for record in records) / 2000, 1)
    1.3
    """
    plan, chosen, jobs = layout(code, n, k, chunks), policy(backup), whole("jobs", jobs)
    if jobs * plan.n * plan.chunks > MOST_TASKS:
        raise ValueError(
            f"jobs × n × chunks passes the limit of {MOST_TASKS:,}. Simulate fewer jobs at a time."
        )
    stragglers = model if isinstance(model, Stragglers) else Stragglers(model)
    if seed is not None:
        stragglers = stragglers.reseeded(seed)
    arrivals = None
    if arrival_rate is not None:
        gap = 1 / real("arrival_rate", arrival_rate, positive=True)
        stream = np.random.default_rng(np.random.SeedSequence(stragglers.seed, spawn_key=[1]))
        arrivals = stream.exponential(gap, jobs).cumsum().tolist()
    same: dict[str, Any] = {
        "name": "simulation",
        "transport": "simulated",
        "n": plan.n,
        "k": plan.k,
        "chunks": plan.chunks,
        "code": plan.name,
        "generator": plan.generator,
        "policy": chosen.describe(),
        "stragglers": stragglers.description,
        "seed": stragglers.seed,
    }
    records, free = [], 0.0
    for number in range(jobs):
        times = stragglers.times(number, plan.n, plan.size, plan.chunks)
        job, elapsed = play(plan, chosen, times)
        arrived = free if arrivals is None else arrivals[number]
        waited = max(free - arrived, 0.0)
        free = arrived + waited + elapsed
        records.append(
            Record(
                job=number,
                arrived=arrived,
                waited=waited,
                elapsed=elapsed,
                used=job.used,
                drawn=tuple(times[:, -1].tolist()),
                limit=elapsed,
                attempts=tuple(job.attempts),
                **same,
            )
        )
    return records
