"""How the values of a sum travel and add, against Python's exact arithmetic."""

import functools
import pickle

import galois
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from coded_exec.shipping import values

NUMERIC = hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes() | hnp.boolean_dtypes()
LEAVES = (
    st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.booleans()
    | st.text(max_size=3)
    | st.none()
    | hnp.arrays(NUMERIC, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
    | NUMERIC.flatmap(hnp.from_dtype)
)
KEYS = st.integers() | st.text(max_size=2) | st.tuples(st.integers(), st.booleans())
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


def spelled(value):
    if isinstance(value, dict):
        return [(spelled(key), spelled(entry)) for key, entry in value.items()]
    if isinstance(value, tuple | list):
        return type(value), list(map(spelled, value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype.str, value.shape, value.tobytes()
    return pickle.dumps(value)


def total(*results):
    return functools.reduce(
        lambda sum, each: values.accumulate(sum, each[1], each[0], True), enumerate(results), None
    )


@given(VALUES)
def test_a_value_arrives_with_its_types_and_bits(value):
    assert spelled(values.unpack(values.pack(value))) == spelled(value)


@given(
    st.lists(
        (hnp.integer_dtypes() | hnp.unsigned_integer_dtypes()).flatmap(lambda t: hnp.arrays(t, 2)), min_size=1
    )
)
def test_integers_add_exactly_or_overflow_is_an_error(arrays):
    exact = np.cumsum([array.astype(object) for array in arrays], axis=0)
    try:
        assert total(*arrays).tolist() == exact[-1].tolist()
    except OverflowError:
        assert max(abs(exact).max(), *(array.astype(object).max() for array in arrays)) >= 2**63


def test_how_things_add():
    assert total(np.array([True]), np.array([True])).tolist() == [2]
    assert total(True, np.True_, np.int8(127), np.uint8(255)) == 384
    assert total(2**70, 2**70) == 2**71
    assert total(0, 0.5, np.float32(1)) == 1.5
    assert total({"a": [1, 2], "b": 3}, {"b": 4, "a": [5, 6]}) == {"a": [6, 8], "b": 7}
    assert total(np.ones(2, int), np.full(2, 0.5)).tolist() == [1.5, 1.5]
    with pytest.raises(OverflowError, match="part 1"):
        total(np.int64(2**62), 2**62)


@pytest.mark.parametrize(
    "value", [np.ma.masked_all(2), galois.GF2([1, 1]), pd.Series([1, 2]), "1", np.array(["1"])]
)
def test_what_adds_by_other_rules_is_refused(value):
    for results in (value,), (np.ones(2), value):
        with pytest.raises(TypeError, match="cannot be added"):
            total(*results)
