import sys

import numpy as np
import pytest

import coded_exec as ce
from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.scheduling.forecast import LatencyHistory
from coded_exec.scheduling.simulator import draw, play

DISTRIBUTIONS = [
    ce.Exponential(2),
    ce.Pareto(1, 3.5),
    ce.BiModal(10, 0.3),
    ce.Weibull(1, 0.7),
    ce.Empirical([1, 1, 2, 9]),
]
EXPONENTIAL = ce.ServiceModel(ce.Exponential(1), delta=1)


def agrees(values, expected):
    return abs(np.mean(values) - expected) <= 4 * np.std(values) / np.sqrt(len(values))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=lambda distribution: distribution.name)
@pytest.mark.parametrize("scaling", ["server", "data", "additive"])
def test_mean_time_and_cost_agree_with_theory(distribution, scaling):
    model = ce.ServiceModel(distribution, scaling, delta=0.5)
    records, theory = ce.simulate(model, n=6, k=3, jobs=1500), ce.job_time(model, 6, 3)
    assert agrees([record.elapsed for record in records], theory.mean)
    assert agrees([record.busy for record in records], theory.busy)


def test_a_product_code_agrees_with_theory():
    parity = np.vstack([np.eye(3), np.ones(3)])
    code = ce.LinearCode(np.kron(parity, parity))
    records = ce.simulate(EXPONENTIAL, 16, 9, jobs=1000, code=code)
    assert agrees([record.elapsed for record in records], ce.expected_time(EXPONENTIAL, 16, 9, code=code))
    assert {len(record.used) for record in records} > {9}


@pytest.mark.parametrize("xi", [None, 0, 1.5])
def test_a_poisson_stream_agrees_with_the_backup_queue(xi):
    half, work, rate = 3, 6.0, 0.08
    queue = ce.backup_queue(ce.Weibull(1, 1), 2 * half, work, rate, backup_after=xi)
    model = ce.ServiceModel(ce.Exponential(work / (2 * half)))
    backups = {"k": half, "code": "repetition", "backup": ce.After((xi or 0) * work / half)}
    records = ce.simulate(
        model, 2 * half, jobs=4000, arrival_rate=rate, **({"k": 2 * half} if xi is None else backups)
    )
    assert agrees([record.elapsed for record in records], queue.mean_service)
    assert agrees([record.busy for record in records], queue.total_processing)
    batches = np.reshape([record.response for record in records], (40, -1)).mean(axis=1)
    assert agrees(batches, queue.mean_response)


def test_one_seed_gives_every_strategy_the_same_luck():
    model = ce.ServiceModel(ce.Pareto(1, 2))
    plain, split = ce.simulate(model, 12, 6, 5, seed=3), ce.simulate(model, 12, 12, 5, seed=3)
    chunked = ce.simulate(ce.Stragglers(model, seed=3), 12, 6, 5, chunks=4)
    assert np.allclose([r.drawn for r in plain], 2 * np.array([r.drawn for r in split]))
    assert [r.drawn for r in chunked] == [r.drawn for r in plain]
    assert plain[0].drawn != ce.simulate(model, 12, 6, 1, seed=4)[0].drawn
    for whole, pieces in zip(plain, chunked, strict=True):
        assert whole.elapsed == sorted(whole.drawn)[5]
        assert pieces.elapsed == pytest.approx(np.sort(np.outer(whole.drawn, [0.25, 0.5, 0.75, 1]), None)[23])


def test_hedging_by_hand():
    times = ce.Stragglers.fixed({0: 1, 1: 30, 2: 2, 3: 9})
    (record,) = ce.simulate(times, 4, 2, jobs=1, backup=ce.After(5))
    assert (record.elapsed, record.used, record.started, record.busy) == (
        7,
        (0, 2),
        (0, 1, 2, 3),
        1 + 7 + 2 + 2,
    )
    (record,) = ce.simulate(times, 4, 2, jobs=1, backup=ce.After(40))
    assert (record.elapsed, record.started) == (30, (0, 1))


@pytest.mark.parametrize("code", ["gaussian", "repetition"])
def test_twenty_thousand_workers(code):
    (record,) = ce.simulate(EXPONENTIAL, 20_000, 10_000, jobs=1, code=code)
    pairs = np.reshape(record.drawn, (2, -1)).min(axis=0)
    assert record.elapsed == (sorted(record.drawn)[9999] if code == "gaussian" else pairs.max())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 13}, "k must be from 1 to 12"),
        ({"k": 5, "model": ce.ServiceModel(ce.Pareto(1, 2), "additive")}, "whole task size"),
        ({"jobs": 10**9}, "limit"),
        ({"code": "fountain"}, "code must be one of"),
        ({"code": "repetition", "chunks": 2}, "chunks"),
        ({"model": ce.Stragglers.fixed({12: 1})}, "workers are 0 to 11"),
        ({"model": ce.Stragglers.custom(lambda job, n, size, rng: [1, 2])}, "must return 12 times"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        ce.simulate(**{"model": EXPONENTIAL, "n": 12, "k": 6, **arguments})


def steps_of_a_sum(parts, times, in_halves):
    """How many lines of Python a sum runs, plus how many pieces it copies in slices of what the workers hold."""
    steps = 0

    class Counted(list):
        def __getitem__(self, index):
            nonlocal steps
            steps += len(range(len(self))[index]) if isinstance(index, slice) else 0
            return super().__getitem__(index)

    def trace(frame, event, argument):
        nonlocal steps
        steps += 1
        return trace

    code, before = ReplicatedParts(4, 3, parts=parts, hosts=("",) * 4), sys.gettrace()
    sys.settrace(trace)
    try:
        if (
            in_halves
        ):  # worker 1 alone can make up for the start of worker 0's share, and worker 2 for its end
            late, *others = map(list, code.shares)
            spares = late[: len(late) // 2], late[len(late) // 2 :], []
            vars(code)["held"] = [late, *(own + spare for own, spare in zip(others, spares, strict=True))]
        vars(code)["held"] = [Counted(pieces) for pieces in code.held]
        job, _ = play(code, LatencyHistory(), draw(ce.Stragglers.fixed(times), 0, code)[0])
    finally:
        sys.settrace(before)
    assert sorted(job.pieces) == list(range(parts))
    return steps


@pytest.mark.parametrize(("slowest", "in_halves"), [(2, False), (3000, False), (3000, True)])
def test_the_work_of_a_sum_with_a_late_worker_grows_in_step_with_its_parts(slowest, in_halves):
    times = {0: slowest, 1: 1, 2: 3 if in_halves else 1, 3: 1}
    assert steps_of_a_sum(2000, times, in_halves) < 10.5 * steps_of_a_sum(200, times, in_halves)
