import itertools
import multiprocessing
import os
import threading
import time

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
from support import eventually, running

import coded_exec as ce
from coded_exec.shipping import packing as shipping


@pytest.fixture(scope="module")
def log(ray_session, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "joblib.jsonl"
    ce.register_joblib(log=log, max_workers=2)
    yield log
    ce.register_joblib()  # which lets go of the processes


@pytest.fixture(autouse=True)
def backend(log):
    with joblib.parallel_config(backend="coded_exec", n_jobs=2):
        yield


def test_a_grid_search_with_a_fit_that_hangs_once(first_attempt, log):
    class Hanging(SVC):
        def fit(self, X, y):
            if self.C == 10 and first_attempt("fit"):
                time.sleep(999)
            return super().fit(X, y)

    data, grid = load_iris(return_X_y=True), {"C": [0.01, 0.1, 10, 1]}
    ours = GridSearchCV(Hanging(), grid).fit(*data).cv_results_
    with joblib.parallel_config(backend="sequential"):
        plain = GridSearchCV(SVC(), grid).fit(*data).cv_results_
    assert all(np.array_equal(ours[key], plain[key]) for key in plain if "test_score" in key)
    assert first_attempt.pid("fit") != os.getpid()
    eventually(
        lambda: (
            "stopped"
            in {a.outcome for r in ce.read_log(log) if r.name == "_fit_and_score" for a in r.attempts}
        )
    )


@pytest.mark.parametrize("return_as", ["list", "generator", "generator_unordered"])
def test_many_short_tasks_are_batched(return_as):
    parallel = Parallel(return_as=return_as)
    got = list(parallel(delayed(pow)(item, 2) for item in range(5000)))
    assert (sorted(got) if "unordered" in return_as else got) == [item**2 for item in range(5000)]
    assert parallel.n_dispatched_batches < 1000


def test_a_timeout_stops_its_own_tasks_and_no_others(first_attempt, tmp_path):
    def held_up(item):
        while item == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return item

    other = Parallel(return_as="generator")(delayed(held_up)(item) for item in range(3000))
    # joblib's clock starts when the results are asked for, so this task is sure to be running by then.
    hung = Parallel(timeout=0.1, return_as="generator")(
        [delayed(lambda: first_attempt(0) * time.sleep(999))()]
    )
    try:
        eventually(lambda: (tmp_path / "0").exists() and (tmp_path / "0").read_text())
        with pytest.raises(multiprocessing.TimeoutError):
            list(hung)
        eventually(lambda: not running(first_attempt.pid(0)))
    finally:
        (tmp_path / "go").touch()
    assert list(other) == list(range(3000))


def test_errors_leave_it_usable():
    with Parallel() as parallel:
        with pytest.raises(ZeroDivisionError):
            parallel(delayed(divmod)(1, item) for item in itertools.count(-50))
        with pytest.raises(TypeError, match="cannot be pickled"):
            parallel(delayed(id)(threading.Lock() if item == 500 else item) for item in range(1000))
        assert parallel(delayed(abs)(item) for item in (-1, -2)) == [1, 2]


def test_nested_calls_and_the_number_of_jobs():
    def inner(item):
        return Parallel(n_jobs=2)(delayed(pow)(item, power) for power in range(3))

    assert Parallel(n_jobs=-1)(delayed(inner)(item) for item in (2, 3)) == [[1, 2, 4], [1, 3, 9]]
    assert joblib.effective_n_jobs(-1) == 2 and Parallel(n_jobs=1)([delayed(os.getpid)()]) == [os.getpid()]
    with pytest.raises(TypeError, match="nonsense"):
        ce.register_joblib(nonsense=1)


def test_with_no_number_of_jobs_helpers_see_the_one_that_parallel_uses():
    with joblib.parallel_config(backend="coded_exec", n_jobs=None), Parallel() as parallel:
        assert joblib.effective_n_jobs(None) == parallel._effective_n_jobs() == 2


def test_a_large_array_that_every_task_gets_is_stored_once(monkeypatch):
    stored, store = [], shipping.store
    monkeypatch.setattr(shipping, "store", lambda value: stored.append(value.nbytes) or store(value))
    X = np.random.default_rng(0).random((1000, 1000))
    assert Parallel(batch_size=1)(delayed(lambda X, i: X[i].sum())(X, i) for i in range(20)) == list(
        X[:20].sum(1)
    )
    assert stored == [X.nbytes]


def test_tasks_write_to_a_memory_map(tmp_path):
    def fill(row, value):
        row[:] = value
        row.flush()

    out = np.memmap(tmp_path / "out", float, "w+", offset=16, shape=(4, 6))
    Parallel()(delayed(fill)(out[row, ::-2], row + 1) for row in range(4))
    assert np.array_equal(out, np.outer([1, 2, 3, 4], [0, 1] * 3))


def test_arrays_over_a_memory_map_keep_their_class_and_content_and_writes_reach_the_file(tmp_path):
    class Tagged(np.memmap):
        pass

    class Measured(np.ndarray):
        def __reduce__(self):
            return measured, (np.array(self), self.unit)

    def measured(plain, unit):
        array = plain.view(Measured)
        array.unit = unit
        return array

    def describe(array):
        names = "tag", "unit", "fill_value", "hardmask"
        return type(array).__name__, array.tolist(), [getattr(array, name, None) for name in names]

    def clear_first(array):
        array[(0,) * array.ndim] = 0

    rows = np.memmap(tmp_path / "rows", float, "w+", shape=(6, 3))
    rows[:] = [1, -9, 3]
    tagged = rows[4].view(Tagged)
    tagged.tag = "mine"
    arrays = [
        np.ma.masked_array(rows[0], rows[0] < 0, fill_value=7, hard_mask=True),
        np.ma.masked_array(rows[1]),
        rows[2:3].view(np.matrix),
        rows[3].view([("x", float)]).view(np.recarray),
        tagged,
        measured(rows[5], "m"),
    ]
    assert Parallel()(map(delayed(describe), arrays)) == list(map(describe, arrays))
    Parallel()(map(delayed(clear_first), arrays[:5]))
    assert rows[:, 0].tolist() == [0, 0, 0, 0, 0, 1]
