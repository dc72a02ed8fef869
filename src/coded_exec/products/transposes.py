"""The transpose of a matrix in row parts. No process holds more than a few parts, or one worker's shard."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend.objects import Nodes
from ..codes.columns import RowNorms, column_band, combined, measure, side_by_side, transposed_survey
from ..codes.encoding import Scheme
from ..codes.shard import Shard
from ..codes.survey import Survey
from ..data.dataframes import Labels
from ..data.sources import PartRunner, checks_files
from .batches import MIN_SHARD, PartBatch, StoredShards, matrices, merged, runs, spread

# A band costs something for each of its rows however sparse it is, so its entries must be worth a few vectors.
MIN_VECTORS = 4


class TransposedParts:
    def __init__(
        self, batches: list[PartBatch], columns: list[Any] | None, run: PartRunner, labels: Labels
    ) -> None:
        self._batches = merged(batches, MIN_VECTORS * 8 * batches[0].survey.shape[1])
        self._columns, self._run, self.labels = columns, run, labels
        parts, rows = [batch.survey for batch in batches], None
        if all(part.field is None for part in parts):
            arguments = [(columns, *spread([batch])) for batch in self._batches]
            rows = combined(found for _, found, _ in run("measuring columns", _measure, arguments))
        self._norms = None if rows is None else rows.norms
        self.surveys = [transposed_survey(parts, rows)]

    def encode(self, scheme: Scheme, n: int, nodes: Nodes | None = None) -> StoredShards:
        tasks, local = list(runs(self._batches, 0 if self._run.local else n * MIN_SHARD)), self._run.local
        given = [(scheme, self.surveys[0], self._norms, self._columns, *spread(task)) for task in tasks]
        widths = [sum(batch.survey.shape[0] for batch in task) for task in tasks]
        arguments: list[list[Any]] = [[self.surveys[0], widths] for _ in range(n)]
        notes: list[Any] = []
        # Bands from the driver go straight to their workers' nodes. The others are fetched when they are joined.
        for _, found, bands in self._run(
            "encoding the transpose", _encode, given, n, to=nodes if local else None
        ):
            notes = notes or [found]  # they are the same for every band
            for worker in arguments:
                worker.append(bands.pop(0))
        shards = []
        for index, _, shard in replace(self._run, local=False)(
            "joining shards", _join, arguments, 1, on=nodes
        ):
            arguments[index].clear()  # so that the store never holds all the shards twice
            shards.append(shard)
        return notes, shards


def _measure(columns: list[Any] | None, counts: list[int], *values: Any) -> RowNorms:
    return combined(measure(column_band(part)) for part in matrices(columns, counts, values))


@checks_files
def _encode(
    scheme: Scheme, whole: Survey, norms: np.ndarray | None, columns: Any, counts: list[int], *values: Any
) -> Iterator[Any]:
    """Yields the notes, and then each worker's shard of these parts' bands."""
    bands = [column_band(part, whole) for part in matrices(columns, counts, values)]
    notes, shards = zip(*(scheme.encode(band, norms) for band in bands), strict=True)
    yield notes[0]
    for several in zip(*shards, strict=True):
        yield side_by_side(whole, [band.shape[1] for band in bands], several)


def _join(whole: Survey, widths: Sequence[int], *shards: Shard) -> tuple[None, Shard]:
    return None, side_by_side(whole, widths, shards)
