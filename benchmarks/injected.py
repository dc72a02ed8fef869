"""Twelve workers: our overhead above the drawn limit, chunks, no k, hedged coding, and the whole of `encode`."""

import timeit

import numpy as np
from rows import at_most, show

import coded_exec as ce

RNG = np.random.default_rng(0)
MATRIX, X = RNG.standard_normal((144, 100)), RNG.standard_normal(100)


def race(cluster, stragglers, jobs, **strategies):
    """Each strategy's records. They take turns job by job, on the same luck, and every result is checked."""
    matrices = {name: cluster.encode(MATRIX, **options) for name, options in strategies.items()}
    cluster.stragglers, expected = stragglers, MATRIX @ X
    records = {name: [] for name in strategies}
    for _ in range(jobs):
        for name, matrix in matrices.items():
            result = matrix.run(X)
            assert np.allclose(result.value, expected)
            records[name].append(result.record)
    return records


def mean(records, field="elapsed"):
    return np.mean([getattr(record, field) for record in records])


def overhead(cluster):
    stragglers = ce.Stragglers.custom(lambda job, n, size, rng: 0.02 * (1 + rng.exponential(size=n)))
    for k, records in race(
        cluster, stragglers, 100, **{str(k): {"k": k} for k in (1, 2, 3, 4, 6, 9, 12)}
    ).items():
        case = f"injected 20 ms × (1 + Exp(1)), k = {k}, mean"
        yield at_most(case, mean(records), mean(records, "limit"), "the drawn limit", 1.04)


def chunks(cluster):
    stragglers = ce.Stragglers(ce.ServiceModel(ce.Pareto(1, 1.5)), unit=0.02)
    runs = race(cluster, stragglers, 200, plain={"k": 9}, chunked={"k": 9, "chunks": 4}, adaptive={})
    yield at_most(
        "4 chunks, (12,9), Pareto(1, 1.5), mean", mean(runs["chunked"]), mean(runs["plain"]), "plain MDS", 0.8
    )
    yield at_most(
        "no k, 12 workers, Pareto(1, 1.5), mean",
        mean(runs["adaptive"]),
        mean(runs["plain"]),
        "MDS (12,9)",
        0.72,
    )


def unequal(cluster):
    speeds = np.resize([1, 1, 1, 0.5, 0.25], 12)
    stragglers = ce.Stragglers.custom(
        lambda job, n, size, rng: 0.02 * size / np.random.default_rng(job // 30).permutation(speeds)
    )
    runs = race(cluster, stragglers, 120, plain={"k": 9}, adaptive={})
    case = "no k, speeds of 1, 1, 1, 0.5, 0.25 that change places, mean"
    yield at_most(case, mean(runs["adaptive"]), mean(runs["plain"]), "MDS (12,9)", 0.6)


def hedging(cluster):
    stragglers = ce.Stragglers(ce.ServiceModel(ce.BiModal(slow=20, probability=0.02)), unit=0.01)
    hedged = {"k": 9, "backup": ce.Speculative(minimum=0)}
    runs = race(cluster, stragglers, 300, split={"k": 12}, coded={"k": 9}, hedged=hedged)
    tails = {
        name: np.quantile([record.elapsed for record in records], 0.99) for name, records in runs.items()
    }
    case = "hedged (12,9), 2% of tasks 20× slow"
    yield at_most(f"{case}, p99", tails["hedged"], tails["split"], "splitting", 0.5)
    yield at_most(
        f"{case}, busy time",
        mean(runs["hedged"], "busy"),
        mean(runs["coded"], "busy"),
        "coding at once",
        0.85,
    )


def loading(cluster):
    """Unlike algebra.py's figure, this counts the object store and the workers, and BLAS has all cores."""
    matrix, x = RNG.standard_normal((4000, 4000)), RNG.standard_normal(4000)
    calls = lambda: cluster.encode(matrix, 9).close(), lambda: matrix @ x
    laps = [[timeit.timeit(call, number=1) for call in calls] for _ in range(7)]
    yield at_most(
        "`encode` at (12,9), 4,000 × 4,000, until loaded", *np.median(laps, 0), "a plain product", None
    )


def measure():
    with ce.Cluster(12) as cluster:
        for case in (overhead, chunks, unequal, hedging, loading):
            yield from case(cluster)


if __name__ == "__main__":
    show(measure())
