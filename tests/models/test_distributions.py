import numpy as np
import pytest
from scipy import stats

import coded_exec as ce

TIMES = np.array([-1, 0, 0.5, 1, 2, 2.5, 7, 40])


@pytest.mark.parametrize(
    ("distribution", "oracle"),
    [
        (ce.Exponential(5), stats.expon(scale=5)),
        (ce.Pareto(2, 1.5), stats.pareto(1.5, scale=2)),
        (ce.Weibull(3, 0.5), stats.weibull_min(0.5, scale=3)),
        (ce.BiModal(7, 0.25, fast=2), stats.rv_discrete(values=([2, 7], [0.75, 0.25]))),
        (ce.Empirical([7, 1, 2, 2]), stats.rv_discrete(values=([1, 2, 7], [0.25, 0.5, 0.25]))),
        (ce.Exponential(0), stats.rv_discrete(values=([0], [1]))),
    ],
)
def test_survival_and_its_inverse_match_scipy(distribution, oracle):
    assert distribution.sf(TIMES) == pytest.approx(oracle.sf(TIMES))
    assert distribution.sf(2.5) == pytest.approx(oracle.sf(2.5))
    q = np.array([0.001, 0.2, 0.3, 0.9])
    assert distribution.isf(q) == pytest.approx(oracle.isf(q))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ce.Exponential(-1),
        lambda: ce.Pareto(0, 2),
        lambda: ce.Weibull(1, float("nan")),
        lambda: ce.BiModal(10, 1.5),
        lambda: ce.BiModal(0.5, 0.1),
        lambda: ce.Empirical([]),
        lambda: ce.Empirical([1, -1]),
    ],
)
def test_impossible_parameters_are_refused(make):
    with pytest.raises(ValueError):
        make()
