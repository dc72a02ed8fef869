"""`CodedMatrix` as a drop-in for an array, against NumPy, galois and Python's integers."""

import itertools

import galois
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from support import shared

import coded_exec as ce

SETS_OF_SLOW = [(9, 10, 11), (0, 1, 2), (0, 4, 8), (3, 7, 10), (5, 6, 11)]


def hold(cluster, workers):
    cluster.stragglers = ce.Stragglers.fixed(dict.fromkeys(workers, 50))


@pytest.fixture(autouse=True)
def parity_is_needed(cluster):
    hold(cluster, (0, 4, 8))


def normal(shape, kind=float, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *np.atleast_1d(shape)))
    return real + 1j * imaginary if kind is complex else real


def same(found, expected):
    assert type(found) is np.ndarray
    assert_allclose(found, expected, rtol=0, atol=1e-9, strict=True)


def check_every_view(A, matrix):
    views = [(A, matrix), (A.T, matrix.T), (A.H, matrix.conj().T), (A.T.H, matrix.conj()), (A.H.H, matrix)]
    for view, plain in views:
        assert isinstance(view, ce.CodedMatrix)
        assert (view.shape, view.dtype, view.k) == (plain.shape, plain.dtype, 9)
        for kind in (float, complex):
            x, y = normal(plain.shape[1], kind, 1), normal(plain.shape[0], kind, 2)
            same(view @ x, plain @ x)
            same(y @ view, y @ plain)
            same(view.rmatvec(y), plain.conj().T @ y)
            same(view.submit(x).result().value, plain @ x)
            assert np.vdot(y, view @ x) == pytest.approx(np.vdot(view.H @ y, x))  # the adjoint test


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize(
    ("form", "code"), [(np.array, "gaussian"), (sparse.csc_matrix, "sparse"), (np.array, "reed-solomon")]
)
def test_transpose_and_adjoint(cluster, kind, form, code):
    matrix = normal((31, 20), kind)
    with cluster.encode(form(matrix), 9, code=code, transpose=True) as A:
        check_every_view(A, matrix)
        assert A.run(np.ones(20)).record.used == (1, 2, 3, 5, 6, 7, 9, 10, 11)
        assert A.T.run(np.ones(31)).record.direction == "transpose"


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize(("kind", "flip"), [(float, np.array), (complex, np.array), (complex, np.conj)])
def test_symmetric_and_hermitian_need_no_second_copy(cluster, kind, flip, form, transpose):
    matrix = normal((20, 20), kind) + flip(normal((20, 20), kind).T)
    with cluster.encode(form(matrix), 9, transpose=transpose) as A:
        check_every_view(A, matrix)
        assert A.T.run(np.ones(20)).record.direction == "forward"


@pytest.mark.parametrize(
    "use", [lambda A, x: A.T, lambda A, x: A.H, lambda A, x: x @ A, lambda A, x: A.rmatvec(x)]
)
def test_without_the_second_copy_the_error_names_the_option(cluster, use):
    almost_symmetric = np.ones((200, 200))
    almost_symmetric[150, 3] += 1e-15
    with cluster.encode(almost_symmetric, 9) as A:
        for caught in (ValueError, NotImplementedError):
            with pytest.raises(caught, match="transpose=True"):
                use(A, np.ones(200))


@pytest.mark.parametrize("shape", [(14, 5), (2, 3), (1, 4), (4, 1), (1, 1)])
def test_shapes_follow_numpy(cluster, shape):
    matrix, (rows, columns) = normal(shape), shape
    with cluster.encode(matrix, 9, transpose=True) as A:
        for more in [(), (1,), (3,)]:
            x, y = normal((columns, *more)), normal((*more, rows))
            for form in (np.array, np.asfortranarray, np.ndarray.tolist):
                same(A @ form(x), matrix @ x)
                same(A.dot(form(x)), matrix @ x)
                same(form(y) @ A, y @ matrix)
        same(A @ sparse.csr_array(x), matrix @ x)
        same(sparse.csr_array(y) @ A, y @ matrix)
        for wrong in [np.ones(columns + 1), np.ones((columns + 1, 2)), np.ones((columns, 2, 2)), 2.0]:
            with pytest.raises(ValueError, match=r"shape|Scalar"):
                A @ wrong
        with pytest.raises(ValueError, match=rf"\({rows},\) or \(c, {rows}\).*\(2, {rows + 1}\)"):
            np.ones((2, rows + 1)) @ A


@pytest.mark.filterwarnings("ignore:Calling .*column vectors:FutureWarning")
@pytest.mark.parametrize("shape", [(4, 3), (3, 3), (1, 3), (3, 1)])
def test_every_entry_point_matches_this_scipy(cluster, shape):
    matrix = normal(shape, complex)
    shapes = [each for ndim in (1, 2, 3) for each in itertools.product((1, 3, 4), repeat=ndim)]
    with cluster.encode(matrix, 9, transpose=True) as A:
        for name, x in itertools.product(
            ["matvec", "rmatvec", "matmat", "rmatmat", "dot", "__rmatmul__"], map(normal, shapes)
        ):
            plain = matrix.conj().T if name.startswith("rmat") else matrix
            width = plain.shape[1]
            try:
                expected = getattr(aslinearoperator(matrix), name)(x)
            except ValueError:
                # Beyond SciPy, `matvec` takes columns unless they form a square, and `matmat` takes a vector.
                if name.endswith(("matvec", "matmat")) and (
                    x.ndim <= 2 and len(x) == width and x.shape != (width, width)
                ):
                    expected = plain @ x
                else:
                    with pytest.raises(ValueError, match="shape"):
                        getattr(A, name)(x)
                    continue
            same(getattr(A, name)(x), expected)


