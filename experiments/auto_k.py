"""How close k="auto" comes to the best fixed k on a real cluster. Usage: auto_k.py [--address A] [--jobs N]

Every k from 1 to 12 is measured on the same draws, which are not those that the probe saw.
"""

import argparse
import sys

import numpy as np

import coded_exec as ce

WORKERS = 12
CASES = {
    "exponential, server": (ce.ServiceModel(ce.Exponential(5), "server", delta=1), 0.004),
    "exponential, data": (ce.ServiceModel(ce.Exponential(5), "data", delta=5), 0.0015),
    "Pareto, data": (ce.ServiceModel(ce.Pareto(1, 5), "data", delta=5), 0.004),
}


def mean_time(coded, matrix, jobs):
    results = [coded.run(x) for x in matrix[np.arange(jobs) % len(matrix)]]
    assert np.allclose([result.value for result in results], matrix[np.arange(jobs) % len(matrix)] @ matrix.T)
    return np.mean([result.record.elapsed for result in results])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", help="a running Ray: auto or host:port")
    parser.add_argument("--jobs", type=int, default=60, help="for each k")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    matrix, close = np.random.default_rng(0).standard_normal((120, 50)), True
    with ce.Cluster(WORKERS, address=options.address) as cluster:
        for name, (model, unit) in CASES.items():
            cluster.stragglers = ce.Stragglers(model, unit, 2 * options.seed)
            with cluster.encode(matrix, "auto", tolerate=0) as coded:
                chosen = coded.k
            cluster.stragglers = ce.Stragglers(model, unit, 2 * options.seed + 1)
            means = {
                k: mean_time(cluster.encode(matrix, k), matrix, options.jobs) for k in range(1, WORKERS + 1)
            }
            best = min(means, key=means.get)
            close &= means[chosen] <= 1.1 * means[best]
            print(
                f"{name}: auto chose k = {chosen} ({means[chosen] * 1e3:.1f} ms), the best is k = {best} "
                f"({means[best] * 1e3:.1f} ms): {means[chosen] / means[best] - 1:+.1%}",
                flush=True,
            )
    print(f"Within 10% in every case: {'holds' if close else 'DOES NOT HOLD'}")
    return not close


if __name__ == "__main__":
    sys.exit(main())
