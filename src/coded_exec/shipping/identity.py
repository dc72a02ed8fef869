"""Which calls are of the same function, and what that is called."""

import functools
import os
import types
from collections.abc import Hashable
from typing import Any

from .per_process import PerProcess


def kind_of(function: Any) -> tuple[Hashable, str]:
    """Its code, whatever wraps it, and a name. A lambda's says where it is."""
    for _ in range(32):  # an object may answer every attribute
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
    owner = function if isinstance(function, type) else type(function)
    method = next((vars(base)["__call__"] for base in owner.__mro__ if "__call__" in vars(base)), None)
    return (str(owner.__module__), owner.__qualname__, name, getattr(method, "__code__", None)), name
