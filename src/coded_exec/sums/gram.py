"""XᴴX as an operator, where X's rows are scattered. XᴴX·x is the sum of AᴴA·x over the parts A, so it is one job."""

from typing import Any, NoReturn

import numpy as np

from ..data.dataframes import Labels, check_labels
from ..data.inputs import check_vector
from ..engine.resident import Result, unsendable
from ..engine.scipy_operator import JobOperator
from . import gram_kernel


class Gram(JobOperator):
    """`data` is a `Scattered`. The transpose is the conjugate, which copies its shape and labels from `like`."""

    def __init__(self, data: Any, conjugated: bool = False, like: "Gram | None" = None) -> None:
        self._data, self._conjugated = data, conjugated
        if like:
            self._labels: Labels = like._labels
            super().__init__(like.dtype, like.shape)
            return
        widths, complexes, labels = zip(*data.map(gram_kernel.describe), strict=True)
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
        result = self._data.run(gram_kernel.gram, x.conj() if self._conjugated else x, timeout=timeout)
        return Result(result.value.conj(), result.record) if self._conjugated else result

    def __reduce__(self) -> NoReturn:
        unsendable("Gram operator")

    def _transpose(self) -> "Gram":
        return Gram(self._data, not self._conjugated, self)

    def _adjoint(self) -> "Gram":
        return self
