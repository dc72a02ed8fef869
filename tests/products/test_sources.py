"""Data as users hold it: frames, lists of parts, references, Parquet, Datasets and mapped arrays."""

import threading
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from numpy.testing import assert_allclose
from scipy import sparse
from support import eventually

import coded_exec as ce
from coded_exec.data.dataframes import check_labels
from coded_exec.data.inputs import check_matrix, check_vector
from coded_exec.data.parts import parts_of
from coded_exec.products import matrix_sources as sources
from coded_exec.products.matrix_sources import source_of

X = np.random.default_rng(0).standard_normal((60, 3))
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
WITH_TEXT = FRAME.assign(city="Oslo")


def plain(matrix):
    return (matrix.toarray() if sparse.issparse(matrix) else matrix).tolist()


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        pd.DataFrame.convert_dtypes,
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype("category"),
        pa.Table.from_pandas,
    ],
)
def test_columns_of_every_numeric_type(convert):
    frame = pd.get_dummies(pd.DataFrame({"n": [2**60 + 1, -2], "k": ["u", "v"]}, index=["p", "q"]))
    frame["size"] = np.array([3, 4], np.uint64)
    assert plain(check_matrix(convert(frame))) == [[2**60 + 1, 1, 0, 3], [-2, 0, 1, 4]]
    assert plain(check_matrix(convert(frame.assign(n=[0.5, 2])), ["k_v", "n"])) == [[0, 0.5], [1, 2]]


def test_sparse_dummies_decimals_and_lists():
    dummies = check_matrix(pd.get_dummies(["u", "v", "u"], sparse=True))
    assert sparse.issparse(dummies) and plain(dummies) == [[1, 0], [0, 1], [1, 0]]
    table = pa.table({"price": [Decimal("0.10"), Decimal("2.30"), None], "vector": [[1, 2], [3, 4], [5]]})
    for frame in table, table.to_pandas():
        assert plain(check_matrix(frame[:2])) == [[0.1, 1, 2], [2.3, 3, 4]]
        with pytest.raises(ValueError, match=r"'vector' .* unequal lengths"):
            check_matrix(frame, ["vector"])


def test_an_index_is_left_out_though_the_table_has_lost_the_note_of_it():
    table = pa.table(pd.DataFrame({"a": [1, 2]}, index=[7, 3])).replace_schema_metadata(None)
    assert (table.num_columns, plain(check_matrix(table))) == (2, [[1], [2]])


@pytest.mark.parametrize("convert", [pd.DataFrame, pd.DataFrame.convert_dtypes, pa.Table.from_pandas])
@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["1", "2"], "not numbers"),
        (pd.Categorical(["u", "v"]), "not numbers"),
        (pd.to_datetime(["2024-01-01"] * 2), "not numbers"),
        ([1.0, np.nan], "missing value .* index 1"),
        ([True, None], "missing value .* index 1"),
    ],
)
def test_text_and_missing_values_name_their_column(convert, values, words):
    with pytest.raises((TypeError, ValueError), match=f"column 'bad' of the matrix .*{words}"):
        check_matrix(convert(pd.DataFrame({"good": [0.5, 1.5], "bad": values})))


MONTHS = pd.period_range("2024-01", periods=2, freq="M")


@pytest.mark.parametrize(
    "values",
    [
        MONTHS,
        pd.Categorical(MONTHS),
        pd.interval_range(0, 2),
        pd.to_timedelta([1, 2], "s"),
        MONTHS.to_timestamp().tz_localize("UTC"),
        MONTHS.to_timestamp().date,
        MONTHS.to_timestamp().time,
    ],
)
def test_times_never_become_numbers(values, tmp_path):
    frame = pd.DataFrame({"x": [0.5, 1.5], "when": values})
    if isinstance(values, pd.Categorical):  # PyArrow 17 cannot convert a category of periods in one step.
        table = pa.table(frame.assign(when=MONTHS))
        table = table.set_column(1, "when", pa.DictionaryArray.from_arrays([0, 1], table["when"].chunk(0)))
    else:
        table = pa.table(frame)
    for given in frame, table, table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True):
        with pytest.raises(TypeError, match=r"'when' .* not numbers"):
            check_matrix(given)
    for given in frame["when"], table["when"]:
        with pytest.raises(TypeError, match=r"x holds .* not numbers"):
            check_vector(given, 2)
    with pytest.raises(TypeError, match="not numbers"):
        check_matrix([table["when"]] * 2)
    if not isinstance(values, pd.Categorical):  # which Arrow cannot write
        frame.to_parquet(tmp_path / "a.parquet")
        with pytest.raises(ValueError, match=r"'when' .* not numbers"):
            ce.read_matrix(tmp_path)


def test_an_extension_type_that_nobody_registered_is_not_its_storage():
    entry = pa.field("item", pa.int64(), metadata={"ARROW:extension:name": "acme.money"})
    for field, values in (entry.with_name("a"), [1]), (pa.field("a", pa.list_(entry)), [[1]]):
        with pytest.raises(TypeError, match=r"'a' of the matrix holds acme\.money"):
            check_matrix(pa.table([values], schema=pa.schema([field])))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(X)
    assert plain(check_matrix(pa.table({"a": tensors}))) == plain(X)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.DataFrame])
