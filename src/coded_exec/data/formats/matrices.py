"""Matrices and vectors from users' files. A file's content, not its name, says which format it is in."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..inputs import Matrix
from .archives import is_tar, read_archive
from .arrays import NPY, NPZ, check_memory, map_npy, read_npz
from .market import read_market
from .matlab import is_matlab, read_matlab
from .parquet import PARQUET, is_parquet, read_parquet
from .tables import read_table
from .text import decompressor, is_binary, read_head


def read_matrix(path: str | os.PathLike[str]) -> Matrix:
    """Read Matrix Market (also in SuiteSparse's `.tar.gz`), `.npy`, `.npz`, `.mat`, Parquet or a table such as CSV.

    A sparse format gives a `scipy.sparse.csr_array`, and the others a NumPy array. Integers stay integers.
    A file that is damaged, ambiguous or too large raises ValueError.
    """
    return _two_dimensional(_read(Path(path), vector=False), path)


def read_vector(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads x from any file that `read_matrix` takes. One row or column has shape (d,), and several have (d, c)."""
    values = _read(Path(path), vector=True)
    if not isinstance(values, np.ndarray):
        check_memory(Path(path), int(np.prod(values.shape)) * values.dtype.itemsize)
        values = values.toarray()
    if values.ndim < 2 or 1 in _two_dimensional(values, path).shape:
        return values.reshape(-1)
    return values


def read_part(path: str | os.PathLike[str]) -> Matrix:
    """Reads some rows of a large matrix: from `.npy`, memory-mapped and read-only, or from SciPy's `.npz`."""
    path = Path(path)
    with path.open("rb") as file:
        start = file.read(len(NPY))
    if not start.startswith((NPY, NPZ)):
        raise ValueError(
            f"{path} is not from numpy.save or scipy.sparse.save_npz, nor Parquet, as a row part must be"
        )
    return _two_dimensional(map_npy(path) if start == NPY else read_npz(path), path)


def _read(path: Path, vector: bool) -> Matrix:
    """Chooses the reader. `vector` says what to look for in a file that holds several arrays."""
    if is_parquet(path) or path.is_dir():
        return read_parquet(path)
    start, suffix = read_head(path, 1024), path.suffix.lower()
    if (start.startswith((NPY, NPZ, PARQUET)) or is_matlab(start)) and decompressor(path):
        raise ValueError(f"{path} must be decompressed first: only text and tar archives are read compressed")
    if start.startswith(NPY) or suffix == ".npy":
        mapped = map_npy(path)
        check_memory(path, mapped.nbytes)
        return np.array(mapped, dtype=mapped.dtype.newbyteorder("="))
    if start.startswith(NPZ) and suffix in (".xlsx", ".ods"):
        raise ValueError(f"{path} is a spreadsheet. Save it as CSV.")
    if start.startswith(NPZ) or suffix == ".npz":
        return read_npz(path)
    if is_tar(start):
        return read_archive(path, vector)
    # A .mat file of version 4 has no magic bytes, and both MATLAB and Octave can also save text as .mat.
    if is_matlab(start) or (suffix == ".mat" and is_binary(start)):
        return read_matlab(path, vector)
    # The name counts too, since a .mtx file that has lost its banner would pass for a table of three columns.
    if b"%matrixmarket" in start.lower() or re.search(r"\.mtx(\.(gz|bz2|xz))?$", path.name.lower()):
        return read_market(path)
    # Octave's text passes for a table, which is wrong for another type, more dimensions or several variables.
    not_plain = rb"(?m)^# type: (?!(complex )?(matrix|scalar)\s)|^# ndims:|(?s:^# name: .*^# name: )"
    if re.search(not_plain, start):
        raise ValueError(f"{path} is in Octave's text format, and is not one plain matrix. Save it with -v7.")
    return _from_table(path, vector)


def _from_table(path: Path, vector: bool) -> np.ndarray:
    table = read_table(path)
    rows, columns = table.cells.shape
    if vector and rows > 1 and table.may_be_decimal_commas:
        raise ValueError(
            f"{path}, line {table.lines[0]}: {','.join(table.cells[0])!r} may be two numbers, or one with a "
            "decimal comma. Write decimals with a point, or put spaces between the columns."
        )
    # pandas and R write row labels under an empty name, and pandas numbers columns that have no names.
    if rows > 1 and columns > 1 and list(table.cells[0]) == ["", *map(str, range(columns - 1))]:
        return replace(table, cells=table.cells[1:], lines=table.lines[1:]).numbers(range(1, columns))
    labelled = columns > 1 and table.names is not None and not table.names[0]
    return table.numbers(range(int(labelled), columns))


def _two_dimensional(matrix: Matrix, path: object) -> Matrix:
    if matrix.ndim != 2:
        raise ValueError(f"{path} holds an array of shape {matrix.shape}, but a matrix has rows and columns")
    return matrix
