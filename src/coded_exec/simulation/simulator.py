"""Drives the cluster's own state machine on a virtual clock."""

from heapq import heapify, heappop
from typing import Any

import numpy as np

from ..codes.layout import Layout, LinearCode, layout
from ..errors import real, whole
from ..models.distributions import Floats
from ..models.service import ServiceModel
from ..models.stragglers import Stragglers
from ..records import Record
from ..scheduling.job import Job
from ..scheduling.policies import Immediately, Policy, policy

MOST_TASKS = 50_000_000  # each keeps an attempt of about 130 bytes


def play(plan: Layout, backup: Policy, times: list[list[float]]) -> tuple[Job, float]:
    """The finished job and its time, if task i ends chunk j exactly `times[i][j]` after it starts."""
    job = Job(plan, backup, ("",) * plan.n)
    events: list[tuple[float, int, int]] = []
    now, actions = 0.0, job.begin()
    while job.outcome is None:
        if actions.start:
            events += [
                (now + time, task, chunk) for task in actions.start for chunk, time in enumerate(times[task])
            ]
            heapify(events)
        if events[0][0] <= job.alarm:
            now, task, chunk = heappop(events)
            actions = job.result(task, chunk, now)
        else:
            now = max(now, job.alarm)
            actions = job.tick(now)
    return job, now


def limit(plan: Layout, backup: Policy, times: Floats) -> float:
    """When a job would end on these draws with no overhead."""
    if plan.mds and isinstance(backup, Immediately):
        return sorted(times.ravel().tolist())[plan.k * plan.chunks - 1]
    return play(plan, backup, times.tolist())[1]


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
        times = stragglers.times(number, plan.n, plan.size, plan.chunks).tolist()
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
                drawn=tuple([row[-1] for row in times]),
                limit=elapsed,
                attempts=tuple(job.attempts),
                **same,
            )
        )
    return records
