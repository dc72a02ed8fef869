"""Cuts what `scatter` is given into parts. Each part is the same kind of thing as what it was cut from.

A tuple or a dict, such as (features, labels), is a *collection*: its members are all cut at the same rows.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from ..backend.objects import is_dataset, pickled_size, store
from ..backend.primitives import ObjectRef
from .dataframes import Columns, check_columns, index_columns, is_arrow, is_frame, is_pandas, select_columns
from .formats.parquet import import_optional
from .inputs import canonical_csr
from .sources import PartFile, PartRunner, PartSource, checks_files, errors_named, locate_parts


class Part:
    """One part and its size in bytes. It is stored only on demand, so that data too large can be refused first."""

    def __init__(self, value: object, nbytes: int, view: bool = False) -> None:
        self._value, self.nbytes, self._view = value, nbytes, view

    def stored(
        self, node: str | None = None, pack: Callable[[object], object] = lambda part: part
    ) -> ObjectRef:
        """The part's reference. A part that is still in the driver's memory is packed, and stored on that node."""
        if not isinstance(self._value, ObjectRef):
            self._value = store(pack(_detached(self._value) if self._view else self._value), node)
        return self._value


def parts_of(
    data: object, count: int, timeout: float, columns: object = None, read: bool = True
) -> list[Part]:
    """A list is the parts themselves. Anything else is cut by rows into `count` parts, or about as many.

    With `read` false, paths stay paths, for the user's `load=` to open.
    """
    chosen = check_columns(columns)
    sources = locate_parts(data, timeout, matrix=False, read=read)
    if sources is None:
        return [Part(part, _size(part), view=True) for part in _cut(_selected(data, chosen), count)]
    if not sources:
        raise ValueError("the Dataset is empty")
    items, count = (data, 0) if isinstance(data, list) else ([data], count)
    remote = [source for source in sources if not source.local]
    fetched = iter(
        _remote_parts(remote, count, PartRunner(timeout, None), chosen, any(map(is_dataset, items)))
    )
    parts = []
    for source in sources:
        if source.local:
            with errors_named(source.name):
                parts.append(Part(value := _selected(source.value, chosen), _size(value)))
        else:
            parts += next(fetched)
    return parts


def _remote_parts(
    sources: list[PartSource], count: int, run: PartRunner, columns: Columns, dataset: bool
) -> list[list[Part]]:
    """The parts that each file or reference gives: one or, if `count` is not 0, its share of that many by rows.

    Parquet and a Dataset's blocks become pandas frames. A reference that needs no change is used as it is.
    """
    if not sources:
        return []
    to_pandas = [dataset or isinstance(source.value, PartFile) for source in sources]
    if any(to_pandas):
        import_optional("pandas", "Scattering Parquet or a Dataset")
    arguments = [(*source, bool(count)) for source in sources]
    measured = [found for found, _ in run("checking parts", _measure, arguments)]
    total = sum(rows for _, rows, _ in measured)
    parts: list[list[Part]] = []
    tasks = {}  # The arguments of `_read`, by the position of each source that must be read.
    for source, convert, (file, rows, size) in zip(sources, to_pandas, measured, strict=True):
        share = min(rows, max(1, round(count * rows / total))) if total else 1
        if share > 1 or (share and (convert or columns)):
            tasks[len(parts)] = source.name, file or source.value, share, columns, convert
        parts.append([Part(source.value, size)] if share else [])
    results = run("reading parts", _read, list(tasks.values()), [task[2] for task in tasks.values()])
    for position, (sizes, references) in zip(tasks, results, strict=True):
        parts[position] = list(map(Part, references, sizes))
    return parts


def _measure(name: str, value: object, cut: bool) -> tuple[PartFile | None, int, int]:
    """A task that gives a source's file with its digest, its rows if it is to be `cut`, and its size in bytes."""
    if isinstance(value, PartFile) and value.segment:
        return value.with_digest(), value.segment.rows if cut else 0, 0
    with errors_named(name):
        return None, _rows(value) if cut else 0, _size(value)


