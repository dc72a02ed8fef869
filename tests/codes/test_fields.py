from itertools import combinations

import galois
import numpy as np
import pytest

from coded_exec.codes.fields.prime import PrimeField


@pytest.mark.parametrize("p", [2, 3, 65537, 2**31 - 1, 2**32 - 5])
@pytest.mark.parametrize("terms", [1, 37, 3_000_000])
def test_the_longest_sums_of_the_largest_elements_reduce_exactly(p, terms):
    field, rows = PrimeField(p), np.full((5, terms), p - 1, np.uint32)
    assert (field.block(rows).times(0, 5, rows[:3]) == terms % p).all()


@pytest.mark.parametrize("p", [2, 3, 65537, 2**31 - 1, 2**32 - 5])
def test_mixing_agrees_with_python_integers(rng, p):
    extremes = np.array([0, 1, p - 1, p - 2, p // 2], np.uint32)
    for blocks, length in (3, 2100), (4096, 20):
        weights, rows = rng.choice(extremes, (3, blocks)), rng.choice(extremes, (blocks, length))
        assert np.array_equal(
            PrimeField(p).mix(weights, rows), weights.astype(object) @ rows.astype(object) % p
        )


@pytest.mark.parametrize(
    ("order", "polynomial"),
    [
        (2**3, None),
        (2**8, "x^8 + x^4 + x^3 + x + 1"),
        (2**16, None),
        (2**32, None),
        (3**2, None),
        (2**70, None),
        (7, None),
    ],
)
def test_a_result_stays_in_its_own_field(coded, order, polynomial):
    field = galois.GF(order, irreducible_poly=polynomial, compile="python-calculate")  # JIT takes seconds
    matrix, x = field.Random((9, 5), seed=1), field.Random((5, 2), seed=2)
    decode, expected = coded(matrix, 7, 5).run(x), matrix @ x
    for pieces in combinations(range(7), 5):
        value, _ = decode(pieces)
        assert type(value) is field and np.array_equal(value, expected)


def test_there_may_be_as_many_pieces_as_elements_and_no_more(coded):
    field = galois.GF(2**8)
    matrix, x = field.Random((300, 4), seed=1), field.Random(4, seed=2)
    assert np.array_equal(coded(matrix, 256, 100) @ x, matrix @ x)
    with pytest.raises(ValueError, match="at most 256 pieces"):
        coded(matrix, 129, 100, chunks=2)


@pytest.mark.parametrize(("k", "code"), [(1, None), (6, None), (3, "repetition")])
def test_copies_need_no_more_elements_than_two(coded, k, code):
    matrix, x = galois.GF2.Random((7, 9), seed=1), galois.GF2.Random(9, seed=2)
    assert np.array_equal(coded(matrix, 6, k, code) @ x, matrix @ x)


def test_x_must_belong_to_the_field(coded):
    field = galois.GF(13)
    encoded = coded(field([[1, 2], [3, 4]], dtype=np.int64).T, 3, 2)
    assert (encoded @ [1, 4]).tolist() == [0, 5]
    with pytest.raises(TypeError, match=r"GF\(7\).*GF\(13\)"):
        encoded @ galois.GF(7)([1, 2])
    with pytest.raises(ValueError):
        encoded @ [1, 13]
    with pytest.raises(TypeError):
        encoded @ np.array([1.5, 2])
    with pytest.raises(TypeError, match="ordinary numbers"):
        coded(np.eye(2), 3, 2) @ field([1, 2])


def test_options_for_real_numbers_are_refused(coded):
    matrix = galois.GF(13).Identity(3)
    with pytest.raises(TypeError, match="reed-solomon"):
        coded(matrix, 3, 2, "gaussian")
    with pytest.raises(TypeError, match="same field"):
        coded((matrix, np.eye(3)), 3, 2)
    for option, value in ("dtype", np.float32), ("tolerance", 1e-3), ("precision", 30):
        with pytest.raises(ValueError, match=f"{option}= does not apply"):
            coded(matrix, 3, 2, **{option: value})
