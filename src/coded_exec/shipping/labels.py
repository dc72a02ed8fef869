"""Adds pandas's Series and frames by label.

pandas's own `add(fill_value=0)` would turn integers into floats, take a NaN for 0, and wrap around on overflow.
"""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

AddArrays = Callable[[Any, Any], Any]  # It widens narrow dtypes, and raises on overflow.


def add_labelled(total: Any, value: Any, add_arrays: AddArrays) -> Any:
    """A label that only one of them has counts as 0 in the other."""
    if total.ndim != value.ndim:
        raise TypeError(f"it is a {type(value).__name__}, not a {type(total).__name__}")
    index = _union(total.index, value.index, "row")
    if total.ndim == 1:
        name = total.name if len(total) else value.name
        return pd.Series(_add_columns([total, value], index, add_arrays, "it"), index, name=name)
    columns = _union(total.columns, value.columns, "column")
    places = [_places(frame.columns, columns) for frame in (total, value)]
    added = {}
    for place, label in enumerate(columns):
        present = [
            frame.iloc[:, at[place]]
            for frame, at in zip((total, value), places, strict=True)
            if at[place] >= 0
        ]
        added[place] = _add_columns(present, index, add_arrays, f"its column {label!r}")
    return (
        pd.DataFrame({place: pd.Series(column) for place, column in added.items()}, range(len(index)))
        .set_axis(index)
        .set_axis(columns, axis=1)
    )


def _union(ours: pd.Index, theirs: pd.Index, what: str) -> pd.Index:
    """Equal labels keep their order. Otherwise they are sorted where that is possible, as `groupby` sorts them."""
    if not len(theirs) or not len(ours):  # An empty part's labels may be of any type.
        return ours if len(ours) else theirs
    if ours.names != theirs.names and None not in (*ours.names, *theirs.names):
        raise ValueError(f"its {what}s are labelled by {list(theirs.names)}, not {list(ours.names)}")
    if ours.equals(theirs):
        return ours
    if not (ours.is_unique and theirs.is_unique):
        raise ValueError(
            f"a {what} label is repeated, so the two cannot be lined up. Add up the repeats first"
        )
    return ours.union(theirs)


def _places(labels: pd.Index, wanted: pd.Index) -> Any:
    """The position of each wanted label, or -1."""
    if not len(labels):
        return np.full(len(wanted), -1)
    return np.arange(len(wanted)) if labels.equals(wanted) else labels.get_indexer(wanted)


def _add_columns(columns: list[pd.Series], index: pd.Index, add_arrays: AddArrays, what: str) -> Any:
    """The sum of one or two columns, as an array with an entry for each label of `index`."""
    columns = [column for column in columns if len(column)] or columns[:1]
    total, gaps = None, None
    for column in columns:
        places, values = _places(column.index, index), column.array
        nullable = not isinstance(column.dtype, np.dtype)
        if nullable and column.dtype.kind in "biuf" and hasattr(column.dtype, "numpy_dtype"):
            missing = np.append(np.asarray(values.isna()), False)[places]
            gaps = missing if gaps is None else gaps | missing
            plain = values.to_numpy(column.dtype.numpy_dtype, na_value=column.dtype.numpy_dtype.type(0))
        else:
            plain = np.asarray(values)
        if plain.dtype.kind not in "biufcm" and not all(isinstance(each, numbers.Number) for each in plain):
            raise TypeError(
                f"{what} holds {column.dtype}, not numbers. Put labels in the index, or use reduce"
            )
        # The place -1 picks the zero that is put at the end.
        aligned = np.append(plain, np.zeros(1, plain.dtype))[places]
        if total is None:
            total = np.zeros_like(aligned)
        total = (
            add_arrays(total, aligned)
            if {total.dtype.kind, aligned.dtype.kind} <= {*"biufc"}
            else total + aligned
        )
    if gaps is None:
        return total
    result = pd.array(total)
    result[gaps] = pd.NA
    return result
