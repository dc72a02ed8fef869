"""The parts that `scatter` spreads over the workers. Each stays the kind of thing that it was cut from."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from ..backend.objects import is_dataset, is_reference, pickled_size, store
from .dataframes import check_columns, index_columns, is_arrow, is_frame, is_pandas, select_columns
from .formats.parquet import import_optional
from .inputs import canonical_csr
from .sources import (
    PartFile,
    PartRunner,
    PartSource,
    checks_files,
    errors_named,
    is_path,
    names_parquet,
    origins_of,
    require_order,
)


class Part:
    """It is stored only when it is asked for, so that what does not fit can be refused before."""

    def __init__(self, value: Any, nbytes: int, cut: bool = False) -> None:
        self._value, self.nbytes, self._cut = value, nbytes, cut

    def stored(self, node: str | None = None) -> Any:
        """The reference. A part that is still in the driver's memory goes to the object store of that node."""
        if not is_reference(self._value):
            self._value = store(_own(self._value) if self._cut else self._value, node)
        return self._value


def parts_of(data: Any, count: int, timeout: float, columns: Any = None, read: bool = True) -> list[Part]:
    """A list is the parts themselves. Anything else is cut by rows into `count` parts, or about as many."""
    columns = check_columns(columns)
    require_order(data)
    if isinstance(data, list):
        if not data:
            raise ValueError("the list of parts is empty. If it came from a pattern, no file matched.")
        items, count = data, 0
    elif is_path(data) or is_reference(data) or is_dataset(data):
        items = [data]
    else:
        return [Part(part, _size(part), cut=True) for part in _cut(_picked(data, columns), count)]
    read = read and all(names_parquet(item) for item in items if is_path(item))
    if is_path(data) and not read:
        raise TypeError(
            f"scatter reads a lone path only if it is Parquet and there is no load=. Give it a list of the "
            f"files with load=, or the data itself, as from read_matrix({str(data)!r})."
        )
    sources = origins_of(items, timeout, float("inf"), read)
    if not sources:
        raise ValueError("the Dataset is empty")
    remote = [source for source in sources if not source.local]
    fetched = iter(_fetch(remote, count, PartRunner(timeout, None), columns, any(map(is_dataset, items))))
    parts = []
    for source in sources:
        if source.local:
            with errors_named(source.name):
                parts.append(Part(value := _picked(source.value, columns), _size(value)))
        else:
            parts += next(fetched)
    return parts


def _fetch(
    sources: list[PartSource], count: int, run: PartRunner, columns: list[Any] | None, dataset: bool
) -> list[list[Part]]:
    """The parts of each origin: one, or with a `count` its share of that many."""
    if not sources:
        return []
    framed = [dataset or isinstance(source.value, PartFile) for source in sources]
    if any(framed):
        import_optional("pandas", "Scattering Parquet or a Dataset")
    arguments = [(*source, bool(count)) for source in sources]
    measured = [found for _, found, _ in run("checking parts", _measure, arguments)]
    total = sum(rows for _, rows, _ in measured)
    parts: list[list[Part]] = []
    tasks, shares, places = [], [], []
    for source, frame, (file, rows, size) in zip(sources, framed, measured, strict=True):
        share = min(rows, max(1, round(count * rows / total))) if total else 1
        if share > 1 or (share and (frame or columns)):
            tasks.append((source.name, file or source.value, share, columns, frame))
            shares.append(share)
            places.append(len(parts))
        parts.append([Part(source.value, size)] if share else [])
    for position, sizes, references in run("reading parts", _read, tasks, shares):
        parts[places[position]] = list(map(Part, references, sizes))
    return parts


def _measure(name: str, value: Any, cut: bool) -> tuple[PartFile | None, int, int]:
    if isinstance(value, PartFile) and value.segment:
        return value.sealed(), value.segment.rows * cut, 0
    with errors_named(name):
        return None, _rows(value) if cut else 0, _size(value)


