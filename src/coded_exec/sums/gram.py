"""XᴴX over scattered rows. It cannot be had from coded shards, but it is a sum over plain parts."""

from typing import Any, NoReturn

import numpy as np

from ..data.dataframes import check_labels
from ..data.inputs import check_vector
from ..engine.resident import Result, unsendable
from ..engine.scipy_operator import JobOperator
from . import parts_kernel as sums


class Gram(JobOperator):
    def __init__(self, data: Any, conjugated: bool = False, like: "Gram | None" = None) -> None:
        self._data, self._conjugated = data, conjugated
        if like:
            self._labels: Any = like._labels
            super().__init__(like.dtype, like.shape)
            return
        widths, complexes, labels = zip(*data.map(sums.describe), strict=True)
        for part, (width, its) in enumerate(zip(widths, labels, strict=True)):
            if width != widths[0] or (its and labels[0] and its != labels[0]):
                raise ValueError(
                    f"gram needs parts with the same columns, but those of part {part} differ from part 0's"
                )
        self._labels = labels[0]
        super().__init__(np.dtype(complex if any(complexes) else float), (widths[0], widths[0]))

    def run(self, x: Any, timeout: float | None = None) -> Result:
        """`G @ x` with its record, as `.value` and `.record`."""
        check_labels(self._labels, x)
        x = check_vector(x, self.shape[1])
        x = x.astype(complex if x.dtype.kind == "c" else float, copy=False)
        if not self._conjugated:
            return self._data.run(sums.gram, x, timeout=timeout)
        result = self._data.run(sums.gram, x.conj(), timeout=timeout)
        return Result(result.value.conj(), result.record)

    def __reduce__(self) -> NoReturn:
        unsendable("Gram operator")

    def _transpose(self) -> "Gram":
        return Gram(self._data, not self._conjugated, self)

    def _adjoint(self) -> "Gram":
        return self
