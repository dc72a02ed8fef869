import math
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from support import shared

import coded_exec as ce
from coded_exec.data.formats.traces import Trace

RARE = [1.0] * 1960 + [20.0] * 40
HEAVY = 1 + np.random.default_rng(0).pareto(1.5, 3000)


def plan(source, **options):
    return ce.plan(source, 12, scaling="server", **options)


def simulated(chosen, seconds, jobs=3000, **options):
    options |= {"code": chosen.code, "backup": chosen.backup, "chunks": chosen.chunks}
    return ce.simulate(ce.ServiceModel(ce.Empirical(seconds)), 12, chosen.k, jobs, **options)


def test_the_public_traces():
    quiet, mild, wild = (
        plan(shared(f"data/traces/{name}.csv"))
        for name in ("aws_lambda_matmul", "spark_stage_544", "spark_stage_68")
    )
    assert (quiet.k, quiet.gain) == (12, 1)
    assert str(quiet).startswith("Do not code")
    assert (mild.k, round(mild.gain, 1)) == (10, 1.1)
    assert (wild.k, round(wild.gain)) == (8, 8)
    assert mild.interval[1] / mild.interval[0] < 1.2
    assert wild.interval[1] / wild.interval[0] > 3
    assert "Too few samples" in str(wild)
    assert {(p.code, p.backup, p.chunks) for p in (quiet, mild, wild)} == {(None, ce.Immediately(), 1)}


def test_every_family_is_compared_and_each_line_of_python_is_its_strategy():
    class Simulated:
        def encode(self, matrix, k=None, **options):
            return ce.simulate(ce.ServiceModel(ce.Empirical(RARE)), 12, k, jobs=1500, **options)

    rivals = plan(RARE).as_dict()["runners_up"]
    names = (
        "splitting",
        "replication",
        "coding",
        "hedged coding",
        "backups",
        "delayed backups",
        "coding in chunks",
        "adaptive",
    )
    assert {rival["strategy"] for rival in rivals} == set(names)
    for rival in rivals:
        times = [r.elapsed for r in eval(rival["python"], {"cluster": Simulated(), "matrix": None, "ce": ce})]
        assert rival["time"] == pytest.approx(np.mean(times), rel=0.03, abs=4 * np.std(times) / 1500**0.5)


def test_a_cap_on_busy_time_leads_to_hedging():
    chosen = plan(RARE, max_busy=0.85)
    assert isinstance(chosen.backup, ce.After)
    records = simulated(chosen, RARE)
    assert np.mean([r.busy for r in records]) == pytest.approx(0.85 * 12 * np.mean(RARE), rel=0.02)
    assert np.mean([r.elapsed for r in records]) == pytest.approx(chosen.time, rel=0.05)
    assert plan(RARE).time < chosen.time


def test_caps_on_storage_failures_and_k():
    assert plan(HEAVY).k == 7
    assert plan(HEAVY, max_storage=1.2).k == 10
    assert plan(HEAVY, max_storage=1).k == 12
    assert plan(HEAVY, ks=[3, 6, 12]).k == 6
    assert plan([1.0] * 200, tolerate=2).k == 10
    assert plan(HEAVY, tolerate=2, strategies=["backups"]).k <= 4


def test_a_quantile_asks_for_more_redundancy_than_the_mean():
    chosen = plan(RARE, quantile=0.9999)
    assert (plan(RARE).k, chosen.k) == (10, 9)
    assert chosen.time == pytest.approx(12 / 9, rel=0.005)


@pytest.mark.parametrize("quantile", [None, 0.95])
def test_an_arrival_rate_counts_the_queue(quantile):
    chosen = plan(HEAVY, arrival_rate=0.15, quantile=quantile)
    responses = [r.response for r in simulated(chosen, HEAVY, 10_000, arrival_rate=0.15)]
    assert chosen.time == pytest.approx(
        np.quantile(responses, quantile) if quantile else np.mean(responses), rel=0.06
    )
    assert chosen.gain == math.inf  # splitting cannot keep up


def test_overhead_is_added_to_both_sides():
    plain, slowed = plan(RARE), plan(RARE, overhead=10)
    assert slowed.time == pytest.approx(plain.time + 10)
    assert slowed.gain == pytest.approx((plain.time * plain.gain + 10) / slowed.time)


def test_chunks_are_chosen_when_allowed_unless_their_messages_cost_more():
    chosen = plan(HEAVY, strategies=["mds", "chunks"])
    assert chosen.chunks > 1
    assert np.mean([r.elapsed for r in simulated(chosen, HEAVY, 500)]) == pytest.approx(chosen.time, rel=0.04)
    assert plan(HEAVY * 1e-4, strategies=["mds", "chunks"]).chunks == 1


def test_a_map_is_offered_only_backups():
    def records(distribution):
        return [replace(r, kind="map") for r in ce.simulate(ce.ServiceModel(distribution), 12, 12, jobs=100)]

    chosen = ce.plan(records(ce.BiModal(30, 0.05)), 12)
    assert 1 < chosen.backup.seconds < 1.1
    assert chosen.gain > 4
    assert "cluster.map(function, items, backup=ce.After(" in str(chosen)
    assert ce.plan(records(ce.BiModal(1.5, 0.05)), 12).backup is None
    with pytest.raises(ValueError, match="cannot be cut or coded"):
        ce.plan(records(ce.Exponential(1)), 12, strategies=["mds"])


def test_the_interval_is_seeded_and_narrows_with_more_samples():
    few, many = (plan(HEAVY[:count], strategies=["mds"]).interval for count in (150, 3000))
    assert few == plan(HEAVY[:150], strategies=["mds"]).interval != plan(HEAVY[:150], seed=1).interval
    assert many[1] / many[0] < few[1] / few[0]


