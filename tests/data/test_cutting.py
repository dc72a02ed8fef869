"""The parts that data is cut into, joined again, are the whole: in content and in type."""

import time
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from coded_exec.data.cutting import cut, detached, selected

Pair = namedtuple("Pair", "x y")


class Metres(np.ndarray):
    pass


class Graph(sparse.csr_array):
    pass


class Sample(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Texts(list):
    pass


class Batch(Mapping):
    """It cannot be changed, and its constructor does not take a dict."""

    def __init__(self, x, y):
        self._items = {"x": x, "y": y}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 2


def noted(value):
    value.note = "kept"
    return value


def mapped(array, folder):
    np.save(path := folder / f"{len(list(folder.iterdir()))}.npy", array)
    return np.load(path, mmap_mode="r")


def masked(array):
    return np.ma.array(array, mask=array > 1, fill_value=-7, hard_mask=True)


def records(array):
    return np.rec.fromarrays([array[:, 0], array[:, 1].astype(str)], names="a,b")


FORMATS = ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"]
ARRAYS = [
    np.asarray,
    np.asfortranarray,
    masked,
    records,
    lambda array: array.view(np.matrix),
    lambda array: noted(array.view(Metres)[:, ::2]),
    lambda array: masked(array.T.copy().T),
    lambda array: np.full(len(array), ""),
    lambda array: array.astype(np.dtypes.StringDType()),
    lambda array: noted(Texts([""] * len(array))),
    lambda array: array.tolist(),
    lambda array: pd.DataFrame(array),
    lambda array: noted(Graph(array)),
    lambda array: sparse.bsr_array(array, blocksize=(2, 2)),
    lambda array: sparse.bsr_matrix(array, blocksize=(3, 4)),
    lambda array: sparse.coo_array(array.reshape(-1, 2, 2)),
    *(getattr(sparse, f"{name}_{kind}") for name in FORMATS for kind in ("array", "matrix")),
    *(
        lambda array, name=name: getattr(sparse, f"{name}_array")(array[:, 0])
        for name in ("coo", "csr", "dok")
    ),
]
COLLECTIONS = [
    Pair,
    Batch,
    lambda x, y: (x, y),
    lambda x, y: noted(Sample(x, y)),
    lambda x, y: {"": x, 1: y},
    lambda x, y: OrderedDict(b=x, a=y),
    lambda x, y: defaultdict(list, b=x, a=y),
    lambda x, y: noted(UserDict(b=x, a=y)),
    lambda x, y: MappingProxyType({"b": x, "a": y}),
    lambda x, y: time.struct_time([x, y] * 4 + [x]),
]
PROPERTIES = ["note", "dtype", "fill_value", "hardmask", "blocksize", "default_factory"]


def content(value):
    if sparse.issparse(value):
        value = value.toarray()
    return (
        value
        if isinstance(value, list)
        else value.values.tolist()
        if hasattr(value, "iloc")
        else value.tolist()
    )


def assert_parts_of(whole, parts):
    """Returns the rows of each part."""
    for part in parts:
        assert type(part) is (np.ndarray if type(whole) is np.memmap else type(whole))
        assert [getattr(part, name, None) for name in PROPERTIES] == [
            getattr(whole, name, None) for name in PROPERTIES
        ]
    if sparse.issparse(whole) or not isinstance(whole, tuple | Mapping):
        assert [row for part in parts for row in content(part)] == content(whole)
        return [len(content(part)) for part in parts]
    keys = list(whole) if isinstance(whole, Mapping) else range(len(whole))
    assert all((list(part) if isinstance(part, Mapping) else range(len(part))) == keys for part in parts)
    first, *others = (assert_parts_of(whole[key], [part[key] for part in parts]) for key in keys)
    assert all(rows == first for rows in others)
    return first


@pytest.mark.parametrize("seed", range(4))
def test_the_parts_joined_are_the_whole(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def drawn(rows, depth, make=None):
        if depth:
            inside = (drawn(rows, rng.integers(depth)) for _ in range(2))
            return (make or rng.choice(COLLECTIONS))(*inside)
        array = rng.integers(0, 3, (rows, 4)).astype(rng.choice(["i1", "f4", "f8"]))
        return (make or rng.choice(ARRAYS))(mapped(array, tmp_path) if rows and rng.random() < 0.3 else array)

    cases = [(0, make) for make in [*ARRAYS, np.asanyarray]] + [(2, make) for make in COLLECTIONS * 5]
    for depth, make in cases:
        rows, count = 6 * int(rng.integers(1, 5)), int(rng.integers(1, 9))
        whole = drawn(rows, depth, make)
        lengths = assert_parts_of(whole, [detached(part) for part in cut(whole, count)])
        assert min(count, rows // 12) <= len(lengths) <= count and min(lengths) > 0


def test_columns_keep_the_type_too():
    array = np.arange(24.0).reshape(6, 4)
    chosen = selected(Batch(sparse.bsr_matrix(array, blocksize=(3, 2)), array), [3, 0, 1])
    assert (type(chosen), type(chosen["x"]), chosen["x"].blocksize) == (Batch, sparse.bsr_matrix, (3, 1))
    assert content(chosen["x"]) == content(array[:, [3, 0, 1]]) and chosen["y"] is array


def test_a_mapping_that_makes_its_values_on_demand_gives_dicts(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1, 2], y=[3, 4])
    with np.load(tmp_path / "a.npz") as file:
        assert cut(file, 2) == [{"x": [1], "y": [3]}, {"x": [2], "y": [4]}]
