"""The race of the workloads that take sums: with spare copies, against waiting for every worker."""

import sys

import common
import numpy as np


def race(args, source, solve, warm_up=lambda data: data.sum(len)):
    """Times `solve(data)` both ways under the same draws, and returns both answers by name."""
    n = args.workers
    if args.k and args.k > n:
        raise ValueError(f"--k must be at most --workers, which is {n}")
    tolerate = n - args.k if args.k else min(2, n - 1)
    answers, times = {}, {}
    with common.start(args) as cluster:
        with cluster.scatter(source, name="warm-up") as data:  # or the first would pay for everyone's imports
            warm_up(data)
        cluster.stragglers = common.stragglers(args)
        for name, spare in {f"tolerate={tolerate}": tolerate, "waiting for all": 0}.items():
            with common.timed(times, name), cluster.scatter(source, tolerate=spare, name="workload") as data:
                answers[name] = solve(data)
    common.compare(*times.values())
    if not np.array_equal(*answers.values()):
        sys.exit("error: wrong answer. The two runs differ, though the same sums were asked for.")
    print("The same bits came from both runs.")
    return answers
