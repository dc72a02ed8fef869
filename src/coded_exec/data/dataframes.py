"""Turns pandas, Arrow and Polars data frames into arrays of numbers, and checks their labels.

The libraries are optional, and nothing here imports them: whoever has a frame has imported its library already.
"""

import importlib
import math
import re
import sys
from collections.abc import Collection, Hashable, Iterable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

DataTable: TypeAlias = "pd.DataFrame | pa.Table | pa.RecordBatch | pl.DataFrame"
Labels: TypeAlias = "pd.Index | list[Hashable] | None"  # The names of rows or columns, if they have any.
Columns = list[Hashable] | None  # The user's `columns=`: labels or positions, or None for all.

# Every decimal with at most this many significant digits survives the trip through a float.
FLOAT_DIGITS = 15


def _is(value: object, module: str, *classes: str) -> bool:
    """Whether the value is an instance of one of those classes, without importing their module."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in classes))


def is_pandas(value: object) -> "TypeGuard[pd.DataFrame | pd.Series]":
    return _is(value, "pandas", "DataFrame", "Series")


def is_arrow(value: object) -> "TypeGuard[pa.Table | pa.RecordBatch]":
    return _is(value, "pyarrow", "Table", "RecordBatch")


def is_frame(value: object) -> TypeGuard[DataTable]:
    return _is(value, "pandas", "DataFrame") or is_arrow(value) or _is(value, "polars", "DataFrame")


def is_column(value: object) -> bool:
    """Whether this is one column of a frame, whose type may say more than `numpy.asarray` would keep."""
    return _is(value, "pandas", "Series") or _is(value, "polars", "Series") or _is_arrow_column(value)


def _is_arrow_column(value: object) -> bool:
    return _is(value, "pyarrow", "Array", "ChunkedArray")


def refuse_lazy(value: object) -> None:
    if _is(value, "polars", "LazyFrame"):
        raise TypeError("a Polars LazyFrame has no rows yet. Compute them first: frame = frame.collect()")


def is_tensor(kind: object) -> bool:
    """Whether an Arrow type is one of the extension types in which Arrow and Ray keep an array in each row."""
    return "tensor" in getattr(kind, "extension_name", "")


def listed(labels: Iterable[object]) -> str:
    """The first few labels, for an error's message."""
    names = list(labels)
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6:,} more" if len(names) > 6 else "")


def index_columns(schema: "pa.Schema") -> list[str]:
    """The columns in which pandas keeps an index in Arrow or Parquet.

    They are also known by their names, since Ray Data drops the metadata that lists them.
    """
    noted = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in schema.names if name in noted or is_unnamed_index(name)]


def is_unnamed_index(column: str) -> bool:
    return bool(re.fullmatch(r"__index_level_\d+__", column))


def data_columns(table: "pa.Table | pa.RecordBatch") -> list[Hashable]:
    index = index_columns(table.schema)
    return [name for name in table.schema.names if name not in index]


def column_labels(value: object) -> Labels:
    return data_columns(value) if is_arrow(value) else value.columns if is_frame(value) else None


def row_labels(value: object) -> Labels:
    return value.index if is_pandas(value) else None


def check_columns(columns: object) -> Columns:
    """The user's `columns=` as a list. A set has no order and booleans would be a mask, so both are refused."""
    if columns is None:
        return None
    if isinstance(columns, str | bytes | set | frozenset) or not isinstance(columns, Iterable):
        raise TypeError(f"columns must be a list, such as ['a', 'b'], not {columns!r}")
    chosen = list(columns)
    if not chosen or any(isinstance(name, bool | np.bool_) for name in chosen):
        raise ValueError("columns must list one or more names or, for an array, positions")
    return chosen


def require_columns(columns: Sequence[Hashable], present: Collection[Hashable]) -> None:
    if absent := [name for name in columns if name not in present]:
        raise ValueError(f"there is no column {listed(absent)}. The columns are {listed(present)}.")


def require_same_columns(
    first: str, ours: Sequence[Hashable], other: str, theirs: Sequence[Hashable]
) -> None:
    """Refuses two row parts, named `first` and `other`, whose columns' labels differ."""
    if ours != theirs:
        start = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
        raise ValueError(
            f"row parts must have the same columns in the same order, but {other} has {listed(theirs[start:])} "
            f"where {first} has {listed(ours[start:])}. Choose them with encode's columns=."
        )


def common_order(parts: Sequence[tuple[str, list[Hashable]]], ranks: Sequence[int]) -> Columns:
    """The order to give the columns of one table's files or blocks, or None if they all have the same already.

    `parts` has each one's name and labels. The order is that of the first by rank, as in pandas. A matrix can have
    no gaps, so parts whose labels differ in more than their order are refused.
    """
    first, order = parts[ranks.index(min(ranks))]
    for name, labels in parts:
        if labels != order and (
            set(labels) != set(order) or not len(order) == len(labels) == len(set(order))
        ):
            odd = [label for label in order + labels if (label in order) != (label in labels)] or order
            raise ValueError(
                f"the files or blocks of a matrix must have the same columns, but {first} and {name} differ in "
                f"{listed(odd)}. Choose those that all have with encode's columns=."
            )
    return None if all(labels == order for _, labels in parts) else order


