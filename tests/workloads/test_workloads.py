"""The scripts, through their `main`. Each checks its own answer, and exits if it is wrong."""

import contextlib
import importlib
import re
import runpy

import networkx as nx
import numpy as np
import pytest
import ray
from support import ROOT, python, shared

import coded_exec as ce

FOLDER = ROOT / "workloads"
QUICK = ["--unit", "0.0001"]


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("inputs")


@pytest.fixture
def run_alone(inputs, capsys):
    def run(script, *arguments):
        runpy.run_path(str(FOLDER / f"{script}.py"))["main"]([*QUICK, *map(str, arguments)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def run_on(run_alone, monkeypatch):
    """Lends a script some shared workers, since starting its own takes most of a run."""

    def run(cluster, script, *arguments):
        monkeypatch.setattr("common.start", lambda args: contextlib.nullcontext(cluster))
        return run_alone(script, *arguments)

    return run


@pytest.fixture
def run(run_on, small):
    return lambda *arguments: run_on(small, *arguments, "--workers", 4)


@pytest.mark.parametrize(
    ("command", "oracle"),
    [
        ("pagerank", "NetworkX"),
        ("walks", "Python's integers"),
        ("regression", "scikit-learn"),
        ("conjugate_gradients", "SuperLU"),
        ("eigenvectors", "LAPACK"),
    ],
)
def test_defaults(run_on, cluster, command, oracle):
    out = run_on(cluster, command)
    assert f"Agrees with {oracle}" in out
    assert re.search(
        r"^coded \(12,9\) .* s to solution\nuncoded \(12,12\) .* s to solution", out, re.MULTILINE
    )


@pytest.mark.parametrize("command", ["regression --logistic", "kmeans"])
def test_sums(run, small, command):
    out = run(*command.split())
    assert "Agrees with scikit-learn" in out and "The same bits" in out
    assert [record.kind for record in small.records[-5:]] == ["sum"] * 5


def test_tsqr_keeps_q_orthogonal_when_columns_nearly_repeat(run, tmp_path):
    assert "Agrees with NumPy" in run("tsqr")
    table = np.random.default_rng(0).standard_normal((200, 4))
    table[:, 1] = table[:, 0] + 1e-9 * table[:, 1]
    np.save(tmp_path / "table.npy", table)
    assert float(run("tsqr", tmp_path / "table.npy").split()[-1]) < 1e-14
    np.save(tmp_path / "table.npy", table[:, [0, 0, 2, 3]])
    with pytest.raises(SystemExit, match="not independent"):
        run("tsqr", tmp_path / "table.npy")


@pytest.mark.parametrize(
    ("script", "name"), [("conjugate_gradients", "494_bus"), ("eigenvectors", "bcsstk13")]
)
def test_real_matrices(run, script, name):
    assert "Agrees with" in run(script, shared(f"data/matrices/{name}.mtx"))


@pytest.mark.parametrize("dangling", [False, True])
def test_pagerank_of_the_internet(run, tmp_path, dangling):
    path = shared("data/graphs/as20graph.txt")
    graph = nx.read_edgelist(path, nodetype=int, create_using=nx.DiGraph)
    if dangling:  # the file has every edge both ways
        graph = nx.DiGraph(edge for edge in graph.edges if edge[0] > edge[1])
        nx.write_edgelist(graph, path := tmp_path / "one-way.txt", data=False)
    out = run("pagerank", path)
    ends = sum(degree == 0 for _, degree in graph.out_degree)
    assert bool(ends) == dangling
    assert f"6,474 nodes, {ends:,} of them dangling, and {len(graph.edges):,} edges" in out
    rank = nx.pagerank(graph, tol=1e-13, max_iter=1000)
    top = max(rank, key=rank.get)
    assert f"node {top}: {rank[top]:.6f}" in out


def test_walks_in_a_complete_graph_end_where_int64_does(run, tmp_path):
    nx.write_edgelist(nx.complete_graph(8, nx.DiGraph), tmp_path / "edges", data=False)
    out = run("walks", tmp_path / "edges")
    assert f"{8 * 7**22:,} walks of 22 steps" in out
    assert "longer than 22 steps do not fit" in out


def test_undirected_edges_run_both_ways_and_count_once(run, tmp_path):
    edges = [(1, 2), (2, 1), (2, 3), (4, 2), (3, 3)]
    np.savetxt(path := tmp_path / "edges", edges, "%d")
    rank = nx.pagerank(graph := nx.Graph(edges), tol=1e-13, max_iter=1000)
    assert f"node 2: {rank[2]:.6f}" in run("pagerank", path, "--undirected")
    walks = np.linalg.matrix_power(nx.to_numpy_array(graph, dtype=int), 5).sum()
    assert f"{walks} walks of 5 steps" in run("walks", path, "--undirected", "--length", 5)


def test_regression_on_a_table_with_a_constant_and_a_repeated_column(run, tmp_path):
    rows = [f"{x};0.1;{x};{2 * x + 5}" for x in (-1, 1) * 10]
    (tmp_path / "table.csv").write_text("\n".join(["a;b;c;target", *rows]))
    weights = run("regression", tmp_path / "table.csv").splitlines()[-1]
    assert [float(weight) for weight in weights.strip("[]").split()] == [1, 0, 1, 5]


def test_coded_and_uncoded_get_the_same_draws(run_alone, ray_session, tmp_path):
    options = "--workers 3 --length 5 --delay exp:mean=5 --scaling data --seed 7 --address auto"
    run_alone("walks", *options.split(), "--log", tmp_path / "log")
    records = [record for record in ce.read_log(tmp_path / "log") if record.name == "workload"]
    coded, uncoded = ([record.drawn for record in records if record.k == k] for k in (2, 3))
    assert coded == uncoded
    assert len(set(coded)) == 5


def test_bootstrap_as_a_command(ray_session, tmp_path):
    options = [
        "--workers",
        2,
        "--batches",
        6,
        "--unit",
        0.01,
        "--address",
        ray.get_runtime_context().gcs_address,
    ]
    done = python(FOLDER / "bootstrap.py", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Agrees with scikit-learn" in done.stdout
    low, high = map(float, re.search(r"\[([^][]*)]]", done.stdout)[1].split())
    assert 143 < low < 152 < high < 161  # the targets' mean is 152, with a standard error of 2.6


@pytest.mark.parametrize("script", ["pagerank", "walks", "regression", "conjugate_gradients", "eigenvectors"])
def test_a_wrong_answer_is_an_error(run, monkeypatch, script):
    encode = ce.Cluster.encode

    def encode_another(cluster, matrix, k, **options):
        return encode(cluster, matrix * (2 if script == "walks" else 0.999), k, **options)

    monkeypatch.setattr(ce.Cluster, "encode", encode_another)
    with pytest.raises(SystemExit, match="wrong answer"):
        run(script, "--delay", "none")


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("pagerank", None, "No such file"),
        ("pagerank", "1 2\n3 x\n", "line 2"),
        ("pagerank", "1 2\n3 4.5\n", "4.5 cannot number a node"),
        ("walks", "1 2 9\n3 4 9\n", "two columns.* has 3"),
        ("walks --k 13", "1 2\n", "at most --workers"),
        ("walks --scaling linear", "1 2\n", "scaling must be"),
        ("regression", "1\n2\n", "two columns"),
        ("regression --logistic", "1 1\n2 2\n3 3\n", "two values"),
        ("bootstrap", "1 2\nnan 3\n", "not a finite number"),
        ("conjugate_gradients", "1 2\n3 4\n", "not symmetric"),
        ("conjugate_gradients", "1 2\n2 -4\n", "not positive definite"),
        ("eigenvectors", "1 2 3\n4 5 6\n", "square"),
        ("eigenvectors", "1 2\n2 1\n", "--count"),
    ],
)
def test_bad_input_gives_a_message(run_alone, tmp_path, command, text, message):
    if text:
        (tmp_path / "file").write_text(text)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run_alone(*command.split(), tmp_path / "file")


@pytest.mark.parametrize(
    "text",
    [
        "# From\tTo\r\n5\t70\r\n70\t9\r\n5\t70\r\n",
        "\ufeffsource,target\n5,70\n\n70,9\n",
        "My graph\nfrom;to\n5;70\n70;9",
        "5.0e0 7.0e1\n7.0e1 9.0e0\n",
        "%%MatrixMarket matrix coordinate real general\n3 3 2\n1 3 0.5\n3 2 4\n",
    ],
)
def test_edge_lists_as_people_save_them(inputs, tmp_path, text):
    (tmp_path / "edges").write_bytes(text.encode())
    nodes, adjacency = inputs.graph(tmp_path / "edges")
    assert nodes.tolist() == ([0, 1, 2] if text[0] == "%" else [5, 9, 70])
    assert np.array_equal(adjacency.toarray(), [[0, 0, 1], [0, 0, 0], [0, 1, 0]])
