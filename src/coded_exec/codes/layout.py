"""Which sets of results finish a job: all that the scheduler, the simulator and the theory know of a code."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import whole

NAMES = ("gaussian", "reed-solomon", "vandermonde", "repetition", "sparse")
MOST_CHUNKS = 64


class LinearCode:
    """A code of your own, MDS or not: task i computes Σⱼ generator[i, j] · blockⱼ.

    `generator` is a real n × k matrix of rank k. A job ends once the rows of its results have rank k.
    """

    def __init__(self, generator: ArrayLike) -> None:
        matrix = np.asarray(generator)
        if matrix.dtype.kind not in "biuf" or hasattr(type(generator), "characteristic"):
            raise TypeError(
                "a generator must hold real numbers. Over a finite field, use code='reed-solomon'."
            )
        if matrix.ndim != 2 or not matrix.size or not np.isfinite(matrix).all():
            raise ValueError(
                f"a generator must be an n × k matrix of finite numbers; this has shape {matrix.shape}"
            )
        self.generator = matrix.astype(float)
        self.generator.flags.writeable = False
        self.n, self.k = matrix.shape
        if (rank := self.rank(range(self.n))) < self.k:
            raise ValueError(
                f"this {self.n} × {self.k} generator has rank {rank}, so no set of results decodes. "
                "It needs a row for each worker and an independent column for each block."
            )

    def rank(self, tasks: Collection[int]) -> int:
        return int(np.linalg.matrix_rank(self.generator[list(tasks)])) if len(tasks) else 0

    def __repr__(self) -> str:
        return f"LinearCode({self.n} × {self.k})"


@dataclass(frozen=True)
class Layout:
    """An (n, k) code whose tasks come back in `chunks` pieces. Piece number = task · chunks + chunk.

    Under "repetition", task i is a copy of task i mod k.
    """

    name: str
    n: int
    k: int
    chunks: int = 1
    linear: LinearCode | None = None

    @property
    def size(self) -> float:
        return self.n / self.k

    @property
    def mds(self) -> bool:
        """Whether any k · chunks pieces are known to decode."""
        return self.linear is None and (self.name != "repetition" or self.k in (1, self.n))

    @cached_property
    def originals(self) -> tuple[int, ...]:
        """The first k tasks that decode together. They start at once, and the policy starts the others."""
        if self.linear is None:
            return tuple(range(self.k))
        chosen: list[int] = []
        for task in range(self.n):
            if self.linear.rank([*chosen, task]) > len(chosen):
                chosen.append(task)
        return tuple(chosen)

    @cached_property
    def generator(self) -> list[list[float]] | None:
        """A `LinearCode`'s generator as the log stores it."""
        return None if self.linear is None else self.linear.generator.tolist()

    def decodable(self, pieces: Collection[int]) -> bool:
        if len(pieces) < self.k * self.chunks:
            return False
        if self.linear is not None:
            return self.linear.rank(pieces) == self.k
        return self.mds or len({piece % self.k for piece in pieces}) == self.k


def layout(code: Any, n: int, k: int, chunks: int = 1) -> Layout:
    """Checks the public arguments. `code` is a name, a `LinearCode`, or None for the default MDS code."""
    n = whole("the number of workers", n)
    k = whole("k", k, 1, n)
    chunks = whole("chunks", chunks, 1, MOST_CHUNKS)
    if isinstance(code, LinearCode):
        if (code.n, code.k) != (n, k):
            raise ValueError(
                f"a {code.n} × {code.k} generator needs {code.n} workers and k={code.k}, not {n} and {k}"
            )
        chosen = Layout("linear", n, k, chunks, code)
    elif code is None or (isinstance(code, str) and code in NAMES):
        chosen = Layout(code or "gaussian", n, k, chunks)
    else:
        kind = ValueError if isinstance(code, str) else TypeError
        raise kind(f"code must be one of {', '.join(NAMES)} or a LinearCode, not {code!r}")
    if chunks > 1 and chosen.name in ("repetition", "sparse", "linear"):
        raise ValueError(
            f"chunks need a code in which any piece can stand in for any other, and the {chosen.name} code is "
            "not one. Use gaussian or reed-solomon, or leave chunks at 1."
        )
    return chosen
