import asyncio
import concurrent.futures as cf
import functools
import gc
import importlib
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
import ray
from support import eventually, python, running

import coded_exec as ce
from coded_exec.executor import record_builder as builder
from coded_exec.shipping.identity import function_identity


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)
    return path.name


def test_submit_wait_and_as_completed_from_many_threads(pool):
    def client(base):
        futures = {pool.submit(pow, base, exp=power): base**power for power in range(200)}
        return [future.result() == futures[future] for future in cf.as_completed(futures)]

    with cf.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(client, range(8))) == [[True] * 200] * 8
    bad, good = pool.submit(int, "x"), pool.submit(dict, fn=1, self=2)
    assert cf.wait([bad, good]).done == {bad, good}
    assert isinstance(bad.exception(), ValueError) and good.result() == {"fn": 1, "self": 2}


def test_a_call_is_made_with_its_arguments_and_its_object_as_they_were(pool):
    numbers, tally = [1], [0]
    future = pool.submit(sum, numbers)
    numbers.append(100)
    assert future.result() == 1
    popped = [pool.submit(tally.pop) for _ in range(20)]
    assert [future.result() for future in popped] == [0] * 20


def test_a_queued_call_can_be_cancelled_and_a_running_one_cannot(pool, tmp_path):
    blockers = [pool.submit(lambda: wait_for(tmp_path / "go")) for _ in range(2)]
    eventually(lambda: all(future.running() for future in blockers))
    queued = pool.submit((tmp_path / "ran").touch)
    assert queued.cancel() and not blockers[0].cancel()
    (tmp_path / "go").touch()
    assert not cf.wait([*blockers, queued]).not_done
    assert pool.submit(abs, -1).result() == 1 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options", [{}, {"chunksize": 7}, {"buffersize": 3}, {"chunksize": 4, "buffersize": 1}]
)
def test_map_is_the_built_in_map(pool, options):
    assert list(pool.map(pow, range(50), itertools.repeat(2), **options)) == list(
        map(pow, range(50), [2] * 50)
    )
    assert list(pool.map(len, [(1, 2), "abc"], **options)) == [2, 3]
    assert list(pool.map(abs, [], **options)) == []
    results = pool.map(divmod, [1, 1, 1], [2, 0, 3], **options)
    assert next(results) == (0, 1)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_runs_without_a_reader_and_has_a_deadline(pool, tmp_path):
    pool.map(lambda item: (tmp_path / str(item)).touch(), range(100))
    eventually(lambda: len(list(tmp_path.iterdir())) == 100)
    with pytest.raises(TimeoutError):
        list(pool.map(time.sleep, [999], timeout=0.1))


def test_what_takes_an_executor_or_a_map(pool):
    from scipy.optimize import differential_evolution, rosen

    async def use():
        return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)

    assert asyncio.run(use()) == 32
    solve = functools.partial(
        differential_evolution, rosen, [(0, 2)] * 2, rng=1, updating="deferred", maxiter=5
    )
    assert np.array_equal(solve(workers=pool.map).x, solve(workers=map).x)


@pytest.mark.parametrize("ordered", [True, False])
def test_an_endless_stream_is_read_only_a_little_ahead(pool, ordered):
    source = itertools.count()
    results = pool.imap(lambda item: -item, source, ordered=ordered)
    got = list(itertools.islice(results, 30_000))
    assert len(set(got)) == 30_000 and (not ordered or got == list(range(0, -30_000, -1)))
    time.sleep(0.2)  # a reader with no bound would run far ahead
    assert next(source) <= 30_000 + 8 * 1024 + 1


def test_results_come_while_the_source_waits_for_them(pool):
    seen = threading.Semaphore(0)

    def source(buffer=bytearray(1)):  # noqa: B008
        for buffer[0] in range(5):
            yield buffer
            assert seen.acquire(timeout=60)

    assert [(result, seen.release())[0] for result in pool.imap(sum, source())] == list(range(5))


