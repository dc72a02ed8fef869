import bz2
import gzip
import io
import lzma
import pickle
import zipfile

import numpy as np
import pytest
import scipy.io
from numpy.lib import format as npy
from scipy import sparse
from support import shared

import coded_exec as ce
from coded_exec.data.formats.matrices import read_part, read_vector

BIG = 2**53 + 1
COMPRESSIONS = {"gz": gzip, "bz2": bz2, "xz": lzma}


def market(folder, kind, body):
    (folder / "a.mtx").write_bytes(f"%%MatrixMarket matrix {kind}\n{body}".encode())
    return folder / "a.mtx"


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("coordinate real general", "\n% c\n\n1 2 2\r\n\n1 1 +1.5e+0\n% c\n \n 1\t2 -.5 ", [[1.5, -0.5]]),
        ("Coordinate Integer Symmetric", f"2 2 1\n2 1 {BIG}\n", [[0, BIG], [BIG, 0]]),
        ("coordinate pattern symmetric", "2 2 2\n1 1\n2 1\n", [[1, 1], [1, 0]]),
        ("coordinate integer skew-symmetric", "2 2 1\n2 1 3\n", [[0, -3], [3, 0]]),
        ("coordinate complex hermitian", "2 2 1\n2 1 1 2\n", [[0, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate real general", "1 2 0", [[0.0, 0.0]]),
        ("coordinate complex general", "1 2 2\n1 1 1.5D+00 -2d-1\n1 2 1e-400 .5D1", [[1.5 - 0.2j, 5j]]),
        ("coordinate real skew-symmetric", "2 2 2\n1 1 0\n2 1 3\n", [[0.0, -3.0], [3.0, 0.0]]),
        ("coordinate integer general", f"1 1 2\n1 1 {BIG}\n1 1 2\n", [[BIG + 2]]),
        ("array integer general", "2 2\n1\n2\n\n3\n4\n", [[1, 3], [2, 4]]),
        ("array real symmetric", "2 2\n1\n2\n3\n", [[1.0, 2.0], [2.0, 3.0]]),
        ("array real skew-symmetric", "2 2\n5\n", [[0.0, -5.0], [5.0, 0.0]]),
        ("array complex hermitian", "2 2\n1 0\n2 1\n3 0\n", [[1, 2 - 1j], [2 + 1j, 3]]),
    ],
)
def test_matrix_market_fields_and_symmetries(tmp_path, kind, body, expected):
    path = market(tmp_path, kind, body)
    for suffix, module in COMPRESSIONS.items():
        (tmp_path / f"a.{suffix}").write_bytes(module.compress(path.read_bytes()))
    for matrix in map(ce.read_matrix, tmp_path.iterdir()):
        assert type(matrix) is (np.ndarray if kind.startswith("array") else sparse.csr_array)
        assert matrix.dtype == np.array(expected).dtype
        assert sparse.csr_array(matrix).toarray().tolist() == expected


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("coordinate real general", f"{10**12} 2 1\n1 1 1\n", "1,000,000,000,000 × 2.* limit"),
        ("coordinate real general", f"2 2 {10**12}\n1 1 1\n", "truncated"),
        ("array real general", f"{10**6} {10**6}\n1\n", "truncated"),
        ("array real general", "0 2\n", "from 1"),
        ("array real symmetric", "2 3\n1\n2\n3\n", "must be square"),
        ("array pattern general", "1 1\n", "coordinate format"),
        ("coordinate real general", "2 2 1\n1 1 1\n2 2 1\n", "claims 1 entries, but 2"),
        ("coordinate real general", "2 2 2\n1 1 1\n2 2", "line 4 .* truncated"),
        ("coordinate real general", "2 2 1\n\n1 1 1,5\n", "line 4 .* '1 1 1,5'"),
        ("coordinate real general", "2 2 1\n1 1 1 2\n", "line 3"),
        ("coordinate real general", "2 2 1\n1 1 1.5e", "line 3 .* '1 1 1.5e'.* truncated"),
        ("array real general", "1 1\n2E-", "line 3 .* '2E-'.* truncated"),
        ("coordinate integer general", "2 2 1\n1 1 1.5\n", "line 3 .* whole number"),
        ("coordinate integer general", f"2 2 1\n1 1 {2**63}\n", "Line 3: Integer out of range"),
        ("coordinate real general", "% c\n2 2 1\n3 1 1\n", "Line 4: Row index out of bounds"),
        ("coordinate real symmetric", "2 2 2\n2 1 1\n1 2 1\n", "lists an entry twice"),
        ("coordinate real general", "2 -2 1\n", "line 2 must give"),
        (
            "coordinate real symmetric",
            "2 2 2\n2 1 1\n% c\n\n2 2 -1e400\n",
            "line 6, '2 2 -1e400', .* too large",
        ),
        ("array complex general", "2 2\n1 0\n1 1D999\n1 0\n1 0\n", "line 4, .* too large"),
        ("array real skew-symmetric", "3 3\n1\n2\n1e400\n", "line 5, .* too large"),
        ("coordinate real general", "1 1 2\n1 1 1e308\n1 1 1e308\n", "add up to more"),
        ("coordinate integer general", "1 2 2\n" + f"1 2 {5 * 10**18}\n" * 2, "column 1 .* add up to more"),
        ("coordinate real skew-symmetric", "2 2 2\n2 1 1\n2 2 3\n", "line 4, '2 2 3', is on the diagonal"),
        ("coordinate integer skew-symmetric", f"2 2 1\n2 1 {-(2**63)}\n", "line 3, .* no negative"),
        ("coordinate complex hermitian", "2 2 1\n1 1 1 2\n", "line 3, .* real in a Hermitian"),
        ("array complex hermitian", "2 2\n1 0\n2 1\n3 1\n", "line 5, .* real in a Hermitian"),
        ("coordinate quaternion general", "1 1 0\n", "banner"),
    ],
)
def test_bad_matrix_market_is_refused(tmp_path, kind, body, message):
    with pytest.raises(ValueError, match=message):
        ce.read_matrix(market(tmp_path, kind, body))


