import csv
from dataclasses import astuple

import pytest
from support import shared

import coded_exec as ce


def rows(name):
    with shared(f"reference/{name}.csv").open() as file:
        return list(csv.DictReader(file))


def order_statistic(row):
    distribution, *columns = {
        "shifted_exp": (ce.Exponential, "w"),
        "pareto": (ce.Pareto, "lam", "alpha"),
        "bimodal": (ce.BiModal, "b", "eps"),
        "weibull": (ce.Weibull, "w", "alpha"),
    }[row["distribution"]]
    model = ce.ServiceModel(
        distribution(*(float(row[c]) for c in columns)), row["scaling"], float(row["delta"])
    )
    return ce.expected_time(model, int(row["n"]), int(row["k"]))


def queue(row):
    distribution = {"weibull": ce.Weibull, "pareto": ce.Pareto}[row["distribution"]](1, float(row["shape"]))
    after = float(row["xi"]) if row["xi"] else {"N": None, "B": 0}[row["model"]]
    return ce.backup_queue(
        distribution, 2 * int(row["m"]), float(row["b"]), float(row["arrival_rate"]), after
    )


def test_every_order_statistic():
    table = rows("order_statistics")
    assert len(table) > 500
    for row in table:
        assert order_statistic(row) == pytest.approx(
            float(row["expected"]), rel=float(row["rel_tol"]), abs=0
        ), row


def test_every_queue():
    table = rows("backup_queue")
    assert len(table) > 400
    columns = "mean_service", "second_moment", "throughput", "mean_response", "total_processing"
    for row in table:
        want = tuple(float(row[column]) for column in columns)
        assert astuple(queue(row)) == pytest.approx(want, rel=float(row["rel_tol"]), abs=0), row
