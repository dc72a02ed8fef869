"""What it costs a sum that its function captures a lot, and takes turns with another."""

import time
from statistics import median

import numpy as np
from rows import at_most, show

import coded_exec as ce


def scorer(table):
    return lambda part: table[part]


def seconds(data, functions):
    began = time.perf_counter()
    for function in functions * 5:
        data.sum(function)
    return (time.perf_counter() - began) / (5 * len(functions))


def measure():
    one, other = (scorer(table) for table in np.random.default_rng(0).standard_normal((2, 2_500_000)))
    with ce.Cluster(4) as cluster:
        data = cluster.scatter(list(range(16)))
        pairs = [(seconds(data, [one, other]), seconds(data, [one, one])) for _ in range(11)][1:]
    in_turn, alone = map(median, zip(*pairs, strict=True))
    yield at_most("two sum functions in turn, each capturing 20 MB", in_turn, alone, "one alone", 1.1)


if __name__ == "__main__":
    show(measure())
