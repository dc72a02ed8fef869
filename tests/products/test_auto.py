import numpy as np
import pytest

import coded_exec as ce

M = np.random.default_rng(0).standard_normal((48, 5))


def disguised(model, unit):
    """The same times through `custom`, so that there is no model to peek at."""
    return ce.Stragglers.custom(lambda job, n, size, rng: unit * model.sample(rng, n, size)[:, 0])


def test_the_choice_is_the_planners_for_the_probes_own_records(cluster):
    cluster.stragglers = disguised(ce.ServiceModel(ce.Exponential(0), "data", delta=1), 0.05)
    A = cluster.encode(M, "auto", tolerate=2, probe=2, name="probed")
    probes = [record for record in cluster.records if record.name == "probed"]
    assert {(record.kind, record.k) for record in probes} == {("probe", 12), ("probe", 6)}
    by_size = [[record for record in probes if record.k == k] for k in (12, 6)]
    # The first job of each size pays for paging the shards in, so it is left out if there are enough others.
    counted = [record for jobs in by_size for record in (jobs[1:] if len(jobs) > 3 else jobs)]
    expected = ce.plan(counted, 12, tolerate=2, strategies=["mds"], ks=range(1, 11))
    assert (A.k, str(A.plan)) == (expected.k, str(expected))
    assert A.k == A.plan.k <= 10 and f"k={A.k}" in str(A.plan)
    np.testing.assert_allclose(A @ M[0], M @ M[0])


def test_times_that_only_grow_with_size_give_the_spares_asked_for():
    """As the probe would see them on a quiet machine."""
    model = ce.ServiceModel(ce.Exponential(0), "data", delta=1)
    records = [record for k in (12, 6) for record in ce.simulate(disguised(model, 0.2), 12, k, 5)]
    assert ce.plan(records, 12, tolerate=2, strategies=["mds"]).k == 10


def test_frequent_long_delays_give_much_redundancy(cluster):
    cluster.stragglers = disguised(ce.ServiceModel(ce.BiModal(0.3, 0.3, fast=0), "data", delta=0.002), 1)
    assert cluster.encode(M, "auto", tolerate=0, probe=4).k <= 6


def test_a_hung_worker_does_not_hang_the_probe_and_is_left_out(cluster):
    cluster.stragglers = ce.Stragglers.fixed({0: 999})
    A = cluster.encode(M, "auto", tolerate=0, probe=2)
    np.testing.assert_allclose(A.run(M[0], timeout=30).value, M @ M[0])


def test_only_sizes_that_can_be_injected_are_chosen(cluster):
    cluster.stragglers = ce.Stragglers(ce.ServiceModel(ce.Pareto(1, 5), "additive"), unit=0.01)
    assert 12 % cluster.encode(M, "auto", probe=1).k == 0


def test_a_probe_that_sees_nothing_says_so(cluster):
    cluster.stragglers = ce.Stragglers.fixed(dict.fromkeys(range(12), 999))
    with pytest.raises(ce.CodedExecError, match="Raise probe="):
        cluster.encode(M, "auto", probe=0.2)


@pytest.mark.parametrize(
    "options", [{"k": "auto", "chunks": 2}, {"k": "auto", "tolerate": 12}, {"k": 6, "tolerate": 1}]
)
def test_refusals(cluster, options):
    with pytest.raises(ValueError, match=r"auto|tolerate"):
        cluster.encode(M, **options)
