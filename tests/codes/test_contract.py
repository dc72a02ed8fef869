"""What every code promises, against NumPy, galois and Python's integers."""

import pickle
from itertools import combinations

import galois
import numpy as np
import pytest
from scipy import sparse
from support import python

from coded_exec.codes.layout import NAMES, LinearCode

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

REAL_CODES = ["gaussian", "vandermonde", "sparse", "repetition", "linear"]
NUMBERS = ["real", "complex", "integer", "sparse real", "sparse complex", "sparse integer"]
CASES = [
    *((code, kind) for code in [*REAL_CODES, "reed-solomon"] for kind in NUMBERS),
    *(("reed-solomon", order) for order in (2**8, 13, 65537, 2**31 - 1, 2**61 - 1)),
    ("repetition", 2**8),
]
every_case = pytest.mark.parametrize(("code", "kind"), CASES)


def draw(kind, shape, rng):
    if isinstance(kind, int):
        # galois takes seconds to compile a field, and multiplies in a prime one as fast without.
        field = galois.GF(kind, compile="python-calculate" if galois.is_prime(kind) else None)
        return field.Random(shape, seed=int(rng.integers(1000)))
    if "integer" in kind:
        return rng.integers(-(2**28), 2**28, shape)
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if "complex" in kind else 0)


def matrix_of(kind, shape, rng):
    matrix = draw(kind, shape, rng)
    return sparse.csr_array(matrix * (rng.random(shape) < 0.4)) if "sparse" in str(kind) else matrix


def named(code, n, k):
    """The name linear stands for a generator that is not MDS: its last row repeats its first."""
    rows = np.random.default_rng(1).standard_normal((n, k))
    rows[-1] = rows[0 if n > k else -1]
    return LinearCode(rows) if code == "linear" else code


def checker(matrix, x, code):
    dense = matrix.toarray() if sparse.issparse(matrix) else matrix
    in_field = isinstance(dense, galois.FieldArray)
    exact = in_field or (code == "reed-solomon" and dense.dtype.kind == "i")
    expected = dense.astype(object) @ x.astype(object) if exact and not in_field else dense @ x
    if not exact:
        scale = np.multiply.outer(np.linalg.norm(dense, axis=1), np.linalg.norm(x, axis=0))

    def check(value, bound):
        assert value.shape == expected.shape and value.flags.writeable and type(value) is type(expected)
        if exact:
            assert bound is None and np.array_equal(value, expected)
        else:
            assert value.dtype == np.result_type(expected, float)
            assert (np.abs(value - expected) <= min(bound, 1e-11) * scale).all()

    return check


@every_case
@pytest.mark.parametrize(
    ("n", "k", "rows"), [(1, 1, 3), (3, 1, 4), (4, 4, 9), (5, 3, 2), (7, 4, 12), (11, 6, 20)]
)
def test_every_set_that_decodes_gives_the_product(coded, rng, code, kind, n, k, rows):
    matrix, x = matrix_of(kind, (rows, 9), rng), draw(kind, 9, rng)
    encoded = coded(matrix, n, k, named(code, n, k))
    decode, check = encoded.run(x), checker(matrix, x, code)
    sets = [pieces for pieces in combinations(range(n), k) if encoded.layout.decodable(pieces)]
    assert sets
    for pieces in [*sets, range(n)]:
        assert encoded.codec.accurate(pieces) or code == "vandermonde"
        check(*decode(pieces[::-1]))


@every_case
@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 2), (5, 7)])
def test_row_parts_and_shapes_of_x(coded, rng, code, kind, shape):
    matrix, x = matrix_of(kind, (31, 5), rng), draw(kind, shape, rng)
    encoded = coded((matrix[:1], matrix[1:13], matrix[13:]), 6, 4, named(code, 6, 4))
    assert encoded.codec.shape == (31, 5)
    checker(matrix, x, code)(*encoded.run(x)(range(2, 6)))


@pytest.mark.parametrize(("code", "kind"), [c for c in CASES if c[0] in ("gaussian", "reed-solomon")])
def test_any_chunks_stand_in_for_any_others(coded, rng, code, kind):
    matrix, x = matrix_of(kind, (40, 6), rng), draw(kind, (6, 2), rng)
    decode, check = coded((matrix[:25], matrix[25:]), 4, 3, code, chunks=3).run(x), checker(matrix, x, code)
    for pieces in combinations(range(12), 9):
        check(*decode(pieces))


def test_every_code_has_a_row_here():
    assert {code for code, _ in CASES} == {*NAMES, "linear"}


@pytest.mark.parametrize(("code", "kind"), [*(c for c in CASES if c[0] != "linear"), (None, 2), (None, 5)])
@pytest.mark.parametrize(("n", "tolerate"), [(1, 0), (2, 1), (4, 1), (7, 2)])
def test_with_no_k_any_workers_may_be_lost_and_plain_pieces_suffice(coded, rng, code, kind, n, tolerate):
    matrix, x = matrix_of(kind, (61, 5), rng), draw(kind, (5, 2), rng)
    encoded = coded((matrix[:3], matrix[3:]), n, None, code, tolerate=tolerate)
    decode, check, striped = encoded.run(x), checker(matrix, x, code), encoded.layout
    assert striped.k == n - tolerate and max(striped.own) - min(striped.own) <= 1
    plain = [piece for held, own in zip(striped.held, striped.own, strict=True) for piece in held[:own]]
    assert striped.decodable(plain) and not striped.decodable(plain[1:])
    check(*decode(plain))
    for left in combinations(striped.held, n - tolerate):
        pieces = [piece for held in left for piece in held]
        assert striped.decodable(pieces)
        check(*decode(pieces))


