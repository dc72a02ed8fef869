"""SciPy's solvers, unchanged, on real matrices and against LAPACK. Other workers are late in each job."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import cg, eigsh, gmres, lsqr, svds
from support import shared

import coded_exec as ce


def two_are_late(job, n, size, rng):
    return np.where(np.isin(range(n), rng.choice(9, 2, replace=False)), 50, 0)  # never the parity workers


@pytest.fixture(autouse=True)
def parity_is_needed(cluster):
    cluster.stragglers = ce.Stragglers.custom(two_are_late)


def read(name):
    return ce.read_matrix(shared(f"data/matrices/{name}.mtx"))


def noise(size):
    return np.random.default_rng(0).standard_normal(size)


def residual(matrix, x, b):
    return np.linalg.norm(matrix @ x - b) / np.linalg.norm(b)


@pytest.mark.parametrize("code", ["gaussian", "sparse", "reed-solomon"])
def test_cg(cluster, code):
    matrix, truth = read("494_bus"), noise(494)
    b = matrix @ truth
    with cluster.encode(matrix, 9, code=code) as A:
        x, info = cg(A, b, rtol=1e-10, M=sparse.diags_array(1 / matrix.diagonal()))
        assert max(A.run(x).record.used) >= 9
    assert info == 0
    assert residual(matrix, x, b) < 1e-9
    assert_allclose(x, truth, atol=1e-4)


@pytest.mark.parametrize("name", ["young1c", "west0479"])
def test_gmres(cluster, name):
    matrix = read(name)
    b = matrix @ noise(matrix.shape[1])
    with cluster.encode(matrix, 9) as A:
        x, info = gmres(A, b, rtol=1e-8, restart=500, maxiter=2)
    assert info == 0
    assert residual(matrix, x, b) < 2e-8


@pytest.mark.parametrize("code", ["gaussian", "reed-solomon"])
def test_lsqr_sends_floats_to_a_matrix_of_integers(cluster, code):
    matrix, b = read("ash219").astype(int), noise(219)
    with cluster.encode(matrix, 9, code=code, transpose=True) as A:
        x = lsqr(A, b, atol=1e-11, btol=1e-11)[0]
    assert_allclose(x, np.linalg.lstsq(matrix.toarray(), b)[0], atol=1e-8)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("bcsstk13", {}, 1e-9),
        ("494_bus", {"dtype": np.float32}, 1e-4),
        ("karate", {"code": "reed-solomon"}, 1e-9),
    ],
)
def test_eigsh(cluster, name, options, error):
    matrix = read(name)
    with cluster.encode(matrix, 9, **options) as A:
        values, vectors = eigsh(A, 3, which="LA", tol=error / 100, v0=noise(matrix.shape[0]))
    assert_allclose(values, np.linalg.eigvalsh(matrix.toarray())[-3:], rtol=error)
    assert_allclose(matrix @ vectors / values, vectors, atol=error)


@pytest.mark.parametrize(
    ("name", "solver"),
    [("lp_e226", "arpack"), ("lp_e226", "propack"), ("ash219", "arpack"), ("young1c", "arpack")],
)
def test_svds(cluster, name, solver):
    matrix = read(name)[:300]
    with cluster.encode(matrix, 9, transpose=True) as A:
        left, values, right = svds(A, 3, tol=1e-6, solver=solver, rng=0)
    assert_allclose(np.sort(values), np.linalg.svdvals(matrix.toarray())[2::-1], rtol=1e-7)
    assert_allclose(matrix @ right.conj().T / values, left, atol=1e-5)
