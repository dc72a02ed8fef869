"""How the kernels are compiled: on import, so never during a job, and once for all the workers of a node."""

from collections.abc import Callable
from typing import Any

from numba import njit, types

# Inside a kernel these are casts between machine integers, which Python's types cannot describe.
int64: Any = types.int64
uint32: Any = types.uint32
uint64: Any = types.uint64
inline: Any = njit(inline="always", error_model="numpy")


def reads(dtype: Any, ndim: int) -> Any:
    """The type of a C-contiguous array that may be read-only, as shards are."""
    return types.Array(dtype, ndim, "C", readonly=True)


def kernel(*arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
        try:
            return njit([arguments], cache=True, **options)(function)
        except RuntimeError:  # Numba found no folder that it may write to
            return njit([arguments], **options)(function)

    return compiled
