"""Queues, cancels, records, and how clusters and matrices end."""

import concurrent.futures
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
import ray
from scipy import sparse
from support import eventually, on_both_transports, paused, python, running

import coded_exec as ce

M = np.random.default_rng(0).standard_normal((12, 5))
X = np.ones(5)


def test_a_queued_job_times_out_while_the_one_before_it_goes_on(small):
    A = small.encode(M, 4)
    small.stragglers = ce.Stragglers.fixed({0: 999})
    hung = A.submit(X)
    with pytest.raises(ce.JobTimeout, match="behind earlier jobs"):
        A.submit(X, timeout=0.2).result(30)
    assert hung.running() and small.records[-1].outcome == "timeout"
    hung.cancel()


@on_both_transports
def test_cancel_stops_a_job_in_service(small):
    A, called = small.encode(M, 4), []
    small.stragglers = ce.Stragglers.fixed({0: 999})
    hung = A.submit(X)
    hung.add_done_callback(called.append)
    eventually(hung.running)
    assert hung.cancel() and hung.cancelled() and called == [hung]
    assert concurrent.futures.wait([hung], 30).done == {hung}
    small.stragglers = None
    done = A.submit(X, timeout=30)
    assert [record.outcome for record in (done.result().record, small.records[-2])] == ["done", "cancelled"]
    assert not done.cancel()


def test_a_record_is_kept_and_logged_before_its_result_is_delivered(small):
    A, seen = small.encode(M, 3), []
    small.stragglers = ce.Stragglers.fixed(dict.fromkeys(range(4), 0.05))
    future = A.submit(X)
    future.add_done_callback(lambda _: seen.extend([small.records[-1], ce.read_log(small.log_path)[-1]]))
    eventually(lambda: seen)
    assert seen == [future.result().record] * 2


def test_a_callback_that_blocks_holds_up_no_job(small):
    A, entered, leave = small.encode(M, 4), threading.Event(), threading.Event()
    with paused(small, 0):
        A.submit(X).add_done_callback(lambda _: entered.set() or leave.wait())
    assert entered.wait(30)
    try:
        np.testing.assert_allclose(A.submit(X).result(30).value, M @ X)
    finally:
        leave.set()


@on_both_transports
def test_with_several_in_flight_a_hung_job_and_a_long_decode_hold_up_no_other(ray_session, transport):
    with ce.Cluster(2, in_flight=3, transport=transport, timeout=60) as cluster:
        split, spared, tall = (
            cluster.encode(M, 2),
            cluster.encode(M, 1),
            cluster.encode(np.ones((40_000, 5)), 1),
        )
        vectors = np.random.default_rng(0).standard_normal((200, 5, 100))
        leave, codec = threading.Event(), tall._product.codec
        codec.decode = lambda *given: leave.wait() and type(codec).decode(codec, *given)
        with paused(cluster, 0):
            hung, decoding = split.submit(X), tall.submit(X)
            futures = [spared.submit(x) for x in vectors]
            np.testing.assert_allclose(
                [future.result(60).value for future in futures], M @ vectors, atol=1e-10
            )
            assert not hung.done() and not decoding.done()
        leave.set()
        np.testing.assert_allclose(hung.result().value, M @ X)
        assert (decoding.result().value == 5).all()


def test_a_product_too_large_to_return_is_refused_before_it_is_sent(small):
    A, before = small.encode(np.ones((200_000, 2)), 2), len(small.records)
    for x in np.ones((2, 100_000)), np.ones((2, 100_000)).tolist(), sparse.csr_array((2, 10**9)):
        with pytest.raises(ValueError, match="fewer columns"):
            A @ x
    assert len(small.records) == before


def test_no_fault_in_logging_fails_a_job(small, monkeypatch):
    A = small.encode(M, 4, name=os.fsdecode(b"caf\xe9"))
    np.testing.assert_allclose(A @ X, M @ X)
    assert ce.read_log(small.log_path)[-1].name == "caf\\udce9"
    monkeypatch.setattr("coded_exec.records.log.Log.append", lambda *_: 1 / 0)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(A @ X, M @ X)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_leaves_the_cluster_alone(small):
    A, context = small.encode(M, 4), multiprocessing.get_context("fork")
    errors = context.SimpleQueue()
    with paused(small, 0):
        future = A.submit(X)

        def child():
            for use in (lambda: A.run(X, timeout=2), future.result, lambda: small.encode(M, 2)):
                try:
                    use()
                except ce.CodedExecError as error:
                    errors.put(str(error))
            A.close()
            small.close()

        (process := context.Process(target=child)).start()
        process.join(60)
    assert process.exitcode == 0 and all("a fork" in errors.get() for _ in range(3))
    np.testing.assert_allclose(A @ X, future.result().value)


def test_what_lives_on_a_cluster_says_that_it_cannot_be_sent(small):
    data = small.scatter(M)
    for thing in small, small.encode(M, 2), data, data.gram():
        for send in ray.put, ray.remote(num_cpus=0)(lambda _: 0).remote, pickle.dumps:
            with pytest.raises(pickle.PicklingError, match="cannot be sent to another process"):
                send(thing)
        with pytest.raises(TypeError, match="Compute with it there"):
            small.map(lambda _, thing=thing: thing, [0])


def test_a_cluster_is_closed_once_nothing_refers_to_it_its_matrices_or_its_jobs(ray_session):
    cluster = ce.Cluster(1)
    A, pid = cluster.encode(M, 1), cluster.workers[0].pid
    with paused(cluster, 0):
        del cluster
        future = A.submit(X)
        del A
        gc.collect()
    np.testing.assert_allclose(future.result().value, M @ X)
    eventually(lambda: not running(pid))


def test_ctrl_c_anywhere_inside_close_leaks_no_shard(small):
    wanted = small._context.master._supervisor.wanted
    for lines in range(1, 12):
        A, left = small.encode(M, 2, transpose=True), [lines]
        keys = {lease.key for lease in A._resident._copies}

        def interrupt(frame, event, _, left=left):
            left[0] -= event == "line"
            if not left[0]:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            A.close()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        A.close() if lines % 2 else (A := None)
        eventually(lambda keys=keys: not keys & set(wanted.copy()))


def test_a_worker_that_is_told_to_end_does_so_at_once_and_is_restarted(small):
    A, pid = small.encode(M, 4), small.workers[0].pid
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: not running(pid))
    np.testing.assert_allclose(A @ X, M @ X)


def test_a_workers_python_is_never_torn_down_under_its_threads():
    script = """
import atexit, os
from coded_exec.engine.worker import Worker
class Mark:
    def __del__(self, write=os.write):
        write(1, b"torn down")
worker, mark = Worker(), Mark()
atexit.register(print, "a user's handler")
"""
    assert python("-c", script).stdout == "a user's handler\n"
