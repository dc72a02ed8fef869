"""NumPy's .npy and SciPy's .npz. Their headers are checked first, since both libraries trust them."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from ...memory import free_memory
from ..inputs import canonical_csr

NPY, NPZ = npy.MAGIC_PREFIX, b"PK\x03\x04"  # The first bytes of each kind of file.
# The most rows or columns. A sparse matrix costs memory for each row, however short its file.
MAX_SIDE = 10**8

# What NumPy, SciPy and zipfile raise on damaged files.
DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, RuntimeError, OSError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def check_sides(shape: tuple[int, ...]) -> None:
    if not all(1 <= side <= MAX_SIDE for side in shape):
        claimed = " × ".join(f"{side:,}" for side in shape)
        raise ValueError(f"its shape is {claimed}, but each side must be from 1 to the limit of {MAX_SIDE:,}")


def check_memory(path: Path, size: int) -> None:
    """Refuses a file that would need `size` bytes, if that many are not free."""
    free = free_memory()
    if size > free:
        raise ValueError(
            f"{path} needs {size / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB is free. "
            "Save its rows in several files, and give encode the list of them."
        )


def map_npy(path: Path) -> np.ndarray:
    """The array, memory-mapped and read-only."""
    with path.open("rb") as file:
        try:
            _check_header(file, path.stat().st_size)
            array = np.load(path, mmap_mode="r", allow_pickle=False)
            _check_kind(array.dtype)
            if array.size == 0:
                raise ValueError(f"it is empty: its shape is {array.shape}")
        except DAMAGE as error:
            raise ValueError(f"cannot read {path} as .npy: {error}") from None
    return np.asarray(array)


def read_npz(path: Path) -> sparse.csr_array:
    try:
        with zipfile.ZipFile(path) as archive:
            if "format.npy" not in archive.namelist():
                raise ValueError(
                    "it is some other archive. Use scipy.sparse.save_npz, or numpy.save if dense."
                )
            check_memory(path, sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                with archive.open(member) as file:
                    _check_header(file, member.file_size)
        with np.load(path, allow_pickle=False) as arrays:
            check_sides(tuple(arrays["shape"].tolist()))
        matrix = sparse.load_npz(path)
        _check_kind(matrix.dtype)
        return validated_csr(matrix)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    except DAMAGE as error:
        raise ValueError(f"cannot read {path} as a SciPy sparse matrix: {error}") from None


def validated_csr(matrix: sparse.sparray) -> sparse.csr_array:
    """A sparse matrix from a file as CSR, with its indices checked, since SciPy's kernels follow bad ones blindly."""
    if hasattr(matrix, "indptr"):
        matrix.check_format(full_check=True)
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("indptr must not decrease")
    return canonical_csr(matrix)


def _check_header(file: IO[bytes], size: int) -> None:
    """Refuses a .npy file of `size` bytes that holds a pickle, or fewer bytes than its header claims."""
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds a pickle, which could run code. Save an array of numbers instead.")
    needed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    if needed > held:
        raise ValueError(
            f"it is truncated. Its header claims shape {shape}, or {needed:,} bytes, but {held:,} follow."
        )


def _check_kind(dtype: np.dtype) -> None:
    if dtype.kind not in "biufc":
        raise ValueError(f"it holds {dtype}, not numbers")
