"""Any other field, in galois's own arithmetic. It is slow, and the workers have to import galois."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..shard import Block


@dataclass(frozen=True)
class GeneralField:
    array: Any  # the galois class

    @property
    def order(self) -> int:
        return self.array.order

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.array.dtypes[0])

    def interpolation(self, points: list[int], targets: list[int]) -> np.ndarray:
        known = self.array(points)
        gaps, reaches = known[:, None] - known, self.array(targets)[:, None] - known
        np.fill_diagonal(gaps.view(np.ndarray), 1)
        weights = np.multiply.reduce(reaches, axis=1)[:, None] / (reaches * np.multiply.reduce(gaps, axis=1))
        return weights.view(np.ndarray)

    def mix(self, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        return (self.array(weights) @ self.array(blocks)).view(np.ndarray)

    def block(self, rows: np.ndarray) -> Block:
        return Elements(rows, self)

    def payload(self, x: np.ndarray) -> np.ndarray:
        """Elements as they travel: those that galois keeps as Python integers get a last axis of bytes."""
        if self.dtype.kind != "O":
            return np.array(x, self.dtype, order="C")
        size = (self.order.bit_length() + 7) // 8
        packed = b"".join(int(element).to_bytes(size) for element in x.flat)
        return np.frombuffer(packed, np.uint8).reshape(*x.shape, size)

    def elements(self, results: np.ndarray) -> np.ndarray:
        if self.dtype.kind != "O":
            return results
        numbers = [int.from_bytes(element) for element in results.reshape(-1, results.shape[-1])]
        return np.array(numbers, object).reshape(results.shape[:-1])


@dataclass(frozen=True)
class Elements:
    rows: np.ndarray
    field: GeneralField

    def __len__(self) -> int:
        return len(self.rows)

    def work(self, payload: np.ndarray) -> int:
        return 100 * len(self.rows) * payload.size

    def step(self, payload: np.ndarray) -> int:
        return 1

    def times(self, start: int, stop: int, payload: np.ndarray) -> np.ndarray:
        return self.field.payload(self.field.mix(self.rows[start:stop], self.field.elements(payload)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Makes galois compile its kernels when a worker loads the shard, and not during its first job."""
        vars(self).update(state)
        self.field.mix(self.rows[:1, :1], self.rows[:1, :1])