def test_results_survive_a_later_error_of_an_item_or_of_the_source(pool):
    def source():
        yield from range(1, 3000)
        raise OSError("the disk")

    for items, error in (source(), OSError), ([*range(1, 3000), 0, 1], ZeroDivisionError):
        got = []
        with pytest.raises(error):
            got.extend(pool.imap(lambda item: 1 / item, items))
        assert got == [1 / item for item in range(1, 3000)]


def test_one_bad_item_in_a_batch_fails_alone(pool):
    def work(item):
        if item == 1200:
            os._exit(1)
        if item == 1300:
            sys.exit("why")
        return threading.Lock() if item == 1400 else ValueError("returned") if item == 1500 else item

    items = [threading.Lock() if item == 1600 else item for item in range(2000)]
    odd = {i: got for i, got in enumerate(pool.imap(work, items, errors="return")) if got != i}
    expected = {1200: ce.CodedExecError, 1300: SystemExit, 1400: TypeError, 1500: ValueError, 1600: TypeError}
    assert odd.keys() == expected.keys() and odd[1300].code == "why"
    assert all(isinstance(odd[item], kind) for item, kind in expected.items())
    assert max(attempt.size for record in pool.logged("work") for attempt in record.attempts) > 1


def test_dropping_the_iterator_stops_its_items(pool, first_attempt, tmp_path):
    def dropped(item):
        return item and first_attempt(item) and time.sleep(999)

    results = pool.imap(dropped, itertools.count())
    assert next(results) == 0
    eventually(lambda: (tmp_path / "1").exists() and (tmp_path / "1").read_text())
    del results
    eventually(lambda: not running(first_attempt.pid(1)))
    assert pool.logged("dropped")[-1].outcome == "cancelled"


def test_large_items_and_results_are_the_users_own(pool):
    def doubled(array):
        array *= 2
        return array

    arrays = [np.full(100_000, item % 2 + 1.0) for item in range(6)]
    for array, result in zip(arrays, pool.map(doubled, arrays), strict=True):
        assert np.array_equal(result, 2 * array) and result.flags.writeable


def test_a_result_is_freed_when_its_reader_is_done_with_it(pool):
    results = pool.map(np.ones, range(10))
    for _ in range(10):
        taken = weakref.ref(next(results))
        eventually(lambda taken=taken: taken() is None)


def test_stop_iteration_does_not_pass_for_the_end(pool):
    with pytest.raises(RuntimeError, match="item 1 raised StopIteration"):
        list(pool.map(next, [iter([1]), iter([]), iter([3])]))


def test_a_managers_queue_can_be_sent(pool):
    with multiprocessing.get_context("spawn").Manager() as manager:
        queue = manager.Queue()
        pool.submit(lambda queue: queue.put(7), queue).result()
        assert queue.get(timeout=60) == 7


def test_a_loser_that_ends_keeps_its_process(pool, first_attempt, tmp_path):
    def stalls(item):
        if item == "stall" and first_attempt(item):
            wait_for(tmp_path / "go")
            first_attempt("ended")
        return os.getpid()

    list(pool.map(stalls, range(8)))
    winner = pool.submit(stalls, "stall").result()
    (tmp_path / "go").touch()
    eventually((tmp_path / "ended").exists)
    loser = first_attempt.pid("stall")
    assert winner != loser and running(loser)

    def only_in_the_loser():
        """Any other process dies of it, so the loser's turn must come if it is back among the idle."""
        return os.getpid() == loser or os._exit(1)

    eventually(lambda: pool.submit(only_in_the_loser).exception() is None or not running(loser))
    assert running(loser)


def test_dead_processes_break_nothing(ray_session):
    with ce.Executor(1, retries=0, backup=None) as pool:
        for ending in signal.SIGKILL, signal.SIGTERM:
            os.kill(pid := pool.submit(os.getpid).result(), ending)
            eventually(lambda pid=pid: not running(pid))
        error = pool.submit(signal.raise_signal, signal.SIGTERM).exception()
        assert "died on each try" in str(error) and pool.submit(abs, -1).result() == 1


