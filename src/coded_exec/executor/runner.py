"""The actor that runs functions. It holds no shard, so it can simply be killed."""

import contextlib
import importlib
import signal
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

from ..backend.primitives import (
    ObjectRef,
    fetch,
)
from ..errors import CodedExecError
from ..shipping import namespaces
from ..shipping.exceptions import pack_exception
from ..shipping.functions import SerializedFunction, follow
from ..shipping.modules import importer
from ..shipping.per_process import raised_by_factory
from ..shipping.pickling import ATOMS, Pickler, SplitPickle, Unpicklable, disclose, enclose, loads

PLACES = 4  # functions that a process keeps open
# An item is the argument; or it is (args, kwargs); or that, for a fresh copy of the function; or it is the argument
# and its largest arrays stay shared.
CallStyle = Literal["one", "spread", "fresh", "shared"]


@dataclass
class _CachedFunction:
    serialized: SerializedFunction
    function: Callable[..., Any] | None = None
    generation: int = 0


class FunctionRunner:
    def __init__(self) -> None:
        # Ray would answer SIGTERM with SystemExit, which must mean that the function itself called sys.exit.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._places: dict[int, _CachedFunction] = {}
        self._current: _CachedFunction | None = None
        self._initializer: SerializedFunction | None = None
        self._initialized = -1  # the generation of modules that it ran in

    def call(self, function: Callable[[], Any]) -> Any:
        return function()

    def initialize(self, serialized: SerializedFunction) -> bytes | None:
        """Returns the packed exception, if there is one."""
        try:
            if self._initialized < 0:
                follow(serialized.driver)
                self._initializer = serialized
                self._initialize()
        except BaseException as error:
            return pack_exception(error)
        return None

    def prepare(self, place: int, serialized: SerializedFunction | None, modules: list[str]) -> bytes | None:
        """Imports and builds, which must not count as part of an item's time. Returns as `initialize` does."""
        try:
            self._function(self._place(place, serialized))
        except BaseException as error:
            return pack_exception(error)
        for module in modules:
            with contextlib.suppress(Exception):  # the item that needs it will say so
                importlib.import_module(module)
        return None

    def run(self, message: Any) -> Any:
        """Answers with the packed results, the positions of those that are exceptions, and the seconds taken.

        It stops after the item that passes `seconds`, since the rest may as well go to other processes.
        """
        number, serialized, style, seconds, items = disclose(message)
        results: list[Any] = []
        place, failed, plain = self._place(number, serialized), [], True
        function, share, spread = None, style == "shared", style in ("spread", "fresh")
        began = now = perf_counter()
        for item in items:
            try:
                if function is None or style == "fresh":
                    function = self._function(place, used=style == "fresh")
                    began = began if results else perf_counter()
                if type(item) not in ATOMS:
                    item = loads(item, share)
                    item = fetch(item) if type(item) is ObjectRef else item
                result = function(*item[0], **item[1]) if spread else function(item)
                if type(result) not in ATOMS:
                    result = _packed(result)
                    plain = type(result) is bytes
            except BaseException as error:
                failed.append(len(results))
                result = pack_exception(error)
            results.append(result)
            # A bundle's buffers are not copies, so the next item could overwrite them.
            if (now := perf_counter()) > began + seconds or not plain:
                break
        return enclose((results, failed, now - began), plain)

    def _place(self, number: int, serialized: SerializedFunction | None) -> _CachedFunction:
        if serialized:
            self._places[number] = _CachedFunction(serialized)
        return self._places[number]

    def _function(self, place: _CachedFunction, used: bool = False) -> Callable[..., Any]:
        if place is not self._current:
            self._current = None
            follow(place.serialized.driver)
            if self._initializer:  # then functions share their globals, and the last one opened has set them
                self._initialize()
                place.function = None
            self._current = place
        function, generation = place.function, importer().generation
        if function is None or place.generation != generation:
            try:
                function = loads(place.serialized.content, share=True)
            except Exception as error:
                if raised_by_factory(error):
                    raise
                raise CodedExecError(
                    f"a worker cannot load the function: {type(error).__name__}: {str(error).rstrip('.')}. "
                    "Every node needs the packages that it imports."
                ) from error
        place.function, place.generation = None if used else function, generation
        return function

    def _initialize(self) -> None:
        """Again after a reload, since what it set in the user's modules went with them."""
        if (serialized := self._initializer) and self._initialized != importer().generation:
            namespaces.initialize(lambda: loads(serialized.content, share=True), _fingerprint)
            self._initialized = importer().generation


def _as_array(buffer: memoryview) -> Any:
    import numpy as np  # a large part of a process's start, which many functions can do without

    return np.frombuffer(buffer, np.uint8)


def _packed(result: Any) -> bytes | SplitPickle:
    pickler = Pickler(_as_array, reply=True)
    try:
        data = pickler.dumps(result)
    except Exception as error:
        raise Unpicklable(f"the result cannot be pickled, so it cannot be sent back: {error}") from None
    return (
        SplitPickle(data, pickler.buffers, pickler.references)
        if pickler.buffers or pickler.references
        else data
    )


def _fingerprint(value: Any) -> Any:
    pickler = Pickler(zlib.crc32, reply=True)
    try:
        return hash(pickler.dumps(value)), pickler.buffers
    except Exception:
        return None
