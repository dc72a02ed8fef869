"""Users' own values and state in an Executor's batches."""

import ctypes
import os
from concurrent.futures import wait
from functools import partial

import numpy as np
import pytest
from samples_of_values import ODD, spelled
from support import eventually, script

import coded_exec as ce
from coded_exec.executor.partial_results import ResultFile, ResultWriter, reclaim


def test_values_arrive_as_what_they_were(pool):
    back = list(pool.map(lambda value: value, ODD))
    assert spelled(back) == spelled(ODD) and list(map(type, back)) == list(map(type, ODD))


def test_each_batch_gets_its_own_copy_of_a_large_array_while_a_cache_lives_on(pool):
    names = script(
        "import os\n"
        "cache = []\n"
        "def bump(counts, frozen, item):\n"
        "    counts[item] += 1\n"
        "    cache.append(item)\n"
        "    return counts.sum(), frozen.flags.writeable, os.getpid(), len(cache)\n"
    )
    (frozen := np.ones(10**5)).flags.writeable = False
    results = list(pool.map(partial(names["bump"], np.zeros(10**6), frozen), range(20), chunksize=2))
    assert [result[:2] for result in results] == [(1, False), (2, False)] * 10
    assert max(result[3] for result in results) > 2


def test_an_annotation_that_cannot_be_evaluated_is_no_obstacle(pool):
    """Before Python 3.14 it must be quoted. From then on, it is evaluated only when someone asks for it."""
    name = "Missing" if hasattr(lambda: 0, "__annotate__") else "'Missing'"
    names = script(
        "import dataclasses, functools\n"
        "@dataclasses.dataclass\n"
        "class Box:\n"
        f"    size: {name}\n"
        f"    def twice(self) -> {name}: return 2 * self.size\n"
        "@functools.cache\n"
        f"def make(size: {name}) -> Box: return Box(Box(size).twice())\n"
    )
    assert pool.submit(names["make"], 2).result() == names["Box"](4)


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_finished_calls_do_not_wait_for_a_slow_one_and_none_runs_twice(ray_session, tmp_path, holds_the_gil):
    os.mkfifo(gate := tmp_path / "gate")

    def call(number):
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{number}\n")
        if number == 130:
            (ctypes.PyDLL if holds_the_gil else ctypes.CDLL)(None).open(bytes(gate), os.O_RDONLY)
        return 1 / (number - 120)

    with ce.Executor(2, backup=None, log=tmp_path / "log") as pool:
        wait([pool.submit(call, -number) for number in range(1, 1000)])  # It is now known to be quick.
        futures = [pool.submit(call, number) for number in range(400)]
        try:
            eventually(lambda: [n for n, future in enumerate(futures) if not future.done()] == [130], 30)
        finally:
            open(gate, "w").close()
    assert type(futures.pop(120).exception()) is ZeroDivisionError
    assert [future.result() for future in futures] == [1 / (n - 120) for n in range(400) if n != 120]
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(-999, 400))
    records = ce.read_log(tmp_path / "log")
    assert sum(r.k for r in records) == sum(a.size for r in records for a in r.attempts) == 1399


def test_a_reclaim_gives_what_was_written_and_stops_only_its_own_batch():
    writer = ResultWriter()
    assert reclaim(writer.file, 1) == ([], [], 0.0)  # before the batch has begun
    writer.begin(1)
    assert not writer.add(7, False, 0.1)
    writer.begin(2)
    assert writer.add(None, False, 0.1) and writer.add(b"error", True, 0.2)
    assert reclaim(writer.file, 2) == ([None, b"error"], [1], 0.2)
    assert not writer.add(3, False, 0.3)
    writer.begin(3)
    assert not writer.add(bytes(10**6), False, 0.1)
    with pytest.raises(FileNotFoundError):
        reclaim(ResultFile(writer.file.path, "another process's"), 3)
