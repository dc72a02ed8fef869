import json

import pytest
from support import python


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_table_names_the_best_k_without_importing_ray():
    arguments = "--delay", "exp:mean=5", "--scaling", "data", "--delta", "5"
    done = python("-X", "importtime", "-m", "coded_exec", "theory", *arguments)
    header, *rows = [line.split() for line in done.stdout.splitlines()]
    assert header == ["k", "mean", "p99", "busy", "storage"]
    assert [row[0] for row in rows[:6]] == ["1", "2", "3", "4", "6", "12"]
    assert float(rows[5][1]) == pytest.approx(5 + 5 * sum(1 / i for i in range(1, 13)), rel=1e-4)
    assert "k = 6" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert "ray" not in imported


def test_json_stays_valid_where_figures_are_infinite(command):
    done = command(
        "theory", "--delay", "pareto:minimum=1,alpha=1", "--k", "6,12", "--arrival-rate", "0.1", "--json"
    )
    result = strict(done.stdout)
    coded, split = result["rows"]
    assert coded["mean"] == pytest.approx(2 * 12 / 6)
    assert split["mean"] == split["mean_response"] == "inf"
    assert result["best_k"] == 6


def test_the_queue_of_backups(command):
    done = command(
        "theory", "--workers", "2", "--work", "2", "--arrival-rate", "0.5", "--backup-after", "1", "--json"
    )
    none, at_once, delayed = strict(done.stdout)["rows"]
    assert (none["mean_service"], at_once["mean_service"], at_once["mean_response"]) == pytest.approx(
        (1.5, 1, 2)
    )
    assert 1 < delayed["mean_service"] < 2


def test_a_size_that_the_model_cannot_have_is_one_line(command):
    done = command("theory", "--delay", "pareto:minimum=1,alpha=2", "--scaling", "additive", "--k", "5")
    assert done.returncode == 1
    assert done.stderr.startswith("error: additive Pareto times need a whole task size")
