"""Files that can hold more than a matrix: .mat, tar archives and Parquet."""

import io
import sys
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from scipy.io import savemat

import coded_exec as ce
from coded_exec.data.formats import market
from coded_exec.data.formats.matrices import read_vector

A, B = np.array([[1.5, 0, 2], [0, -3, 4]]), np.array([[7.0], [8.0]])


def plain(matrix):
    return (matrix.toarray() if sparse.issparse(matrix) else matrix).tolist()


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}], ids=str)
@pytest.mark.parametrize("matrix", [A, A * 1j + 1, sparse.csr_array(A)], ids=["real", "complex", "sparse"])
def test_mat_gives_its_one_matrix_and_its_one_vector(tmp_path, matrix, options):
    savemat(path := tmp_path / "a.mat", {"n": 2, "b": B, "K": matrix, "note": "text"}, **options)
    assert type(found := ce.read_matrix(path)) is type(matrix)
    assert plain(found) == plain(matrix)
    assert read_vector(path).tolist() == [7, 8]


def test_mat_from_suitesparse(tmp_path):
    problem = {"name": "HB/a", "Zeros": sparse.eye(2, 3), "A": sparse.csc_array(A), "b": B, "aux": {"c": A}}
    savemat(path := tmp_path / "download", {"Problem": problem}, appendmat=False)
    assert plain(ce.read_matrix(path)) == A.tolist()
    assert read_vector(path).tolist() == [7, 8]


@pytest.mark.parametrize(
    ("variables", "spoil", "words"),
    [
        ({"A": A, "s": {"M": A}, "b": B}, bytes, "several matrices: 'A', 's.M'"),
        ({"note": "text", "none": A[:0]}, bytes, "no array of numbers"),
        ({"A": np.ones((2, 2, 2))}, bytes, "rows and columns"),
        ({"A": A}, lambda data: data[:-9], "cannot read"),
        ({"A": A}, lambda data: data[:124] + b"\0\2IM" + data[128:], "-v7"),
        ({"A": sparse.csc_array(([1.0], [77], [0, 1]), (2, 1))}, bytes, "cannot read"),
    ],
)
def test_bad_mat_files(tmp_path, variables, spoil, words):
    savemat(path := tmp_path / "a.mat", variables)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=words):
        ce.read_matrix(path)


def archive(folder, names, mode="w:gz"):
    """The i-th file holds the 1 × 1 matrix i."""
    with tarfile.open(path := folder / "a.tar.gz", mode) as tar:
        for index, name in enumerate(names):
            data = f"%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 {index}\n".encode()
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz", "w"])
def test_an_archive_from_suitesparse_is_read_in_place(tmp_path, monkeypatch, mode):
    monkeypatch.chdir(tmp_path)
    path = archive(tmp_path, ["lp/lp_c.mtx", "lp/lp_b.mtx", "lp/lp.mtx", "lp/README.txt"], mode)
    assert (plain(ce.read_matrix(path)), read_vector(path).tolist()) == ([[2]], [1])
    assert plain(ce.read_matrix(archive(tmp_path, ["._Only.MTX", "Only.MTX"], mode))) == [[1]]
    assert list(tmp_path.iterdir()) == [path]


def test_bad_archives(tmp_path, monkeypatch):
    for names, words in (["x/p.mtx", "x/q.mtx"], "'x/p.mtx', 'x/q.mtx'"), (["a/a.rb"], "no .mtx file"):
        with pytest.raises(ValueError, match=words):
            ce.read_matrix(archive(tmp_path, names))
    data = (path := archive(tmp_path, ["a/a.mtx", "a/b.mtx"])).read_bytes()
    for spoilt in data[:-20], data[:-8] + bytes(8):
        path.write_bytes(spoilt)
        with pytest.raises(ValueError, match="truncated or damaged"):
            ce.read_matrix(path)
    monkeypatch.setattr(market, "MAX_BYTES", 40)
    with pytest.raises(ValueError, match="over the limit"):
        ce.read_matrix(archive(tmp_path, ["a/a.mtx"]))


@pytest.mark.parametrize("index", [None, [9, 4], pd.Index(["p", "q"], name="id")])
def test_parquet_leaves_out_the_index_and_keeps_integers(tmp_path, index):
    pd.DataFrame({"a": [2**53 + 1, 2], "b": [True, False]}, index).to_parquet(tmp_path / "download")
    assert ce.read_matrix(tmp_path / "download").tolist() == [[2**53 + 1, 1], [2, 0]]


def test_a_folder_of_parquet_is_read_in_the_order_of_its_numbers(tmp_path):
    for number in range(11):
        pq.write_table(pa.table({"a": [number or 0.5]}), tmp_path / f"part.{number}.parquet")
    for name in "_SUCCESS", ".part.0.parquet.crc", "README.md":
        (tmp_path / name).write_text("")
    with pytest.warns(UserWarning, match="2 before 10"):
        assert read_vector(tmp_path).tolist() == [0.5, *range(1, 11)]


def test_the_keys_of_partitions_are_columns(tmp_path):
    pd.DataFrame({"a": [1, 2, 3], "year": [2024, 2023, 2024]}).to_parquet(tmp_path, partition_cols=["year"])
    assert ce.read_matrix(tmp_path).tolist() == [[2, 2023], [1, 2024], [3, 2024]]


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ([{"a": [1], "city": ["Oslo"]}], "column 'city' .* not numbers"),
        ([{"a": [1, None]}], "column 'a' .* missing value .* index 1"),
        ([{"a": [1], "b": [2]}, {"c": [2], "a": [1]}], "0.parquet and .*1.parquet differ in 'b', 'c'"),
        ([{"a": [1]}, {"a": ["x"]}], "unlike types"),
        ([{"a": []}], "empty"),
        ([], "no Parquet files"),
    ],
)
def test_bad_parquet(tmp_path, tables, words):
    for number, columns in enumerate(tables):
        pq.write_table(pa.table(columns), tmp_path / f"{number}.parquet")
    with pytest.raises(ValueError, match=words):
        ce.read_matrix(tmp_path)


def test_parquet_cut_short_in_a_delta_table_or_with_no_pyarrow(tmp_path, monkeypatch):
    pq.write_table(pa.table({"a": [1]}), path := tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-3])
    (tmp_path / "_delta_log").mkdir()
    for given, words in (path, "a.parquet as Parquet"), (tmp_path, "deleted rows"):
        with pytest.raises(ValueError, match=words):
            ce.read_matrix(given)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ce.CodedExecError, match="pip install pyarrow"):
        ce.read_matrix(path)
