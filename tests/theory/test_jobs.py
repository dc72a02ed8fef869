import itertools
import math
from dataclasses import replace

import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

import coded_exec as ce
from coded_exec.theory.prediction import predicted

Model = ce.ServiceModel
PARITY = np.vstack([np.eye(2), np.ones(2)])
PRODUCT = ce.LinearCode(np.kron(PARITY, PARITY))  # (9, 4), of distance 4
LOPSIDED = ce.LinearCode([[1, 0], [2, 0], [0, 1], [3, 0]])  # only task 2 holds the second block

JOBS = [
    (Model(ce.Weibull(1, 0.7), "data", 1), 12, 7, {}),
    (Model(ce.Weibull(1, 0.5), "additive"), 12, 4, {}),
    (Model(ce.Empirical([0.3, 1, 1.1, 2, 17]), "additive", 1), 12, 3, {}),
    (Model(ce.Exponential(1), "server", 1), 11, 4, {"code": "repetition"}),
    (Model(ce.Pareto(1, 3)), 11, 4, {"code": "repetition", "backup": ce.After(4)}),
    (Model(ce.Exponential(1), "data", 1), 12, 9, {"backup": ce.After(2)}),
    (Model(ce.BiModal(20, 0.1)), 12, 4, {"backup": ce.After(3)}),
    (Model(ce.Exponential(1)), 9, 4, {"code": PRODUCT}),
    (Model(ce.Exponential(1)), 4, 2, {"code": LOPSIDED, "backup": ce.After(1)}),
    (Model(ce.Pareto(1, 1.5)), 12, 9, {"chunks": 4}),
    (Model(ce.BiModal(5, 0.3), "data", 2), 6, 4, {"chunks": 3}),
    (Model(ce.Exponential(1), "additive"), 6, 4, {"chunks": 2}),
]


@pytest.mark.parametrize(("model", "n", "k", "options"), JOBS)
def test_theory_agrees_with_the_simulator(model, n, k, options):
    records = ce.simulate(model, n, k, jobs=2500, seed=1, **options)
    job = ce.job_time(model, n, k, **options)
    times = np.array([record.elapsed for record in records])
    for figure, sample in [
        (job.mean, times),
        (job.second_moment, times**2),
        (job.busy, [r.busy for r in records]),
    ]:
        assert figure == pytest.approx(np.mean(sample), abs=4 * stats.sem(sample))
    assert np.quantile(times, 0.875) * 0.998 <= job.quantile(0.9) <= np.quantile(times, 0.925) * 1.002


@pytest.mark.parametrize(
    ("n", "k", "code"), [(9, 4, PRODUCT), (4, 2, LOPSIDED), (7, 3, "repetition"), (7, 3, None)]
)
def test_a_code_is_exact_against_every_pattern_of_slow_tasks(n, k, code):
    generator = {None: np.vander(np.arange(n), k), "repetition": np.eye(k)[np.arange(n) % k]}.get(code)
    generator = code.generator if generator is None else generator
    stuck = sum(
        0.3 ** (n - sum(fast)) * 0.7 ** sum(fast)
        for fast in itertools.product([0, 1], repeat=n)
        if np.linalg.matrix_rank(generator * np.array(fast)[:, None]) < k
    )
    assert ce.expected_time(Model(ce.BiModal(10, 0.3), "data"), n, k, code) == pytest.approx(
        1 + 9 * stuck, rel=1e-12
    )


@pytest.mark.parametrize(
    ("n", "k", "alpha"), [(12, 12, 1.01), (12, 11, 0.51), (10**6, 10**6 - 5, 2), (300, 200, 0.2)]
)
def test_pareto_times_match_the_gamma_formula_even_where_the_mean_barely_exists(n, k, alpha):
    with mpmath.workdps(40):
        power = 1 / mpmath.mpf(alpha)
        want = mpmath.gammaprod([n + 1, n - k + 1 - power], [n - k + 1, n + 1 - power])
    assert ce.expected_time(Model(ce.Pareto(1, alpha), "data"), n, k) == pytest.approx(float(want), rel=1e-9)


def test_quantiles_match_the_beta_distribution():
    for p in 1e-6, 0.5, 0.99, 1 - 1e-9:
        want = 1 + 2 * stats.expon(scale=5).isf(stats.beta(7, 6).ppf(1 - p))
        assert ce.job_time(Model(ce.Exponential(5), delta=1), 12, 6).quantile(p) == pytest.approx(
            want, rel=1e-8
        )
    job = ce.job_time(Model(ce.BiModal(10, 0.25)), 1, 1)
    assert [job.quantile(p) for p in (0.1, 0.75, 0.76)] == [1, 1, 10]
    assert job.sf([[0.5, 1], [9, 10]]).tolist() == [[1, 0.25], [0.25, 0]]


def test_a_sum_of_weibull_times_of_shape_one_is_gamma():
    for k in 1, 4, 6:
        summed, gamma = (
            ce.job_time(Model(distribution, "additive"), 12, k)
            for distribution in (ce.Weibull(2, 1), ce.Exponential(2))
        )
        assert (summed.mean, summed.quantile(0.99)) == pytest.approx(
            (gamma.mean, gamma.quantile(0.99)), rel=1e-6
        )


