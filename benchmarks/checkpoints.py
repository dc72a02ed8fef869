"""What a checkpoint costs, against no checkpoint and against `joblib.Memory`."""

import logging
import subprocess
import sys
import tempfile
import time
from statistics import median

import joblib
import psutil
from rows import at_most, show

import coded_exec as ce
from coded_exec.backend.session import connection

N, PAIRS = 4, 10


def double(item):
    return 2 * item


def work(item):
    end = time.process_time() + 0.01
    while time.process_time() < end:
        pass
    return item


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def mapped(pool, function, items):
    assert list(pool.map(function, items))[-1] == function(items[-1])


def overhead(folder):
    with ce.Executor(2) as plain, ce.Executor(2, checkpoint=f"{folder}/slow.db") as storing:
        turns = [
            [seconds(mapped, pool, work, range(300)) for pool in (storing, plain)] for _ in range(PAIRS + 1)
        ]
    yield at_most(
        "items of 10 ms, with a checkpoint", *map(median, zip(*turns[1:], strict=True)), "without", 1.05
    )


def rates(folder):
    """Storing includes the last commit. Each turn has a new file, and starts its processes beforehand."""
    count, few, turns = 100_000, 3000, []
    for turn in range(5):
        path, cached = f"{folder}/{turn}.db", joblib.Memory(f"{folder}/{turn}", verbose=0).cache(double)
        with ce.Executor(N, checkpoint=path) as pool:
            mapped(pool, double, range(-5000, 0))
            time.sleep(4)
            stored = seconds(mapped, pool, double, range(count)) + seconds(pool.shutdown)
        with ce.Executor(N, checkpoint=path) as pool:
            reused = seconds(mapped, pool, double, range(count))
        theirs = [few / seconds(list, map(cached, range(few))) for _ in ("stored", "reused")]
        turns.append([count / stored, count / reused, *theirs])
    stored, reused, *theirs = map(median, zip(*turns, strict=True))
    for what, ours, peer in zip(("stored", "reused"), (stored, reused), theirs, strict=True):
        measured = f"{ours / peer:.3g}× `joblib.Memory`'s rate ({ours:,.0f} a second against {peer:,.0f})"
        yield f"trivial items, {what}", measured, "≥ 8×", ours >= 8 * peer


def peak_memory(path, count):
    """Of a process of its own, while it streams."""
    process, peak = psutil.Process(), 0
    with ce.Executor(N, checkpoint=path) as pool:
        for number, result in enumerate(pool.imap(double, (str(item) * 10 for item in range(count)))):
            if number % 1000 == 0:
                assert result == str(number) * 20
                peak = max(peak, process.memory_info().rss)
    return peak


def memory(folder):
    def resumed(count):
        command = [sys.executable, __file__, f"{folder}/{count}.db", str(count)]
        return [int(subprocess.check_output(command)) for _ in ("stores", "resumes")][1]

    small, large = resumed(10**5), resumed(10**6)
    measured = f"{large / small:.3g}× that of 100,000 ({large / 1e6:.0f} MB against {small / 1e6:.0f} MB)"
    yield "the driver's memory, resuming 1,000,000 streamed items", measured, "≤ 1.2×", large <= 1.2 * small


def measure():
    with tempfile.TemporaryDirectory() as folder:
        with connection(None):
            yield from overhead(folder)
            yield from rates(folder)
        yield from memory(folder)


if __name__ == "__main__":
    logging.getLogger("coded_exec").setLevel(logging.ERROR)
    if sys.argv[1:]:
        print(peak_memory(sys.argv[1], int(sys.argv[2])))
    else:
        show(measure())
