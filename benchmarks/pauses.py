"""A 20,000 × 2,000 product on four workers, with real pauses and without. Nothing is injected.

Usage: pauses.py [CASE...]
"""

import contextlib
import random
import sys
import threading

import numpy as np
import psutil
from peers import MPI, Coded, Field, NumPy, Ray
from rows import at_most, faster, show

import coded_exec as ce


@contextlib.contextmanager
def pausing(peer, lap):
    """Stops one random worker for 100 ms, after gaps that average 200 ms. A lap's pauses are the same for all."""
    luck, over = random.Random(lap), threading.Event()

    def pause():
        while not over.wait(luck.expovariate(1 / 0.2)):
            worker = psutil.Process(luck.choice(peer.pids))
            worker.suspend()
            over.wait(0.1)
            worker.resume()

    thread = threading.Thread(target=pause)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def no_k_when_quiet(pairs=10, jobs=120):
    """The two of a pair take turns job by job, since their difference is smaller than the machine's drift."""
    rng = np.random.default_rng(0)
    matrix, x = rng.standard_normal((18_000, 2000)), rng.standard_normal(2000)
    with ce.Cluster(4) as cluster:
        matrices = cluster.encode(matrix), cluster.encode(matrix, 4)
        for encoded in matrices:
            np.testing.assert_allclose([encoded @ x for _ in range(20)][-1], matrix @ x, atol=1e-7)
        records = [[encoded.run(x).record for encoded in matrices] for _ in range(pairs * jobs)]
    for name, label in ("response", "time"), ("busy", "busy time"):
        times = np.array([[getattr(record, name) for record in turn] for turn in records])
        means = times.reshape(pairs, jobs, 2).mean(axis=1)
        ratio, theirs = np.median(means[:, 0] / means[:, 1]), np.median(means[:, 1])
        case = f"no stragglers, 18,000 × 2,000, no k, mean {label}, median of {pairs} pairs"
        yield at_most(case, ratio * theirs, theirs, "(4,4)", 1.03)


def against_peers():
    rng = np.random.default_rng(0)
    with ce.Cluster(4) as cluster, Field() as field:
        field.add("(4,3)", Coded, cluster, 3)
        field.add("(4,4)", Coded, cluster, 4)
        field.add("no k", Coded, cluster, None)
        field.add("Ray", Ray, 4)
        field.add("MPI", MPI, 4, needs="mpi4py")
        field.add("NumPy", NumPy)
        field.load(rng.standard_normal((20_000, 2000)))
        x = rng.standard_normal(2000)
        times = field.race(x, 150, 5, ["(4,3)", "no k", "(4,4)", "Ray", "MPI"], pausing)
        tails = {name: np.quantile(taken, 0.99) for name, taken in times.items()}
        yield faster("random 100 ms pauses, no k, p99", tails["no k"], tails["(4,4)"], "(4,4)", 4.5)
        for name in list(tails)[3:]:
            yield faster(
                "random 100 ms pauses, (4,3), p99", tails["(4,3)"], tails[name], f"uncoded {name}", 3
            )
        quiet = {name: np.median(taken) for name, taken in field.race(x, 30, 9).items()}
        for name, target in ("MPI", 1.1), ("Ray", None), ("NumPy", None):
            if name in quiet:
                yield at_most("no stragglers, (4,4)", quiet["(4,4)"], quiet[name], name, target)
        yield at_most("no stragglers, (4,3)", quiet["(4,3)"], quiet["(4,4)"], "(4,4)", None)


def measure(*names):
    for case in against_peers, no_k_when_quiet:
        if not names or case.__name__ in names:
            yield from case()


if __name__ == "__main__":
    show(measure(*sys.argv[1:]))
