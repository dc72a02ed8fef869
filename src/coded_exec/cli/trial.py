"""The work of `coded-exec run`: timing and checking products, putting the inputs in a field, and saving a result."""

import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from scipy import sparse

from ..codes.layout import kind_of
from ..engine.resident import Result
from ..products.coded_matrix import CodedMatrix
from ..progress import progress
from ..report.groups import JobGroup
from ..report.sweep import table, verdict

VECTORS = 3  # jobs take these in turn, so that a stale reply from the previous job would show as an error
MAX_FIELD_ENTRIES = 10**9  # of a matrix that must be made dense
# A field's order, such as 65537, 2^8, 2**31-1 or gf(256). The groups are the base, the power and the offset.
_ORDER = r"(?:gf)?\(?(\d{1,19})(?:(?:\^|\*\*)(\d{1,2}))?([-+]\d{1,19})?\)?"


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Trial:
    """Runs coded products with random vectors, and checks them against those of NumPy, SciPy or galois."""

    def __init__(self, matrix: Any, code: str | None, rng: np.random.Generator) -> None:
        shape = (matrix.shape[1], VECTORS)
        self._scale: np.ndarray | None = None  # ‖row‖·‖x‖ for each entry, or None if products are exact
        if hasattr(type(matrix), "characteristic"):  # a galois array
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

    def sweep(
        self, encoders: Mapping[int | None, Callable[[], CodedMatrix]], jobs: int, injected: bool
    ) -> None:
        """Runs so many jobs for each k, on the matrix that its encoder gives, and prints the table."""
        runs: dict[int | None, JobGroup] = {}
        errors: dict[int | None, float] = {}
        try:
            for k, encode in encoders.items():
                records, errors[k] = [], 0.0
                with progress("no k" if k is None else f"k = {k}", jobs) as advance, encode() as coded:
                    for job in range(jobs):
                        result = coded.run(self._vectors[:, job % VECTORS])
                        records.append(result.record)
                        errors[k] = max(errors[k], self._error(job, result.value))
                        advance()
                runs[k] = JobGroup(records)
        finally:  # if one k fails, the rows before it are still printed
            if runs:
                Console().print(table(runs, errors))
        print(verdict(runs))
        overhead = "Overhead is the mean time above the limit that the injected times set."
        print(overhead if injected else "Nothing was injected, so there is no theory. --delay injects.")
        measure = "as the share of entries that differ" if self._scale is None else "as a share of ‖row‖·‖x‖"
        print(f"Error is against the plain product, {measure}.")

    def _error(self, job: int, value: np.ndarray) -> float:
        expected = self._products[:, job % VECTORS]
        if self._scale is None:
            return float(np.mean(np.asarray(value) != np.asarray(expected)))
        return float((abs(value - expected) / self._scale[:, job % VECTORS]).max())


def in_field(values: Any, order: str, what: str) -> np.ndarray:
    """Whole numbers as a galois array. A prime field takes them modulo its order."""
    parsed = re.fullmatch(_ORDER, order.lower().replace(" ", ""))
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
    values = values if values.dtype == np.uint64 else values.astype(np.int64, copy=False)
    field = galois.GF(size)
    if field.degree == 1:
        return field((values % size).astype(np.int64, copy=False))
    if values.min() < 0 or values.max() >= size:
        raise ValueError(
            f"the elements of {field.name} are 0 to {size - 1}, and {what} has others. Use a prime field."
        )
    return field(values)


def save(result: Result, path: Path | None) -> None:
    """Writes a product as .npy, as .csv or as plain text, which with no path goes to standard output."""
    value = np.asarray(result.value)
    value = value.astype(np.int64) if value.dtype == object else value
    if path is not None and path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, value, allow_pickle=False)
    else:
        delimiter = "," if path and path.suffix.lower() == ".csv" else " "
        np.savetxt(path or sys.stdout, value, fmt="%s", delimiter=delimiter)
    record = result.record
    where = f" Wrote {path}." if path else ""
    say(f"Decoded from {len(record.used)} of {record.n} workers in {record.elapsed * 1e3:.1f} ms.{where}")
