"""Does the planner find the right k when told neither the family of the times nor their scaling?

For each curve of Peng, Soljanin and Whiting's figures at n = 12 with finite variance, it plans from 150 simulated
jobs at k = 12 and 150 at k = 6. A trial passes if the planned k's true expected time is within 5% of the best
divisor's. A k that the true model cannot run, as additive Pareto times cannot a fractional size, is a miss.
Then it times the plan of a trace of a million tasks.

    python experiments/planner.py [--trials 5] [--seed 0]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import coded_exec as ce

N, JOBS = 12, 150


def curves():
    """The models of Figs. 3 to 9, 11, 12, 14, 15, 17 and 18, each once."""
    pairs = [(10, 0), (10, 1), (5, 5), (1, 10), (0, 10)]
    cases = [(ce.Exponential(w), "server", d) for d, w in [(1, 0), (1, 5), (1, 10), (0, 1), (5, 1), (10, 1)]]
    cases += [(ce.Exponential(w), scaling, d) for scaling in ("data", "additive") for d, w in pairs]
    for scaling, delta in ("server", 0), ("data", 5), ("additive", 0):
        cases += [(ce.Pareto(1, alpha), scaling, delta) for alpha in (3, 5)]
    cases += [(ce.Pareto(5, 3), "data", delta) for delta in (0.1, 0.5, 5, 10)]
    for scaling, delta, chances, chance, slows in [
        ("server", 0, (0.005, 0.2, 0.4, 0.6, 0.8, 0.9), 0.6, (2, 5, 10, 15)),
        ("data", 5, (0.05, 0.2, 0.5, 0.6, 0.9), 0.6, (2, 10, 30, 60)),
        ("additive", 0, (0.005, 0.2, 0.6, 0.9), 0.4, (2, 5, 10, 20)),
    ]:
        laws = [ce.BiModal(10, p) for p in chances] + [ce.BiModal(slow, chance) for slow in slows]
        cases += [(law, scaling, delta) for law in laws]
    return list(dict.fromkeys(ce.ServiceModel(*case) for case in cases))


def trial(model, seed):
    """The plan, and its true expected time over the best divisor's."""
    records = ce.simulate(model, N, 12, JOBS, 2 * seed) + ce.simulate(model, N, 6, JOBS, 2 * seed + 1)
    plan = ce.plan(records, N, strategies=["mds"])
    if not model.allows(N / plan.k):
        return plan, np.inf
    best = ce.expected_time(model, N, ce.best_k(model, N, divisors_only=True))
    return plan, ce.expected_time(model, N, plan.k) / best


def accuracy(trials, seed):
    passed, named, total = Counter(), Counter(), Counter()
    for number, model in enumerate(curves()):
        case = f"{model.distribution.name}, {model.scaling}"
        for repeat in range(trials):
            plan, ratio = trial(model, (seed * 1000 + repeat) * 1000 + number)
            total[case] += 1
            passed[case] += ratio <= 1.05
            named[case] += plan.scaling == model.scaling
            if ratio > 1.05:
                print(
                    f"miss: {model} got k = {plan.k} as {plan.family}, {plan.scaling}: {ratio:.3f} of the best"
                )
    print(f"\n{'case':24}{'trials':>7}{'within 5%':>11}{'scaling named':>15}")
    for case in total:
        print(f"{case:24}{total[case]:7}{passed[case] / total[case]:11.1%}{named[case] / total[case]:15.1%}")
    share = passed.total() / total.total()
    print(f"{'pooled':24}{total.total():7}{share:11.1%}{named.total() / total.total():15.1%}   (target 95%)")
    return share >= 0.95


def speed(seed):
    rng, tasks = np.random.default_rng(seed), 1_000_000
    rows = np.column_stack([np.arange(tasks), rng.integers(50, size=tasks), 1 + rng.pareto(2.5, tasks)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.csv")
        np.savetxt(path, rows, "%d,%d,%.6f", header="task,worker,seconds", comments="")
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "coded_exec", "plan", path, "--workers", "12"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        took = time.perf_counter() - start
    print(f"\ncoded-exec plan on a million tasks, under each scaling: {took:.1f} s   (target 10 s)")
    return took < 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=5, help="seeded trials for each curve")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    results = accuracy(arguments.trials, arguments.seed), speed(arguments.seed)
    sys.exit(not all(results))
