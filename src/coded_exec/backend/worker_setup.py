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


def hash_seed() -> str:
    """The driver's PYTHONHASHSEED if that is a number, or else a fixed one, so that runs agree with each other."""
    seed = os.environ.get("PYTHONHASHSEED", "")
    return seed if seed.isascii() and seed.isdigit() and int(seed) < 2**32 else "0"


def startup_variables(seed: str, threads: int) -> dict[str, str]:
    """The environment variables for which `prepare_process` would come too late.

    Python reads its hash seed as it starts. Without a common one, the order of a set of strings, and so a sum's
    result, would depend on which worker answers. Apple's Accelerate is loaded with NumPy, and threadpoolctl cannot
    limit it afterwards.
    """
    accelerate = {"VECLIB_MAXIMUM_THREADS": str(threads)} if sys.platform == "darwin" else {}
    return {"PYTHONHASHSEED": seed, **accelerate}


def with_variables(options: Mapping[str, Any], missing: Callable[[int], dict[str, str]]) -> dict[str, Any]:
    """Copies actor options, and adds to their `runtime_env` what `missing` gives for the actor's number of threads.

    The user's own variables there win. A thread count among them replaces the limit of `prepare_process`. It has to
    be marked, since the process cannot tell it from a count that was inherited from the node.
    """
    runtime = options.get("runtime_env") or {}
    variables = runtime.get("env_vars") or {}
    counts = [int(variables[name]) for name in THREAD_COUNTS if variables.get(name, "").isdigit()]
    added = missing(max(1, int(max(counts, default=options.get("num_cpus") or 0))))
    if counts:
        added[_CHOSEN_THREADS] = str(max(counts))
    if not added:
        return dict(options)
    return {**options, "runtime_env": {**runtime, "env_vars": {**added, **variables}}}
