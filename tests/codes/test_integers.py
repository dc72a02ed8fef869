from itertools import combinations

import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse
from support import shared

from coded_exec.errors import AccuracyError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DTYPES = st.sampled_from([bool, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(arrays(DTYPES, (3, 4)), arrays(DTYPES, (4, 2)), st.sampled_from([np.array, sparse.csr_array]))
def test_a_result_is_exact_if_it_fits_int64_and_refused_if_not(coded, matrix, x, form):
    expected = matrix.astype(object) * 1 @ (x.astype(object) * 1)
    encoded = coded(form(matrix), 4, 2, "reed-solomon")
    if all(-(2**63) <= entry < 2**63 for entry in expected.flat):
        value = encoded @ x
        assert value.dtype == np.int64 and value.tolist() == expected.tolist()
    else:
        with pytest.raises(AccuracyError, match="does not fit int64"):
            encoded @ x


def test_the_very_edges_of_int64(coded):
    add, top = coded([[1, 1]], 3, 2, "reed-solomon"), 2**63 - 1
    assert (add @ [[top - 1, -top], [1, -1]]).tolist() == [[top, -top - 1]]
    for x in [top, 1], [-top, -2]:
        with pytest.raises(AccuracyError):
            add @ x


def test_huge_terms_may_cancel(coded):
    top = 2**63 - 1
    assert (coded([[top, -top, 5]], 3, 2, "reed-solomon") @ [top, top - 1, -1]).tolist() == [top - 5]


@pytest.mark.parametrize("bits", range(0, 63, 3))
def test_results_as_large_as_a_matrix_allows_do_not_wrap_the_primes(coded, bits):
    matrix, x = np.full((2, 64), 2**bits) * [[1], [-1]], np.full(64, 2**45 - 1.0)
    np.testing.assert_allclose(coded(matrix, 3, 2, "reed-solomon") @ x, matrix @ x, rtol=1e-13)


def test_a_sparse_integer_matrix_stays_sparse(coded, rng):
    matrix = scipy.io.mmread(shared("data/matrices/Franz6_id1959_aug.mtx"), spmatrix=False)
    encoded = coded(matrix, 12, 9, "reed-solomon")
    x = rng.integers(-(2**55), 2**55, matrix.shape[1])
    assert np.array_equal(encoded @ x, matrix @ x)
    for shard in encoded.shards:
        assert sum(len(layer.values) for layer in shard.chunks[0][0].layers) <= matrix.nnz


@pytest.mark.parametrize("precision", [None, 8, 30, 31, 45, 46, 60])
@pytest.mark.parametrize("integer", [False, True])
def test_fixed_point_gives_the_same_bits_from_any_workers(coded, rng, precision, integer):
    matrix = rng.standard_normal((14, 50)) * 10 ** rng.uniform(2, 12, (14, 1))
    matrix = matrix.astype(int) if integer else matrix
    x = np.column_stack([rng.standard_normal(50), matrix[0] / 7])
    decode = coded(matrix, 7, 4, "reed-solomon", precision=precision).run(x)
    assert len({decode(pieces)[0].tobytes() for pieces in combinations(range(7), 4)}) == 1
    value, bound = decode(range(7))
    scale = np.outer(np.linalg.norm(matrix, axis=1), np.linalg.norm(x, axis=0))
    assert (np.abs(value - matrix.astype(np.longdouble) @ x) <= bound * scale).all()
    assert bound < max(2.0 ** (5 - (precision or 45)), 1e-14)


def test_whole_floats_give_whole_results(coded, rng):
    matrix, x = rng.integers(-99, 99, (9, 20)), rng.integers(-999, 999, 20).astype(float)
    assert np.array_equal(coded(matrix, 4, 3, "reed-solomon") @ x, matrix @ x)


def test_a_tolerance_chooses_the_precision_or_refuses_it(coded):
    for tolerance, primes in (1e-6, 2), (1e-10, 3), (1e-14, 4):
        chosen = coded(np.eye(4), 3, 2, "reed-solomon", tolerance=tolerance).scheme
        assert chosen.bound <= tolerance and len(chosen.encoders) == primes
    with pytest.raises(AccuracyError, match="precision="):
        coded(np.eye(4), 3, 2, "reed-solomon", tolerance=1e-10, precision=20)
    exact = coded(np.eye(2, dtype=int), 3, 2, "reed-solomon", tolerance=1e-30)
    assert (exact @ [1, 2]).tolist() == [1, 2]
    with pytest.raises(AccuracyError):
        exact @ [1.5, 2]
