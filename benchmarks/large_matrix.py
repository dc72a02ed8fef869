"""A matrix in row parts, at 400 MB and at 4 GB: the driver's memory, and how time and total memory grow.

The parts are .npy files, and then Parquet files that are encoded with their transpose. To run one of the two, give
`npy` or `parquet`. It needs 4 GB in the temporary folder and 20 GB of memory, and runs on Linux.
"""

import contextlib
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from rows import show

import coded_exec as ce

N, K = 12, 9
PART = (2500, 2000)  # 40 MB
SMALL, LARGE = 10, 100  # parts
KINDS = "npy", "parquet"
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


def cost(paths, x, expected, transpose):
    """Each size has a Ray of its own, so that neither reuses the other's pages.

    `expected` has each part's P·x and, for the transpose, Pᵀ·P·x.
    """
    forward, back = np.concatenate([each for each, _ in expected]), sum(each for _, each in expected)
    with ce.Cluster(N) as cluster:
        cluster.encode([paths[0]], K).close()  # starts the tasks' processes, which would flatter the growth
        cluster.stragglers = ce.Stragglers.fixed(dict.fromkeys(range(N - K), 60))  # so all parity is used
        with watched() as samples:
            began = time.perf_counter()
            A = cluster.encode(paths, K, transpose=transpose)
            encoding = time.perf_counter() - began
            pairs = [(A @ x, forward), *([(forward @ A, back)] if transpose else [])]
            error = max(np.linalg.norm(found - true) / np.linalg.norm(true) for found, true in pairs)
        product = np.median([A.run(x).record.elapsed for _ in range(9)])
    return Cost(encoding, product, *(np.max(samples, axis=0) - samples[0]), error)


def linear(case, small, large, unit):
    limit = SLACK * LARGE / SMALL
    measured = f"{small:,.3g} to {large:,.3g} {unit}: {large / small:.1f}×"
    return f"{case}, 400 MB to 4 GB", measured, f"≤ {limit:g}×", bool(large <= limit * small)


def save(path, part):
    if path.suffix == ".npy":
        np.save(path, part)
    else:
        columns = {f"c{index}": column for index, column in enumerate(np.ascontiguousarray(part.T))}
        pq.write_table(pa.table(columns), path, use_dictionary=False)


def rows_for(kind):
    rng, transpose = np.random.default_rng(0), kind == "parquet"
    x, expected = rng.standard_normal(PART[1]), []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.{kind}") for index in range(LARGE)]
        for path in paths:
            save(path, part := rng.random(PART) - 0.5)
            expected.append((part @ x, part @ x @ part))
        small, large = (cost(paths[:count], x, expected[:count], transpose) for count in (SMALL, LARGE))
    error, name = max(small.error, large.error), "Parquet with the transpose" if transpose else ".npy"
    rows = [
        ("the driver's growth, 4 GB", f"{large.driver / 1e6:.0f} MB", "< 200 MB", bool(large.driver < 200e6)),
        linear("encoding time", small.encoding, large.encoding, "s"),
        linear("a product's time", small.product, large.product, "s"),
        linear("total memory", small.total / 1e9, large.total / 1e9, "GB"),
        ("relative error against NumPy", f"{error:.1e}", "≤ 1e-10", bool(error <= 1e-10)),
    ]
    return [(f"{name}: {case}", *rest) for case, *rest in rows]


def measure(kinds=KINDS):
    """(case, measured, target, whether it is met) for each comparison."""
    return [row for kind in kinds for row in rows_for(kind)]


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(KINDS):
        sys.exit(f"usage: large_matrix.py [{' | '.join(KINDS)}]")
    show(measure(sys.argv[1:] or KINDS))
