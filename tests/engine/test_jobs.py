"""What jobs do while the workers are alive."""

import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import eventually, on_both_transports, paused

import coded_exec as ce

RNG = np.random.default_rng(0)
M, X = RNG.standard_normal((37, 11)), RNG.standard_normal((40, 11))
CODES = ["gaussian", "vandermonde", "repetition", "sparse"]


@pytest.mark.parametrize(
    ("transport", "code", "k"), [*itertools.product(["direct"], CODES, [1, 2, 3, 4]), ("ray", "gaussian", 2)]
)
def test_every_code_and_k_under_random_stragglers(small, code, k):
    small.stragglers = ce.Stragglers(ce.ServiceModel(ce.Exponential(1), "data"), unit=0.004)
    with small.encode(M, k, code=code) as A:
        for x in X[:6]:
            np.testing.assert_allclose(A @ x, M @ x, atol=1e-10)


@pytest.mark.parametrize("columns", [1, 700, 30_000])
@on_both_transports
def test_vectors_and_replies_of_every_size(small, columns):
    A = small.encode(M, 3)
    for _ in range(3):
        x = RNG.standard_normal((11, columns))
        np.testing.assert_allclose(A @ x, M @ x, atol=1e-10)


@on_both_transports
def test_a_worker_injected_with_999_seconds_delays_no_later_job(small):
    A = small.encode(M, 3)
    small.stragglers = ce.Stragglers.fixed({0: 999})
    for x in X[:20]:
        result = A.run(x, timeout=20)
        assert result.record.used == (1, 2, 3)
        np.testing.assert_allclose(result.value, M @ x, atol=1e-10)
    small.stragglers = ce.Stragglers.fixed({1: 999})
    assert A.run(X[0], timeout=20).record.used == (0, 2, 3)


@on_both_transports
def test_a_late_reply_is_never_used_for_a_later_job(small):
    """Worker 0 answers the first job when only it can finish the second."""
    A = small.encode(M, 1)
    for first, second in zip(X[:5], X[5:10], strict=True):
        with paused(small, 0):
            small.stragglers = None
            A @ first
            small.stragglers = ce.Stragglers.fixed({1: 999, 2: 999, 3: 999})
            later = A.submit(second)
            eventually(later.running)
        np.testing.assert_allclose(later.result().value, M @ second, atol=1e-10)
        assert later.result().record.used == (0,)


def test_vectors_of_changing_size_and_type_never_mix_though_late_workers_still_read_them(
    small, tmp_path, capfd
):
    """Vectors lie in shared memory, where none may be overwritten while a late worker can still read it."""
    late, dawdled, overwritten = small.workers[0].pid, tmp_path / "dawdled", tmp_path / "overwritten"

    def dawdle(frame, event, function):
        """Holds the worker up just before it multiplies, and notes whether its arrays change meanwhile."""
        if event == "c_call" and function.__name__ == "dot":
            arrays = [value for value in frame.f_locals.values() if isinstance(value, np.ndarray)]
            before = [array.tobytes() for array in arrays]
            time.sleep(0.01)
            (dawdled if [array.tobytes() for array in arrays] == before else overwritten).touch()

    def watch(_, on):
        """A worker runs functions and products on one thread, so this hook sees its products."""
        sys.setprofile(dawdle if on and os.getpid() == late else None)

    matrix = RNG.integers(-99, 99, (40, 200))
    coded = [small.encode(matrix, 1), small.encode(matrix, 2, code="reed-solomon")]
    coded.append(small.encode(matrix, 2, dtype=np.float32))
    vectors = [RNG.integers(-9, 9, (200, columns)) for columns in RNG.choice([1, 2, 3, 50], 300)]
    each_worker = small.scatter(list(range(4)), tolerate=0)
    each_worker.map(watch, True)
    try:
        futures = [coded[which].submit(x) for which, x in zip(RNG.choice(3, 300), vectors, strict=True)]
        for future, x in zip(futures, vectors, strict=True):
            np.testing.assert_allclose(future.result().value, matrix @ x, atol=0.4)
    finally:
        each_worker.map(watch, False)
    assert dawdled.exists() and not overwritten.exists()
    assert "overflow" not in capfd.readouterr().err


@on_both_transports
def test_a_loser_stops_in_the_middle_of_its_computation(small):
    A, x = small.encode(RNG.standard_normal((6000, 1500)), 1), RNG.standard_normal((1500, 1500))
    workers = [psutil.Process(worker.pid) for worker in small.workers]

    def spent():
        return np.array([worker.cpu_times().user for worker in workers])

    before, future = spent(), A.submit(x)
    eventually(lambda: (spent() > before).any())
    assert future.cancel()
    small.encode(M, 4) @ X[0]  # so every worker has left it
    cut_short, before = (spent() - before).mean(), spent()
    with paused(small, 1, 2, 3):  # one worker is enough to show what the whole computation costs
        A @ x
    assert cut_short < (spent() - before).max() / 2


