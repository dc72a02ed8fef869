"""How the values of a sum travel and add, against Python's exact arithmetic."""

import collections
import contextlib
import dataclasses
import enum
import functools

import galois
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from samples_of_values import ODD, spelled
from scipy import sparse

import coded_exec as ce
from coded_exec.shipping import kinds, values

SECRET = b"s" * 32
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


ANY_VALUES = st.recursive(
    LEAVES | st.sampled_from(ODD) | hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, max_side=2)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3).flatmap(
            lambda d: st.sampled_from([d, collections.OrderedDict(d)])
        )
    ),
    max_leaves=6,
)


def packed(value):
    return values.pack_reply(value, SECRET).joined()


def total(*results):
    return functools.reduce(
        lambda sum, each: kinds.accumulate(sum, each[1], each[0], True), enumerate(results), kinds.NOTHING
    )


@given(VALUES)
def test_arrays_and_numbers_arrive_with_their_types_and_bits_and_no_pickle(value):
    assert spelled(values.unpack(packed(value), SECRET)) == spelled(value)
    assert not values.is_signed(packed(value))


@given(ANY_VALUES)
def test_anything_arrives_as_what_it_was(value):
    assert spelled(values.unpack(packed(value), SECRET)) == spelled(value)


@pytest.mark.parametrize("value", ODD, ids=lambda value: type(value).__name__)
def test_an_odd_value_shifts_no_array_after_it_and_is_lent_as_it_is(value):
    whole = value, np.arange(3.0)
    assert spelled(arrived := values.unpack(packed(whole), SECRET)) == spelled(whole)
    assert spelled(kinds.lender(arrived)()) == spelled(whole)


def test_a_list_that_holds_itself():
    (circle := [np.ones(2)]).append(circle)
    arrived = values.unpack(packed(circle), SECRET)
    assert arrived[1] is arrived and arrived[0].tolist() == [1, 1]


def test_large_arrays_are_not_copied_even_inside_a_pickle():
    array = np.ones(10**5)
    for value in (
        {"w": [array]},
        collections.OrderedDict(w=array),
        sparse.csr_array((array, range(10**5), [0, 10**5])),
    ):
        buffers = [each for each in values.pack_reply(value, SECRET).buffers if isinstance(each, np.ndarray)]
        assert any(np.shares_memory(each, array) for each in buffers)


