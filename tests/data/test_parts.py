"""`parts_of`: how `scatter` cuts and reads what it is given."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import ray
from pandas.testing import assert_frame_equal
from scipy import sparse

from coded_exec.data.parts import parts_of

pytestmark = pytest.mark.usefixtures("ray_session")

X = np.arange(30.0).reshape(10, 3)
FRAME = pd.DataFrame({"a": X[:, 0], "text": list("abcdefghij"), "gap": [None, *range(9)]}, index=range(5, 15))


def fetched(data, count=4, **options):
    return ray.get([part.stored() for part in parts_of(data, count, 60, **options)])


@pytest.mark.parametrize(
    "form", [np.array, np.asfortranarray, np.ma.array, sparse.coo_array, sparse.csc_matrix, sparse.dia_array]
)
def test_a_matrix_is_cut_into_parts_of_its_own_kind(form):
    parts = fetched(form(X))
    assert [(type(part), part.shape[0]) for part in parts] == [(type(form(X)), rows) for rows in (2, 3, 2, 3)]
    assert np.array_equal(np.vstack([part.toarray() if sparse.issparse(part) else part for part in parts]), X)


def test_a_tuple_is_cut_alike_and_frames_keep_text_and_gaps():
    frames, series, vectors = zip(
        *fetched((FRAME, FRAME["a"], X[:, 1]), columns=["gap", "text"]), strict=True
    )
    assert_frame_equal(pd.concat(frames), FRAME[["gap", "text"]])
    assert pd.concat(series).equals(FRAME["a"])
    assert [part.tolist() for part in vectors] == [[1, 4], [7, 10, 13], [16, 19], [22, 25, 28]]
    assert pa.concat_tables(fetched(pa.table(FRAME))).equals(pa.table(FRAME))


def test_frames_whose_indexes_differ_are_cut_by_position_with_a_warning():
    backwards = FRAME["a"][::-1]
    for data in (FRAME, backwards), {"x": FRAME, "y": (X, backwards)}, ray.put((FRAME, backwards)):
        with pytest.warns(UserWarning, match="indexes differ") as caught:
            parts = fetched(data, 2)
        assert [each.filename for each in caught] == [__file__]
    assert parts[0][1].tolist() == [27, 24, 21, 18, 15]
    with warnings.catch_warnings(action="error"):
        fetched((FRAME, FRAME["a"], X))


def test_polars_stays_polars():
    frame = pl.from_pandas(FRAME)
    frames, series = zip(*fetched((frame, frame["a"]), columns=["text", "gap"]), strict=True)
    assert pl.concat(frames).equals(frame["text", "gap"]) and pl.concat(series).equals(frame["a"])


def test_few_rows_make_few_parts():
    assert [len(part) for part in fetched(X[:2])] == [1, 1]
    assert [part.shape for part in fetched(X[:0])] == [(0, 3)]


def test_repeated_entries_do_not_wrap():
    counts = sparse.coo_array((np.ones(300, np.uint8), ([0] * 300, [1] * 300)), shape=(2, 2))
    assert [part.sum() for part in fetched(counts)] == [300, 0]


def test_a_list_is_the_parts_themselves():
    reference = ray.put(X)
    parts = parts_of([reference, "notes.txt", {"w": X}, [1, 2]], 40, 60)
    assert parts[0].stored() is reference
    assert [parts[0].nbytes, parts[2].nbytes] == [240, 240]
    assert ray.get([parts[1].stored(), parts[3].stored()]) == ["notes.txt", [1, 2]]


def test_sizes_are_known_before_anything_is_stored():
    huge = np.broadcast_to(1.0, (4 * 10**6, 10**6))
    assert [part.nbytes for part in parts_of(huge, 4, 60)] == [8 * 10**12] * 4


def test_parquet_is_read_unless_there_is_a_loader(tmp_path):
    paths = [str(tmp_path / f"{name}.parquet") for name in "abc"]
    for path, rows in zip(paths, (FRAME[:8], FRAME[:0], FRAME[8:]), strict=True):
        rows.to_parquet(path)
    assert fetched(paths, read=False) == paths
    for given, lengths in (paths, [8, 0, 2]), (tmp_path, [2, 2, 2, 2, 2]):
        parts = fetched(given, 5)
        assert [len(part) for part in parts] == lengths
        assert_frame_equal(pd.concat(parts), FRAME)
    assert_frame_equal(pd.concat(fetched(paths[0], columns=["text"])), FRAME[["text"]][:8])


def test_a_lone_reference_is_cut_where_it_lies():
    assert [part.tolist() for part in fetched(ray.put(X), 2, columns=[2])] == [
        X[:5, 2:].tolist(),
        X[5:, 2:].tolist(),
    ]
    blocked = fetched(ray.put(sparse.bsr_array(X, blocksize=(5, 3))))
    assert [(part.shape, part.blocksize) for part in blocked] == [((5, 3), (5, 3))] * 2


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ((X, X[:4]), {}, r"same number of rows.*\[10, 4\]"),
        (3, {}, "put them in a list"),
        ((), {}, "put them in a list"),
        ([], {}, "no file matched"),
        (pl.LazyFrame({"a": [1]}), {}, "collect"),
        ({1, 2}, {}, "sorted"),
        ("data.csv", {}, "read_matrix"),
        ("data.parquet", {"read": False}, "list of the files"),
        (["absent.parquet"], {}, "absent.parquet: No such file"),
        ([FRAME], {"columns": ["b"]}, "part 0: there is no column 'b'"),
    ],
)
def test_what_cannot_be_cut(data, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        parts_of(data, 4, 60, **options)