def test_the_shared_matrices_read_as_scipy_reads_them():
    paths = sorted(shared("data/matrices").glob("*.mtx"))
    assert paths
    for path in paths:
        assert (ce.read_matrix(path) != scipy.io.mmread(path, spmatrix=False)).nnz == 0


def test_npy_is_copied_and_a_part_is_mapped(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[BIG, 2]], dtype=">i8"))
    whole, part = ce.read_matrix(tmp_path / "a.npy"), read_part(tmp_path / "a.npy")
    assert whole.tolist() == part.tolist() == [[BIG, 2]]
    assert whole.flags.writeable and whole.dtype.isnative
    assert not part.flags.writeable and isinstance(part.base, np.memmap)
    assert read_vector(tmp_path / "a.npy").tolist() == [BIG, 2]


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize("read", [ce.read_matrix, read_part])
def test_npz_in_every_format(tmp_path, form, read):
    dense = [[0, BIG, 0], [3, 0, 4]]
    sparse.save_npz(tmp_path / "a.npz", sparse.csr_matrix(dense).asformat(form))
    matrix = read(tmp_path / "a.npz")
    assert type(matrix) is sparse.csr_array
    assert matrix.toarray().tolist() == dense


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def claiming(shape):
    npy.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(8)


def npz(**changes):
    arrays = {"format": "csr", "shape": [2, 2], "data": [1.0], "indices": [0], "indptr": [0, 1, 1]}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, value in (arrays | changes).items():
            if value is not None:
                archive.writestr(f"{name}.npy", value if isinstance(value, bytes) else saved(value))
    return file.getvalue()


BAD_BINARIES = {
    "npy cut short": (saved(np.eye(9))[:-8], "truncated"),
    "npy cut in its header": (saved(np.eye(9))[:30], "EOF"),
    "npy with a huge header": (claiming((10**12, 1)), "truncated"),
    "npy with a pickle": (saved(np.array([[{}]])), "pickle"),
    "npy of text": (saved([["a"]]), "not numbers"),
    "npy of nothing": (saved(np.zeros((10**12, 0))), "empty"),
    "npy of three dimensions": (saved(np.ones((2, 2, 2))), "rows and columns"),
    "npz cut short": (npz()[:-40], "truncated"),
    "npz with a huge header": (npz(data=claiming((10**12,))), "truncated"),
    "npz with a huge shape": (npz(shape=[2, 10**12]), "limit"),
    "npz with a pickle": (npz(data=np.array([{}])), "pickle"),
    "npz with an index too large": (npz(indices=[2]), "indices must be <"),
    "npz with a negative index": (npz(format="csc", indices=[-1]), "indices must be >="),
    "npz with wild pointers": (npz(indptr=[0, 10**9, 0]), "must not decrease"),
    "npz without its data": (npz(data=None), "data is not a file"),
    "npz from numpy.savez": (npz(format=None), "save_npz"),
}


@pytest.mark.parametrize("case", BAD_BINARIES)
@pytest.mark.parametrize("read", [ce.read_matrix, read_part, read_vector])
def test_bad_binary_files_are_refused(tmp_path, case, read):
    data, message = BAD_BINARIES[case]
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError) as error:
        read(tmp_path / "a")
    assert message in str(error.value).replace(str(tmp_path), "")


def test_a_part_must_be_binary(tmp_path):
    with pytest.raises(ValueError, match="as a row part must be"):
        read_part(market(tmp_path, "array real general", "1 1\n1\n"))


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_compressed_text_whole_cut_short_and_damaged(tmp_path, suffix):
    path, data = tmp_path / f"a.csv.{suffix}", COMPRESSIONS[suffix].compress(b"1,2\n3,4\n")
    path.write_bytes(data)
    assert ce.read_matrix(path).tolist() == [[1, 2], [3, 4]]
    for spoilt in data[:-6], data[:-8] + bytes([data[-8] ^ 1]) + data[-7:]:
        path.write_bytes(spoilt)
        with pytest.raises(ValueError, match="is truncated or damaged"):
            ce.read_matrix(path)


@pytest.mark.parametrize(("dtype", "entry"), [("u1", 1), ("i1", -1), (bool, 1), ("f4", 2.0**127)])
def test_repeated_entries_in_npz_are_widened(tmp_path, dtype, entry):
    sparse.save_npz(
        tmp_path / "a.npz", sparse.coo_array((np.full(300, entry, dtype), ([0] * 300, [1] * 300)))
    )
    assert ce.read_matrix(tmp_path / "a.npz").toarray().tolist() == [[0, 300 * entry]]


@pytest.mark.parametrize(
    "data", [pickle.dumps([[1.5]]), b"\x89HDF\r\n\x1a\n" + bytes(8), np.eye(3).tobytes(), b"ARROW1\0\0"]
)
def test_a_binary_file_that_is_not_read_is_called_that(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match="is a binary file"):
        ce.read_matrix(tmp_path / "a")
