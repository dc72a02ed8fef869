import galois
import numpy as np
import pytest
from scipy import sparse

from coded_exec.codes.survey import symmetry
from coded_exec.data.inputs import as_vectors, check_matrix

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore::PendingDeprecationWarning"),
]
both_kinds = pytest.mark.parametrize("code", ["gaussian", "reed-solomon"])

MATRIX = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0], [0, 1, 1], [1, 0, 0]])
FORMATS = [
    f"{name}_{kind}"
    for name in ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")
    for kind in ("array", "matrix")
]
FORMS = [
    np.matrix,
    np.ma.array,
    np.asfortranarray,
    np.ndarray.tolist,
    lambda matrix: matrix.repeat(2, axis=1)[:, ::2],
    *(lambda matrix, t=t: matrix.astype(t) for t in (bool, "u1", "f2", ">f8", ">i4", "g", "c8", "G")),
    *(getattr(sparse, name) for name in FORMATS),
    lambda matrix: sparse.csr_array(matrix.astype(bool)),
]


@both_kinds
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_matrix_or_x_gives_the_same_product(coded, code, form):
    value = coded(form(MATRIX), 4, 3, code) @ form(MATRIX.T)
    assert type(value) is np.ndarray
    np.testing.assert_allclose(value, MATRIX @ MATRIX.T, atol=1e-12)


