"""Does the planner find the right k when told neither the family of the times nor their scaling?

For each curve of Peng, Soljanin and Whiting's figures at n = 12 with finite variance, it plans from 150 simulated
jobs at k = 12 and 150 at k = 6. A trial passes if the planned k's true expected time is within 5% of the best
divisor's. A k that the true model cannot run, as additive Pareto times cannot a fractional size, is a miss.

Then it draws clusters of 4 to 16 unequal workers, of the kinds in `KINDS`, and plans for each from 50 jobs at k = n
and 50 at n/2. A trial passes if the planned k's mean, over 20,000 fresh jobs, is within 5% of the best k's.

Then it times the plan of a trace of a million tasks.

    python experiments/planner.py [equal] [unequal] [speed] [--trials 5] [--clusters 210] [--seed 0]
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
        distributions = [ce.BiModal(10, p) for p in chances] + [ce.BiModal(slow, chance) for slow in slows]
        cases += [(distribution, scaling, delta) for distribution in distributions]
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


KINDS = ("one slow", "two speeds", "many speeds", "one fast", "slow links", "wider spread", "some pause")


def unequal_cluster(kind, rng):
    """n, and `times(rng, size, jobs)`, which gives every worker's time in each job."""
    n = int(rng.choice([4, 6, 8, 12, 16]))
    some = rng.permutation(n) < rng.integers(1, n // 2 + 1)
    one, factor = np.arange(n) == rng.integers(n), rng.uniform(1.5, 6)
    speeds = {
        "one slow": np.where(one, factor, 1),
        "two speeds": np.where(some, factor, 1),
        "many speeds": rng.lognormal(0, rng.uniform(0.2, 0.8), n),
        "one fast": np.where(one, 1, factor),
    }.get(kind, np.ones(n))
    spread, heavy, grows = rng.choice([0.02, 0.1, 0.3, 1]), rng.random() < 0.5, rng.random() < 0.6

    def times(rng, size, jobs):
        luck = spread * (2 * rng.pareto(3, (jobs, n)) if heavy else rng.exponential(size=(jobs, n)))
        if kind == "wider spread":
            luck *= np.where(some, 3 * factor, 1)
        seconds = speeds * (size * (1 + luck) if grows else size + luck)
        if kind == "some pause":
            return seconds + some * 2 * factor * (rng.random((jobs, n)) < 0.25)
        return seconds + some * factor * (kind == "slow links")

    return n, times


def unequal_trial(kind, seed):
    """The plan, and its true mean over the best k's. The truth is worked out with NumPy alone."""
    n, times = unequal_cluster(kind, np.random.default_rng(seed))
    stragglers = ce.Stragglers.custom(lambda job, n, size, rng: times(rng, size, 1)[0])
    records = ce.simulate(stragglers, n, n, 50, 2 * seed) + ce.simulate(
        stragglers, n, n // 2, 50, 2 * seed + 1
    )
    plan = ce.plan(records, strategies=["mds"])
    means = [
        np.sort(times(np.random.default_rng(0), n / k, 20_000))[:, k - 1].mean() for k in range(1, n + 1)
    ]
    return plan, means[plan.k - 1] / min(means)


def unequal(clusters, seed):
    ratios = {kind: [] for kind in KINDS}
    for number in range(clusters):
        kind = KINDS[number % len(KINDS)]
        plan, ratio = unequal_trial(kind, seed * 100_000 + number)
        ratios[kind].append(ratio)
        if ratio > 1.05:
            print(
                f"miss: cluster {number} ({kind}) got k = {plan.k} of {plan.workers}: {ratio:.3f} of the best"
            )
    ratios["pooled"] = pooled = np.concatenate(list(ratios.values()))
    print(f"\n{'unequal workers':24}{'trials':>7}{'within 5%':>11}{'worst':>8}")
    for kind, each in ratios.items():
        print(f"{kind:24}{len(each):7}{np.mean(np.less_equal(each, 1.05)):11.1%}{max(each):8.2f}")
    print("(target 95%)")
    return np.mean(pooled <= 1.05) >= 0.95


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
    parser.add_argument("--clusters", type=int, default=210, help="clusters of unequal workers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("parts", nargs="*", help="some of equal, unequal and speed [default: all]")
    arguments = parser.parse_args()
    parts = {
        "equal": lambda: accuracy(arguments.trials, arguments.seed),
        "unequal": lambda: unequal(max(arguments.clusters, len(KINDS)), arguments.seed),
        "speed": lambda: speed(arguments.seed),
    }
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    results = [parts[name]() for name in arguments.parts or parts]
    sys.exit(not all(results))
