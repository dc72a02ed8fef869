"""Recognizes a function from one call to the next, so that the times of its earlier calls can be used."""

import functools
import os
import types
from collections.abc import Hashable
from typing import Any

from .per_process import PerProcess

MAX_WRAPPERS = 32  # Unwrapping needs a limit, since a chain of `__wrapped__` may never end.


def function_identity(function: Any) -> tuple[Hashable, str]:
    """Returns a key that is equal for callables that run the same code, and a name to show in records.

    Partials, bound methods and decorators count as the function that they wrap. What it captures is ignored.
    """
    for _ in range(MAX_WRAPPERS):
        if isinstance(function, PerProcess):
            function = function.recipe.func
        elif isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType):
            function = function.__func__
        elif not isinstance(function, type) and "__wrapped__" in getattr(function, "__dict__", ()):
            function = function.__wrapped__
        else:
            break
    name = str(getattr(function, "__name__", type(function).__name__))
    if isinstance(function, types.FunctionType):
        code = function.__code__
        if name == "<lambda>":
            name = f"lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        return (code, code.co_filename), name
    # A class, a built-in function or a callable object.
    owner = function if isinstance(function, type) else type(function)
    method = next((vars(base)["__call__"] for base in owner.__mro__ if "__call__" in vars(base)), None)
    return (str(owner.__module__), owner.__qualname__, name, getattr(method, "__code__", None)), name