@checks_files
def _read(name: str, value: Any, share: int, columns: list[Any] | None, frame: bool) -> Iterator[Any]:
    """Yields the sizes of the parts, and then each part."""
    if isinstance(value, PartFile):
        value = value.read(columns)
    with errors_named(name):
        if frame and is_arrow(value):
            import_optional("pandas", "Scattering Parquet or a Dataset")
            asked = set(columns or ()) & set(index_columns(value.schema))
            value = value.to_pandas(use_threads=False, ignore_metadata=bool(asked))
        value = _picked(value, columns)
        parts = _cut(value, share) if share > 1 else [value]
    yield [_size(part) for part in parts]
    yield from map(_own, parts) if share > 1 else parts


def _members(data: Any) -> list[Any] | None:
    return (
        list(data.values()) if isinstance(data, Mapping) else list(data) if isinstance(data, tuple) else None
    )


def _alike(data: Any, members: Any) -> Any:
    if isinstance(data, Mapping):
        return dict(zip(data, members, strict=True))
    return data._make(members) if hasattr(data, "_make") else tuple(members)


def _picked(data: Any, columns: list[Any] | None) -> Any:
    """In a tuple, `columns` applies to the frames or, if there are none, to the first member."""
    if columns is None:
        return data
    if members := _members(data):
        chosen = [i for i, member in enumerate(members) if is_frame(member)] or [0]
        return _alike(
            data, [_picked(each, columns if i in chosen else None) for i, each in enumerate(members)]
        )
    return (
        _as_format(select_columns(canonical_csr(data), columns), data)
        if sparse.issparse(data)
        else select_columns(data, columns)
    )


def _rows(data: Any) -> int:
    if members := _members(data):
        rows = [_rows(member) for member in members]
        if len(set(rows)) > 1:
            raise ValueError(
                f"to be cut alike, these must have the same number of rows, but they have {rows}"
            )
        return rows[0]
    if isinstance(data, list):
        return len(data)
    if not getattr(data, "shape", ()):
        raise TypeError(
            "scatter cuts arrays, sparse matrices, data frames and tuples of them by rows, but this is "
            f"{data!r:.60}. To give the parts themselves, put them in a list."
        )
    return data.shape[0]


def _cut(data: Any, count: int) -> list[Any]:
    """Views where that is possible. Data with no rows is one empty part."""
    rows = _rows(data)
    count = max(1, min(count, rows))
    if members := _members(data):
        return [_alike(data, part) for part in zip(*(_cut(each, count) for each in members), strict=True)]
    runs = [slice(*ends) for ends in pairwise(rows * index // count for index in range(count + 1))]
    if sparse.issparse(data):
        by_rows = canonical_csr(data)
        return [_as_format(by_rows[run], data) for run in runs]
    return [(data.iloc if is_pandas(data) else data)[run] for run in runs]


def _as_format(rows: sparse.csr_array, original: Any) -> Any:
    return (sparse.csr_matrix(rows) if sparse.isspmatrix(original) else rows).asformat(original.format)


def _own(part: Any) -> Any:
    """A view as a thing of its own, in one run of memory. Some views would be stored with all that they view."""
    if members := _members(part):
        return _alike(part, map(_own, members))
    if isinstance(part, np.ndarray):
        part = np.asarray(part) if isinstance(part, np.memmap) else part
        return part if part.flags.c_contiguous else part.copy()
    if is_arrow(part):
        return part.take(np.arange(len(part)))
    return part.copy() if is_pandas(part) else part.clone() if hasattr(part, "clone") else part


def _size(part: Any) -> int:
    if members := _members(part):
        return sum(map(_size, members))
    if is_pandas(part):
        return int(np.sum(part.memory_usage(deep=True)))
    nbytes = getattr(part, "nbytes", None)
    return (
        nbytes
        if isinstance(nbytes, int) and getattr(part, "dtype", None) != np.dtype(object)
        else pickled_size(part)
    )
