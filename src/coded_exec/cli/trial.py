"""The inputs and outputs of `coded-exec run`: vectors, the plain products to check against, and fields."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ..codes.layout import kind_of
from ..engine.resident import Result

VECTORS = 3  # taken in turn, so that a reply to the job before would show as an error
MAX_FIELD_ENTRIES = 10**9


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Trial:
    """Random vectors, and their products by NumPy, SciPy or galois."""

    def __init__(self, matrix: Any, code: str | None, rng: np.random.Generator) -> None:
        shape = (matrix.shape[1], VECTORS)
        self._scale: np.ndarray | None = None
        if hasattr(type(matrix), "characteristic"):
            self._vectors = type(matrix).Random(shape, seed=rng)
        elif kind_of(code).exact and matrix.dtype.kind in "biu":
            self._vectors = rng.integers(-100, 101, shape)
            matrix = matrix.astype(np.int64)
        else:
            self._vectors = rng.standard_normal(shape)
            sizes = abs(matrix).astype(float)
            peak = max(sizes.max(), np.finfo(float).tiny)  # squares of huge entries would overflow
            rows = peak * np.sqrt(((sizes / peak) ** 2).sum(axis=1))
            self._scale = np.outer(np.where(rows > 0, rows, 1), np.linalg.norm(self._vectors, axis=0))
        self._products = matrix @ self._vectors
        self.measure = (
            "as the share of entries that differ" if self._scale is None else "as a share of ‖row‖·‖x‖"
        )

    def vector(self, job: int) -> np.ndarray:
        return self._vectors[:, job % VECTORS]

    def error(self, job: int, value: np.ndarray) -> float:
        expected = self._products[:, job % VECTORS]
        if self._scale is None:
            return float(np.mean(np.asarray(value) != np.asarray(expected)))
        return float((abs(value - expected) / self._scale[:, job % VECTORS]).max())


def in_field(values: Any, order: str, what: str) -> Any:
    """Whole numbers as a galois array. A prime field takes them modulo its order."""
    parsed = re.fullmatch(
        r"(?:gf)?\(?(\d{1,19})(?:(?:\^|\*\*)(\d{1,2}))?([-+]\d{1,19})?\)?", order.lower().replace(" ", "")
    )
    size = int(parsed[1]) ** int(parsed[2] or 1) + int(parsed[3] or 0) if parsed else 0
    import galois

    if not 2 <= size < 2**63 or not galois.is_prime_power(size):
        raise ValueError(
            f"--field takes a prime power below 2^63, such as 65537, 2^31-1 or 2^8, not {order!r}"
        )
    if np.prod(values.shape, dtype=float) > MAX_FIELD_ENTRIES:
        raise ValueError(f"a galois array is dense, so --field takes at most {MAX_FIELD_ENTRIES:,} entries")
    values = values.toarray() if sparse.issparse(values) else values
    if values.dtype.kind == "c" or (
        values.dtype.kind == "f" and not ((values % 1 == 0) & (abs(values) < 2**53)).all()
    ):
        raise ValueError(
            f"--field needs whole numbers, and {what} has others. Leave it out to work in floats."
        )
    values, field = (
        values if values.dtype == np.uint64 else values.astype(np.int64, copy=False),
        galois.GF(size),
    )
    if field.degree == 1:
        return field((values % size).astype(np.int64, copy=False))
    if values.min() < 0 or values.max() >= size:
        raise ValueError(
            f"the elements of {field.name} are 0 to {size - 1}, and {what} has others. Use a prime field."
        )
    return field(values)


def save(result: Result, path: Path | None) -> None:
    value = np.asarray(result.value)
    value = value.astype(np.int64) if value.dtype == object else value
    if path is not None and path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, value, allow_pickle=False)
    else:
        np.savetxt(
            path or sys.stdout, value, fmt="%s", delimiter="," if path and path.suffix == ".csv" else " "
        )
    record = result.record
    where = f" Wrote {path}." if path else ""
    say(f"Decoded from {len(record.used)} of {record.n} workers in {record.elapsed * 1e3:.1f} ms.{where}")
