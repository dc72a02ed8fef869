import numpy as np
import pytest
from scipy import stats

import coded_exec as ce


@pytest.mark.parametrize(
    ("scaling", "oracle"),
    [("server", stats.expon(1, 6)), ("data", stats.expon(3, 2)), ("additive", stats.gamma(3, 3, 2))],
)
def test_draws_follow_the_scaling(scaling, oracle):
    draws = ce.ServiceModel(ce.Exponential(2), scaling, delta=1).sample(np.random.default_rng(0), 5000, 3)
    assert stats.kstest(draws[:, 0], oracle.cdf).pvalue > 0.01


@pytest.mark.parametrize("scaling", ["server", "data", "additive"])
@pytest.mark.parametrize("distribution", [ce.Exponential(2), ce.Pareto(1, 2)])
def test_chunks_end_in_order_and_leave_the_whole_time_alone(distribution, scaling):
    model = ce.ServiceModel(distribution, scaling, delta=1)
    whole, chunked = (model.sample(np.random.default_rng(1), 50, 3, chunks) for chunks in (1, 4))
    assert (np.diff(chunked) > 0).all()
    assert chunked[:, -1] == pytest.approx(whole[:, 0])


def test_additive_pareto_times_need_a_whole_size():
    with pytest.raises(ValueError, match="divides n"):
        ce.ServiceModel(ce.Pareto(1, 2), "additive").sample(np.random.default_rng(0), 1, 1.5)


@pytest.mark.parametrize("distribution", [ce.BiModal(5, 0.1, 2), ce.Empirical([3, 1]), ce.Weibull(1, 2)])
def test_a_description_gives_the_model_back(distribution):
    model = ce.ServiceModel(distribution, "data", 0.5)
    assert ce.ServiceModel.from_description(model.describe()) == model
