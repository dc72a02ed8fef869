"""`CodedMatrix`: what `Cluster.encode` returns."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine.resident import DriverOnly, ResidentData, Result
from ..engine.scipy_operator import JobOperator
from ..errors import NoTranspose
from .product import EncodedCopy

if TYPE_CHECKING:
    from ..planning.planner import Plan


class CodedMatrix(JobOperator, DriverOnly):
    """A matrix whose coded shards stay on a cluster's workers. `A @ x` is one job.

    It is a SciPy `LinearOperator`, so `cg`, `gmres`, `lsqr`, `eigsh` and `svds` take it as it is.
    `plan` is the one that it was encoded by, or that `k="auto"` made, and otherwise None.
    """

    _called = "CodedMatrix"

    def __init__(
        self,
        resident: ResidentData,
        products: list[EncodedCopy],
        symmetry: str | None,
        plan: "Plan | None" = None,
        transposed: bool = False,
        conjugated: bool = False,
    ) -> None:
        # A matrix and its .T and .H are views that share all of these, and differ only in the two flags.
        self._resident, self._products, self._symmetry, self.plan = resident, products, symmetry, plan
        self._transposed, self._conjugated = transposed, conjugated
        if transposed and symmetry is None and len(products) == 1:
            raise NoTranspose(
                "A.T, A.H and x @ A need a second encoded copy of this matrix. Pass transpose=True to encode."
            )
        self._product = products[1 if transposed and symmetry is None else 0]
        codec = self._product.codec
        # conj(A)·x = conj(A·conj(x)), and a Hermitian matrix's transpose is its conjugate.
        flipped = conjugated != (transposed and symmetry == "hermitian")
        self._conjugate = flipped and codec.dtype.kind == "c"
        super().__init__(codec.dtype, codec.shape)

    @property
    def k(self) -> int:
        """How many workers' shards finish a job. With no k given, it is n − tolerate, and follows the workers."""
        return self._product.copy.layout.code.k

    @property
    def code(self) -> str:
        """The code's name, which is "linear" for a `LinearCode`."""
        return self._product.copy.layout.code.name

    def run(self, x: Any, timeout: float | None = None) -> Result:
        """`A @ x` with its record, as `.value` and `.record`. A `timeout` counts time in the queue too."""
        self._resident.require_open()
        return self._resident.run(self._product.prepare(x, self._conjugate), timeout)

    def submit(self, x: Any, timeout: float | None = None) -> Future[Result]:
        """Queues `run(x)` and returns at once. x is copied, so it may be changed afterwards.

        The future's `cancel()` stops the job, even one that is in service.
        """
        self._resident.require_open()
        return self._resident.submit(self._product.prepare(x, self._conjugate), timeout)

    def __matmul__(self, x: Any) -> Any:
        if type(x) is np.ndarray and 0 < x.ndim < 3:  # SciPy would take five calls to get to `run`.
            return self.run(x).value
        return super().__matmul__(x)

    def close(self) -> None:
        """Frees the shards, those of the transpose too. Unfinished jobs end with an error."""
        self._resident.close()

    def __repr__(self) -> str:
        code = self._product.copy.layout.code
        n, k = code.n, code.k
        setting = f"on {n} workers, tolerate={n - k}" if code.adaptive else f"({n},{k})"
        return f"<{self.shape[0]}x{self.shape[1]} CodedMatrix, {code.name} {setting}, {self.dtype}>"

    def __copy__(self) -> "CodedMatrix":
        return self._view(self._transposed, self._conjugated)

    def _transpose(self) -> "CodedMatrix":
        return self._view(not self._transposed, self._conjugated)

    def _adjoint(self) -> "CodedMatrix":
        return self._view(not self._transposed, not self._conjugated)

    def _view(self, transposed: bool, conjugated: bool) -> "CodedMatrix":
        return CodedMatrix(self._resident, self._products, self._symmetry, self.plan, transposed, conjugated)
