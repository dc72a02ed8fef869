"""Checks users' matrices and vectors, and turns them into the few forms that the codes take.

`numpy.asarray` alone would silently drop masks, labels and fields, and round a mix of signed and unsigned 64-bit
integers. Here each of those is kept or refused. Nothing here writes to the user's data.
"""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from scipy import sparse

from .dataframes import (
    Columns,
    Labels,
    check_labels,
    column_labels,
    frame_to_array,
    integer_type,
    is_column,
    is_frame,
    is_pandas,
    refuse_lazy,
    select_columns,
)

if TYPE_CHECKING:
    import galois

# A checked matrix is 2-D. It is a NumPy or galois array, or a CSR array with sorted indices and no duplicates.
Matrix: TypeAlias = np.ndarray | sparse.csr_array
GaloisField: TypeAlias = "type[galois.FieldArray]"


def field_of(array: object) -> "GaloisField | None":
    """The class of a galois array, else None. Whoever has such an array has imported galois already."""
    galois = sys.modules.get("galois")
    return type(array) if galois and isinstance(array, galois.FieldArray) else None


def _entry_types(value: object, name: str, depth: int = 3) -> set[type]:
    """The types of the numbers in nested lists, where a galois array gives its field. Masked entries are refused."""
    if isinstance(value, list | tuple) and depth:
        kinds = set(map(type, value))
        if all(issubclass(kind, int | float | complex | np.generic) for kind in kinds):
            return kinds
        return {kind for item in value for kind in _entry_types(item, name, depth - 1)}
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Say what they stand for, as with .filled(0).")
    return {field_of(value) or getattr(getattr(value, "dtype", None), "type", type(value))}


def _as_array(name: str, value: Any) -> Matrix:
    """Anything like an array as a plain, sparse or galois one, with no number rounded and none unmasked."""
    if sparse.issparse(value) or field_of(value) is not None:
        return value
    if is_frame(value) or is_column(value):
        return frame_to_array(value, name)
    refuse_lazy(value)
    kinds = _entry_types(value, name)
    if isinstance(value, list | tuple) and value and is_pandas(value[0]):
        for row in value:
            check_labels(value[0].index, row, f"a row of {name}", "the first row")
    if isinstance(value, list | tuple) and value and is_column(value[0]) and not is_pandas(value[0]):
        value = [_as_array(f"a row of {name}", row) for row in value]
        kinds = _entry_types(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"the rows of {name} must all have the same length") from error
    if fields := [kind for kind in kinds if hasattr(kind, "characteristic")]:
        if len(fields) > 1:
            raise TypeError(f"the entries of {name} must all be over the same field")
        return fields[0](array)
    all_integers = all(issubclass(kind, int | np.integer | np.bool_) for kind in kinds)
    if all_integers and array.dtype.kind == "f" and array.size:
        # NumPy has rounded a mix of int64 and uint64.
        exact = np.frompyfunc(int, 1, 1)(np.asarray(value, object))
        return exact.astype(integer_type(exact.min(), exact.max(), name))
    if array.dtype.kind not in "biufc":
        found = f"dtype {array.dtype}" if array.ndim else type(value).__name__
        raise TypeError(f"{name} must be an array of floats, complex numbers or 64-bit integers, not {found}")
    return array


def canonical_csr(matrix: sparse.sparray | sparse.spmatrix) -> sparse.csr_array:
    """A sparse matrix as CSR with sorted indices. Repeated entries are added in a type that holds the sums."""
    plain = sparse.csr_array(matrix)
    plain.check_format()  # SciPy's kernels trust the indices.
    if not plain.has_canonical_format:
        plain = plain.copy()
        plain.sum_duplicates()
    if matrix.format not in ("coo", "csr", "csc", "bsr") or plain.nnz == matrix.nnz:
        return plain
    # There were repeated entries, and SciPy added them in their own type, which may have wrapped or rounded.
    entries = matrix.tocoo()

    def summed(dtype: type | np.dtype) -> sparse.csr_array:
        return sparse.csr_array((entries.data.astype(dtype), entries.coords), entries.shape)

    if matrix.dtype.kind in "fc":
        return summed(np.result_type(matrix.dtype, float))
    wide = summed(np.uint64 if matrix.dtype == np.uint64 else np.int64)
    if matrix.dtype.itemsize == 8 and (wrapped := np.abs(summed(float).data - wide.data) > 2.0**63).any():
        row, column = (int(axis[wrapped.argmax()]) for axis in wide.tocoo().coords)
        raise ValueError(
            f"the repeated entries at row {row}, column {column} (counted from 0) add up to more than "
            f"{wide.dtype} holds. Store them as floats."
        )
    return wide


def check_matrix(given: object, columns: Columns = None) -> Matrix:
    """Those columns of the matrix, in one of the forms that the codes take. It may share memory with the source."""
    return labelled_matrix(given, columns)[0]


def labelled_matrix(given: object, columns: Columns = None) -> tuple[Matrix, Labels]:
    """What `check_matrix` gives, and the labels of its columns if it came from a data frame."""
    if is_frame(given):  # Its other columns need not hold numbers, so choose before converting.
        given, columns = select_columns(given, columns), None
    matrix = _as_array("the matrix", given)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"the matrix must be 2-D and not empty; this has shape {matrix.shape}")
    if not sparse.issparse(matrix):
        return select_columns(matrix, columns), column_labels(given)
    matrix = canonical_csr(matrix)
    return matrix if columns is None else canonical_csr(select_columns(matrix, columns)), column_labels(given)


def require_same_width(first: str, ours: int, other: str, theirs: int) -> None:
    """Refuses two row parts, named `first` and `other`, that have unlike numbers of columns."""
    if ours != theirs:
        raise ValueError(
            f"row parts must have the same number of columns, but {first} has {ours} and {other} has {theirs}"
        )


def as_vectors(x: Any) -> Any:
    """x as something that can be transposed. Unlike `numpy.asanyarray`, it loses no label, mask, field or digit."""
    if is_pandas(x):
        return x
    # galois reads elements that no NumPy type holds, such as long integers and polynomials as text.
    spelt = _entry_types(x, "x") <= {int, str, np.object_} and (array := np.asanyarray(x)).dtype.kind in "OU"
    return array if spelt else _as_array("x", x)


def check_vector(x: Any, length: int, field: "GaloisField | None" = None) -> np.ndarray:
    """x as a plain array of shape (length,) or (length, c), which may be the caller's own memory."""
    if type(x) is np.ndarray and field is None and x.dtype.kind in "biufc":
        array = x
    else:
        # galois also reads elements that no NumPy type holds, such as long integers and polynomials as text.
        spelt = field is not None and _entry_types(x, "x") <= {int, str, np.object_}
        array = x if spelt else _as_array("x", x)
        if sparse.issparse(array):
            array = (
                canonical_csr(array) if array.ndim == 2 else canonical_csr(array.reshape(1, -1))[0]
            ).toarray()
        if (own := field_of(array)) not in (None, field):
            home = "the ordinary numbers" if field is None else f"another field, {field.name}"
            raise TypeError(f"x is over {own.name}, but the matrix is over {home}. Convert x first.")
        if field is not None:
            # galois refuses what is not an element.
            array = (array if own else field(array)).view(np.ndarray)
    if array.ndim not in (1, 2) or len(array) != length or not array.size:
        raise ValueError(
            f"x must have shape ({length},) or ({length}, c), since the matrix has {length} columns; "
            f"this has shape {array.shape}"
        )
    return array
