from dataclasses import replace

import numpy as np
import pytest
from harness.estimates import doubt, overhead_claim, ratio_of_means, sampled_rows
from harness.lab import Lab, Sample
from harness.measure import Problem
from harness.results import Row
from harness.trials import Effort, Point
from kinds.tradeoff import best_k_claim
from scipy import stats

import coded_exec as ce
from coded_exec.records.log import Log

EFFORT = Effort(40, 1, 100, 2, 200, 5, 5, 200, 10_000)


def test_a_plain_mean_gets_students_interval():
    values = np.random.default_rng(0).exponential(size=9)
    mean, margin = ratio_of_means(values)
    assert (mean - margin, mean + margin) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_intervals_cover_a_ratio_of_correlated_jobs():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        drift = np.repeat(rng.normal(size=(2, 40)), 10, axis=1)
        ratio, margin = ratio_of_means(30 + drift[0], 10 + drift[1], correlated=True)
        covered.append(abs(ratio - 3) <= margin)
    assert 0.92 < np.mean(covered) < 0.98


@pytest.mark.parametrize(
    ("law", "k", "queued", "reason"),
    [
        (ce.Pareto(1, 2), 12, False, "the variance is infinite"),
        (ce.Pareto(1, 3), 12, True, "the variance of the wait is infinite"),
        (ce.BiModal(1000, 1e-5), 12, False, "most of the variance lies in jobs too rare for this sample"),
        (ce.Pareto(1, 2), 6, True, ""),
        (ce.BiModal(1, 0.5), 4, False, ""),
    ],
)
def test_where_an_interval_means_nothing(law, k, queued, reason):
    point = Point("", ce.ServiceModel(law), 12, k)
    assert doubt(point, Sample.of(point.simulate(100, 0)), queued) == reason


def logged(folder, overheads):
    """A lab whose log holds simulated jobs, each k with its own overhead in seconds."""
    model = ce.ServiceModel(ce.BiModal(1.5, 0.5), "data", 0.25)
    points, lab = [Point("test", model, 2, k) for k in overheads], Lab(folder, EFFORT, 0, False)
    lab.add([points])
    log = Log(lab.log)
    for point in points:
        trial = lab.trials[point]
        for job in ce.simulate(trial.stragglers, 2, point.k, len(trial.ideal)):
            log.append(replace(job, name="test", elapsed=job.elapsed + overheads[point.k]))
    log.close()
    lab.read()
    return lab, points


def test_overhead_is_told_from_luck(tmp_path):
    lab, points = logged(tmp_path, {1: 0.008, 2: 0.0})
    slow, quick = (sampled_rows(lab, Row("", "theory", p.k, 1.625), [p])[1] for p in points)
    assert slow.misses_theory_through == "overhead" and "through overhead" in slow.note
    assert slow.median_overhead == pytest.approx(0.2, rel=0.02)
    assert not quick.misses_theory_through and not quick.note
    assert [overhead_claim(lab, [point]).holds for point in points] == [False, True]
    assert best_k_claim(lab, points, "").holds is None  # both k take 1.625 on average


def test_a_wrong_product_stops_the_run_for_good(tmp_path, cluster):
    problem = Problem(tmp_path / "jobs.jsonl")
    ((x, expected),) = problem.cases(1)
    with cluster.encode(problem.matrix, 6) as matrix:
        result = matrix.run(x)
    problem.check(result, expected)
    expected[7] += 1
    with pytest.raises(ce.AccuracyError, match="wrong product"):
        problem.check(result, expected)
    assert "k=6" in (tmp_path / "wrong-product.txt").read_text()
