"""Planning from what a log shows beyond one distribution: unequal workers, whole jobs' times, and change."""

import math
from dataclasses import replace

import numpy as np
import pytest

import coded_exec as ce
from coded_exec.data.formats.traces import Trace
from coded_exec.planning.changes import changes
from coded_exec.planning.differences import of_items, of_workers
from coded_exec.planning.timings import timings
from coded_exec.records import Attempt


def speeds(factors, noise=0.0):
    return ce.Stragglers.custom(
        lambda job, n, size, rng: size * np.multiply(factors, 1 + noise * rng.exponential(size=n))
    )


def log(stragglers, n, *ks, jobs=50, **options):
    return [record for k in ks for record in ce.simulate(stragglers, n, k, jobs, seed=k, **options)]


def mean(records):
    return np.mean([record.elapsed for record in records])


def plan(source, **options):
    return ce.plan(source, **{"strategies": ["mds"]} | options)


def said(chosen):
    return " ".join(chosen.warnings)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize(
    ("factors", "k", "time"), [([1, 1, 3, 3], 2, 2), ([1, 1, 1, 5], 3, 4 / 3), ([5, 1, 5, 5], 1, 4)]
)
def test_each_worker_is_modelled(factors, k, time, noise):
    records = log(speeds(factors, noise), 4, 4, 2)
    chosen = ce.plan(records)
    assert (chosen.workers, chosen.k, chosen.tolerate) == (4, k, None)
    assert chosen.time == pytest.approx(time, rel=0.03)
    assert chosen.gain == pytest.approx(max(factors) / time, rel=0.03)
    # With only splitting to consider, the same figures come without simulating the runners-up.
    data = plan(records, ks=[4], scaling="server").as_dict()
    found = np.array([row["factor"] for row in data["each_worker"]])
    assert found / found.min() == pytest.approx(factors, rel=0.02)
    assert [row["agrees"] for row in data["measured"]] == [True, True]
    assert "slow ones" in said(chosen)


def test_every_strategy_on_unequal_workers_takes_what_the_simulator_shows():
    stragglers = speeds([3, 1, 1, 2, 1, 1], noise=0.5)

    class Simulated:
        def encode(self, matrix, k=None, **options):
            return ce.simulate(stragglers, 6, k, 400, **options)

    data = ce.plan(log(stragglers, 6, 6, 3, jobs=200)).as_dict()
    plain = np.mean([record.busy for record in Simulated().encode(None, 6)])
    assert len(data["runners_up"]) >= 7
    for option in data, *data["runners_up"]:
        records = eval(option["python"], {"cluster": Simulated(), "matrix": None, "ce": ce})
        assert option["time"] == pytest.approx(mean(records), rel=0.07), option
        assert option["busy"] == pytest.approx(np.mean([r.busy for r in records]) / plain, rel=0.07), option


def test_a_worker_that_pauses_has_a_distribution_of_its_own():
    def draw(job, n, size, rng):
        return size * rng.uniform(1, 1.1, n) + (np.arange(n) == 2) * 20 * (rng.random() < 0.3)

    chosen = plan(log(ce.Stragglers.custom(draw), 6, 6, 3, jobs=100))
    assert (chosen.k, chosen.time) == (5, pytest.approx(1.2 * 1.08, rel=0.03))
    assert [row["worker"] for row in chosen.as_dict()["each_worker"] if row["own_law"]] == [2]


def test_a_worker_that_never_finished_is_not_counted_on():
    records = log(speeds([1, math.inf, 1, 1], 0.05), 4, 3)
    chosen = plan(records)
    assert chosen.k == 3
    assert "never finished a task: 1." in said(chosen)
    assert "gain: unknown" in str(chosen)
    with pytest.raises(ValueError, match="1 of the workers never finished"):
        plan(records, max_storage=1.1)
    # With no noise at all, it cannot be told from a worker that ties with the others.
    assert "stopped in every job, as others finished: 3." in said(plan(log(speeds([1, 1, 1, 5]), 4, 3)))


def test_a_trace_s_workers_are_modelled_and_keep_their_proportions_on_more():
    names = np.array(["a", "b", "c", "d"] * 100)
    trace = Trace(np.where(names > "b", 3, 1) * np.random.default_rng(0).uniform(1, 1.02, 400), names)
    # Within 5% of the best.
    assert [plan(trace, workers=n).k for n in (4, 12, 400)] == [2, 6, pytest.approx(196, abs=4)]
    assert "strike at random" in said(plan(trace, workers=3))


