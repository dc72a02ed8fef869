"""A matrix with no k that is encoded again from its shards is, bit for bit, as if it had been encoded afresh."""

import galois
import numpy as np
import pytest
from scipy import sparse

from coded_exec.codes.shard import Shard, assemble

RNG = np.random.default_rng(0)
DENSE = RNG.standard_normal((700, 170))
UNEVEN = DENSE * 10.0 ** RNG.integers(-20, 20, (700, 1))
SPARSE = sparse.random_array((3000, 900), density=0.05, rng=RNG, format="csr")
CASES = {
    "dense": (DENSE, {}),
    "rows of unlike size, in parts": ((UNEVEN[:5], UNEVEN[5:]), {}),
    "single precision": (UNEVEN, {"dtype": np.float32}),
    "complex": (DENSE + 1j * UNEVEN, {}),
    "sparse": (SPARSE, {}),
    "sparse and dense parts": ((SPARSE[:77, :170], DENSE), {}),
    "copies": (DENSE, {"code": "repetition"}),
    "integers": (RNG.integers(-(2**40), 2**40, (50, 9)), {"code": "reed-solomon"}),
    "complex fixed point": (DENSE[:60] * 1j, {"code": "reed-solomon"}),
    "sparse fixed point": (SPARSE[:200], {"code": "reed-solomon"}),
    "GF(2^8)": (lambda: galois.GF(2**8, compile="python-calculate").Random((61, 13), seed=0), {}),
    "GF(9)": (lambda: galois.GF(9, compile="python-calculate").Random((61, 13), seed=0), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_bits_of_a_fresh_encoding_after_any_number_of_moves(coded, case):
    matrix, options = CASES[case]
    matrix = matrix() if callable(matrix) else matrix
    parts = matrix if isinstance(matrix, tuple) else (matrix,)
    x = matrix[0] if isinstance(matrix, galois.FieldArray) else np.arange(parts[0].shape[1]) % 7
    moved, exponents = coded(matrix, 1, None, tolerate=0, **options), [None] * len(parts)
    if moved.scheme.scaled:
        exponents = [moved.scheme.encode(part)[0] for part in parts]
    for n, tolerate in (4, 1), (7, 2), (2, 0), (5, 1):
        fresh, (width, need) = coded(matrix, n, None, tolerate=tolerate, **options), moved.layout.stripe
        # The parity is taken away, so it cannot be what the rows come from.
        plain = [
            Shard(
                [
                    chunk if piece % width < need else None
                    for piece, chunk in zip(held, shard.chunks, strict=True)
                ]
            )
            for held, shard in zip(moved.layout.held, moved.shards, strict=True)
        ]
        layers = moved.scheme.plain_parts(plain, range(len(parts)))
        exponents, shards = zip(*map(fresh.scheme.recode, layers, exponents), strict=True)
        moved.scheme, moved.layout, moved.codec = fresh.scheme, fresh.layout, fresh.scheme.codec(exponents)
        moved.shards = [assemble(each) for each in zip(*shards, strict=True)]
        assert np.array_equal(moved @ x, fresh @ x)
