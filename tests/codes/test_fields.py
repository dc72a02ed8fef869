import os
from itertools import combinations

import galois
import numpy as np
import pytest
from support import python

from coded_exec.codes.fields import general
from coded_exec.codes.fields.prime import PrimeField


def slow_field(p, m=1, polynomial=None):
    """GF(pᵐ) without the seconds that galois takes to compile it and its subfield, or to find a primitive element."""
    if p > 2:
        galois.GF(p, compile="python-calculate")
    modulus = {1048573: "x^2 + 2", 1048583: "x^2 + 1"}.get(p)
    known = {"irreducible_poly": modulus, "primitive_element": "x + 1", "verify": False} if modulus else {}
    return galois.GF(p, m, compile="python-calculate", **{"irreducible_poly": polynomial} | known)


@pytest.mark.parametrize("p", [2, 3, 65537, 2**31 - 1, 2**32 - 5])
@pytest.mark.parametrize("terms", [1, 37, 3_000_000])
def test_the_longest_sums_of_the_largest_elements_reduce_exactly(p, terms):
    field, rows = PrimeField(p), np.full((5, terms), p - 1, np.uint32)
    assert (field.block(rows).multiply(0, 5, rows[:3]) == terms % p).all()


@pytest.mark.parametrize("p", [2, 3, 65537, 2**31 - 1, 2**32 - 5])
def test_mixing_agrees_with_python_integers(rng, p):
    extremes = np.array([0, 1, p - 1, p - 2, p // 2], np.uint32)
    for blocks, length in (3, 2100), (4096, 20):
        weights, rows = rng.choice(extremes, (3, blocks)), rng.choice(extremes, (blocks, length))
        assert np.array_equal(
            PrimeField(p).mix(weights, rows), weights.astype(object) @ rows.astype(object) % p
        )


@pytest.mark.parametrize(
    ("p", "m", "polynomial"),
    [
        (2, 3, None),
        (2, 8, "x^8 + x^4 + x^3 + x + 1"),
        (2, 16, None),
        (2, 32, None),
        (3, 2, None),
        (2, 70, None),
        (7, 1, None),
    ],
)
def test_a_result_stays_in_its_own_field(coded, p, m, polynomial):
    field = slow_field(p, m, polynomial)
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
    field = slow_field(13)
    encoded = coded(field([[1, 2], [3, 4]], dtype=np.int64).T, 3, 2)
    assert (encoded @ [1, 4]).tolist() == [0, 5]
    with pytest.raises(TypeError, match=r"GF\(7\).*GF\(13\)"):
        encoded @ slow_field(7)([1, 2])
    with pytest.raises(ValueError):
        encoded @ [1, 13]
    with pytest.raises(TypeError):
        encoded @ np.array([1.5, 2])
    with pytest.raises(TypeError, match="ordinary numbers"):
        coded(np.eye(2), 3, 2) @ field([1, 2])


def test_options_for_real_numbers_are_refused(coded):
    matrix = slow_field(13).Identity(3)
    with pytest.raises(TypeError, match="reed-solomon"):
        coded(matrix, 3, 2, "gaussian")
    with pytest.raises(TypeError, match="same field"):
        coded((matrix, np.eye(3)), 3, 2)
    for option, value in ("dtype", np.float32), ("tolerance", 1e-3), ("precision", 30):
        with pytest.raises(ValueError, match=f"{option}= does not apply"):
            coded(matrix, 3, 2, **{option: value})


# With and without a table of digits, around the largest digits that go in floats, and around the end of int64.
@pytest.mark.parametrize(
    ("p", "m"),
    [(3, 5), (5, 8), (1048573, 2), (1048583, 2), (3, 39), (3, 41), (2, 40), (2**61 - 1, 1), (2**89 - 1, 1)],
)
def test_other_fields_agree_with_galois(p, m, monkeypatch):
    field, order = slow_field(p, m), p**m
    ours = general.GeneralField(field)
    monkeypatch.setattr(general, "MAX_DIGITS", 6 * m * m)  # so that these take several blocks
    for rows, terms, columns in (1, 1, 1), (2, 7, 9), (9, 7, 2):
        a, b = field.Random((rows, terms), seed=1), field.Random((terms, columns), seed=2)
        a[0, 0] = b[0, 0] = order - 1
        assert np.array_equal(ours.mix(a.view(np.ndarray), b.view(np.ndarray)), a @ b)
    points, targets, polynomial = [0, 2, 7, 11], [1, 8, 200], galois.Poly.Random(3, seed=1, field=field)
    assert np.array_equal(
        field(ours.interpolation(points, targets)) @ polynomial(points), polynomial(targets)
    )


def test_long_sums_in_other_fields_stay_exact():
    field, terms = slow_field(1048573, 2), 50_001
    large = field(field.order - 2)
    row = np.full((1, terms), int(large), field.dtypes[0])
    assert general.GeneralField(field).mix(row, row.T)[0, 0] == large * large * terms


def test_decoding_is_safe_while_the_user_multiplies_galois_arrays():
    script = """
import threading, galois, numpy as np
from coded_exec.codes.fields.general import GeneralField
field = galois.GF(3**5)
a, ours, found = field.Random((100, 100), seed=1), GeneralField(field), []
plain, expected = a.view(np.ndarray), a @ a
master = threading.Thread(target=lambda: found.extend(ours.mix(plain, plain) for _ in range(40)))
master.start()
while master.is_alive():
    a @ a
print(len(found), all(np.array_equal(each, expected) for each in found))
"""
    done = python("-c", script, env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"})
    assert done.stdout == "40 True\n", done.stderr
