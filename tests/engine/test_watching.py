"""What a run says of itself on real processes: events, warnings, `status()`, progress and the causes in errors."""

import ctypes
import os
import signal
import time

import numpy as np
import psutil
import pytest
from support import eventually, kill, paused

import coded_exec as ce


def test_a_death_is_told_with_its_cause_and_so_is_the_recovery(small, caplog):
    data, before, seen = small.scatter(list(range(8)), name="eight"), small.workers[1], len(small.events)
    kill(small, 1)
    eventually(lambda: "copy_restored" in [event.kind for event in small.events[seen:]])
    events = [event for event in small.events[seen:] if event.kind != "slow"]
    assert [event.kind for event in events] == ["died", "copy_lost", "replaced", "copy_restored"]
    assert {event.worker for event in events} == {1} and "'eight'" in events[1].message
    assert f"pid {before.pid} on {before.node}" in events[0].message and "SIGKILL" in events[0].message
    assert set(events) <= set(ce.read_events(small.log_path))
    eventually(lambda: any("SIGKILL" in message for message in caplog.messages))
    row = small.status().workers[1]
    assert (row.restarts, small.workers[1].restarts) == (
        before.restarts + 1,
    ) * 2 and "SIGKILL" in row.last_exit
    assert data.sum(abs) == 28


def test_status_names_a_stopped_worker_and_one_that_hangs(small, tmp_path, monkeypatch):
    monkeypatch.setattr("coded_exec.engine.monitor.SLOW_SECONDS", 0.5)
    A, done = small.encode(np.eye(8), 3, name="eye"), small.status().done
    with paused(small, 2):
        A @ np.ones(8)
        status = small.status()
        assert [row.state for row in status.workers] == [
            "up",
            "up",
            "stopped",
            "up",
        ] and status.done == done + 1
        assert "worker 2 is stopped" in str(status) and status.workers[2].running == "eye, job 0"
        eventually(lambda: (small.events[-1].kind, small.events[-1].worker) == ("slow", 2))
    victim = small.workers[0].pid

    def hang(part):
        while os.getpid() == victim and not (tmp_path / "over").exists():
            time.sleep(0.02)
        return part

    try:
        assert small.scatter([1, 2, 3, 4]).sum(hang) == 10
        eventually(lambda: [row.state for row in small.status().workers] == ["stalled", "up", "up", "up"])
    finally:
        (tmp_path / "over").touch()


def test_status_gives_speeds(small):
    small.stragglers = ce.Stragglers.custom(lambda job, n, size, rng: np.array([1, 1, 1, 4]) / 100)
    A = small.encode(np.eye(8), 4)
    for _ in range(32):
        A @ np.ones(8)
    assert min(small.status().workers, key=lambda row: row.speed).index == 3


def test_errors_name_only_the_missing_workers_and_the_true_cause(ray_session, tmp_path, caplog):
    (file := tmp_path / "part").write_text("1")
    with ce.Cluster(3, restarts=1) as cluster:
        data = cluster.scatter([1, 2, 3], tolerate=0, load=lambda _: file.read_text())
        assert [event.kind for event in cluster.events] == ["started"] * 3 and not caplog.messages
        file.unlink()
        kill(cluster, 0)
        with pytest.raises(
            ce.NotEnoughWorkers, match=r"could not load.*worker 0.*FileNotFoundError"
        ) as caught:
            eventually(lambda: cluster.workers[0].restarts)
            data.sum(len)
        assert "used up" not in str(caught.value)
        kill(cluster, 0)
        eventually(lambda: cluster.workers[0].state == "dead")
        with pytest.raises(ce.NotEnoughWorkers, match=r"Missing: worker 0 on [\d.]+ \(SIGKILL[^()]*\)\. "):
            cluster.encode(np.eye(3), 3)


def test_the_cause_of_a_crash_is_in_the_calls_error(ray_session):
    def segfault():
        ctypes.string_at(0)

    crashes = {
        r"SIGSEGV in string_at": segfault,
        r"it called os._exit\(3\)": lambda: os._exit(3),
        "SIGTERM": lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(9)),
    }
    with ce.Executor(1, backup=None, retries=0) as pool:
        for cause, crash in crashes.items():
            with pytest.raises(
                ce.CodedExecError, match=rf"worker 0 \(pid \d+ on .*\) died: {cause}"
            ) as caught:
                pool.submit(crash).result()
            assert pool.events[-1].kind == "died" and pool.events[-1].message in str(caught.value)
        pool.submit(int).result()
        (row,) = pool.status().workers
        assert (row.restarts, row.last_exit) == (3, "SIGTERM")


def test_a_long_call_is_seen_in_status_progress_and_the_log_before_it_ends(
    pool, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("coded_exec.executor.record_builder.LOG_SECONDS", 0.2)

    def gated(item):
        while item == 3 and not (tmp_path / "open").exists():
            time.sleep(0.02)
        return 1 / item

    results = pool.imap(gated, range(4), errors="return", progress=True)
    try:
        assert isinstance(next(results), ZeroDivisionError)
        eventually(lambda: [sum(a.size for a in each.attempts) for each in pool.logged("gated")] == [3])
        assert pool.logged("gated")[0].outcome == "cancelled"
        busy = [row for row in pool.status().workers if row.running == "gated, item 3"]
        assert len(busy) == pool.status().running == 1
        (process := psutil.Process(busy[0].pid)).suspend()
        eventually(lambda: f"worker {busy[0].index} is stopped" in str(pool.status()))
        process.resume()
    finally:
        (tmp_path / "open").touch()
    assert list(results) == [1, 1 / 2, 1 / 3]
    assert pool.logged("gated") == [pool.records[-1]] and pool.records[-1].k == 4
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("gated: 4/4, ") and last.endswith(" 1 failed") and "backup" in last
