"""The product of a coded matrix: x checked and prepared, and the pieces decoded."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..buffers import MAX_ARRAY_BYTES
from ..codes.encoding import Codec
from ..data.dataframes import Labels, check_labels
from ..data.inputs import as_vectors
from ..engine.resident import PreparedJob, ResidentLayout
from ..engine.submission import TaskReply
from ..memory import free_memory

ALWAYS_FITS = 1 << 27  # bytes, up to which the free memory is not looked up


class EncodedCopy(NamedTuple):
    """One encoded copy of a matrix: itself, or its transpose."""

    copy: ResidentLayout
    codec: Codec
    labels: Labels

    def call(self, x: Any, conjugate: bool = False) -> PreparedJob:
        check_labels(self.labels, x)
        rows, columns = self.codec.shape
        shape: Any = getattr(x, "shape", ())
        if len(shape) == 2 and shape[0] == columns:  # a sparse or broadcast x may be too large even to copy
            self._check_size(shape[1] * self.codec.dtype.itemsize, rows, columns)
        query = self.codec.prepare(np.conj(as_vectors(x)) if conjugate else x)
        payload = query.payload
        if payload.nbytes * max(rows, columns) > ALWAYS_FITS * columns:
            self._check_size(payload.nbytes // columns, rows, columns)
        decode = partial(self._decode, query, conjugate)
        return PreparedJob(
            self.copy, payload, decode, (self.copy.lease.key, payload.shape), self.codec.accurate
        )

    def _check_size(self, width: int, rows: int, columns: int) -> None:
        """`width` is the bytes in one row of x, and so of the product."""
        remedy = "Multiply fewer columns at a time."
        if width * columns > MAX_ARRAY_BYTES:
            raise ValueError(f"x passes the limit of 4 GiB. {remedy}")
        size = f"the product would take {width * rows / 1e9:,.1f} GB"
        if width * -(-rows // self.copy.code.k) > MAX_ARRAY_BYTES:
            raise ValueError(f"{size}, and a worker's share of that passes the limit of 4 GiB. {remedy}")
        if width * rows > ALWAYS_FITS and 2 * width * rows > (free := free_memory()):
            raise ValueError(
                f"{size}, and twice that to decode, but {free / 1e9:,.1f} GB are free here. {remedy}"
            )

    def _decode(
        self, query: Any, conjugate: bool, replies: Sequence[TaskReply], pieces: Collection[int]
    ) -> tuple[Any, float | None]:
        held, results = self.copy.code.held, {}
        for task, first, count, value in replies:
            if count == 1:
                results[held[task.worker][first]] = value
            else:
                results.update(zip(held[task.worker][first : first + count], value, strict=True))
        if len(results) > len(pieces):  # some came while the set was being judged
            results = {piece: results[piece] for piece in pieces}
        value, bound = self.codec.decode(query, results)
        return value.conj() if conjugate else value, bound
