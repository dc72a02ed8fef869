"""What Ray's long errors come down to."""

from ..errors import CodedExecError


def explain(error: Exception) -> str:
    """The last line of one of Ray's long errors, which says what went wrong."""
    if isinstance(error, CodedExecError):
        return str(error)
    last = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    missing = "No module named 'coded_exec'" in str(error)
    return f"{last}. Install coded-exec on every node." if missing else last
