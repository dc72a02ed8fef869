"""Replication: piece i is a plain copy of block i mod k, and a job needs one copy of each block."""

from functools import cached_property

import numpy as np

from ..code import Code


class Repetition(Code):
    name = "repetition"
    chunkable = False
    in_fields = repeats = True

    @cached_property
    def groups(self) -> int:
        return self.k

    @cached_property
    def quota(self) -> int:
        return 1

    def group(self, piece: int) -> int:
        return piece % self.k

    @property
    def group_sizes(self) -> dict[int, int]:
        copies, longer = divmod(self.n, self.k)
        return {size: count for size, count in [(copies, self.k - longer), (copies + 1, longer)] if count}

    def rows(self) -> np.ndarray:
        return np.eye(self.k)[np.arange(self.n) % self.k]


CODE = Repetition