@on_both_transports
def test_the_record_and_the_log(small):
    small.stragglers = stragglers = ce.Stragglers(
        ce.ServiceModel(ce.Pareto(1, 3), "data", 2), unit=0.003, seed=7
    )
    A = small.encode(M, 2, name="M")
    records = [A.run(x).record for x in X[:3]]
    assert ce.read_log(small.log_path)[-3:] == records
    for record, simulated in zip(records, ce.simulate(stragglers, 4, 2, 3), strict=True):
        assert (record.name, record.n, record.k, record.code, record.seed) == ("M", 4, 2, "gaussian", 7)
        assert record.drawn == simulated.drawn
        assert record.elapsed > record.limit == sorted(record.drawn)[1]
        assert sorted(a.outcome for a in record.attempts) == ["done", "done", "stopped", "stopped"]
        assert all(a.end >= record.drawn[a.worker] for a in record.attempts if a.outcome == "done")
        assert {a.node for a in record.attempts} == {"127.0.0.1"}
    assert ce.ServiceModel.from_description(records[0].stragglers["model"]) == stragglers.model


def test_a_timeout_names_the_late_workers_and_is_logged(small):
    A = small.encode(M, 3)
    small.stragglers = ce.Stragglers.fixed({1: 999, 3: float("inf")})
    with pytest.raises(TimeoutError, match=r"worker 1 on 127.0.0.1, worker 3 on 127.0.0.1") as caught:
        A.run(X[0], timeout=0.5)
    last = ce.read_log(small.log_path)[-1]
    assert (last.outcome, last.error, last.used) == ("timeout", str(caught.value), ())
    small.stragglers = None
    np.testing.assert_allclose(A @ X[0], M @ X[0])


@on_both_transports
def test_chunks_use_a_slow_workers_first_pieces(small):
    A = small.encode(M, 3, chunks=4)
    small.stragglers = ce.Stragglers.fixed({2: 0.4, 3: 0.6})
    result = A.run(X[0])
    np.testing.assert_allclose(result.value, M @ X[0], atol=1e-10)
    assert result.record.used == (0, 1, 2, 3)
    assert result.record.limit == pytest.approx(0.3)


@pytest.mark.parametrize("policy", [ce.After, lambda seconds: ce.Speculative(quantile=0.5, minimum=seconds)])
@pytest.mark.parametrize(("code", "hedged"), [("gaussian", (0, 1, 2, 3)), ("repetition", (0, 1, 3))])
def test_redundant_tasks_start_only_for_a_late_job(small, policy, code, hedged):
    assert small.encode(M, 2, code=code, backup=policy(999)).run(X[0]).record.started == (0, 1)
    small.stragglers = ce.Stragglers.fixed({1: 999})
    result = small.encode(M, 2, code=code, backup=policy(0.2)).run(X[1])
    np.testing.assert_allclose(result.value, M @ X[1], atol=1e-10)
    assert set(result.record.started) >= set(hedged) and result.record.limit == 0.2
    assert min(attempt.start for attempt in result.record.attempts if attempt.worker > 1) >= 0.2


def test_a_code_of_ones_own_waits_for_a_set_that_decodes(small):
    A = small.encode(M, 2, code=ce.LinearCode([[1, 0], [2, 0], [0, 1], [1, 1]]))
    small.stragglers = ce.Stragglers.fixed({2: 999, 3: 0.2})
    result = A.run(X[0])
    np.testing.assert_allclose(result.value, M @ X[0], atol=1e-10)
    assert (result.record.used, result.record.limit, A.code) == ((0, 1, 3), 0.2, "linear")


def test_jobs_queue_in_order_of_arrival(small):
    A = small.encode(M, 4)
    small.stragglers = ce.Stragglers.fixed({0: 0.02})
    x = X[0].copy()
    futures = [A.submit(x)]
    x[:] = 0
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(A.run, X[1:12]))
    results.insert(0, futures[0].result())
    np.testing.assert_allclose([result.value for result in results], X[:12] @ M.T, atol=1e-10)
    logged = ce.read_log(small.log_path)[-12:]
    assert [record.job for record in logged] == list(range(12))
    assert [record.arrived for record in logged] == sorted(record.arrived for record in logged)
    assert max(record.waited for record in logged) > 0.02


def test_queued_jobs_can_be_cancelled_time_out_or_lose_their_matrix(small):
    A = small.encode(M, 4)
    small.stragglers = ce.Stragglers.fixed({0: 999})
    hung, cancelled, queued = (A.submit(x) for x in X[:3])
    assert cancelled.cancel()
    with pytest.raises(ce.JobTimeout, match="behind earlier jobs"):
        A.run(X[0], timeout=0.1)
    A.close()
    for future in (hung, queued):
        with pytest.raises(ce.CodedExecError, match="closed"):
            future.result(30)
    with pytest.raises(ce.CodedExecError, match="closed"):
        A @ X[0]


def test_a_callback_may_wait_for_a_job(small):
    A, values = small.encode(M, 4), []
    small.stragglers = ce.Stragglers.fixed({0: 0.3})

    def callback(_):
        assert threading.current_thread() is not threading.main_thread()
        values.append(A @ X[1])

    A.submit(X[0]).add_done_callback(callback)
    eventually(lambda: values)
    np.testing.assert_allclose(values[0], M @ X[1])


def test_shards_that_cannot_fit_are_refused(small):
    tall = np.broadcast_to(np.int8(1), (10**7, 10**6))
    with pytest.raises(ce.CodedExecError, match="do not fit in memory"):
        small.encode(tall, 1)