@both_kinds
def test_a_read_only_csr_matrix_with_unsorted_and_repeated_indices_is_left_alone(coded, code):
    matrix = sparse.csr_array(([1, 2, 3, 4], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    for array in matrix.data, matrix.indices, matrix.indptr:
        array.flags.writeable = False
    np.testing.assert_allclose(coded(matrix, 3, 2, code) @ [1, 10, 100], [402, 40])
    assert matrix.indices.tolist() == [2, 0, 2, 1]


def repeated(form, dtype, entry):
    """300 entries in the first column of the second row."""
    data, zeros = np.full(300, entry, dtype), np.zeros(300, int)
    return {
        "coo": sparse.coo_array((data, (zeros + 1, zeros)), (2, 2)),
        "csr": sparse.csr_array((data, zeros, [0, 0, 300]), (2, 2)),
        "csc": sparse.csc_matrix((data, zeros + 1, [0, 300, 300]), (2, 2)),
        "bsr": sparse.bsr_array((data[:, None, None], zeros, [0, 0, 300]), (2, 2)),
    }[form]


@both_kinds
@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr"])
@pytest.mark.parametrize(("dtype", "entry"), [("u1", 1), ("i4", -(2**30)), (bool, 1), ("f4", 1 + 2.0**-23)])
def test_repeated_entries_are_widened_before_they_are_added(coded, code, form, dtype, entry):
    matrix, expected = repeated(form, dtype, entry), [[0, 0], [300 * entry, 0]]
    for value in coded(matrix, 3, 2, code) @ np.eye(2, dtype=int), coded(np.eye(2), 2, 2, code) @ matrix:
        np.testing.assert_allclose(value, expected, rtol=1e-12)
    assert matrix.nnz == 300


def test_signed_and_unsigned_integers_in_one_list_stay_exact(coded):
    assert (coded([[1, -1, 0]], 3, 2, "reed-solomon") @ [2**63 + 1, 2**63, 1]).tolist() == [1]
    assert (coded([[2**63 + 1, 2**63, 1]], 3, 2, "reed-solomon") @ [1, -1, 0]).tolist() == [1]
    rows = [np.array([2**60 + 1], np.uint64), np.array([-(2**60) - 1])]
    assert (coded(rows, 3, 2, "reed-solomon") @ [1]).tolist() == [2**60 + 1, -(2**60) - 1]


def test_lists_become_vectors_with_nothing_lost():
    for x in [[2**63 + 1, 1]], [2**70]:
        assert as_vectors(x).tolist() == x
    with pytest.raises(ValueError, match="masked"):
        as_vectors([np.ma.masked_equal([1, 2], 2)])


def test_lists_keep_their_field_and_fields_refuse_masks(coded):
    GF = galois.GF(7, compile="python-calculate")  # Compiling it would take seconds.
    encoded = coded(list(GF([[3, 4], [5, 6]])), 3, 2)
    assert repr(encoded @ list(GF([1, 2]))) == repr(GF([4, 3]))
    for x, words in (np.ma.masked_equal([1, 2], 2), "masked"), (list(galois.GF(2)([1, 1])), "another field"):
        with pytest.raises((TypeError, ValueError), match=words):
            encoded @ x


@pytest.mark.parametrize("code", ["gaussian", "sparse", "reed-solomon"])
def test_a_sparse_matrix_is_never_made_dense(coded, code):
    x = np.arange(300_000.0)
    np.testing.assert_allclose(coded(2 * sparse.eye_array(len(x)), 4, 3, code) @ x, 2 * x, atol=1e-4)


@both_kinds
@pytest.mark.parametrize(
    ("matrix", "error", "words"),
    [
        ([1.0, 2.0], ValueError, "2-D"),
        (np.ones((2, 2, 2)), ValueError, "2-D"),
        (np.ones((0, 2)), ValueError, "empty"),
        (sparse.csr_array((2, 0)), ValueError, "empty"),
        (sparse.coo_array([1, 2]), ValueError, "2-D"),
        ([[1, 2], [3]], ValueError, "same length"),
        ([["a"]], TypeError, "floats"),
        ([[2**70]], TypeError, "64-bit"),
        (None, TypeError, "NoneType"),
        (np.ma.masked_equal(MATRIX, 0), ValueError, "masked"),
        (list(np.ma.masked_equal(MATRIX, 0)), ValueError, "masked"),
        ([[1, np.ma.masked]], ValueError, "masked"),
        ([[-1, 2**63]], ValueError, "no 64-bit integer type"),
        (sparse.coo_array(([2**62] * 2, ([0, 0], [1, 1]))), ValueError, "column 1 .* add up to more"),
        ([[1, np.nan]], ValueError, "NaN"),
        ([[1, complex(0, np.inf)]], ValueError, "NaN"),
        (sparse.csr_array([[0, -np.inf]]), ValueError, "NaN"),
        ((np.eye(2), np.eye(3)), ValueError, "part 2 has 3"),
        ((), ValueError, "empty"),
    ],
)
def test_bad_matrices_are_refused(coded, code, matrix, error, words):
    with pytest.raises(error, match=words):
        coded(matrix, 3, 2, code)


@both_kinds
@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.ones(4), ValueError, r"shape \(3,\)"),
        (np.ones((1, 3)), ValueError, "shape"),
        (np.ones((3, 0)), ValueError, "shape"),
        (np.ones((3, 1, 1)), ValueError, "shape"),
        (2.0, ValueError, "shape"),
        (["a", "b", "c"], TypeError, "floats"),
        (np.ma.masked_equal([0, 1, 2], 0), ValueError, "masked"),
        (list(np.ma.masked_equal(np.eye(3), 0)), ValueError, "masked"),
        ([-1, 2**63, 0], ValueError, "no 64-bit integer type"),
        ([1, np.nan, 2], ValueError, "x holds NaN.* the solver has broken down"),
        ([[1, 1], [1, np.inf], [1, 1]], ValueError, "x holds NaN"),
        ([[1, 1], [1, complex(1, np.nan)], [1, 1]], ValueError, "x holds NaN"),
    ],
)
def test_bad_vectors_are_refused_before_anything_is_sent(coded, code, x, error, words):
    with pytest.raises(error, match=words):
        coded(MATRIX, 3, 2, code).codec.prepare(x)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": int}, "dtype must be"),
        ({"dtype": np.float16}, "dtype must be"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"precision": 30}, "precision= does not apply"),
        ({"code": "reed-solomon", "dtype": np.float32}, "dtype= does not apply"),
        ({"code": "reed-solomon", "precision": 61}, "from 8 to 60"),
        ({"chunks": 64}, "at most 4,096"),
    ],
)
def test_options_that_do_not_apply_are_refused(coded, options, words):
    with pytest.raises(ValueError, match=words):
        coded(MATRIX, 65, 2, **options)


@pytest.mark.parametrize("form", [np.array, sparse.coo_array])
def test_symmetry_is_exact(rng, form):
    square = rng.standard_normal((300, 300)) + 1j * rng.standard_normal((300, 300))
    cases = {"symmetric": square + square.T, "hermitian": square + square.conj().T, None: square}
    for expected, matrix in [*cases.items(), ("symmetric", square.real + square.real.T), (None, square[:5])]:
        assert symmetry(check_matrix(form(matrix))) == expected
        matrix[3, 200] *= 1 + 1e-15
        assert symmetry(check_matrix(form(matrix))) is None
    assert symmetry(check_matrix(form(np.zeros((2, 2))))) == "symmetric"
