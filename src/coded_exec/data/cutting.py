"""Cuts data in memory by rows. Each part has the very type of what it was cut from.

A tuple or a mapping, such as (features, labels), is a *collection*: its members are all cut at the same rows.
"""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from .dataframes import Columns, is_arrow, is_frame, is_pandas, refuse_lazy, select_columns
from .inputs import canonical_csr

T = TypeVar("T")


def members(data: object) -> list[object]:
    """The members of a collection. Anything else has none."""
    if isinstance(data, Mapping) and not sparse.issparse(data):  # A DOK matrix is a dict of its entries.
        return list(data.values())
    return list(data) if isinstance(data, tuple) else []


def _leaves(data: object) -> Iterator[Any]:
    """Everything in nested collections that is not a collection itself."""
    if not (inside := members(data)):
        yield data
    for member in inside:
        yield from _leaves(member)


def _with_attributes(original: object, part: T) -> T:
    """Gives a subclass's part those attributes of the original that it has not set for itself."""
    for name, value in getattr(original, "__dict__", {}).items():
        # The names that are left out are SciPy's notes on one matrix's own indices.
        if type(part) is type(original) and not name.startswith("_has_"):
            vars(part).setdefault(name, value)
    return part


def _rebuilt(data: Any, new_members: Iterable[object]) -> object:
    """A collection of the same type as `data`, with these members."""
    new = list(new_members)
    if isinstance(data, Mapping):
        return _rebuilt_mapping(data, dict(zip(data, new, strict=True)))
    try:
        # A subclass's own constructor may take anything, so it is passed over.
        return _with_attributes(data, tuple.__new__(type(data), new))
    except TypeError:  # Named tuples written in C, such as PyTorch's results, allow only their own.
        return type(data)(new)


def _rebuilt_mapping(data: Any, items: dict[object, object]) -> object:
    """A mapping of the same type as `data`, or a dict if that type cannot hold other values, as with an open .npz."""
    if type(data) is dict:
        return items

    def copied() -> object:
        # Told that the new members are the copies of the old, deepcopy puts them wherever the class keeps its own.
        return copy.deepcopy(data, {id(data[key]): value for key, value in items.items()})

    def constructed() -> object:
        return type(data)(items)

    stores_members = all(data[key] is data[key] for key in items)  # Otherwise it makes them on demand.
    for build in (copied, constructed) if stores_members else ():
        with contextlib.suppress(Exception):  # The class is the user's, and may raise anything.
            if isinstance(built := build(), Mapping) and all(built[key] is items[key] for key in items):
                return built
    return items


def selected(data: object, columns: Columns) -> object:
    """Those columns of the data. In a collection they apply to the frames or, with none, to the first member."""
    if columns is None:
        return data
    if inside := members(data):
        for index in [index for index, member in enumerate(inside) if is_frame(member)] or [0]:
            inside[index] = selected(inside[index], columns)
        return _rebuilt(data, inside)
    if sparse.issparse(data):
        return _in_format_of(data, select_columns(canonical_csr(data), columns))
    chosen = select_columns(data, columns)
    return _with_attributes(data, chosen) if isinstance(data, np.ndarray) else chosen


def _rows(data: object) -> int:
    if inside := members(data):
        rows = [_rows(member) for member in inside]
        if len(set(rows)) > 1:
            raise ValueError(
                f"to be cut alike, these must have the same number of rows, but they have {rows}"
            )
        return rows[0]
    if isinstance(data, list):
        return len(data)
    refuse_lazy(data)
    if not (shape := getattr(data, "shape", ())):
        raise TypeError(
            "scatter cuts arrays, sparse matrices, data frames and tuples of them by rows, but this is "
            f"{data!r:.60}. To give the parts themselves, put them in a list."
        )
    return shape[0]


def _block_height(data: object) -> int:
    """The rows that must stay together, so that no block of a BSR matrix is cut through."""
    blocked = (leaf for leaf in _leaves(data) if sparse.issparse(leaf) and leaf.format == "bsr")
    return math.lcm(*(matrix.blocksize[0] for matrix in blocked))


def max_parts(data: object) -> int:
    """Into how many parts with rows the data can be cut."""
    return _rows(data) // _block_height(data)


def indexes_differ(data: object) -> bool:
    """Whether a collection holds pandas objects whose rows pandas would not match by position."""
    indexes = [leaf.index for leaf in _leaves(data) if is_pandas(leaf)]
    return not all(index.equals(indexes[0]) for index in indexes[1:])


def even_runs(rows: int, count: int) -> list[slice]:
    """Up to `count` runs that cover the rows. With no rows there is one empty run."""
    count = max(1, min(count, rows))
    return [slice(*ends) for ends in pairwise(rows * index // count for index in range(count + 1))]


def runs_of(data: object, count: int) -> list[slice]:
    """The rows of each part that `cut` makes."""
    height = _block_height(data)
    return [slice(height * run.start, height * run.stop) for run in even_runs(max_parts(data), count)]


def cut(data: object, count: int) -> list[object]:
    """Up to `count` runs of rows, as views where that is possible. Data with no rows is one empty part."""
    return _cut_at(data, runs_of(data, count))


def _cut_at(data: Any, runs: list[slice]) -> list[object]:
    if inside := members(data):
        by_part = zip(*(_cut_at(member, runs) for member in inside), strict=True)
        return [_rebuilt(data, part) for part in by_part]
    if sparse.issparse(data):
        others = data.shape[1:]
        if data.ndim == 2:
            by_rows = canonical_csr(data)
            return [_in_format_of(data, by_rows[run]) for run in runs]
        by_rows = canonical_csr(data.reshape(data.shape[0], math.prod(others)))
        return [_in_format_of(data, by_rows[run].reshape(run.stop - run.start, *others)) for run in runs]
    if isinstance(data, list):
        return [_list_like(data, data[run]) for run in runs]
    if isinstance(data, np.ndarray):
        return [_with_attributes(data, data[run]) for run in runs]
    return [(data.iloc if is_pandas(data) else data)[run] for run in runs]


def _list_like(original: list[object], items: list[object]) -> list[object]:
    """The items in a list of the original's type. A slice of a subclass is usually a plain list."""
    if type(items) is type(original):
        return items
    part = list.__new__(type(original))
    list.extend(part, items)
    return _with_attributes(original, part)


def _in_format_of(original: sparse.sparray | sparse.spmatrix, rows: sparse.sparray) -> object:
    part = sparse.csr_matrix(rows) if sparse.isspmatrix(original) else rows
    if original.format == "bsr":
        height, width = original.blocksize
        part = part.tobsr((height, math.gcd(width, part.shape[1])))  # `columns=` may have cut through blocks.
    else:
        part = part.asformat(original.format)
    if type(part) is not type(original):  # The user's subclass, whose constructor may take anything.
        part.__class__ = type(original)
        _with_attributes(original, part)
    return part


def detached(part: object) -> object:
    """A view as a contiguous thing of its own. Some views would otherwise be stored with all that they view."""
    if inside := members(part):
        return _rebuilt(part, map(detached, inside))
    if isinstance(part, np.ndarray):
        array = np.asarray(part) if type(part) is np.memmap else part  # The copy will have no file behind it.
        return array if array.flags.c_contiguous else _with_attributes(array, array.copy())
    if is_arrow(part):
        return part.take(np.arange(len(part)))
    return part.copy() if is_pandas(part) else part.clone() if hasattr(part, "clone") else part
