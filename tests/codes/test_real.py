import math
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import scipy.io
from scipy import sparse
from support import shared

from coded_exec.codes.kinds.gaussian import gaussian
from coded_exec.codes.kinds.sparse import cyclic
from coded_exec.codes.layout import LinearCode
from coded_exec.errors import AccuracyError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LARGE = ["494_bus", "Franz6_id1959_aug", "bcspwr10", "bcsstk13", "cryg2500", "west0479", "young1c"]
SMALL = ["Trec4", "ash219", "karate", "lp_e226"]


@cache
def read(name):
    return sparse.csr_array(scipy.io.mmread(shared(f"data/matrices/{name}.mtx"), spmatrix=False))


def meter(matrix, x):
    """The worst error of a value, as a share of ‖row‖·‖x‖. A row of zeros must give exactly 0."""
    expected, scale = matrix @ x, np.sqrt((abs(matrix) ** 2).sum(axis=1)) * np.linalg.norm(x)

    def error(value):
        assert not value[scale == 0].any()
        return (np.abs(value - expected)[scale > 0] / scale[scale > 0]).max()

    return error


@pytest.mark.parametrize("name", LARGE + SMALL)
@pytest.mark.parametrize("code", ["gaussian", "sparse"])
@pytest.mark.parametrize(("dtype", "most"), [(None, 1e-11), (np.float32, 1e-4)])
def test_any_nine_of_twelve_meet_the_bound_on_real_matrices(coded, rng, name, code, dtype, most):
    matrix = read(name)
    x = rng.standard_normal(matrix.shape[1])
    decode, error = coded(matrix, 12, 9, code, dtype=dtype).run(x), meter(matrix, x)
    for pieces in combinations(range(12), 9):
        value, bound = decode(pieces)
        assert error(value) <= min(bound, most)
    assert value.real.dtype == (dtype or float)


@pytest.mark.parametrize("name", LARGE)
def test_the_sparse_code_keeps_shards_sparse(coded, name):
    matrix = read(name)
    for shard in coded(matrix, 12, 9, "sparse").shards:
        assert sum(block.rows.nnz for block in shard.chunks[0]) <= 3.5 * matrix.nnz / 9


@pytest.mark.parametrize("n", range(1, 13))
def test_the_sparse_code_survives_any_stragglers_at_the_least_weight(n):
    for k in range(1, n + 1):
        rows = cyclic(n, k)
        assert np.count_nonzero(rows, axis=1).max() == math.ceil(k * (n - k + 1) / n)
        assert np.linalg.cond(rows[list(combinations(range(n), k)), :]).max() < 1e4


@pytest.mark.parametrize(
    ("n", "k", "code"),
    [(24, 16, None), (60, 30, None), (200, 150, None), (60, 57, "sparse"), (60, 30, "sparse")],
)
def test_the_wait_rule_keeps_large_codes_accurate(coded, rng, n, k, code):
    matrix = rng.uniform(0, 1, (2 * k + 1, 30)) * 10 ** rng.uniform(-8, 8, (2 * k + 1, 1))
    x = rng.uniform(0, 1, 30)
    encoded = coded(matrix, n, k, code)
    decode, error, extra = encoded.run(x), meter(matrix, x), []
    for _ in range(150):
        order = rng.permutation(n).tolist()
        count = next(count for count in range(k, n + 1) if encoded.codec.accurate(order[:count]))
        value, bound = decode(order[:count])
        assert error(value) <= min(bound, 1e-11)
        extra.append(count - k)
    assert np.mean(extra) < 0.3 and (n < 200 or any(extra))


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_bound_holds_for_long_rows_that_point_along_x(coded, rng, form, dtype):
    matrix, x = rng.uniform(0.9, 1, (8, 5000)), rng.uniform(0.9, 1, 5000)
    decode, error = coded(form(matrix), 6, 4, dtype=dtype).run(x), meter(matrix, x)
    for pieces in combinations(range(6), 4):
        value, bound = decode(pieces)
        assert error(value) <= bound


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex64])
@pytest.mark.parametrize("terms", [63, 300, 4000, 100_003])
def test_the_bound_holds_for_long_sums_of_equal_terms(coded, form, dtype, terms):
    matrix = np.full((9, terms), 0.1)
    matrix[4], matrix[7, 5:] = 0, 0
    exact = np.array([math.fsum(row) for row in matrix])[:, None]
    scale = np.linalg.norm(matrix, axis=1, keepdims=True) * math.sqrt(terms)
    for n, k in (3, 3), (12, 9):
        encoded = coded(form(matrix), n, k, dtype=dtype)
        for columns in 1, 4:
            decode = encoded.run(np.ones((terms, columns)))
            for pieces in combinations(range(n), k):
                value, bound = decode(pieces)
                assert value.dtype == dtype and (abs(value - exact) <= bound * scale).all()


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.float32, np.complex64])
def test_long_rows_meet_the_right_entries_of_x(coded, rng, form, dtype):
    matrix = (
        rng.integers(-3, 4, (40, 20_011))
        * (rng.random((40, 1)) < 0.8)
        * (1j if np.dtype(dtype).kind == "c" else 1)
    )
    for x in rng.integers(-3, 4, 20_011), rng.integers(-3, 4, (20_011, 3)):
        assert np.array_equal(coded(form(matrix), 2, 2, dtype=dtype) @ x, matrix @ x)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("code", ["gaussian", "repetition", "reed-solomon"])
