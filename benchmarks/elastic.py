"""Machines that come and go, and machines that are unequal.

Usage: elastic.py [CASE...]
"""

import importlib.util
import logging
import sys
import time
from pathlib import Path
from statistics import mean, median

import numpy as np
from rows import at_most, show

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from nodes import join_new_nodes
from timing import times

import coded_exec as ce

RNG = np.random.default_rng(0)
MATRIX, X = RNG.standard_normal((960, 50)), RNG.standard_normal(50)


def both_kinds(cluster):
    data, A = cluster.scatter(MATRIX), cluster.encode(MATRIX)
    return {"a sum": lambda: data.sum(lambda part, x: part[0] @ x, X), "a product with no k": lambda: A @ X}


def moved():
    from coded_exec.codes.replicated import ReplicatedParts

    for n in 8, 16, 64:
        shares = []
        for each_host in 1, 2, 4, n + 1:  # The last is a single host.
            hosts = tuple(str(worker // each_host) for worker in range(n + 1))
            before = ReplicatedParts(n, n - 1, parts=4 * n, hosts=hosts[:n])
            after = before.moved_to(range(n + 1), hosts, 1)
            pairs = zip(after.held, [*before.held, []], strict=True)
            shares.append(sum(len({*now} - {*was}) for now, was in pairs) / (8 * n))
        measured = f"{max(shares):.1%} at most, with 1, 2, 4 or all workers to a host"
        yield (
            f"a sum's copies that move when one worker joins {n}, computed",
            measured,
            "≤ 25%",
            max(shares) <= 0.25,
        )


def resized():
    with ce.Cluster(
        4, stragglers=ce.Stragglers.custom(lambda job, n, size, rng: [0.1 * size] * n)
    ) as cluster:
        jobs = both_kinds(cluster)
        before = {name: median(times(job, 20)) for name, job in jobs.items()}
        cluster.resize(8)
        for name, job in jobs.items():
            case = f"steady injected work, 4 workers resized to 8, {name}"
            yield at_most(case, median(times(job, 20)), before[name], "the time before", 0.6)


def unequal():
    with ce.Cluster(4) as cluster:
        jobs = both_kinds(cluster)
        for share, noise in (0.04, 0), (0.01, 0), (0.04, 0.3):
            for name, job in jobs.items():
                ratios = []
                for slower in 1.5, 2, 3:
                    usual = share * np.array([1, 1, 1, slower])
                    cluster.stragglers = ce.Stragglers.custom(
                        lambda job, n, size, rng, usual=usual, noise=noise: (
                            size * usual * (1 + noise * rng.exponential(size=n))
                        )
                    )
                    ideal = share * (1 + noise) * 4 / (3 + 1 / slower)
                    ratios.append(mean(times(job, 100)) / ideal)
                case = f"shares of {share * 1000:g} ms{' with noise' * bool(noise)}, {name}"
                yield _against_ideal(case, ratios, 1.25 if (share, noise) == (0.04, 0) else 1.45)
        cluster.stragglers, data, victim = None, cluster.scatter(list(range(16))), cluster.workers[3].pid

        def sleep(_, slower):
            import os

            time.sleep(0.01 * (slower if os.getpid() == victim else 1))
            return 1

        ratios = [
            mean(times(lambda slower=slower: data.sum(sleep, slower), 100)) / (0.04 * 4 / (3 + 1 / slower))
            for slower in (1.5, 2, 3)
        ]
        yield _against_ideal("shares of 40 ms, a function that really is slower there", ratios, None)


def _against_ideal(case, ratios, target):
    measured = ", ".join(f"{ratio:.2f}×" for ratio in ratios) + " the ideal"
    case = f"one of four workers 1.5, 2 and 3 times slower: {case}"
    return case, measured, f"≤ {target}×" if target else "", not target or max(ratios) <= target


def on_nodes():
    """A head with no CPUs, and other nodes on loopback. It comes last, since this process stays joined to them."""
    nodes = join_new_nodes({"num_cpus": 0}, environment={"RAY_health_check_period_ms": "300"})
    first, second = nodes.add(2), nodes.add(2)
    steady = ce.Stragglers.custom(lambda job, n, size, rng: [0.1 * size] * n)
    with ce.Cluster(4, stragglers=steady) as cluster:
        step = both_kinds(cluster)["a sum"]
        steps = times(step, 30)
        nodes.drain(first, 30)
        while {worker.node_id for worker in cluster.workers if worker.state == "up"} != {second} or len(
            steps
        ) < 130:
            steps += times(step, 1)
        assert cluster.records[-1].n == 4
    case = "the slowest step of 100 ms injected, while a node with two of four workers drains"
    yield at_most(case, max(steps), median(steps), "the median", 3)
    nodes.kill(first), nodes.kill(second)
    if importlib.util.find_spec("torch"):
        yield training(nodes)


def training(nodes):
    import torch
    import training_task as task

    from coded_exec.torch import DataParallel

    def train(cluster, goes_on):
        model = task.network(64)
        parallel = DataParallel(
            model, cluster.scatter(task.samples(), parts=6), task.loss, batch_size=task.BATCH_SIZE
        )
        optimizer, step = torch.optim.Adam(model.parameters()), 0
        while goes_on(step):
            optimizer.zero_grad()
            parallel.backward(step)
            optimizer.step()
            step += 1
        return step, list(model.parameters())

    _, drained, killed = nodes.add(2), nodes.add(1), nodes.add(1)
    # Each stage begins once jobs run on this many workers.
    stages = [
        (4, lambda: nodes.drain(drained, 30)),
        (3, lambda: nodes.add(3)),
        (6, lambda: nodes.kill(killed)),
        (5, lambda: nodes.add(1)),
        (6, lambda: None),
    ]
    with ce.Cluster((2, 6)) as cluster:

        def disturb(step):
            if step and step % 20 == 0 and cluster.records[-1].n == stages[0][0]:
                stages.pop(0)[1]()
            return bool(stages)

        steps, weights = train(cluster, disturb)
        lost = sum(record.outcome != "done" for record in cluster.records)
        same = all(map(torch.equal, weights, train(cluster, lambda step: step < steps)[1]))
    measured = f"{'the same' if same else 'OTHER'} weights as undisturbed, after {steps:,} steps; {lost} lost"
    return (
        "training through 4, 3, 6, 5 and 6 workers, with a node drained and one killed",
        measured,
        "the same",
        same and not lost,
    )


def measure(names):
    for case in moved, resized, unequal, on_nodes:
        if case.__name__ in names or not names:
            yield from case()


if __name__ == "__main__":
    logging.getLogger("coded_exec").setLevel(logging.ERROR)
    show(measure(sys.argv[1:]))
