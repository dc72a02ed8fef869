"""The package's exceptions, and the checks that turn a bad argument into ValueError or TypeError."""

import math
import numbers


class CodedExecError(Exception):
    """The base of every error that is not a bad argument."""


class JobTimeout(CodedExecError, TimeoutError):
    """A job, or an item of `Cluster.map`, did not finish in time."""


class NotEnoughWorkers(CodedExecError):
    """Too few workers are left, or could be started, to finish a job."""


class AccuracyError(CodedExecError):
    """The result could be wrong by more than the tolerance, so none is returned."""


class NoTranspose(ValueError, NotImplementedError):
    """A product needs the transpose of a matrix that was encoded without it.

    It is also a NotImplementedError, since that is what SciPy expects of an operator that has no transpose.
    """


class Terminated(SystemExit):
    """What SIGTERM raises. Like a Ctrl-C, and unlike `sys.exit`, it does not wait for unfinished work."""


INTERRUPTIONS = KeyboardInterrupt, Terminated


def summary(error: BaseException) -> str:
    """The exception's class and text. It never raises, though a user's `__str__` may."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def checked_int(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """Checks that the argument called `name` is a whole number from `least` to `most`, and returns it as an int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        span = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {span}, not {value}")
    return int(value)


def checked_float(name: str, value: object, *, positive: bool = False, most: float = math.inf) -> float:
    """Checks that the argument called `name` is a finite number from 0 to `most`, and returns it as a float.

    With `positive`, 0 is refused too.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (math.isfinite(number) and 0 <= number <= most) or (positive and number == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "" if most == math.inf else f" and at most {most:g}"
        raise ValueError(f"{name} must be a finite number, {lower}{upper}, not {value}")
    return number


def checked_timeout(name: str, value: object) -> float:
    """Checks that the argument called `name` is a number of seconds above 0, or `math.inf` for no limit."""
    return math.inf if value == math.inf else checked_float(name, value, positive=True)
