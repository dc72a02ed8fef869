"""The checkpoint's file, without Ray."""

import contextlib
import math
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time

import pytest
from support import ROOT, python, script

import coded_exec as ce
from coded_exec.checkpoints.checkpoint import open_checkpoint


def run(checkpoint, function, items):
    """Does what an executor does. Returns the results, and the items that it had to compute."""
    digest = checkpoint.function_digest(function)
    found = checkpoint.look_up([checkpoint.call_digest(digest, (item,), {}) for item in items], "f")
    new = {position: function(item) for position, item in enumerate(items) if position not in found.results}
    checkpoint.store([(found.missing[position], new[position]) for position in found.missing])
    return [(found.results | new)[position] for position in range(len(items))], [items[each] for each in new]


def run_once(path, function, items, stale="raise"):
    with open_checkpoint(path, stale) as checkpoint:
        return run(checkpoint, function, items)


def test_equal_calls_stay_distinct_across_batches_and_users_of_the_file(tmp_path):
    draw = script("import random\ndef draw(_): return random.random()")["draw"]

    def program():
        with (
            open_checkpoint(tmp_path / "db", "raise") as one,
            open_checkpoint(tmp_path / "db", "raise") as other,
        ):
            return run(one, draw, [0] * 600)[0] + run(other, draw, [0, 1, 0])[0]

    first = program()
    assert len(set(first)) == 603 and program() == first


def test_what_stale_does_with_an_edited_function(tmp_path):
    old, new = (script(f"def f(x): return x + {step}")["f"] for step in (1, 2))
    run_once(path := tmp_path / "db", old, [10, 20])
    with pytest.raises(ce.CodedExecError, match=r"results of f from other code.*stale='keep'"):
        run_once(path, new, [20])
    assert run_once(path, new, [20, 30], "keep") == ([21, 32], [30])
    assert run_once(path, new, [10, 20, 30], "redo") == ([12, 22, 32], [10, 20])
    assert run_once(path, new, [10, 20, 30]) == ([12, 22, 32], [])


def test_the_version_1_sample_opens(tmp_path):
    shutil.copyfile(ROOT / "tests/samples/checkpoint-version-1.db", path := tmp_path / "db")
    path.chmod(0o600)
    names = script((ROOT / "tests/samples/checkpoint-version-1.py").read_text())
    assert run_once(path, math.sqrt, [4, 4, 9.0]) == ([2, 2, 3], [])
    # Bytecode differs between versions of Python, so the function may count as edited.
    results, computed = run_once(path, names["describe"], names["ITEMS"], "keep")
    assert not computed and results == [names["describe"](item) for item in names["ITEMS"]]


def test_results_that_cannot_be_stored_or_loaded_are_computed_again_with_one_warning(tmp_path, caplog):
    f = script("def f(x): return (lambda: x) if x < 2 else x")["f"]
    run_once(path := tmp_path / "db", f, [0, 1, 2, 3, 4])
    assert [("cannot be stored" in message) for message in caplog.messages] == [True]
    with contextlib.closing(sqlite3.connect(path)) as file, file:
        file.execute("UPDATE results SET value = ? WHERE rowid < 3", [b"cgone\nThing\n."])
    results, computed = run_once(path, f, [2, 3, 4])
    assert results == [2, 3, 4] and len(computed) == 2
    assert sum("no longer loads" in message for message in caplog.messages) == 1
    assert run_once(path, f, [2, 3, 4])[1] == []


def test_files_that_must_be_refused_are_left_alone(tmp_path):
    run_once(good := tmp_path / "good", abs, range(2000))
    assert good.stat().st_mode & 0o777 == 0o600

    def refused(prepare, message):
        shutil.copy(good, path := tmp_path / "db")
        prepare(path)
        before = path.read_bytes()
        with pytest.raises(ce.CodedExecError, match=message):
            run_once(path, abs, [1])
        assert path.read_bytes() == before

    def execute(statement):
        return lambda path: sqlite3.connect(path).execute(statement).connection.close()

    def plant_journal(path):
        (journal := path.with_name("db-journal")).write_text("x")
        journal.chmod(0o666)

    refused(lambda path: path.write_text("task,seconds\n" * 99), "not a coded-exec checkpoint")
    refused(execute("PRAGMA application_id = 7"), "not a coded-exec checkpoint")
    refused(execute("PRAGMA user_version = 2"), "version 2.*Upgrade")
    refused(lambda path: os.truncate(path, 5000), "cannot open the checkpoint")
    refused(lambda path: path.chmod(0o620), "chmod 600")
    refused(plant_journal, "db-journal")
    for path in tmp_path, tmp_path / "missing" / "db":
        with pytest.raises(ValueError, match="path"):
            run_once(path, abs, [1])


def test_a_full_disk_gives_one_warning_and_keeps_what_was_stored(tmp_path):
    program = """
import resource, sys
from coded_exec.checkpoints.database import opened
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
with opened(sys.argv[1]) as database:
    for number in range(9):
        database.add([(b"%d" % number, b"", bytes(50_000))])
        database.commit()
"""
    ran = python("-c", program, tmp_path / "db")
    assert ran.returncode == 0 and ran.stderr.count("cannot be written") == 1
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as file:
        assert file.execute("SELECT count(*) FROM results").fetchone() == (3,)


WRITER = """
import itertools, sys, time
from coded_exec.checkpoints.database import opened
with opened(sys.argv[1]) as database:
    for number in itertools.count(int(sys.argv[2])):
        database.add([(b"%d" % number, b"", b"%d," % number * 3000)])
        print(number, time.monotonic(), flush=True)
        database.commit() if number % 5 == 0 and int(sys.argv[3]) else time.sleep(0.002)
"""


def test_many_kills_never_spoil_the_file_and_a_second_program_is_refused(tmp_path):
    """Most of the writers commit without a pause, so that the kill lands inside a commit."""
    luck, path, stored = random.Random(0), tmp_path / "db", 0
    for turn in range(30):
        command = [sys.executable, "-c", WRITER, path, str(stored), str(turn % 15)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
            first = writer.stdout.readline()
            if not turn:
                with pytest.raises(ce.CodedExecError, match="another program is using"):
                    run_once(path, abs, [1])
            time.sleep(luck.random() * 0.03 if turn % 15 else 2)
            writer.kill()
            added = [line.split() for line in [first, *writer.stdout] if line.endswith("\n")]
        with open_checkpoint(path, "raise") as checkpoint:
            file = checkpoint._database._file
            assert file.execute("PRAGMA integrity_check").fetchone() == ("ok",)
            rows = dict(file.execute("SELECT key, value FROM results"))
        assert rows == {b"%d" % number: b"%d," % number * 3000 for number in range(len(rows))}
        old = [int(number) for number, moment in added if float(moment) < float(added[-1][1]) - 1]
        assert len(rows) >= max([stored, *(number + 1 for number in old)]) and (old or turn % 15)
        stored = len(rows)
