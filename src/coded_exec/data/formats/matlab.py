"""MATLAB's .mat files up to version 7, which SciPy reads."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import io as scipy_io
from scipy import sparse

from ..dataframes import listed
from ..inputs import Matrix
from .arrays import DAMAGE, check_memory, check_sides, validated_csr

# The kinds of variable whose shape says nothing of their memory. A sparse logical matrix is listed as logical.
_SPARSE = ("sparse", "logical")


def is_matlab(start: bytes) -> bool:
    return start[124:128] in (b"\0\1IM", b"\1\0MI", b"\0\2IM", b"\2\0MI")


def read_matlab(path: Path, vector: bool) -> Matrix:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("error", "Unreadable variable|invalid value")  # SciPy would only warn.
            listing = scipy_io.whosmat(file)
            check_memory(path, sum(8 * math.prod(shape) for _, shape, kind in listing if kind not in _SPARSE))
            # mat_dtype=True would restore the doubles that are saved as small integers, but drops imaginary parts.
            variables = scipy_io.loadmat(file, spmatrix=False)
        found = dict(_arrays({name: variables[name] for name, _, _ in listing if not name.startswith("__")}))
        matrix = found[name := _choose(found, vector)]
        check_sides(matrix.shape)
        if sparse.issparse(matrix):
            return validated_csr(matrix)
    except NotImplementedError:
        raise ValueError(f"{path} is a .mat file of version 7.3, which is HDF5. Save it with -v7.") from None
    except (*DAMAGE, scipy_io.matlab.MatReadError, NameError, Warning) as error:
        raise ValueError(f"cannot read {path} as .mat: {error}") from None
    double = (name, matrix.shape, "double") in listing
    dtype = np.result_type(matrix, float) if double else matrix.dtype.newbyteorder("=")
    return np.ascontiguousarray(matrix, dtype)


def _arrays(variables: dict[str, Matrix], prefix: str = "") -> Iterator[tuple[str, Matrix]]:
    """The arrays of numbers, those in structs too, under the names that MATLAB would use."""
    for name, value in variables.items():
        if value.dtype.names and value.size == 1:
            fields = {field: value[field].item() for field in value.dtype.names}
            yield from _arrays(fields, f"{prefix}{name}.")
        elif value.dtype.kind in "biufc" and 0 not in value.shape:
            yield prefix + name, value


def _choose(found: dict[str, Matrix], vector: bool) -> str:
    """The variable to read: SuiteSparse's, or else the only one with the shape of a matrix, or of a `vector`."""
    if (usual := "Problem.b" if vector else "Problem.A") in found:
        return usual
    if not found:
        raise ValueError("it holds no array of numbers")
    long = [name for name, value in found.items() if max(value.shape) > 1]
    names = [name for name in long if (min(found[name].shape) == 1) == vector] or long or list(found)
    if len(names) > 1:
        raise ValueError(
            f"it holds several matrices: {listed(names)}. Save the one that you want on its own."
        )
    return names[0]
