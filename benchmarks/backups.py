"""`map` against plain Ray tasks: 100 tasks of 0.2 s, 12 at a time, of which two hang for 30 s on their first try."""

import os
import tempfile
import time

import ray
from rows import faster, show

import coded_exec as ce

ITEMS, AT_ONCE = range(100), 12


def timed(mapper, hanging=(17, 71)):
    with tempfile.TemporaryDirectory() as folder:

        def task(item):
            marker = os.path.join(folder, str(item))
            first = not os.path.exists(marker)
            open(marker, "w").close()
            time.sleep(30 if first and item in hanging else 0.2)
            return item * item

        start = time.perf_counter()
        assert mapper(task, ITEMS) == [item * item for item in ITEMS]
        return time.perf_counter() - start


def plain(function, items):
    remote = ray.remote(num_cpus=0)(function)
    calls, running = [], []
    for item in items:
        if len(running) == AT_ONCE:
            _, running = ray.wait(running)
        calls.append(remote.remote(item))
        running.append(calls[-1])
    return ray.get(calls)


def measure():
    with ce.Cluster(AT_ONCE) as cluster:
        cold, _, warm = timed(cluster.map), timed(cluster.map, hanging=()), timed(cluster.map)
        timed(plain, hanging=())
        theirs = timed(plain)
        yield faster("`map`, 2 of 100 tasks hang, first call", cold, theirs, "warm Ray tasks", 8)
        yield faster("`map`, 2 of 100 tasks hang, processes warm", warm, theirs, "warm Ray tasks", 8)


if __name__ == "__main__":
    show(measure())
