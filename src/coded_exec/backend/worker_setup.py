"""What one of our processes does before its work, whatever environment its node handed down."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import ray
from threadpoolctl import threadpool_limits

REAL_HOME = "CODED_EXEC_HOME"  # a private Ray runs with a home of its own
THREAD_COUNTS = (
    *(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "GOTO", "MKL", "BLIS", "NUMEXPR", "NUMBA")),
    "VECLIB_MAXIMUM_THREADS",
)
_CHOSEN = "CODED_EXEC_THREADS"


def settle() -> None:
    """Limits this process to a thread for each CPU that it claims, and gives it the user's home."""
    if home := os.environ.get(REAL_HOME):
        os.environ["HOME"] = home
    claimed = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    threads = max(1, int(os.environ.get(_CHOSEN) or claimed))
    counts = dict.fromkeys(THREAD_COUNTS, str(threads))
    if numba := sys.modules.get("numba"):  # it refuses a new value once its threads run
        del counts["NUMBA_NUM_THREADS"]
        if threads < numba.config.NUMBA_NUM_THREADS:
            numba.set_num_threads(threads)
    os.environ.update(counts)  # for libraries that are loaded later, and for subprocesses
    threadpool_limits(threads)


def settled(task: Callable[..., Any]) -> Callable[..., Any]:
    """A function for a plain Ray task, which settles its process first."""

    @functools.wraps(task)
    def run(*arguments: Any) -> Any:
        settle()
        return task(*arguments)

    return run


def with_chosen_threads(options: Mapping[str, Any]) -> dict[str, Any]:
    """A thread count in the actor's own `runtime_env` is meant for it, so it replaces the limit."""
    runtime = options.get("runtime_env") or {}
    variables = runtime.get("env_vars") or {}
    if not (counts := [int(variables[name]) for name in THREAD_COUNTS if variables.get(name, "").isdigit()]):
        return dict(options)
    return {**options, "runtime_env": {**runtime, "env_vars": {**variables, _CHOSEN: str(max(counts))}}}
