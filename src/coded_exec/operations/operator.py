"""`CodedMatrix`: what `Cluster.encode` returns."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

from ..errors import NoTranspose
from .products import Products, Result
from .scipy_operator import JobOperator

if TYPE_CHECKING:
    from ..planning.planner import Plan


class CodedMatrix(JobOperator):
    """A matrix whose coded shards stay on a cluster's workers. `A @ x` is one job.

    It is a SciPy `LinearOperator`, so `cg`, `gmres`, `lsqr`, `eigsh` and `svds` take it as it is.
    `plan` explains the choice of `k="auto"`, and is None otherwise.
    """

    def __init__(
        self,
        products: Products,
        symmetry: str | None,
        plan: "Plan | None" = None,
        transposed: bool = False,
        conjugated: bool = False,
    ) -> None:
        self._products, self._symmetry, self.plan = products, symmetry, plan
        self._transposed, self._conjugated = transposed, conjugated
        if transposed and symmetry is None and len(products.copies) == 1:
            raise NoTranspose(
                "A.T, A.H and x @ A need a second encoded copy of this matrix. Pass transpose=True to encode."
            )
        self._copy = products.copies[1 if transposed and symmetry is None else 0]
        # conj(A)·x = conj(A·conj(x)), and a Hermitian matrix's transpose is its conjugate.
        flipped = conjugated != (transposed and symmetry == "hermitian")
        self._conjugate = flipped and self._copy.codec.dtype.kind == "c"
        super().__init__(self._copy.codec.dtype, self._copy.codec.shape)

    @property
    def k(self) -> int:
        """How many tasks' results finish a job."""
        return self._products.layout.k

    @property
    def code(self) -> str:
        """The code's name, which is "linear" for a `LinearCode`."""
        return self._products.layout.name

    def run(self, x: Any, timeout: float | None = None) -> Result:
        """`A @ x` with its record, as `.value` and `.record`. A `timeout` counts time in the queue too."""
        return self._products.run(self._copy, x, timeout, self._conjugate)

    def submit(self, x: Any, timeout: float | None = None) -> Future[Result]:
        """Queues `run(x)` and returns at once. x is copied, so it may be changed afterwards."""
        return self._products.submit(self._copy, x, timeout, self._conjugate)

    def close(self) -> None:
        """Frees the shards, those of the transpose too. Unfinished jobs end with an error."""
        self._products.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        layout = self._products.layout
        return f"<{self.shape[0]}x{self.shape[1]} CodedMatrix, {layout.name} ({layout.n},{layout.k}), {self.dtype}>"

    def _transpose(self) -> "CodedMatrix":
        return CodedMatrix(self._products, self._symmetry, self.plan, not self._transposed, self._conjugated)

    def _adjoint(self) -> "CodedMatrix":
        return CodedMatrix(
            self._products, self._symmetry, self.plan, not self._transposed, not self._conjugated
        )
