"""The report and the planner name the same slow workers, and leave equal ones alone."""

import re

import numpy as np
import pytest

import coded_exec as ce
from coded_exec.planning.slow_workers import RankTest
from coded_exec.report.standings import standings


def named(lag, seed, **strategy):
    """The workers that the report marks, and those that the plan warns of, when worker 2 is `lag` times as slow."""
    stragglers = ce.Stragglers.custom(
        lambda job, n, size, rng: size * (1 + 0.2 * rng.exponential(size=n)) * [1, 1, lag, 1]
    )
    records = ce.simulate(stragglers, 4, jobs=100, seed=seed, **strategy)
    warnings = " ".join(ce.plan(records, scaling="server", strategies=["mds"], ks=[4]).warnings)
    warned = re.findall(r"same workers are always the slow ones: ([\d, ]+)\.", warnings)
    return [str(row.worker) for row in standings(records)[0] if row.slow], warned


def test_a_lag_of_15_percent_is_found_in_20_logs_of_20():
    assert [named(1.15, seed, k=4) for seed in range(20)] == [(["2"], ["2"])] * 20


def test_equal_workers_are_not_blamed():
    found = [named(1, seed, k=4 - seed % 2) for seed in range(20)]
    assert all(marked == warned for marked, warned in found)
    assert sum(bool(marked) for marked, _ in found) <= 1  # about 1 log in 100 is a false alarm


@pytest.mark.parametrize("strategy", [{"k": 3}, {"k": 3, "chunks": 4}, {"tolerate": 1}], ids=str)
def test_the_lag_is_found_where_slow_tasks_are_stopped(strategy):
    assert named(1.15, 0, **strategy) == (["2"], ["2"])


def test_ranks_share_ties_put_stopped_tasks_last_and_leave_out_late_backups():
    seconds = np.array([1.0, 2.0, 2.0, 3.0, 3.0, 0.5, 7.0])
    stopped = np.array([0, 0, 0, 0, 1, 1, 0], bool)
    ranks, _ = RankTest(np.array([0] * 6 + [1]), seconds, stopped).judge(np.arange(7))
    assert ranks == pytest.approx([0, 1.5 / 4, 1.5 / 4, 3 / 4, 1, np.nan, np.nan], nan_ok=True)
