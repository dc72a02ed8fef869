"""The claims of Peng, Soljanin and Whiting, and of Hirai, Masuyama, Kasahara and Takahashi."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate, special

import coded_exec as ce

Model, time = ce.ServiceModel, ce.expected_time


def best_divisor(model, n):
    return ce.best_k(model, n, divisors_only=True)


@pytest.mark.parametrize("delta", [0, 1, 10])
def test_theorem_1_replication_is_best_for_exponential_server_times(delta):
    model = Model(ce.Exponential(5), "server", delta)
    assert (np.diff([time(model, 12, k) for k in range(1, 13)]) > 0).all()
    assert ce.best_k(model, 12) == ce.closed_form_k(model, 12) == 1


@pytest.mark.parametrize(("n", "d"), list(itertools.product([5, 12, 1000], [0.0013, 0.11, 1.01, 9.7])))
def test_theorem_2_the_best_k_for_exponential_data_times(n, d):
    model = Model(ce.Exponential(3), "data", 3 * d)
    best = ce.best_k(model, n)
    assert best == next(k for k in range(1, n + 1) if k * (k + 1) >= n * d * (n - k))
    assert ce.closed_form_k(model, n) == pytest.approx(max(1, n * (math.sqrt(d + d * d / 4) - d / 2)))
    assert abs(best - ce.closed_form_k(model, n)) < 1


def test_theorem_3_replication_of_additive_exponential_times():
    n = 6

    def integrand(t):
        return math.exp(-t) * sum((t / n) ** j / math.factorial(j) for j in range(n)) ** n / n

    assert time(Model(ce.Exponential(1), "additive"), n, 1) == pytest.approx(
        integrate.quad(integrand, 0, 400)[0]
    )


def test_theorem_4_splitting_beats_replication_from_four_workers():
    model = Model(ce.Exponential(1), "additive")
    assert [time(model, n, n) < time(model, n, 1) for n in (2, 3, 4, 12, 300)] == [
        False,
        False,
        True,
        True,
        True,
    ]


@pytest.mark.parametrize("n", [2, 4, 12, 100])
def test_theorem_5_rate_one_half_dominates_splitting(n):
    model, times = Model(ce.Exponential(1), "additive"), np.geomspace(0.01, 50, 200)
    assert (ce.job_time(model, n, n // 2).sf(times) <= ce.job_time(model, n, n).sf(times) + 1e-15).all()


@pytest.mark.parametrize(("alpha", "optimum"), [(1.5, 6.8), (2, 7.67), (3, 8.75), (5, 9.83)])
def test_theorem_6_the_best_k_for_pareto_server_times(alpha, optimum):
    model = Model(ce.Pareto(1, alpha))
    assert ce.closed_form_k(model, 12) == pytest.approx(optimum, abs=0.005)
    assert ce.best_k(model, 12) == math.ceil(optimum)
    assert ce.best_k(model, 502) == math.ceil(ce.closed_form_k(model, 502))


def test_theorem_7_splitting_beats_replication_for_additive_pareto_times():
    model, n = Model(ce.Pareto(1, 4.5), "additive"), 100
    bound = n * (4.5 / 3.5 - 1) * (1 - 21 * 9 / n**2) ** n
    assert time(model, n, 1) > bound > time(model, n, n)


@pytest.mark.parametrize("distribution", [ce.Weibull(1, 0.7), ce.BiModal(10, 0.2), ce.Empirical([1, 2, 9])])
def test_corollary_1_and_for_any_distribution_with_a_fourth_moment(distribution):
    assert time(Model(distribution, "additive"), 60, 60) < time(Model(distribution, "additive"), 60, 1)


@pytest.mark.parametrize("scaling", ["server", "additive"])
def test_propositions_1_and_2_split_when_slow_is_at_most_twice_fast(scaling):
    for slow, chance in itertools.product([1.2, 2], [0.01, 0.3, 0.9]):
        assert best_divisor(Model(ce.BiModal(slow, chance), scaling), 12) == 12


def test_proposition_1_holds_only_among_divisors():
    assert ce.best_k(Model(ce.BiModal(2, 0.1)), 12) < 12


@pytest.mark.parametrize(
    ("scaling", "delta", "below", "above", "threshold"),
    [("server", 0, 1 / 0.5, 10 / 0.8, 9 / 10), ("data", 5, 5 / 0.5 + 1, 5 / 0.8 + 10, 9 / 14)],
)
def test_theorems_8_and_9_the_limits_of_bimodal_times(scaling, delta, below, above, threshold):
    model, n = Model(ce.BiModal(10, 0.4), scaling, delta), 10_000
    for rate, limit in (0.5, below), (0.8, above):
        assert ce.large_n_time(model, rate) == pytest.approx(limit)
        assert time(model, n, round(rate * n)) == pytest.approx(limit)
    assert ce.large_n_time(model, 0.6) == pytest.approx(time(model, n, 6000), rel=0.01)
    for chance, rate in (threshold - 0.04, 1.04 - threshold), (threshold + 0.04, 1):
        model = Model(ce.BiModal(10, chance), scaling, delta)
        assert ce.closed_form_k(model, n) == pytest.approx(rate * n)
        assert 0 <= rate - ce.best_k(model, n) / n < 0.02


def test_the_limit_of_continuous_times_is_a_quantile():
    model = Model(ce.Pareto(1, 2), "data", 5)
    assert ce.large_n_time(model, 0.75) == pytest.approx(5 / 0.75 + 2)
    assert ce.large_n_time(model, 1) == math.inf
    assert ce.large_n_time(Model(ce.BiModal(10, 0.1)), 1) == 10
    with pytest.raises(ValueError, match="no closed form"):
        ce.closed_form_k(model, 12)


def test_conjecture_1_is_false_both_ways():
    light = Model(ce.Weibull(1, 2))
    assert (time(light, 12, 1), time(light, 12, 6)) == pytest.approx((3.070, 1.582), abs=5e-4)
    bimodal = Model(ce.BiModal(100, 0.6))
    assert (time(bimodal, 12, 1), time(bimodal, 12, 2)) == pytest.approx((14.586, 17.637), abs=5e-4)
    assert best_divisor(bimodal, 12) == 1
    shifted = 0.007 + ce.Exponential(1).isf((np.arange(200_000) + 0.5) / 200_000)  # δ/W < 1/(n(n − 1))
    assert best_divisor(Model(ce.Empirical(shifted)), 12) == 1


@pytest.mark.parametrize(
    ("distribution", "n", "replication", "splitting"),
    [
        (ce.BiModal(10, 0.1), 2, 2.3258, 2.71),
        (ce.BiModal(1000, 0.05), 4, 5.183, 186.3),
        (ce.Exponential(1), 2, 1.25, 1.5),
        (ce.Exponential(1), 3, 1.683, 1.833),
        (ce.Pareto(1, 1.3), 13, 22.73, 28.58),
    ],
)
def test_conjectures_2_and_3_are_false(distribution, n, replication, splitting):
    model = Model(distribution, "additive")
    assert (time(model, n, 1), time(model, n, n)) == pytest.approx((replication, splitting), rel=5e-4)
    assert best_divisor(model, n) == 1


def test_the_search_finds_what_trying_every_k_finds():
    for model in (
        Model(ce.BiModal(10, 0.6)),
        Model(ce.Weibull(1, 0.7), "data", 1),
        Model(ce.Empirical([1, 3, 40])),
    ):
        assert ce.best_k(model, 60) == 1 + np.argmin([time(model, 60, k) for k in range(1, 61)])
    assert ce.best_k(Model(ce.Exponential(0), "server", 1), 12) == 12  # flat, so the cheapest


@pytest.mark.parametrize("shape", [0.25, 1, 4])
def test_backups_of_weibull_times_match_the_printed_sum_and_cost(shape):
    m, work = 5, 100
    scale = work / m / special.gamma(1 + 1 / shape)
    terms = [(-1) ** (j - 1) * math.comb(m, j) * (2 * j) ** (-1 / shape) for j in range(1, m + 1)]
    queue = ce.backup_queue(ce.Weibull(1, shape), 2 * m, work, 0, backup_after=0)
    assert queue.mean_service == pytest.approx(special.gamma(1 + 1 / shape) * scale * sum(terms))
    assert queue.total_processing == pytest.approx(2 ** (1 - 1 / shape) * work)


def test_only_delayed_backups_of_pareto_times_save_work():
    none, at_once, delayed = (
        ce.backup_queue(ce.Pareto(1, 2.007), 200, 3e7, 3e-8, xi) for xi in (None, 0, 1.5)
    )
    assert at_once.total_processing == pytest.approx(4 * 3e7 * 1.007 / 3.014)
    assert delayed.total_processing < none.total_processing == pytest.approx(3e7)
    assert at_once.mean_response < delayed.mean_response < none.mean_response