@pytest.mark.parametrize("seconds", [[1.0], [1, 2, 3], [2.0] * 500, [0, 0, 0, 1.0] * 30, HEAVY * 1e-9])
def test_odd_times_still_get_a_plan(seconds):
    chosen = plan(seconds, strategies=["mds"])
    assert chosen.gain >= 1
    assert ("Too few samples" in str(chosen)) == (len(seconds) < 120)
    assert "slow because of its own data" in str(chosen)


@pytest.mark.parametrize(
    ("stopped", "options"),
    [
        (False, {"max_storage": 1}),
        (False, {"max_storage": 1, "arrival_rate": 1e-7}),
        (True, {"strategies": ["map"]}),
        (True, {"max_storage": 1}),
    ],
)
def test_a_tail_fitted_to_few_times_is_no_ground_for_a_refusal(stopped, options):
    seconds = (
        np.linspace(1, 0.04, 24) ** -3.0
    )  # the quantiles of a Pareto distribution whose mean is infinite
    times = Trace(seconds, censored=seconds == seconds.max()) if stopped else seconds
    chosen = ce.plan(times, 4, **options)
    assert np.median(seconds) < chosen.time <= 4 * seconds.max()
    assert "Too few samples" in str(chosen) and "assumes a light tail" in " ".join(chosen.warnings)
    assert "No model fits well" not in chosen.details


def test_measured_times_are_ground_for_a_refusal():
    with pytest.raises(ValueError, match="no strategy keeps up with 2 jobs a second"):
        ce.plan(np.linspace(1, 0.04, 24) ** -3.0, 4, arrival_rate=2, strategies=["mds"])


@pytest.mark.parametrize("step", [1, 0.0156, 1e-3])
def test_a_coarse_clock_is_allowed_for(step):
    true = 0.9 + np.random.default_rng(0).exponential(0.1, 1000)
    chosen = plan(np.floor(true) * step, strategies=["mds"])
    assert chosen.k == plan(true * step, strategies=["mds"]).k == 12
    assert "too coarse" in chosen.warnings[0]
    assert "too coarse" in plan(np.round(2.5 * true) * step, strategies=["mds"]).warnings[0]
    assert not plan(np.round(100 * true) * step, strategies=["mds"]).warnings
    assert "times are 0" in plan(np.append(true, [0] * 50), strategies=["mds"]).warnings[0]


def test_masked_times_are_left_out():
    times = np.ma.masked_invalid([*HEAVY[:300], math.nan, math.inf])
    times[:20] = np.ma.masked
    expected = plan(HEAVY[20:300]).time
    assert plan(times).time == plan(list(times)).time == expected


def test_without_a_log_the_workers_must_be_given():
    with pytest.raises(ValueError, match="Give workers="):
        ce.plan(RARE)


def warnings(draw, k):
    """Those of twelve workers on three nodes."""
    records = [
        replace(
            r, attempts=tuple(msgspec.structs.replace(a, node=f"host{a.worker // 4}") for a in r.attempts)
        )
        for r in ce.simulate(ce.Stragglers.custom(draw), 12, k, jobs=100)
    ]
    return " ".join(plan(records, strategies=["mds"]).warnings)


@pytest.mark.parametrize("k", [12, 9])
def test_it_says_when_tasks_are_not_independent(k):
    def independent(job, n, size, rng):
        return 1 + rng.exponential(size=n)

    def one_bad_worker(job, n, size, rng):
        return independent(job, n, size, rng) * np.where(np.arange(n) == 5, 4, 1)

    def nodes_stall(job, n, size, rng):
        return independent(job, n, size, rng) + np.repeat(5 * (rng.random(3) < 0.2), 4)

    assert "slow ones" not in warnings(independent, k)
    assert "together" not in warnings(independent, k)
    assert "same workers are always the slow ones: 5." in warnings(one_bad_worker, k)
    assert "slow down together" in warnings(nodes_stall, k)
    assert "slow ones" not in warnings(nodes_stall, k)


def test_a_trace_s_slow_node_is_named():
    nodes = np.array(["a", "b", "c"] * 100)
    assert (
        "same nodes are always the slow ones: 'b'"
        in plan(Trace(HEAVY[:300] * (1 + 3 * (nodes == "b")), nodes=nodes)).warnings[0]
    )


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ([], {}, ValueError, "non-empty"),
        ([1, math.nan], {}, ValueError, "number 1 is nan"),
        ([1, -2], {}, ValueError, "not negative"),
        ([0, 0], {}, ValueError, "above 0"),
        (["1", "2"], {}, TypeError, "list of durations"),
        (None, {}, TypeError, "list of durations"),
        (Trace(np.ones(9), censored=np.ones(9, bool)), {}, ValueError, "no task .* finished"),
        (np.ma.masked_all(5), {}, ValueError, "masked"),
        (Trace(np.ones(2), sizes=np.array([1e-300, 1e300])), {}, ValueError, "sizes run from 1e-300"),
        ([1e-300, 2e-300], {}, ValueError, "durations in seconds"),
        (RARE, {"last": 0}, ValueError, "last must be at least 1"),
        (RARE, {"quantile": 99}, ValueError, "such as 0.99"),
        (RARE, {"tolerate": 12}, ValueError, "tolerate"),
        (RARE, {"strategies": ["magic"]}, ValueError, "mds, hedged"),
        (RARE, {"column": "ms"}, ValueError, "trace file"),
        (RARE, {"tolerate": 3, "max_storage": 1.1}, ValueError, "meets tolerate=3 and max_storage=1.1"),
        (RARE, {"arrival_rate": 2}, ValueError, "keeps up with 2 jobs"),
    ],
)
def test_refusals_name_the_cause(source, options, error, message):
    with pytest.raises(error, match=message):
        plan(source, **options)
