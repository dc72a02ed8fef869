"""A matrix in row parts, at 400 MB and at 4 GB: the driver's memory, and how time and total memory grow.

It needs 4 GB in the temporary folder and 8 GB of memory, and runs on Linux.
"""

import contextlib
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from rows import show

import coded_exec as ce

N, K = 12, 9
PART = (2500, 2000)  # 40 MB
SMALL, LARGE = 10, 100  # parts
SLACK = 1.3  # growth counts as linear up to this factor


class Cost(NamedTuple):
    encoding: float
    product: float
    driver: float  # the peak growth in bytes
    total: float
    error: float


def memory():
    """Bytes in use by the driver, and by it and all of Ray: private pages and the object store's.

    Pages of the mapped parts are left out of the total, since they are the file cache, which the system frees.
    """
    driver, total = psutil.Process(), psutil.virtual_memory().shared
    for process in (driver, *driver.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            held = process.memory_info()
            total += held.rss - held.shared
    return driver.memory_info().rss, total


@contextlib.contextmanager
def watched():
    samples, over = [memory()], threading.Event()

    def watch():
        while not over.wait(0.1):
            samples.append(memory())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        over.set()
        thread.join()
        samples.append(memory())


def cost(paths, x, expected):
    """Each size has a Ray of its own, so that neither reuses the other's pages."""
    with ce.Cluster(N) as cluster:
        cluster.encode([paths[0]], K).close()  # starts the tasks' processes, which would flatter the growth
        cluster.stragglers = ce.Stragglers.fixed(dict.fromkeys(range(N - K), 60))  # so all parity is used
        with watched() as samples:
            began = time.perf_counter()
            A = cluster.encode(paths, K)
            encoding = time.perf_counter() - began
            error = np.linalg.norm(A @ x - expected) / np.linalg.norm(expected)
        product = np.median([A.run(x).record.elapsed for _ in range(9)])
    return Cost(encoding, product, *(np.max(samples, axis=0) - samples[0]), error)


def linear(case, small, large, unit):
    limit = SLACK * LARGE / SMALL
    measured = f"{small:,.3g} to {large:,.3g} {unit}: {large / small:.1f}×"
    return f"{case}, 400 MB to 4 GB", measured, f"≤ {limit:g}×", bool(large <= limit * small)


def measure():
    """(case, measured, target, whether it is met) for each comparison."""
    rng = np.random.default_rng(0)
    x, expected = rng.standard_normal(PART[1]), []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.npy") for index in range(LARGE)]
        for path in paths:
            np.save(path, part := rng.random(PART) - 0.5)
            expected.append(part @ x)
        small, large = (cost(paths[:count], x, np.concatenate(expected[:count])) for count in (SMALL, LARGE))
    error = max(small.error, large.error)
    return [
        ("the driver's growth, 4 GB", f"{large.driver / 1e6:.0f} MB", "< 200 MB", bool(large.driver < 200e6)),
        linear("encoding time", small.encoding, large.encoding, "s"),
        linear("a product's time", small.product, large.product, "s"),
        linear("total memory", small.total / 1e9, large.total / 1e9, "GB"),
        ("relative error against NumPy", f"{error:.1e}", "≤ 1e-10", bool(error <= 1e-10)),
    ]


if __name__ == "__main__":
    show(measure())
