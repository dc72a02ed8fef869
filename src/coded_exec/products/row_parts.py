"""Encodes a matrix that is given in row parts.

Parts in files or in Ray's object store are read twice by tasks: once to survey them, and once to encode them.
The driver sees only their surveys and their rows' exponents.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..backend.objects import NodeIds, store
from ..codes.scheme import Scheme
from ..codes.shard import assemble
from ..codes.survey import Survey, survey, symmetry
from ..data.dataframes import Columns, Labels, common_order, is_pandas, require_same_columns
from ..data.inputs import Matrix, labelled_matrix, require_same_width
from ..data.sources import PartFile, PartRunner, PartSource, checks_files, errors_named
from .batches import MIN_SHARD, PartBatch, StoredShards, merged, read_batches, runs, task_arguments
from .transposes import TransposedParts

# Parts are stacked until they have this many bytes, since each batch is padded to a whole number of blocks.
MIN_BATCH = 12_000_000


class SurveyedPart(NamedTuple):
    file: PartFile | None  # With its digest.
    survey: Survey | None  # None if the part has no rows.
    labels: list[Hashable] | None  # Those of its columns.


class RowParts:
    """A `MatrixSource` of row parts, which it surveys and checks against each other when it is made."""

    whole: Matrix | None = None  # The matrix that the parts are views of, if there is one.

    def __init__(
        self, sources: list[PartSource], columns: Columns, timeout: float, show: bool | None
    ) -> None:
        local = all(source.local for source in sources)
        self._run, self._columns = PartRunner(timeout, show, local), columns
        self._index = _joined_index(sources)
        if not local:
            sources = [PartSource(each.name, store(each.value)) if each.local else each for each in sources]
        self.labels: Labels = None
        parts: list[PartBatch] = []
        first = labelled = ""  # The names of the first part with rows, and of the first with labels.
        results = self._surveyed(sources)
        if columns is None and (order := _order_of_one_table(sources, results)):
            self._columns = order
            results = self._surveyed(sources)
        for (name, value, _), (file, found, labels) in zip(sources, results, strict=True):
            if found is None:
                continue
            if self.labels is None:
                self.labels, labelled = labels, name
            elif labels is not None:
                require_same_columns(labelled, self.labels, name, labels)
            first = first or name
            parts.append(PartBatch([file or value], found))
            require_same_width(first, parts[0].survey.shape[1], name, found.shape[1])
        if not parts:
            raise ValueError("the matrix is empty: none of its row parts has any rows")
        self._batches = merged(parts, MIN_BATCH)
        self.surveys = [batch.survey for batch in self._batches]

    def _surveyed(self, sources: list[PartSource]) -> list[SurveyedPart]:
        arguments = [(source.name, source.value, self._columns) for source in sources]
        return [found for found, _ in self._run("checking parts", _survey_part, arguments)]

    def symmetry(self) -> str | None:
        """Symmetry cannot be seen one part at a time, so it is found only with the whole matrix at hand."""
        return None if self.whole is None else symmetry(self.whole)

    def transposed(self) -> TransposedParts:
        return TransposedParts(self._batches, self._columns, self._run, self._index)

    def encode(self, scheme: Scheme, n: int, nodes: NodeIds | None = None) -> StoredShards:
        tasks = runs(self._batches, 0 if self._run.local else n * MIN_SHARD)
        arguments = [(scheme, self._columns, *task_arguments(task)) for task in tasks]
        encoded = list(self._run("encoding parts", _encode_batches, arguments, n, to=nodes))
        exponents = [each for several, _ in encoded for each in several]
        counts = [len(several) for several, _ in encoded]
        return exponents, [[shards[worker] for _, shards in encoded] for worker in range(n)], counts


def _joined_index(sources: list[PartSource]) -> Labels:
    """The labels of all the rows, if every part is a pandas frame in the driver."""
    indexes = [source.value.index for source in sources if is_pandas(source.value)]
    return indexes[0].append(indexes[1:]) if 0 < len(indexes) == len(sources) else None


def _order_of_one_table(sources: list[PartSource], results: list[SurveyedPart]) -> Columns:
    """The columns to take, if the parts are Parquet files or a Dataset's blocks that have them in unlike orders."""
    parts, ranks = [], []
    for source, result in zip(sources, results, strict=True):
        if source.rank is None:
            return None
        if result.labels is not None:
            parts.append((source.name, result.labels))
            ranks.append(source.rank)
    return common_order(parts, ranks) if parts else None


def _survey_part(name: str, value: object, columns: Columns) -> SurveyedPart:
    """A task that gives a part's file with its digest, its survey and its columns' labels."""
    file = value.with_digest() if isinstance(value, PartFile) else None
    rows = file.read(columns) if file else value
    if getattr(rows, "shape", ())[:1] == (0,):  # Filters leave parts with no rows, which are skipped.
        return SurveyedPart(file, None, None)
    with errors_named(name):
        matrix, labels = labelled_matrix(rows, columns)
        return SurveyedPart(file, survey(matrix), None if labels is None else list(labels))


@checks_files
def _encode_batches(scheme: Scheme, columns: Columns, counts: list[int], *values: object) -> Iterator[object]:
    """A task that yields the batches' exponents, and then each worker's shard of them all."""
    exponents, shards = zip(*map(scheme.encode, read_batches(columns, counts, values)), strict=True)
    yield exponents
    yield from map(assemble, zip(*shards, strict=True))
