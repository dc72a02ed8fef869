"""Whether a change has slowed small jobs, on which overhead shows most, or jobs with large values.

    python benchmarks/against_commit.py COMMIT [TARGET] [WORD ...]

This checkout and that commit each get a driver, and both drivers join one Ray. They take turns, and each row is the
median ratio of the pairs. Start-up luck, such as where each process's memory lies, moves a ratio by a few percent, so
the drivers are started afresh many times. With words, only the cases whose names have one of them are run.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from rows import duration, show
from timing import times

ROOT = Path(__file__).resolve().parents[1]
STARTS, PAIRS = 15, 4  # pairs for each start
WORKERS = 4


def typical(job, count):
    return median(times(job, count))


def look_up(table, item):
    """Reads from all over the table, and takes 1 ms."""
    until = time.perf_counter() + 0.001
    total = table[item::100_003].sum()
    while time.perf_counter() < until:
        pass
    return total


def first_row(part, x):
    return part[0] @ x


def scaled(part, w):
    return part[0, 0] * w


def source_in_use(_):
    import coded_exec

    return coded_exec.__file__


def serve():
    """A driver. It answers each case's name on its standard input with that case's seconds."""
    import ray

    import coded_exec as ce

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints too
    # Workers get their environment from Ray's node, so they must be told which of the two sources to run.
    source = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}}
    # Without an address, a driver that was started by hand would start a Ray that listens on the network.
    ray.init(os.environ["RAY_ADDRESS"], logging_level="ERROR", runtime_env=source)
    rng = np.random.default_rng(0)
    matrix, x = rng.standard_normal((4 * WORKERS, 1000)), rng.standard_normal(1000)
    with (
        tempfile.NamedTemporaryFile() as log,
        ce.Cluster(WORKERS, log=log.name) as cluster,
        ce.Executor(2) as pool,
    ):
        coded, data = cluster.encode(matrix[:WORKERS], WORKERS), cluster.scatter(matrix)
        sources = {ce.__file__, *data.map(source_in_use), *pool.map(source_in_use, range(4))}
        assert sources == {f"{os.environ['PYTHONPATH']}/coded_exec/__init__.py"}, sources
        w, wide = (
            rng.standard_normal(1_000_000),
            cluster.encode(rng.standard_normal((WORKERS, 1_000_000)), WORKERS),
        )
        holding = partial(look_up, rng.standard_normal(6_250_000))
        cases = {
            "a near-empty product": lambda: typical(lambda: coded @ x, 300),
            "a near-empty sum": lambda: typical(lambda: data.sum(first_row, x), 200),
            "a near-empty sum of a new lambda": lambda: typical(
                lambda: data.sum(lambda part, x: part[0] @ x, x), 200
            ),
            "a product with an x of 8 MB": lambda: typical(lambda: wide @ w, 20),
            "a sum whose argument and result have 8 MB": lambda: typical(lambda: data.sum(scaled, w), 5),
            "100,000 trivial items through `map`": lambda: typical(
                lambda: list(pool.map(abs, range(100_000))), 1
            ),
            "1,000 items of 1 ms through a `partial` that holds 50 MB": lambda: typical(
                lambda: list(pool.map(holding, range(1000))), 1
            ),
        }
        print(*cases, sep="\t", file=answers)
        for line in sys.stdin:
            print(cases[line.rstrip("\n")](), file=answers)


def start_driver(nodes, source):
    command, environment = [sys.executable, __file__], nodes.environment | {"PYTHONPATH": str(source)}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )


def ask(driver, case):
    print(case, file=driver.stdin, flush=True)
    return float(driver.stdout.readline())


def measure(commit, target, words):
    sys.path.insert(0, str(ROOT / "tests"))
    from nodes import loopback_nodes

    pairs = {}
    with tempfile.TemporaryDirectory() as folder, loopback_nodes(4, store=2_000_000_000) as nodes:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for _ in range(STARTS):
            with (
                start_driver(nodes, ROOT / "src") as ours,
                start_driver(nodes, Path(folder, "src")) as theirs,
            ):
                cases, _ = (driver.stdout.readline().rstrip("\n").split("\t") for driver in (ours, theirs))
                for case in (case for case in cases if any(word in case for word in words or [""])):
                    ask(ours, case), ask(theirs, case)  # to warm up
                    for turn in range(PAIRS):
                        order = (ours, theirs) if turn % 2 else (theirs, ours)
                        times = {driver: ask(driver, case) for driver in order}
                        pairs.setdefault(case, []).append((times[ours], times[theirs]))
    for case, times in pairs.items():
        ratio = median(now / before for now, before in times)
        now, before = (duration(median(side)) for side in zip(*times, strict=True))
        yield case, f"{ratio:.3f}× {commit} ({now} against {before})", f"≤ {target:g}×", ratio <= target


if __name__ == "__main__":
    if sys.argv[1:]:
        show(measure(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 1.03, sys.argv[3:]))
    elif sys.stdin.isatty():
        sys.exit(__doc__)
    else:
        serve()