def test_a_decimal_is_refused_if_a_float_would_lose_its_digits(convert):
    fitting = ["0.100000000000000000", "0.30000000000000004", str(2**60), "-1E-18", "0"]
    assert plain(check_matrix(convert({"a": list(map(Decimal, fitting))}))) == [[float(x)] for x in fitting]
    for wide in str(2**53 + 1), "-0.12345678901234567891", "1.000000000000000001":
        with pytest.raises(ValueError, match=f"'a' .* decimal {wide}, .*astype"):
            check_matrix(convert({"a": [Decimal(1), Decimal(wide)]}))


def test_polars_is_read_by_its_types_and_labels():
    frame = pl.DataFrame({"n": [2**60 + 1, 2], "pair": [[1, 2], [3, 4]], "day": MONTHS.to_timestamp()})
    assert plain(check_matrix(frame, ["pair", "n"])) == [[1, 2, 2**60 + 1], [3, 4, 2]]
    assert plain(check_vector(frame["n"], 2)) == [2**60 + 1, 2]
    assert source_of([frame, frame], 60, False, ["n"]).labels == ["n"]
    for given, words in [
        (frame, "'day' .* not numbers"),
        (pl.DataFrame({"a": [1, None]}), "'a' .* missing value"),
        (frame.lazy(), r"frame\.collect\(\)"),
        ([frame.lazy()], r"frame\.collect\(\)"),
        (frame.select(pl.col("n").cast(pl.Int128)), r"frame\.cast"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            source_of(given, 60, False)


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ("abc", "abc", None),
        ("abc", [0, 1, 2], None),
        ([0, 1, 2], "abc", None),
        ("abc", "acb", "'c', 'b' where the matrix has 'b', 'c'"),
        ("abc", "abd", "'d' where the matrix has 'c'"),
        ([2, 0, 1], [0, 1, 2], "0, 1, 2 where the matrix has 2, 0, 1"),
        ([0, 1, 2], [2, 0, 1], "2, 0, 1 where"),
    ],
)
@pytest.mark.parametrize("kind", [pd.Series, pd.DataFrame])
def test_labels_must_agree_where_both_sides_have_them(ours, theirs, words, kind):
    frame, x = pd.DataFrame(np.tri(3), list(ours), list(ours)), kind([1, 2, 3], list(theirs))
    for given in frame, [frame[:1], frame[1:]]:
        source = source_of(given, 60, False)
        for labels in source.labels, source.transposed().labels:
            assert list(labels) == list(ours)
            if words:
                with pytest.raises(ValueError, match=words):
                    check_labels(labels, x)
            else:
                check_labels(labels, x)


def parquet(folder):
    paths = [folder / f"part-{number}.parquet" for number in range(3)]
    for path, rows in zip(paths, (WITH_TEXT[:25], WITH_TEXT[:0], WITH_TEXT[25:]), strict=True):
        rows.to_parquet(path, row_group_size=10)
    return paths


NAMED = ["c", "a"]
GIVEN = {
    "frame": lambda _: (WITH_TEXT, NAMED),
    "frames": lambda _: ([WITH_TEXT[:7], pa.table(FRAME[["c", "b", "a"]][7:])], NAMED),
    "rows": lambda _: (list(X), [2, 0]),
    "blocks": lambda _: ([X[:9], X[:0], sparse.coo_array(X[9:])], [2, 0]),
    "references": lambda _: ([ray.put(X[:9]), X[9:20], ray.remote(lambda: X[20:]).remote()], [2, 0]),
    "reference": lambda _: (ray.put(WITH_TEXT), NAMED),
    "files": lambda folder: (parquet(folder), NAMED),
    "folder": lambda folder: (str(parquet(folder)[0].parent), NAMED),
}


