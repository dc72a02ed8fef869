"""A SciPy `LinearOperator` whose every product is one job. All that differs between versions of SciPy is here."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from ..data.inputs import as_vectors

# SciPy 1.18 made `_rdot` public, and began to take stacks: of rows in `matvec`, and of matrices elsewhere.
_STACKS = hasattr(LinearOperator, "rdot")


class JobOperator(LinearOperator):
    """A subclass gives `run`, `_transpose` and `_adjoint`. The last two may raise `NoTranspose`.

    The public entry points are replaced too, since SciPy's would strip a galois array of its field.
    """

    def run(self, x: Any) -> Any:
        """The product with an x of shape (d,) or (d, c), as `.value`. It refuses any other shape."""
        raise NotImplementedError

    def dot(self, x: Any) -> Any:
        if isinstance(x, LinearOperator) or np.isscalar(x):
            return super().dot(x)
        return self.matmat(x)

    def rdot(self, x: Any) -> Any:
        if isinstance(x, LinearOperator) or np.isscalar(x):
            return super().rdot(x) if _STACKS else super()._rdot(x)
        transpose, rows, shape = self._transpose(), self.shape[0], np.shape(x)
        if shape[-1:] != (rows,) or (len(shape) > 2 and not _STACKS):
            raise ValueError(f"in x @ A, x must have shape ({rows},) or (c, {rows}); this has shape {shape}")
        return transpose._each_row(x)

    def matmat(self, x: Any) -> Any:
        if _STACKS and len(shape := _shape(x)) > 2 and shape[-2] == self.shape[1]:
            return self._each_row(np.asanyarray(x).swapaxes(-1, -2)).swapaxes(-1, -2)
        return self.run(x).value

    def matvec(self, x: Any) -> Any:
        shape, width = _shape(x), self.shape[1]
        if len(shape) > 1 and shape[-1] == width and shape != (1, 1):
            if _STACKS:
                return self._each_row(x)
            if shape == (width, width):
                raise ValueError(
                    f"an x of shape {shape} could hold its vectors as rows or as columns. "
                    "Write A @ x for columns, or (A @ x.T).T for rows."
                )
        return self.run(x).value

    def rmatmat(self, x: Any) -> Any:
        return self._adjoint().matmat(x)

    def rmatvec(self, x: Any) -> Any:
        return self._adjoint().matvec(x)

    _rdot, _matmat, _matvec, _rmatmat, _rmatvec = rdot, matmat, matvec, rmatmat, rmatvec

    def _each_row(self, x: Any) -> Any:
        """The product with every vector along the last axis, in one job."""
        x = as_vectors(x)
        if x.ndim <= 2:
            return self.run(x.T).value.T
        return self.run(x.reshape(-1, x.shape[-1]).T).value.T.reshape(*x.shape[:-1], self.shape[0])


def _shape(x: ArrayLike) -> tuple[int, ...]:
    try:
        return np.shape(x)
    except ValueError:  # ragged lists, for which `run` has a better message
        return ()
