"""A matrix in row parts. Of parts on disk or on the cluster, the driver sees only surveys and notes."""

from collections.abc import Iterator
from typing import Any

from ..backend.objects import Nodes, store
from ..codes.encoding import Scheme
from ..codes.shard import assemble
from ..codes.survey import Survey, survey
from ..data.dataframes import (
    Labels,
    column_labels,
    is_frame,
    require_same_columns,
    row_labels,
    select_columns,
)
from ..data.inputs import check_matrix
from ..data.sources import PartFile, PartRunner, PartSource, checks_files, errors_named
from .batches import MIN_SHARD, PartBatch, StoredShards, matrices, merged, runs, spread
from .transposes import TransposedParts

MIN_BATCH = 12_000_000  # bytes. Small parts are stacked, since each is padded to a whole number of blocks.


class RowParts:
    def __init__(
        self, sources: list[PartSource], columns: list[Any] | None, timeout: float, show: bool | None
    ) -> None:
        local = all(source.local for source in sources)
        self._run, self._columns = PartRunner(timeout, show, local), columns
        self._index = _joined_index(sources)
        if not local:
            sources = [PartSource(each.name, store(each.value)) if each.local else each for each in sources]
        self.labels: Labels = None
        parts: list[PartBatch] = []
        first = labelled = ""
        arguments = [(*source, columns) for source in sources]
        for position, (file, found, labels), _ in self._run("checking parts", _survey_part, arguments):
            name, value = sources[position]
            if found is None:
                continue
            if self.labels is None:
                self.labels, labelled = labels, name
            elif labels is not None:
                require_same_columns(labelled, self.labels, name, labels)
            if parts and found.shape[1] != parts[0].survey.shape[1]:
                raise ValueError(
                    f"row parts must have the same number of columns, but {first} has "
                    f"{parts[0].survey.shape[1]} and {name} has {found.shape[1]}"
                )
            first = first or name
            parts.append(PartBatch([file or value], found))
        if not parts:
            raise ValueError("the matrix is empty: none of its row parts has any rows")
        self._batches = merged(parts, MIN_BATCH)
        self.surveys = [batch.survey for batch in self._batches]

    def symmetry(self) -> str | None:
        return None

    def transposed(self) -> TransposedParts:
        return TransposedParts(self._batches, self._columns, self._run, self._index)

    def encode(self, scheme: Scheme, n: int, nodes: Nodes | None = None) -> StoredShards:
        tasks = runs(self._batches, 0 if self._run.local else n * MIN_SHARD)
        arguments = [(scheme, self._columns, *spread(task)) for task in tasks]
        encoded = list(self._run("encoding parts", _encode_batches, arguments, n, to=nodes))
        notes = [each for _, several, _ in encoded for each in several]
        return notes, [[shards[worker] for _, _, shards in encoded] for worker in range(n)]


def _joined_index(sources: list[PartSource]) -> Labels:
    first, *rest = indexes = [row_labels(source.value) for source in sources] or [None]
    return None if any(index is None for index in indexes) else first.append(rest)


def _survey_part(
    name: str, value: Any, columns: list[Any] | None
) -> tuple[PartFile | None, Survey | None, Labels]:
    file = value.sealed() if isinstance(value, PartFile) else None
    rows = file.read(columns) if file else value
    if getattr(rows, "shape", ())[:1] == (0,):  # as filters leave them
        return file, None, None
    with errors_named(name):
        if is_frame(rows):
            rows, columns = select_columns(rows, columns), None
        found, labels = survey(check_matrix(rows, columns)), column_labels(rows)
    return file, found, None if labels is None else list(labels)


@checks_files
def _encode_batches(
    scheme: Scheme, columns: list[Any] | None, counts: list[int], *values: Any
) -> Iterator[Any]:
    """Yields the batches' notes, and then each worker's shard of them all."""
    notes, shards = zip(*map(scheme.encode, matrices(columns, counts, values)), strict=True)
    yield notes
    yield from map(assemble, zip(*shards, strict=True))