@pytest.mark.parametrize("kind", GIVEN)
def test_each_source_multiplies_both_ways(cluster, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(sources, "PARQUET_CELLS", 70)  # so that files are cut between their row groups
    matrix, columns = GIVEN[kind](tmp_path)
    cluster.stragglers = ce.Stragglers.fixed({0: 50, 1: 50, 5: 50})
    with cluster.encode(matrix, 9, columns=columns, transpose=True) as A:
        assert_allclose(A @ [1, 10], X[:, 2] + 10 * X[:, 0], atol=1e-9)
        assert_allclose(X[:, 1] @ A, X[:, 1] @ X[:, [2, 0]], atol=1e-9)
        if columns is NAMED:
            assert_allclose(A @ pd.Series({"c": 0, "a": 1}, dtype="Int64"), X[:, 0], atol=1e-9)
            with pytest.raises(ValueError, match="'a', 'c' where the matrix has 'c', 'a'"):
                A @ pd.Series({"a": 1, "c": 0})


@pytest.mark.parametrize(
    ("given", "columns", "words"),
    [
        (lambda folder: parquet(folder), None, r"part-0\.parquet: column 'city'"),
        (lambda folder: parquet(folder), ["z"], r"part-0\.parquet: there is no column 'z'.*'a', 'b'"),
        (lambda _: [FRAME, FRAME[["b", "a", "c"]]], None, "part 1 has 'b', 'a', 'c' where part 0"),
        (lambda _: [FRAME.iloc[0], FRAME.iloc[1][::-1]], None, "'c', 'b', 'a' where the first row"),
        (lambda _: [X, X[0]], None, "part 1: .* 2-D"),
        (lambda _: [ray.put("text")], None, "part 0: .* not str"),
        (lambda _: [FRAME[:0]], None, "empty"),
        (lambda _: "s3://bucket/data.parquet", None, "ray.data.read_parquet"),
        (lambda _: FRAME, "a", "must be a list"),
        (lambda _: X, ["a"], "positions from 0 to 2"),
    ],
)
def test_what_is_wrong_with_a_source_is_named(ray_session, tmp_path, given, columns, words):
    with pytest.raises((TypeError, ValueError), match=words):
        source_of(given(tmp_path), 60, False, columns)


def test_files_and_blocks_line_up_by_label(cluster, tmp_path):
    import ray.data

    frames = [FRAME[:20], FRAME[20:][["c", "a", "b"]]]
    paths = [tmp_path / "y=2020/m=12/a.parquet", tmp_path / "y=2021/m=3/a.parquet"]
    for frame, path in zip(frames, paths, strict=True):
        path.parent.mkdir(parents=True)
        frame.to_parquet(path)
    whole = pd.read_parquet(tmp_path).to_numpy(float)
    assert plain(ce.read_matrix(tmp_path)) == plain(whole)
    for given, expected in (tmp_path, whole), (paths, X), (ray.data.from_pandas(frames), X):
        with cluster.encode(given, 9, transpose=True) as A:
            assert_allclose(A @ np.eye(A.shape[1]), expected, atol=1e-6)
            assert_allclose(X[:, 0] @ A, X[:, 0] @ expected)
    FRAME[["a"]].to_parquet(paths[1])
    with pytest.raises(ValueError, match="differ in 'b', 'c'"):
        cluster.encode(paths, 9)


def test_a_parquet_file_that_changes_between_the_passes(cluster, tmp_path, monkeypatch):
    pq.write_table(pa.table({"a": [1.0, 2]}), path := tmp_path / "a.parquet")
    encode = sources.RowParts.encode
    change = lambda: pq.write_table(pa.table({"a": [2.0, 1]}), path)  # noqa: E731
    monkeypatch.setattr(sources.RowParts, "encode", lambda *given: change() or encode(*given))
    with pytest.raises(ce.CodedExecError, match=r"a\.parquet has changed"):
        cluster.encode(path, 9)


def test_a_dataset_keeps_its_order_though_its_first_block_is_late(cluster):
    import ray.data

    def rows(batch):
        import time

        time.sleep(0.5 * (0 in batch["id"]))
        return {"id": batch["id"], "pair": np.outer(batch["id"], [2, 3]), "text": batch["id"].astype(str)}

    dataset = ray.data.range(40, override_num_blocks=4).map_batches(rows, batch_size=None, num_cpus=0.25)
    with cluster.encode(dataset, 9, columns=["pair", "id"], code="reed-solomon") as A:
        assert (A @ [100, 10, 1]).tolist() == list(range(0, 40 * 231, 231))
    assert not dataset.context.execution_options.preserve_order
    frames = ray.get([part.stored() for part in parts_of(dataset, 8, 60, ["text"])])
    assert [frame["text"].tolist() for frame in frames] == np.arange(40).astype(str).reshape(8, 5).tolist()


def test_a_dataset_that_is_never_computed_runs_out_of_time(cluster, tmp_path):
    import ray.data

    def held_up(batch):
        import time

        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return batch

    try:
        with pytest.raises(ce.JobTimeout, match=r"not computed in 0\.5 s.*materialize"):
            source_of(ray.data.range(1).map_batches(held_up, num_cpus=0.25), 0.5, False)
    finally:
        (tmp_path / "go").touch()
        eventually(lambda: "coded-exec dataset" not in [thread.name for thread in threading.enumerate()])


def test_a_mapped_array_is_never_converted_whole(cluster, tmp_path):
    source = np.random.default_rng(0).random((50_000, 500), np.float32)
    np.save(tmp_path / "a.npy", source)
    expected = source.sum(axis=1, dtype=float), source.sum(axis=0, dtype=float)
    mapped = np.asarray(np.load(tmp_path / "a.npy", mmap_mode="r"))
    cluster.encode(source[:99], 9).close()  # what it imports would count
    tracemalloc.start()
    try:
        A = cluster.encode(mapped, 9, transpose=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    with A:
        assert peak < source.nbytes / 2
        assert_allclose(A @ np.ones(500), expected[0])
        assert_allclose(np.ones(50_000) @ A, expected[1])
