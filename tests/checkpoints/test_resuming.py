"""Checkpoints on real processes. A run lasts while its file is open, so each executor here stands for one."""

import gc
import itertools
import signal
import subprocess
import sys
import time
from concurrent.futures import wait

import joblib
import numpy as np
import pytest
import ray
from support import eventually, script

import coded_exec as ce
from coded_exec.checkpoints import database
from coded_exec.checkpoints.checkpoint import open_checkpoint
from coded_exec.shipping import packing

NOTING = """
import dataclasses
@dataclasses.dataclass
class Answer:
    value: object

def noted(item, scale=1):
    with open(FILE, "a") as file:
        print(item, file=file)
    if item == "bad":
        raise KeyError(item)
    return Answer(item * scale)
"""


class Noting:
    """A new copy of a main script, whose function notes each call in a file."""

    def __init__(self, folder, edit=("", "")):
        self._file = folder / "calls"
        self._file.write_text("")
        self.names = script(NOTING.replace(*edit), FILE=str(self._file))
        self.function = self.names["noted"]

    def calls(self):
        return sorted(self._file.read_text().split())


@pytest.fixture
def noting(tmp_path, monkeypatch):
    def new(*edit):
        made = Noting(tmp_path, edit or ("", ""))
        monkeypatch.setattr(sys.modules["__main__"], "Answer", made.names["Answer"], raising=False)
        return made

    return new


def test_every_way_of_calling_resumes(ray_session, tmp_path, noting, caplog):
    options, program = {"backup": None, "checkpoint": tmp_path / "db"}, noting()
    with ce.Executor(1, **options) as pool:
        list(pool.map(program.function, [1, 2, 3]))
        wait([pool.submit(program.function, 4, scale=2), pool.submit(program.function, "bad")])
        list(pool.imap(program.function, ["a", "b"]))
    assert not caplog.messages

    program = noting()
    with ce.Executor(1, **options) as pool:
        answers = [
            *pool.imap(program.function, ["b", 3, "a"]),
            pool.submit(program.function, 4, scale=2).result(),
        ]
        assert answers == [program.names["Answer"](value) for value in ("b", 3, "a", 8)]
        assert pool.status().workers == () and pool.status().done == 4 and not pool.events
        assert caplog.messages == [f"reused 3 results from the checkpoint {tmp_path / 'db'}"]
        assert [answer.value for answer in pool.map(program.function, [5, 1, 4], [1, 1, 3])] == [5, 1, 12]
        assert isinstance(pool.submit(program.function, "bad").exception(), KeyError)
    assert program.calls() == ["1", "4", "5", "bad"]

    program = noting("item * scale", "item + item")
    with ce.Cluster(1) as cluster:
        with pytest.raises(ce.CodedExecError, match="results of noted from other code"):
            cluster.map(program.function, [1], errors="return", **options)
        kept = cluster.map(program.function, [2, 7], stale="keep", **options)
        redone = cluster.map(program.function, [3], stale="redo", **options)
    assert [answer.value for answer in kept + redone] == [2, 14, 6]


def test_the_initializer_counts_and_references_are_not_stored(ray_session, tmp_path, caplog):
    names = script("def start(value):\n  global base\n  base = value\ndef add(x): return base + x")
    for base in 10, 20:
        with ce.Executor(1, None, names["start"], [base], backup=None, checkpoint=tmp_path / "db") as pool:
            assert list(pool.map(names["add"], [1, ray.put(2), ray.put(3)])) == [base + 1, base + 2, base + 3]
    assert ["Ray's references" in message for message in caplog.messages] == [True, True]


def test_a_large_shared_array_is_digested_once_and_a_change_in_it_is_seen(ray_session, tmp_path, monkeypatch):
    digested, real = [], packing.hashlib.sha256
    monkeypatch.setattr("hashlib.sha256", lambda data=b"": digested.append(len(data)) or real(data))
    table = np.arange(100_000.0)
    with ce.Executor(1, backup=None, checkpoint=tmp_path / "db") as pool:
        assert list(pool.map(np.take, itertools.repeat(table), range(20))) == list(range(20))
    assert digested.count(table.nbytes) == 1
    table[7] = -1
    with ce.Executor(1, backup=None, checkpoint=tmp_path / "db") as pool:
        assert pool.submit(np.take, table, 7).result() == -1


