from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import coded_exec as ce
from coded_exec.data.formats.traces import Trace
from coded_exec.planning.lifetables import life_tables
from coded_exec.planning.timings import timings

Model = ce.ServiceModel


def probe(model, jobs=150):
    """Records with every trace of the injected model removed."""
    records = ce.simulate(model, 12, 12, jobs, seed=0) + ce.simulate(model, 12, 6, jobs, seed=1)
    return [replace(record, stragglers=None, drawn=None, limit=None) for record in records]


def plan(source, **options):
    return ce.plan(source, 12, strategies=["mds"], **options)


@pytest.mark.parametrize("scaling", ["server", "data", "additive"])
@pytest.mark.parametrize(
    "distribution", [ce.Exponential(5), ce.Pareto(1, 3), ce.BiModal(10, 0.4), ce.Weibull(2, 0.6)]
)
def test_two_sizes_show_the_family_the_scaling_and_the_best_k(distribution, scaling):
    model = Model(distribution, scaling, delta=1)
    chosen = plan(probe(model))
    assert (chosen.family, chosen.scaling) == (distribution.name, scaling)
    true = ce.expected_time(model, 12, chosen.k)
    assert true <= 1.05 * ce.expected_time(model, 12, ce.best_k(model, 12))
    assert chosen.time == pytest.approx(true, rel=0.15)
    assert not chosen.warnings


def test_the_survival_curve_is_kaplan_meier():
    rng = np.random.default_rng(0)
    true, cut = rng.exponential(size=(2, 300)).round(2)
    seconds, stopped = np.minimum(true, cut), cut < true
    (table,) = life_tables(timings(Trace(seconds, censored=stopped), 12))
    oracle = stats.ecdf(stats.CensoredData.right_censored(seconds, stopped)).sf
    assert table.survival == pytest.approx(oracle.evaluate(table.times + 1e-9))


def test_stopped_tasks_are_not_taken_as_finished():
    model = Model(ce.Pareto(1, 2))
    records = ce.simulate(model, 12, 8, jobs=400)
    censored = plan(records, scaling="server")
    naive = plan([(a.end - a.start) / a.size for r in records for a in r.attempts], scaling="server")
    true = ce.expected_time(model, 12, 12) / ce.expected_time(model, 12, censored.k)
    assert censored.interval[0] < true < censored.interval[1]
    assert naive.gain < 0.6 * true
    assert any("always stopped" in warning for warning in censored.warnings)


@pytest.mark.parametrize("backup", [None, ce.After(3)])
def test_tasks_stopped_at_the_instant_they_would_end_are_not_taken_as_slow(backup):
    records = ce.simulate(Model(ce.BiModal(10, 0.4)), 12, 6, jobs=400, backup=backup)
    best = plan(records, scaling="server").as_dict()["fits"][0]
    assert best["family"] == "bimodal"
    assert best["excess"] == pytest.approx({"slow": 9, "probability": 0.4}, rel=0.07)


def test_the_measured_times_are_used_where_no_model_fits():
    rng = np.random.default_rng(0)
    seconds = rng.choice([1, 3, 20], 3000, p=[0.6, 0.35, 0.05]) * rng.uniform(0.8, 1.2, 3000)
    chosen, model = plan(seconds, scaling="server"), Model(ce.Empirical(seconds))
    assert chosen.family == "empirical"
    assert chosen.k == ce.best_k(model, 12)
    assert chosen.time == pytest.approx(ce.expected_time(model, 12, chosen.k), rel=0.02)
    assert not any(fit["good"] for fit in chosen.as_dict()["fits"])


def test_a_light_tailed_fit_is_shown_to_miss_a_heavy_tail():
    seconds = 1 + np.random.default_rng(0).pareto(2, 5000)
    fits = {fit["family"]: fit for fit in plan(seconds, scaling="server").as_dict()["fits"]}
    assert fits["pareto"]["good"]
    assert fits["pareto"]["excess"]["alpha"] == pytest.approx(2, rel=0.1)
    assert fits["exponential"]["tail_error"] < -0.2


def test_one_size_scales_whole_under_server_and_shows_each_scaling_if_none_is_given():
    seconds = 1 + np.random.default_rng(0).exponential(size=4000)
    chosen = plan(seconds)
    assert chosen.time == pytest.approx(
        ce.expected_time(Model(ce.Empirical(seconds)), 12, chosen.k), rel=0.02
    )
    data, additive = chosen.as_dict()["other_scalings"]
    for found in data, additive:
        model = Model(ce.Exponential(1), found["scaling"], delta=1)
        assert found["time"] == pytest.approx(ce.expected_time(model, 12, ce.best_k(model, 12)), rel=0.03)
    assert "Assumed server scaling" in " ".join(str(chosen).split())


def test_a_cluster_s_overhead_and_jitter_do_not_mislead():
    model = Model(ce.Exponential(0.01), "data", 0.01)

    def draw(job, n, size, rng):
        return model.sample(rng, n, size)[:, 0] + 4e-4 + rng.gamma(2, 3e-4, n) + rng.exponential(3e-4)

    chosen = plan(probe(ce.Stragglers.custom(draw), jobs=20))
    assert chosen.scaling == "data"
    assert abs(chosen.k - ce.best_k(model, 12)) <= 1


def test_a_trace_s_sizes_show_the_scaling():
    rng = np.random.default_rng(0)
    for sizes in rng.choice([100.0, 200.0], 4000), rng.uniform(50, 200, 4000):
        assert plan(Trace(sizes * (1 + rng.exponential(size=4000)), sizes=sizes)).scaling == "server"
        assert plan(Trace(sizes + rng.exponential(100, 4000), sizes=sizes)).scaling == "data"


@pytest.mark.parametrize("options", [{"chunks": 4}, {"backup": ce.After(2)}, {"code": "repetition"}])
def test_logs_of_every_strategy_give_the_distribution_of_whole_tasks(options):
    model = Model(ce.Pareto(1, 2))
    chosen = plan(ce.simulate(model, 12, 6, jobs=300, **options), scaling="server")
    assert chosen.time == pytest.approx(ce.expected_time(model, 12, chosen.k), rel=0.05)
    assert abs(chosen.k - 8) <= 1


def test_a_log_of_several_matrices_is_not_pooled():
    def named(name, unit, jobs):
        records = ce.simulate(ce.Stragglers(Model(ce.Pareto(1, 3)), unit), 12, 12, jobs)
        return [replace(record, name=name) for record in records]

    records = named("small", 0.01, 60) + named("large", 1, 50)
    small, large = plan(records, scaling="server"), plan(records, scaling="server", name="large")
    assert large.time / small.time == pytest.approx(100, rel=0.1)
    assert "'large'" in str(small)
    with pytest.raises(ValueError, match="'small', 'large'"):
        plan(records, name="medium")


def test_a_log_plans_the_same_job_on_more_workers():
    model = Model(ce.Pareto(1, 3))
    chosen = ce.plan(ce.simulate(model, 12, 12, 200), 24, scaling="server", strategies=["mds"])
    assert chosen.time == pytest.approx(ce.expected_time(model, 24, chosen.k) / 2, rel=0.05)