@checks_files
def _read(name: str, value: object, share: int, columns: Columns, to_pandas: bool) -> Iterator[object]:
    """A task that cuts one source into `share` parts. It yields their sizes, and then each part."""
    if isinstance(value, PartFile):
        value = value.read(columns)
    with errors_named(name):
        if to_pandas and is_arrow(value):
            import_optional("pandas", "Scattering Parquet or a Dataset")
            # An index that `columns` names must stay a column.
            asked = set(columns or ()) & set(index_columns(value.schema))
            value = value.to_pandas(use_threads=False, ignore_metadata=bool(asked))
        value = _selected(value, columns)
        parts = _cut(value, share) if share > 1 else [value]
    yield [_size(part) for part in parts]
    yield from map(_detached, parts) if share > 1 else parts


def _members(data: object) -> list[object]:
    """The members of a collection. Anything else has none."""
    if isinstance(data, Mapping):
        return list(data.values())
    return list(data) if isinstance(data, tuple) else []


def _rebuilt(data: object, members: Iterable[object]) -> object:
    """A collection of the same kind as `data`, with these members."""
    if isinstance(data, Mapping):
        return dict(zip(data, members, strict=True))
    return data._make(members) if hasattr(data, "_make") else tuple(members)


def _selected(data: object, columns: Columns) -> object:
    """Those columns of the data. In a collection they apply to the frames or, with none, to the first member."""
    if columns is None:
        return data
    if members := _members(data):
        for index in [index for index, member in enumerate(members) if is_frame(member)] or [0]:
            members[index] = _selected(members[index], columns)
        return _rebuilt(data, members)
    if sparse.issparse(data):
        return _in_format_of(data, select_columns(canonical_csr(data), columns))
    return select_columns(data, columns)


def _rows(data: object) -> int:
    if members := _members(data):
        rows = [_rows(member) for member in members]
        if len(set(rows)) > 1:
            raise ValueError(
                f"to be cut alike, these must have the same number of rows, but they have {rows}"
            )
        return rows[0]
    if isinstance(data, list):
        return len(data)
    if not (shape := getattr(data, "shape", ())):
        raise TypeError(
            "scatter cuts arrays, sparse matrices, data frames and tuples of them by rows, but this is "
            f"{data!r:.60}. To give the parts themselves, put them in a list."
        )
    return shape[0]


def _cut(data: Any, count: int) -> list[object]:
    """Up to `count` runs of rows, as views where that is possible. Data with no rows is one empty part."""
    rows = _rows(data)
    count = max(1, min(count, rows))
    if members := _members(data):
        by_part = zip(*(_cut(member, count) for member in members), strict=True)
        return [_rebuilt(data, part) for part in by_part]
    runs = [slice(*ends) for ends in pairwise(rows * index // count for index in range(count + 1))]
    if sparse.issparse(data):
        by_rows = canonical_csr(data)
        return [_in_format_of(data, by_rows[run]) for run in runs]
    return [(data.iloc if is_pandas(data) else data)[run] for run in runs]


def _in_format_of(original: sparse.sparray | sparse.spmatrix, rows: sparse.csr_array) -> object:
    return (sparse.csr_matrix(rows) if sparse.isspmatrix(original) else rows).asformat(original.format)


def _detached(part: object) -> object:
    """A view as a contiguous thing of its own. Some views would otherwise be stored with all that they view."""
    if members := _members(part):
        return _rebuilt(part, map(_detached, members))
    if isinstance(part, np.ndarray):
        array = np.asarray(part) if isinstance(part, np.memmap) else part
        return array if array.flags.c_contiguous else array.copy()
    if is_arrow(part):
        return part.take(np.arange(len(part)))
    return part.copy() if is_pandas(part) else part.clone() if hasattr(part, "clone") else part


def _size(part: object) -> int:
    """About the bytes that the part takes in the object store."""
    if members := _members(part):
        return sum(map(_size, members))
    if is_pandas(part):
        return int(np.sum(part.memory_usage(deep=True)))
    nbytes = getattr(part, "nbytes", None)
    if isinstance(nbytes, int) and getattr(part, "dtype", None) != np.dtype(object):
        return nbytes
    return pickled_size(part)
