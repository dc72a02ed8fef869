"""Sums over resident parts, against Ray actors that are all waited for. Usage: sums.py [CASE...]"""

import pickle
import sys
import time
import tracemalloc
from itertools import pairwise
from statistics import mean, median

import numpy as np
import psutil
import timing
from pauses import pausing
from peers import Field, injecting
from rows import at_most, faster, show
from sum_peers import Actors, Compiled, Cyclic, Scattered

import coded_exec as ce

RNG = np.random.default_rng(0)


def gradient(part, w):
    return part.T @ (part @ w)


def outer(part, w):
    """As large as w, for next to no data: each row of the part is one number."""
    return part.sum() * w


def load(field, parts, function, names=None):
    field.expected = lambda w: sum(function(part, w) for part in parts)
    for name in names or field.peers:
        with field.turn(name) as peer:
            peer.load(parts, function)


def twelve():
    with ce.Cluster(12) as cluster, Field() as field:
        field.add("ours", Scattered, cluster, 1)
        field.add("actors", Actors, 12)
        field.add("compiled", Compiled, 12)
        parts, w = list(RNG.standard_normal((48, 1, 100))), RNG.standard_normal(100)
        load(field, parts, gradient)
        times = field.race(w, lambda name: 30 if name == "actors" else 100, 7)
        ours, actors, compiled = map(median, times.values())
        yield faster("a near-empty step, 12 workers", ours, actors, "Ray actors", 6)
        yield faster("a near-empty step, 12 workers", ours, compiled, "Ray Compiled Graphs", 2)

        field.add("two spare", Scattered, cluster, 2)
        field.add("cyclic", Cyclic, 12)
        load(field, parts, gradient, ["two spare", "cyclic"])
        stragglers, jobs = ce.Stragglers(ce.ServiceModel(ce.Exponential(1), delta=1), unit=0.02), 60
        delays = [record.drawn for record in ce.simulate(stragglers, 12, 12, jobs)]
        times = field.race(
            w, jobs, 1, ["two spare", "actors", "cyclic"], injecting(cluster, stragglers), delays
        )
        ours, actors, cyclic = map(mean, times.values())
        case = "injected 20 ms × (1 + Exp(1)), 12 workers, `tolerate=2`, mean"
        yield at_most(case, ours, actors, "actors that wait for all", 0.8)
        yield at_most(case, ours, cyclic, "the cyclic gradient code with one spare", 0.55)

        with field.turn("ours") as peer:
            cluster.stragglers = ce.Stragglers.fixed(dict.fromkeys(range(12), 0.02))
            quiet = median(peer.times(w, 40)[0])
            psutil.Process(peer.pids[5]).suspend()
            stopped = median(peer.times(w, 40)[0])
        yield at_most(
            "steady injected 20 ms, one of 12 workers stopped", stopped, quiet, "the quiet time", 1.4
        )


def four():
    with ce.Cluster(4) as cluster, Field() as field:
        field.add("ours", Scattered, cluster, 1)
        field.add("actors", Actors, 4)
        field.add("whole", Actors, 4, True)
        matrix, w = RNG.standard_normal((16_000, 1000)) / 100, RNG.standard_normal(1000)
        load(field, np.array_split(matrix, 16), gradient)
        ours, actors = map(median, field.race(w, 40, 7, ["ours", "actors"]).values())
        yield at_most("a real gradient, 4 workers, quiet", ours, actors, "Ray actors", 1)
        times = field.race(w, 120, 4, ["ours", "actors"], pausing)
        ours, actors = (np.quantile(taken, 0.99) for taken in times.values())
        yield faster("a real gradient, random 100 ms pauses, p99", ours, actors, "Ray actors", 3)

        load(field, list(RNG.standard_normal((16, 1))), outer)
        ours, actors, whole = map(median, field.race(RNG.standard_normal(1_000_000), 12, 7).values())
        yield at_most("w and the gradient of 8 MB each", ours, actors, "actors that hold the same parts", 1)
        yield at_most("w and the gradient of 8 MB each", ours, whole, "actors that hold whole shares", None)

        with field.turn("ours"):
            tall, x = RNG.standard_normal((200_000, 200)), RNG.standard_normal(200)
            G, A = cluster.scatter(tall).gram(), cluster.encode(tall, 4, transpose=True)
            ways = lambda: G @ x, lambda: A.T @ (A @ x), lambda: tall.T @ (tall @ x)
            np.testing.assert_allclose(ways[0](), ways[2](), atol=1e-6)
            laps = [[timed(way) for way in ways] for _ in range(7)]
        ours, coded, here = np.median(laps, axis=0)
        yield at_most("`gram()`, 200,000 × 200", ours, coded, "`A.T @ (A @ x)` at (4,4)", 0.7)
        yield at_most("`gram()`, 200,000 × 200", ours, here, "the same in NumPy", None)


def one(part):
    return 1


def late():
    """Worker 0 never answers, so the others compute each of its parts in a task of its own."""
    with ce.Cluster(4) as cluster:
        scattered = {parts: cluster.scatter(list(range(parts))) for parts in (1000, 10_000, 100_000)}
        cluster.stragglers = ce.Stragglers.fixed({0: 1e9})
        times = {parts: [] for parts in scattered}
        for _ in range(5):
            for parts, data in scattered.items():
                start = time.perf_counter()
                assert data.sum(one) == parts
                times[parts].append(time.perf_counter() - start)
        for few, many in pairwise(times):
            case = f"a sum of {many:,} parts, one of 4 workers late"
            yield at_most(case, median(times[many]), median(times[few]), f"one of {few:,}", 13)
        pickled = pickle.dumps(cluster.records)  # a copy shows their size, since tracing would slow the jobs
    tracemalloc.start()
    records = pickle.loads(pickled)
    size = tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()
    yield (
        "`cluster.records` after those sums",
        f"{size:.0f} MB in {len(records)} records",
        "< 100 MB",
        size < 100,
    )


def timed(call, repeats=8):
    time.sleep(0.15)  # NumPy's threads spin for a while after their last product
    return median(timing.times(call, repeats))


def measure(*names):
    for case in twelve, four, late:
        if not names or case.__name__ in names:
            yield from case()


if __name__ == "__main__":
    show(measure(*sys.argv[1:]))
