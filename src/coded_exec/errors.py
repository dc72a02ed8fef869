"""The package's exceptions, and the checks that turn a bad argument into ValueError or TypeError."""

import math
import numbers
from typing import Any


class CodedExecError(Exception):
    """Base of every error that is not a bad argument."""


class JobTimeout(CodedExecError, TimeoutError):
    """A job, or an item of `Cluster.map`, did not finish in time."""


class NotEnoughWorkers(CodedExecError):
    """Too few workers are left, or could be started, to finish a job."""


class AccuracyError(CodedExecError):
    """The result could be wrong by more than the tolerance, so none is returned."""


class NoTranspose(ValueError, NotImplementedError):
    """A transpose that was not encoded. SciPy, and code written for it, expect the second base."""


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        span = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {span}, not {value}")
    return int(value)


def real(name: str, value: Any, *, positive: bool = False, most: float = math.inf) -> float:
    """`value` as a float, if it is finite, not negative (above 0 if `positive`) and at most `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (math.isfinite(number) and 0 <= number <= most) or (positive and number == 0):
        span = ("above 0" if positive else "at least 0") + (
            "" if most == math.inf else f" and at most {most:g}"
        )
        raise ValueError(f"{name} must be a finite number, {span}, not {value}")
    return number


def time_limit(name: str, value: Any) -> float:
    """`value` as seconds above 0, where `math.inf` means no limit."""
    return math.inf if value == math.inf else real(name, value, positive=True)
