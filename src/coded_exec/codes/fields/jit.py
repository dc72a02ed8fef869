"""Compiles the kernels with Numba.

A kernel's argument types are given in full, so it is compiled on import and never during a job. The machine code
is cached on disk, so a node compiles it once for all its workers.
"""

from collections.abc import Callable
from typing import Any

from numba import njit, types

# Inside a kernel these are casts between machine integers, which Python's types cannot describe.
int64: Any = types.int64
uint32: Any = types.uint32
uint64: Any = types.uint64
inline: Any = njit(inline="always", error_model="numpy")


def reads(dtype: types.Integer, ndim: int) -> types.Array:
    """The type of a C-contiguous array that may be read-only, as shards are."""
    return types.Array(dtype, ndim, "C", readonly=True)


def kernel(*arguments: types.Type) -> Callable[[Callable[..., object]], Any]:
    """A decorator that compiles a function for these argument types. The kernel runs without the GIL."""

    def compiled(function: Callable[..., object]) -> object:
        try:
            return njit([arguments], cache=True, nogil=True, error_model="numpy")(function)
        except RuntimeError:  # Numba found no folder that it may write to.
            return njit([arguments], nogil=True, error_model="numpy")(function)

    return compiled
