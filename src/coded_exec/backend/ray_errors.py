"""Finds the cause in Ray's errors, which wrap it in tracebacks and in other errors."""

import ray

from ..errors import CodedExecError


def summarize_error(error: BaseException) -> str:
    """The last line of one of Ray's long errors, which says what went wrong."""
    if isinstance(error, CodedExecError):
        return str(error)
    last = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    missing = "No module named 'coded_exec'" in str(error)
    return f"{last}. Install coded-exec on every node." if missing else last


def root_cause(error: BaseException) -> BaseException:
    """The exception that a task raised. Ray wraps it once, and again for each task that depended on that one."""
    while isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    return error
