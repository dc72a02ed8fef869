"""Sums over scattered parts, against plain loops."""

import itertools
import os
import threading
import time
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import ray
from scipy import sparse
from support import eventually, kill, on_both_transports, paused

import coded_exec as ce
from coded_exec.data.parts import Part
from coded_exec.sums.scattered import Scattered

RNG = np.random.default_rng(0)
X, Y, W = (
    RNG.standard_normal((203, 7)) * np.logspace(-8, 8, 203)[:, None],
    RNG.standard_normal(203),
    np.ones(7),
)


@pytest.fixture
def gradient():
    return lambda part, w: {
        "slope": part[0].T @ (part[0] @ w - part[1]),
        "rows": (len(part[1]), part[1].sum()),
    }


def bits(total):
    return total["slope"].tobytes(), total["rows"]


@on_both_transports
def test_the_same_bits_whoever_answers(small, gradient):
    data = small.scatter((X, Y), tolerate=2, name="samples")
    expected = data.run(gradient, W)
    np.testing.assert_allclose(expected.value["slope"], X.T @ (X @ W - Y))
    assert (len(data), expected.value["rows"][0]) == (16, 203)
    record = ce.read_log(small.log_path)[-1]
    assert (record.kind, record.name, record.k, record.shape) == ("sum", "samples", 2, (16,))
    for hung in itertools.combinations(range(4), 2):
        small.stragglers = ce.Stragglers.fixed(dict.fromkeys(hung, 999))
        result = data.run(gradient, W)
        assert bits(result.value) == bits(expected.value) and not set(result.record.used) & set(hung)
    small.stragglers = ce.Stragglers(ce.ServiceModel(ce.Pareto(1, 1)), unit=0.004)
    results = [data.run(gradient, W) for _ in range(40)]
    assert {bits(result.value) for result in results} == {bits(expected.value)}
    assert any(a.outcome == "done" and a.chunk >= 4 for result in results for a in result.record.attempts)
    simulated = ce.simulate(small.stragglers, 4, jobs=40, tolerate=2, parts=16)
    assert [result.record.drawn for result in results] == [record.drawn for record in simulated]
    assert results[0].record.limit == simulated[0].elapsed


@pytest.mark.parametrize("sizes", [[5], [0, 3], [1, 0, 900, 2, 0, 7, 1]])
def test_few_unequal_and_empty_parts(small, sizes, monkeypatch):
    monkeypatch.setattr("coded_exec.scheduling.adaptive.NO_BASELINE_TIMEOUT", 0.3)  # a lone part has no peer
    parts = [RNG.integers(9, size=size) for size in sizes]
    with small.scatter(parts) as data:
        for slow in None, ce.Stragglers.fixed({0: 999}):
            small.stragglers = slow
            assert data.sum(lambda part: sum(part.tolist())) == np.concatenate(parts).sum()
            assert data.map(lambda part, extra: [len(part), extra], "x") == [[size, "x"] for size in sizes]
    with pytest.raises(ce.CodedExecError, match="closed"):
        data.sum(len)


def test_the_function_is_the_one_passed_with_what_it_captures_now(small, monkeypatch):
    data, scale, keys = small.scatter([1, 2, 3]), np.zeros(1), small._context.master.keys

    def scaled(part):
        return part * scale[0] + float(os.environ["OFFSET"])

    monkeypatch.setenv("OFFSET", "0")
    futures = []
    for scale[0] in range(20):
        futures.append(data.submit(scaled))
    assert [future.result().value for future in futures] == [6 * each for each in range(20)]
    before = next(keys)
    assert [data.sum(scaled), data.sum(scaled), next(keys)] == [114, 114, before + 1]  # it was not sent again
    monkeypatch.setenv("OFFSET", "100")
    assert data.sum(scaled) == 414


