"""20,000 checked jobs at (12,8) under seeded kills and pauses. Usage: soak.py [direct|ray] [SEED]"""

import contextlib
import random
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
from rows import duration, show

import coded_exec as ce

JOBS, N, K = 20_000, 12, 8
RNG = np.random.default_rng(0)
MATRIX = RNG.standard_normal((240, 200))


def signal(pid, action):
    with contextlib.suppress(psutil.NoSuchProcess):
        getattr(psutil.Process(pid), action)()


def soak(cluster, luck):
    coded, norms, driver = cluster.encode(MATRIX, K), np.linalg.norm(MATRIX, axis=1), psutil.Process()
    kills = pauses = wrong = hung = slowest = 0
    for job in range(JOBS):
        chance = luck.random()
        if chance < 0.002:  # one time in ten, more die together than the code can spare
            for worker in luck.sample(cluster.workers, N - K + 1 if chance < 0.0002 else 1):
                kills += worker.state == "up"
                if worker.state == "up":
                    signal(worker.pid, "kill")
        elif chance < 0.012:
            pid, pauses = luck.choice(cluster.workers).pid, pauses + 1
            signal(pid, "suspend")
            threading.Timer(luck.uniform(0.01, 0.5), signal, [pid, "resume"]).start()
        x = RNG.standard_normal(200)
        try:
            result = coded.run(x, timeout=60)
        except ce.JobTimeout:
            hung += 1
            continue
        wrong += not (abs(result.value - MATRIX @ x) <= 1e-11 * norms * np.linalg.norm(x)).all()
        slowest = max(slowest, result.record.elapsed)
        if job == 10_999:  # by now `cluster.records` is full
            early = driver.memory_info().rss
    growth = driver.memory_info().rss / early - 1
    case = f"soak, {JOBS:,} jobs, {kills} kills, {pauses} pauses"
    yield case, f"{wrong} wrong, {hung} hung, the slowest {duration(slowest)}", "none", not wrong and not hung
    yield case, f"driver memory {growth:+.1%} once `cluster.records` is full", "≤ 10%", growth <= 0.1


def resumption(cluster):
    """After 2,000 jobs without it, a paused worker is resumed under a job that cannot end without it."""
    while any(worker.state != "up" for worker in cluster.workers):
        time.sleep(0.1)
    coded, x, pid = cluster.encode(MATRIX, N - 1), MATRIX[0], cluster.workers[0].pid
    signal(pid, "suspend")
    try:
        for _ in range(2000):
            coded @ x
        cluster.stragglers = ce.Stragglers.fixed({1: 999})
        newest = coded.submit(x)
        time.sleep(0.2)
    finally:
        resumed = time.perf_counter()
        signal(pid, "resume")
    value, taken = newest.result().value, time.perf_counter() - resumed
    assert np.allclose(value, MATRIX @ x)
    yield (
        "a worker resumed after 2,000 jobs",
        f"serves the newest in {duration(taken)}",
        "≤ 100 ms",
        taken <= 0.1,
    )


def measure(transport="direct", seed=0):
    with tempfile.NamedTemporaryFile() as log, ce.Cluster(N, transport=transport, log=log.name) as cluster:
        yield from soak(cluster, random.Random(int(seed)))
        yield from resumption(cluster)


if __name__ == "__main__":
    rows = list(measure(*sys.argv[1:]))
    show(rows)
    sys.exit(not all(met for *_, met in rows))
