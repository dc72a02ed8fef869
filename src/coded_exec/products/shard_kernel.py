"""The worker's half of a product: it holds one shard, and multiplies its pieces by x.

The classes here implement `Recipe`, `Kernel` and `Work` from `engine/kernel.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..backend.primitives import ObjectRef, fetch
from ..buffers import Array
from ..channel.frames import RunFrame
from ..codes.shard import SHORT_COST, DenseBlock, Shard, assemble
from ..engine.kernel import Holdings, Recipe, StopCheck, Work

TINY = 100_000  # Up to this many entries, a shard's pieces are also kept as one array, for `at_once`.


class RollCall(Recipe):
    """A recipe for nothing. Loading it shows which workers are answering."""

    def build(self) -> None:
        return None


@dataclass(frozen=True)
class ShardRecipe(Recipe):
    """Tells a worker where its shard lies in the object store."""

    references: list[ObjectRef]  # There is one for each task that encoded some rows.

    def build(self) -> "ShardKernel":
        return ShardKernel(assemble(fetch(self.references)))


class ShardKernel:
    def __init__(self, shard: Shard) -> None:
        # If each piece is one plain dense block, `_rows` stacks them all, and each has `_height` rows.
        self._shard, self._rows = shard, None
        blocks = [block for piece in shard.chunks for block in piece]
        plain = [block.rows for block in blocks if type(block) is DenseBlock and not block.long]
        all_plain = len(plain) == len(blocks) == len(shard.chunks)
        if all_plain and (len(plain) == 1 or plain[0].size * len(plain) <= TINY):
            self._rows, self._height = plain[0] if len(plain) == 1 else np.concatenate(plain), len(plain[0])

    def at_once(self, run: RunFrame, argument: Array) -> Array | None:
        """All of a task's pieces from one BLAS call, if that is too short to need stopping. Otherwise None."""
        rows = self._rows
        if rows is None or rows.size * argument.shape[1] > SHORT_COST:
            return None
        if len(rows) == self._height:
            return rows.dot(argument)
        value = rows[run.first * self._height : run.end * self._height].dot(argument)
        return value if len(value) == self._height else value.reshape(-1, self._height, value.shape[1])

    def start(self, run: RunFrame, argument: Array, stopped: StopCheck, held: Holdings) -> Work:
        return _ProductWork(self._shard, argument, lambda: stopped(0))


class _ProductWork:
    """One task under way, with the pieces that it has computed and not yet sent."""

    def __init__(self, shard: Shard, x: Array, stopped: Callable[[], bool]) -> None:
        self._shard, self._x, self._stopped = shard, x, stopped
        self._values: list[Array] = []

    def add(self, place: int) -> bool:
        if (value := self._shard.multiply(place, self._x, self._stopped)) is not None:
            self._values.append(value)
        return value is not None

    def take(self) -> Array:
        """The pieces added since the last call. Several are stacked along a new first axis."""
        values, self._values = self._values, []
        return values[0] if len(values) == 1 else np.array(values)
