"""figures.toml against the reference tables, and the claims against changed parameters. No job is run."""

import csv
from collections import defaultdict

import msgspec
import numpy as np
import pytest
from harness.lab import Lab
from harness.trials import plan
from kinds import read_settings
from kinds.queues import Trend
from msgspec.structs import replace
from support import ROOT, shared

SETTINGS = read_settings(ROOT / "experiments" / "figures.toml")
FIGURES = {figure.name: figure for figure in SETTINGS.figure}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    effort = replace(SETTINGS.quick, simulated_jobs=2)
    return Lab(tmp_path_factory.mktemp("logs"), effort, seed=0, quick=True)


@pytest.fixture(scope="module")
def results(lab):
    return {name: figure.result(lab) for name, figure in FIGURES.items()}


def reference(name):
    with shared(f"reference/{name}.csv").open() as file:
        return list(csv.DictReader(file))


def theory(result):
    return [row for row in result.panels[0].rows if row.source == "theory"]


def test_every_figure_and_table_is_there():
    figures = [f"psw-{i}" for i in range(3, 19)] + [f"hmkt-{i}" for i in range(4, 18)]
    assert set(FIGURES) >= {*figures, "psw-table-1", "hmkt-table-1", "strategies", "contention"}


def test_the_first_papers_curves_are_the_reference_ones(results):
    wanted = defaultdict(list)
    for row in reference("order_statistics"):
        if row["figure"].isdigit() and row["figure"] != "10":
            wanted[f"psw-{row['figure']}"].append((int(row["k"]), float(row["expected"])))
    assert len(wanted) == 15
    for name, points in wanted.items():
        got = sorted((row.x, row.y) for row in theory(results[name]))
        expected = sorted(point for point in points if point[0] >= got[0][0])
        np.testing.assert_allclose(got, expected, rtol=1e-3, err_msg=name)


def test_the_second_papers_curves_are_the_reference_ones(results):
    table = {
        (r["distribution"], float(r["shape"]), int(r["m"]), float(r["xi"]) if r["xi"] else r["model"]): r
        for r in reference("backup_queue")
        if float(r["b"]) == 3e7
    }
    columns = {"T": "throughput", "W": "mean_response", "P": "total_processing"}
    for name in (f"hmkt-{i}" for i in range(5, 18)):
        figure, last = FIGURES[name], [row.y for row in theory(results[name]) if row.x == 20_000]
        expected = []
        for shape in figure.shapes:
            rows = {s: table[figure.law, shape, 10_000, s] for s in {*figure.strategies, "N"}}
            values = {strategy: float(row[columns[figure.metric]]) for strategy, row in rows.items()}
            expected += [values[strategy] / values.get(figure.over, 1) for strategy in figure.strategies]
        np.testing.assert_allclose(last, expected, rtol=1e-5, err_msg=name)


def test_theory_bears_out_the_claims_and_refutes_the_errata(results):
    for name, result in results.items():
        verdicts = {claim.holds for claim in result.claims} - {None}
        assert verdicts == {"errata": {False}, "contention": set(), "spot": set()}.get(name, {True}), name


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("psw-15", {"best": (12, 12, 6, 6)}),
        ("psw-4", {"best": ("any",) * 5, "codes": ("gaussian",)}),
        ("psw-13", {"best_in_limit": (30, 15, 60)}),
        ("hmkt-table-1", {"pareto": [2.008, 2.095, 2.414, 3.159, 4.702]}),
        ("hmkt-12", {"claims": (Trend("rising"),)}),
        ("hmkt-14", {"claims": (Trend("flat"),)}),
        ("hmkt-15", {"claims": (Trend("below 1"),)}),
        ("hmkt-6", {"claims": (Trend(lowest="first"),)}),
    ],
)
def test_a_false_claim_does_not_hold(lab, name, change):
    assert False in [claim.holds for claim in replace(FIGURES[name], **change).result(lab).claims]


@pytest.mark.parametrize("name", ["psw-9", "psw-15", "hmkt-14"])
def test_a_plan_keeps_the_median_limit_and_the_budget(name):
    effort = SETTINGS.full
    for points in FIGURES[name].groups():
        trials = plan(points, effort, seed=3)
        (jobs,) = {len(trial.ideal) for trial in trials}
        for trial in trials:
            n, k = trial.point.n, trial.point.k
            draws = np.array([trial.stragglers.times(job, n, n / k)[:, 0] for job in range(jobs)])
            copies = trial.point.code == "repetition"
            limits = draws.reshape(jobs, -1, k).min(1).max(1) if copies else np.sort(draws)[:, k - 1]
            assert 1000 * np.median(limits) >= effort.median_ms * 0.999 >= 20
        if name != "hmkt-14" and jobs > effort.fewest_jobs:
            assert np.mean([trial.seconds() for trial in trials]) <= 1.02 * effort.seconds_per_point


def test_a_misspelt_parameter_is_named(tmp_path):
    text = (ROOT / "experiments" / "figures.toml").read_text("utf-8").replace("closed_form =", "closed =")
    (tmp_path / "figures.toml").write_text(text, "utf-8")
    with pytest.raises(ValueError, match="unknown field `closed`") as caught:
        read_settings(tmp_path / "figures.toml")
    assert not isinstance(caught.value, msgspec.ValidationError)