def select_columns(value: Any, columns: Columns) -> Any:
    """Those columns, in that order: by label from a frame, and by position from a matrix."""
    if columns is None:
        return value
    refuse_lazy(value)
    if is_arrow(value):
        require_columns(columns, dict.fromkeys(value.schema.names))
        return value.select(columns).replace_schema_metadata(None)  # An index that is asked for is data.
    if is_frame(value):
        require_columns(columns, value.columns)
        return value[columns]
    if len(getattr(value, "shape", ())) != 2:
        raise TypeError(f"columns= needs a frame or a matrix, not this {type(value).__name__}")
    width = value.shape[1]
    if not all(isinstance(column, int | np.integer) and -width <= column < width for column in columns):
        raise ValueError(
            f"an array's columns have no names, so columns= takes positions from 0 to {width - 1}, "
            f"not {listed(columns)}"
        )
    return value[:, columns]


def check_labels(labels: Labels, x: object, name: str = "x", owner: str = "the matrix") -> None:
    """Refuses a Series or frame whose index says that its entries belong in other places.

    A product goes by position, where pandas would align by label, so a mismatch would silently give another
    result.
    """
    if labels is None or not is_pandas(x) or len(x) != len(labels):
        return
    pandas = sys.modules["pandas"]
    ours, theirs = labels if isinstance(labels, pandas.Index) else pandas.Index(labels), x.index
    if ours.equals(theirs):
        return
    shuffled = ours.isin(theirs).all() and theirs.isin(ours).all()
    plain = pandas.RangeIndex(len(ours))
    if not shuffled and (ours.equals(plain) or theirs.equals(plain)):
        return  # 0, 1, 2, … is what pandas writes when there are no labels.
    first = next((i for i, pair in enumerate(zip(ours, theirs, strict=True)) if len(set(pair)) > 1), 0)
    raise ValueError(
        f"{name} has the labels {listed(theirs[first:])} where {owner} has {listed(ours[first:])}. "
        "Put them in the same order with .reindex, or use .to_numpy() to go by position."
    )


def integer_type(low: int, high: int, name: str) -> type[np.integer]:
    """The type for a mix of signed and unsigned 64-bit integers, which NumPy would round to floats."""
    if low < 0 and high >= 2**63:
        raise ValueError(
            f"{name} holds both {low:,} and {high:,}, and no 64-bit integer type has room for both. "
            "Convert it to floats to have them rounded."
        )
    return np.int64 if high < 2**63 else np.uint64


def frame_to_array(frame: Any, name: str) -> np.ndarray | sparse.csr_array:
    """A frame or one column as an array, which is sparse if all the columns are."""
    if _is(frame, "polars", "DataFrame", "Series"):
        frame = _polars_to_arrow(frame, name)
    if _is_arrow_column(frame):
        values = _from_arrow(name, frame)
        return values[:, 0] if values.shape[1] == 1 else values
    if is_arrow(frame):
        index = index_columns(frame.schema)
        columns = [
            _from_arrow(f"column {field.name!r} of {name}", data, field)
            for field, data in zip(frame.schema, frame.columns, strict=True)
            if field.name not in index
        ]
    elif frame.ndim == 1:
        return _from_pandas(name, frame).reshape(-1)
    elif (whole := _uniform_array(frame)) is not None:
        return whole
    else:
        columns = [_from_pandas(f"column {key!r} of {name}", data) for key, data in frame.items()]
    if not columns:
        return np.empty((len(frame), 0))
    types = {column.dtype for column in columns}
    dtype = np.result_type(*types)
    if dtype.kind == "f" and all(each.kind in "biu" for each in types):
        ends = [int(end) for column in columns for end in (column.min(initial=0), column.max(initial=0))]
        dtype = np.dtype(integer_type(min(ends), max(ends), name))
    return np.concatenate([column.T for column in columns], dtype=dtype, casting="unsafe").T


def _polars_to_arrow(frame: "pl.DataFrame | pl.Series", name: str) -> "pa.Table | pa.Array":
    try:
        return frame.to_arrow()
    except (ImportError, ValueError) as error:
        raise TypeError(
            f"{name} is read from Polars through PyArrow, which failed: {error}. If it holds only numbers, "
            "convert it yourself: frame.cast(polars.Float64).to_numpy()"
        ) from None


def _uniform_array(frame: "pd.DataFrame") -> np.ndarray | sparse.csr_array | None:
    """The fast way for a frame whose columns have one numeric type and no NaN. It gives None for any other."""
    types = set(frame.dtypes)
    if len(types) != 1:
        return None
    if isinstance(dtype := types.pop(), np.dtype) and dtype.kind in "biufc":
        whole = values = frame.to_numpy()
    elif _is(dtype, "pandas", "SparseDtype") and dtype.fill_value == 0 and dtype.subtype.kind in "biufc":
        values = (whole := sparse.csr_array(frame.sparse.to_coo())).data
    else:
        return None
    return None if values.dtype.kind in "fc" and np.isnan(values.max(initial=0)) else whole


