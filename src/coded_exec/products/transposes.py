"""Encodes the transpose of a matrix in row parts. No process holds more than a few parts, or one worker's shard.

Each row part is a band of the transpose's columns, so there are three rounds of tasks. The first measures the
whole rows of the transpose, the second encodes each band, and the third joins each worker's bands on its node.
`codes/columns.py` has the algebra.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..backend.objects import NodeIds
from ..codes.columns import column_band, joined_row_sizes, side_by_side, transposed_survey
from ..codes.scheme import Exponents, Scheme
from ..codes.shard import Shard
from ..codes.survey import RowSizes, Survey, row_sizes
from ..data.dataframes import Columns, Labels
from ..data.sources import PartRunner, checks_files
from .batches import MIN_SHARD, PartBatch, StoredShards, merged, read_batches, runs, task_arguments

# A band costs time and memory for each of its rows, however sparse it is. So parts are joined until they have as
# many entries as this many dense columns of the band.
MIN_VECTORS = 4


class TransposedParts:
    """The `MatrixSource` of the transpose of these batches."""

    def __init__(self, batches: list[PartBatch], columns: Columns, run: PartRunner, labels: Labels) -> None:
        self._batches = merged(batches, MIN_VECTORS * 8 * batches[0].survey.shape[1])
        self._columns, self._run, self.labels = columns, run, labels
        parts, rows = [batch.survey for batch in batches], None
        if all(part.field is None for part in parts):
            arguments = [(columns, *task_arguments([batch])) for batch in self._batches]
            rows = joined_row_sizes(found for found, _ in run("measuring columns", _measure, arguments))
        self._norms = None if rows is None else rows.log_norms
        self.surveys = [transposed_survey(parts, rows)]

    def encode(self, scheme: Scheme, n: int, nodes: NodeIds | None = None) -> StoredShards:
        whole, local = self.surveys[0], self._run.local
        tasks = list(runs(self._batches, 0 if local else n * MIN_SHARD))
        given = [(scheme, whole, self._norms, self._columns, *task_arguments(task)) for task in tasks]
        widths = [sum(batch.survey.shape[0] for batch in task) for task in tasks]
        # Each worker's arguments for `_join`.
        joins: list[list[object]] = [[whole, widths] for _ in range(n)]
        exponents: list[Exponents] = []
        # Bands from the driver go straight to their workers' nodes. The others are fetched when they are joined.
        for found, bands in self._run(
            "encoding the transpose", _encode, given, n, to=nodes if local else None
        ):
            exponents = exponents or [found]  # They are the same for every band.
            for arguments in joins:
                arguments.append(bands.pop(0))
        shards, in_tasks = [], replace(self._run, local=False)
        for arguments, (_, shard) in zip(
            joins, in_tasks("joining shards", _join, joins, 1, on=nodes), strict=True
        ):
            arguments.clear()  # Drop the bands now, so that the store never holds all the shards twice.
            shards.append(shard)
        return exponents, shards, [1]


def _measure(columns: Columns, counts: list[int], *values: object) -> RowSizes:
    return joined_row_sizes(row_sizes(column_band(part)) for part in read_batches(columns, counts, values))


@checks_files
def _encode(
    scheme: Scheme,
    whole: Survey,
    norms: np.ndarray | None,
    columns: Columns,
    counts: list[int],
    *values: object,
) -> Iterator[object]:
    """A task that yields the rows' exponents, and then each worker's shard of these parts' bands."""
    bands = [column_band(part, whole) for part in read_batches(columns, counts, values)]
    exponents, shards = zip(*(scheme.encode(band, norms) for band in bands), strict=True)
    yield exponents[0]
    for several in zip(*shards, strict=True):
        yield side_by_side(whole, [band.shape[1] for band in bands], several)


def _join(whole: Survey, widths: Sequence[int], *shards: Shard) -> tuple[None, Shard]:
    """A task with no value for the driver, and one shard that stays in the object store."""
    return None, side_by_side(whole, widths, shards)
