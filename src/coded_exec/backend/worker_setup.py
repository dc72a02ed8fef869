"""Prepares a process that Ray has started for us, whatever environment it inherited from its node.

By default, a numerical library starts a thread for each core of the machine. With several workers on a node, those
threads would compete, and make stragglers of each other.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import ray
from threadpoolctl import threadpool_limits

REAL_HOME = "CODED_EXEC_HOME"  # This variable has the user's HOME, since a private Ray runs with another.
# The variables from which numerical libraries read their number of threads.
THREAD_COUNTS = (
    *(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "GOTO", "MKL", "BLIS", "NUMEXPR", "NUMBA")),
    "VECLIB_MAXIMUM_THREADS",
)
_CHOSEN_THREADS = "CODED_EXEC_THREADS"  # This variable has the count that the user chose for an actor.

ResultT = TypeVar("ResultT")


def prepare_process() -> None:
    """Limits this process to a thread for each CPU that it claims, and gives it the user's home."""
    if home := os.environ.get(REAL_HOME):
        os.environ["HOME"] = home
    claimed = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    threads = max(1, int(os.environ.get(_CHOSEN_THREADS) or claimed))
    counts = dict.fromkeys(THREAD_COUNTS, str(threads))
    if numba := sys.modules.get("numba"):  # Numba refuses a new value of its variable once its threads run.
        del counts["NUMBA_NUM_THREADS"]
        if threads < numba.config.NUMBA_NUM_THREADS:
            numba.set_num_threads(threads)
    os.environ.update(counts)  # for libraries that are loaded later, and for subprocesses
    threadpool_limits(threads)


def prepared_task(task: Callable[..., ResultT]) -> Callable[..., ResultT]:
    """Wraps the function of a plain Ray task, so that it calls `prepare_process` first."""

    @functools.wraps(task)
    def run(*arguments: object) -> ResultT:
        prepare_process()
        return task(*arguments)

    return run


def with_chosen_threads(options: Mapping[str, Any]) -> dict[str, Any]:
    """Copies actor options, so that a thread count in their `runtime_env` replaces the limit of `prepare_process`.

    It has to be marked, since the process cannot tell it from a count that was inherited from the node.
    """
    runtime = options.get("runtime_env") or {}
    variables = runtime.get("env_vars") or {}
    if not (counts := [int(variables[name]) for name in THREAD_COUNTS if variables.get(name, "").isdigit()]):
        return dict(options)
    marked = {**variables, _CHOSEN_THREADS: str(max(counts))}
    return {**options, "runtime_env": {**runtime, "env_vars": marked}}