@on_both_transports
def test_a_function_may_keep_its_argument_and_reuse_its_result(small):
    kept, out = [], np.zeros(1)

    def stateful(part, w):
        kept.append(w)
        out[0] = part * kept[0][0]
        return out

    data = small.scatter(list(range(16)), tolerate=0)
    assert [data.sum(stateful, np.full(100_000, first))[0] for first in (2.0, 3.0, 4.0)] == [240] * 3


@on_both_transports
def test_large_results_of_many_kinds(small):
    def several(part, w):
        return {
            "w": part * w,
            "none": np.ones((0, 3)),
            "one": np.array(part),
            "mask": w[::2] > 0,
            "loss": 0.5,
        }

    data, w = small.scatter(list(range(16))), RNG.standard_normal((301, 203)).T
    small.stragglers = ce.Stragglers.fixed({0: 0.1})
    total = data.sum(several, w)
    np.testing.assert_allclose(total["w"], 120 * w)
    assert np.array_equal(total["mask"], 16 * (w[::2] > 0)) and total["w"].flags.writeable
    assert (total["none"].shape, total["one"], total["loss"]) == ((0, 3), 120, 8)
    assert all(np.array_equal(result["w"], part * w) for part, result in enumerate(data.map(several, w)))


def test_parts_and_arguments_are_read_only(small):
    for source, load in (X, None), (X, np.array), (sparse.csr_array(X), lambda part: part.copy().data):
        with pytest.raises(ValueError, match="cannot drift apart"):
            small.scatter(source, load=load).sum(lambda part: part.fill(0))
    with pytest.raises(ValueError, match="cannot drift apart"):
        small.scatter(X).sum(lambda part, w: w.fill(0), W)
    frames = small.scatter(pd.DataFrame({"a": Y}))
    assert [frames.sum(lambda part: part.insert(0, "b", 1) or part.size) for _ in range(2)] == [406, 406]


def test_load_may_give_anything_and_its_exception_is_raised(small):
    data = small.scatter(["1/3", "1/6", "1/2"], load=lambda text: (Fraction(text), iter(())))
    assert data.map(lambda part: part[0].denominator) == [3, 6, 2]
    with pytest.raises(ZeroDivisionError) as caught:
        small.scatter(["1/3", "1/0"], load=Fraction)
    assert "part 1" in caught.value.__notes__[0]


def test_a_part_that_cannot_be_rebuilt_gives_its_own_error_however_many_tasks_lie_between(small):
    task = ray.remote(num_cpus=0)(lambda value: 1 / value)
    broken = Part(task.remote(task.remote(0)), 8)
    with pytest.raises(ce.CodedExecError, match="could not load its shard: division by zero") as caught:
        Scattered(small._context, [broken], 4, 0, None, "broken")
    assert type(caught.value.__cause__) is ZeroDivisionError


@on_both_transports
def test_an_exception_comes_at_once_with_its_class_part_and_traceback(small):
    class Rejected(Exception):
        def __init__(self, row, reason):
            super().__init__(f"row {row} is {reason}")

    def fussy(part):
        if part == 2:
            raise Rejected(part, os.fsdecode(b"caf\xe9"))
        return part

    data = small.scatter([0, 1, 2, 3])
    small.stragglers = ce.Stragglers.fixed({0: 999, 1: 999})
    with pytest.raises(Rejected, match="row 2 is caf") as caught:
        data.sum(fussy)
    assert "part 2" in caught.value.__notes__[0] and "in fussy" in caught.value.__notes__[1]
    assert ce.read_log(small.log_path)[-1].outcome == "failed"
    small.stragglers = None
    with pytest.raises(SystemExit):
        data.sum(lambda part: os.sys.exit("why"))
    assert data.sum(abs) == 6


