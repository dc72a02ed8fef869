"""The driver's half of one product: it checks and prepares x, and decodes the pieces that come back."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..buffers import MAX_ARRAY_BYTES
from ..codes.scheme import Codec, Query
from ..data.dataframes import Labels, check_labels
from ..data.inputs import as_vectors
from ..engine.layouts import ResidentCopy, ResidentLayout
from ..engine.resident import PreparedJob
from ..engine.submission import TaskReply
from ..memory import free_memory

ALWAYS_FITS = 1 << 27  # For a product of up to this many bytes, the free memory is not looked up.


class EncodedCopy(NamedTuple):
    """One encoded copy of a matrix: itself, or its transpose."""

    copy: ResidentCopy
    codec: Codec  # That of its first layout. Every layout prepares x alike, but each decodes by its own.
    labels: Labels  # The columns' labels, which an x with labels must match.

    def prepare(self, x: object, conjugate: bool = False) -> PreparedJob:
        """The job for the product with x or, if `conjugate`, for the conjugate matrix's product with x."""
        check_labels(self.labels, x)
        rows, columns = self.codec.shape
        shape: tuple[int, ...] = getattr(x, "shape", ())
        if len(shape) == 2 and shape[0] == columns:  # A sparse or broadcast x may be too large even to copy.
            self._check_size(shape[1] * self.codec.dtype.itemsize, rows, columns)
        query = self.codec.prepare(np.conj(as_vectors(x)) if conjugate else x)
        payload = query.payload
        if payload.nbytes * max(rows, columns) > ALWAYS_FITS * columns:
            self._check_size(payload.nbytes // columns, rows, columns)
        decode = partial(self._decode, query, conjugate)
        return PreparedJob(self.copy, payload, decode, payload.shape, _is_accurate)

    def _check_size(self, width: int, rows: int, columns: int) -> None:
        """Refuses a product too large to send or to decode. `width` is the bytes in one row of x, and so of the
        product.
        """
        remedy = "Multiply fewer columns at a time."
        if width * columns > MAX_ARRAY_BYTES:
            raise ValueError(f"x passes the limit of 4 GiB. {remedy}")
        size = f"the product would take {width * rows / 1e9:,.1f} GB"
        if width * -(-rows // self.copy.layout.code.k) > MAX_ARRAY_BYTES:
            raise ValueError(f"{size}, and a worker's share of that passes the limit of 4 GiB. {remedy}")
        if width * rows > ALWAYS_FITS and 2 * width * rows > (free := free_memory()):
            raise ValueError(
                f"{size}, and twice that to decode, but {free / 1e9:,.1f} GB are free here. {remedy}"
            )

    def _decode(
        self,
        query: Query,
        conjugate: bool,
        layout: ResidentLayout,
        replies: Sequence[TaskReply],
        pieces: Collection[int],
    ) -> tuple[np.ndarray, float | None]:
        held, results = layout.code.held, {}
        for task, first, count, value in replies:
            if count == 1:
                results[held[task.worker][first]] = value
            else:
                results.update(zip(held[task.worker][first : first + count], value, strict=True))
        if len(results) > len(pieces):  # More came while the set's accuracy was being checked.
            results = {piece: results[piece] for piece in pieces}
        value, bound = layout.details.codec.decode(query, results)
        return value.conj() if conjugate else value, bound


def _is_accurate(layout: ResidentLayout, pieces: Collection[int]) -> bool:
    return layout.details.codec.accurate(pieces)