def test_many_columns_are_one_job(cluster):
    with cluster.encode(normal((20, 5)), 9) as A:
        A @ normal((5, 8))
        assert A.run(np.ones(5)).record.job == 1


def test_it_composes_with_other_operators(cluster):
    matrix, x = normal((20, 7), complex), normal((7, 2))
    with cluster.encode(matrix, 9, transpose=True) as A:
        assert isinstance(A, LinearOperator)
        ridge = 2 * A.H @ A + aslinearoperator(np.eye(7))
        expected = 2 * matrix.conj().T @ matrix + np.eye(7)
        same(ridge @ x, expected @ x)
        same(ridge.T @ x[:, 0], expected.T @ x[:, 0])
        same((-A / 4) @ x, -matrix / 4 @ x)


def test_the_source_and_the_results_are_the_callers_own(cluster):
    matrix, x = normal((900, 300)), normal(300)
    expected = matrix @ x
    with cluster.encode(matrix, 9, transpose=True) as A:
        transposed = matrix.T @ expected
        matrix[:] = 0
        first = A @ x
        first[:] = 0
        same(A @ x, expected)
        same(A.T @ expected, transposed)
        assert not first.any()


def test_a_view_outlives_its_matrix_but_not_close(cluster):
    matrix = normal((20, 5))
    view = cluster.encode(matrix, 9, transpose=True).T
    same(view @ np.ones(20), matrix.sum(axis=0))
    view.T.close()
    with pytest.raises(ce.CodedExecError, match="closed"):
        view @ np.ones(20)


@pytest.mark.parametrize("order", [2**8, 65537])
def test_galois_results_stay_in_their_field(cluster, order):
    field = galois.GF(order)
    matrix, x, y = (field.Random(shape, seed=1) for shape in [(20, 7), (7, 2), 20])
    with cluster.encode(matrix, 9, transpose=True) as A:
        for found, expected in [
            (A @ x, matrix @ x),
            (A.matvec(x[:, 0]), matrix @ x[:, 0]),
            (A.H @ y, matrix.T @ y),
            (y @ A, y @ matrix),
        ]:
            assert type(found) is field
            assert_array_equal(found, expected, strict=False)
        for use in (A.dot, A.matvec, A.matmat, A.T.rmatvec, A.T.rmatmat, lambda x: x @ A.T):
            with pytest.raises(TypeError, match="another field"):
                use(galois.GF2.Ones(7))


def row_error(found, matrix, x):
    """The largest error as a share of ‖row‖·‖x‖."""
    norms = sparse.linalg.norm(sparse.csr_array(matrix), axis=1) * np.linalg.norm(x)
    return (abs(found - matrix @ x) / np.where(norms > 0, norms, 1e-300)).max()


@pytest.mark.parametrize("name", ["dense", "bcsstk13", "cryg2500", "west0479", "young1c"])
def test_single_precision(cluster, name):
    matrix = normal((500, 3000)) if name == "dense" else ce.read_matrix(shared(f"data/matrices/{name}.mtx"))
    x = normal(matrix.shape[1])
    with cluster.encode(matrix, 9, dtype=np.float32) as A:
        for slow in SETS_OF_SLOW:
            hold(cluster, slow)
            found = A @ x
            assert found.dtype == A.dtype == (np.complex64 if name == "young1c" else np.float32)
            assert row_error(found, matrix, x) <= 1e-4


@pytest.mark.parametrize("name", ["bcspwr10", "cryg2500", "young1c", "Franz6_id1959_aug", "Trec4"])
def test_the_sparse_code_does_without_any_three(cluster, name):
    matrix = ce.read_matrix(shared(f"data/matrices/{name}.mtx"))
    x = normal(matrix.shape[1])
    with cluster.encode(matrix, 9, code="sparse") as A:
        for slow in SETS_OF_SLOW:
            hold(cluster, slow)
            job = A.run(x, timeout=20)
            assert not set(job.record.used) & set(slow)
            assert row_error(job.value, matrix, x) <= 1e-10


def test_integers_are_exact_as_far_as_int64_goes(cluster):
    rng = np.random.default_rng(0)
    matrix, x = rng.integers(-(2**30), 2**30, (40, 8)), rng.integers(-(2**30), 2**30, 8)
    matrix[:2], x[0] = 0, 1
    matrix[:2, 0] = 2**63 - 1, -(2**63)
    expected = (matrix.astype(object) @ x.astype(object)).tolist()
    with cluster.encode(matrix, 9, code="reed-solomon") as A:
        for slow in SETS_OF_SLOW:
            hold(cluster, slow)
            found = A @ x
            assert (found.dtype, found.tolist()) == (np.int64, expected)
        with pytest.raises(ce.AccuracyError, match="does not fit int64"):
            A @ (2 * x)


def test_fixed_point_gives_the_same_bits_whichever_workers_answer(cluster):
    matrix = ce.read_matrix(shared("data/matrices/west0479.mtx"))
    x = normal(479)

    def answers(**options):
        with cluster.encode(matrix, 9, **options) as A:
            return {(A @ x).tobytes() for slow in SETS_OF_SLOW if not hold(cluster, slow)}

    assert len(answers(code="gaussian")) > 1
    for precision, error in [(20, 1e-5), (None, 1e-12)]:
        (bits,) = answers(code="reed-solomon", precision=precision)
        assert error * 1e-4 < row_error(np.frombuffer(bits), matrix, x) < error
