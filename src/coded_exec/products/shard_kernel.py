"""The kernel of a coded matrix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.primitives import fetch
from ..buffers import Array
from ..channel.frames import RunFrame
from ..codes.shard import SHORT_COST, DenseBlock, Shard, assemble
from ..engine.kernel import StopCheck, Work

TINY = 100_000  # entries, up to which a shard's pieces are also kept joined


class RollCall:
    """Nothing to hold. Whoever takes it is awake."""

    def build(self) -> None:
        return None


@dataclass(frozen=True)
class ShardRecipe:
    references: list[Any]  # one for each row part

    def build(self) -> "ShardKernel":
        return ShardKernel(assemble(fetch(self.references)))


class ShardKernel:
    def __init__(self, shard: Shard) -> None:
        self._shard, self._rows = shard, None
        blocks = [block for piece in shard.chunks for block in piece]
        plain = [block.rows for block in blocks if type(block) is DenseBlock and not block.long]
        if len(plain) == len(blocks) == len(shard.chunks) and (
            len(plain) == 1 or plain[0].size * len(plain) <= TINY
        ):
            self._rows, self._height = plain[0] if len(plain) == 1 else np.concatenate(plain), len(plain[0])

    def at_once(self, run: RunFrame, argument: Array) -> Array | None:
        rows = self._rows
        if rows is None or rows.size * argument.shape[1] > SHORT_COST:
            return None
        if len(rows) == self._height:
            return rows.dot(argument)
        value = rows[run.first * self._height : run.end * self._height].dot(argument)
        return value if len(value) == self._height else value.reshape(-1, self._height, value.shape[1])

    def start(self, run: RunFrame, argument: Array, stopped: StopCheck, held: Mapping[int, Any]) -> Work:
        return _ProductWork(self._shard, argument, lambda: stopped(0))


class _ProductWork:
    def __init__(self, shard: Shard, x: Array, stopped: Callable[[], bool]) -> None:
        self._shard, self._x, self._stopped = shard, x, stopped
        self._values: list[Array] = []

    def add(self, place: int) -> bool:
        if (value := self._shard.multiply(place, self._x, self._stopped)) is not None:
            self._values.append(value)
        return value is not None

    def take(self) -> Array:
        """Several pieces are stacked along a new first axis."""
        values, self._values = self._values, []
        return values[0] if len(values) == 1 else np.array(values)