def test_a_sum_with_a_cusp_matches_direct_convolution():
    distribution = stats.weibull_min(0.5)

    def survival(t):  # both halves of X₁ + X₂ > t, with x = u² to remove the density's pole
        half = integrate.quad(lambda u: math.exp(-u - math.sqrt(t - u * u)), 0, math.sqrt(t / 2))[0]
        return 2 * half + distribution.sf(t / 2) ** 2

    times = [0.01, 1, 10, 100]
    job = ce.job_time(Model(ce.Weibull(1, 0.5), "additive"), 2, 1)
    assert job.sf(times) == pytest.approx([survival(t) ** 2 for t in times], rel=1e-5)


def test_a_sum_of_measured_times_matches_every_combination():
    samples = [0.013, 0.02, 0.021, 0.4, 95]
    sums = [sum(three) for three in itertools.product(samples, repeat=3)]
    want = ce.expected_time(Model(ce.Empirical(sums), "data"), 12, 4)
    assert ce.expected_time(Model(ce.Empirical(samples), "additive"), 12, 4) == pytest.approx(want, rel=1e-3)


def test_what_is_infinite_is_inf():
    heavy = Model(ce.Pareto(1, 0.5))
    assert [ce.expected_time(heavy, 12, k) == math.inf for k in (10, 11, 12)] == [False, True, True]
    assert ce.expected_time(heavy, 12, 6, "repetition") == math.inf
    assert ce.expected_time(Model(ce.Pareto(1, 1)), 4, 2, LOPSIDED) == math.inf
    job = ce.job_time(Model(ce.Pareto(1, 2)), 12, 12)
    assert job.mean < job.second_moment == job.queue(0.01).mean_response == math.inf
    assert ce.job_time(heavy, 12, 12).quantile(0.5) == pytest.approx((1 - 0.5 ** (1 / 12)) ** -2)


def test_the_queue_agrees_with_the_simulator_and_is_inf_when_unstable():
    model = Model(ce.Exponential(1), "data", 1)
    job = ce.job_time(model, 4, 3)
    records = ce.simulate(model, 4, 3, jobs=10_000, arrival_rate=0.2)
    assert job.queue(0.2).mean_response == pytest.approx(np.mean([r.response for r in records]), rel=0.04)
    assert job.queue(1 / job.mean * 1.001).mean_response == math.inf


def test_backup_queue_takes_only_the_shape_of_its_distribution():
    small, large = (ce.backup_queue(ce.BiModal(9 * u, 0.1, u), 8, 100, 0.01, 1.5) for u in (1, 50))
    assert small.mean_response == pytest.approx(large.mean_response)
    single = ce.backup_queue(ce.Exponential(7), 1, work=2, arrival_rate=0.25)  # M/M/1
    assert (single.mean_response, single.throughput, single.total_processing) == pytest.approx((4, 0.5, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ce.expected_time(Model(ce.Pareto(1, 2), "additive"), 12, 8), "divides n"),
        (lambda: ce.expected_time(Model(ce.Exponential(1)), 12, 13), "k must be"),
        (lambda: ce.expected_time(Model(ce.Exponential(1)), 12, 9, backup=ce.Speculative()), "simulate"),
        (lambda: ce.expected_time(Model(ce.Exponential(1)), 40, 20, ce.LinearCode(np.eye(40, 20))), "limit"),
        (lambda: ce.expected_time(Model(ce.Exponential(1)), 1000, 500, chunks=8), "simulate"),
        (lambda: ce.expected_time(Model(ce.Pareto(1, 0.01)), 1000, 500), "float64"),
        (lambda: ce.job_time(Model(ce.Exponential(1)), 2, 1).quantile(99), "such as 0.99"),
        (lambda: ce.backup_queue(ce.Exponential(1), 7, 1, 0, 0), "even"),
        (lambda: ce.backup_queue(ce.Pareto(1, 1), 8, 1, 0), "mean inf"),
        (lambda: ce.best_k(Model(ce.Pareto(1, 0.2)), 4), "infinite at every k"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_record_alone_gives_the_prediction_in_seconds():
    model = Model(ce.Exponential(1))
    stragglers = ce.Stragglers(model, unit=0.01)
    (record,) = ce.simulate(stragglers, 2, 1, jobs=1, backup=ce.After(0.02))
    # The original has mean 2 units. If it outlives the delay of 2, the two race, which saves 1 on average.
    assert predicted(record) == pytest.approx(0.01 * (2 - math.exp(-1)))
    (linear,) = ce.simulate(stragglers, 9, 4, jobs=1, code=PRODUCT)
    assert predicted(linear) == pytest.approx(0.01 * ce.expected_time(model, 9, 4, PRODUCT))
    for change in (
        {"stragglers": None},
        {"kind": "map"},
        {"policy": ce.Speculative().describe()},
        {"chunks": 2},
    ):
        assert predicted(replace(record, **change)) is None
