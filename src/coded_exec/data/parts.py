"""Turns what `scatter` is given into parts: it cuts data in the driver, and has tasks read and cut the rest."""

from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..backend.objects import is_dataset, pickled_size, store
from ..backend.primitives import ObjectRef
from .cutting import cut, detached, indexes_differ, max_parts, members, runs_of, selected
from .dataframes import Columns, check_columns, is_pandas
from .formats.parquet import import_optional, segment_schema
from .notices import warn_at_users_line
from .sources import PartFile, PartRunner, PartSource, checks_files, errors_named, locate_parts

if TYPE_CHECKING:
    from .alignment import FrameLayout, TableProfile

_UNLIKE_INDEXES = (
    "these frames are cut by position, but their indexes differ, so a part's rows may not belong together. Line "
    "them up first, as with y.loc[X.index], or use reset_index(drop=True) on each to go by position."
)


class Part:
    """One part and its size in bytes. It is stored only on demand, so that data too large can be refused first."""

    def __init__(
        self,
        value: object,
        nbytes: int,
        view: bool = False,
        rows: slice | None = None,
        pick: Callable[[Any], object] | None = None,
    ) -> None:
        """With `pick`, several parts share the value, and that function takes this one out of it on a worker."""
        self._value, self.nbytes, self._view, self.pick = value, nbytes, view, pick
        self.rows = rows  # of the whole, if it was cut from one

    @property
    def in_driver(self) -> bool:
        return not isinstance(self._value, Part | ObjectRef)

    def content(self) -> object:
        """The value of a part that is in the driver's memory."""
        return detached(self._value) if self._view else self._value

    def stored(
        self, node: str | None = None, pack: Callable[[object], object] = lambda part: part
    ) -> ObjectRef:
        """The part's reference. A part that is still in the driver's memory is packed, and stored on that node."""
        if isinstance(self._value, Part):
            return self._value.stored(node, pack)
        if not isinstance(self._value, ObjectRef):
            self._value = store(pack(self.content()), node)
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
        views = cut(whole := selected(data, chosen), count)
        if indexes_differ(data):
            warn_at_users_line(_UNLIKE_INDEXES)
        return [
            Part(part, _size(part), True, rows)
            for part, rows in zip(views, runs_of(whole, count), strict=True)
        ]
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
                parts.append(Part(value := selected(source.value, chosen), _size(value)))
        else:
            parts += next(fetched)
    return parts


class _Measurement(NamedTuple):
    """What a task found out about one file or reference."""

    file: PartFile | None  # With its digest. It is None for a reference.
    max_parts: int  # Into how many parts it can be cut, which is usually its rows.
    nbytes: int = 0  # Known only for a reference that may be used as it is.
    indexes_differ: bool = False
    profile: "TableProfile | None" = None  # Known only for Parquet and a Dataset's blocks.


def _remote_parts(
    sources: list[PartSource], count: int, run: PartRunner, columns: Columns, dataset: bool
) -> list[list[Part]]:
    """The parts that each file or reference gives: one or, if `count` is not 0, its share of that many by rows.

    Parquet and a Dataset's blocks become pandas frames. A reference that needs no change is used as it is.
    """
    if not sources:
        return []
    if any(source.rank is not None for source in sources):
        import_optional("pandas", "Scattering Parquet or a Dataset")
    arguments = [(*source, columns, bool(count)) for source in sources]
    measured: list[_Measurement] = [found for found, _ in run("checking parts", _measure, arguments)]
    if any(found.indexes_differ for found in measured):
        warn_at_users_line(_UNLIKE_INDEXES)
    layouts = _frame_layouts(sources, measured, run, columns, dataset)
    total = sum(found.max_parts for found in measured) if count else 0
    parts: list[list[Part]] = []
    tasks = {}  # The arguments of `_read`, by the position of each source that must be read.
    for position, (source, found) in enumerate(zip(sources, measured, strict=True)):
        share = min(found.max_parts, max(1, round(count * found.max_parts / total))) if total else 1
        if share > 1 or (share and (position in layouts or columns)):
            tasks[position] = source.name, found.file or source.value, share, columns, layouts.get(position)
        parts.append([Part(source.value, found.nbytes)] if share else [])
    results = run("reading parts", _read, list(tasks.values()), [task[2] for task in tasks.values()])
    for position, (sizes, references) in zip(tasks, results, strict=True):
        parts[position] = list(map(Part, references, sizes))
    return parts


def _frame_layouts(
    sources: list[PartSource], measured: list[_Measurement], run: PartRunner, columns: Columns, dataset: bool
) -> "dict[int, FrameLayout]":
    """By position, the layout of each source that is a Parquet file or a Dataset's block."""
    profiled = {position: found.profile for position, found in enumerate(measured) if found.profile}
    if not profiled:
        return {}
    from .alignment import layouts, unprofiled

    tables, profiles = [sources[position] for position in profiled], list(profiled.values())
    if categorical := unprofiled(profiles):
        arguments = [(table.value, columns, categorical) for table in tables]
        profiles = [found for found, _ in run("listing categories", _profile, arguments)]
    order = sorted(range(len(tables)), key=lambda position: tables[position].rank or 0)
    names = [table.name for table in tables]
    return dict(zip(profiled, layouts(names, profiles, order, columns, dataset), strict=True))


def _profile(table: object, columns: Columns, categorical: Collection[str] = ()) -> "TableProfile":
    import_optional("pandas", "Scattering Parquet or a Dataset")
    from .alignment import profile

    return profile(table.segment if isinstance(table, PartFile) else table, columns, categorical)


def _measure(name: str, value: object, rank: int | None, columns: Columns, to_cut: bool) -> _Measurement:
    """A task that looks at one source. A reference that is not `to_cut` may hold anything."""
    if rank is not None:
        file = value.with_digest() if isinstance(value, PartFile) else None
        found = _profile(value, columns)
        return _Measurement(file, found.rows, profile=found)
    with errors_named(name):
        if not to_cut:
            return _Measurement(None, 1, _size(value))
        return _Measurement(None, max_parts(value), _size(value), indexes_differ(value))


@checks_files
def _read(
    name: str, value: Any, share: int, columns: Columns, layout: "FrameLayout | None"
) -> Iterator[object]:
    """A task that cuts one source into `share` parts. It yields their sizes, and then each part."""
    if layout and isinstance(value, PartFile) and value.segment:
        present = set(segment_schema(value.segment).names)
        value = value.read([column for column in layout.columns if column in present])
    with errors_named(name):
        value = layout.frame(value) if layout else selected(value, columns)
        parts = cut(value, share) if share > 1 else [value]
    yield [_size(part) for part in parts]
    yield from map(detached, parts) if share > 1 else parts


def _size(part: object) -> int:
    """About the bytes that the part takes in the object store."""
    if inside := members(part):
        return sum(map(_size, inside))
    if is_pandas(part):
        return int(np.sum(part.memory_usage(deep=True)))
    nbytes = getattr(part, "nbytes", None)
    if isinstance(nbytes, int) and getattr(part, "dtype", None) != np.dtype(object):
        return nbytes
    return pickled_size(part)
