"""The transpose of row parts, under every kind of code."""

import galois
import numpy as np
import pytest
import ray
from scipy import sparse

from coded_exec.codes.encoding import scheme
from coded_exec.codes.layout import LinearCode, adaptive_code, layout
from coded_exec.codes.shard import assemble
from coded_exec.products import row_parts, transposes
from coded_exec.products.matrix_sources import source_of

pytestmark = pytest.mark.usefixtures("ray_session")

RNG = np.random.default_rng(0)
# Each column's weight lies in another part, so that a part's own norms would be the wrong ones.
UNEVEN = (
    RNG.standard_normal((37, 11)) * 10.0 ** RNG.integers(-9, 9, (37, 11)) * 10.0 ** np.arange(-55, 55, 10)
)
UNEVEN[:, 3] = UNEVEN[:20, 5] = 0
WHOLE = RNG.integers(-(2**40), 2**40, (37, 11)) * (RNG.random((37, 11)) < 0.4)
CODES = {
    "gaussian": layout(None, 4, 2),
    "chunks": layout(None, 4, 3, 2),
    "sparse": layout("sparse", 4, 3),
    "repetition": layout("repetition", 4, 2),
    "linear": layout(LinearCode([[1, 0], [0, 1], [1, 1]]), 3, 2),
    "reed-solomon": layout("reed-solomon", 4, 3, 2),
    "no k": adaptive_code(None, 4, 1),
    "no k, reed-solomon": adaptive_code("reed-solomon", 4, 1),
}


@pytest.fixture(autouse=True)
def each_part_is_a_band(monkeypatch):
    monkeypatch.setattr(row_parts, "MIN_BATCH", 0)
    monkeypatch.setattr(transposes, "MIN_VECTORS", 0)


def cut(matrix):
    return [matrix[:13], matrix[13:14], matrix[14:]]


def product(matrix, code, y, **options):
    """The transpose's product and bound, from the last k workers."""
    source = source_of(matrix, 60, False).transposed()
    chosen = scheme(code, source.surveys, default_code=code.name == "gaussian", **options)
    notes, shards, _ = source.encode(chosen, code.n)
    query, results = (codec := chosen.codec(notes)).prepare(y), {}
    for references, held in list(zip(shards, chosen.code.held, strict=True))[-code.k :]:
        shard = assemble(ray.get(references))
        results |= {piece: shard.multiply(place, query.payload, bool) for place, piece in enumerate(held)}
    return codec.decode(query, results)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("kind", ["dense", "sparse", "mixed"])
def test_floats_keep_the_bound_of_the_whole_matrix(code, kind):
    matrix, y = UNEVEN * (1 if kind == "dense" else 1 - 2j), RNG.standard_normal((37, 2))
    parts = cut(sparse.csr_array(matrix) if kind == "sparse" else matrix)
    if kind == "mixed":
        matrix[13] = 1
        parts[:2] = sparse.coo_array(parts[0]), np.ones((1, 11), np.float16)
    value, bound = product(parts, CODES[code], y)
    scale = np.outer(np.linalg.norm(matrix, axis=0), np.linalg.norm(y, axis=0))
    assert (abs(value - matrix.T @ y) <= bound * scale).all()
    if kind != "mixed":
        assert bound == product(sparse.vstack(parts) if kind == "sparse" else matrix, CODES[code], y)[1]


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_long_columns_in_single_precision(form):
    value, bound = product(cut(form(np.full((5000, 3), 0.1))), CODES["gaussian"], np.ones(5000), dtype="f4")
    assert abs(value / 500 - 1).max() <= bound


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("code", ["reed-solomon", "no k, reed-solomon"])
def test_integers_stay_exact(form, code):
    parts, y = cut(WHOLE), RNG.integers(-(2**16), 2**16, 37)
    parts[1] = abs(parts[1]).astype(np.uint64)
    expected = np.vstack([part.astype(object) for part in parts]).T @ y.astype(object)
    assert product(list(map(form, parts)), CODES[code], y)[0].tolist() == expected.tolist()


@pytest.mark.parametrize("order", [2**8, 2**16, 2**31 - 1, 3**2])
def test_fields_stay_exact(order):
    GF = galois.GF(order, compile="python-calculate")  # its JIT takes seconds
    matrix, y = GF.Random((37, 5), seed=1), GF.Random(37, seed=2)
    for code in "chunks", "no k":
        assert np.array_equal(product(cut(matrix), CODES[code], y)[0], (matrix.T * y).sum(axis=1))