def _from_pandas(what: str, column: "pd.Series") -> np.ndarray:
    """One column as a 2-D array, as in `_from_arrow`. `what` names the column in errors."""
    if _is(column.dtype, "pandas", "ArrowDtype"):
        return _from_arrow(what, sys.modules["pyarrow"].array(column))
    if not type(column.dtype).__module__.startswith(("numpy", "pandas")) and "Tensor" not in repr(
        column.dtype
    ):
        raise _not_numbers(what, column.dtype)  # Another library's type, such as amounts with units.
    if column.dtype == object:
        column = column.infer_objects()
    _require_present(what, column.isna().to_numpy(), column.index)
    values = np.asarray(column, getattr(column.dtype, "numpy_dtype", None))
    kinds = set(map(type, values)) if values.dtype == object else None
    if kinds == {Decimal}:
        _require_narrow(what, values)
        values = values.astype(float)
    elif kinds and kinds <= {list, np.ndarray}:
        if len(set(map(np.shape, values))) > 1:
            raise _unequal(what)
        values = np.array(values.tolist())
    if values.dtype.kind not in "biufc":
        raise _not_numbers(what, f"{column.iloc[0]!r:.40}" if len(column) else column.dtype)
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _from_arrow(
    what: str, column: "pa.Array | pa.ChunkedArray", field: "pa.Field | None" = None
) -> np.ndarray:
    """One column as a 2-D array. A column of lists or tensors, such as embeddings, gives a column for each entry."""
    arrow, rows = sys.modules["pyarrow"], len(column)
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, arrow.DictionaryArray):
        column = column.dictionary_decode()
    # An extension type, such as a period, is stored as numbers that mean something else. If this process has not
    # registered the type, the column looks like those numbers, and only its field has the type's name.
    noted = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode() if field else ""
    extension = getattr(column.type, "extension_name", noted)
    if extension and "tensor" not in extension and extension != "arrow.bool8":
        raise _not_numbers(what, extension)
    if isinstance(column, arrow.ExtensionArray):
        column = column.storage
    kind = column.type
    if column.null_count:
        _require_present(what, column.is_null().to_numpy(zero_copy_only=False), range(rows))
    if isinstance(column, arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray):
        if len(column.value_lengths().unique()) > 1:
            raise _unequal(what)
        entries = _from_arrow(f"a list in {what}", column.flatten(), kind.value_field)
        return entries.reshape(rows, entries.size // max(rows, 1))
    if arrow.types.is_decimal(kind):
        text = column.cast(arrow.string())
        if kind.precision > FLOAT_DIGITS:
            _require_narrow(what, map(Decimal, _with_many_digits(text)))
        column = text.cast(arrow.float64())  # A direct cast rounds twice.
    elif not (arrow.types.is_floating(kind) or arrow.types.is_integer(kind) or arrow.types.is_boolean(kind)):
        raise _not_numbers(what, kind)
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.kind == "f" and math.isnan(values.max(initial=0)):
        _require_present(what, np.isnan(values), range(rows))
    return values[:, None]


def _with_many_digits(decimals: "pa.StringArray") -> list[str]:
    """The few decimals that a float may not hold, so that only they need a look in Python."""
    compute = importlib.import_module("pyarrow.compute")
    digits = compute.utf8_trim(compute.replace_substring_regex(decimals, r"E.*|[-.]", ""), "0")
    return list(decimals.filter(compute.greater(compute.utf8_length(digits), FLOAT_DIGITS)).to_pylist())


def _require_narrow(what: str, decimals: Iterable[Decimal]) -> None:
    """Refuses a decimal that its float neither equals nor prints as. So 0.1 passes, and 2**53 + 1 does not."""
    for exact in decimals:
        if exact != (rounded := float(exact)) and exact != Decimal(repr(rounded)):
            raise ValueError(
                f"{what} holds the decimal {exact}, which a float would round to {rounded!r}. Convert it, as "
                "with astype(float) to allow that or astype('int64') for whole numbers."
            )


def _require_present(what: str, missing: np.ndarray, rows: "pd.Index | range") -> None:
    if missing.any():
        raise ValueError(
            f"{what} has a missing value (NaN or null) at index {rows[missing.argmax()]}. "
            "Fill such values in or drop their rows, as with fillna or dropna."
        )


def _unequal(what: str) -> ValueError:
    return ValueError(
        f"{what} holds lists of unequal lengths. Pad them, or leave it out with encode's columns=."
    )


def _not_numbers(what: str, found: object) -> TypeError:
    return TypeError(
        f"{what} holds {found}, not numbers. Convert it, as with get_dummies or astype(float), "
        "or leave it out with encode's columns=."
    )
