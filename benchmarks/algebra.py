"""Times the field kernels, encoding and decoding against NumPy's float64 product, galois and python-flint.

Kernels cannot be timed through a cluster, so this script imports the package's internals. Our kernels run on
one thread, and so does BLAS here; galois keeps its default. A field's time includes preparing x and decoding.
Each figure is a ratio of medians over interleaved rounds.
"""

import statistics
import sys
import time
from functools import partial

import galois
import numpy as np
from rows import at_most, show
from threadpoolctl import threadpool_limits

from coded_exec.codes.encoding import scheme
from coded_exec.codes.layout import layout
from coded_exec.codes.survey import survey
from coded_exec.data.inputs import check_matrix

try:
    import flint
except ImportError:
    flint = None

SIZE = 4000
FIELDS = {"GF(2^31-1)": 2**31 - 1, "GF(65537)": 65537, "GF(2^8)": 2**8}


def medians(*calls, rounds=9):
    """Each call's median time in seconds. The calls take turns, and the first round only warms up."""
    times = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def encode(matrix, n, k):
    """All that the driver does to a matrix, short of sending the shards."""
    matrix = check_matrix(matrix)
    chosen = scheme(layout(None, n, k), [survey(matrix)], default_code=True)
    exponents, shards = chosen.encode(matrix)
    return chosen.codec([exponents]), list(shards)


def results(shards, query, tasks):
    """Those workers' pieces of one product, computed here in turn."""
    return {task: shards[task].multiply(0, query.payload, lambda: False) for task in tasks}


def product(codec, shards, x, tasks=(0,)):
    query = codec.prepare(x)
    return codec.decode(query, results(shards, query, tasks))[0]


def kernels(rng):
    """Products over finite fields, with no redundancy, so that only the arithmetic is timed."""
    plain = rng.standard_normal((SIZE, SIZE))
    for name, order in FIELDS.items():
        field = galois.GF(order)
        matrix = field.Random((SIZE, SIZE), seed=rng)
        coded = encode(matrix, 1, 1)
        peer = flint.nmod_mat(matrix.tolist(), order) if flint and field.degree == 1 else None
        for columns, target in (1, 1.2), (64, 4):
            case = f"{name}, {SIZE:,} × {SIZE:,}, {columns} column{'s' * (columns > 1)}"
            x = field.Random((SIZE, columns), seed=rng)
            ours = partial(product, *coded, x)
            assert np.array_equal(ours()[::499], matrix[::499] @ x)
            floats = partial(np.matmul, plain, rng.standard_normal(x.shape))
            yield at_most(case, *medians(ours, floats), "float64", target)
            if columns > 1:
                continue  # galois would take minutes
            yield at_most(case, *medians(ours, partial(np.matmul, matrix, x), rounds=1), "galois", 1)
            if peer is not None:
                theirs = partial(peer.__mul__, flint.nmod_mat(x.tolist(), order))
                assert [int(entry) for entry in theirs().entries()] == ours().ravel().tolist()
                yield at_most(case, *medians(ours, theirs), "python-flint", 1)


def encoding(rng):
    """The time to encode, against that of one plain product."""
    real, x = rng.standard_normal((SIZE, SIZE)), rng.standard_normal(SIZE)
    uneven = real * 10 ** rng.uniform(-6, 6, (SIZE, 1))
    field = galois.GF(2**31 - 1)
    prime, element = field.Random(real.shape, seed=rng), field.Random(SIZE, seed=rng)
    for matrix in real, uneven:
        assert np.allclose(product(*encode(matrix, 12, 9), x, range(3, 12)), matrix @ x)
    assert np.array_equal(
        product(*encode(prime, 12, 9), element, range(3, 12))[::499], prime[::499] @ element
    )
    plain, *taken = medians(lambda: real @ x, *(partial(encode, m, 12, 9) for m in (real, uneven, prime)))
    yield at_most("encoding at (12,9), real", taken[0], plain, "a plain product", 15)
    yield at_most("encoding at (12,9), real, rows of unlike size", taken[1], plain, "a plain product", 15)
    yield at_most("encoding at (12,9), GF(2^31-1)", taken[2], taken[0], "real", 4)


def decoding(rng):
    """A job on a matrix of 100 columns, as nine workers' products in turn. Three are parity."""
    matrix, x = rng.standard_normal((1_000_000, 100)), rng.standard_normal(100)
    codec, shards = encode(matrix, 12, 9)
    query = codec.prepare(x)
    job = partial(results, shards, query, range(3, 12))
    decode = partial(codec.decode, query, job())
    assert np.allclose(decode()[0], matrix @ x)
    yield at_most("decoding 1,000,000 rows at (12,9)", *medians(decode, job), "a 100-column job", 0.05)


def measure():
    """(case, measured, target, whether it is met) for each comparison."""
    rng = np.random.default_rng(0)
    with threadpool_limits(1):
        return [*kernels(rng), *encoding(rng), *decoding(rng)]


if __name__ == "__main__":
    if flint is None:
        print("python-flint is not installed, so it is left out", file=sys.stderr)
    show(measure())
