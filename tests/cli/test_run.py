import galois
import numpy as np
import pytest
import ray
import scipy.io
from support import cli, shared
from typer.testing import CliRunner

import coded_exec as ce
from coded_exec.cli import app


@pytest.fixture
def run(ray_session):
    """The command in this process, where it joins the tests' Ray."""

    def invoke(*arguments):
        return CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False).stdout

    return invoke


def rows(output):
    return {
        int(words[0]): words[1:]
        for words in map(str.split, output.splitlines())
        if words and words[0].isdigit()
    }


def test_the_table_can_be_redone_from_the_log(ray_session, tmp_path):
    done = cli(
        *("run", shared("data/matrices/bcsstk13.mtx"), "--workers", 4, "--k", "1,4", "--delay", "exp:mean=1"),
        *(
            "--scaling",
            "data",
            "--delta",
            20,
            "--jobs",
            8,
            "--log",
            tmp_path / "run.jsonl",
            "--transport",
            "ray",
        ),
        *("--address", ray.get_runtime_context().gcs_address),
    )
    assert "Best k: 4" in done.stdout and "k = 4: 8/8" in done.stderr, done.stderr
    table, records = rows(done.stdout), ce.read_log(tmp_path / "run.jsonl")
    for k, theory in {1: 2 * (80 + 1 / 4), 4: 2 * (20 + 1 + 1 / 2 + 1 / 3 + 1 / 4)}.items():
        mean, _, _, _, printed_theory, *_, error = table[k]
        assert float(mean) == pytest.approx(np.mean([r.elapsed for r in records if r.k == k]) * 1e3, abs=0.06)
        assert float(printed_theory) == pytest.approx(theory, abs=0.06)
        assert float(error) < 1e-11


def test_reed_solomon_on_an_integer_matrix_is_exact(run):
    path = shared("data/matrices/Franz6_id1959_aug.mtx")
    assert rows(run(path, "--workers", 3, "--k", 2, "--code", "reed-solomon", "--jobs", 4))[2][-1] == "0"


def test_no_k_has_a_row_beside_the_others(run, tmp_path):
    output = run("--workers", 2, "--jobs", 4, "--log", tmp_path / "run.jsonl")
    adaptive = [r for r in ce.read_log(tmp_path / "run.jsonl") if r.policy["name"] == "adaptive"]
    (row,) = [line.split()[2:] for line in output.splitlines() if line.split()[:2] == ["no", "k"]]
    assert list(rows(output)) == [1, 2] and len(adaptive) == 4
    assert float(row[0]) == pytest.approx(np.mean([r.elapsed for r in adaptive]) * 1e3, abs=0.06)


def test_one_product(run, tmp_path):
    path = shared("data/matrices/lp_e226.mtx")
    np.savetxt(tmp_path / "x.txt", x := np.linspace(-1, 1, 472))
    log = tmp_path / "run.jsonl"
    run(path, "--workers", 2, "--vector", tmp_path / "x.txt", "--out", tmp_path / "y.npy", "--log", log)
    assert [record.k for record in ce.read_log(log)] == [1]  # a quarter of the workers, rounded up, are spare
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), scipy.io.mmread(path) @ x, atol=1e-9)


def test_a_csv_file_gets_commas_whatever_the_case_of_its_name(run, tmp_path):
    (tmp_path / "A.txt").write_text("1 2\n3 4\n")
    run(tmp_path / "A.txt", "--workers", 1, "--vector", tmp_path / "A.txt", "--out", tmp_path / "Y.CSV")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "Y.CSV", delimiter=","), [[7, 10], [15, 22]])


def test_one_product_in_a_field(run, tmp_path):
    (tmp_path / "A.csv").write_text("200,3\n7,255\n1,1\n")
    (tmp_path / "x.txt").write_text("9\n77\n")
    output = run(tmp_path / "A.csv", "--workers", 2, "--field", "2^8", "--vector", tmp_path / "x.txt")
    field = galois.GF(256)
    assert list(map(int, output.split())) == (field([[200, 3], [7, 255], [1, 1]]) @ field([9, 77])).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--k 13", "--k must be from 1 to 12"),
        ("--k six", "whole numbers"),
        ("--delay exp:rate=5", "takes mean"),
        ("--delay normal", "Write it as"),
        ("--delay pareto:minimum=1,alpha=2 --scaling additive --k 5", "whole task size"),
        ("--field 6", "prime power"),
        ("--out y.npy", "--out needs --vector"),
        ("A.mtx --delta 1", "need --delay"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(arguments, message):
    with pytest.raises(ValueError, match=message):
        CliRunner().invoke(app, ["run", *arguments.split()], catch_exceptions=False)


def test_an_error_is_printed_without_a_traceback():
    done = cli("run", "absent.mtx")
    assert (done.returncode, done.stderr) == (1, "error: absent.mtx: No such file or directory\n")