def test_joblib_keys_each_task_whatever_its_batch(ray_session, tmp_path, noting, caplog):
    def run(items, n_jobs=2, **options):
        program = noting()
        ce.register_joblib(checkpoint=tmp_path / "db", backup=None)
        try:
            tasks = (joblib.delayed(program.function)(item) for item in items)
            answers = joblib.Parallel(n_jobs, backend="coded_exec", **options)(tasks)
        finally:
            ce.register_joblib()
            gc.collect()
            eventually(lambda: not database._open)
        assert [answer.value for answer in answers] == list(items)
        return program.calls()

    assert len(run(range(0, 3000, 2), batch_size=7)) == 1500
    assert run([*range(0, 3000, 2), 1, 0, 3], batch_size=2) == ["0", "1", "3"]
    assert caplog.messages == [f"reused 1,500 results from the checkpoint {tmp_path / 'db'}"]
    assert run([2], n_jobs=1) == ["2"] and "n_jobs=1" in caplog.messages[-1]


SEARCH = """
import sys, time, joblib, coded_exec as ce
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

def score(model, X, y):
    with open("fits", "a") as file:
        file.write("x")
    time.sleep(0.2)
    return model.score(X, y)

ce.register_joblib(checkpoint="search.db", backup=None, log="run.jsonl")
search = GridSearchCV(SVC(), {"C": [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 99]}, scoring=score, cv=5)
with joblib.parallel_config(backend=sys.argv[1], n_jobs=2):
    print(search.fit(*load_iris(return_X_y=True, as_frame=True)).cv_results_["mean_test_score"].tolist())
"""


@pytest.mark.own_ray
def test_a_grid_search_survives_sigkill_and_sigterm(tmp_path):
    def start(backend="coded_exec"):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", SEARCH, backend], cwd=tmp_path, **pipes)

    def fits():
        return (tmp_path / "fits").stat().st_size

    (tmp_path / "fits").touch()
    for number, count in (signal.SIGKILL, 20), (signal.SIGTERM, 36):
        with start() as driver:
            eventually(lambda count=count: fits() >= count, 120)
            driver.send_signal(number)
            assert not driver.communicate()[0]
    scores, said = start().communicate()
    # A second's fits and the two under way may be lost to SIGKILL, and only the latter to SIGTERM.
    assert fits() <= 45 + 12 + 3 and said.count("reused") == 1
    assert scores == start("threading").communicate()[0] != ""


@pytest.mark.own_ray
@pytest.mark.parametrize(
    "around",
    [
        "with ce.Executor(1, **options) as pool:\n    work(pool)",
        "work(pool := ce.Executor(1, **options))",
    ],
    ids=["with", "left open"],
)
def test_sigterm_does_not_run_the_queue_and_keeps_what_has_finished(tmp_path, around):
    program = f"""
import time, coded_exec as ce
options = dict(checkpoint="db", log="run.jsonl", backup=None)
def work(pool):
    futures = [pool.submit(time.sleep, 0.1 + number / 1e6) for number in range(10_000)]
    futures[2].result()
    print(flush=True)
    futures[-1].result()
{around}
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        # Python does not act on a signal that comes in the instant in which its main thread begins to wait.
        time.sleep(0.5)
        driver.terminate()
        try:
            assert driver.wait(60) == signal.SIGTERM
        finally:
            driver.kill()
    assert ce.read_log(tmp_path / "run.jsonl")[-1].outcome == "cancelled"
    with open_checkpoint(tmp_path / "db", "raise") as checkpoint:
        sleep = checkpoint.function_digest(time.sleep)
        digests = [checkpoint.call_digest(sleep, (0.1 + number / 1e6,), {}) for number in range(3)]
        assert len(checkpoint.look_up(digests, "sleep").results) == 3
