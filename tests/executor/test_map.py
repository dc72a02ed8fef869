import ctypes
import os
import signal
import threading
import time

import numpy as np
import pytest
import ray
from support import eventually, running

import coded_exec as ce


@pytest.fixture(scope="module")
def mapper(ray_session, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "map.jsonl"
    with ce.Cluster(2, log=log, timeout=90) as cluster:
        cluster.last = lambda: ce.read_log(log)[-1]
        yield cluster


def test_closures_more_items_than_workers_and_the_record(mapper, capsys):
    offset = np.arange(3)

    def shifted(item):
        return offset + item

    # Few enough that they are not batched, so each has an attempt of its own.
    results = mapper.map(shifted, iter(range(30)), backup=None, progress=True)
    assert np.array_equal(results, np.arange(30)[:, None] + offset)
    assert results[0].flags.writeable
    record = mapper.last()
    assert (record.kind, record.name, record.k, record.outcome) == ("map", "shifted", 30, "done")
    assert sorted(attempt.task for attempt in record.attempts) == list(range(30))
    assert "shifted: 30/30" in capsys.readouterr().err
    assert mapper.map(shifted, []) == []
    assert mapper.map(lambda item: (item, os.path.expanduser("~")), [ray.put(5)]) == [
        (5, os.path.expanduser("~"))
    ]


def test_copies_win_over_originals_that_fill_every_slot_and_the_losers_die(mapper, first_attempt):
    """One hangs in Python, and the other in C with the GIL held."""
    hangs = [lambda: time.sleep(999), lambda: ctypes.PyDLL(None).sleep(999)]
    A, pids = mapper.encode(np.eye(3), 2), [worker.pid for worker in mapper.workers]
    results = mapper.map(
        lambda item: hangs[item]() if item < 2 and first_attempt(item) else item,
        range(6),
        backup=ce.Speculative(fallback=0.5),
    )
    assert results == list(range(6))
    eventually(lambda: not any(running(first_attempt.pid(item)) for item in range(2)))
    assert np.array_equal(A @ np.ones(3), np.ones(3))
    assert [worker.pid for worker in mapper.workers] == pids


def test_copies_start_when_hung_originals_hold_every_cpu_and_the_cpus_come_back(mapper, first_attempt):
    cpus = ray.cluster_resources()["CPU"]

    def claimed(item):
        return (
            time.sleep(999)
            if first_attempt(item)
            else ray.get_runtime_context().get_assigned_resources().get("CPU")
        )

    assert mapper.map(claimed, [0], backup=ce.After(0.3), ray_options={"num_cpus": cpus}) == [None]
    assert mapper.map(claimed, [0], backup=None, ray_options={"num_cpus": 1}) == [1]
    eventually(lambda: ray.available_resources().get("CPU") == cpus)
    with pytest.raises(ce.NotEnoughWorkers, match="GPU"):
        mapper.map(abs, [0], ray_options={"num_gpus": 1000})


def test_a_copy_that_fails_does_not_beat_a_healthy_original(mapper, first_attempt, tmp_path):
    """The order in which the driver hears of the two is tested on a virtual clock. Here either must do."""

    def original_only(item):
        if not first_attempt(item):
            first_attempt("copy")
            raise OSError("the copy")
        while not (tmp_path / "copy").exists():
            time.sleep(0.01)
        return "the original"

    assert mapper.map(original_only, [0], backup=ce.After(0.2)) == ["the original"]
    original, copy = sorted(mapper.last().attempts, key=lambda attempt: attempt.start)
    assert original.outcome == "done" and copy.outcome in ("failed", "stopped")


def test_the_users_exception_comes_back_with_its_traceback_and_item(mapper):
    def look_up(item):
        return {"a": 1}[item]

    with pytest.raises(KeyError) as caught:
        mapper.map(look_up, ["a", "b"])
    trace, item = caught.value.__notes__
    assert "in look_up" in trace and "item 1 of map: 'b'" in item
    assert mapper.last().outcome == "failed"


def test_bad_items_do_not_cost_the_other_results(mapper, first_attempt):
    class Awkward(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} {two}")

    def work(item):
        if item == "hang":
            time.sleep(999)
        if item == "crash" or (item == "crash once" and first_attempt(item)):
            os._exit(1)
        if item == "awkward":
            raise Awkward("cannot be", "unpickled")
        return threading.Lock() if item == "lock" else item

    items = ["crash", "crash once", "awkward", "lock", threading.Lock(), "fine"]
    crash, once, awkward, lock, unsent, fine = mapper.map(
        work, items, errors="return", retries=1, backup=None
    )
    assert (once, fine) == ("crash once", "fine")
    assert "died on each try" in str(crash)
    assert isinstance(awkward, Awkward) and str(awkward) == "cannot be unpickled"
    assert isinstance(lock, TypeError) and isinstance(unsent, TypeError)
    assert sum(attempt.task == 0 for attempt in mapper.last().attempts) == 2
    hang, fine = mapper.map(work, ["hang", "fine"], errors="return", timeout=1)
    assert isinstance(hang, ce.JobTimeout) and fine == "fine"


def test_ctrl_c_stops_the_functions_and_leaves_the_cluster_usable(mapper, first_attempt, tmp_path):
    def interrupt():
        eventually(lambda: (tmp_path / "0").exists() and (tmp_path / "0").read_text())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        mapper.map(lambda item: first_attempt(item) and time.sleep(999), [0])
    assert mapper.last().outcome == "cancelled"
    eventually(lambda: not running(first_attempt.pid(0)))
    assert mapper.map(abs, [-1]) == [1]


def test_injected_times_apply_to_map(mapper):
    mapper.stragglers = ce.Stragglers.custom(
        lambda job, n, size, rng: [999 if job == 0 else 0] + [0] * (n - 1)
    )
    try:
        assert mapper.map(abs, [-1, -2, -3], backup=ce.After(0.5)) == [1, 2, 3]
    finally:
        mapper.stragglers = None
    assert [attempt.outcome for attempt in mapper.last().attempts if attempt.task == 0] == ["done", "stopped"]


@pytest.mark.parametrize("error", [SystemExit("why"), StopIteration("why")], ids=repr)
def test_what_a_plain_loop_would_raise_is_raised_once(mapper, error):
    def leave(item):
        raise error

    with pytest.raises(type(error), match="why"):
        mapper.map(leave, [0], backup=None, name="leaving")
    record = mapper.last()
    assert (record.name, record.outcome, len(record.attempts)) == ("leaving", "failed", 1)


def test_a_long_map_is_batched_and_its_log_is_planned_from(mapper):
    assert mapper.map(abs, range(-20_000, 0), backup=None) == list(range(20_000, 0, -1))
    record = mapper.last()
    covered = [a.task + i for a in record.attempts for i in range(int(a.size))]
    assert sorted(covered) == list(range(20_000)) and len(record.attempts) < 2_000 and record.k == 20_000
    assert "cluster.map" in str(ce.plan([record], workers=3))


def test_state_on_claimed_resources_lasts_until_another_map_wants_them(mapper):
    class Model:
        def __init__(self):
            self.name = os.urandom(8)

        def __call__(self, item):
            return self.name

    cpus = ray.cluster_resources()["CPU"]
    options = {"backup": None, "ray_options": {"num_cpus": cpus}}
    first, second = (mapper.map(ce.per_process(Model), [0], **options) for _ in range(2))
    assert first == second
    assert mapper.map(abs, [-1], backup=None, ray_options={"num_cpus": 1}) == [1]
    eventually(lambda: ray.available_resources().get("CPU") == cpus)


def test_closing_from_another_thread_ends_a_map(ray_session, first_attempt, tmp_path):
    def close():
        eventually(lambda: (tmp_path / "0").exists() and (tmp_path / "0").read_text())
        cluster.close()

    with ce.Cluster(1) as cluster:
        threading.Thread(target=close).start()
        with pytest.raises(ce.CodedExecError, match="closed during map"):
            cluster.map(
                lambda item: first_attempt(item) and time.sleep(999), [0], backup=None, errors="return"
            )
    eventually(lambda: not running(first_attempt.pid(0)))


def test_refusals(mapper):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be pickled"):
        mapper.map(lambda item: lock, [0])
    with pytest.raises(ValueError, match="at most 1,000,000"):
        mapper.map(abs, iter(int, 1))
    with pytest.raises(ValueError, match="errors must be"):
        mapper.map(abs, [0], errors="ignore")