@pytest.mark.parametrize("odd", [4, 5], ids=["on the driver", "on a worker"])
def test_results_that_cannot_be_added_name_the_part(small, odd):
    data = small.scatter(list(range(16)), tolerate=0)
    for usual, other, error in [
        (np.ones(3), np.ones(1), ValueError),
        ({"a": 1}, {"b": 1}, ValueError),
        ((1, 2), {"a": 1}, TypeError),
        (1.0, None, TypeError),
    ]:
        with pytest.raises(error, match=f"part {odd} cannot be added"):
            data.sum(lambda part, usual, other: other if odd <= part < 8 else usual, usual, other)
    assert np.isnan(data.sum(lambda part: np.nan if part == odd else 1.0))


@on_both_transports
def test_kills_and_pauses_change_no_bit_and_lost_copies_are_rebuilt(small, gradient):
    data = small.scatter((X, Y), load=tuple)
    expected, pid = bits(data.sum(gradient, W)), small.workers[0].pid
    with paused(small, 2):
        assert [bits(data.sum(gradient, W)) for _ in range(5)] == [expected] * 5
    kill(small, 0)
    assert bits(data.sum(gradient, W)) == expected
    eventually(lambda: small.workers[0].state == "up" and small.workers[0].pid != pid)
    with paused(small, 1):
        assert bits(data.sum(gradient, W)) == expected


def test_a_part_that_crashes_its_holders_is_named(small):
    data = small.scatter(list(range(8)))
    with pytest.raises(ce.CodedExecError, match="part 5 crashed each worker"):
        data.sum(lambda part: os._exit(1) if part == 5 else part)
    assert data.sum(abs) == 28


def test_a_worker_that_never_returns_from_a_stopped_function_is_replaced(ray_session):
    with ce.Cluster(2, timeout=60) as cluster:
        data, hung = cluster.scatter([1, 2]), cluster.workers[0].pid
        # This is the cluster's timeout, but loading must not be so hurried.
        cluster._context.master._dispatcher.hangs._stop_timeout = 0.5
        assert data.sum(lambda part: time.sleep(999) if os.getpid() == hung else part) == 3
        eventually(lambda: cluster.workers[0].state == "up" and cluster.workers[0].pid != hung)
        with paused(cluster, 1):
            assert data.sum(abs) == 3


@pytest.mark.parametrize("form", [np.array, sparse.csr_array, sparse.csc_matrix, pd.DataFrame])
@pytest.mark.parametrize("kind", [float, complex, np.int8])
def test_gram(small, form, kind):
    matrix = (
        RNG.integers(-99, 99, (30_000, 20)) * (RNG.choice([1, 1j], 20) if kind is complex else 1)
    ).astype(kind)
    G, wide = small.scatter(form(matrix)).gram(), matrix.astype(np.result_type(kind, float))
    expected, before = wide.conj().T @ wide, small.records[-1].job
    for x in RNG.integers(-99, 99, 20, np.int8), RNG.standard_normal((20, 3)) * (1 + 2j):
        np.testing.assert_allclose(G @ x, expected @ x, rtol=1e-9, strict=True)
    assert small.records[-1].job == before + 2
    np.testing.assert_allclose(G.T @ x, expected.T @ x, rtol=1e-9)
    np.testing.assert_allclose(G.H @ x, expected @ x, rtol=1e-9)


def test_refusals(small):
    data = small.scatter((X, Y))
    for call, error, message in [
        (lambda: small.scatter(X, tolerate=4), ValueError, "tolerate"),
        (lambda: small.scatter(np.broadcast_to(1.0, (10**7, 10**5))), ce.CodedExecError, "do not fit"),
        (lambda: data.sum(W), TypeError, "function"),
        (lambda: data.sum(max, threading.Lock()), TypeError, "argument.*cannot be pickled"),
        (lambda: data.map(lambda part: threading.Lock()), TypeError, "part.*cannot be pickled"),
        (data.gram, TypeError, "Scatter the matrix alone"),
        (small.scatter([X, X[:, :2]]).gram, ValueError, "part 1"),
    ]:
        with pytest.raises(error, match=message):
            call()
