"""Codes that users define by a generator matrix."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from .code import Code
from .generators import unit_rows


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
        """The rank of those tasks' rows of the generator."""
        return int(np.linalg.matrix_rank(self.generator[list(tasks)])) if len(tasks) else 0

    def __repr__(self) -> str:
        return f"LinearCode({self.n} × {self.k})"


@dataclass(frozen=True)
class Linear(Code):
    """The `Code` of a user's `LinearCode`. It need not be MDS, so each set of pieces is judged by its rank."""

    given: LinearCode = field(kw_only=True)

    name = "linear"
    chunkable = counted = False

    def decodable(self, pieces: Collection[int]) -> bool:
        return len(pieces) >= self.k and self.given.rank(pieces) == self.k

    def which_decode(self, sets: np.ndarray) -> np.ndarray:
        return np.linalg.matrix_rank(self.given.generator[sets]) == self.k

    @cached_property
    def originals(self) -> tuple[int, ...]:
        """The first k workers that decode together."""
        chosen: list[int] = []
        for worker in range(self.n):
            if self.given.rank([*chosen, worker]) > len(chosen):
                chosen.append(worker)
        return tuple(chosen)

    def rows(self) -> np.ndarray:
        return unit_rows(self.given.generator)

    @cached_property
    def generator(self) -> list[list[float]]:
        return self.given.generator.tolist()