@pytest.mark.parametrize(
    "distribution", [ce.Exponential(1), ce.Pareto(1, 1.5), ce.BiModal(10, 0.01), ce.BiModal(10, 0.5)]
)
def test_equal_steady_workers_raise_no_alarm(distribution):
    alarms = 0
    for seed in range(15):
        records = [
            r for k in (8, 4) for r in ce.simulate(ce.ServiceModel(distribution), 8, k, 40, 2 * seed + k // 8)
        ]
        alarms += bool(of_workers(timings(records, 8)) or list(changes(records)))
    assert alarms <= 1


def test_where_the_log_belies_a_prediction_it_is_trusted():
    """Two of the four are slow in every job, but not the same two, which no distribution of independent tasks holds."""
    moving = ce.Stragglers.custom(
        lambda job, n, size, rng: size * rng.permutation([1, 1, 3, 3]) * rng.uniform(1, 1.01, n)
    )
    records = log(moving, 4, 4, 2)
    chosen = plan(records, scaling="server")
    assert (chosen.k, chosen.time) == (2, pytest.approx(mean(records[50:])))
    assert chosen.interval[0] <= chosen.gain <= chosen.interval[1] < 1.6
    split, coded = chosen.as_dict()["measured"]
    assert (split["k"], split["jobs"], split["measured"]) == (4, 50, pytest.approx(mean(records[:50])))
    assert (coded["agrees"], coded["predicted"] > 3) == (False, True)
    assert "trusts the measurement" in said(chosen)


def test_a_setting_that_did_worse_than_predicted_casts_doubt_on_its_neighbours():
    together = ce.Stragglers.custom(
        lambda job, n, size, rng: size * rng.uniform(1, 1.1, n) * (1 if job % 5 else 10)
    )
    records = log(together, 12, 12, 6, jobs=200)
    chosen = plan(records, scaling="server")
    assert chosen.k == 12
    assert chosen.time == pytest.approx(mean(records[:200]))


def test_every_setting_of_a_log_is_shown_beside_its_prediction():
    model = ce.ServiceModel(ce.Pareto(1, 3))
    settings = [
        {},
        {"chunks": 3},
        {"code": "repetition"},
        {"backup": ce.After(2.5)},
        {"backup": ce.Speculative()},
    ]
    settings += [{"chunks": 2, "backup": ce.After(2.5)}]
    logs = [log(model, 6, 6, jobs=200), *(log(model, 6, 3, jobs=200, **options) for options in settings)]
    own = log(model, 6, 3, jobs=5, code=ce.LinearCode(np.vander(np.arange(6), 3)))
    *rows, unknown = plan([record for each in [*logs, own] for record in each], ks=[6]).as_dict()["measured"]
    assert [row["measured"] for row in rows] == pytest.approx([mean(each) for each in logs])
    assert [row["predicted"] for row in rows] == pytest.approx([mean(each) for each in logs], rel=0.1)
    assert (unknown["measured"], unknown["predicted"]) == (pytest.approx(mean(own)), None)


def test_what_jobs_take_beyond_their_tasks_is_in_every_prediction():
    records = log(ce.ServiceModel(ce.Pareto(1, 3)), 6, 6, 3)
    slowed = plan([replace(record, elapsed=record.elapsed + 4) for record in records])
    assert slowed.time == pytest.approx(plan(records).time + 4)
    assert "trusts" not in said(slowed)


@pytest.mark.parametrize(("before", "after"), [(200, 20), (20, 200), (300, 6)])
@pytest.mark.parametrize("worse", [True, False])
def test_a_change_is_dated_and_last_plans_for_now(before, after, worse):
    def draw(job, n, size, rng):
        return size * rng.uniform(1, 1.1, n) * ([8, 8, 1, 1] if (job >= before) == worse else 1)

    records = [
        replace(r, arrived=1.7e9 + r.job)
        for r in ce.simulate(ce.Stragglers.custom(draw), 4, 3, before + after)
    ]
    (warning,) = changes(records)
    assert f"changed after {before} of these {before + after} jobs, at 2023-11-1" in warning
    assert f"last={after} " in warning
    now = plan(records, last=after, tolerate=1)
    assert now.k in ((3,) if not worse else (2,) if after >= 20 else (1, 2))
    assert "changed" not in said(now)


def test_the_latest_change_is_the_one_named_and_a_new_k_is_none():
    def draw(job, n, size, rng):
        return size * rng.uniform(1, 1.1, n) * (9 if 60 <= job < 150 else 1)

    assert "last=30 " in said(plan(ce.simulate(ce.Stragglers.custom(draw), 4, 4, 180)))
    assert not list(changes(log(speeds([1] * 4, 0.1), 4, 4, 1)))


def test_last_counts_the_jobs_of_the_matrix_that_is_planned_for():
    first, other = (
        [replace(r, name=name) for r in log(speeds([1] * 4, 0.1), 4, 4, jobs=j)]
        for name, j in [("a", 60), ("b", 30)]
    )
    assert plan(first + other, last=10).as_dict()["tasks"] == 40
    assert plan([9.0] * 50 + [1.0] * 50, workers=4, last=50).time == pytest.approx(1, rel=0.01)


def calls(times, sizes=1):
    """A record of a map on four processes for each row of times."""
    (template,) = ce.simulate(ce.ServiceModel(ce.Exponential(1)), 4, 4, 1)
    records = []
    for row in times:
        free, attempts, counts = np.zeros(4), [], np.broadcast_to(sizes, len(row))
        for item, seconds, size in zip(np.cumsum(counts) - counts, row, counts, strict=True):
            worker = int(free.argmin())
            attempts.append(
                Attempt(int(item), 0, worker, "", float(size), free[worker], free[worker] + seconds, "done")
            )
            free[worker] += seconds
        fields = {"kind": "map", "k": int(counts.sum()), "policy": {"name": "never"}, "code": None}
        records.append(replace(template, **fields, attempts=tuple(attempts), elapsed=free.max()))
    return records


@pytest.mark.parametrize(
    ("count", "items", "every"), [(2, 40, 10), (3, 40, 10), (30, 40, 10), (4, 4, 4), (5, 12, 6)]
)
def test_a_map_whose_same_items_are_slow_gets_no_backups(count, items, every):
    rng = np.random.default_rng(0)
    times = rng.uniform(1, 1.1, (count, items)) * np.where(np.arange(items) % every == every - 1, 10, 1)
    chosen = ce.plan(calls(times))
    assert (chosen.backup, chosen.gain) == (None, 1)
    assert chosen.time == pytest.approx(10.5, rel=0.05)
    assert "its own data" in said(chosen)


def test_the_jitter_of_short_items_is_no_reason_to_copy_long_ones_or_very_short_ones():
    jitter = np.random.default_rng(0).exponential(0.004, (4, 40))
    assert ce.plan(calls(jitter + np.where(np.arange(40) % 10 == 9, 0.2, 0.02))).backup is None
    assert ce.plan(calls(jitter**2 * 10)).backup is None
    assert ce.plan(calls(jitter**2 * 1e5)).backup is not None


def test_a_map_whose_slow_items_change_gets_backups_even_beside_some_that_do_not():
    rng = np.random.default_rng(0)
    luck = rng.uniform(1, 1.1, (40, 40)) * np.where(rng.random((40, 40)) < 0.1, 30, 1)
    assert of_items(timings(calls(luck), 4)) is None
    for times in luck, luck * np.where(np.arange(40) % 10, 1, 10):
        chosen = ce.plan(calls(times))
        assert isinstance(chosen.backup, ce.After)
        assert chosen.gain > 1.5


def test_copies_that_lose_show_in_one_call_that_the_data_is_the_cause():
    (record,) = calls(
        [np.random.default_rng(0).uniform(1, 1.1, 40) * np.where(np.arange(40) % 10 == 9, 10, 1)]
    )
    copies = [Attempt(a.task, 0, 4, "", 1.0, a.start + 1.5, a.end, "stopped") for a in record.attempts[9::10]]
    copied = replace(record, attempts=(*record.attempts, *copies), policy=ce.After(1.5).describe())
    assert ce.plan([record]).backup is not None
    assert ce.plan([copied]).backup is None


def test_a_large_batch_is_not_a_straggler_and_a_stalled_one_is():
    rng = np.random.default_rng(0)
    sizes = rng.choice([10, 10, 10, 200], 200)
    times = sizes * rng.uniform(0.01, 0.0101, (1, 200))
    assert ce.plan(calls(times, sizes)).backup is None
    assert ce.plan(calls(times + 5 * (rng.random(200) < 0.1), sizes)).gain > 3


@pytest.mark.parametrize(
    "fault",
    [{"k": 0}, {"k": 5}, {"n": 0}, {"chunks": 0}, {"elapsed": math.nan}]
    + [{"attempts": (Attempt(0, 0, 0, "", 1.0, 0.0, end, "done"),)} for end in (math.inf, math.nan)],
)
def test_an_impossible_record_is_refused(fault):
    records = log(speeds([1] * 4, 0.1), 4, 4, jobs=5)
    with pytest.raises(ValueError, match="the record of job 4 has"):
        plan([*records, replace(records[-1], **fault)])
