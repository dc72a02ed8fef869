"""Users' own values, classes, files and folders, as they cross to a sum's workers and back."""

import collections
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from samples_of_values import ODD, spelled
from support import eventually, kill, on_both_transports, script

import coded_exec as ce


@on_both_transports
def test_parts_arguments_and_results_arrive_as_what_they_were(small):
    with small.scatter([(value,) for value in ODD]) as data:
        for (part,), value in zip(data.map(lambda part: part), ODD, strict=True):
            assert spelled(part) == spelled(value) and type(part) is type(value)
        same = data.map(lambda part, odd: [type(part[0]) is type(value) for value in odd], ODD)
        assert same == [[type(one) is type(other) for other in ODD] for one in ODD]
        assert spelled(data.map(lambda part, odd: odd, ODD)[-1]) == spelled(ODD)


def test_a_class_that_came_through_ray_is_still_the_drivers_own_afterwards(small):
    names = script("RATE = 1\nclass Loan:\n    def interest(self): return RATE")
    (loan,) = small.scatter([ray.put(names["Loan"]())]).map(lambda part: part)
    names["RATE"] = 2
    assert type(loan) is names["Loan"] and loan.interest() == 2


def test_each_part_gets_its_own_copy_of_an_argument(small):
    data = small.scatter(list(range(16)))
    for empty in [], collections.deque(), collections.UserList():
        assert data.sum(lambda part, seen: seen.append(part) or len(seen), empty) == 16


def test_parts_and_arguments_share_the_functions_globals_with_the_drivers_present_values(small):
    names = script(
        "RATE = 1\n"
        "class Loan:\n"
        "    def interest(self): return RATE\n"
        "def ask(part, loan): return part.interest() + loan.interest()\n"
        "def fix(part, loan):\n"
        "    global RATE\n"
        "    RATE = 50\n"
        "    return part.interest() + loan.interest()\n"
    )
    data, loan = small.scatter([names["Loan"]() for _ in range(8)]), names["Loan"]()
    for names["RATE"] in 1, 2, 1:
        assert data.sum(names["ask"], loan) == 16 * names["RATE"]
        assert data.sum(names["fix"], loan) == 800
        assert data.sum(names["ask"], loan) == 16 * names["RATE"]


def test_what_a_function_captures_lives_on_between_other_functions_and_other_data(small):
    names = script(
        "cache = {}\n"
        "class Store:\n"
        "    model = None\n"
        "def builds(part):\n"
        "    missing = (not cache) + (Store.model is None)\n"
        "    cache['model'] = Store.model = 'dear'\n"
        "    return missing\n"
        "def other(part): return Store.model is None and not cache\n"
    )
    first, second = (small.scatter(list(range(4)), tolerate=0) for _ in range(2))
    assert first.sum(names["builds"]) == 8
    for data in first, second, first:
        assert (data.sum(names["other"]), data.sum(names["builds"])) == (4, 0)


def test_a_users_code_never_runs_on_the_masters_thread(small):
    class Telling(float):
        def __reduce__(self):
            return note, ()

    def note():
        return float(threading.current_thread().name == "coded-exec master")

    data = small.scatter(list(range(4)))
    assert data.map(lambda part: Telling()) == [0.0] * 4

    class Pair(collections.namedtuple("Pair", "on_master")):
        @classmethod
        def _make(cls, entries):
            return cls(note() or entries[0])

    assert data.sum(lambda part: Pair(0.0)) == (0.0,)


@pytest.mark.parametrize("first", ["sum", "load"])
def test_a_sum_and_a_load_each_keep_the_folder_that_they_began_with(small, tmp_path, monkeypatch, first):
    def slowly(part):
        (tmp_path / "begun").touch()
        time.sleep(0.15)
        return int(Path("value").read_text())

    for name in "1", "1000":
        (tmp_path / name).mkdir()
        (tmp_path / name / "value").write_text(name)
    data, results = small.scatter(list(range(8)), tolerate=0), {}
    steps = {
        "sum": lambda: data.sum(slowly),
        "load": lambda: small.scatter(list(range(8)), tolerate=0, load=slowly).sum(abs),
    }
    monkeypatch.chdir(tmp_path / "1")
    thread = threading.Thread(target=lambda: results.update(first=steps.pop(first)()))
    thread.start()
    eventually((tmp_path / "begun").exists)
    os.chdir(tmp_path / "1000")
    second = steps.popitem()[1]()
    thread.join()
    assert (results["first"], second) == (8, 8000)


def test_a_restarted_worker_must_read_the_files_that_it_read_before(small, tmp_path):
    def restart():
        pid = small.workers[0].pid
        kill(small, 0)
        eventually(lambda: small.workers[0].state == "up" and small.workers[0].pid != pid)

    folders = [tmp_path / str(number) for number in range(4)]
    for folder in folders:
        folder.mkdir()
        (folder / "a.txt").write_text("1")
    by_file = small.scatter(
        [str(folder / "a.txt") for folder in folders], load=lambda f: int(Path(f).read_text())
    )
    by_folder = small.scatter(folders, load=lambda folder: len(list(folder.glob("*.txt"))))
    rewritten = small.scatter([folders[1] / "a.txt"] * 4, tolerate=0, load=lambda file: int(file.read_text()))
    (folders[0] / "a.txt").write_text("7")
    (folders[0] / "b.txt").write_text("1")
    (folders[1] / "a.txt").write_text("1")
    restart()
    for data in by_file, by_folder:
        with data, pytest.raises(ce.CodedExecError, match=r"0/a\.txt is not as it was when part 0"):
            data.sum(abs)
    assert rewritten.sum(np.abs) == 4