def test_state_is_built_once_in_each_process_and_in_the_spare(ray_session, tmp_path):
    class Model:
        def __init__(self, folder, scale):
            with open(folder / str(os.getpid()), "x"):
                time.sleep(1.5)  # longer than an item may take
            self.scale = scale

        def __call__(self, item):
            return self.scale.sum() * item

    scale = np.ones(100_000)
    with ce.Executor(1, timeout=1.4, ray_options={"num_cpus": 0.1}) as pool:
        for _ in range(2):
            model = ce.per_process(Model, tmp_path, scale=scale)
            assert list(pool.imap(model, range(3))) == [0, 1e5, 2e5]
            assert pool.submit(lambda model=model: model(4)).result() == 4e5
            eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        error = pool.submit(ce.per_process(Model, tmp_path / "absent", 1), 1).exception()
        assert isinstance(error, FileNotFoundError)


def test_a_call_keeps_its_code_and_the_next_gets_the_new(pool, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tariffs", raising=False)
    (tmp_path / "tariffs.py").write_text("def price(units):\n    return 2 * units\n")
    tariffs = importlib.import_module("tariffs")
    old = pool.imap(tariffs.price, itertools.count())
    assert next(old) == 0
    (tmp_path / "tariffs.py").write_text("def price(units):\n    return 100 * units\n")
    importlib.reload(tariffs)
    assert list(pool.map(tariffs.price, range(100))) == list(range(0, 10_000, 100))
    assert list(itertools.islice(old, 20_000)) == list(range(2, 40_001, 2))
    del sys.modules["tariffs"]


def test_records_are_of_bounded_size_and_lambdas_have_their_own_names(pool, monkeypatch):
    def counted(item):
        return item

    monkeypatch.setattr(builder, "MAX_ATTEMPTS", 20)
    list(pool.map(counted, range(50), chunksize=1))
    records = pool.logged("counted")
    assert sum(record.k for record in records) == 50 and max(len(record.attempts) for record in records) < 22
    assert sorted(a.task for r in records for a in r.attempts if a.outcome == "done") == list(range(50))
    lambdas = lambda x: x + 1, lambda x: x + 2
    cf.wait([pool.submit(f, 1) for f in lambdas * 3])
    place = f"lambda at test_executor.py:{lambdas[0].__code__.co_firstlineno}"
    eventually(lambda: {record.name for record in pool.logged(place)} == {place, f"{place} (2)"})


def test_calls_are_of_the_same_function_when_they_have_the_same_code():
    from sklearn.utils.parallel import delayed

    def scaled(by):
        return lambda item: by * item

    same = [
        scaled(1),
        scaled(2),
        functools.partial(scaled(3), 1),
        functools.cache(scaled(4)),
        delayed(scaled(5))()[0],
    ]
    others = [scaled, abs, len, np.sin, np.cos, int, str, ce.per_process(dict), lambda item: item]
    assert len({function_identity(function)[0] for function in same}) == 1
    assert len({function_identity(function)[0] for function in [same[0], *others]}) == 1 + len(others)


def test_shutdown(ray_session, tmp_path):
    pool = ce.Executor(1, backup=None)
    pid, stream = pool.submit(os.getpid).result(), pool.imap(abs, itertools.count())
    assert next(stream) == 0
    blocker = pool.submit(lambda: wait_for(tmp_path / "go"))
    eventually(blocker.running)
    queued, mapped = pool.submit(abs, 1), pool.map(abs, range(100))
    pool.shutdown(wait=False, cancel_futures=True)
    assert queued.cancelled() and not blocker.done()
    for refused, error in (lambda: pool.submit(abs, 1), RuntimeError), (lambda: list(stream), RuntimeError):
        with pytest.raises(error, match=r"shut ?down"):
            refused()
    with pytest.raises(cf.CancelledError):
        list(mapped)
    (tmp_path / "go").touch()
    assert blocker.result() == "go"
    eventually(lambda: not running(pid))


def test_a_dropped_executor_finishes_its_work_and_ends_its_processes(ray_session):
    pool = ce.Executor(1, backup=None, max_tasks_per_child=2)
    futures = [pool.submit(os.getpid) for _ in range(3)]
    del pool
    gc.collect()
    first, second, third = (future.result() for future in futures)
    assert first == second != third
    eventually(lambda: not running(third))


def test_an_initializer_that_fails_breaks_the_executor(ray_session):
    with ce.Executor(1, initializer=int, initargs=["x"], backup=None) as pool:
        with pytest.raises(BrokenProcessPool, match="invalid literal"):
            pool.submit(abs, 1).result()
        with pytest.raises(BrokenProcessPool):
            pool.submit(abs, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_no_hang(pool):
    def child():
        try:
            pool.submit(abs, 1)
        except ce.CodedExecError as error:
            os._exit(7 * ("forked" in str(error)))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 7 and pool.submit(abs, -1).result() == 1


def test_refusals(pool):
    lock = threading.Lock()
    for future in pool.submit(lambda: lock), pool.submit(id, lock):
        assert "cannot be pickled" in str(future.exception()) and isinstance(
            future.exception(), pickle.PicklingError
        )
    for options in {"max_workers": 0}, {"retries": -1}, {"timeout": 0}, {"backup": 3}, {"initializer": 3}:
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            ce.Executor(**options)
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=0)
    with pytest.raises(ValueError, match="errors must be"):
        pool.imap(abs, [1], errors="ignore")
    with pytest.raises(ce.NotEnoughWorkers, match="GPU"):
        ce.Executor(1, ray_options={"num_gpus": 1000})


SCRIPT = """
import functools, sys, threading, time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import coded_exec as ce

model, cache, calls = None, {}, 0

class Settings:
    scale = None

@functools.cache
def square(x):
    return x * x

def start(scale):
    global model, lock
    model, lock, Settings.scale = scale, threading.Lock(), 2 * scale
    cache["offset"] = 1

def predict(x):
    global calls
    with lock:
        calls += 1
        return model * square(x) + cache["offset"] + Settings.scale, calls

def farewell():
    time.sleep(0.5)
    open("farewell", "w").close()

if __name__ == "__main__":
    for Pool in ProcessPoolExecutor, functools.partial(ce.Executor, backup=None):
        pool = Pool(1, get_context("spawn"), initializer=start, initargs=(10,))
        print([pool.submit(predict, x).result() for x in range(3)], [y for y, _ in pool.map(predict, range(3))])
    pool.submit(farewell)
    print({"joblib", "scipy", "pandas"} & set(sys.modules))
"""


@pytest.mark.own_ray
def test_a_script_gives_what_it_gives_with_a_process_pool_and_its_work_is_done_at_exit(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python("script.py", cwd=tmp_path)
    theirs, ours, loaded = done.stdout.splitlines()
    assert (ours, loaded, done.returncode, done.stderr) == (theirs, "set()", 0, "")
    assert (tmp_path / "farewell").exists()


DRIVER = """
import os, sys, time, ray, coded_exec as ce
import mine

def look(item):
    return os.environ.get("SECRET"), mine.value, os.getcwd() == sys.path[0]

def node(marker):
    here = ray.get_runtime_context().get_node_id()
    if not os.path.exists(marker):
        with open(marker, "w") as file:
            file.write(here)
        time.sleep(999)
    return here != open(marker).read()

os.environ["SECRET"] = "s3cret"
with ce.Executor(1, backup=ce.After(1)) as pool:
    pool.submit(abs, 1).result()
    os.remove(mine.__file__)
    print(pool.submit(look, 0).result(), pool.submit(node, "marker").result())
"""


def test_other_nodes_get_the_code_and_the_copies_but_not_the_environment(three_nodes, tmp_path):
    (tmp_path / "mine.py").write_text("value = 7")
    (tmp_path / "driver.py").write_text(DRIVER)
    assert three_nodes.run(tmp_path / "driver.py", tmp_path)[-1:] == ["(None, 7, True) True"]


def test_references_are_resolved_as_items_and_travel_inside_them(pool):
    assert list(pool.map(abs, [ray.put(-1)])) == [1]
    assert pool.submit(ray.get, [ray.put(2)]).result() == [2]


def test_a_process_for_functions_starts_without_numpy():
    done = python(
        "-c", "import sys, coded_exec.executor.runner, coded_exec.backend.nodes; print(*sys.modules)"
    )
    assert {"ray", "numpy"} & set(done.stdout.split()) == {"ray"}