@pytest.mark.parametrize(
    ("rows", "columns"),
    [([1020, 0, -900, 500], [0]), ([-1060, -1000, -600, -10], [1020]), ([1000, 900, 300, 90], [-1060, 0])],
)
def test_extreme_scales_neither_overflow_nor_drown(coded, form, code, rows, columns):
    matrix, x = np.array([[1.0, 2], [3, -1], [0, 0], [2, 1]]), np.ones((2, len(columns)))
    rows = np.array(rows)[:, None]
    value = coded(form(np.ldexp(matrix, rows)), 5, 3, code) @ np.ldexp(x, columns)
    np.testing.assert_allclose(np.ldexp(value, -rows - columns), matrix @ x, rtol=1e-11)


@pytest.mark.parametrize(
    ("scale", "options", "words"),
    [
        (1e200, {}, "too large"),
        (1e200, {"code": "reed-solomon"}, "too large"),
        (1e25, {"dtype": np.float32}, "too large for float32"),
        (1e-25, {"dtype": np.float32}, "too small for float32"),
    ],
)
def test_a_product_out_of_range_is_an_error(coded, scale, options, words):
    with pytest.raises(AccuracyError, match=words):
        coded(np.full((4, 2), scale), 3, 2, **options) @ np.full(2, scale)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("code", ["gaussian", "repetition", "sparse", "reed-solomon"])
def test_zeros(coded, form, code):
    for dtype in float, int:
        assert not (coded(form(np.zeros((5, 3), dtype)), 4, 2, code) @ [1, 2, 3]).any()
        assert not (coded(form(np.ones((5, 3), dtype)), 4, 2, code) @ np.zeros((3, 2))).any()


def test_vandermonde_is_refused_at_encoding_where_no_set_would_do(coded):
    with pytest.raises(AccuracyError, match=r"even with every result.*code='gaussian'"):
        coded(np.eye(30), 60, 30, "vandermonde")
    with pytest.raises(AccuracyError):
        coded(np.eye(30), 200, 150, "vandermonde", tolerance=1)


def test_vandermonde_is_right_or_says_so_and_the_tolerance_decides(coded, rng):
    matrix, x = rng.standard_normal((32, 10)), rng.standard_normal(10)
    strict, error = coded(matrix, 24, 16, "vandermonde"), meter(matrix, x)
    crowded = np.argsort(strict.scheme.generator[:, 1])[:16].tolist()
    assert not strict.codec.accurate(crowded)
    with pytest.raises(AccuracyError, match=r"tolerance of 1\.0e-08"):
        strict.run(x)(crowded)
    value, bound = coded(matrix, 24, 16, "vandermonde", tolerance=1e-2).run(x)(crowded)
    assert 1e-11 < error(value) <= bound
    assert error(strict.run(x)(range(16))[0]) < 1e-8


def test_a_product_code_decodes_wherever_it_has_full_rank(coded, rng):
    line = np.vstack([np.eye(3), np.ones(3)])
    matrix, x = rng.standard_normal((20, 4)), rng.standard_normal(4)
    encoded = coded(matrix, 16, 9, LinearCode(np.kron(line, line) * 10 ** rng.uniform(-3, 3, (16, 1))))
    decode, error = encoded.run(x), meter(matrix, x)
    for _ in range(100):
        order = rng.permutation(16).tolist()
        count = next(count for count in range(17) if encoded.layout.decodable(order[:count]))
        assert error(decode(order[:count])[0]) < 1e-13


@pytest.mark.parametrize("code", ["gaussian", "sparse", "reed-solomon"])
def test_parts_may_differ_in_dtype_and_sparsity(coded, rng, code):
    dense = [
        rng.integers(-9, 9, (7, 4)),
        rng.random((2, 4)).astype(np.float32),
        rng.random((9, 4)) * (1 + 1j),
    ]
    x = rng.standard_normal(4)
    for count in 2, 3:
        parts = sparse.csr_array(dense[0]), *dense[1:count]
        np.testing.assert_allclose(coded(parts, 5, 3, code) @ x, np.vstack(dense[:count]) @ x)


@pytest.mark.parametrize("code", ["gaussian", "reed-solomon"])
@pytest.mark.parametrize("scale", [1, 1e-200])
def test_real_and_complex_mix(coded, rng, code, scale):
    real, x = rng.integers(-9, 9, (7, 4)), rng.standard_normal((4, 3)) * scale
    for matrix in real, real / 3, real * (1 + 2j):
        for vector in x, x * (2 - 1j), x[:, 0] * 1j, np.asfortranarray(x * 1j):
            np.testing.assert_allclose(coded(matrix, 5, 3, code) @ vector, matrix @ vector)


@pytest.mark.parametrize("k", range(1, 15))
def test_small_gaussian_codes_never_wait(coded, k):
    codec = coded(np.eye(2), 14, k).codec
    assert all(codec.accurate(pieces) for pieces in combinations(range(14), k))


def test_generators_do_not_change_from_call_to_call():
    for code in gaussian, cyclic:
        assert np.array_equal(code.__wrapped__(12, 9), code(12, 9))
