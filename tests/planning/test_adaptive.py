"""Products with no k, and sums."""

import numpy as np
import pytest

import coded_exec as ce
from coded_exec.planning.timings import timings

PARETO = ce.ServiceModel(ce.Pareto(1, 2.5))
QUIET = ce.Stragglers.custom(lambda job, n, size, rng: size * rng.uniform(1, 1.02, n))
ONE_SLOW = ce.Stragglers.custom(lambda job, n, size, rng: size * rng.uniform(1, 1.02, n) * [1, 1, 1, 1, 1, 4])


def mean(records):
    return np.mean([record.elapsed for record in records])


def test_no_k_is_always_shown_and_chosen_only_when_asked_for_or_used():
    fixed = ce.simulate(PARETO, 6, 6, 150) + ce.simulate(PARETO, 6, 3, 150, seed=1)
    for chosen in ce.plan(fixed), ce.plan(fixed, strategies=["mds"]):
        assert (chosen.strategy, chosen.tolerate) == ("coding", None)
        assert "cluster.encode(matrix, tolerate=" in str(chosen)
    used = ce.simulate(PARETO, 6, jobs=150, tolerate=2)
    for chosen in ce.plan(fixed, strategies=["mds", "adaptive"]), ce.plan(used):
        assert (chosen.strategy, chosen.k, chosen.chunks) == ("adaptive", 6 - chosen.tolerate, 1)
        true = mean(ce.simulate(PARETO, 6, jobs=400, seed=2, tolerate=chosen.tolerate))
        assert chosen.time == pytest.approx(true, rel=0.07)
    assert chosen.interval[0] < ce.expected_time(PARETO, 6, 6) / true < chosen.interval[1]


def test_no_k_keeps_to_the_caps():
    times = 1 + np.random.default_rng(0).pareto(1.5, 2000)
    options = {"scaling": "server", "strategies": ["adaptive"]}
    assert ce.plan(times, 6, **options).tolerate > 1
    assert ce.plan(times, 6, max_storage=1.25, **options).tolerate == 1
    assert ce.plan([1.0] * 100, 6, **options).k == 6
    assert ce.plan([1.0] * 100, 6, tolerate=2, **options).tolerate == 2


@pytest.mark.parametrize(
    "model",
    [PARETO, ce.ServiceModel(ce.BiModal(4, 0.2)), ce.ServiceModel(ce.Exponential(1), "data", 2)],
    ids=str,
)
def test_the_pieces_of_late_workers_show_the_scaling_and_what_their_shares_would_have_taken(model):
    records = ce.simulate(model, 6, jobs=200, tolerate=3)
    found = timings(records, None)
    assert found.scaling == model.scaling
    drawn = np.array([record.drawn for record in records])[found.jobs, found.workers]
    true = drawn / 2 if model.scaling == "server" else drawn - model.delta  # they were drawn at size 2
    assert np.mean(np.isclose(found.seconds, true) | (found.stopped & (found.seconds < true))) > 0.95
    data = ce.plan(records, ks=[3, 5, 6]).as_dict()
    assert [row["agrees"] for row in data["measured"]] == [True]
    for row in data["each_k"]:
        assert row["time"] == pytest.approx(ce.expected_time(model, 6, row["k"]), rel=0.15)


@pytest.mark.parametrize(("logged", "parts"), [(0, 24), (1, 20)])  # 6 workers do not divide 20 parts
def test_a_sum_is_advised_how_many_copies_to_keep(logged, parts):
    def run(stragglers, tolerate):
        return ce.simulate(stragglers, 6, jobs=40, tolerate=tolerate, parts=parts)

    quiet = run(QUIET, logged)
    assert ce.plan(quiet).tolerate == 0
    assert ce.plan(quiet, tolerate=1).tolerate == 1
    chosen = ce.plan(run(ONE_SLOW, logged))
    assert (chosen.tolerate, chosen.time) == (1, pytest.approx(mean(run(ONE_SLOW, 1)), rel=0.05))
    data = chosen.as_dict()
    assert (data["python"], data["storage"]) == ("cluster.scatter(data, tolerate=1)", 2)
    assert data["splitting"]["time"] == pytest.approx(4.04, rel=0.02)
    with pytest.raises(ValueError, match="only strategy is 'sum'"):
        ce.plan(quiet, strategies=["mds"])