def test_nothing_is_unpickled_without_its_mac(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    signed = packed([Trap(), np.ones(2)])
    for place in range(1, len(signed), 7):
        (changed := signed.copy())[place] ^= 1
        with pytest.raises(ce.CodedExecError, match="not unpickled"):
            values.unpack(changed, SECRET)
    for secret in b"t" * 32, b"":
        with pytest.raises(ce.CodedExecError, match="not unpickled"):
            values.unpack(signed, secret)
    (unsigned := signed.copy())[0] = 0
    with pytest.raises((TypeError, LookupError, AttributeError)):
        values.unpack(unsigned, SECRET)
    assert not (tmp_path / "sprung").exists()
    values.unpack(signed, SECRET)[0].close()
    assert (tmp_path / "sprung").exists()


def _frame():
    return pd.DataFrame(
        {"x": [1.0, 2.0], "s": ["a", "b"], "tags": [[1], [2]], "c": pd.Categorical(["u", "v"])}
    )


CHANGES = [
    (lambda: np.ones((2, 2)), lambda p: setattr(p, "shape", (4,))),
    (lambda: np.array([[1], None], dtype=object), lambda p: p[0].append(2)),
    (lambda: np.ma.masked_array([1.0, 2.0]), lambda p: p.__setitem__(0, np.ma.masked)),
    (lambda: np.ma.masked_array([1.0, 2.0], [False, True]), lambda p: p.mask.fill(True)),
    (lambda: np.ma.masked_array([1.0, 2.0]), lambda p: setattr(p, "fill_value", 7)),
    (lambda: np.rec.fromrecords([(1, 2.0)], names="a,b"), lambda p: p.a.fill(5)),
    *[
        (lambda f=f: sparse.csr_array(np.eye(2)).asformat(f), lambda p: p.resize(3, 3))
        for f in ("coo", "bsr", "dia")
    ],
    *[
        (lambda f=f: sparse.csr_array(np.eye(2)).asformat(f), lambda p: p.__setitem__((0, 0), 5))
        for f in ("csc", "lil", "dok")
    ],
    (lambda: sparse.csr_matrix(np.eye(2)), lambda p: setattr(p, "data", 2 * p.data)),
    (_frame, lambda p: p.loc.__setitem__((0, "s"), "z")),
    (_frame, lambda p: p.loc.__setitem__((0, "c"), "v")),
    (_frame, lambda p: p.iloc.__setitem__((0, 0), 9.0)),
    (_frame, lambda p: p["tags"][0].append(3)),
    (_frame, lambda p: setattr(p.index, "name", "row")),
    (lambda: pd.Categorical(["u", "v"]), lambda p: p.__setitem__(0, "v")),
    (lambda: collections.namedtuple("Pair", "a b")(_frame(), [1]), lambda p: (p.b.clear(), p.a.pop("x"))),
    (lambda: collections.defaultdict(list, a=[1]), lambda p: (p["b"], p["a"].clear())),
    (lambda: [{1}, bytearray(2)], lambda p: (p[0].clear(), p[1].clear())),
]


@pytest.mark.parametrize(("make", "change"), CHANGES)
def test_a_call_cannot_change_a_part(make, change):
    change(mine := make())
    assert spelled(mine) != spelled(make())  # so the change is a real one
    lend = kinds.lender(make())
    with contextlib.suppress(ValueError):  # read-only
        change(lend())
    assert spelled(lend()) == spelled(make())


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
    Pair, Level = collections.namedtuple("Pair", "loss rows"), enum.IntEnum("Level", "LOW HIGH")
    assert repr(total(Pair(1.5, Level.LOW), Pair(1, Level.HIGH))) == "Pair(loss=2.5, rows=3)"
    with pytest.raises(ValueError, match="fields"):
        total(Pair(1, 2), collections.namedtuple("Pair", "rows loss")(1, 2))
    with pytest.raises(OverflowError, match="part 1"):
        total(np.int64(2**62), 2**62)


def test_counters_keep_every_count():
    added = total(collections.Counter(a=1, b=-2), collections.Counter(), collections.Counter(b=2, c=-1.5))
    assert type(added) is collections.Counter and dict(added) == {"a": 1, "b": 0, "c": -1.5}


def test_dataclasses_add_by_field_and_none_only_to_none():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Stats:
        rows: int
        moments: list
        note: None = None

    first = Stats(1, [2.0])
    assert total(first, Stats(2, [0.5])) == Stats(3, [2.5]) and first == Stats(1, [2.0])
    assert total(None, None) is None
    for results in (None, 1), (1, None), (first, (1, [2.0], None)):
        with pytest.raises(TypeError, match="part 1 cannot be added"):
            total(*results)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_sparse_matrices_add_by_entry_and_widen(form):
    dense = np.array([[100, 0], [0, -100]], np.int8), np.array([[100, 1], [0, -100]], np.int8)
    added = total(*(sparse.csr_array(each).asformat(form) for each in dense))
    assert sparse.issparse(added) and added.toarray().tolist() == [[200, 1], [0, -200]]
    with pytest.raises(OverflowError):
        total(*[sparse.csr_array([[2**62]]).asformat(form)] * 2)


LABELLED = st.dictionaries(st.sampled_from("abcde"), st.integers(-100, 100), max_size=4)


@given(st.lists(st.dictionaries(st.sampled_from("xyz"), LABELLED, max_size=3), min_size=1, max_size=4))
def test_series_and_frames_add_by_label_and_integers_stay_integers(parts):
    """Each part is a dict of columns."""
    expected = collections.Counter()
    for columns in parts:
        for name, column in columns.items():
            for label, count in column.items():
                expected[name, label] += count
    frames = [pd.DataFrame(columns).fillna(0).astype(np.int8) for columns in parts]
    added = total(*frames)
    assert all(added.loc[label, name] == count for (name, label), count in expected.items())
    assert (
        abs(added.to_numpy()).sum() == sum(map(abs, expected.values())) and (added.dtypes == np.int64).all()
    )
    series = total(*(pd.Series(columns.get("x", {}), dtype=np.int8) for columns in parts))
    assert series.dtype == np.int64 and series.to_dict() == {
        key[1]: n for key, n in expected.items() if key[0] == "x"
    }


def test_labels_that_need_care():
    added = total(pd.Series({"a": np.nan, "b": 1.0}), pd.Series({"c": 2.0, "a": 1.0}))
    pd.testing.assert_series_equal(added, pd.Series({"a": np.nan, "b": 1.0, "c": 2.0}))
    added = total(
        pd.Series({"a": None, "b": 2**60}, dtype="Int64"), pd.Series({"b": 1, "c": 1}, dtype="Int8")
    )
    pd.testing.assert_series_equal(added, pd.Series({"a": None, "b": 2**60 + 1, "c": 1}, dtype="Int64"))
    days = pd.Series(pd.to_timedelta([1, 2], "D"))
    assert total(days, days[:1]).dt.days.tolist() == [2, 2]
    by = [
        pd.Series([1], pd.MultiIndex.from_tuples([(1, 2)], names=names)) for names in (["u", "v"], ["v", "u"])
    ]
    for results, error, words in [
        (by, ValueError, "labelled by"),
        ((pd.Series([1, 2], ["a", "a"]), pd.Series([1], ["a"])), ValueError, "repeated"),
        ((pd.DataFrame({"city": ["x"]}),), TypeError, "'city'.*reduce"),
        ((pd.Series([2**62]),) * 2, OverflowError, "overflows"),
        ((pd.Series([1]), np.ones(1)), TypeError, "not a Series"),
    ]:
        with pytest.raises(error, match=words):
            total(*results)


@pytest.mark.parametrize(
    "value", [np.ma.masked_all(2), galois.GF2([1, 1]), pd.Series(["1", "2"]), "1", np.array(["1"])]
)
def test_what_adds_by_other_rules_is_refused(value):
    for results in (value,), (np.ones(2), value):
        with pytest.raises(TypeError, match="cannot be added"):
            total(*results)