@pytest.mark.parametrize(("dtype", "n", "tolerate"), [(float, 12, 3), (float, 12, 6), (np.float32, 12, 3)])
def test_with_no_k_every_loss_keeps_the_tolerance(coded, rng, dtype, n, tolerate):
    matrix, x = rng.standard_normal((144, 2000)), rng.standard_normal(2000)
    encoded = coded(matrix, n, None, tolerate=tolerate, dtype=dtype)
    decode, scale = encoded.run(x), np.linalg.norm(matrix, axis=1) * np.linalg.norm(x)
    assert (encoded.layout.stripes == 1) == (dtype is float)
    for left in combinations(encoded.layout.held, n - tolerate):
        value, bound = decode([piece for held in left for piece in held])
        assert (abs(value - matrix @ x) <= bound * scale).all() and bound <= (
            1e-8 if dtype is float else 1e-4
        )


@pytest.mark.parametrize(("shape", "n"), [((12, 50_000), 12), ((5000, 40), 13), ((9000, 20), 101)])
def test_with_no_k_the_storage_is_that_of_the_same_k(coded, rng, shape, n):
    matrix, x, tolerate = rng.standard_normal(shape), rng.standard_normal(shape[1]), -(-n // 4)
    encoded = coded(matrix, n, None, tolerate=tolerate)
    assert encoded.scheme.shard_bytes <= 1.05 * coded(matrix, n, n - tolerate).scheme.shard_bytes
    np.testing.assert_allclose(encoded @ x, matrix @ x, atol=1e-7)


def test_with_no_k_a_sparse_matrix_fills_in_no_more_than_under_the_sparse_code(coded):
    matrix = sparse.random_array((7200, 7200), density=0.001, rng=0)
    ours, theirs = (
        [sum(block.rows.nnz for piece in shard.chunks for block in piece) for shard in encoded.shards]
        for encoded in (coded(matrix, 12, None, tolerate=3), coded(matrix, 12, 9, "sparse"))
    )
    assert sum(ours) <= sum(theirs) and max(ours) <= 1.03 * max(theirs)


@every_case
def test_nothing_is_shared_with_the_caller(coded, rng, code, kind):
    matrix, x = matrix_of(kind, (8, 8), rng), draw(kind, 8, rng)
    check = checker(matrix.copy(), x.copy(), code)
    encoded = coded(matrix, 4, 2, named(code, 4, 2))
    assert not np.shares_memory(encoded.codec.prepare(x).payload, x)
    (matrix.data if sparse.issparse(matrix) else matrix)[:] = 0
    decode = encoded.run(x)
    decode([2, 3])[0][:] = 0
    check(*decode([2, 3]))


@every_case
def test_a_large_shard_is_computed_in_strips_and_can_be_stopped(coded, rng, code, kind):
    if kind == 2**61 - 1:
        matrix, x = matrix_of(kind, (60, 100), rng), draw(kind, (100, 9), rng)
    else:
        matrix, x = matrix_of(kind, (1801, 701), rng), draw(kind, (701, 33), rng)
    if "integer" in str(kind):
        x //= 2**10
    encoded = coded(matrix, 3, 2, named(code, 3, 2))
    assert encoded.shards[2].multiply(0, encoded.codec.prepare(x).payload, lambda: True) is None
    value, bound = encoded.run(x)([1, 2])
    checker(matrix[::97], x, code)(value[::97], bound)


def test_a_tiny_shard_never_asks_whether_to_stop(coded):
    encoded = coded(np.eye(4), 2, 2)
    piece = encoded.shards[0].multiply(0, encoded.codec.prepare([1, 2, 3, 4]).payload, pytest.fail)
    assert piece.tolist() == [[1], [2]]


@pytest.mark.parametrize(("code", "kind"), [case for case in CASES if case[1] != 2**61 - 1])
def test_the_memory_estimate_is_close(coded, rng, code, kind):
    encoded = coded(matrix_of(kind, (600, 200), rng), 6, 4, named(code, 6, 4))
    largest = max(len(pickle.dumps(shard)) for shard in encoded.shards)
    assert 0.8 < encoded.scheme.shard_bytes / largest < 1.5


@pytest.mark.parametrize(
    ("code", "kind", "absent"),
    [
        ("gaussian", "real", {"scipy", "numba", "galois"}),
        ("sparse", "sparse real", {"numba", "galois"}),
        ("reed-solomon", "sparse integer", {"galois"}),
        ("reed-solomon", 2**8, {"galois"}),
        ("reed-solomon", 2**61 - 1, set()),
    ],
)
def test_workers_import_only_what_their_shard_needs(coded, rng, tmp_path, code, kind, absent):
    encoded = coded(matrix_of(kind, (8, 8), rng), 3, 2, code)
    job = encoded.shards[2], encoded.codec.prepare(draw(kind, 8, rng)).payload
    (tmp_path / "job").write_bytes(pickle.dumps(job))
    script = """
import pickle, sys
shard, payload = pickle.load(open(sys.argv[1], "rb"))
assert len(shard.multiply(0, payload, bool)) == 4
print(*sys.modules)
"""
    worker = python("-c", script, tmp_path / "job")
    assert worker.returncode == 0, worker.stderr
    assert not absent & set(worker.stdout.split())


def test_the_driver_imports_neither_numba_nor_galois_for_the_real_codes():
    driver = python("-c", "import sys, coded_exec.codes.encoding; print(*sys.modules)")
    assert {"numpy", "numba", "galois"} & set(driver.stdout.split()) == {"numpy"}
